"""Compiling and launching Triton and CUDA kernels."""

"""Timing GEMM kernels, and the tables that store the results."""

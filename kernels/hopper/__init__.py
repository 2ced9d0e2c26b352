"""CUDA C++ for sm_90, for what Triton cannot schedule well. NVRTC compiles it at start-up."""

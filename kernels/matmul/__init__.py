"""GEMV and GEMM."""

"""Fused kernels for large arrays on the CPU, compiled by numba."""

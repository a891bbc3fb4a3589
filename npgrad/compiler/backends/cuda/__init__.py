"""Fused kernels for a GPU, compiled by NVRTC."""

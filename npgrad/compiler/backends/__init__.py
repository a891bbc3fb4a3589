"""Code for groups of equations: CPU kernels, CUDA kernels and interpreter instructions."""

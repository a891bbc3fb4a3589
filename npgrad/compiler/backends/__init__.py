"""Runs a group of equations as native code: in one call on the CPU, or as CUDA launches."""

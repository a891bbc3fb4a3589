"""Optimisers that take one step for each gradient. They are NumPy programs, so jit traces them."""

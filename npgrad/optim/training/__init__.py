"""Optimisers that take one step for each gradient.

They are ordinary NumPy programs, so ``jit`` can trace them as part of a training step.
"""

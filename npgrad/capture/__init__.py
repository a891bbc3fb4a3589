"""Capture: follows tracked values where NumPy's protocols cannot see them.

Each function runs as a copy whose bytecode passes callees and operands through hooks. No module is
patched. The original functions stay as they are, except that a cached function has its code swapped
while it is being called.
"""

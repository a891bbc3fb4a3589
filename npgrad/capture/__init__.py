"""Capture: follows tracked values where NumPy's protocols cannot see them.

Functions run as twins whose bytecode passes callees and operands through hooks. Nothing global is
patched, and the original functions are left as they are.
"""

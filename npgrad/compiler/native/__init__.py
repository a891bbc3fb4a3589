"""The low-level form of scalar instructions, its derivatives, and its machine code."""

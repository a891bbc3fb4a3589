"""Compiles a hot Python loop from its bytecode, and runs it in place of its iterations."""

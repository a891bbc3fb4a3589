"""Compiler passes, which transform one graph into another."""

"""Transformations of a graph."""

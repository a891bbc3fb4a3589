"""Replaying a graph."""

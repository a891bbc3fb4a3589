"""Turns the equations of a graph into fused loop nests."""

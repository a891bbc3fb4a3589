"""Turns graphs into callable functions, and replays them."""

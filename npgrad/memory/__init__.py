"""Views and in-place writes, and the primitives that read and write part of an array."""

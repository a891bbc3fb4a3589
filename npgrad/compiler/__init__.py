"""``jit`` and ``graph``: trace, simplify, fuse and replay."""

"""Running a primitive on a whole batch of operands, for ``vmap`` and for many directions."""

"""``vmap``: trace one member of a batch, and run what it did on all the others."""

"""``vmap``, which traces one member of a batch and runs its operations on all the others.

A *member* is one slice of the mapped arguments along the mapped axis.
"""

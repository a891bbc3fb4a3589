"""Running a primitive on a batch of operands, for ``vmap`` and for batched derivatives.

A *member* is one item of a batch. An operand is *mapped* if its first axis runs over the members,
and otherwise it is shared by all of them.
"""

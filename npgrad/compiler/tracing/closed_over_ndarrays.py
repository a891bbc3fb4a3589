"""Makes closed-over ndarrays inputs of a trace, so that they may change and be written to.

Capture already replaces a shadowed buffer by its shadow wherever it is used. Here the shadow starts
as an input of the trace. If the contents reach code without hooks, the array is also guarded by
value: the trace is then valid only while the contents stay the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.capture.shadow_buffers import SHADOWED, ShadowedBuffer, owner_of
from npgrad.compiler.ir.guards import same_bits
from npgrad.core.levels import TraceNode
from npgrad.core.region import Region

MIN_BYTES = 1 << 16  # Smaller arrays are constants, and compared on each call, until they change.


def input_owner(array: Any) -> Any:
    """Return the array that owns this one's memory, or ``None`` if it cannot be an input."""
    owner, source = owner_of(array)
    plain = type(array) is type(owner) is np.ndarray and source is owner
    if plain and owner.size and array.dtype == owner.dtype and owner.dtype.kind in "fibcu":
        return owner
    return None


class ClosedOverArray(ShadowedBuffer):
    """A closed-over ndarray, which is shadowed for as long as the trace runs."""

    is_input = True

    def __init__(self, owner: Any, node: TraceNode | None = None) -> None:
        super().__init__(owner, owner.dtype)
        self.array = owner
        self.root._nodes = self.storage.nodes = () if node is None else (node,)
        # If another thread's trace already shadows the array, this trace sees plain data, and has
        # to guard it by value.
        self.is_guarded = SHADOWED.setdefault(id(owner), self) is not self

    def follow(self, region: Region, indices: list[Any], is_constant: bool) -> None:
        if self.dtype.kind not in "fc":  # Ints and bools have no NaN for the NaN backstop.
            is_constant = True
        super().follow(region, indices, is_constant)

    def restore(self) -> bool:
        if self.storage.version:
            return super().restore()
        self.forget()
        return self.is_guarded or self.is_unchanged()

    def forget_if_unwritten(self) -> None:
        """Drop the shadow if nothing was written to it, although the captured call goes on."""
        if not self.storage.version:
            self.forget()

    def is_unchanged(self) -> bool:
        return not self.storage.version and same_bits(self.array, self.storage.data)

"""Outside arrays as inputs of a trace, so that their contents may change and be written to.

Capture already replaces a plain buffer by a shadow wherever it is used. Here the shadow starts as
an input. Where the contents reach code that capture does not follow, the array is pinned: the
trace then holds only while they stay the same.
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
    """The array that owns this one's memory, if a trace can take that as an input."""
    owner, source = owner_of(array)
    plain = type(array) is type(owner) is np.ndarray and source is owner
    if plain and owner.size and array.dtype == owner.dtype and owner.dtype.kind in "fibcu":
        return owner
    return None


class ClosedOverArray(ShadowedBuffer):
    """An outside array, for as long as the trace runs."""

    is_input = True

    def __init__(self, owner: Any, node: TraceNode | None = None) -> None:
        super().__init__(owner, owner.dtype)
        self.array = owner
        self.root._nodes = self.storage.nodes = () if node is None else (node,)
        # Another thread's trace may have got there first, and then this one sees plain data.
        self.is_guarded = SHADOWED.setdefault(id(owner), self) is not self

    def follow(self, region: Region, indices: list[Any], is_constant: bool) -> None:
        if self.dtype.kind not in "fc":  # No NaN can stand for its elements.
            is_constant = True
        super().follow(region, indices, is_constant)

    def restore(self) -> bool:
        if self.storage.version:
            return super().restore()
        self.forget()
        return self.is_guarded or self.is_unchanged()

    def forget_if_unwritten(self) -> None:
        """Become a plain array again, although the captured call around the trace goes on."""
        if not self.storage.version:
            self.forget()

    def is_unchanged(self) -> bool:
        return not self.storage.version and same_bits(self.array, self.storage.data)

"""Large plain operands that rules hold by reference, and copy only when they are about to change.

Copying 8 MB of data costs more than the whole gradient of a logistic regression on it.
"""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.shadow_buffers import owner_of
from npgrad.core.snapshots import location, shared_snapshot
from npgrad.core.tape import Node
from npgrad.errors import describe_type

MIN_BYTES = 1 << 17
_SAMPLE = 257  # A prime, so that the sample does not keep to one column.


class _Borrowed(NamedTuple):
    node: weakref.ref[Node]
    slot: int
    sample: bytes


@lru_cache(maxsize=64)
def _positions(size: int) -> Any:
    return np.linspace(0, size - 1, _SAMPLE, dtype=np.intp)


def _sample(array: Any) -> bytes:
    return array.flat[_positions(array.size)].tobytes()


class BorrowedArrays:
    """The arrays on loan, by the id of the object that owns their memory."""

    def __init__(self) -> None:
        self.by_owner: dict[int, list[_Borrowed]] = {}
        self._stopped = False

    def borrow(self, array: Any, node: Node, slot: int) -> bool:
        """Try to let ``node.saved[slot]`` be the array itself."""
        owner, source = owner_of(array)
        if source is not owner or self._stopped:
            return False  # Aliases of foreign memory cannot be told by their owner.
        entry = _Borrowed(weakref.ref(node), slot, _sample(array))
        self.by_owner.setdefault(id(owner), []).append(entry)
        return True

    def before_write(self, array: Any) -> None:
        """Copy what is on loan from the memory of ``array``."""
        owner, source = owner_of(array)
        for key in list(self.by_owner) if source is not owner else [id(owner)]:
            self._settle(self.by_owner.pop(key, []), copy=True)

    def stop(self) -> None:
        """Copy from now on, since code that capture does not see may write at any time."""
        self._stopped = True
        self.settle(copy=True)

    def settle(self, copy: bool) -> None:
        """End all loans. Without ``copy``, the backward pass has to follow at once."""
        borrowed, self.by_owner = self.by_owner, {}
        for of_one_owner in borrowed.values():
            self._settle(of_one_owner, copy)

    @staticmethod
    def _settle(borrowed: list[_Borrowed], copy: bool) -> None:
        copies: dict[Any, Any] = {}
        for node, slot, sample in borrowed:
            if saved := getattr(node(), "saved", None):
                array = saved[slot]
                if _sample(array) != sample:
                    raise RuntimeError(
                        f"a large {describe_type(array)} array was changed, after the gradient "
                        "came to depend on it, by code that npgrad cannot see. Use a copy of it."
                    )
                if copy:
                    key = location(array)
                    if key not in copies:
                        copies[key] = shared_snapshot(array)
                    saved[slot] = copies[key]

"""Lets rules keep large plain operands by reference, and copies them only before they change.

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
from npgrad.errors import describe_site, describe_type

MIN_BYTES = 1 << 17
_SAMPLE = 257  # A prime, so that the sampled elements do not all lie in one column.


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
    """The borrowed arrays, by the id of the object that owns their memory."""

    def __init__(self) -> None:
        self.by_owner: dict[int, list[_Borrowed]] = {}
        self._stopped = False

    def borrow(self, array: Any, node: Node, slot: int) -> bool:
        """Return whether ``node.saved[slot]`` may be the array itself, and record it if so."""
        owner, source = owner_of(array)
        if source is not owner or self._stopped:
            return False  # No ndarray owns this memory, so its aliases cannot be found.
        entry = _Borrowed(weakref.ref(node), slot, _sample(array))
        self.by_owner.setdefault(id(owner), []).append(entry)
        return True

    def before_write(self, array: Any) -> None:
        """Copy the borrowed arrays that may share memory with ``array``."""
        owner, source = owner_of(array)
        for key in list(self.by_owner) if source is not owner else [id(owner)]:
            self._settle(self.by_owner.pop(key, []), copy=True)

    def stop(self) -> None:
        """Copy all borrowed arrays and borrow no more, since code without hooks may now write."""
        self._stopped = True
        self.settle(copy=True)

    def settle(self, copy: bool) -> None:
        """Release all borrowed arrays. Without ``copy``, the backward pass must follow at once."""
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
                    site = getattr(node(), "site", None)
                    where = "" if site is None else f" at {describe_site(site)}"
                    raise RuntimeError(
                        f"a large {describe_type(array)} array was changed, after it was used"
                        f"{where}, by code that npgrad cannot see. The gradient needs its earlier "
                        "values. Give that code a copy of the array."
                    )
                if copy:
                    key = location(array)
                    if key not in copies:
                        copies[key] = shared_snapshot(array)
                    saved[slot] = copies[key]

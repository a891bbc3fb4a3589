"""Sets of inputs, each identified by a number and defined as a union of earlier sets.

An array of these numbers goes through indexing and reshaping like any other array, so describing a
function costs about as much as running it. The members of a set are listed only on demand.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.core.tape import Node
from npgrad.errors import describe_site

EMPTY = 0  # The sets that hold a single input are numbered from 1.
Pairs = tuple[Any, Any]  # Two flat arrays of integers.


class TooManyEntries(MemoryError):
    """A pattern does not fit in memory. Callers that set a lower limit catch this exception."""

    def __init__(self, entries: int) -> None:
        super().__init__(entries)
        self.culprit = "an operation"

    def __str__(self) -> str:
        return (
            f"the matrix is not sparse enough: {self.culprit} gives it over {self.args[0]:,} "
            "entries that may be nonzero, which do not fit in memory. Use npgrad.jvp, npgrad.vjp "
            "or npgrad.hvp to multiply the matrix by a vector without forming it."
        )


def check_count(entries: int, limit: float) -> None:
    if entries > limit:
        raise TooManyEntries(entries)


def ranges(starts: Any, lengths: Any) -> Any:
    """Concatenate several ranges of integers."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class Sets:
    """The sets of one function. They are defined in blocks of consecutive numbers."""

    def __init__(self, inputs: int) -> None:
        self.inputs, self._next = inputs, inputs + 1
        self._starts: list[int] = [EMPTY, 1]
        self._blocks: list[Any] = [None, None]
        self._origins: list[Node | None] = [None, None]
        self.origin: Node | None = None  # The operation whose sets are being defined.
        self._digest = hashlib.sha256(str(inputs).encode())
        self.is_certain = True  # False if a set is only known for this call's values.

    def _add(self, count: int, block: Any, *description: Any) -> Any:
        for part in (count, *description):
            is_array = isinstance(part, np.ndarray)
            self._digest.update(
                np.ascontiguousarray(part).data if is_array else repr(part).encode()
            )
        self._starts.append(start := self._next)
        self._blocks.append(block)
        self._origins.append(self.origin)
        self._next += count
        return np.arange(start, self._next)

    def key(self, outputs: Any) -> bytes:
        """Return a digest that is equal for two calls whose outputs have the same sets."""
        digest = self._digest.copy()
        digest.update(np.ascontiguousarray(outputs).data)
        return digest.digest()

    def union(self, parts: Sequence[Any]) -> Any:
        """Return the elementwise union of arrays of sets, which broadcast against each other."""
        parts = list({id(part): part for part in parts}.values())
        if len(parts) == 1:
            return parts[0]
        return self.union_along(np.stack(np.broadcast_arrays(*parts), axis=-1), (-1,))[..., 0]

    def union_along(self, sets: Any, axes: Sequence[int]) -> Any:
        """Return the union of the sets along ``axes``, which are kept with length 1."""
        sets, axes = np.asarray(sets), [axis % np.ndim(sets) for axis in axes]
        shape = [1 if axis in axes else n for axis, n in enumerate(sets.shape)]
        if not sets.size or sets.size == math.prod(shape):
            return sets.copy() if sets.size else np.full(shape, EMPTY)
        order = [axis for axis in range(sets.ndim) if axis not in axes] + axes
        rows = sets.transpose(order).reshape(math.prod(shape), -1).copy()
        return self._add(len(rows), rows, rows).reshape(shape)

    def union_by_owner(self, count: int, owners: Any, members: Any) -> Any:
        """Define ``count`` sets, where set k is the union of the members whose owner is k."""
        owners, members = (x.flatten() for x in np.broadcast_arrays(owners, members))
        return self._add(count, lambda limit: (owners, members), owners, members)

    def found_later(self, count: int, find: Callable[[float], Pairs], *description: Any) -> Any:
        """Define ``count`` sets whose owners and members ``find`` searches for on demand."""
        self.is_certain = False
        return self._add(count, find, *description)

    def pattern(self, outputs: Any, limit: float) -> Any:
        """Return a boolean matrix with one row for each set in ``outputs``, marking its inputs."""
        starts, height = np.array([*self._starts, self._next]), max(len(outputs), 1)
        # Each pair of a set and a row is encoded as set * height + row.
        waiting: defaultdict[int, list[Any]] = defaultdict(list)

        def note(rows: Any, sets: Any) -> None:
            pairs = np.sort(sets * height + rows)
            if len(pairs):
                first, last = starts.searchsorted(pairs[[0, -1]] // height, "right") - 1
                bounds = pairs.searchsorted(starts[first : last + 2] * height)
                for i in np.flatnonzero(np.diff(bounds)).tolist():
                    waiting[first + i].append(pairs[bounds[i] : bounds[i + 1]])

        note(np.arange(len(outputs)), outputs)
        for number in range(len(self._blocks) - 1, 1, -1):
            if number in waiting:
                sets, rows = np.divmod(_distinct(waiting.pop(number)), height)
                count = starts[number + 1] - starts[number]
                try:
                    note(*_members(self._blocks[number], count, sets - starts[number], rows, limit))
                except TooManyEntries as error:
                    if (node := self._origins[number]) and node.op:
                        place = f" at {describe_site(node.site)}" if node.site else ""
                        error.culprit = node.op.label + place
                    raise
        columns, rows = np.divmod(_distinct(waiting[1]), height)
        entries = np.ones(len(rows), bool), (rows, columns - 1)
        return sparse.csr_array(entries, shape=(len(outputs), self.inputs))


def _distinct(sorted_runs: list[Any]) -> Any:
    merged = np.sort(np.concatenate([np.empty(0, np.int64), *sorted_runs]), kind="stable")
    return merged[np.diff(merged, prepend=-1) != 0]


def _members(block: Any, count: int, sets: Any, rows: Any, limit: float) -> Pairs:
    """Expand each pair of a row and a set into pairs of that row and the set's members."""
    if not callable(block):
        check_count(len(sets) * block.shape[1], limit)
        return np.repeat(rows, block.shape[1]), block[sets].ravel()
    owners, members = block(limit)
    sizes = np.bincount(owners, minlength=count)
    check_count(int(sizes[sets].sum()), limit)
    members = members[np.argsort(owners, kind="stable")]
    picked = ranges((np.cumsum(sizes) - sizes)[sets], sizes[sets])
    return np.repeat(rows, sizes[sets]), members[picked]

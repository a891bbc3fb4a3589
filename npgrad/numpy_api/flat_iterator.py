"""The counterpart of ``np.flatiter`` for tracked arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.memory.indexing import read


class FlatIterator:
    """The value of ``Array.flat``: it iterates over, reads and writes elements in C order."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Any]:
        return (self._array[index] for index in np.ndindex(self._array.shape))

    def _positions(self, index: Any) -> Any:
        size = self._array.size
        index = range(size)[index] if isinstance(index, int) else read(np.arange(size), index)
        return np.unravel_index(index, self._array.shape or (1,))

    def __getitem__(self, index: Any) -> Any:
        return np.atleast_1d(self._array)[self._positions(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        positions, value = self._positions(index), as_array(value)
        if value.ndim:
            value = np.resize(value, np.shape(positions[0]))
        np.atleast_1d(self._array)[positions] = value

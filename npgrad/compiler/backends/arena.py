"""Allocates the temporaries of a group within one block of memory, the arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from npgrad.core.large_arrays import CACHE_LINE

Key = TypeVar("Key", bound=Hashable)


def place(uses: Sequence[Sequence[Key]], sizes: dict[Key, int]) -> tuple[dict[Key, int], int]:
    """Return an offset for each key that the steps use, and the total size.

    The memory of a key is reused after the last step that uses it.
    """
    last = {key: step for step, keys in enumerate(uses) for key in keys}
    free: defaultdict[int, list[int]] = defaultdict(list)
    offsets: dict[Key, int] = {}
    live_sizes: dict[Key, int] = {}
    end = 0
    for step, keys in enumerate(uses):
        for key in keys:
            if key in offsets:
                continue
            size = padded(sizes[key])
            if not free[size] and size > CACHE_LINE:
                size = min((n for n in free if size < n <= 2 * size and free[n]), default=size)
            if free[size]:
                offsets[key] = free[size].pop()  # The last one freed is likeliest to be cached.
            else:
                end += -end % min(size, CACHE_LINE)
                offsets[key], end = end, end + size
            live_sizes[key] = size
        for key in keys:
            if last[key] == step and key in live_sizes:
                free[live_sizes.pop(key)].append(offsets[key])
    return offsets, end + -end % CACHE_LINE


def padded(size: int) -> int:
    """Round a size up for alignment.

    Large sizes get an odd number of cache lines, so that equal arrays do not share cache sets.
    """
    if size <= CACHE_LINE:
        return 8 if size <= 8 else 16 if size <= 16 else CACHE_LINE
    return (-(-size // CACHE_LINE) | (size >= 1024)) * CACHE_LINE

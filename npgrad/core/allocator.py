"""Keeps the C allocator from returning a tape's memory to the system after each call."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import numpy as np

_BLOCK_BYTES = 1 << 24


@cache
def keep_freed_memory() -> None:
    """Allocate and free one large block, which is never touched.

    A tape frees all its arrays at once. glibc then gives their pages back, and the next call
    faults them in again. But it keeps up to twice the largest block that it has seen freed. Unlike
    ``mallopt``, this leaves the user's own settings in force, and does no harm elsewhere.
    """
    with suppress(MemoryError):
        np.empty(_BLOCK_BYTES, np.uint8)

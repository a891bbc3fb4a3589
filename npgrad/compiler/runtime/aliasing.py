"""Detects whether a replay would write to memory that another array of the graph shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from npgrad.core.values import is_array, raw
from npgrad.device.registry import device_of


def writes_to_alias(
    written: Collection[int], inputs: Sequence[Any], outside: Sequence[Any] = ()
) -> bool:
    """Return whether a written input overlaps an array that the graph takes to be separate."""
    if not written:
        return False
    arrays = [raw(x) for x in (*inputs, *outside)]
    owners = list(map(_owner, arrays))
    if len({None, *owners}) > len(owners):  # Each has memory of its own.
        return False
    by_owner: defaultdict[int | None, list[int]] = defaultdict(list)
    for i, owner in enumerate(owners):
        by_owner[owner].append(i)
    for i in written:
        owner = owners[i]
        for j in range(len(arrays)) if owner is None else by_owner[owner] + by_owner[None]:
            if i != j and type(arrays[j]) is type(arrays[i]):
                if np.may_share_memory(arrays[i], arrays[j]):
                    return True
    return False


def _owner(data: Any) -> int | None:
    return device_of(data).allocation(data) if is_array(data) else id(data)

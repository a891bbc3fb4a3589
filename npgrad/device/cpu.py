"""The CPU as a device, on which NumPy itself does the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.device.base import Device, Key, Operation, may_repeat


class Cpu(Device):
    name = "cpu"

    def upload(self, host: Any) -> Any:
        return host

    def download(self, data: Any) -> Any:
        return data

    def run(self, op: Operation, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        return op.fn(*operands, **options)

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def free_memory(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    def address(self, data: Any) -> int:
        return int(data.ctypes.data)

    def allocation(self, data: Any) -> int | None:
        owner = data if data.base is None else data.base
        return id(owner) if isinstance(owner, np.ndarray) and owner.flags.owndata else None

    def shares_memory(self, data: Any, other: Any) -> bool:
        base = data.base
        if base is None:
            return False
        return base is other or base is other.base or bool(np.may_share_memory(data, other))

    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        return np.ndarray(shape, flat.dtype, flat, offset, strides)

    def take(self, x: Any, key: Key) -> Any:
        return x[key]

    def assign(self, x: Any, key: Key, value: Any) -> None:
        x[key] = value

    def add_at(self, x: Any, key: Key, value: Any) -> None:
        if not may_repeat(key):
            x[key] += value
        elif _adds_many_rows(x, key):
            # NumPy's add.at is ten times faster in one dimension.
            width = x[0].size
            starts = key[0].astype(np.intp)[..., None] * width
            terms = np.broadcast_to(value, key[0].shape + x.shape[1:])
            np.add.at(x.reshape(-1), (starts + np.arange(width)).ravel(), terms.ravel())
        else:
            np.add.at(x, key, value)


def _adds_many_rows(x: Any, key: Key) -> bool:
    many = len(key) == 1 and key[0].size * x.size >= 256 * len(x) > 0
    if not (many and x.ndim > 1 and x.flags.c_contiguous):
        return False
    # An index that is out of range takes the general path, so that NumPy's error names the row.
    return bool(-len(x) <= key[0].min() and key[0].max() < len(x))


CPU = Cpu()

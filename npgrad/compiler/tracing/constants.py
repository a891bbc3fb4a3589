"""Stores the constants of a graph while it is traced."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Var
from npgrad.compiler.ir.guards import same_bits
from npgrad.core.values import is_array, on_host, snapshot, unbroadcast
from npgrad.device.registry import device_of


class Constants:
    """Private copies of plain arrays. Equal ones are stored once, and uniform ones as a scalar."""

    def __init__(self) -> None:
        self._by_checksum: dict[Any, list[Var]] = {}

    def var(self, data: Any) -> Var:
        if is_array(data):
            host = unbroadcast(on_host(data))
            key: Any = data.shape, data.dtype, zlib.crc32(np.ascontiguousarray(host).data)
        else:
            key = type(data), repr(data)
        known = self._by_checksum.setdefault(key, [])
        for var in known:
            if same_bits(var.value, data):
                return var
        known.append(Var.constant(_compact(data)))
        return known[-1]


def _compact(data: Any) -> Any:
    if is_array(data) and data.size > 1:
        host = on_host(data)
        first = np.array(host.flat[0])
        if first == host.flat[-1] and same_bits(np.broadcast_to(first, data.shape), host):
            return np.broadcast_to(device_of(data).upload(first), data.shape)
    return snapshot(data)

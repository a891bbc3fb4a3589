"""The host: NumPy itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.device.base import Device


class Cpu(Device):
    name = "cpu"

    def upload(self, host: Any) -> Any:
        return host

    def download(self, data: Any) -> Any:
        return data

    def address(self, data: Any) -> int:
        return int(data.ctypes.data)

    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        return np.ndarray(shape, flat.dtype, flat, offset, strides)

    def run(self, op: Any, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        return op.fn(*operands, **options)


CPU = Cpu()

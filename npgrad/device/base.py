"""What npgrad needs to know about a place where arrays live."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np


class Device(ABC):
    """A kind of memory, and the array type that lives in it.

    The array type implements NumPy's two protocols, so ordinary NumPy calls do the work.
    """

    name: str

    @abstractmethod
    def upload(self, host: Any) -> Any:
        """Put a NumPy array on this device."""

    @abstractmethod
    def download(self, data: Any) -> Any:
        """Bring an array of this device to the host."""

    @abstractmethod
    def address(self, data: Any) -> int:
        """The address of an array's first element."""

    @abstractmethod
    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """A view of a contiguous 1-D array; the offset and the strides are in bytes."""

    def run(self, op: Any, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        """Execute one primitive. A device overrides this where it differs from NumPy."""
        if not op.host_only:
            return op.fn(*operands, **options)
        hosts = [x if np.isscalar(x) else self.download(x) for x in operands]
        result = op.fn(*hosts, **options)
        if op.multiple:
            make = getattr(result, "_make", type(result))
            return make(self.upload(np.asarray(part)) for part in result)
        return self.upload(np.asarray(result))

"""What npgrad needs to know about a place where arrays live."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

Key = tuple[Any, ...]


class Operation(Protocol):
    """What a device needs to know of a primitive. ``core/primitive.py`` explains the attributes."""

    name: str
    label: str
    fn: Callable[..., Any]
    ufunc: np.ufunc | None
    view: bool
    mutates: bool
    multiple: bool
    is_contraction: bool
    host_only: bool


class Device(ABC):
    """A kind of memory, and the array type that lives in it. All results are NumPy's.

    The array type implements NumPy's two protocols, so ordinary NumPy calls do most of the work.
    """

    name: str

    @abstractmethod
    def upload(self, host: Any) -> Any:
        """Put a NumPy array on this device."""

    @abstractmethod
    def download(self, data: Any) -> Any:
        """Bring an array of this device to the host."""

    @abstractmethod
    def run(self, op: Operation, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        """Execute one primitive."""

    @abstractmethod
    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of raw arrays, so that those it makes are on this device."""

    def counterpart(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """What gives the result of a NumPy function with slope 0, for arrays of this device."""
        return func

    @abstractmethod
    def free_memory(self) -> int:
        """About how many more bytes can be allocated."""

    @abstractmethod
    def address(self, data: Any) -> int:
        """The address of an array's first element."""

    @abstractmethod
    def allocation(self, data: Any) -> int | None:
        """A number that all arrays on one block of memory have; ``None`` for foreign memory."""

    @abstractmethod
    def shares_memory(self, data: Any, other: Any) -> bool:
        """Whether a result may be a view of another array of this device."""

    @abstractmethod
    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """A view of a contiguous 1-D array; the offset and the strides are in bytes."""

    @abstractmethod
    def take(self, x: Any, key: Key) -> Any:
        """``x[key]``."""

    @abstractmethod
    def assign(self, x: Any, key: Key, value: Any) -> None:
        """``x[key] = value``. Where indices repeat, the last value stays."""

    @abstractmethod
    def add_at(self, x: Any, key: Key, value: Any) -> None:
        """``np.add.at(x, key, value)``."""


def may_repeat(key: Sequence[Any]) -> bool:
    """Whether an index can name an element twice."""
    return any(getattr(item, "ndim", 0) and item.dtype != bool for item in key)

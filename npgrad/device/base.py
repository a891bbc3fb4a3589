"""The interface that the CPU and the GPUs implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

Key = tuple[Any, ...]


class Operation(Protocol):
    """What a device needs to know about a primitive. See ``core/primitive.py``."""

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
    """A kind of memory, and the array type that lives in it. All results have to match NumPy's.

    The array type implements ``__array_ufunc__`` and ``__array_function__``, so ordinary NumPy
    calls do most of the work.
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
        """Call a function of raw arrays, so that the arrays that it creates are on this device."""

    def counterpart(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Return this device's version of a NumPy function whose derivative is zero."""
        return func

    @abstractmethod
    def free_memory(self) -> int:
        """Estimate how many more bytes can be allocated."""

    @abstractmethod
    def address(self, data: Any) -> int:
        """Return the address of an array's first element."""

    @abstractmethod
    def allocation(self, data: Any) -> int | None:
        """Return an id of the allocation that an array views, or ``None`` if it is unknown.

        It is unknown for memory that another library owns.
        """

    @abstractmethod
    def shares_memory(self, data: Any, other: Any) -> bool:
        """Return whether the result ``data`` may be a view of ``other``, also on this device."""

    @abstractmethod
    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        """Return a view of a contiguous 1-D array. The offset and the strides are in bytes."""

    @abstractmethod
    def take(self, x: Any, key: Key) -> Any:
        """Return ``x[key]``."""

    @abstractmethod
    def assign(self, x: Any, key: Key, value: Any) -> None:
        """Perform ``x[key] = value``. Where indices repeat, the last value wins."""

    @abstractmethod
    def add_at(self, x: Any, key: Key, value: Any) -> None:
        """Perform ``np.add.at(x, key, value)``."""


def may_repeat(key: Sequence[Any]) -> bool:
    """Return whether an index can select an element twice."""
    return any(getattr(item, "ndim", 0) and item.dtype != bool for item in key)

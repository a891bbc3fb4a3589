"""Giving a cotangent or a tangent the shape, dtype, device and convention that it needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.summation import wide_sum
from npgrad.core.values import Duck, raw, wrap
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import move


def conjugate(g: Any) -> Any:
    """Convert between the user's dL/dRe + i dL/dIm and the engine's conjugate of it.

    In the engine's convention the rule of a holomorphic function is ``g * f'(x)``.
    """
    return np.conjugate(g) if g.dtype.kind == "c" else g


def beside(g: Any, like: Any) -> Any:
    """Move ``g`` to the device of ``like``. On a GPU it is wrapped, for the dispatcher."""
    device = device_of(raw(like))
    if device is CPU and device_of(raw(g)) is CPU:
        return g
    return move(g if isinstance(g, Duck) else wrap(g), device.name)


def dtype_of(x: Any) -> np.dtype[Any]:
    """Return the dtype of a derivative with respect to ``x``. Integers count as float64."""
    dtype = np.result_type(raw(x)) if not hasattr(x, "dtype") else x.dtype
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def zeros_for(x: Any) -> Any:
    """Return the derivative with respect to ``x`` of something that does not depend on it."""
    return beside(np.zeros(np.shape(raw(x)), dtype_of(x)), x)


def as_cotangent(g: Any, like: Any, what: str) -> Any:
    """Convert a direction that the user gave, and check it against the value that it belongs to."""
    g, shape, dtype = as_array(g), np.shape(raw(like)), dtype_of(like)
    if g.shape != shape:
        raise ValueError(
            f"{what} has shape {g.shape}, but the value it belongs to has shape {shape}"
        )
    if g.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{what} is complex, but the value it belongs to is real")
    g = beside(g, like).astype(dtype, copy=False)
    return g if shape else g[()]


@lru_cache(maxsize=1024)
def _broadcast_axes(full: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    extra = len(full) - len(shape)
    return tuple(i for i, n in enumerate(full) if i < extra or shape[i - extra] != n)


def fit(g: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Undo the broadcasting and the promotion that an operand went through."""
    if g.shape != shape:
        if g.ndim < len(shape):
            g = g.reshape((1,) * (len(shape) - g.ndim) + g.shape)
        g = wide_sum(g, _broadcast_axes(g.shape, shape))
        if g.shape != shape:
            g = g.reshape(shape)
    if g.dtype != dtype:
        if g.dtype.kind == "c" and dtype.kind != "c":
            g = g.real
        g = g.astype(dtype)
    return g


@dataclass(frozen=True)
class Chunks:
    """Divides ``count`` directions into chunks of ``size``. The last chunk may be padded."""

    count: int
    size: int

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self.count, self.size):
            yield np.arange(start, start + self.size)

    def joined(self, run: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
        """Call ``run(numbers, *operands)`` on each chunk, and concatenate each result."""
        results = [run(numbers, *operands) for numbers in self]
        return [self._join(parts) for parts in zip(*results, strict=True)]

    def _join(self, parts: Sequence[Any]) -> Any:
        like = next((part for part in parts if part is not None), None)
        if like is None or len(parts) == 1:
            return like
        *whole, last = [np.zeros_like(like) if part is None else part for part in parts]
        return np.concatenate([*whole, last[: self.count - len(whole) * self.size]])

    def __str__(self) -> str:
        return f"{self.count} in chunks of {self.size}"

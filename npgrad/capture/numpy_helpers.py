"""Replacements for the compiled helpers that NumPy's own Python code calls."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _array_converter, clip  # type: ignore[import-not-found]

from npgrad.capture import subclass_methods
from npgrad.capture.array_likes import as_numbers, other_arrays, plain_type
from npgrad.capture.call_hooks import call, choose_by_type, choose_for, entered
from npgrad.capture.shadow_buffers import any_may_be_tracked
from npgrad.capture.subclass_instances import wrapped, wrapper_among


class Broadcast:
    """Replaces ``np.broadcast``, from which most code only wants the shape."""

    def __init__(self, *operands: Any) -> None:
        self._arrays = [call(np.asarray, x) for x in operands]
        self.shape = np.broadcast_shapes(*[x.shape for x in self._arrays])
        self.ndim = self.nd = len(self.shape)
        self.size, self.numiter = math.prod(self.shape), len(operands)

    @property
    def iters(self) -> tuple[Any, ...]:
        return tuple(
            iter(call(np.ravel, call(np.broadcast_to, x, self.shape))) for x in self._arrays
        )

    def __iter__(self) -> Any:
        return zip(*self.iters, strict=True)


class ArrayConverter:
    """Replaces the compiled class with which NumPy's Python code converts and wraps arrays."""

    def __init__(self, *operands: Any) -> None:
        self._operands = operands
        self._arrays = [call(np.asanyarray, x) for x in operands]
        self.scalar_input = tuple(
            not array.ndim and not issubclass(plain_type(x), np.ndarray)
            for x, array in zip(operands, self._arrays, strict=True)
        )

    def __getitem__(self, i: int) -> Any:
        return self._arrays[i]

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> Any:
        keeps = pyscalars == "preserve" or (pyscalars != "convert" and not all(self.scalar_input))
        return tuple(
            x if keeps and plain_type(x) in (int, float, complex) else y if subok else as_numbers(y)
            for x, y in zip(self._operands, self._arrays, strict=True)
        )

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> Any:
        operands = [*map(as_numbers, self.as_arrays(pyscalars="preserve")), *[1.0] * ensure_inexact]
        return np.result_type(*operands, *[extra_dtype] * (extra_dtype is not None))

    def wrap(self, array: Any, to_scalar: bool | None = None) -> Any:
        is_scalar = not array.ndim and (all(self.scalar_input) if to_scalar is None else to_scalar)
        return wrapped(array[()] if is_scalar else array, wrapper_among(self._operands))


_STAND_INS = {
    np.broadcast: Broadcast,
    np.concatenate.__wrapped__: entered(np.concatenate),  # type: ignore[attr-defined]
    _array_converter: ArrayConverter,
    np.ndarray.__new__: subclass_methods.new_instance,
}


@choose_for(clip)
def _clip(f: Any, args: tuple[Any, ...]) -> Any:
    """Send the ufunc behind ``np.clip``, which has no rule of its own, to ``np.clip``."""
    if other_arrays(args) or not any_may_be_tracked(args):
        return choose_by_type(f, args)
    return entered(np.clip)


@choose_for(*_STAND_INS)
def _choose(f: Any, args: tuple[Any, ...]) -> Any:
    return _STAND_INS[f] if any_may_be_tracked(args) else f

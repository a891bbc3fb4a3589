"""Translates the NumPy functions that take or return lengths, which a trace would make constant."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.loops import (
    arrays,
    indexing,
    operators,
    reductions,
    scalars,
    sequences,
)
from npgrad.compiler.loops.container_calls import range_
from npgrad.compiler.loops.handlers import handles
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    Array,
    Constant,
    Number,
    Result,
    Symbol,
    Tuple,
    Unsupported,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import INT64


def _dtype(x: Symbol, default: Any) -> np.dtype[Any]:
    if not isinstance(x, Constant):
        raise Unsupported("a dtype argument varies between iterations")
    return np.dtype(default if x.value is None else x.value)


def _shape(t: Translation, x: Symbol) -> tuple[Any, ...]:
    lengths = [x] if isinstance(x, Number) else sequences.all_items(t, x)
    return arrays.checked_shape(t, [indexing.as_integer(t, n) for n in lengths])


def _define_creation(function: Any, like: Any, value: int) -> None:
    handles(function)(
        lambda t, shape, dtype=NONE: arrays.filled(t, _dtype(dtype, float), _shape(t, shape), value)
    )

    @handles(like)
    def alike(t: Translation, a: Symbol, dtype: Symbol = NONE) -> Result:
        x = sequences.as_numeric(t, a)
        x = scalars.settled(t, x, floats_only=True) if isinstance(x, Number) else x
        return arrays.filled(t, _dtype(dtype, x.dtype), getattr(x, "shape", ()), value)


_define_creation(np.zeros, np.zeros_like, 0)
_define_creation(np.empty, np.empty_like, 0)
_define_creation(np.ones, np.ones_like, 1)


@handles(np.full)
def _full(t: Translation, shape: Symbol, fill_value: Symbol, dtype: Symbol = NONE) -> Result | None:
    if not isinstance(fill_value, Number):
        return None
    x = scalars.settled(t, fill_value, floats_only=True) if dtype is NONE else fill_value
    value = elements.convert(t.b, x.x, to := _dtype(dtype, x.dtype))
    return arrays.generate(t, to, _shape(t, shape), lambda at: value)


@handles(np.arange)
def _arange(t: Translation, *bounds: Symbol) -> Result | None:
    if not 0 < len(bounds) < 4 or not all(
        isinstance(x, Number) and x.dtype == INT64 for x in bounds
    ):
        return None
    return sequences.as_numeric(t, range_(t, *bounds))  # type: ignore[arg-type]


def _define_conversion(function: Any, copies: bool) -> None:
    @handles(function)
    def convert(t: Translation, object: Symbol, dtype: Symbol = NONE) -> Result:  # noqa: A002
        x = sequences.as_numeric(t, object, is_cast=dtype is not NONE)
        x = (
            scalars.settled(t, x, floats_only=True)
            if isinstance(x, Number) and dtype is NONE
            else x
        )
        to = _dtype(dtype, x.dtype)
        is_kept = isinstance(x, Array) and to == x.dtype and not (copies and x is object)
        return x if is_kept else arrays.copy(t, x, to)


_define_conversion(np.array, copies=True)
_define_conversion(np.asarray, copies=False)
_define_conversion(np.asanyarray, copies=False)


@handles(np.reshape)
def _reshape(t: Translation, a: Symbol, *shape: Symbol) -> Result | None:
    if not isinstance(a, Array) or not shape or isinstance(shape[-1], Constant):
        return None
    lengths = shape if isinstance(shape[0], Number) else sequences.all_items(t, shape[0])
    return arrays.reshape(t, arrays.stored(a), [indexing.as_integer(t, n) for n in lengths])


@handles(np.shape)
def _shape_of(t: Translation, a: Symbol) -> Result:
    return Tuple(tuple(map(t.integer, getattr(sequences.as_numeric(t, a), "shape", ()))))


handles(np.ndim)(lambda t, a: t.integer(getattr(sequences.as_numeric(t, a), "ndim", 0)))
handles(np.isscalar)(
    lambda t, x, /: t.boolean(isinstance(x, Number)) if isinstance(x, Number | Array) else None
)


_LEFT = Constant("left")


@handles(np.searchsorted)
def _searchsorted(t: Translation, a: Symbol, v: Symbol, side: Any = _LEFT) -> Result | None:
    knots, x = sequences.as_numeric(t, a), sequences.as_numeric(t, v)
    if (
        getattr(knots, "ndim", 0) != 1
        or "c" in (knots.dtype.kind, x.dtype.kind)
        or getattr(side, "value", 0) not in ("left", "right")
    ):
        return None
    return reductions.search(t, knots, x, strictly=side.value == "left")  # type: ignore[arg-type]


@handles(np.nonzero, np.where)
def _nonzero(t: Translation, a: Symbol) -> Result | None:
    return Tuple(tuple(indexing.true_positions(t, a))) if isinstance(a, Array) and a.ndim else None


@handles(np.flatnonzero)
def _flatnonzero(t: Translation, a: Symbol) -> Result | None:
    return indexing.true_positions(t, a)[0] if isinstance(a, Array) and a.ndim == 1 else None


@handles(np.add.at)
def _add_at(t: Translation, a: Symbol, indices: Symbol, b: Symbol, /) -> Result | None:
    value = sequences.as_numeric(t, b)
    if (
        not isinstance(a, Array)
        or a.dtype.kind not in "fc"
        or a.dtype.itemsize < 8 * a.buffer.width
    ):
        return None
    indexing.write(t, arrays.stored(a), operators.index_items(t, indices), value, "add_to")
    return NONE


@handles(np.copyto)
def _copyto(t: Translation, dst: Symbol, src: Symbol) -> Result:
    operators.write_into(t, dst, sequences.as_numeric(t, src))
    return NONE


def _tolist(t: Translation, a: Array, /) -> Result | None:
    return t.stand_in("python_numbers", a) if a.ndim == 1 else None


def _fill(t: Translation, a: Array, x: Symbol, /) -> Result | None:
    if not isinstance(x, Number):
        return None
    arrays.assign(t, a, x)
    return NONE


ARRAY_METHODS: dict[str, Any] = {
    "copy": lambda t, a, /: arrays.copy(t, a),
    "fill": _fill,
    "reshape": _reshape,
    "searchsorted": _searchsorted,
    "nonzero": _nonzero,
    "tolist": _tolist,
}

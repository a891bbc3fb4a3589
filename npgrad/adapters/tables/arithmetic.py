"""Elementwise functions and products of tables, aligned on their labels as pandas aligns them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables.contents import (
    Contents,
    assembled,
    index_of,
    is_table,
    labelled_as,
    labels_of,
    numbers_in,
    width,
)
from npgrad.adapters.tables.tags import method, run_on_tags
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.core.operands import as_operand

OPERATORS = {
    name: getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow and or xor lt le gt ge eq ne".split()
}


def axis_number(axis: Any) -> Any:
    return {"index": 0, "rows": 0, "columns": 1}.get(axis, axis)


def _has_axes(x: Any) -> bool:
    """Return whether pandas aligns an operand by its labels. It treats an Index as an array."""
    return is_table(x) and not isinstance(labels_of(x), pd.Index)


def _are_aligned(a: Any, b: Any, axis: int) -> bool:
    left, right = labels_of(a), labels_of(b)
    axes = [left.axes[axis]] if left.ndim > right.ndim else left.axes
    if not (left.ndim > right.ndim and axis == 1) and index_of(a) is not index_of(b):
        return False
    return all(mine.equals(other) for mine, other in zip(axes, right.axes, strict=True))


def _aligned(operands: list[Any], axis: int, level: Any, join: str) -> tuple[Any, list[Any]]:
    """Return the table that gives the result its labels, and the operands aligned with it."""
    places = [i for i, x in enumerate(operands) if _has_axes(x)]
    if not places:
        return next(filter(is_table, operands)), operands
    first = max(places, key=lambda i: labels_of(operands[i]).ndim)
    for i in places:
        a, b = operands[first], operands[i]
        if not _are_aligned(a, b, axis):
            along = axis if labels_of(a).ndim > labels_of(b).ndim else None
            options = {"join": join, "axis": along, "level": level}
            operands[first], operands[i] = run_on_tags(
                method("align"), (a, b), options, by_label=True
            )
    return operands[first], operands


def combine(
    fn: Callable[..., Any], *operands: Any, axis: Any = 1, level: Any = None, join: str = "outer"
) -> Any:
    """Apply an elementwise function. A Series is aligned with a DataFrame along ``axis``."""
    axis = 1 if axis is None else axis_number(axis)
    template, aligned = _aligned(list(operands), axis, level, join)
    is_frame = labels_of(template).ndim == 2

    def numbers(x: Any) -> Any:
        if isinstance(x, np.ma.MaskedArray):
            x = call(call(x.astype, np.result_type(x.dtype, 1.0)).filled, np.nan)
        x = as_numbers(numbers_in(x))
        x = as_operand(x) if type(x) in (list, tuple) else x
        return x[:, None] if is_frame and axis == 0 and np.ndim(x) == 1 else x

    with np.errstate(all="ignore"):  # pandas silences these warnings too.
        result = call(fn, *map(numbers, aligned))
    if not is_frame:
        names = [labels_of(x).name for x in operands if is_table(x)]
        if any(name != names[0] for name in names):
            template = _unnamed(template)
    parts = [
        labelled_as(template, part) for part in (result if type(result) is tuple else [result])
    ]
    return tuple(parts) if type(result) is tuple else parts[0]


def _unnamed(table: Any) -> Any:
    return Contents._made(labels_of(table).rename(None), np.arange(0), None, index_of(table))


def flexible(name: str, is_reflected: bool) -> Callable[..., Any]:
    """Return a method such as ``add`` or ``rsub``, which takes options beside its operand."""

    def apply(this: Any, other: Any, *, fill_value: Any = None, **options: Any) -> Any:
        def fn(a: Any, b: Any) -> Any:
            if fill_value is not None:
                lacks_a, lacks_b = np.isnan(a), np.isnan(b)
                a = np.where(lacks_a & ~lacks_b, fill_value, a)
                b = np.where(lacks_b & ~lacks_a, fill_value, b)
            return call(OPERATORS[name], *((b, a) if is_reflected else (a, b)))

        return combine(fn, this, other, **options)

    return lambda this, other, axis=None, **options: apply(this, other, axis=axis, **options)


def matmul(a: Any, b: Any) -> Any:
    """Return ``a @ b``, where one or both have labels."""
    dummies = [
        labelled_as(labels_of(x), np.zeros(labels_of(x).shape))
        if is_table(x)
        else np.zeros(np.shape(x))
        for x in (a, b)
    ]
    template = dummies[0] @ dummies[1]  # pandas raises here if the labels differ.
    if _has_axes(a) and _has_axes(b) and not labels_of(a).axes[-1].equals(labels_of(b).index):
        b = run_on_tags(method("reindex"), (b, labels_of(a).axes[-1]), {}, by_label=True)
    result = np.matmul(*[as_numbers(numbers_in(x)) for x in (a, b)])
    if not is_table(template):
        return result
    index = index_of(a) if _has_axes(a) and labels_of(a).ndim == 2 else None
    return assembled(template, np.arange(width(template)), result, index)


def clip(
    this: Any, lower: Any = None, upper: Any = None, *, axis: Any = None, out: None = None
) -> Any:
    def bounded(x: Any, low: Any, high: Any) -> Any:  # A missing bound is no bound.
        low = low if low is None else np.where(np.isnan(low), -np.inf, low)
        high = high if high is None else np.where(np.isnan(high), np.inf, high)
        return np.clip(x, low, high)

    if all(x is not None and not np.ndim(x) for x in (lower, upper)) and lower > upper:
        lower, upper = upper, lower
    return combine(bounded, this, lower, upper, axis=axis, join="left")


def between(this: Any, left: Any, right: Any, inclusive: str = "both") -> Any:
    above = operator.ge if inclusive in ("both", "left") else operator.gt
    below = operator.le if inclusive in ("both", "right") else operator.lt
    return combine(lambda x, low, high: above(x, low) & below(x, high), this, left, right)

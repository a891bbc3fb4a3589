"""Helpers for ``scipy.linalg``: stacks of matrices, triangles, and keeping SciPy's own values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.rule_binding import parameters
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.vjp_rules.linalg.matrices import hermitian_from_lower

# Returns the value that SciPy computed, with the derivative of an equal expression ``model``.
with_value = Op(
    "modelled_linalg_value",
    lambda model, value: copy(value),
    lambda g: g,
    None,
    structure=Elementwise(),
    label="a result of scipy.linalg",
    linear=True,
    host_only=True,
)


def stacked(*ranks: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that loops a function over stacks of its leading arguments.

    ``ranks`` has the largest number of axes that each of those arguments has when it is not a
    stack.
    """

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        names = parameters(fn)[0][: len(ranks)]

        def handler(*args: Any, **kwargs: Any) -> Any:
            given = [*args[: len(ranks)], *(kwargs.pop(name, None) for name in names[len(args) :])]
            arrays: list[Any] = [x if x is None else as_array(x) for x in given]
            rest = args[len(ranks) :]
            stacks = [np.shape(x)[:-rank] for x, rank in zip(arrays, ranks, strict=True)]
            if not any(stacks):
                return fn(*arrays, *rest, **kwargs)
            shape = np.broadcast_shapes(*stacks)
            if 0 in shape:
                raise ValueError(f"{fn.__name__} does not support zero-size batches.")
            arrays = [
                x if x is None else np.broadcast_to(x, shape + x.shape[len(stack) :])
                for x, stack in zip(arrays, stacks, strict=True)
            ]
            results = [
                fn(*[x if x is None else x[index] for x in arrays], *rest, **kwargs)
                for index in np.ndindex(shape)
            ]
            columns = zip(*[r if isinstance(r, tuple) else (r,) for r in results], strict=True)
            parts = [np.stack(c).reshape(shape + np.shape(c[0])) for c in columns]
            return parts if len(parts) > 1 else parts[0]

        return functools.update_wrapper(handler, fn)

    return decorate


def triangle(n: int, lower: bool, strict: bool = False) -> Any:
    """Return the mask of one triangle of a square matrix."""
    mask = np.tri(n, k=-int(strict), dtype=bool)
    return mask if lower else mask.T


def hermitian(a: Any, lower: bool) -> Any:
    """Return the Hermitian matrix that LAPACK sees when it reads only one triangle of ``a``."""
    return hermitian_from_lower(a) if lower else hermitian_from_lower(a.mT).mT


def columns(x: Any) -> Any:
    """Return a right-hand side as a matrix, so that a vector becomes one column."""
    return x[:, None] if x.ndim == 1 else x


def common(*arrays: Any) -> list[Any]:
    """Cast plain arrays to one dtype. SciPy's Schur methods go wrong on mixed real and complex."""
    dtype = np.result_type(*arrays, np.float32)
    return [x.astype(dtype, copy=False) for x in arrays]

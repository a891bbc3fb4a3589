"""Infers the types of an equation's operands and results from its primitive's structure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.core.primitive import PRIMITIVES, Primitive
from npgrad.core.structures import Elementwise, Movement, Reduction


def operand_dtypes(equation: Equation) -> tuple[np.dtype[Any], ...]:
    """Return the dtypes to which NumPy casts the operands of an elementwise equation."""
    op, dtype = equation.op, equation.out.dtype
    if op.ufunc is not None:
        return _loop(op.ufunc, equation.inputs)[:-1]
    if isinstance(op.structure, Elementwise) and op.structure.selects:
        return np.dtype(bool), dtype, dtype
    return (dtype,) * len(equation.inputs)


def result_dtype(op: Primitive, inputs: Sequence[Var]) -> np.dtype[Any] | None:
    """Return the dtype of the result, or ``None`` if the structure does not determine it."""
    structure = op.structure
    if op.ufunc is not None:
        return _loop(op.ufunc, inputs)[-1]
    if isinstance(structure, Reduction) and structure.combine is not None:
        combine = PRIMITIVES[structure.combine].ufunc
        assert combine is not None
        return combine.reduce(np.ones(1, inputs[0].dtype)).dtype
    if isinstance(structure, Movement) and op.mutates:
        return inputs[0].dtype
    return None


def _loop(ufunc: np.ufunc, inputs: Sequence[Var]) -> tuple[np.dtype[Any], ...]:
    return _resolve(
        ufunc, *[x.kind if x.kind in (int, float, complex) else x.dtype for x in inputs]
    )


@lru_cache(maxsize=None, typed=True)
def _resolve(ufunc: np.ufunc, *given: Any) -> tuple[np.dtype[Any], ...]:
    return ufunc.resolve_dtypes((*given, None))


def inferred(op: Primitive, *inputs: Var, **options: Any) -> Equation:
    """Return an equation of a ufunc or a reduction, with a new variable of the right type."""
    shapes = op.structure.result_shapes([x.shape for x in inputs], options)
    dtype = result_dtype(op, inputs)
    if shapes is None or dtype is None:
        raise TypeError(f"the structure of {op.name} does not give the type of its result")
    [shape] = shapes
    strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    on_gpu = next((x for x in inputs if x.device != "cpu"), None)
    if on_gpu is not None:
        out = Var(on_gpu.kind, shape, dtype, on_gpu.device, strides)
    else:
        out = Var(np.ndarray if shape else dtype.type, shape, dtype, "cpu", strides)
    return Equation(op, inputs, options, (out,))

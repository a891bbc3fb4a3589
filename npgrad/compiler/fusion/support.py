"""Decides which equations can become native code."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.fusion import products
from npgrad.compiler.fusion.functions import Elementwise, elementwise
from npgrad.compiler.fusion.reductions import ACCUMULATIONS
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import expect_value
from npgrad.compiler.ir.lengths import Length, broadcast_to_lengths, has_lengths, lengths_in
from npgrad.compiler.native import elements
from npgrad.compiler.passes.generalize import indexes_a_length
from npgrad.core import structures
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.region import SLOT
from npgrad.core.values import PYTHON_NUMBERS

MOVEMENTS = frozenset(
    "np.broadcast_to np.reshape np.transpose np.diagonal np.concatenate pack".split()
)
SCANS = {"np.cumsum": "add", "np.cumprod": "multiply"}
POSITIONS = {"np.argmax": "max_to", "np.argmin": "min_to"}
# On Python floats, the other functions may raise where NumPy gives inf or NaN.
_NEVER_RAISE = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)
_functions: dict[Any, Elementwise | None] = {}


def function_of(equation: Equation) -> Elementwise | None:
    """Return the function of an elementwise equation, or ``None`` if it has no native code.

    The results are cached, since a long trace keeps repeating the same few functions.
    """
    out = equation.out
    key = equation.op.name, out.kind, out.dtype, *[(x.kind, x.dtype) for x in equation.inputs]
    if key not in _functions:
        _functions[key] = _find_function(equation)
    return _functions[key]


def _find_function(equation: Equation) -> Elementwise | None:
    op, out, inputs = PRIMITIVES[equation.op.name], equation.out, equation.inputs
    given = [x.kind if x.kind in (int, float, complex) else x.dtype for x in inputs]
    if op.converts:
        return elementwise("astype", (inputs[0].dtype,), (inputs[0].dtype,), out.dtype, False)
    if equation.options:
        return None
    dtypes = tuple(elements.operand_dtypes(op, given, out.dtype))
    if not all(map(_can_hold, dtypes)):
        return None
    checks = out.kind is float and op.ufunc not in _NEVER_RAISE
    return elementwise(op.name, tuple([x.dtype for x in inputs]), dtypes, out.dtype, checks)


def _can_hold(dtype: np.dtype[Any]) -> bool:
    return elements.is_supported(dtype) and dtype != np.uint64


def _is_plain(x: Var, on_gpu: bool) -> bool:
    if x.kind is int and x.value is not None and abs(x.value) >= 2**63:
        return False
    return _can_hold(x.dtype) and 0 not in x.shape and not (on_gpu and x.dtype.kind == "c")


def can_lower(equation: Equation) -> bool:
    op, inputs = equation.op, equation.inputs
    if op is expect_value:
        x = inputs[0]
        return (
            x.device == "cpu" and x.dtype.kind in "bi" and x.kind is not int and _is_plain(x, False)
        )
    if len(equation.outputs) != 1 or op.multiple:
        return False
    out, name, structure = equation.out, op.name, op.structure
    on_gpu = out.device != "cpu"
    for x in (out, *inputs):
        if not _is_plain(x, on_gpu) or (x.is_array and x.device != out.device):
            return False
    if out.kind in (int, complex):
        return False
    if has_lengths(equation) and (on_gpu or not _suits_any_length(equation)):
        return False
    if op is broadcast_to_lengths:
        return True
    if isinstance(structure, structures.Elementwise) or op.converts:
        return _can_compute(equation, on_gpu)
    if op.indexed:
        return _can_index(equation, on_gpu)
    if name in MOVEMENTS:
        return all(_can_convert(x, out) for x in inputs)
    is_real = inputs[0].dtype.kind != "c"
    if isinstance(structure, structures.Reduction):
        if structure.combine in ACCUMULATIONS:
            return is_real or structure.combine == "np.add"
        return is_real and (
            name in POSITIONS or name == "np.linalg.norm" and inputs[0].dtype.kind == "f"
        )
    if on_gpu:
        return False
    if name in SCANS:
        return bool(inputs[0].shape) and out.dtype.kind != "b" and (is_real or name == "np.cumsum")
    if name in products.PRODUCTS:
        return products.is_worth_generating(equation)
    if name in products.OF_MATRICES:
        return products.is_small_system(equation)
    return side_of_search(equation) is not None


def _suits_any_length(equation: Equation) -> bool:
    """Return whether an equation's loops may stop early along the axes whose lengths vary."""
    name, first, out = equation.op.name, equation.inputs[0], equation.out
    if any(lengths_in(x.strides) for x in (out, *equation.inputs)):
        return False
    if name == "np.reshape":
        before, after = ([getattr(n, "var", n) for n in x.shape if n != 1] for x in (first, out))
        return before == after
    if name == "np.concatenate":
        return not isinstance(out.shape[equation.options["axis"]], Length)
    if name in POSITIONS:
        return len(first.shape) == 1 or len(first.shape) - len(out.shape) == 1
    if name == "constant_call":
        return not lengths_in(first.shape)
    return not indexes_a_length(equation)


def _can_convert(x: Var, to: Var) -> bool:
    """Return whether ``x`` converts to the dtype of ``to`` with no error or warning from NumPy."""
    if x.kind is int and to.dtype.kind in "iu":
        return _fits(x, to.dtype)
    return "biufc".index(x.dtype.kind) <= "biufc".index(to.dtype.kind)


def _fits(x: Var, dtype: np.dtype[Any]) -> bool:
    """Return whether a Python int is certain to fit an integer dtype."""
    if x.value is None:
        return bool(dtype == np.int64)
    return bool(np.iinfo(dtype).min <= x.value <= np.iinfo(dtype).max)


def _can_compute(equation: Equation, on_gpu: bool) -> bool:
    function = function_of(equation)
    if function is None or (on_gpu and (function.may_stop or function.needs_the_host)):
        return False
    for x, dtype in zip(equation.inputs, function.dtypes, strict=False):
        if x.kind is int:
            is_exact = x.value is None and equation.out.kind in PYTHON_NUMBERS
            if is_exact or (dtype.kind in "iu" and not _fits(x, dtype)):
                return False
    return True


def _can_index(equation: Equation, on_gpu: bool) -> bool:
    op, region, indices = equation.op, equation.options["region"], equation.indices
    if region.part is not None or (on_gpu and indices):
        return False
    if region.window and any(
        n % region.window.itemsize for n in (region.window.offset, *region.window.strides)
    ):
        return False
    if op.mutates and not (
        equation.out.is_array and _can_convert(equation.inputs[1], equation.out)
    ):
        return False
    if is_masked_fill(equation):
        return True
    for x in indices:
        if x.dtype == bool and (x.value is None or not x.shape or not x.value.any()):
            return False
    return True


def is_masked_fill(equation: Equation) -> bool:
    """Return whether an equation is ``x[mask] = number``."""
    region, inputs = equation.options["region"], equation.inputs
    if equation.op.name != "put" or region.window or region.index != (SLOT,):
        return False
    return inputs[2].dtype == bool and inputs[2].shape == inputs[0].shape and not inputs[1].shape


def side_of_search(equation: Equation) -> str | None:
    """Return ``side`` if an equation is ``np.searchsorted`` of two real arrays, else ``None``."""
    if (
        equation.op.name != "constant_call"
        or equation.options["function"].value is not np.searchsorted
    ):
        return None
    (args, keywords), inputs = equation.options["arguments"], equation.inputs
    positions = [getattr(x, "position", None) for x in args[:2]]
    if positions != [0, 1] or len(inputs) != 2 or any(x.dtype.kind not in "fi" for x in inputs):
        return None
    side = args[2] if args[2:] else keywords.get("side", "left")
    has_sorter = args[3:] or keywords.get("sorter") is not None
    return side if side in ("left", "right") and not has_sorter else None

"""What an equation becomes inside a kernel: an expression, or a call of NumPy's own loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu.numpy_loops import inner_loop
from npgrad.compiler.backends.formulas import (
    COMPUTED,
    FLOATS,
    INFIX,
    LIBM,
    LOADED,
    Term,
    formula_of,
    functions_in,
    render,
)
from npgrad.compiler.ir.graph import Equation
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.core.structures import Elementwise, Reduction

# The functions whose results are the same on every machine, as numba source.
EXACT = {
    **INFIX,
    "and": "({0} != 0) & ({1} != 0)",
    "or": "({0} != 0) | ({1} != 0)",
    "not": "{0} == 0",
    "abs": "abs({0})",
    "sqrt": "np.sqrt({0})",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
}
TEMPLATES = {
    **{name: f"np.{getattr(np, name).__name__}({{0}})" for name in LIBM if hasattr(np, name)},
    **{name: f"math.{name}({{0}})" for name in LIBM if not hasattr(np, name)},
    **{name: f"math.{name}({{0}}, {{1}})" for name in ("atan2", "hypot")},
    "pow": "{0} ** {1}",
    "where": "select({0}, {1}, {2})",
    **EXACT,
}


@cache  # NumPy builds a dtype's name anew on each read.
def type_name(dtype: np.dtype[Any]) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"


def is_sum(equation: Equation) -> bool:
    """Whether this is the one reduction that these kernels have."""
    structure = equation.op.structure
    return isinstance(structure, Reduction) and structure.combine == "np.add"


def is_exact(formula: Term | None) -> bool:
    return formula is not None and functions_in(formula) <= {*EXACT, "where"}


def loop_of(equation: Equation) -> tuple[int, int] | None:
    """NumPy's loop for an equation, unless its formula gives the same values without a call."""
    ufunc, dtype = equation.op.ufunc, equation.out.dtype
    if ufunc is None or dtype not in FLOATS or is_exact(formula_of(equation)):
        return None
    is_uniform = all(each == dtype for each in operand_dtypes(equation))
    return inner_loop(ufunc, dtype) if is_uniform else None


def expression(equation: Equation, operands: Sequence[str]) -> str:
    """The source for an equation that has a formula, with operands of the dtypes that it needs."""
    formula, kind = formula_of(equation), type_name(operand_dtypes(equation)[-1])
    assert formula is not None
    source = render(formula, TEMPLATES, operands, lambda x: f"{kind}({x})".replace("inf", "np.inf"))
    # numba computes some of libm's functions in float64 only.
    return source if is_exact(formula) else f"{type_name(equation.out.dtype)}({source})"


def can_compute(equation: Equation) -> bool:
    """Whether a numba kernel can compute this equation."""
    if is_sum(equation):
        return equation.inputs[0].dtype in COMPUTED
    if not isinstance(equation.op.structure, Elementwise) or equation.out.dtype not in COMPUTED:
        return False
    if not all(var.dtype in LOADED for var in equation.inputs):
        return False
    if not all(dtype in COMPUTED for dtype in operand_dtypes(equation)):
        return False
    return formula_of(equation) is not None or loop_of(equation) is not None

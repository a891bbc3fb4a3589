"""Which equations the interpreter can compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from npgrad.compiler.backends.cpu.expressions import is_sum
from npgrad.compiler.backends.cpu.numpy_loops import inner_loop, matmul_loop
from npgrad.compiler.backends.formulas import (
    COMPUTED,
    FLOATS,
    LOADED,
    Call,
    Term,
    formula_of,
    functions_in,
)
from npgrad.compiler.backends.interpreter.machine import MIXED, ON_VECTORS
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import expect_real, expect_value
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.core.structures import Contraction, Elementwise, Movement, Reduction, Stacked

DOUBLE, SINGLE = FLOATS
# By the primitive that combines the elements. Bools are 0 and 1, so max is "any" and min is "all".
FOLDS = {
    "np.add": "sum", "np.maximum": "max", "np.minimum": "min", "np.logical_or": "max",
    "np.logical_and": "min",
}  # fmt: skip
# The functions of one small matrix, and the largest order for each. Beyond it LAPACK pays.
SYSTEMS = {
    **dict.fromkeys(["np.linalg.solve", "np.linalg.inv", "inverse_or_nan", "np.linalg.det"], 16),
    "cofactors": 3,
}
MATMULS = ("np.matmul", "np.dot")
# What most of a scalar loop consists of, with its instruction.
ARITHMETIC: dict[np.ufunc | None, str] = {getattr(np, name): name for name in MIXED}


class Recipe(NamedTuple):
    """How an elementwise equation is computed: by its formula, or else by NumPy's float64 loop."""

    formula: Term | None
    loop: tuple[int, int] | None


_recipes: dict[Hashable, Recipe | None] = {}


def recipe_for(equation: Equation) -> Recipe | None:
    """It depends only on the primitive and the types, which a long trace keeps repeating."""
    key = equation.op.name, equation.out.dtype, *[(x.kind, x.dtype) for x in equation.inputs]
    if key not in _recipes:
        _recipes[key] = _find_recipe(equation)
    return _recipes[key]


def _find_recipe(equation: Equation) -> Recipe | None:
    structure, dtypes = equation.op.structure, operand_dtypes(equation)
    if not isinstance(structure, Elementwise) or not all(dtype in COMPUTED for dtype in dtypes):
        return None
    formula, ufunc = formula_of(equation), structure.ufunc or structure.on_floats
    if formula is not None and not all(map(_has_function, functions_in(formula))):
        formula = None
    is_nested = isinstance(formula, Call) and any(isinstance(x, Call) for x in formula.arguments)
    if (formula is None or is_nested) and ufunc and all(dtype in FLOATS for dtype in dtypes):
        if loop := inner_loop(ufunc, DOUBLE):
            return Recipe(None, loop)
    return None if formula is None else Recipe(formula, None)


def can_interpret(equation: Equation, small: Callable[[Var], bool]) -> bool:
    """Whether the interpreter can compute this equation."""
    op, inputs = equation.op, equation.inputs
    if op is expect_value:
        return _is_loadable(inputs[0]) and inputs[0].dtype == bool and small(inputs[0])
    if len(equation.outputs) != 1 or equation.out.device != "cpu":
        return False
    out, structure = equation.out, op.structure
    if out.kind is np.float64 and op.ufunc in ARITHMETIC:
        return inputs[0].dtype in LOADED and inputs[1].dtype in LOADED
    indices = equation.indices
    if any(index.value is None or index.device != "cpu" for index in indices):
        return False
    inputs = inputs[: len(inputs) - len(indices)]
    counts = is_sum(equation) and inputs[0].dtype == bool
    if (
        not all(map(_is_loadable, inputs))
        or not (counts or out.dtype in COMPUTED)
        or 0 in out.shape
    ):
        return False
    if op.mutates:
        exact = out.dtype == DOUBLE or inputs[1].dtype == out.dtype
        filled = all(np.any(x.value) if x.dtype == bool else np.size(x.value) for x in indices)
        return exact and filled and small(inputs[1]) and (op.name == "put" or out.dtype in FLOATS)
    if not small(out) or not (op.indexed or all(map(small, inputs))):
        return False
    # Where Python's ** would turn complex, the interpreter's gives NaN, which it tests for.
    if op is expect_real or op.converts or isinstance(structure, Movement):
        return True
    if isinstance(structure, Reduction):
        is_known = structure.combine in FOLDS or op.name == "np.linalg.norm"
        return is_known and (counts or inputs[0].dtype == out.dtype)
    if isinstance(structure, Stacked):
        is_one_matrix = len(inputs[0].shape) == 2 and len(inputs[-1].shape) <= 2
        fits = is_one_matrix and inputs[0].shape[0] <= SYSTEMS.get(op.name, 0)
        return fits and out.dtype == DOUBLE
    if isinstance(structure, Contraction):
        return op.name in MATMULS and out.dtype in FLOATS and matmul_loop() is not None
    return recipe_for(equation) is not None


def _has_function(name: str) -> bool:
    """Whether it has an instruction for a function of formulas, or can call NumPy's loop."""
    return name in ON_VECTORS or name == "where" or bool(inner_loop(getattr(np, name), DOUBLE))


def _is_loadable(var: Var) -> bool:
    return var.dtype in LOADED and var.device == "cpu" and 0 not in var.shape

"""The language of elementwise formulas, which every back end implements.

A formula is a Python expression in ``x``, ``y`` and ``z``. It may use numbers, ``inf``,
``+ - * /``, comparisons, ``and``, ``or``, ``not``, ``where``, ``abs``, and ``maximum`` and
``minimum``, which pass NaN on. It may also call the functions of C's math library in ``LIBM``.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from npgrad.compiler.ir.graph import Equation
from npgrad.compiler.ir.inference import operand_dtypes
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.structures import Elementwise, Reduction

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
COMPUTED = (*FLOATS, np.dtype(bool))  # What a kernel computes in.
LOADED = (*COMPUTED, np.dtype(np.int64), np.dtype(np.int32))  # What it can convert to those.

LIBM = frozenset(
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p pow hypot sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh floor ceil trunc rint erf erfc".split()
)
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide",
    ast.USub: "negative", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.Lt: "less",
    ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal", ast.Eq: "equal",
    ast.NotEq: "not_equal",
}  # fmt: skip
# What Python and C write alike.
INFIX = {
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}",
    "negative": "-{0}", "less": "{0} < {1}", "less_equal": "{0} <= {1}", "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}", "equal": "{0} == {1}", "not_equal": "{0} != {1}",
}  # fmt: skip
FUNCTIONS = frozenset({*_OPERATORS.values(), *LIBM, "where", "abs", "maximum", "minimum"})


class Call(NamedTuple):
    function: str
    arguments: tuple[Term, ...]


Term = Call | int | float  # An int is the position of an operand, and a float is a number.


@cache
def parse(formula: str) -> Term:
    return _term(ast.parse(formula, mode="eval").body)


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Name("x" | "y" | "z" as name):
            return "xyz".index(name)
        case ast.Name("inf"):
            return math.inf
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.Call(ast.Name(function), arguments, []) if function in FUNCTIONS:
            return Call(function, tuple(map(_term, arguments)))
        case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
            return Call(_OPERATORS[type(unary)], (_term(operand),))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) | ast.BoolOp(op, [a, b]):
            if type(op) in _OPERATORS:
                return Call(_OPERATORS[type(op)], (_term(a), _term(b)))
    raise ValueError(f"a formula cannot hold {ast.unparse(node)}")


def formula_of(equation: Equation) -> Term | None:
    """The formula of an elementwise equation, if it has one for the dtypes of its operands."""
    structure = equation.op.structure
    if not isinstance(structure, Elementwise) or structure.formula is None:
        return None
    if all(dtype.kind in structure.kinds for dtype in operand_dtypes(equation)):
        return parse(structure.formula)
    return None


def combiner_of(equation: Equation) -> Term | None:
    """The formula that takes one more element into a reduction, if it has one."""
    structure = equation.op.structure
    if not isinstance(structure, Reduction) or structure.combine is None:
        return None
    combine = PRIMITIVES[structure.combine].structure
    return parse(combine.formula) if isinstance(combine, Elementwise) and combine.formula else None


def functions_in(term: Term) -> set[str]:
    if not isinstance(term, Call):
        return set()
    return {term.function}.union(*map(functions_in, term.arguments))


def render(
    term: Term,
    templates: Mapping[str, str],
    operands: Sequence[str],
    number: Callable[[float], str],
) -> str:
    """A formula as source code, given a format string for each function."""
    if not isinstance(term, Call):
        return number(term) if isinstance(term, float) else operands[term]
    parts = [render(argument, templates, operands, number) for argument in term.arguments]
    return f"({templates[term.function].format(*parts)})"

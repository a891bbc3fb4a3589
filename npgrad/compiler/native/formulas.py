"""The language of elementwise formulas, which are printed as LLVM IR and as CUDA.

A formula is a Python expression in ``x``, ``y`` and ``z``. It may use numbers, ``inf``,
``+ - * /``, comparisons, ``and``, ``or``, ``not``, ``where``, ``abs``, and ``maximum`` and
``minimum``, which propagate NaN. It may also call the functions of C's math library in ``LIBM``.
"""

from __future__ import annotations

import ast
import math
from functools import cache
from typing import NamedTuple

from npgrad.core.primitive import Primitive
from npgrad.core.structures import Elementwise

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
    raise ValueError(f"a formula cannot contain {ast.unparse(node)}")


def formula_of(primitive: Primitive) -> Term | None:
    """Return the parsed formula of a primitive on floats, or ``None`` if it has none."""
    structure = primitive.structure
    if isinstance(structure, Elementwise) and structure.formula and "f" in structure.kinds:
        return parse(structure.formula)
    return None


def functions_in(term: Term) -> list[str]:
    if not isinstance(term, Call):
        return []
    return [term.function, *(name for part in term.arguments for name in functions_in(part))]

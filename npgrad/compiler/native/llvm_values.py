"""Prints the instructions that have no side effects as LLVM IR."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from npgrad.compiler.native import inline_math
from npgrad.compiler.native.elements import C_FUNCTIONS, MARKERS, is_multiplied_out
from npgrad.compiler.native.formulas import Call, Term, formula_of, parse
from npgrad.compiler.native.llvm_text import Text, Typed, suffix
from npgrad.compiler.native.numpy_loops import inner_loop
from npgrad.compiler.native.program import Instruction

_INTEGER = {"shr": "ashr", **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")}}
_INTEGER |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "below": "icmp ult"}
_CASTS = {"widen": "zext", "to_float": "sitofp", "bits": "bitcast", "from_bits": "bitcast"}
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FLOAT_COMPARISONS = {
    "less": "olt", "less_equal": "ole", "greater": "ogt", "greater_equal": "oge", "equal": "oeq",
    "not_equal": "une",
}  # fmt: skip
INSTRUCTIONS = {"abs": "fabs", **{name: name for name in "sqrt floor ceil trunc rint".split()}}
_FOLDED = ("exp", "log", "sin", "cos", "pow")  # LLVM simplifies these intrinsics on scalars.


class ValueWriter(Text):
    """Emits operations whose operands already have the current number of lanes and precision."""

    is_in_kernel = False  # For a single number, the C library is faster than inline code.
    uniform: Sequence[bool] = ()  # Which operands are the same in every lane.

    def value(self, x: Instruction, args: Sequence[str]) -> str:
        op, kind = x.op, x.args[-1].type
        if op == "apply":
            return self._function(x, args)
        if op in _INTEGER:
            return self.binary(_INTEGER[op], args[0], args[1], kind)
        if op in _CASTS:
            return self.cast(_CASTS[op], args[0], kind, x.type)
        if op == "not":
            return self.binary("xor", args[0], True, "b")
        if op == "select":
            return self.select(args[0], args[1], args[2], kind)
        if op in ("min", "max"):
            return self.intrinsic(f"s{op}", *args, kind="i")
        if op.endswith("_fits"):
            of, result = self.type("i"), f"{{{self.type('i')}, {self.type('b')}}}"
            intrinsic = f"llvm.s{op[:3]}.with.overflow.{suffix('i64', self.lanes)}"
            pair = self.call(result, intrinsic, (args[0], of), (args[1], of))
            return self.binary("xor", self.emit(f"extractvalue {result} {pair}, 1"), True, "b")
        if op in ("floordiv", "mod"):
            return self._divide(op, *args)
        if op == "truncate":
            types = f"{suffix('i64', self.lanes)}.{suffix(self.real, self.lanes)}"
            return self.call(self.type("i"), f"llvm.fptosi.sat.{types}", (args[0], self.type("f")))
        if op == "to_single":
            return self.cast("fpext", self.cast("fptrunc", args[0], "f", "float"), "float", "f")
        assert op in ("detach", "graft"), op
        return args[0]

    def _divide(self, op: str, x: str, y: str) -> str:
        """Emit ``//`` or ``%`` as in Python. Their guards may come later, so they must not trap."""

        def on_ints(op: str, a: str, b: str | int) -> str:
            return self.binary(op, a, b, "i")

        overflows = self.binary(
            "and", on_ints("icmp eq", x, -(2**63)), on_ints("icmp eq", y, -1), "b"
        )
        y = self.select(self.binary("or", overflows, on_ints("icmp eq", y, 0), "b"), 1, y, "i")
        rest = on_ints("srem", x, y)
        differ = on_ints("icmp slt", on_ints("xor", rest, y), 0)
        adjusts = self.binary("and", differ, on_ints("icmp ne", rest, 0), "b")
        if op == "mod":
            return on_ints("add", rest, self.select(adjusts, y, 0, "i"))
        return on_ints("sub", on_ints("sdiv", x, y), self.cast("zext", adjusts, "b", "i"))

    def _function(self, x: Instruction, args: Sequence[str]) -> str:
        primitive, last = x.data.primitive, x.args[-1].value
        if primitive.name in MARKERS:
            return args[0]
        if primitive.name in C_FUNCTIONS:
            return self.from_libm(C_FUNCTIONS[primitive.name], *args)
        if is_multiplied_out(x):
            return (
                self._half_power(args[0], last)
                if last % 1
                else self._whole_power(args[0], int(last))
            )
        if primitive.name == "np.divide" and last and abs(math.frexp(last)[0]) == 0.5:
            if 2.0**-100 < abs(last) < 2.0**100:  # Its reciprocal is exact.
                return self.binary("fmul", args[0], 1 / last)
        if (formula := formula_of(primitive)) is not None:
            return self._as(x.type, self._term(formula, args))
        return self._from_ufunc(primitive.fn, args, self.uniform)

    def formula(self, formula: str, args: Sequence[str]) -> str:
        return self._as("f", self._term(parse(formula), args))

    def _whole_power(self, x: str, n: int) -> str:
        total = x
        for bit in f"{abs(n):b}"[1:]:
            total = self.binary("fmul", total, total)
            total = self.binary("fmul", total, x) if bit == "1" else total
        return total if n > 0 else self.binary("fdiv", 1.0, total)

    def _half_power(self, x: str, n: float) -> str:
        """Emit a power such as ``x**1.5`` by a square root.

        As in C, -inf gives the power of inf.
        """
        x = self.select(self.binary("fcmp oeq", x, -math.inf), math.inf, x)
        root, whole = self.intrinsic("sqrt", x), self._whole_power(x, int(abs(n)))
        total = self.intrinsic("fabs", self.binary("fmul", whole, root))
        return total if n > 0 else self.binary("fdiv", 1.0, total)

    def _math(self, name: str, args: Sequence[str], uniform: Sequence[bool]) -> str:
        if name in INSTRUCTIONS:
            return self.intrinsic(INSTRUCTIONS[name], *args)
        if self.is_in_kernel and name in inline_math.ULP:
            return inline_math.emit(self, name, args[0])
        if self.is_in_kernel and hasattr(np, name):
            return self._from_ufunc(getattr(np, name), args, uniform)
        return self.intrinsic(name, *args) if name in _FOLDED else self.from_libm(name, *args)

    def _from_ufunc(self, ufunc: np.ufunc, args: Sequence[str], uniform: Sequence[bool]) -> str:
        if loop := inner_loop(ufunc, "f" if self.real == "float" else "d"):
            return self.from_loop(loop, args, uniform)
        assert self.real == "float", ufunc
        wide, self.real = [self.cast("fpext", x, "f", "double") for x in args], "double"
        value, self.real = self._from_ufunc(ufunc, wide, uniform), "float"
        return self.cast("fptrunc", value, "double", "f")

    def _as(self, kind: str, x: Typed) -> str:
        if x[1] == kind:
            return x[0]
        return self.select(x[0], 1.0, 0.0) if kind == "f" else self.binary("fcmp une", x[0], 0.0)

    def _term(self, term: Term, operands: Sequence[str]) -> Typed:
        if not isinstance(term, Call):
            return self.operand(term) if isinstance(term, float) else operands[term], "f"
        name = term.function
        parts = [self._term(argument, operands) for argument in term.arguments]
        if name in ("and", "or", "not"):
            p, q = [*(self._as("b", part) for part in parts), self.operand(True, "b")][:2]
            return self.binary("xor" if name == "not" else name, p, q, "b"), "b"
        if name == "where":
            condition, (p, q) = self._as("b", parts[0]), [self._as("f", x) for x in parts[1:]]
            return self.select(condition, p, q), "f"
        args = [self._as("f", part) for part in parts]
        x, y = args[0], args[-1]
        if name in _ARITHMETIC:
            return self.binary(_ARITHMETIC[name], x, y), "f"
        if name in _FLOAT_COMPARISONS:
            return self.binary(f"fcmp {_FLOAT_COMPARISONS[name]}", x, y), "b"
        if name == "negative":
            return self.emit(f"fneg {self.type('f')} {x}"), "f"
        if name in ("maximum", "minimum"):
            wins = self.binary("fcmp ogt" if name == "maximum" else "fcmp olt", x, y)
            return self.select(self.binary("fcmp uno", x, x), x, self.select(wins, x, y)), "f"
        is_plain = term.arguments == tuple(range(len(operands)))
        return self._math(name, args, self.uniform if is_plain else ()), "f"

"""LLVM IR for the instructions that only compute a value."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from npgrad.compiler.backends.formulas import LIBM, Call, Term, parse
from npgrad.compiler.native import inline_math
from npgrad.compiler.native.elements import C_FUNCTIONS, MARKERS, inner_loop_of
from npgrad.compiler.native.program import Function, Instruction
from npgrad.core.structures import Elementwise

TYPES = {"f": "double", "i": "i64", "b": "i1"}
_INTEGER = {"shr": "ashr", **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")}}
_COMPARISONS = {"lt": "slt", "le": "sle", "eq": "eq", "below": "ult"}
_CASTS = {
    "widen": "zext i1 {} to i64", "to_float": "sitofp i64 {} to double", "not": "xor i1 {}, true",
    "bits": "bitcast double {} to i64", "from_bits": "bitcast i64 {} to double",
}  # fmt: skip
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FLOAT_COMPARISONS = {
    "less": "olt", "less_equal": "ole", "greater": "ogt", "greater_equal": "oge", "equal": "oeq",
    "not_equal": "une",
}  # fmt: skip
_INTRINSICS = {name: name for name in "sqrt floor ceil trunc rint exp log sin cos pow".split()}
_INTRINSICS["abs"] = "fabs"
_MAX_MULTIPLIED = 32  # A whole power up to this is a chain of products.

Typed = tuple[str, str]  # The name of a value, and its type.


def literal(value: bool | int | float) -> str:
    if type(value) is float:
        return f"0x{struct.unpack('<Q', struct.pack('<d', value))[0]:016X}"
    return str(value).lower()


class ValueWriter:
    """Holds the lines of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.declarations: dict[str, str] = {}
        self.names: dict[Instruction, str] = {}
        self.is_in_kernel = False  # For one number, the C library is faster.
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, text: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return name

    def alloca(self, kind: str) -> str:
        name = self.fresh()
        self.allocas.append(f"{name} = alloca {kind}")
        return name

    def name(self, x: Instruction) -> str:
        return literal(x.data) if x.op == "constant" else self.names[x]

    def call(self, result: str, function: str, *args: Typed, traits: str = "") -> str:
        types = ", ".join(kind for _, kind in args)
        self.declarations.setdefault(function, f"declare {result} @{function}({types}) {traits}")
        text = f"call {result} @{function}({', '.join(f'{kind} {x}' for x, kind in args)})"
        if result != "void":
            return self.emit(text)
        self.lines.append(text)
        return ""

    def value(self, x: Instruction) -> str:
        op, args = x.op, [self.name(arg) for arg in x.args]
        kind = TYPES[x.args[-1].type]
        if op == "apply":
            return self.function(x.data, x.args, x.type)
        if op in _INTEGER:
            return self.emit(f"{_INTEGER[op]} {kind} {args[0]}, {args[1]}")
        if op in _COMPARISONS:
            return self.emit(f"icmp {_COMPARISONS[op]} {kind} {args[0]}, {args[1]}")
        if op in _CASTS:
            return self.emit(_CASTS[op].format(*args))
        if op == "select":
            return self.emit(f"select i1 {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if op in ("min", "max"):
            return self.call("i64", f"llvm.s{op}.i64", (args[0], "i64"), (args[1], "i64"))
        if op.endswith("_fits"):
            intrinsic = f"llvm.s{op[:3]}.with.overflow.i64"
            pair = self.call("{i64, i1}", intrinsic, (args[0], "i64"), (args[1], "i64"))
            return self.emit(f"xor i1 {self.emit(f'extractvalue {{i64, i1}} {pair}, 1')}, true")
        if op in ("floordiv", "mod"):
            return self._divide(op, *args)
        if op == "truncate":
            return self.call("i64", "llvm.fptosi.sat.i64.f64", (args[0], "double"))
        if op == "to_single":
            single = self.emit(f"fptrunc double {args[0]} to float")
            return self.emit(f"fpext float {single} to double")
        assert op in ("detach", "graft"), op
        return args[0]

    def _divide(self, op: str, x: str, y: str) -> str:
        """As Python does. The guards may come later, so no operand may trap."""
        emit = self.emit
        is_least = emit(f"icmp eq i64 {x}, {-(2**63)}")
        overflows = emit(f"and i1 {is_least}, {emit(f'icmp eq i64 {y}, -1')}")
        traps = emit(f"or i1 {overflows}, {emit(f'icmp eq i64 {y}, 0')}")
        y = emit(f"select i1 {traps}, i64 1, i64 {y}")
        rest = emit(f"srem i64 {x}, {y}")
        differ = emit(f"icmp slt i64 {emit(f'xor i64 {rest}, {y}')}, 0")
        adjusts = emit(f"and i1 {differ}, {emit(f'icmp ne i64 {rest}, 0')}")
        if op == "mod":
            return emit(f"add i64 {rest}, {emit(f'select i1 {adjusts}, i64 {y}, i64 0')}")
        return emit(f"sub i64 {emit(f'sdiv i64 {x}, {y}')}, {emit(f'zext i1 {adjusts} to i64')}")

    def function(self, f: Function, operands: Sequence[Instruction], kind: str) -> str:
        primitive, args = f.primitive, [self.name(arg) for arg in operands]
        structure = primitive.structure
        if primitive.name in MARKERS:
            return args[0]
        if primitive.name in C_FUNCTIONS:
            return self._from_libm(C_FUNCTIONS[primitive.name], args)
        if primitive.name == "np.power" and (n := operands[1].value) is not None:
            if 0 < abs(n) <= _MAX_MULTIPLIED and n == int(n):
                return self._whole_power(args[0], int(n))
            if 1 < abs(n) <= _MAX_MULTIPLIED and n % 1 == 0.5:
                return self._half_power(args[0], n)
        if isinstance(structure, Elementwise) and structure.formula and "f" in structure.kinds:
            return self._as(kind, self._term(parse(structure.formula), args))
        loop = inner_loop_of(primitive)
        assert loop is not None, primitive
        return self._inner_loop(*loop, args)

    def formula(self, formula: str, args: Sequence[str]) -> str:
        return self._as("f", self._term(parse(formula), args))

    def _whole_power(self, x: str, n: int) -> str:
        total = x
        for bit in f"{abs(n):b}"[1:]:
            total = self.emit(f"fmul double {total}, {total}")
            total = self.emit(f"fmul double {total}, {x}") if bit == "1" else total
        return total if n > 0 else self.emit(f"fdiv double 1.0, {total}")

    def _half_power(self, x: str, n: float) -> str:
        """Such as 1.5, by a square root. That of -inf is a power of inf, and has no sign."""
        is_least = self.emit(f"fcmp oeq double {x}, {literal(-math.inf)}")
        x = self.emit(f"select i1 {is_least}, double {literal(math.inf)}, double {x}")
        root, whole = self._from_libm("sqrt", [x]), self._whole_power(x, int(abs(n)))
        total = self._from_libm("abs", [self.emit(f"fmul double {whole}, {root}")])
        return total if n > 0 else self.emit(f"fdiv double 1.0, {total}")

    def _from_libm(self, name: str, args: Sequence[str]) -> str:
        if self.is_in_kernel and name in inline_math.FUNCTIONS:
            return inline_math.emit(self, literal, name, args[0])
        typed = [(x, "double") for x in args]
        if name in _INTRINSICS:
            return self.call("double", f"llvm.{_INTRINSICS[name]}.f64", *typed)
        return self.call("double", name, *typed, traits="nounwind readnone")

    def _inner_loop(self, address: int, data: int, args: Sequence[str]) -> str:
        """A ufunc's own loop, on one element."""
        emit, count = self.emit, len(args) + 1
        cells = [self.alloca("double") for _ in range(count)]
        pointers, steps = self.alloca(f"double*, i32 {count}"), self.alloca(f"i64, i32 {count + 1}")
        for i, cell in enumerate(cells):
            at = emit(f"getelementptr double*, double** {pointers}, i64 {i}")
            self.lines.append(f"store double* {cell}, double** {at}")
        for i, word in enumerate([8] * count + [1]):
            length = emit(f"getelementptr i64, i64* {steps}, i64 {i}")
            self.lines.append(f"store i64 {word}, i64* {length}")
        self.lines += [
            f"store double {x}, double* {at}" for x, at in zip(args, cells, strict=False)
        ]
        loop = emit(f"inttoptr i64 {address} to void (double**, i64*, i64*, i64)*")
        self.lines.append(
            f"call void {loop}(double** {pointers}, i64* {length}, i64* {steps}, i64 {data})"
        )
        return emit(f"load double, double* {cells[-1]}")

    def _as(self, kind: str, x: Typed) -> str:
        if x[1] == kind:
            return x[0]
        return self.emit(
            f"uitofp i1 {x[0]} to double" if kind == "f" else f"fcmp une double {x[0]}, 0.0"
        )

    def _term(self, term: Term, operands: Sequence[str]) -> Typed:
        if not isinstance(term, Call):
            return literal(term) if isinstance(term, float) else operands[term], "f"
        name, emit = term.function, self.emit
        parts = [self._term(argument, operands) for argument in term.arguments]
        if name in ("and", "or", "not"):
            p, q = [*(self._as("b", part) for part in parts), "true"][:2]
            return emit(f"{'xor' if name == 'not' else name} i1 {p}, {q}"), "b"
        if name == "where":
            condition, (p, q) = self._as("b", parts[0]), [self._as("f", x) for x in parts[1:]]
            return emit(f"select i1 {condition}, double {p}, double {q}"), "f"
        args = [self._as("f", part) for part in parts]
        x, y = args[0], args[-1]
        if name in _ARITHMETIC:
            return emit(f"{_ARITHMETIC[name]} double {x}, {y}"), "f"
        if name in _FLOAT_COMPARISONS:
            return emit(f"fcmp {_FLOAT_COMPARISONS[name]} double {x}, {y}"), "b"
        if name == "negative":
            return emit(f"fneg double {x}"), "f"
        if name in ("maximum", "minimum"):
            wins = emit(f"fcmp {'ogt' if name == 'maximum' else 'olt'} double {x}, {y}")
            wins = emit(f"or i1 {wins}, {emit(f'fcmp uno double {x}, 0.0')}")
            return emit(f"select i1 {wins}, double {x}, double {y}"), "f"
        assert name in LIBM or name == "abs", name
        return self._from_libm(name, args), "f"

"""Emits the instructions that apply an elementwise primitive to single elements of any dtype."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.complex_functions import ON_COMPLEX, Real
from npgrad.compiler.native.numpy_loops import inner_loop
from npgrad.compiler.native.program import (
    BOOL,
    FLOAT64,
    OVERFLOW,
    ZERO_DIVISOR,
    Buffer,
    Function,
    Instruction,
    Reason,
)
from npgrad.core.primitive import PRIMITIVES, Primitive
from npgrad.core.structures import Elementwise

DType = np.dtype[Any]


class Complex(NamedTuple):
    real: Instruction
    imag: Instruction


Element = Instruction | Complex


class NoNativeCode(Exception):
    """The operation has to run as a call into Python."""


# The functions of ``math`` that have no ufunc, with their names in the C library.
C_FUNCTIONS = {
    "math.erf": "erf", "math.erfc": "erfc", "math.lgamma": "lgamma", "math.gamma": "tgamma",
}  # fmt: skip
# These primitives return their first operand, and differ only in their derivatives.
MARKERS = ("slope", "kink", "at_kink")
_CONVERSIONS = {"astype", "astype_exact", "np.copy", "float", "item", "from_number"}
_MAX_MULTIPLIED = 32
_NEED_THEIR_TYPE = ("np.nextafter", "np.spacing")  # They cannot be computed in a wider dtype.
_SAME_ON_REALS = {"positive", "conjugate"}
_STANDS_FOR = {
    "math.fmod": "np.fmod", "math.radians": "np.radians", "math.degrees": "np.degrees",
    "math.copysign": "np.copysign", "math.nextafter": "np.nextafter",
}  # fmt: skip


def is_supported(dtype: DType) -> bool:
    """Return whether programs can hold elements of a dtype."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fdFD")


def as_ufunc(primitive: Primitive) -> Primitive:
    """Replace the primitive of an operator or a ``math`` function by that of its ufunc, if any."""
    structure = primitive.structure
    if primitive.name in _STANDS_FOR:
        return PRIMITIVES[_STANDS_FOR[primitive.name]]
    if isinstance(structure, Elementwise) and primitive.fn is not primitive.ufunc:
        if ufunc := structure.ufunc or structure.on_floats:
            is_alias = primitive.name.startswith(("operator.", "math.", "cmath."))
            return PRIMITIVES[f"np.{ufunc.__name__}"] if is_alias else primitive
    return primitive


def has_native_code(primitive: Primitive, kind: str = "f") -> bool:
    """Return whether a primitive has native code for float operands and a result of this kind."""
    if primitive.name in C_FUNCTIONS or primitive.name in MARKERS:
        return True
    structure = primitive.structure
    if not isinstance(structure, Elementwise):
        return False
    if structure.formula is not None and "f" in structure.kinds:
        return True
    ufunc = primitive.fn
    return kind == "f" and isinstance(ufunc, np.ufunc) and inner_loop(ufunc, "d") is not None


def is_multiplied_out(x: Instruction) -> bool:
    """Return whether an ``apply`` is a power computed by products and at most one square root."""
    n = x.args[-1].value
    if x.data.primitive.name != "np.power" or n is None or not 0 < abs(n) <= _MAX_MULTIPLIED:
        return False
    return bool(n % 1 == 0 or (n % 1 == 0.5 and abs(n) > 1))


def load(b: Builder, buffer: Buffer, address: Operand) -> Element:
    if buffer.width == 2:
        return Complex(b.load(buffer, address), b.load(buffer, b.op("add", address, 1)))
    value = b.load(buffer, address)
    if buffer.dtype == np.uint64:
        b.guard(b.op("le", 0, value), OVERFLOW)
    return value


def store(b: Builder, buffer: Buffer, address: Operand, x: Element, op: str = "store") -> None:
    """Emit a store of an element, or the accumulation that ``op`` names."""
    for i, part in enumerate(parts(x)):
        if op == "store":
            b.store(buffer, b.op("add", address, i), part)
        else:
            b.accumulate(op, buffer, b.op("add", address, i), part)


def parts(x: Element) -> tuple[Instruction, ...]:
    return x if isinstance(x, Complex) else (x,)


def _by_part(f: Callable[..., Instruction], *xs: Element) -> Element:
    results = [f(*each) for each in zip(*map(parts, xs), strict=True)]
    return Complex(*results) if len(results) == 2 else results[0]


def select(b: Builder, condition: Instruction, x: Element, y: Element) -> Element:
    return _by_part(lambda p, q: b.op("select", condition, p, q), x, y)


def constant(b: Builder, number: Any) -> Element:
    number = number.item() if isinstance(number, np.generic | np.ndarray) else number
    if type(number) is complex:
        return Complex(b.constant(number.real), b.constant(number.imag))
    return b.constant(number)


def truth(b: Builder, x: Element) -> Instruction:
    if isinstance(x, Complex):
        return b.op("or", truth(b, x.real), truth(b, x.imag))
    if x.type == "f":
        return b.test("np.not_equal", x, 0.0)
    return x if x.type == "b" else b.op("not", b.op("eq", x, 0))


def convert(b: Builder, x: Element, to: DType) -> Element:
    """Convert an element to another dtype.

    An integer that does not fit stops the run, or wraps around if the builder has ``wraps`` set.
    """
    if to.kind == "b":
        return truth(b, x)
    if to.kind == "c":
        real = np.finfo(to).dtype
        both = x if isinstance(x, Complex) else Complex(x, b.constant(0.0))
        return _by_part(lambda part: parts(convert(b, part, real))[0], both)
    if isinstance(x, Complex):
        raise NoNativeCode  # NumPy has to warn that it discards the imaginary part.
    if x.type == "b":
        x = b.op("select", x, 1.0, 0.0) if to.kind == "f" else b.op("widen", x)
    if to.kind == "f":
        x = b.op("to_float", x) if x.type == "i" else x
        return x if to.itemsize == 8 or x.op == "to_single" else b.op("to_single", x)
    if x.type == "f":
        b.guard(b.test("np.less", b.apply("np.absolute", x), 2.0**63), OVERFLOW)
        x = x.args[0] if x.op == "to_float" and not b.wraps else b.op("truncate", x)
    elif b.wraps and to.itemsize < 8:
        unused = 64 - 8 * to.itemsize
        if to.kind == "u":
            return b.op("and", x, 2 ** (64 - unused) - 1)
        return b.op("shr", b.op("shl", x, unused), unused)
    if to != np.int64:
        limits = np.iinfo(to)
        low, high = b.op("le", int(limits.min), x), b.op("le", x, min(int(limits.max), 2**63 - 1))
        b.guard(b.op("and", low, high), OVERFLOW)
    return x


def operand_dtypes(primitive: Primitive, given: Sequence[Any], result: DType) -> Sequence[DType]:
    """Return the dtypes to which the operands are converted.

    ``given`` holds the operands' own dtypes, or their types if they are Python numbers.
    """
    primitive = as_ufunc(primitive)
    if primitive.ufunc is not None:
        return primitive.ufunc.resolve_dtypes((*given, None))[:-1]
    if primitive.name == "np.where":
        return BOOL, result, result
    if primitive.name == "complex" or primitive.name.startswith("math."):
        return [np.result_type(x, FLOAT64) for x in given]
    return [np.dtype(x) for x in given]


def compute(
    b: Builder,
    primitive: Primitive,
    options: Mapping[str, Any],
    operands: Sequence[Element],
    dtypes: Sequence[DType],
    result: DType,
) -> Element:
    """Emit one element of a primitive's result. The operands are first converted to ``dtypes``."""
    if not all(map(is_supported, (*dtypes, result))):
        raise NoNativeCode
    primitive = as_ufunc(primitive)
    xs: list[Any] = [convert(b, x, to) for x, to in zip(operands, dtypes, strict=True)]
    name, kinds = primitive.name, {dtype.kind for dtype in dtypes}
    short = primitive.ufunc.__name__ if primitive.ufunc else name
    y: Element
    if name in _CONVERSIONS or (short in _SAME_ON_REALS and "c" not in kinds):
        y = xs[0]
    elif name == "np.where":
        y = select(b, *xs)
    elif name == "stop_gradient":
        y = _by_part(lambda part: b.op("detach", part) if part.type == "f" else part, xs[0])
    elif name == "imag_of_real":
        y = b.constant(0)
    elif short in _LOGICAL:
        y = b.op(_LOGICAL[short], *[truth(b, x) for x in xs])
    elif "c" in kinds or result.kind == "c":
        y = _on_complex(b, short, [convert(b, x, np.dtype(complex)) for x in xs])
    elif "f" in kinds:
        y = _on_floats(b, primitive, options, [convert(b, x, FLOAT64) for x in xs], result)
    else:
        y = _on_integers(b, short, xs, result)
    return convert(b, y, result)


_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not"}


def _on_floats(
    b: Builder, primitive: Primitive, options: Mapping[str, Any], xs: list[Any], result: DType
) -> Instruction:
    if primitive.name == "math.hypot" and xs:
        total = b.apply("np.absolute", xs[0]) if len(xs) == 1 else xs[0]
        for x in xs[1:]:
            total = b.apply("np.hypot", total, x)
        return total
    if primitive.name == "np.signbit":
        return b.op("lt", b.op("bits", xs[0]), 0)
    if result.kind not in "fb" or not has_native_code(primitive, result.kind):
        raise NoNativeCode
    if primitive.name in _NEED_THEIR_TYPE and result != FLOAT64:
        raise NoNativeCode
    f = Function(primitive, tuple(options.items()))
    return b.apply(f, *xs, kind="b" if result.kind == "b" else "f")


def checked(b: Builder, op: str, x: Operand, y: Operand) -> Instruction:
    """Emit ``add``, ``sub`` or ``mul``, with a guard against overflow unless integers wrap."""
    if not b.wraps:
        b.guard(b.op(f"{op}_fits", x, y), OVERFLOW)
    return b.op(op, x, y)


_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul"}
_ON_INTS = {
    "maximum": "max", "fmax": "max", "minimum": "min", "fmin": "min", "bitwise_and": "and",
    "bitwise_or": "or", "bitwise_xor": "xor", "less": "lt", "less_equal": "le", "equal": "eq",
}  # fmt: skip
_MIRRORED = {"greater": "lt", "greater_equal": "le"}


def _on_integers(b: Builder, name: str, xs: list[Instruction], result: DType) -> Instruction:
    if name == "invert" and result.kind == "b":
        return b.op("not", xs[0])
    if xs[0].type == "b" and name.startswith("bitwise_") and name in _ON_INTS:
        return b.op(_ON_INTS[name], *xs)
    xs = [b.op("widen", x) if x.type == "b" else x for x in xs]
    x, y = xs[0], xs[-1]
    if name in _ARITHMETIC:
        return checked(b, _ARITHMETIC[name], x, y)
    if name in _ON_INTS:
        return b.op(_ON_INTS[name], x, y)
    if name in _MIRRORED:
        return b.op(_MIRRORED[name], y, x)
    if name in ("floor_divide", "remainder"):
        b.guard(truth(b, y), ZERO_DIVISOR)
        b.guard(b.op("or", b.op("lt", -(2**63), x), b.op("not", b.op("eq", y, -1))), OVERFLOW)
        return b.op("floordiv" if name == "floor_divide" else "mod", x, y)
    if name in ("left_shift", "right_shift"):
        b.guard(b.op("below", y, 63), OVERFLOW)
        return (
            b.op("shr", x, y) if name == "right_shift" else checked(b, "mul", x, b.op("shl", 1, y))
        )
    if name == "power":
        return _integer_power(b, x, y)
    match name:
        case "not_equal":
            return b.op("not", b.op("eq", x, y))
        case "negative":
            return checked(b, "sub", 0, x)
        case "absolute":
            return b.op("max", x, checked(b, "sub", 0, x))
        case "square":
            return checked(b, "mul", x, x)
        case "invert":
            return b.op("xor", x, -1)
        case "sign":
            return b.op("max", b.op("min", x, 1), -1)
        case "floor" | "ceil" | "trunc":
            return x
        case "isfinite" | "isnan" | "isinf":
            return b.constant(name == "isfinite")
    raise NoNativeCode


def _integer_power(b: Builder, x: Instruction, y: Instruction) -> Instruction:
    if y.op == "constant" and 0 <= y.data <= 16:
        total = b.constant(1)
        for _ in range(y.data):
            total = checked(b, "mul", total, x)
        return total
    b.guard(b.op("le", 0, y), Reason("a power of integers has a negative exponent"))
    power = b.apply("np.power", b.op("to_float", x), b.op("to_float", y))
    b.guard(b.test("np.less", b.apply("np.absolute", power), 2.0**50), OVERFLOW)
    return b.op("truncate", b.apply("np.rint", power))


_OF_BOTH_PARTS = {
    "equal": "and",
    "not_equal": "or",
    "isnan": "or",
    "isinf": "or",
    "isfinite": "and",
}


def _on_complex(b: Builder, name: str, xs: list[Any]) -> Element:
    if name in _OF_BOTH_PARTS:
        tests = [b.test(f"np.{name}", *each) for each in zip(*xs, strict=True)]
        return b.op(_OF_BOTH_PARTS[name], *tests)
    if name not in ON_COMPLEX:
        raise NoNativeCode
    results = [y.x for y in ON_COMPLEX[name](*[(Real(b, x), Real(b, y)) for x, y in xs])]
    return Complex(*results) if len(results) == 2 else results[0]

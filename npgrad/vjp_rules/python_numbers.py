"""Rules for ``float``, ``complex``, NumPy's scalar types, ``math`` and ``cmath``.

Only capture sees these calls. Each value is computed by the original function, so that results and
exceptions are those of the plain program.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
import sys
from typing import Any

import numpy as np

from npgrad.core.operands import as_array, as_operand
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.registry import handlers, register
from npgrad.core.rule_binding import Rule
from npgrad.core.structures import Elementwise
from npgrad.core.values import Value, live_nodes, raw
from npgrad.dispatch import Op, to_host
from npgrad.errors import function_name
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import may_need_derivative
from npgrad.vjp_rules import arithmetic, elementwise_ufuncs  # noqa: F401 - their rules serve here too
from npgrad.vjp_rules.slopes import hypot_slope

_to_float = Op(
    "float",
    lambda x: float(x),
    lambda g, x_shape: g.reshape(x_shape),
    structure=Elementwise(),
    linear=True,
    converts=True,
)
_to_complex = Op(
    "complex",
    lambda x, y: complex(x, y),
    lambda g: g,
    lambda g: g * 1j,
    structure=Elementwise(),
    linear=True,
)


def _number(result: Any) -> Any:
    """Unwrap a result that no level tracks, so that it is a plain Python number."""
    return raw(result) if isinstance(result, Value) and not live_nodes(result) else result


@composite(float)
def float_(x: Any = 0.0, /) -> Any:
    return _number(x if type(raw(x)) is float else _to_float(to_host(x)))


@composite(complex)
def complex_(real: Any = 0, imag: Any = 0) -> Any:
    return _number(_to_complex(to_host(real), to_host(imag)))


def _define_scalar_type(kind: Any) -> None:
    def convert(x: Any, imag: Any = None, /) -> Any:
        result = as_array(x if imag is None else complex_(x, imag)).astype(kind, copy=False)
        return result if result.ndim else result[()]

    register(kind, "composite", convert)


for _kind in (np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128):
    _define_scalar_type(_kind)


def _define(func: Any, op: Op, convert: Any = float_) -> None:
    register(func, "primitive", lambda *args: _number(op(*map(convert, args))))


def _like(func: Any, ufunc: np.ufunc) -> Op:
    """Return a primitive that ``func`` computes, with the rules of ``ufunc``."""
    name, model = f"{func.__module__}.{func.__name__}", PRIMITIVES[function_name(ufunc)]
    assert isinstance(model, Op) and isinstance(model.structure, Elementwise)
    structure = Elementwise()
    if func is not math.remainder:  # It has the rules of np.fmod, but other values.
        structure = Elementwise(formula=model.structure.formula, on_floats=ufunc)
    op = model.computed_by(name, func, structure)
    op.label, op.linear = name, False
    return op


_BOTH = {
    "sqrt": np.sqrt, "exp": np.exp, "log10": np.log10, "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh,
    "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
}  # fmt: skip
_REAL_ONLY = {
    "cbrt": np.cbrt, "exp2": np.exp2, "expm1": np.expm1, "log2": np.log2, "log1p": np.log1p,
    "atan2": np.arctan2, "fabs": np.fabs, "fmod": np.fmod, "pow": np.power, "radians": np.radians,
    "degrees": np.degrees, "copysign": np.copysign, "nextafter": np.nextafter, "remainder": np.fmod,
}  # fmt: skip
for _name, _ufunc in {**_BOTH, **_REAL_ONLY}.items():
    _define(getattr(math, _name), _like(getattr(math, _name), _ufunc))
for _name, _ufunc in _BOTH.items():
    _define(getattr(cmath, _name), _like(getattr(cmath, _name), _ufunc), complex_)


def _define_log(func: Any, convert: Any) -> None:
    op = _like(func, np.log)

    @composite(func)
    def log(x: Any, base: Any = None, /) -> Any:
        value = op(convert(x))
        return _number(value if base is None else value / op(convert(base)))


_define_log(math.log, float_)
_define_log(cmath.log, complex_)

_SLOPE_OF_ERF = 2 / math.sqrt(math.pi)
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _digamma(x: Any) -> Any:
    """Compute digamma with NumPy calls, so that it is differentiable and needs no SciPy."""
    reflected = x < 0.5
    z = np.where(reflected, 1 - x, x)
    far = z + 12  # From here on, the asymptotic series is exact to rounding.
    series = sum(b / (2 * k) * far ** (-2.0 * k) for k, b in enumerate(BERNOULLI, 1))
    value = np.log(far) - 0.5 / far - series - np.sum(1 / (z + np.arange(12)))
    return np.where(reflected, value - np.pi / np.tan(np.pi * np.where(reflected, x, 0.25)), value)


_SPECIAL: dict[Any, Any] = {
    math.erf: lambda g, x: g * _SLOPE_OF_ERF * np.exp(-x * x),
    math.erfc: lambda g, x: g * -_SLOPE_OF_ERF * np.exp(-x * x),
    math.lgamma: lambda g, x: g * _digamma(x),
    math.gamma: lambda g, x, out: g * out * _digamma(x),
}


def _define_special(func: Any, rule: Rule) -> None:
    _define(func, Op(f"math.{func.__name__}", lambda x: func(x), rule, structure=Elementwise()))


for _func, _rule in _SPECIAL.items():
    _define_special(_func, _rule)

_fsum = Op(
    "math.fsum", lambda *terms: math.fsum(terms), lambda g: g, structure=Elementwise(), linear=True
)


def _hypot_vjp(g: Any, sides: Any, position: int, out: Any) -> Any:
    # Only a second derivative needs the length of the other sides.
    others = sides[:position] + sides[position + 1 :] if may_need_derivative(out) else ()
    rest = functools.reduce(np.hypot, others) if others else 0.0
    return g * hypot_slope(sides[position], rest, out)


_hypot = Op("math.hypot", lambda *sides: math.hypot(*sides), _hypot_vjp, structure=Elementwise())
_define(math.hypot, _hypot)
_ldexp = Op(
    "math.ldexp",
    lambda x, *, i: math.ldexp(x, i),
    lambda g, i: np.ldexp(g, i),
    structure=Elementwise(),
)


@composite(math.fsum)
def fsum(terms: Any, /) -> Any:
    return _number(_fsum(*map(float_, terms)))


@composite(math.prod)
def prod(factors: Any, /, *, start: Any = 1) -> Any:
    return functools.reduce(operator.mul, factors, start)


@composite(math.dist)
def dist(p: Any, q: Any, /) -> Any:
    return _number(_hypot(*[float_(a) - float_(b) for a, b in zip(p, q, strict=True)]))


@composite(math.ldexp)
def ldexp(x: Any, i: Any, /) -> Any:
    return _number(_ldexp(float_(x), i=operator.index(i)))


@composite(math.modf)
def modf(x: Any, /) -> tuple[Any, Any]:
    return tuple(map(float_, np.modf(float_(x))))


@composite(math.frexp)
def frexp(x: Any, /) -> tuple[Any, int]:
    mantissa, exponent = np.frexp(float_(x))
    return float_(mantissa), int(exponent)


@composite(cmath.phase)
def phase(z: Any, /) -> Any:
    z = complex_(z)
    return handlers[math.atan2](z.imag, z.real)


@composite(cmath.polar)
def polar(z: Any, /) -> tuple[Any, Any]:
    return abs(complex_(z)), phase(z)


@composite(cmath.rect)
def rect(r: Any, phi: Any, /) -> Any:
    r = float_(r)
    return complex_(r * handlers[math.cos](phi), r * handlers[math.sin](phi))


def _define_test(func: Any) -> None:
    op = Op(
        f"{func.__module__}.{func.__name__}",
        lambda *xs, options: func(*xs, **options),
        structure=Elementwise(),
    )
    register(
        func,
        "constant",
        lambda *xs, **options: bool(op(*[to_host(as_operand(x)) for x in xs], options=options)),
    )


for _module in (math, cmath):
    for _name in ("isnan", "isinf", "isfinite", "isclose"):
        _define_test(getattr(_module, _name))
if sys.version_info >= (3, 12):
    composite(math.sumprod)(lambda p, q: sum(a * b for a, b in zip(p, q, strict=True)))
if sys.version_info >= (3, 13):
    _FMA_RULES = (lambda g, y: g * y, lambda g, x: g * x, lambda g: g)
    _define(
        math.fma,
        Op("math.fma", lambda x, y, z: math.fma(x, y, z), *_FMA_RULES, structure=Elementwise()),
    )

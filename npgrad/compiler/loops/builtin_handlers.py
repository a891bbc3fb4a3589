"""Translates Python's built-in functions on numbers and objects, and ``math`` and ``operator``."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from types import FunctionType
from typing import Any

import numpy as np

from npgrad.capture.entered_functions import special_method
from npgrad.compiler.loops import (
    arrays,
    attributes,
    indexing,
    inputs,
    operators,
    scalars,
    stand_ins,
    wording,
)
from npgrad.compiler.loops.float_errors import ErrorState
from npgrad.compiler.loops.handlers import handles
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    UNBOUND,
    Array,
    Constant,
    Function,
    Method,
    Number,
    Result,
    Symbol,
    Then,
    Tuple,
    Unsupported,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import FLOAT64, INT64
from npgrad.core import registry


def _define_extremum(function: Any, comparison: str) -> None:
    @handles(function)
    def extremum(t: Translation, first: Symbol, /, *rest: Symbol, **keywords: Symbol) -> Result:
        xs: Any = [first, *rest]
        if not rest or keywords or not all(isinstance(x, Number | Array) for x in xs):
            return t.stand_in(
                "extremum",
                t.boolean(function is max),
                Tuple(tuple(xs)) if rest else first,
                **keywords,
            )
        if (
            any(isinstance(x, Array) for x in xs)
            or len({family(kind) for x in xs for kind in x.kinds}) > 1
        ):
            return t.stand_in(
                "extremum", t.boolean(function is max), Tuple(tuple(xs)), Constant(stand_ins.itself)
            )
        best = first
        for x in xs[1:]:
            wins = scalars.compute(
                t,
                registry.lookup(getattr(operator, comparison)),
                [x, best],  # type: ignore[list-item]
                notes_ties=False,
            )
            best = scalars.select(t, wins.x, x, best)  # type: ignore[arg-type]
        return best


_define_extremum(min, "lt")
_define_extremum(max, "gt")


@handles(abs)
def _abs(t: Translation, x: Symbol, /) -> Result:
    return operators.unary(t, "abs", x)


@handles(bool, operator.truth)
def _bool(t: Translation, x: Symbol, /) -> Result:
    return operators.truth(t, x)


def _define_operator(function: Any, name: str) -> None:
    handles(function)(lambda t, a, b, /: operators.binary(t, name, a, b))


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lt le gt ge eq ne".split():
    _define_operator(getattr(operator, f"__{_name}__"), _name)
_define_operator(pow, "pow")
handles(operator.neg)(lambda t, x, /: operators.unary(t, "neg", x))
handles(operator.getitem)(lambda t, x, index, /: operators.subscript(t, x, index))
handles(operator.index)(lambda t, x, /: t.integer(indexing.as_integer(t, x)))


def _real(t: Translation, x: Symbol) -> Number:
    has_axes = isinstance(x, Array) and x.ndim > 0
    if not isinstance(x, Number | Array) or x.dtype.kind == "c" or has_axes:
        raise Unsupported(f"it uses {wording.describe(x)} where a real number is needed")
    return arrays.scalar(t, x)


@handles(float)
def _float(t: Translation, x: Symbol, /) -> Result:
    if method := attributes.special(t, x, "__float__"):
        return t.invoke(method, x)
    if isinstance(x, Constant) and type(x.value) is str:
        try:
            return t.literal(float(x.value))
        except ValueError:
            raise Unsupported("it calls float on a string that is not a number") from None
    return t.number(elements.convert(t.b, _real(t, x).x, FLOAT64), float)


def _define_rounding(function: Any, ufunc: str) -> None:
    @handles(function)
    def to_int(t: Translation, x: Symbol, /) -> Result:
        value: Any = _real(t, x).x
        value = t.b.apply(ufunc, value) if value.type == "f" else value
        return t.integer(elements.convert(t.b, value, INT64))  # type: ignore[arg-type]


for _function, _name in (
    (int, "trunc"),
    (math.trunc, "trunc"),
    (math.floor, "floor"),
    (math.ceil, "ceil"),
    (round, "rint"),
):
    _define_rounding(_function, f"np.{_name}")


def _define_test(function: Any) -> None:
    @handles(function)
    def test(t: Translation, x: Symbol, /) -> Result | None:
        if not isinstance(x, Number):
            return None
        return t.boolean(scalars.operate(t, f"np.{function.__name__}", x).x)  # type: ignore[arg-type]


for _test in math.isnan, math.isinf, math.isfinite, cmath.isnan, cmath.isinf, cmath.isfinite:
    _define_test(_test)


def _class_of(t: Translation, x: Symbol) -> type:
    if isinstance(x, Number):
        return next(iter(scalars.settled(t, x).kinds))
    if isinstance(x, Array | Constant):
        return np.ndarray if isinstance(x, Array) else type(x.value)
    kind = FunctionType if isinstance(x, Function) else getattr(x, "kind", None)
    if not isinstance(kind, type):
        raise Unsupported(f"it calls type, isinstance or callable on {wording.describe(x)}")
    t.classes_in_use.add(kind)
    return kind


@handles(type)
def _type(t: Translation, x: Symbol, /) -> Result:
    return Constant(_class_of(t, x))


def _classes(x: Symbol) -> Any:
    if not isinstance(x, Tuple | Constant):
        raise Unsupported("isinstance is given something other than classes")
    return tuple(map(_classes, x.items)) if isinstance(x, Tuple) else x.value


@handles(isinstance)
def _isinstance(t: Translation, x: Symbol, classes: Symbol, /) -> Result:
    if not isinstance(x, Number):
        return t.boolean(issubclass(_class_of(t, x), _classes(classes)))
    others = [kind for kind in x.kinds if not issubclass(kind, _classes(classes))]
    return t.boolean(
        t.all_of([t.b.op("not", t.b.op("eq", x.tag, tag_of(kind))) for kind in others])
    )


@handles(callable)
def _callable(t: Translation, x: Symbol, /) -> Result:
    return t.boolean(
        isinstance(x, Method) or special_method(_class_of(t, x), "__call__") is not None
    )


def _name_in(x: Symbol) -> str:
    if not isinstance(x, Constant) or type(x.value) is not str:
        raise Unsupported("the name given to getattr, hasattr or setattr varies between iterations")
    return x.value


@handles(getattr)
def _getattr(t: Translation, x: Symbol, name: Symbol, default: Symbol | None = None, /) -> Result:
    return attributes.get(t, x, _name_in(name), default)


@handles(hasattr)
def _hasattr(t: Translation, x: Symbol, name: Symbol, /) -> Result:
    return Then(
        lambda: attributes.get(t, x, _name_in(name), UNBOUND),
        lambda found, _: t.boolean(found is not UNBOUND),
    )


handles(setattr)(lambda t, x, name, value, /: attributes.set_(t, x, _name_in(name), value))
handles(object.__setattr__)(
    lambda t, x, name, value, /: attributes.set_(t, x, _name_in(name), value, directly=True)
)


@handles(super)
def _super(
    t: Translation, cls: Symbol | None = None, this: Symbol | None = None, /
) -> Result | None:
    frame = t.frame
    if cls is None and "__class__" in frame.cells:
        name, cell = frame.flow.first_argument, frame.cells.get(frame.flow.first_argument)
        own = (
            inputs.field(t, t.variables, name)
            if frame is t.state.frames[0] and not cell
            else frame.variables.get(name)
        )
        cls = inputs.field(t, frame.cells["__class__"], None)  # type: ignore[arg-type]
        this = inputs.field(t, cell, None) if cell else own  # type: ignore[arg-type]
    return Tuple((cls, this), super) if cls and this else None


@handles(functools.partial)
def _partial(t: Translation, function: Symbol, /, *args: Symbol, **keywords: Symbol) -> Result:
    return Tuple((function, Tuple(args), t.new(dict, dict(keywords))), functools.partial)


@handles(np.errstate)
def _errstate(t: Translation, **settings: Any) -> Result | None:
    found = tuple(sorted((name, getattr(x, "value", "")) for name, x in settings.items()))
    return Constant(ErrorState(found)) if all(how == "ignore" for _, how in found) else None

"""The operations of a solver's callback that go over from one piece of a function to another.

Each has a label for every element, which says what piece it is on. A solver can step over a short
piece without seeing it, but the labels on the two sides of that step then differ. Most also have a
level: a smooth function of the operands that is constant where the label changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.ir.graph import Equation
from npgrad.core.context import context
from npgrad.core.operands import as_array
from npgrad.core.primitive import Primitive
from npgrad.core.structures import Elementwise
from npgrad.core.tape import Tape
from npgrad.core.values import Value, is_differentiated, live_nodes, raw
from npgrad.dispatch import Op
from npgrad.numpy_api.define import with_arrays

# Labels further apart than this are on different pieces. Those of a sharp switch are integers.
APART = 0.75
MAX_SMOOTH = 256  # Elements. A larger smooth function would cost as much again to label.


class Kind(NamedTuple):
    """What is known of one kind of switch.

    Attributes:
        label: A function of the operands and the options. ``None`` stands for the result itself.
        level: A function of the lower of two labels, and of the operands.
    """

    label: Callable[..., Any] | None
    level: Callable[..., Any] | None
    is_sharp: bool = True


def _rise(x: Any) -> Any:
    """For a smooth step around 0: from -1/2 to 1/2, so that it differs only across the step."""
    return np.minimum(np.maximum(x / 4, -0.5), 0.5)


def _first(label: int, x: Any, *others: Any) -> Any:
    return x


def _difference(label: int, x: Any, y: Any) -> Any:
    return x - y


def _quotient(label: int, x: Any, y: Any) -> Any:
    return x / y


def _past_knot(label: int, x: Any, knots: Any, *values: Any) -> Any:
    return x - knots[label]


def _lead(sign: int) -> Callable[..., Any]:
    """The level of an extremum: how far the best element is ahead of the second best."""

    def level(label: int, x: Any) -> Any:
        flat = np.ravel(x)
        second, best = np.argsort(sign * raw(flat))[-2:]
        return flat[best] - flat[second]

    return level


def _least_gap(label: int, x: Any) -> Any:
    """The level of a sort: the distance between the two elements that are about to swap."""
    order = np.argsort(raw(x))
    first = np.diff(raw(x)[order]).argmin()
    return x[order[first + 1]] - x[order[first]]


def _past_edge(name: str, arguments: Any) -> Kind:
    """The switch of a search among edges, which may be an array or a list."""

    def level(label: int, *operands: Any) -> Any:
        args, kwargs = with_arrays(arguments, operands)
        given = dict(zip(_SEARCHES[name], args, strict=False)) | kwargs
        return as_array(given.get("x", given.get("v"))) - given.get("bins", given.get("a"))[label]

    has_sorter = len(arguments[0]) > 3 or arguments[1].get("sorter") is not None
    return Kind(None, None if has_sorter else level)


_SEARCHES = {"np.digitize": ("x", "bins"), "np.searchsorted": ("a", "v")}
_EXTREMA = {"np.max": 1, "np.min": -1}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], Kind(np.greater, _difference)),
    **dict.fromkeys(["absolute", "fabs", "math.fabs"], Kind(lambda x: x > 0, _first)),
    "heaviside": Kind(lambda x, y: np.sign(x), _first),
    **dict.fromkeys(
        ["copysign", "math.copysign"],
        Kind(lambda x, y: (x < 0) + 2 * (y < 0), lambda _, x, y: x * y),
    ),
    **dict.fromkeys(["arctan2", "math.atan2"], Kind(lambda x, y: (y < 0) * np.sign(x), _first)),
    "remainder": Kind(np.floor_divide, _quotient),
    **dict.fromkeys(["fmod", "math.fmod"], Kind(lambda x, y: np.trunc(x / y), _quotient)),
    "math.remainder": Kind(lambda x, y: np.rint(x / y), _quotient),
    "np.modf": Kind(np.trunc, _first),
    "np.interp": Kind(lambda x, knots, *values: np.searchsorted(knots, x), _past_knot),
    "np.max": Kind(lambda x, axis, keepdims: x == np.max(x, axis, keepdims=True), None),
    "np.min": Kind(lambda x, axis, keepdims: x == np.min(x, axis, keepdims=True), None),
    **dict.fromkeys(
        "less less_equal greater greater_equal equal not_equal".split(), Kind(None, _difference)
    ),
    **dict.fromkeys(
        "sign signbit floor ceil trunc rint np.round round astype_exact".split(), Kind(None, _first)
    ),
    "floor_divide": Kind(None, _quotient),
    "np.angle": Kind(np.signbit, _first),
    "np.argsort": Kind(None, _least_gap),
    "np.argmax": Kind(None, _lead(1)),
    "np.argmin": Kind(None, _lead(-1)),
    **dict.fromkeys(
        "tanh arctan exp exp2 expm1 expit log_expit erf erfc ndtr math.tanh math.atan math.exp "
        "math.erf math.erfc".split(),
        Kind(_rise, _first, is_sharp=False),
    ),
    "logaddexp": Kind(lambda x, y: _rise(x - y), _difference, is_sharp=False),
}  # fmt: skip
_OTHER_STEP = Kind(None, None)
_NO_SWITCH = {"isinf", "math.isinf", "matches"}

# The comparison in a guard that npgrad has added, as opposed to one in the callback.
matches = Op("matches", lambda x, y: np.equal(x, y), structure=Elementwise(), never_raises=True)


def _edges_of_support(dist: Any, method: str) -> Kind | None:
    """The switch in a method of one of SciPy's distributions, where its support ends."""
    if method in ("ppf", "isf"):
        return None
    is_cut = dist.name == "truncnorm"
    ends = (0.0, np.inf) if dist.name == "laplace" else (dist.a, dist.b)  # That one has a kink.
    if np.isinf(ends).all() and not is_cut:
        return None

    def label(x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        low, high = shapes if is_cut else ends
        return ((x - loc) / scale > low) * 1 + ((x - loc) / scale > high)

    def level(side: int, x: Any, loc: Any, scale: Any, *shapes: Any) -> Any:
        return (x - loc) / scale - (shapes if is_cut else ends)[side]

    return Kind(label, level)


def _name(op: Primitive) -> str:
    return op.ufunc.__name__ if op.ufunc else op.name if op.name in _KINDS else op.label


def kind_of_switch(equation: Equation) -> Kind | None:
    """Return what kind of switch an equation is, if it is one."""
    op, name = equation.op, _name(equation.op)
    kinds = {x.dtype.kind for x in equation.inputs}
    if "f" not in kinds or "c" in kinds or not equation.outputs or name in _NO_SWITCH:
        return None
    if op.name == "continuous_distribution":
        return _edges_of_support(**equation.options)
    if name in _EXTREMA and not equation.out.shape:
        return _KINDS[name]._replace(level=_lead(_EXTREMA[name]))
    if name in _SEARCHES:
        return _past_edge(name, equation.options["arguments"])
    if name in _KINDS:
        kind = _KINDS[name]
        if name in ("np.argmax", "np.argmin") and equation.out.shape:
            return _OTHER_STEP
        if name == "np.argsort" and len(equation.inputs[0].shape) != 1:
            return _OTHER_STEP
        return kind if kind.is_sharp or np.prod(equation.out.shape) <= MAX_SMOOTH else None
    return _OTHER_STEP if op.constant and equation.out.dtype.kind in "biu" else None


def tapes_of(x: Any) -> list[Tape]:
    """The levels that differentiate a value, outermost first."""
    return [node.level for node in live_nodes(x) if isinstance(node.level, Tape)]


class _Collector:
    """The ``Listener`` that collects the operands of sharp switches."""

    def __init__(self) -> None:
        self.operands: list[Any] = []

    def hears_of(self, op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> None:
        kind = _KINDS.get(_name(op))
        kind = _edges_of_support(**options) if op.name == "continuous_distribution" else kind
        if kind is not None and kind.is_sharp:  # A table's values have no say in the piece.
            self.operands += filter(
                is_differentiated, operands[: 2 if op.name == "np.interp" else None]
            )

    def hears_of_step(self, operands: Sequence[Value], results: Sequence[Any]) -> None:
        self.operands += filter(is_differentiated, operands)


@contextmanager
def watching() -> Iterator[list[Any]]:
    """Collect the differentiated values that decide a switch in the block."""
    outer, collector = context.listener, _Collector()
    context.listener = collector
    try:
        yield collector.operands
    finally:
        context.listener = outer

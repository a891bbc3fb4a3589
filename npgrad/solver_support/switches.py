"""Recognising the operations at which a callback changes from one smooth piece to another.

Such an operation is a *switch*. A *sharp* switch, such as a comparison or ``abs``, makes a jump or
a kink. A smooth one, such as ``tanh``, can make a steep step.

A switch has a *label* for every element, which says what piece that element is on. A solver can
step over a short piece without sampling it, but the labels on the two sides of the step then
differ, which is called a *flip*.

Most switches also have a *level function*, known in the literature as a switching function. It is a
smooth function of the operands that has a fixed value wherever the label flips. It is unrelated to
the level of a transform.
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

# Labels that differ by more than this are on different pieces. Sharp switches have integer labels.
APART = 0.75
# A smooth function with more elements is not labelled, since that would double its cost.
MAX_SMOOTH = 256


class Kind(NamedTuple):
    """How to compute the labels and the level function of one kind of switch.

    Attributes
    ----------
    label
        Computes the labels from the operands and the options. If it is ``None``, the result of the
        operation is the label.
    level
        The level function, or ``None`` if none is known. It takes the lower of the two labels at a
        flip, and then the operands.
    """

    label: Callable[..., Any] | None
    level: Callable[..., Any] | None
    is_sharp: bool = True


def _rise(x: Any) -> Any:
    """Label a smooth step at 0. The label goes from -1/2 to 1/2, and is constant elsewhere."""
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
    """Return the level function of an extremum: the best element minus the second best."""

    def level(label: int, x: Any) -> Any:
        flat = np.ravel(x)
        second, best = np.argsort(sign * raw(flat))[-2:]
        return flat[best] - flat[second]

    return level


def _least_gap(label: int, x: Any) -> Any:
    """Return the level of a sort: the gap between the two elements that are about to swap."""
    order = np.argsort(raw(x))
    first = np.diff(raw(x)[order]).argmin()
    return x[order[first + 1]] - x[order[first]]


def _past_edge(name: str, arguments: Any) -> Kind:
    """Return the kind of switch for a search among bin edges, which may be an array or a list."""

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
    """Return the kind of switch that a SciPy distribution has at the ends of its support."""
    if method in ("ppf", "isf"):
        return None
    is_cut = dist.name == "truncnorm"
    # The Laplace distribution has a kink at 0, which is treated as an end.
    ends = (0.0, np.inf) if dist.name == "laplace" else (dist.a, dist.b)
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
    """Return the tapes that differentiate a value, outermost first."""
    return [node.level for node in live_nodes(x) if isinstance(node.level, Tape)]


class _Collector:
    """The ``Listener`` that collects the operands of sharp switches."""

    def __init__(self) -> None:
        self.operands: list[Any] = []

    def hears_of(self, op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> None:
        kind = _KINDS.get(_name(op))
        kind = _edges_of_support(**options) if op.name == "continuous_distribution" else kind
        # Only the first two operands of np.interp select the piece.
        if kind is not None and kind.is_sharp:
            self.operands += filter(
                is_differentiated, operands[: 2 if op.name == "np.interp" else None]
            )

    def hears_of_step(self, operands: Sequence[Value], results: Sequence[Any]) -> None:
        self.operands += filter(is_differentiated, operands)


@contextmanager
def watching() -> Iterator[list[Any]]:
    """Collect the differentiated values that are operands of a sharp switch within the block."""
    outer, collector = context.listener, _Collector()
    context.listener = collector
    try:
        yield collector.operands
    finally:
        context.listener = outer

"""The operations of a solver's callback that go over from one piece of a function to another.

Each gets a label for every element, which says what piece it is on. A solver can step over a short
piece without seeing it, but the labels on the two sides of that step then differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.context import context
from npgrad.core.primitive import Primitive
from npgrad.core.tape import Tape
from npgrad.core.values import Value, is_differentiated, live_nodes, on_host, raw
from npgrad.dispatch import to_host
from npgrad.numpy_api.rule_support import as_constant

# Labels further apart than this are on different pieces. Those of a sharp switch are integers.
APART = 0.75


def _rise(x: Any) -> Any:
    """For a smooth step around 0: from -1/2 to 1/2, so that it differs only across the step."""
    return np.minimum(np.maximum(x / 4, -0.5), 0.5)


_SHARP: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], lambda x, y: x > y),
    "absolute": lambda x: x > 0,
    "fabs": lambda x: x > 0,
    "heaviside": lambda x, y: np.sign(x),
    "copysign": lambda x, y: (x < 0) + 2 * (y < 0),
    "arctan2": lambda x, y: (x < 0) * np.sign(y),
    "remainder": np.floor_divide,
    "fmod": lambda x, y: np.trunc(x / y),
    "np.interp": lambda x, xp, *values: np.searchsorted(xp, x),
    "np.max": lambda x, axis, keepdims: x == np.max(x, axis, keepdims=True),
    "np.min": lambda x, axis, keepdims: x == np.min(x, axis, keepdims=True),
}
_SMOOTH: dict[str, Callable[..., Any]] = dict.fromkeys(
    "tanh arctan exp exp2 expm1 expit log_expit erf erfc ndtr".split(), _rise
)
_SMOOTH["logaddexp"] = lambda x, y: _rise(x - y)


def tapes_of(x: Any) -> list[Tape]:
    """The levels that differentiate a value, outermost first."""
    return [node.level for node in live_nodes(x) if isinstance(node.level, Tape)]


class Switch(NamedTuple):
    """One such operation on values that are being differentiated."""

    label: Any
    operands: Sequence[Any]
    sharp: bool = True


class _Collector:
    """The ``Listener`` that labels the switches among the operations."""

    def __init__(self) -> None:
        self.switches: list[Switch] = []

    def hears_of(self, op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> None:
        name = op.ufunc.__name__ if op.ufunc else op.name
        label = _SHARP.get(name) or _SMOOTH.get(name)
        # What follows a table's knots has no say in the piece.
        if label is None or not any(map(is_differentiated, operands[:2])):
            return
        plain = [as_constant(x) for x in operands]
        if not any(np.iscomplexobj(raw(x)) for x in plain):
            with np.errstate(all="ignore"):
                self.switches.append(Switch(label(*plain, **options), operands[:2], name in _SHARP))

    def hears_of_step(self, operands: Sequence[Value], results: Sequence[Any]) -> None:
        self.switches += [Switch(result, operands) for result in results]


@contextmanager
def watching() -> Iterator[list[Switch]]:
    """Collect the switches that the block meets."""
    outer, collector = context.listener, _Collector()
    context.listener = collector
    try:
        yield collector.switches
    finally:
        context.listener = outer


def labels_of(switches: Sequence[Switch]) -> tuple[Any, Any]:
    """All the labels as one vector, and for each the number of its switch."""
    parts = [np.ravel(np.real(to_host(as_constant(switch.label)))) for switch in switches]
    owners = np.repeat(np.arange(len(parts)), [raw(part).size for part in parts])
    return np.concatenate(parts, dtype=np.float64) if parts else np.zeros(0), owners


def frozen(switches: Sequence[Switch]) -> list[Switch]:
    """Plain copies on the host, which the next call of the callback cannot overwrite."""

    def copy(x: Any) -> Any:
        return np.array(on_host(x)) * 1.0

    return [Switch(copy(label), list(map(copy, xs)), sharp) for label, xs, sharp in switches]

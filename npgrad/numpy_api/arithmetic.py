"""Fast paths for arithmetic on small host data that exactly one tape tracks.

They bypass the dispatcher and record straight onto the tape. They serve only operators without
kinks, because a solver's listener does not need to be told of those. Every other case falls back to
the general method in ``methods.py``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.large_arrays import MIN_LARGE
from npgrad.core.registry import handlers
from npgrad.core.values import HOST_CLASSES, SCALAR_TYPES, wrap
from npgrad.numpy_api.methods import Surface

ndarray = np.ndarray
Operator = Callable[[Any, Any], Any]
_DOUBLES = frozenset({float, np.float64})
_CONSTANTS = _DOUBLES | {int}


def on_doubles(fn: Operator) -> tuple[Operator, Operator]:
    """Return an operator's method and its reflected method, for the class of tracked scalars."""
    return _on_doubles(fn, reflected=False), _on_doubles(fn, reflected=True)


def on_arrays(fn: Operator) -> tuple[Operator, Operator]:
    """Return an operator's method and its reflected method, for the class of tracked arrays."""
    return _on_arrays(fn, reflected=False), _on_arrays(fn, reflected=True)


def _general(fn: Operator, reflected: bool) -> Any:
    return getattr(Surface, f"__{'r' * reflected}{fn.__name__}__")


def _on_doubles(fn: Operator, reflected: bool) -> Operator:
    general = _general(fn, reflected)

    def method(self: Any, other: Any) -> Any:
        x, nodes = self._raw, self._nodes
        if len(nodes) != 1 or type(x) not in _DOUBLES:
            return general(self, other)
        left = nodes[0]
        tape = left.level
        if type(other) in _CONSTANTS:
            y, right = other, None
        elif type(other) in HOST_CLASSES and type(y := other._raw) in _CONSTANTS:
            if len(nodes := other._nodes) != 1 or (right := nodes[0]).level is not tape:
                return general(self, other)
        else:
            return general(self, other)
        if reflected:
            x, y, left, right = y, x, right, left
        if not (tape.differentiates and tape.active) or type(data := fn(x, y)) not in _DOUBLES:
            return general(self, other)
        return wrap(data, (tape.record_doubles(handlers[fn], (left, right), x, y, data),))

    return method


def _on_arrays(fn: Operator, reflected: bool) -> Operator:
    general = _general(fn, reflected)

    def method(self: Any, other: Any) -> Any:
        x, nodes, link = self._raw, self._nodes, self._link
        if len(nodes) != 1 or (link is not None and link.version != link.storage.version):
            return general(self, other)
        left = nodes[0]
        tape = left.level
        if not (tape.differentiates and tape.active):
            return general(self, other)
        if type(x) is not ndarray or x.size >= MIN_LARGE or x.dtype.kind not in "fc":
            return general(self, other)
        y, right = other, None
        if type(other) in HOST_CLASSES:
            y, nodes, link = other._raw, other._nodes, other._link
            if len(nodes) != 1 or (link is not None and link.version != link.storage.version):
                return general(self, other)
            if (right := nodes[0]).level is not tape:
                return general(self, other)
        if type(y) not in SCALAR_TYPES:
            if type(y) is not ndarray or y.size >= MIN_LARGE or y.dtype.kind not in "fibcu":
                return general(self, other)
        if reflected:
            self, other, x, y, left, right = other, self, y, x, right, left
        out = wrap(fn(x, y))
        tape.record_arrays(handlers[fn], (left, right), self, other, x, y, out)
        return out

    return method

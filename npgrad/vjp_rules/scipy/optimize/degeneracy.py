"""Telling a harmless degeneracy of an optimum from one at which it has no derivative.

A degenerate optimum satisfies more conditions than are needed to determine it. If the redundant
conditions keep holding as the parameters change, as a repeated equality does, the derivative is
still right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.tangent_level import TangentLevel
from npgrad.autodiff.ties import Probe
from npgrad.core.attempts import attempted
from npgrad.core.tape import Node, Tape, node_on
from npgrad.core.values import on_host, raw
from npgrad.dispatch import to_host
from npgrad.solver_support.operation import cannot_be_replayed
from npgrad.solver_support.sensitivity import generic
from npgrad.solver_support.switches import tapes_of

WEAK = (
    "may not exist, since the solution is on a bound or a constraint whose multiplier is zero, "
    "and stays on it only in some directions"
)
DEPENDENT = (
    "may not exist, since the constraints that are active at the solution are linearly dependent, "
    "and the parameters move them apart"
)
NOT_UNIQUE = "may not exist, since the solution is not unique"

JITTER = 1e-2
FLOOR = 1e-5  # With the tolerance in ``_differs``, this allows for rounding in a factorisation.


def anchor(*data: Any) -> Any:
    """Return a zero that depends on all the finite ``data``, to add to a result that has a caveat.

    A caveat is reported only if the backward pass goes through it on the way to an input. The data
    that cause the caveat might not otherwise be connected to the result.
    """
    return 0 * sum(np.sum(np.where(np.isfinite(on_host(x)), x, 0.0)) for x in data)


def moves(conditions: Any, beside: Any) -> bool:
    """Return whether ``conditions`` has a nonzero derivative in the inputs, at any order taken.

    A derivative does not count if it is rounding noise compared with that of the array ``beside``.
    """
    if not conditions.size or not tapes_of(conditions):
        return False
    cannot_be_replayed("has a degenerate solution")
    value = _mixed([conditions])
    # If an earlier operation cannot be differentiated, assume that the conditions move.
    return attempted(lambda: _differs(value, value + FLOOR * _mixed([beside]))) is not False


def _mixed(arrays: Sequence[Any]) -> Any:
    """Return a weighted sum of all elements, in which nothing cancels by accident."""
    flat = np.concatenate([np.ravel(x) for x in arrays])
    return np.sum(generic(flat.shape) * flat)


def _differs(value: Any, reference: Any) -> bool:
    """Return whether ``value`` has a derivative that is more than rounding noise.

    The noise is measured against the derivative of ``reference``, which is computed with jitter so
    that no terms cancel exactly.
    """
    for tape in tapes_of(value):
        slopes, bounds = _slopes(tape, value, 0.0), _slopes(tape, reference, JITTER)
        pairs = [(g, bounds.get(key, 0 * g)) for key, g in slopes.items()]
        for g, bound in pairs:
            if np.any(abs(raw(g)) > np.finfo(g.dtype).eps ** (1 / 3) * abs(raw(bound))):
                return True
        if pairs and _differs(*map(_mixed, zip(*pairs, strict=True))):
            return True
    return False


def _slopes(tape: Tape, value: Any, jitter: float) -> dict[Any, Any]:
    """Return the derivatives in the inputs of a tape, or in forward mode along its one tangent."""
    sink = node_on(tape, value)
    with np.errstate(all="ignore"):
        found = _Jittered(jitter).pull([(sink, np.ones((), sink.dtype)[()])]) if sink else {}
    slopes: dict[Any, Any] = {}
    for node, g in found.items():
        if isinstance(tape, TangentLevel) and node.op is None:
            slopes[tape] = slopes.get(tape, 0) + to_host(np.sum(tape.slope_along(node, g)).real)
        else:
            slopes[node] = to_host(g)
    return slopes


class _Jittered(Probe):
    """A backward pass that changes each cotangent a little, so that no two terms cancel."""

    def __init__(self, jitter: float) -> None:
        super().__init__(nudges=False, cancels=True)
        self._jitter, self._rng = jitter, np.random.default_rng(0)

    def send(self, node: Node, g: Any, owned: bool = False) -> None:
        if self._jitter:
            g = g * (1 + self._jitter * np.asarray(self._rng.uniform(-1, 1, g.shape)))
        if tapes_of(g) or np.any(on_host(g)):
            super().send(node, g)

    def step(self, node: Node, g: Any, owned: bool) -> None:
        if node.parents:
            super().step(node, g, owned)
        else:  # The argument of an outer solver's callback is an input too.
            self.reached[node] = g

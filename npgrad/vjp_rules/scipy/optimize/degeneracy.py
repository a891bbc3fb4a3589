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
from npgrad.solver_support.sensitivity import generic_direction
from npgrad.solver_support.switches import tapes_of

WEAK = (
    "may not exist, since the solution is on a bound or a constraint whose Lagrange multiplier is "
    "zero, so that it stays there for some changes of the parameters and leaves for others. Change "
    "the parameters or the bound slightly"
)
DEPENDENT = (
    "may not exist, since the constraints that are active at the solution are linearly dependent, "
    "and a change of the parameters would move them apart. Remove the redundant constraints, or "
    "change the parameters slightly"
)
NOT_UNIQUE = (
    "may not exist, since the solution is not unique. Remove redundant unknowns, or add a small "
    "term to the objective that singles out one solution"
)

JITTER = 1e-2
FLOOR = 1e-5  # With the tolerance in ``_differs``, this allows for rounding in a factorisation.


def zero_depending_on(*data: Any) -> Any:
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
    cannot_be_replayed("has found a degenerate solution, such as one that is not unique")
    value = _mixed([conditions])
    # If an earlier operation cannot be differentiated, assume that the conditions move.
    return attempted(lambda: _differs(value, value + FLOOR * _mixed([beside]))) is not False


def _mixed(arrays: Sequence[Any]) -> Any:
    """Return a weighted sum of all elements, in which nothing cancels by accident."""
    flat = np.concatenate([np.ravel(x) for x in arrays])
    return np.sum(generic_direction(flat.shape) * flat)


def _differs(value: Any, reference: Any) -> bool:
    """Return whether ``value`` has a derivative that is more than rounding noise.

    The noise is measured against the derivative of ``reference``, which is computed with jitter so
    that no terms cancel exactly.
    """
    for tape in tapes_of(value):
        derivatives, bounds = _derivatives(tape, value, 0.0), _derivatives(tape, reference, JITTER)
        pairs = [(g, bounds.get(key, 0 * g)) for key, g in derivatives.items()]
        for g, bound in pairs:
            if np.any(abs(raw(g)) > np.finfo(g.dtype).eps ** (1 / 3) * abs(raw(bound))):
                return True
        if pairs and _differs(*map(_mixed, zip(*pairs, strict=True))):
            return True
    return False


def _derivatives(tape: Tape, value: Any, jitter: float) -> dict[Any, Any]:
    """Return the derivatives in the inputs of a tape, or in forward mode along its one tangent."""
    sink = node_on(tape, value)
    with np.errstate(all="ignore"):
        found = _Jittered(jitter).pull([(sink, np.ones((), sink.dtype)[()])]) if sink else {}
    derivatives: dict[Any, Any] = {}
    for node, g in found.items():
        if isinstance(tape, TangentLevel) and node.op is None:
            derivatives[tape] = derivatives.get(tape, 0) + to_host(
                np.sum(tape.slope_along(node, g)).real
            )
        else:
            derivatives[node] = to_host(g)
    return derivatives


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

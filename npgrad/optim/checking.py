"""Checking a finished run against plain differences, and going on with those if they do better.

The probes come after the run, so that a cache or a warm start in the user's function is never
moved while the method depends on it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npgrad.core.context import context
from npgrad.errors import GradientWarning, warn
from npgrad.optim.derivatives import Exact
from npgrad.optim.differencing import Differences
from npgrad.optim.probing import MAX_COLUMNS, Fault, Limits, Prober, Suspicion

FEASIBLE = 1e-5
# The part of the whole descent by which differences have to do better, and the part of itself by
# which a parameter has to move. Any second run gains a little on the method's own tolerance.
ROUGH_MARGIN = 1e-3
MARGIN = 1e-6
END_MARGIN = 1e-10  # Where the method has stopped on a wrong derivative, any real gain counts.


class Outcome(NamedTuple):
    """What a run has returned, where it ended, and how good that is."""

    result: Any
    x: Any
    cost: float
    violation: Callable[[], float] = lambda: 0.0


ExactT = TypeVar("ExactT", bound=Exact)


class Check:
    """The check of one call of an optimiser. It is made before the run, and used after it."""

    def __init__(self) -> None:
        self._solves = context.counts.solves
        self._functions: dict[Exact, str] = {}
        self._probers: dict[Exact, Prober] = {}

    def add(self, exact: ExactT, name: str) -> ExactT:
        """Have a function checked. ``name`` is what a warning calls it."""
        self._functions[exact] = name
        return exact

    def calls(self, exact: Exact | None) -> int:
        """How often the check has called a function, in probes and in further runs."""
        return self._probers[exact].calls if exact and exact in self._probers else 0

    def best(
        self,
        outcome: Outcome,
        again: Callable[[Any, list[Differences]], Outcome | None],
        limits: Limits,
        given_step: Any,
        first_cost: float | None = None,
    ) -> Outcome:
        """The ``outcome``, or with a warning a better one.

        Args:
            again: Runs the method from a point, with a stand-in for each function that was added.
            first_cost: The cost at the start, if a gain is to be held against the whole descent.
        """
        ends = {exact: (exact.first, exact.last) for exact in self._functions}
        if not ends or not all(first for first, _ in ends.values()):
            return outcome
        has_solver = context.counts.solves > self._solves
        self._probers = {exact: Prober(exact, limits, has_solver, given_step) for exact in ends}
        found: dict[bool, dict[Exact, Suspicion]] = {True: {}, False: {}}
        for exact, (first, last) in ends.items():
            assert first is not None and last is not None
            for at_end, at in {False: first, True: last}.items():
                if (at_end or not np.array_equal(first.x, last.x)) and (
                    suspicion := self._probers[exact].suspect(at)
                ):
                    found[at_end][exact] = suspicion
        start = next(first.x for first, _ in ends.values() if first)
        best, message = outcome, ""
        for at_end, suspicions in found.items():
            if not suspicions:
                continue
            origin = np.array(outcome.x if at_end else start, start.dtype)
            other = again(origin, self._stand_ins(suspicions))
            fault = max(suspicion.fault for suspicion in suspicions.values())
            margin = ROUGH_MARGIN if fault is Fault.ROUGH else END_MARGIN if at_end else MARGIN
            if other and _is_better(other, best, margin, first_cost):
                names = [self._functions[exact] for exact in suspicions]
                best = other
                if message or fault > Fault.KINK:  # At a kink the derivative was not wrong.
                    message = _message(names, at_end, outcome, other)
        for prober in self._probers.values():  # What the function stores is left at the result.
            prober.beside(np.array(best.x, start.dtype))
        if message:
            warn(message, GradientWarning)
        return best

    def _stand_ins(self, suspicions: dict[Exact, Suspicion]) -> list[Differences]:
        """With few parameters every function gets differences, as it would from SciPy."""
        shared = next(iter(suspicions.values()))
        if shared.scales.size > MAX_COLUMNS:
            shared = shared._replace(columns=())
        return [Differences(each, suspicions.get(f, shared)) for f, each in self._probers.items()]


def _is_better(new: Outcome, old: Outcome, margin: float, first_cost: float | None) -> bool:
    moved = np.abs(new.x - old.x) > max(margin, MARGIN) * np.maximum(np.abs(new.x), np.abs(old.x))
    if not (moved.any() and np.isfinite(new.cost)):
        return False
    before, after = old.violation(), new.violation()
    if max(before, after) > FEASIBLE and not before / 10 <= after <= before:
        return after < before
    whole = abs(old.cost if first_cost is None else first_cost - new.cost)
    return old.cost - new.cost > margin * whole + 1e-13 * abs(old.cost)


def _message(names: Sequence[str], at_end: bool, old: Outcome, new: Outcome) -> str:
    many = np.size(old.x) > MAX_COLUMNS
    return (
        f"the derivative of {' and '.join(dict.fromkeys(names))} disagrees with finite differences "
        f"{'where the method stopped' if at_end else 'at the start'}, and differences end at a "
        f"better point (cost {new.cost:.6g}, not {old.cost:.6g}), so the result is theirs. "
        + ("Of so many parameters only some were given differences. " if many else "")
        + "The derivative of the code is not that of the function if a value comes from bisection "
        "or another hand-written solver, a warm start, a cache of the last point, rounding, text, "
        "a branch for a special case or stop_gradient. Use one of SciPy's solvers, remove the "
        "shortcut, or pass jac='3-point'."
    )

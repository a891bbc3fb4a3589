"""Checks a finished run against finite differences, and repeats it with them if they disagree.

The check comes after the run, so that its calls never disturb a cache or a warm start in the user's
function while the method depends on it.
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

FEASIBLE = 1e-5  # The largest violation of a constraint that counts as satisfying it.
# Any second run gains a little on the method's own tolerance. So it has to lower the cost by a
# fraction of the total decrease, and move a parameter by a fraction of its size. These are the
# fractions.
ROUGH_MARGIN = 1e-3  # If a solver's tolerance could explain the disagreement.
MARGIN = 1e-6
END_MARGIN = 1e-10  # If the method has stopped on a wrong derivative, any real gain counts.


class Outcome(NamedTuple):
    """The result of one run, with its final point, its cost and its constraint violation."""

    result: Any
    x: Any
    cost: float
    violation: Callable[[], float] = lambda: 0.0


ExactT = TypeVar("ExactT", bound=Exact)


class Check:
    """The derivative check for one call of an optimiser, created before the run and used after."""

    def __init__(self) -> None:
        self._solves = context.counts.solves
        self._functions: dict[Exact, str] = {}
        self._probers: dict[Exact, Prober] = {}

    def add(self, exact: ExactT, name: str) -> ExactT:
        """Register a function for the check, and return it. Warnings call it ``name``."""
        self._functions[exact] = name
        return exact

    def calls(self, exact: Exact | None) -> int:
        """Return how often the check has called a function, in probes and in further runs."""
        return self._probers[exact].calls if exact and exact in self._probers else 0

    def best(
        self,
        outcome: Outcome,
        rerun: Callable[[Any, list[Differences]], Outcome | None],
        limits: Limits,
        given_step: Any,
        first_cost: float | None = None,
    ) -> Outcome:
        """Return ``outcome``, or a better outcome from finite differences, with a warning.

        ``rerun(x, substitutes)`` runs the method again from ``x``, with a ``Differences`` object in
        place of each function that was added. ``given_step`` is the user's step for SciPy's finite
        differences. With ``first_cost``, the cost at the start, a gain is measured against the
        total decrease of the cost and not against the cost itself.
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
            other = rerun(origin, self._substitutes(suspicions))
            fault = max(suspicion.fault for suspicion in suspicions.values())
            margin = ROUGH_MARGIN if fault is Fault.ROUGH else END_MARGIN if at_end else MARGIN
            if other and _is_better(other, best, margin, first_cost):
                names = [self._functions[exact] for exact in suspicions]
                best = other
                if message or fault > Fault.KINK:  # At a kink the derivative was not wrong.
                    message = _message(names, at_end, outcome, other)
        # Leave whatever the function stores, such as a warm start, at the final point.
        for prober in self._probers.values():
            prober.evaluate_nearby(np.array(best.x, start.dtype))
        if message:
            warn(message, GradientWarning)
        return best

    def _substitutes(self, suspicions: dict[Exact, Suspicion]) -> list[Differences]:
        """Return a ``Differences`` object for each function.

        With few parameters, even a function that is not suspected gets finite differences, as it
        would from SciPy.
        """
        shared = next(iter(suspicions.values()))
        if shared.scales.size > MAX_COLUMNS:
            shared = shared._replace(columns=())
        return [Differences(each, suspicions.get(f, shared)) for f, each in self._probers.items()]


def _is_better(new: Outcome, old: Outcome, margin: float, first_cost: float | None) -> bool:
    """Return whether ``new`` is at another point, and more feasible or clearly lower in cost."""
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
        f"{'where the method stopped' if at_end else 'at the start'}. A second run with finite "
        f"differences reached a better point (cost {new.cost:.6g}, not {old.cost:.6g}), so that "
        "is the result. "
        + ("With so many parameters, only some were given finite differences. " if many else "")
        + "npgrad differentiates the steps that your code takes, which misleads if a value comes "
        "from bisection or another hand-written solver, a warm start, a cache of the last point, "
        "rounding, text, a branch for a special case or stop_gradient. Use one of SciPy's solvers, "
        "remove the shortcut, or pass jac='3-point'."
    )

"""Choosing the method that integrates an ODE's sensitivities, from estimates of its cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.collocation import Banded, Dense, Iterative
from npgrad.vjp_rules.scipy.integrate.explicit import Explicit, Tableau, order_eight, order_five
from npgrad.vjp_rules.scipy.integrate.fields import Field, Points
from npgrad.vjp_rules.scipy.integrate.guides import Guide, Plan
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.patterns import MAX_DENSE, Pattern, pattern_of
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme, radau
from npgrad.vjp_rules.scipy.integrate.steppers import Jump, Stepper
from npgrad.vjp_rules.scipy.integrate.tolerances import Tolerances

WINDOW_BYTES = 1 << 25  # The memory for the work arrays of one window.
MAX_COLUMNS = 64
MAX_ENTRIES = 1024  # The most entries in the sensitivity matrix. For more, the adjoint is cheaper.
# Pairs (factor, order): on an oscillation of frequency 1, a step is about factor * rtol ** (1 /
# order) long. The keys are whether the method is explicit and the degree of its polynomials. The
# factors leave a margin for a sensitivity that is less smooth than the state.
STEP_LENGTHS = {
    (False, 5): (7.5, 5),
    (False, 7): (5.0, 7),
    (True, 5): (3.1, 5),
    (True, 7): (5.0, 8),
}
MAX_INVERTED = 30  # The largest linear system of one step that is inverted explicitly.
MAX_BANDED = 3e7  # The most floating-point operations for the banded factorisation of one step.


class Method(NamedTuple):
    """The integration method and the settings with which one solve is differentiated.

    Attributes
    ----------
    tableau
        The tableau of an explicit method, or ``None`` for Radau collocation.
    steps
        The number of steps in a window.
    columns
        The most parameters for which forward sensitivities are used. More use the adjoint.
    slack
        The factor by which a local error estimate may exceed its tolerance, if nothing else calls
        for another round of refinement.
    drift
        The corresponding factor for the error of the path, which SciPy's own solution has too.
    """

    scheme: Scheme
    tableau: Tableau | None
    steps: int
    columns: int
    slack: float
    drift: float

    def plan(self, guide: Guide, end: float, known: Tolerances) -> Plan:
        """Choose the initial mesh from the steps that SciPy took."""
        factor, order = STEP_LENGTHS[self.tableau is not None, self.scheme.degree]
        length = min(factor * known.rtol ** (1 / order), 1.2)
        if self.tableau is not None and guide.is_near_instability:
            length *= 0.8  # At the limit of stability, errors are not damped.
        plan = Plan(guide, self.scheme, guide.stride(length), end)
        if self.tableau is None and len(plan.edges) * known.atol.size > 1000:
            plan.thin(known.rtol, known.atol)
        return plan

    def stepper(
        self, path: Path, jumps: Sequence[Jump], points: Points, units: Any, rtol: float
    ) -> tuple[Stepper, Any]:
        """Return a stepper for a path, and a mask of the Jacobian's columns that are not finite.

        The mask has the axes (point, state), and is ``None`` if there is nothing to mark. Entries
        that are not finite count as 0, which is right for a state whose sensitivity is 0.
        """
        if self.tableau is not None:
            return Explicit(self.tableau, path, jumps, points), None
        (pattern, entries), steep = points.jacobian(), None
        if not np.isfinite(entries.sum()):
            rows, places = np.nonzero(~np.isfinite(entries))
            steep = np.zeros((len(entries), pattern.size), bool)
            steep[rows, pattern.columns[places]], entries[rows, places] = True, 0
        if pattern.is_dense and pattern.size * path.scheme.degree <= MAX_INVERTED:
            return Dense(path, jumps, units, entries), steep
        if _banded_operations(pattern, path.scheme.degree) <= MAX_BANDED:
            return Banded(path, jumps, units, pattern, entries), steep
        return Iterative(path, jumps, units, pattern, entries, max(rtol / 3, 1e-13)), steep


def _banded_operations(pattern: Pattern, stages: int) -> float:
    return 4.0 * stages**3 * pattern.size * (pattern.bandwidth + 1) ** 2


def _implicit(size: int, pattern: Pattern | None, rtol: float) -> Method:
    is_small, band = size <= MAX_DENSE, size if pattern is None else pattern.bandwidth + 1
    stages = 7 if is_small and rtol < 3e-6 else 5
    per_step = 8 * stages * size * (min(3 * stages * band, 4 * size + 200) + 60)
    columns = int(np.clip(MAX_ENTRIES // size, 3, MAX_COLUMNS))
    steps = min(WINDOW_BYTES // per_step + 4, 1000)
    return Method(radau(stages), None, steps, columns, *(10, 20) if is_small else (100, 100))


def choose(
    field: Field, point: Points, guide: Guide, is_stiff: bool, end: float, known: Tolerances
) -> tuple[Method, Plan]:
    """Choose a method and an initial mesh for a problem. ``point`` is its initial point."""
    size, branch = field.size, point.branch(0)
    if branch is None or size <= MAX_DENSE:
        method = _implicit(size, None, known.rtol)
        return method, method.plan(guide, end, known)
    pattern = pattern_of(branch, [x[0] for x in point.samples.points])
    method = _implicit(size, pattern, known.rtol)
    plan, graph = method.plan(guide, end, known), branch.body.unguarded
    if is_stiff:
        return method, plan
    tableau = order_eight() if known.rtol < 1e-7 or guide.method == "DOP853" else order_five()
    stages, work = len(tableau.places), graph.work()
    other = Method(tableau.scheme, tableau, WINDOW_BYTES // (80 * stages * size) + 4, 3, 100, 100)
    other_plan = other.plan(guide, end, known)
    # Estimate the time of one step of each method, in microseconds.
    explicit = 2 * (stages - 1) * (2.5 * work + 6) + 0.3 * size
    derivatives = 50 * (len(pattern.seeds) + (not pattern.is_dense)) * (work - len(graph.equations))
    implicit = (
        30 + 2.5 * size + derivatives + min(_banded_operations(pattern, 5), 2 * MAX_BANDED) / 8e3
    )
    if explicit * len(other_plan.edges) < implicit * len(plan.edges):
        return other, other_plan
    return method, plan

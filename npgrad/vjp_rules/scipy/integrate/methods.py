"""Choosing the method by which an ODE's sensitivities are integrated, by what a step costs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.fields import Field, Points
from npgrad.vjp_rules.scipy.integrate.guides import POINTS_PER_STEP, STRIDES
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.patterns import MAX_DENSE, Pattern, pattern_of
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme, dormand_prince, radau
from npgrad.vjp_rules.scipy.integrate.steppers import Banded, Explicit, Iterative, Jump, Stepper

WINDOW_BYTES = 1 << 25  # For the work arrays of the steps that are solved for together.
MAX_COLUMNS = 64
MAX_ENTRIES = 1024  # Of the sensitivity matrix. For a larger one the adjoint is cheaper.
MAX_BANDED = 3e7  # Operations for the factors of one step.


class Method(NamedTuple):
    """How one solve is differentiated.

    Attributes:
        stride: How many points of SciPy's solve make one step.
        steps: How many steps are solved for together.
        columns: For so many unknowns it integrates sensitivities, and for more it takes the adjoint.
        slack: By this factor an error may pass its tolerance, if nothing else asks for a round.
    """

    scheme: Scheme
    is_explicit: bool
    stride: int
    steps: int
    columns: int
    slack: float


def _banded_operations(pattern: Pattern, stages: int) -> float:
    return 4.0 * stages**3 * pattern.size * (pattern.bandwidth + 1) ** 2


def choose(field: Field, point: Points, name: str, is_stiff: bool, rtol: float) -> Method:
    """Choose for a problem that SciPy's method ``name`` has solved, given its first point."""
    size, branch = field.size, point.branch(0)
    pattern = None
    if branch is not None and size > MAX_DENSE:
        # In microseconds for a step. The explicit method calls the graph about 13 times.
        explicit = np.inf if is_stiff else 13 * (3 * branch.body.unguarded.work() + 10)
        implicit = 1.5 * size
        if explicit > implicit:
            pattern = pattern_of(branch, [x[0] for x in point.samples.points])
            implicit += 30 + min(_banded_operations(pattern, 5), 10 * MAX_BANDED) / 5e3
        if explicit < implicit:
            stride = (
                2 if name == "DOP853" else 2 * POINTS_PER_STEP.get(name, 1) - 3 * (name == "RK45")
            )
            steps = WINDOW_BYTES // (1000 * size) + 4
            return Method(dormand_prince(), True, stride, steps, 3, 20)
    is_small = size <= MAX_DENSE
    stages = 7 if is_small and rtol < 3e-7 else 5
    stride = STRIDES.get(name, 3) + 2 * (stages == 7)
    band = size if pattern is None else pattern.bandwidth + 1
    per_step = 8 * stages * size * (min(3 * stages * band, 6 * size + 200) + 100)
    columns = int(np.clip(MAX_ENTRIES // size, 3, MAX_COLUMNS))
    steps = min(WINDOW_BYTES // per_step + 4, 1000)
    return Method(radau(stages), False, stride, steps, columns, 3 if is_small else 20)


def stepper_for(
    method: Method, path: Path, jumps: Sequence[Jump], points: Points, units: Any, rtol: float
) -> tuple[Stepper, Any]:
    """Factor the steps of a path. Also mark, by (point, state), where the slope is not finite.

    Such an entry of the Jacobian counts as 0, which is right for a state that does not move.
    """
    if method.is_explicit:
        return Explicit(path, jumps, points), None
    (pattern, entries), steep = points.jacobian(), None
    if not np.isfinite(entries.sum()):
        rows, places = np.nonzero(~np.isfinite(entries))
        steep = np.zeros((len(entries), pattern.size), bool)
        steep[rows, pattern.columns[places]], entries[rows, places] = True, 0
    if _banded_operations(pattern, path.scheme.degree) <= MAX_BANDED:
        return Banded(path, jumps, units, pattern, entries), steep
    return Iterative(path, jumps, units, pattern, entries, max(rtol / 10, 1e-13)), steep

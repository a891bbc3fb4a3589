"""Compares a derivative with finite differences along a few directions.

A probe is a call of the function near a point that the optimiser has visited. Probes tell a wrong
derivative from its look-alikes. If the derivative is wrong, the left and the right difference
quotient agree, and they differ from it by the same amount at several step sizes. The errors from
noise and curvature change with the step size, and at a kink the two quotients disagree.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.values import as_plain
from npgrad.optim.derivatives import Exact, Sample

# Step sizes relative to the parameters, from the longest to the shortest.
STEPS = tuple(1e-4 * 16.0**k for k in range(2, -6, -1))
USUAL_STEP = (
    2  # The index of the first step to try. Most derivatives agree there, and need no other.
)
SCIPY_STEP = 5  # The index of the step that is closest to that of SciPy's own finite differences.
TOLERANCE = 1e-6
SOLVER_TOLERANCE = 0.1  # npgrad differentiates a solver's exact solution, not its approximation.
MAX_COLUMNS = 2000  # Finite differences in more parameters than this would take too long.
MAX_CULPRITS = 8  # With more parameters, the search finds at most this many wrong derivatives.


class Limits(NamedTuple):
    """The bounds of the parameters."""

    low: Any = -np.inf
    high: Any = np.inf

    def room(self, x: Any) -> tuple[Any, Any]:
        """Return how far each parameter may move down, and how far up."""
        return np.maximum(x - self.low, 0), np.maximum(self.high - x, 0)


class Fault(IntEnum):
    """How certain it is that a derivative is wrong."""

    KINK = 1  # It is wrong only on a bound, where it may be the derivative from the other side.
    ROUGH = 2  # The tolerance of a solver could cause the same disagreement.
    CLEAR = 3


class Suspicion(NamedTuple):
    """A derivative that finite differences contradict.

    Finite differences are reliable at a step of ``step * scales``, where ``scales`` holds the
    typical size of each parameter. ``columns`` lists the parameters that need them.
    """

    step: float
    scales: Any
    columns: Any
    fault: Fault


class _Direction(NamedTuple):
    d: Any
    is_one_sided: bool
    is_inert: bool  # The derivative is exactly 0 in every parameter that the direction moves.

    def moved(self, x: Any, step: float) -> Any:
        return (x + step * self.d).astype(x.dtype)


class _Reading(NamedTuple):
    """The finite differences along one direction at one step size."""

    quotient: Any  # The estimate of the directional derivative.
    mismatch: Any  # That estimate minus the exact derivative.
    error: float  # The norm of the mismatch.
    spread: float  # Half the gap between the left and the right difference quotient.
    size: float  # The larger norm of the estimate and the exact derivative.
    is_flat: bool  # The function's value did not change at all.


def _norm(x: Any) -> float:
    largest = float(np.max(np.abs(x), initial=0))
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < np.inf else largest


class Prober:
    """Probes one function with plain arrays, near the points that an optimiser has visited.

    ``has_solver`` says whether the function calls one of SciPy's solvers. ``given_step`` is the
    step size that the user has set for SciPy's finite differences.
    """

    def __init__(self, exact: Exact, limits: Limits, has_solver: bool, given_step: Any) -> None:
        self.exact, self.limits, self.calls = exact, limits, 0
        self._has_solver = has_solver
        self._first = (
            [USUAL_STEP - 1, USUAL_STEP - 2] if has_solver else [USUAL_STEP, USUAL_STEP + 1]
        )
        if given_step is not None and np.max(given_step) > STEPS[USUAL_STEP]:
            self._first = [0]

    def evaluate(self, x: Any) -> Any:
        """Return the function's value at a copy of ``x``, since it may keep or change its input."""
        self.calls += 1
        return np.array(as_plain(self.exact.value_alone(x.copy())))

    def try_evaluate(self, x: Any) -> Any:
        """Return the value as a vector, or NaN if the function fails at this extra point."""
        try:
            with np.errstate(all="ignore"):
                value = np.ravel(self.evaluate(x)).astype(np.float64)
        except Exception:  # noqa: BLE001 - the point may be outside the function's domain.
            return np.nan
        assert self.exact.first is not None
        return value if value.size == self.exact.first.value.size else np.nan

    def evaluate_nearby(self, x: Any) -> Any:
        """Return the value at a point a few units in the last place from ``x``.

        It equals the value at ``x`` apart from noise, but a cache of the last point misses.
        """
        down, up = self.limits.room(x)
        eps = np.finfo(x.dtype).eps
        moves = np.minimum(2 * eps * np.where(x, np.abs(x), eps), np.maximum(down, up))
        return self.try_evaluate((x + np.where(up >= down, moves, -moves)).astype(x.dtype))

    def suspect(self, at: Sample) -> Suspicion | None:
        """Return the evidence that the derivative at a point is wrong, or ``None``."""
        if not np.isfinite(at.value).all():
            return None
        assert self.exact.first is not None
        start, sizes = np.abs(self.exact.first.x), np.abs(at.x).astype(np.float64)
        scales = np.where(sizes > 0, np.maximum(sizes, 1e-2 * start), np.where(start, start, 1.0))
        inert = np.ravel(abs(at.matrix).sum(axis=0)) == 0
        # A parameter with derivative 0 may have started near 0, far below its typical size.
        small = inert & (scales < 1e-2)
        kink = None
        for among, units in (~inert, scales), (inert, scales), (small, np.where(small, 1, scales)):
            for direction in self._directions(at.x, among, units, inert[among].all()):
                if found := self._along(at, direction):
                    step, fault = found
                    suspicion = Suspicion(step, units, self._columns(at, direction, step), fault)
                    if fault > Fault.KINK:
                        return suspicion
                    kink = kink or suspicion
        return kink

    def _directions(self, x: Any, among: Any, scales: Any, is_inert: bool) -> Iterator[_Direction]:
        """Yield a direction for the parameters far from their bounds, and one for those near."""
        if not among.any():
            return
        down, up = self.limits.room(x)
        least, most = np.minimum(down, up), np.maximum(down, up)
        free = least > 1e-3 * np.minimum(scales, most)
        weights = np.random.default_rng(0).uniform(-0.5, 0.5, x.size)
        weights += np.copysign(0.5, weights)
        both_ways = weights * np.minimum(scales, least / STEPS[0] / 2) * (among & free)
        inward = np.copysign(weights, np.where(up >= down, 1, -1)) * np.minimum(scales, most)
        for d, is_one_sided in (both_ways, False), (inward * (among & ~free), True):
            if d.any():
                yield _Direction(d, is_one_sided, is_inert)

    def _read(self, at: Sample, direction: _Direction, step: float) -> _Reading:
        value, claimed = np.ravel(at.value), at.matrix @ direction.d
        other = 2 * step if direction.is_one_sided else -step
        with np.errstate(all="ignore"):
            first, second = (
                (self.try_evaluate(direction.moved(at.x, h)) - value) / h for h in (step, other)
            )
            quotient = 2 * first - second if direction.is_one_sided else (first + second) / 2
            spread = _norm(first - second) / (1 if direction.is_one_sided else 2)
            size, is_flat = max(_norm(quotient), _norm(claimed)), not (first.any() or second.any())
            return _Reading(
                quotient, quotient - claimed, _norm(quotient - claimed), spread, size, is_flat
            )

    def _along(self, at: Sample, direction: _Direction) -> tuple[float, Fault] | None:
        """Return the step at which the derivative is contradicted and how certainly, or None."""
        read = cache(lambda i: self._read(at, direction, STEPS[i]))
        eps = max(np.finfo(np.result_type(x, 1.0)).eps for x in (at.x, at.value))
        rounding = 4 * eps * _norm(np.abs(np.ravel(at.value)) + abs(at.matrix) @ np.abs(at.x))
        lenient = self._has_solver and not direction.is_inert
        # Curvature adds up over the parameters, and must not hide a fault in one of them.
        leeway = 1 if lenient else 1e-2 / np.sqrt(np.count_nonzero(direction.d))

        def agrees(i: int) -> bool:
            allowed = (SOLVER_TOLERANCE if lenient else TOLERANCE) * read(i).size
            return read(i).error <= allowed + leeway * read(i).spread + rounding / STEPS[i]

        for i in self._first:
            # A spread that grows as the step shrinks is noise, or a cache with a tolerance.
            is_noisy = i > USUAL_STEP and read(i).spread > 4 * read(USUAL_STEP).spread
            if read(0).is_flat if read(i).is_flat else agrees(i) and not is_noisy:
                return None

        def is_steady(i: int) -> bool:
            coarse, fine = read(i - 1), read(i)
            return not (fine.is_flat or agrees(i)) and fine.error > max(
                8 * fine.spread, 10 * _norm(coarse.mismatch - fine.mismatch)
            )

        by_preference = sorted(range(1, len(STEPS)), key=lambda i: abs(i - USUAL_STEP - 1.2))
        level = next(filter(is_steady, by_preference), None)
        if level is None:
            return None
        step, found = STEPS[level], read(level)
        # A longer step that agrees clears the derivative: short steps are lost in float32, or stay
        # within one sequence of a solver's steps.
        if any(read(i).error < found.error / 10 or (lenient and agrees(i)) for i in range(level)):
            return None
        if self._is_noisy(at, direction.moved(at.x, step), found.error * step / 10):
            return None
        fault = Fault.ROUGH if lenient else Fault.CLEAR
        self.try_evaluate(direction.moved(at.x, STEPS[level - 1]))
        # A derivative that has changed at the same point depends on earlier calls.
        if _norm(self._change(at, direction, 0)) > found.error / 10:
            return step, fault
        first, second, third = (self._change(at, direction, k * step) for k in (1, 2, 3))
        if _norm(first - 2 * second + third) > found.error / 10:  # One step spans many kinks.
            return None
        # The derivative is wrong only at this point: a special case, or a kink on a bound.
        if _norm(first) > found.error / 2:
            return step, Fault.KINK if direction.is_one_sided else fault
        fits_stairs = any(read(i).error < found.error / 2 for i in range(level, SCIPY_STEP + 1))
        return step, Fault.ROUGH if fits_stairs and not direction.is_inert else fault

    def _is_noisy(self, at: Sample, ahead: Any, amount: float) -> bool:
        """Return whether the function's noise reaches ``amount`` at both of two points.

        One point is not enough, since a formula that cancels is noisy only at its special case.
        """
        return (
            _norm(self.evaluate_nearby(at.x) - np.ravel(at.value)) >= amount
            and _norm(self.evaluate_nearby(ahead) - self.try_evaluate(ahead)) >= amount
        )

    def _change(self, at: Sample, direction: _Direction, step: float) -> Any:
        """Return the change in the exact directional derivative at a step from a sample."""
        self.calls += 1
        return (self.exact.sample(direction.moved(at.x, step)).matrix - at.matrix) @ direction.d

    def _columns(self, at: Sample, direction: _Direction, step: float) -> Any:
        """Return all parameters if they are few, or else some wrong ones, found by bisection."""
        if at.x.size <= MAX_COLUMNS:
            return np.arange(at.x.size)
        left = np.flatnonzero(direction.d)
        if left.size <= MAX_COLUMNS:
            return left

        def mismatch(columns: Any) -> Any:
            d = np.zeros_like(direction.d)
            d[columns] = direction.d[columns]
            return self._read(at, direction._replace(d=d), step).mismatch

        rest = total = mismatch(left)
        culprits: list[int] = []
        while len(culprits) < MAX_CULPRITS and _norm(rest) > 1e-2 * _norm(total):
            columns, share = left, rest
            while columns.size > 1:
                low, high = np.array_split(columns, 2)
                part = mismatch(low)
                is_low = _norm(part) >= _norm(share - part)
                columns, share = (low, part) if is_low else (high, share - part)
            culprits.append(columns[0])
            left, rest = left[left != columns[0]], rest - share
        return np.array(culprits, np.intp)

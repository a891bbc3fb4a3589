"""Holding a derivative against plain differences, along a few directions.

A wrong derivative is off by the same amount at steps of different lengths, from slopes that are
the same on both sides. Noise and curvature change with the step, and a kink has two slopes.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.values import as_plain
from npgrad.optim.derivatives import Exact, Sample

# Relative to the parameters. Most derivatives agree at the usual step, and need no other.
STEPS = tuple(1e-4 * 16.0**k for k in range(2, -6, -1))
USUAL = 2
SCIPYS = 5  # About the step of SciPy's own differences.
TOLERANCE = 1e-6
SOLVER_TOLERANCE = 0.1  # The derivative is that of the solution, and not of the solver's steps.
MAX_COLUMNS = 2000  # Differences in more parameters than these would not end.
MAX_CULPRITS = 8


class Limits(NamedTuple):
    """The bounds of the parameters."""

    low: Any = -np.inf
    high: Any = np.inf

    def room(self, x: Any) -> tuple[Any, Any]:
        """How far each parameter may go down, and up."""
        return np.maximum(x - self.low, 0), np.maximum(self.high - x, 0)


class Fault(IntEnum):
    """How sure it is that a derivative is wrong."""

    KINK = 1  # It is wrong only on a bound, where it may be the slope of the other side.
    ROUGH = 2  # The tolerance of a solver could look the same.
    CLEAR = 3


class Suspicion(NamedTuple):
    """A derivative that differences contradict.

    Attributes:
        step, scales: Differences are sound at ``step`` times these sizes of the parameters.
        columns: The parameters in which to take them.
    """

    step: float
    scales: Any
    columns: Any
    fault: Fault


class _Direction(NamedTuple):
    d: Any
    is_one_sided: bool
    is_inert: bool  # The derivative is exactly 0 in each parameter that it moves.

    def moved(self, x: Any, step: float) -> Any:
        return (x + step * self.d).astype(x.dtype)


class _Reading(NamedTuple):
    """Differences at one step. ``spread`` is half the gap between the two one-sided slopes."""

    slope: Any
    mismatch: Any
    off: float
    spread: float
    size: float
    is_flat: bool


def _norm(x: Any) -> float:
    largest = float(np.max(np.abs(x), initial=0))
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < np.inf else largest


class Prober:
    """Calls a function on plain numbers, beside the points at which an optimiser has been.

    Args:
        has_solver: Whether the function calls one of SciPy's solvers.
        given_step: The step that the user has asked SciPy's differences to take.
    """

    def __init__(self, exact: Exact, limits: Limits, has_solver: bool, given_step: Any) -> None:
        self.exact, self.limits, self.calls = exact, limits, 0
        self._has_solver = has_solver
        self._first = [USUAL - 1, USUAL - 2] if has_solver else [USUAL, USUAL + 1]
        if given_step is not None and np.max(given_step) > STEPS[USUAL]:
            self._first = [0]

    def plain(self, x: Any) -> Any:
        """The function's value. It gets a copy, since it may keep or change its argument."""
        self.calls += 1
        return np.array(as_plain(self.exact.value_alone(x.copy())))

    def tried(self, x: Any) -> Any:
        """The value as a vector, or NaN: no method has asked for this point, so it may fail."""
        try:
            with np.errstate(all="ignore"):
                value = np.ravel(self.plain(x)).astype(np.float64)
        except Exception:  # noqa: BLE001 - the point may be outside the function's domain.
            return np.nan
        assert self.exact.first is not None
        return value if value.size == self.exact.first.value.size else np.nan

    def beside(self, x: Any) -> Any:
        """The value next to ``x``: the same but for noise, yet no cache takes it for ``x``."""
        down, up = self.limits.room(x)
        eps = np.finfo(x.dtype).eps
        moves = np.minimum(2 * eps * np.where(x, np.abs(x), eps), np.maximum(down, up))
        return self.tried((x + np.where(up >= down, moves, -moves)).astype(x.dtype))

    def suspect(self, at: Sample) -> Suspicion | None:
        """What is wrong with the derivative at a point, if anything is."""
        if not np.isfinite(at.value).all():
            return None
        assert self.exact.first is not None
        start, sizes = np.abs(self.exact.first.x), np.abs(at.x).astype(np.float64)
        scales = np.where(sizes > 0, np.maximum(sizes, 1e-2 * start), np.where(start, start, 1.0))
        inert = np.ravel(abs(at.matrix).sum(axis=0)) == 0
        # A parameter that seems to do nothing may have started next to 0, far below its scale.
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
        """One for the parameters that have room on both sides, and one for those near a bound."""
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
                (self.tried(direction.moved(at.x, h)) - value) / h for h in (step, other)
            )
            slope = 2 * first - second if direction.is_one_sided else (first + second) / 2
            spread = _norm(first - second) / (1 if direction.is_one_sided else 2)
            size, is_flat = max(_norm(slope), _norm(claimed)), not (first.any() or second.any())
            return _Reading(slope, slope - claimed, _norm(slope - claimed), spread, size, is_flat)

    def _along(self, at: Sample, direction: _Direction) -> tuple[float, Fault] | None:
        """The step at which differences contradict the derivative, and how surely."""
        read = cache(lambda i: self._read(at, direction, STEPS[i]))
        eps = max(np.finfo(np.result_type(x, 1.0)).eps for x in (at.x, at.value))
        rounding = 4 * eps * _norm(np.abs(np.ravel(at.value)) + abs(at.matrix) @ np.abs(at.x))
        lenient = self._has_solver and not direction.is_inert
        # Curvature adds up over the parameters, and must not hide a fault in one of them.
        leeway = 1 if lenient else 1e-2 / np.sqrt(np.count_nonzero(direction.d))

        def agrees(i: int) -> bool:
            allowed = (SOLVER_TOLERANCE if lenient else TOLERANCE) * read(i).size
            return read(i).off <= allowed + leeway * read(i).spread + rounding / STEPS[i]

        for i in self._first:
            # A gap that grows as the step shrinks is noise, or a cache with a tolerance.
            is_noisy = i > USUAL and read(i).spread > 4 * read(USUAL).spread
            if read(0).is_flat if read(i).is_flat else agrees(i) and not is_noisy:
                return None

        def is_steady(i: int) -> bool:
            coarse, fine = read(i - 1), read(i)
            return not (fine.is_flat or agrees(i)) and fine.off > max(
                8 * fine.spread, 10 * _norm(coarse.mismatch - fine.mismatch)
            )

        by_preference = sorted(range(1, len(STEPS)), key=lambda i: abs(i - USUAL - 1.2))
        level = next(filter(is_steady, by_preference), None)
        if level is None:
            return None
        step, found = STEPS[level], read(level)
        # Short steps are lost in float32, or stay within one pattern of a solver's steps.
        if any(read(i).off < found.off / 10 or (lenient and agrees(i)) for i in range(level)):
            return None
        if self._is_noisy(at, direction.moved(at.x, step), found.off * step / 10):
            return None
        fault = Fault.ROUGH if lenient else Fault.CLEAR
        self.tried(direction.moved(at.x, STEPS[level - 1]))
        if _norm(self._change(at, direction, 0)) > found.off / 10:  # It depends on earlier calls.
            return step, fault
        first, second, third = (self._change(at, direction, k * step) for k in (1, 2, 3))
        if _norm(first - 2 * second + third) > found.off / 10:  # There are many kinks in one step.
            return None
        if _norm(first) > found.off / 2:  # Wrong only here: a special case, or a kink on a bound.
            return step, Fault.KINK if direction.is_one_sided else fault
        fits_stairs = any(read(i).off < found.off / 2 for i in range(level, SCIPYS + 1))
        return step, Fault.ROUGH if fits_stairs and not direction.is_inert else fault

    def _is_noisy(self, at: Sample, ahead: Any, amount: float) -> bool:
        """Two places are tried, since a formula that cancels is noisy only at its special case."""
        return (
            _norm(self.beside(at.x) - np.ravel(at.value)) >= amount
            and _norm(self.beside(ahead) - self.tried(ahead)) >= amount
        )

    def _change(self, at: Sample, direction: _Direction, step: float) -> Any:
        """A new derivative at a step from a sample, less that of the sample."""
        self.calls += 1
        return (self.exact.sample(direction.moved(at.x, step)).matrix - at.matrix) @ direction.d

    def _columns(self, at: Sample, direction: _Direction, step: float) -> Any:
        """All parameters if they are few, or else some of those at fault, found by halving."""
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

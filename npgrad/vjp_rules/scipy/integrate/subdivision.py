"""Adaptive subdivision of an integral, until its derivatives are integrated accurately."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.integrals import NOT_CONVERGED
from npgrad.vjp_rules.scipy.integrate.integrands import Integrand, Nodes
from npgrad.vjp_rules.scipy.integrate.panels import Panel, estimates
from npgrad.vjp_rules.scipy.integrate.transitions import (
    Brackets,
    CrossingCounts,
    Line,
    Steep,
    abrupt_changes,
    examined,
    first_flips,
    labelled_ramps,
    sharp_flips,
)

LOOSEST = 1e-3  # The largest tolerance, relative to the integral of a derivative's absolute value.
MAX_ROUNDS = 40
MAX_PANELS = 5000
# A panel at a limit is tested for a singularity in the first of these rounds, and is handed to
# QUADPACK after the second.
SINGULAR_ROUND, HANDOVER_ROUND = 2, 6
_EPS = np.finfo(float).eps


class Gap(NamedTuple):
    """A tiny interval between two panels, across which the integrand changes piece.

    The last three fields are those of ``paths.Break``.
    """

    low: float
    high: float
    cause: int
    label: int
    jumps: bool


class Subdivision:
    """The panels of one integral.

    Parameters
    ----------
    corners
        Points at which the integrand may be singular: the limits, and the user's ``points``.
    moving
        The values of the limits that are tracked.

    Attributes
    ----------
    left
        The panels that are left to QUADPACK, since no rule here could integrate them. They are not
        among ``panels``.
    sums
        The integrals of the integrand and of its derivative along each column, with axes (column,
        part).
    l1_tolerance
        The tolerance, relative to the integral of an absolute value.
    """

    def __init__(
        self,
        integrand: Integrand,
        panels: list[Panel],
        corners: set[float],
        moving: set[float],
        order: int,
    ) -> None:
        self._integrand, self._corners, self._moving, self._order = (
            integrand,
            corners,
            moving,
            order,
        )
        self.panels, self.left, self.gaps = panels, list[Panel](), list[Gap]()
        self._limits = panels[0].low, panels[-1].high
        self._crossings, self._tested = CrossingCounts(), set[tuple[float, int]]()
        self._noise: Any = None
        self.caveat = ""

    def _line(self, places: Any) -> Line:
        def sample(x: Any, _: Any) -> Nodes:
            return self._integrand.at(np.clip(x, places[0, 0], places[-1, -1]))

        return Line(sample, places[0, 0] if np.isfinite(self._limits[0]) else 0.0)

    def _divide(self, cuts: Any, gaps: list[Gap]) -> bool:
        """Divide the panels at ``cuts`` and around ``gaps``. Return whether anything changed."""
        count = len(self.panels), len(self.gaps)
        for gap in gaps:
            if not any(gap.low <= other.high and other.low <= gap.high for other in self.gaps):
                self.gaps.append(gap)
                self._corners |= {gap.low, gap.high}
                cuts = [*cuts, gap.low, gap.high]
        cuts, panels = np.sort(cuts), []
        for panel in self.panels:
            panels += panel.divided(cuts[slice(*np.searchsorted(cuts, panel[:2]))])
        ends = np.sort([gap[:2] for gap in self.gaps], axis=None)
        inside = np.searchsorted(ends, [panel.low for panel in panels], "right") % 2
        self.panels = [panel for panel, is_gap in zip(panels, inside, strict=True) if not is_gap]
        return count != (len(self.panels), len(self.gaps))

    def _gaps(self, line: Line, edges: Brackets) -> list[Gap]:
        if not edges.low.size:
            return []
        return list(
            map(
                Gap,
                edges.low.tolist(),
                edges.high.tolist(),
                *examined(line, edges, self._crossings),
            )
        )

    def _around(self, line: Line, steep: Steep | None) -> tuple[Any, list[Gap]]:
        return (steep.cuts, self._gaps(line, steep.edges)) if steep else ([], [])

    def _divide_at_switches(self, places: Any, nodes: Nodes) -> bool:
        line, labels = self._line(places), nodes.labels()
        ignored = self._crossings.ignored if self._order == 1 else ()
        cuts, gaps = self._around(line, labelled_ramps(line, places, labels, at_ends=True))
        # Also compare the ends of adjacent panels, unless a gap or a removed panel lies between.
        joins = [i for i in range(len(places) - 1) if self.panels[i].high == self.panels[i + 1].low]
        flips = sharp_flips(places, labels, ignored, np.array(joins, int))
        if flips.low.size:
            edges, is_edge = first_flips(line, flips, ignored)
            gaps += self._gaps(line, edges.where(is_edge))
        return self._divide(cuts, gaps)

    def settle(self, epsabs: float, epsrel: float) -> None:
        """Refine the panels until the error estimates meet the tolerances, or set ``caveat``."""
        for attempt in range(MAX_ROUNDS):
            rules = [panel.rule(self._order) for panel in self.panels]
            places, weights = map(np.array, zip(*rules, strict=True))
            nodes = self._integrand.at(places)
            is_last = attempt == MAX_ROUNDS - 1 or len(self.panels) > MAX_PANELS
            if nodes.has_switches and not is_last and self._divide_at_switches(places, nodes):
                continue
            rows = nodes.rows()
            shape, rows = rows.shape[1:], rows.reshape(*places.shape, -1)
            if not np.isfinite(rows.sum()):
                rows[:, [0, -1]] = np.nan_to_num(rows[:, [0, -1]], posinf=0, neginf=0)
                weights = self._without_overflows(places, weights, rows, shape[1])
            sums, sizes, errors = estimates(weights, rows)
            self.places, self.weights, self.sums = (
                places,
                weights[:, 0],
                sums.sum(axis=0).reshape(shape),
            )
            failing = self._failing(rows, sums, sizes, errors, epsabs, epsrel, attempt)
            line = self._line(places)
            steep = abrupt_changes(line, places[:, 1:-1], rows[:, 1:-1, : shape[1]])
            if is_last or not failing.any():
                self.caveat = NOT_CONVERGED if is_last or self.caveat else ""
                if is_last or not self._divide(*self._around(line, steep)):
                    return
            elif not self._refine(failing, attempt, self._around(line, steep)):
                self.caveat = NOT_CONVERGED
                return
            if not self.panels:
                self.sums = 0 * np.nan_to_num(self.sums)
                return
        self.caveat = NOT_CONVERGED

    def _without_overflows(self, places: Any, weights: Any, rows: Any, parts: int) -> Any:
        """Drop the nodes far in a tail, where the integrand has decayed but a term overflows."""
        if np.isfinite(self._limits).all() or np.isfinite(rows.sum()):
            return weights
        values = np.abs(rows[..., :parts]).max(axis=2)
        alive = places[values > 1e-100 * np.nanmax(np.where(np.isinf(values), 0, values))]
        is_dead = ~np.isfinite(rows).all(axis=2) & (
            (places > alive.max(initial=-np.inf)) & np.isinf(self._limits[1])
            | (places < alive.min(initial=np.inf)) & np.isinf(self._limits[0])
        )
        rows[is_dead & bool(alive.size)] = 0
        return weights * ~is_dead[:, None]

    def _failing(
        self,
        rows: Any,
        sums: Any,
        sizes: Any,
        errors: Any,
        epsabs: float,
        epsrel: float,
        attempt: int,
    ) -> Any:
        """Mark the panels that have to be divided."""
        parts = self.sums.shape[1]
        for i, panel in enumerate(self.panels):
            # At a moving singularity, only a combination of the derivatives is integrable.
            if self.is_moving_singularity(panel):
                sums[i, parts:] = sizes[i, parts:] = errors[i, parts:] = 0
        is_finite = np.isfinite(sizes).all(axis=1)
        totals = sizes[is_finite].sum(axis=0)
        l1_tolerance = min(
            max(epsabs, epsrel), LOOSEST, max(epsabs / (totals[:parts].max() or 1e-300), 1e-13)
        )
        self.l1_tolerance = l1_tolerance = max(
            l1_tolerance, min(epsrel, LOOSEST) * 1e-3
        ) * 0.03 ** (self._order - 1)
        allowed = np.maximum(
            max(l1_tolerance, 100 * _EPS) * totals, epsrel * np.abs(sums[is_finite].sum(axis=0))
        )
        if self._noise is None and attempt and np.any(errors.sum(axis=0) > allowed):
            self._noise = self._measured_noise(rows)
        if self._noise is not None:
            allowed[: len(self._noise)] += 100 * self._noise
        is_open = ~(errors.sum(axis=0) <= allowed)
        if not is_open.any():
            return ~is_finite
        return ~is_finite | np.any((errors > allowed / len(errors)) & is_open, axis=1)

    def _measured_noise(self, rows: Any) -> Any:
        """Estimate the rounding error in each integral, by perturbing the nodes.

        An integral that cancels to 0 consists of nothing but this error.
        """
        nudges = 1 + 8 * _EPS * np.random.default_rng(0).uniform(-1, 1, self.places.shape)
        again = self._integrand.at(self.places * nudges).rows().reshape(*self.places.shape, -1)
        changes = np.nan_to_num(np.abs(again[..., : rows.shape[2]] - rows), posinf=0)
        return np.einsum("pn,pne->e", self.weights, changes)

    def _moves(self, place: float) -> bool:
        return place in self._moving or any(place in gap[:2] for gap in self.gaps)

    def is_moving_singularity(self, panel: Panel) -> bool:
        return any(panel.exponents[i] is not None and self._moves(panel.ends[i]) for i in (0, 1))

    def _refine(self, failing: Any, attempt: int, steep: tuple[Any, list[Gap]]) -> bool:
        """Divide the failing panels or change their rules. Return whether anything has changed."""
        cuts, has_changed = list(steep[0]), False
        for i in reversed(np.flatnonzero(failing)):
            panel = self.panels[i]
            sides = [side for side in (0, 1) if panel[side] in self._corners]
            if len(sides) == 1 and attempt >= SINGULAR_ROUND - 1:
                side = sides[0]
                if (panel[side], side) not in self._tested and not panel.scale:
                    self._tested.add((panel[side], side))
                    if (exponent := self._exponent(panel, side)) is not None:
                        self.panels[i] = panel._replace(exponents=(exponent, None)[:: 1 - 2 * side])
                        has_changed = True
                        continue
                if attempt >= HANDOVER_ROUND and not any(map(self._moves, panel[:2])):
                    self.left.append(self.panels.pop(i))
                    has_changed = True
                    continue
            if panel.scale or panel.high - panel.low > 1e7 * _EPS * max(map(abs, panel[:2])):
                cuts += list(panel.quarters())
        return self._divide(cuts, steep[1]) or has_changed

    def _exponent(self, panel: Panel, side: int) -> float | None:
        """Estimate the exponent of a singularity at one end of a panel, modulo a whole number."""
        end, other = panel.ends[side], panel.ends[1 - side]
        distances = (other - end) * np.array([1e-5, 2e-5, 4e-5, 8e-5])
        values = self._integrand.at(end + distances).values()
        changes = np.diff(values[:, np.abs(values[0] - values[1]).argmax()])
        first, second = np.log2(changes[1:] / changes[:-1])
        # Richardson extrapolation: each estimate has an error in proportion to its distance.
        power = 2 * first - second
        if not (abs(first - second) < 0.05 and power > -1) or abs(power - 1) < 1e-3:
            return None
        power = round(power * 12) / 12 if abs(power * 12 - round(power * 12)) < 1e-3 else power
        return float(
            power
            if power <= 0
            else power % 1 - 1
            if 0.1 < power % 1 < 0.8
            else power - round(power)
        )

"""The rule of ``quad``.

SciPy computes the value, and the derivative is that of an accurate composite Gauss rule. The panels
of that rule end at the limits and at the switches of the integrand, and move with them. This gives
the boundary terms of the Leibniz rule and the jump terms at every order, and keeps a moving
singularity at the same distance from the nodes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.autodiff.backward import Seed, backpropagate
from npgrad.core.operands import as_array
from npgrad.core.tape import node_on
from npgrad.core.values import on_host, raw
from npgrad.solver_support.callbacks import Solve, is_c_function, solver
from npgrad.solver_support.deferred import Method, deferred
from npgrad.solver_support.recorded import Recorded, Untraceable
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.integrate.easy_integrals import Found, derivatives_of_integrals
from npgrad.vjp_rules.scipy.integrate.integrals import Integrals
from npgrad.vjp_rules.scipy.integrate.integrands import EagerIntegrand, Integrand, Nodes
from npgrad.vjp_rules.scipy.integrate.levels import Crossing, Levels
from npgrad.vjp_rules.scipy.integrate.panels import FINE, Panel, interpolation
from npgrad.vjp_rules.scipy.integrate.subdivision import LOOSEST, Gap, Subdivision
from npgrad.vjp_rules.scipy.integrate.transitions import (
    JUMPS,
    TOO_STEEP,
    CrossingCounts,
    Line,
    examined,
    first_flips,
    labelled_ramps,
    sharp_flips,
)

INFINITE = (
    "is infinite, since the integrand is singular at a limit of integration, and that limit moves "
    "away from the singularity as the parameters change. Keep the limit constant, or move it off "
    "the singularity"
)
_WITHOUT_WEIGHT = "Leave out weight=, and multiply the integrand by the weight function yourself."
_REALS = {float, int, np.float64, np.int64}
_WEIGHT_OPTIONS = "epsrel limit weight wvar maxp1 limlst".split()


class _Integral:
    """The derivatives of one integral from a lower to a higher limit, which may be tracked."""

    def __init__(self, integrand: Integrand, low: Any, high: Any) -> None:
        self._integrand, self._solve = integrand, integrand.solve
        self._limits = float(raw(low)), float(raw(high))
        self._order = len(self._solve.tapes)
        # Maps the plain value of each panel end that moves to its tracked value.
        self._moving = {
            place: x
            for place, x in zip(self._limits, (low, high), strict=True)
            if tapes_of(x) and np.isfinite(place)
        }
        self._jump_terms: dict[
            float, Any
        ] = {}  # The jump terms of a first derivative, by location.
        self._levels = Levels(self._solve, integrand.params, 1.0)
        self.caveat = ""

    def _first_panels(self, visited: list[float], points: list[float]) -> list[Panel]:
        """Divide as finely as SciPy did, so as to resolve every feature that SciPy found."""
        low, high = self._limits
        cuts = [*points, *sorted(visited)[2 * FINE - 1 : -FINE // 2 : 2 * FINE]]
        if np.isfinite(high - low):
            return Panel(low, high).divided(cuts)
        origin = low if np.isfinite(low) else high if np.isfinite(high) else 0.0
        scale = max(1.0, 1e-6 * abs(origin))
        return Panel(low, high, scale=scale).divided(
            [*cuts, origin - scale, origin, origin + scale]
        )

    def change(self, visited: list[float]) -> Any:
        """Return an array that has the derivatives of the integral, one entry for each part."""
        solve, integrand = self._solve, self._integrand
        points = (
            []
            if solve["points"] is None
            else np.ravel(solve.constant(solve["points"], False)).tolist()
        )
        epsabs, epsrel = (solve.constant(solve[name], False) for name in ("epsabs", "epsrel"))
        corners = {*self._limits, *points}
        found = Subdivision(
            integrand, self._first_panels(visited, points), corners, set(self._moving), self._order
        )
        found.settle(epsabs, epsrel)
        solve.include(integrand.recorded)
        for gap in found.gaps:
            self._move(gap)
        self.caveat = found.caveat or self._levels.caveat
        singular = [
            x
            for x in found.panels
            if found.is_moving_singularity(x) and not self._moving.keys().isdisjoint(x[:2])
        ]
        if self._order > 1 or singular or not integrand.columns.is_complete:
            total = self._by_nodes(found, self._order > 1 or bool(singular))
        else:
            total = self._by_columns(found)
            total = total + self._at_ends(found) if self._moving else total
        for panel in singular:
            self._check_singularity(panel)
        for panel in found.left:
            total = total + self._by_quadpack(panel, found.l1_tolerance, epsrel)
        return total

    def _move(self, gap: Gap) -> None:
        """Track the ends of a gap, if its location depends on the parameters."""
        integrand, places = self._integrand, np.array(gap[:2])
        nodes = integrand.at(places)
        if (branch := nodes.branch(0)) is None:
            self._levels.note(JUMPS, gap.jumps and integrand.has_switches)
            return
        causes = self._levels.causes(
            Crossing(branch, [places], [1.0], nodes.values(), integrand.parts, *gap[2:])
        )
        if self._order == 1:
            vector = integrand.vector()
            for level, jump_size in causes:
                delay = vector[: len(level.by_params)] @ (-level.by_params / level.rate)
                self._jump_terms[gap.low] = self._jump_terms.get(gap.low, 0.0) + jump_size * delay
        for level, _ in causes[:1]:
            delay = np.float64(0)
            # Each Newton step makes one more order of derivative correct.
            for _ in range(self._order):
                value = branch.body.level(gap.cause, gap.label, branch.shared, [places[:1] + delay])
                delay = self._solve.attach(np.float64(0), delay - value / level.rate)
            self._moving |= {gap.low: gap.low + delay, gap.high: gap.high + delay}

    def _by_columns(self, found: Subdivision) -> Any:
        vector, matrix = self._integrand.vector(), found.sums[1:]
        matrix = matrix if self._integrand.is_complex else matrix[:, 0]
        return (vector if len(matrix) == len(raw(vector)) else vector[: len(matrix)]) @ matrix

    def _at_ends(self, found: Subdivision) -> Any:
        """Return the jump terms, and the Leibniz terms, evaluated just inside each limit."""
        ends = [
            (panel[side], panel[1 - side], 2 * side - 1.0)
            for panel in (found.panels[:: max(len(found.panels) - 1, 1)] if self._moving else ())
            for side in (0, 1)
            if panel[side] in self._moving and panel[side] in self._limits
        ]
        jump_terms = sum(self._jump_terms.values())
        if not ends:
            return jump_terms
        places, others, signs = np.array(ends).T
        values, inside = np.split(
            self._integrand.at(np.append(places, np.nextafter(places, others))).values(), 2
        )
        is_removable = np.isnan(values).any(axis=1)
        values = np.where(np.isinf(values), values, inside)
        for i in np.flatnonzero(is_removable):
            values[i] = self._extrapolated(places[i], others[i])
        return jump_terms + np.stack([self._moving[x] for x in places]) @ (signs[:, None] * values)

    def _extrapolated(self, end: float, other: float) -> Any:
        """Extrapolate the integrand to a removable singularity at ``end``.

        A ratio such as (exp(x) - 1) / x cannot be evaluated close to it, because of cancellation.
        """
        length = (other - end if np.isfinite(other) else np.sign(other)) / 4
        values = self._integrand.at(end + length * Panel(0, 1).rule(1)[0]).values()
        return interpolation()[0, 1:-1] @ values[1:-1]

    def _by_nodes(self, found: Subdivision, stretches: bool) -> Any:
        """Apply the Gauss rule on the tapes. With ``stretches``, the nodes follow moving ends."""
        if not found.panels:
            return 0.0
        used = found.weights != 0
        places, weights = found.places[used], found.weights[used]
        nodes, x = self._integrand.at(places), places
        if stretches and self._moving:
            ends = np.array([panel[:2] for panel in found.panels])
            ends = np.where(np.isfinite(ends), ends, found.places[:, [0, -1]])
            keys = list(self._moving)
            shifts = np.stack(
                [
                    np.float64(0),
                    *[self._solve.attach(np.float64(0), self._moving[key]) for key in keys],
                ]
            )
            rows = np.zeros(ends.shape, int)
            for i, key in enumerate(keys):
                rows[ends == key] = i + 1
            owners = np.nonzero(used)[0]
            low, high = shifts[rows[owners, 0]], shifts[rows[owners, 1]]
            stretch = (high - low) / np.diff(ends)[owners, 0]
            x, weights = (
                places + low + stretch * (places - ends[owners, 0]),
                weights * (1 + stretch),
            )
        total = weights @ nodes.tracked(x)
        return total if stretches else total + self._at_ends(found)

    def _check_singularity(self, panel: Panel) -> None:
        """Add a caveat if a limit lies on a singularity and moves away from it."""
        side = int(panel.exponents[1] is not None)
        end, other = panel.ends[side], panel.ends[1 - side]
        if end not in self._moving:
            return
        places = end + (other - end) * np.array([1e-7, 1e-4])
        nodes, shift = (
            self._integrand.at(places),
            self._solve.attach(np.float64(0), self._moving[end]),
        )
        near, far = np.abs(nodes.values()).max(axis=1)
        if near < 1.3 * far:
            return
        if not self._solve.cached_check(
            INFINITE, partial(self._stays_singular, nodes, places + shift)
        ):
            self.caveat = self.caveat or INFINITE

    def _stays_singular(self, nodes: Nodes, places: Any) -> bool:
        """Return whether a singularity moves along with two nearby points as the inputs change."""
        moved, growths = nodes.tracked(places), []
        near, far = np.abs(raw(moved)).max(axis=1)
        for g in np.eye(2)[:, :, None] + 0 * raw(moved):
            sinks = [node_on(tape, moved) for tape in tapes_of(places)[-1:]]
            reached = backpropagate([Seed(sink, g) for sink in sinks if sink], symbolic=True)
            growths.append(
                np.concatenate([[], *[np.abs(on_host(x)).ravel() for x in reached.values()]])
            )
        # Toward a singularity that moves with the points, the derivative grows as fast as the
        # value. Toward one that stays behind, it grows a thousand times as fast.
        return not np.any(growths[0] > 100 * near / far * growths[1] + 1e-6 * near)

    def _by_quadpack(self, panel: Panel, l1_tolerance: float, epsrel: float) -> Any:
        if panel.scale:  # QUADPACK takes the scale of an infinite interval to be 1.
            start, step = (
                (panel.low, panel.scale) if panel.high == np.inf else (panel.high, -panel.scale)
            )
            integrals = Integrals(
                self._integrand, self._order, (0, np.inf), l1_tolerance,
                lambda z: (start + step * z, panel.scale), epsrel=epsrel,
            )  # fmt: skip
        else:
            integrals = Integrals(
                self._integrand, self._order, panel[:2], l1_tolerance, epsrel=epsrel
            )
        change = integrals.change()
        self.caveat = self.caveat or integrals.caveat
        return change

    def weighted_change(self) -> Any:
        """Return an array that has the derivatives of an integral with ``weight=``."""
        solve, integrand = self._solve, self._integrand
        options = {name: solve.constant(solve[name]) for name in _WEIGHT_OPTIONS}
        l1_tolerance = min(max(solve.constant(solve["epsabs"], False), options["epsrel"]), LOOSEST)
        integrals = Integrals(integrand, self._order, self._limits, l1_tolerance, **options)
        change, places = integrals.change(), integrals.visited[None]
        line, nodes = (
            Line(lambda x, _: integrand.at(np.clip(x, *self._limits)), places[0, 0]),
            integrand.at(places),
        )
        self._levels.note(JUMPS, integrand.has_switches)
        if nodes.has_switches:
            labels = nodes.labels()
            self._levels.note(TOO_STEEP, labelled_ramps(line, places, labels))
            edges, is_edge = first_flips(line, sharp_flips(places, labels, ()))
            if is_edge.any():
                edges = edges.where(is_edge)
                for gap in map(
                    Gap, edges.low, edges.high, *examined(line, edges, CrossingCounts())
                ):
                    if gap.jumps or self._order > 1:
                        self._move(gap)
                self._levels.note(JUMPS, self._moving)
        self.caveat = integrals.caveat or self._levels.caveat
        return change


def _reversed_sign() -> float:
    """Return the sign that SciPy gives a complex integral whose limits are reversed.

    Some versions of SciPy sort the limits and do not negate the result.
    """
    return -np.sign(integrate.quad(lambda x: 1 + 0j, 1, 0, complex_func=True)[0].real)


def _change(integrand: Integrand, a: Any, b: Any, visited: list[float]) -> tuple[Any, str]:
    solve = integrand.solve
    # A two-point Gauss rule that moves with the limits is exact for the first four derivatives.
    if raw(a) == raw(b):
        places = np.full(2, float(raw(a)))
        moved = (
            a + (b - a) * (0.5 + np.array([-1, 1]) / np.sqrt(12))
            if len(solve.tapes) > 1
            else places
        )
        return (b - a) / 2 * integrand.at(places).tracked(moved).sum(axis=0), ""
    sign = 1.0 if raw(a) < raw(b) else -1.0
    integral = _Integral(integrand, *(a, b)[:: int(sign)])
    change = integral.change(visited) if solve["weight"] is None else integral.weighted_change()
    return change if sign > 0 else -change, integral.caveat


def _by_subdivision(solve: Solve, recorded: Recorded, found: Found, *limits: Any) -> Any:
    solve.replace(epsabs=found.epsabs, epsrel=found.epsrel)
    low, high = map(as_array, limits)
    change, caveat = _change(Integrand(solve, recorded, False), low, high, found.visited)
    return np.reshape(change, ()), caveat


_METHOD = Method(derivatives_of_integrals, _by_subdivision)


def _in_a_batch(solve: Solve, recorded: Recorded, result: Any, visited: list[float]) -> Any:
    """Defer the derivative of an easy integral that is one of many. Otherwise return ``None``."""
    if solve["weight"] is not None or solve["points"] is not None or solve["complex_func"]:
        return None
    if not (recorded.is_pure and recorded.is_frequent and len(recorded.branches) == 1):
        return None
    [branch], a, b = recorded.branches, solve["a"], solve["b"]
    low, high, *tolerances = map(raw, (a, b, solve["epsabs"], solve["epsrel"]))
    if not (branch.body.is_smooth and _REALS.issuperset(map(type, (low, high, *tolerances)))):
        return None
    found = Found(result[0], result[1], visited, *tolerances)
    if not found.is_easy(low, high):
        return None
    limits = (x if tapes_of(x) else float(raw(x)) for x in (a, b))
    return deferred(solve, _METHOD, branch, result[0], found, *limits)


@solver("scipy.integrate", integrate.quad)
def quad(solve: Solve) -> Any:
    f, visited, changed = solve["func"], [], {}
    if is_python := callable(f) and not is_c_function(f):
        replayed = solve.replayed_at_floats(f)

        def logged(x: float, *args: Any) -> Any:
            visited.append(x)
            return replayed(x)

        changed["func"] = logged
    result = solve.run(("func",), hints=("points", "epsabs", "epsrel"), **changed)
    if not solve.tapes:
        return result
    if is_python and (found := _in_a_batch(solve, solve.recorded(f), result, visited)) is not None:
        return found, *result[1:]
    a, b = (solve.array(name).reshape(()) for name in "ab")
    if solve["weight"] is not None:
        if solve["wvar"] is not None and tapes_of(solve.array("wvar")):
            solve.refuse("a wvar= that is being differentiated", _WITHOUT_WEIGHT)
        if tapes_of(a) or tapes_of(b):
            solve.refuse("weight= and a limit that is being differentiated", _WITHOUT_WEIGHT)
    is_complex = bool(solve["complex_func"])
    with np.errstate(all="ignore"):
        try:
            if not is_python:
                raise Untraceable
            change, caveat = _change(Integrand(solve, solve.recorded(f), is_complex), a, b, visited)
        except Untraceable:
            change, caveat = _change(EagerIntegrand(solve, is_complex), a, b, visited)
    if not is_complex:
        return solve.attach(result[0], change, caveat), *result[1:]
    change = (change[0] + 1j * change[1]) * (_reversed_sign() if raw(b) < raw(a) else 1.0)
    # Between equal limits SciPy returns a real 0.
    return solve.attach(complex(result[0]), change, caveat), *result[1:]

"""The integrals of an integrand's derivatives, each to a tolerance that fits its own size."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.solver_support.sensitivity import Field
from npgrad.vjp_rules.scipy.integrate.transitions import (
    TOO_STEEP,
    Crossing,
    Line,
    Sample,
    Search,
    spikes,
)

LOOSEST = 1e-3  # Of the integral of a derivative's absolute value.
MAX_ROUNDS = 5
NARROWEST = 1e-11  # Of its place. Rounding the nodes changes the area of a narrower spike.


class _Axis:
    """QUADPACK's variable for an infinite interval, which runs from 0 at infinity to 1."""

    def __init__(self, low: float, high: float) -> None:
        self.signs = [sign for sign, end in ((1, high), (-1, low)) if np.isinf(end)]
        self._origin = low if np.isfinite(low) else high if np.isfinite(high) else 0.0

    def places(self, u: float) -> list[float]:
        return [self._origin + sign * (1 - u) / u for sign in self.signs]

    def inverse(self, x: Any) -> Any:
        return 1 / (1 + np.abs(np.subtract(x, self._origin)))


class Integrals:
    """Entry by entry, the integral of a row that has ``parts`` values and then their derivatives.

    Args:
        options: Those of the user's call of ``quad``, without ``points``.
    """

    def __init__(
        self, field: Field, parts: int, low: float, high: float, points: Any, **options: Any
    ) -> None:
        self._field, self._parts, self._low, self._high = field, parts, low, high
        self._epsabs, self._options = options.pop("epsabs"), options
        self._weight = options["weight"]
        self._axis = _Axis(low, high)
        self._given = [] if points is None or self._weight else list(np.ravel(points))
        self._breaks: list[float] = []  # In the variable of the integration.
        self._samples: dict[float, Sample] = {}
        self._rows: dict[float, list[float]] = {}
        self._share = min(max(self._epsabs, options["epsrel"]), LOOSEST)
        self._sizes: dict[int, float] = {}
        self.width = parts  # The longest row so far; a branch may read a new parameter.

    def run(self) -> tuple[list[float], str]:
        """The integrals of the derivatives, and why they are doubtful."""
        values = [self._integral(i) for i in range(self._parts)]
        if not all(converged for _, converged, _ in values):
            return self._derivatives()[0], "is unreliable, since it did not converge"
        size = max(self._sizes.values())
        self._share = min(self._share, max(self._epsabs / size, 1e-13)) if size else self._share
        # What the integrand took many steps to find, its derivative could miss.
        self._breaks = [x for _, _, divisions in values for x in divisions]
        self._look_at_the_ends()
        for attempt in range(MAX_ROUNDS):
            slopes, doubt = self._derivatives()
            edges, ladders, fault = self._search()
            if fault or (ladders and self._weight):
                return slopes, fault or TOO_STEEP
            if self._weight or not (ladders or (edges and not attempt)):
                return slopes, doubt
            found = [x for x in edges + ladders if self._low < x < self._high]
            self._breaks += list(self._axis.inverse(found)) if self._axis.signs else found
        return slopes, TOO_STEEP

    def _derivatives(self) -> tuple[list[float], str]:
        slopes: list[float] = []
        doubt = ""
        while self._parts + len(slopes) < self.width:
            slope, converged, _ = self._integral(self._parts + len(slopes))
            slopes.append(slope)
            if not converged:
                doubt = "is unreliable, since the integral of the derivative did not converge"
        return slopes, doubt

    def _sample(self, x: float) -> Sample:
        row, *labels = self._field(np.float64(x))
        self.width = max(self.width, len(row))
        return Sample(x, row[: self._parts], row[self._parts :], *labels)

    def _entry(self, i: int, x: float) -> float:
        row = self._rows.get(x)
        if row is None:
            sample = self._samples[x] = self._sample(x)
            row = self._rows[x] = [*sample.values.tolist(), *sample.slopes.tolist()]
        return row[i] if i < len(row) else 0.0  # That parameter was first read elsewhere.

    def _look_at_the_ends(self) -> None:
        """The outermost nodes leave a gap, in which a switch may lie."""
        nodes = min(self._rows, default=self._low), max(self._rows, default=self._high)
        for end, node in zip((self._low, self._high), nodes, strict=True):
            if np.isfinite(end) and (x := end + 1e-6 * (node - end)) != end:
                # The user's function has never had to work so close to its limit.
                with contextlib.suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
                    self._samples.setdefault(x, self._sample(x))

    def _integral(self, i: int) -> tuple[float, bool, Any]:
        """The integral of an entry, whether it converged, and where the interval was divided."""
        for breaks in [self._breaks, []] if self._breaks else [[]]:
            size = self._sizes.get(i)
            for _ in range(MAX_ROUNDS):
                seen: dict[float, float] = {}
                # The first round is a single look, which tells the size.
                allowed = 1e300 if size is None else max(self._share * size, 1e-300)
                value, error, converged, divisions = self._quad(i, allowed, breaks, seen)
                size = self._sizes[i] = self._size(seen)
                allowed = 10 * max(self._share * size, self._options["epsrel"] * abs(value))
                if (converged and error <= allowed) or self._is_rounding(i, seen):
                    return value, True, divisions
                if not converged:
                    break
        return value, False, divisions

    def _quad(self, i: int, epsabs: float, breaks: list[float], seen: dict[float, float]) -> Any:
        def entry(x: float) -> float:
            seen[x] = y = self._entry(i, x)
            return y

        def folded(u: float) -> float:
            return sum(map(entry, self._axis.places(u))) / u / u

        points = [*self._given, *breaks]
        problem = (folded, 0, 1) if points and self._axis.signs else (entry, self._low, self._high)
        options = self._options | {"limit": 4 * self._options["limit"] + len(points)}
        value, error, info, *complaint = integrate.quad(
            *problem, full_output=1, epsabs=epsabs, points=points or None, **options
        )
        divisions = () if self._weight else info["alist"][: info["last"]]
        return value, error, not complaint, [x for x in divisions if problem[1] < x < problem[2]]

    def _size(self, seen: dict[float, float]) -> float:
        """Roughly the integral of the absolute value, with its weight."""
        x = np.array(sorted(seen))
        y = np.nan_to_num(np.abs([seen[each] for each in x]), posinf=0)
        size = np.diff(x) @ (np.sqrt(y[1:]) * np.sqrt(y[:-1])) or y.max() * np.diff(x).min()
        length, wvar = self._high - self._low, self._options["wvar"]
        if self._weight == "cauchy":
            return float(size / length)
        if self._weight in ("sin", "cos"):
            return float(min(size, y.max() / abs(wvar)) if wvar else size)
        return float(size * length ** np.sum(wvar) if self._weight else size)

    def _is_rounding(self, i: int, seen: dict[float, float]) -> bool:
        """Whether an entry is 0 but for rounding, which changes at once when x does."""
        largest = sorted(seen, key=lambda x: abs(seen[x]))[-3:]
        before = np.array([seen[x] for x in largest])
        # Toward the middle, and by far less than the distance to a singular end.
        middle = np.median(list(seen))
        gaps = [min(abs(x - self._low), abs(x - self._high), abs(x) + 1e-300) for x in largest]
        moved = [x + np.sign(middle - x) * 1e-9 * gap for x, gap in zip(largest, gaps, strict=True)]
        after = np.array([self._entry(i, x) for x in moved])
        return bool(np.abs(after - before).sum() > 0.1 * np.abs(before).sum())

    def _search(self) -> tuple[list[float], list[float], str]:
        """The kinks, break points that lead up to each spike that was missed, and a doubt."""
        points = [self._samples[x] for x in sorted(self._samples)]
        sizes = np.array([self._sizes[i] for i in range(self._parts, self.width)])
        ladders: list[float] = []
        too_narrow: list[bool] = []

        def note(crossing: Crossing) -> float:
            _, heights, areas, ratios = spikes(crossing, np.zeros(len(sizes)))
            missed = areas > 10 * self._share * sizes
            if missed.any():
                # The nodes keep away from the ends of a piece, so the pieces shrink by steps.
                widest = 100 * abs(crossing.samples[1].t - crossing.samples[0].t)
                width = np.min(areas[missed] / heights[missed])
                too_narrow.append(width < NARROWEST * abs(crossing.place))
                rungs = width * 8.0 ** np.arange(np.log(widest / width) // np.log(8) + 1)
                ladders.extend(crossing.place + np.concatenate([-rungs, [0], rungs]))
            return ratios[missed].max(initial=0)

        line = Line(self._sample, lambda x: self._field.switches(np.float64(x)))
        with np.errstate(all="ignore"):
            found = Search(points, lambda i: line).run(note)
        edges = [each.place for each in found.crossings if each.is_edge]
        return edges, ladders, found.doubt or (TOO_STEEP if any(too_narrow) else "")

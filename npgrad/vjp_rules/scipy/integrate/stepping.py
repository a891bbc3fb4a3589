"""One run of one of SciPy's methods over a system, which stops at given times and keeps a log."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.vjp_rules.scipy.integrate.transitions import Sample

ODEINT_SUCCESS = ("Integration successful.", "Nothing was done; the integration time was 0.")
KEPT = 8  # At least so many points keep their whole state, if there are as many.
_CHUNK = 32


class _GaveUp(Exception):
    """The method has failed, or has used up its calls."""


def _is_near(a: Any, b: Any) -> Any:
    return np.abs(a - b) <= 64 * np.spacing(np.maximum(np.abs(a), np.abs(b)))


class Run:
    """The solution of z' = ``field(t, z)[0]``, where z starts with the ``n`` entries of a state.

    Attributes:
        path: z at the times, or ``None`` if the method failed.
        points, states: The state's slope and labels after each step, and the state.
        kept: A few pairs of a time and the whole of z.
        sizes, steepest: For each entry of z, its largest size, and that of its slope times t.
    """

    def __init__(self, field: Callable[..., Any], n: int, start: Any, budget: int) -> None:
        self._field, self._n, self._start, self._budget = field, n, start, budget
        self._last: Any = None
        self._pending: list[Any] = []
        self._stride = 1
        self.calls = 0
        self.path: Any = None
        self.pieces: list[Any] = []  # The dense output of each step, if it was asked for.
        self.points: list[Sample] = []
        self.states: list[Any] = []
        self.kept: list[tuple[Any, Any]] = []
        self.sizes, self.steepest = np.zeros((2, start.size))

    def solve(self, method: str, times: Any, stops: Any, dense: bool, **options: Any) -> None:
        """Go from ``stops[0]`` to ``stops[-1]``, starting afresh at each stop between them."""
        self._sign, self._dense = np.sign(stops[-1] - stops[0]), dense
        t, z, self._span = stops[0], self._start, abs(stops[-1] - stops[0])
        rows: list[Any] = []
        # The class behind solve_ivp's LSODA never frees its work arrays.
        leg = self._by_odeint if method == "LSODA" and not dense else self._by_class
        try:
            self._slope(t, z)
            self._accept()
            for end in stops[1:]:
                if end != stops[-1] and (_is_near(t, end) or _is_near(end, stops[-1])):
                    continue
                wanted = times[len(rows) :]
                wanted = wanted[self._sign * wanted <= self._sign * end]
                if options["first_step"]:
                    options["first_step"] = min(options["first_step"], abs(end - t))
                *found, z = leg(method, t, z, np.append(wanted, end), **options)
                rows += found
                t, options["first_step"] = end, None
        except _GaveUp:
            return
        self._flush()
        if np.isfinite(rows).all():
            self.path = np.array(rows)

    def _slope(self, t: Any, z: Any) -> Any:
        self.calls += 1
        # A run that is getting somewhere may take many times as long.
        if self.calls > self._budget and self.calls > self._budget * 30 * self._progress():
            raise _GaveUp
        self._last = t, z.copy(), self._field(np.float64(t), z)
        return self._last[2][0]

    def _progress(self) -> float:
        return abs(self.points[-1].t - self.points[0].t) / self._span

    def _accept(self) -> None:
        """Log the last call, which was at the end of a step."""
        t, z, (slope, labels, owners) = self._last
        if self.points and self._sign * (t - self.points[-1].t) <= 0:
            return
        if len(self.points) % self._stride == 0:
            self.kept.append((t, z))
            if len(self.kept) == 2 * KEPT:
                self.kept, self._stride = self.kept[::2], 2 * self._stride
        self.points.append(Sample(t, slope[: self._n].copy(), None, labels, owners))
        self.states.append(z[: self._n].copy())
        self._pending.append((t, z, slope))
        if len(self._pending) == _CHUNK:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            times, zs, slopes = (np.abs(part) for part in zip(*self._pending, strict=True))
            self.sizes = np.fmax(self.sizes, zs.max(axis=0))
            self.steepest = np.fmax(self.steepest, (times[:, None] * slopes).max(axis=0))
            self._pending = []

    def _by_class(self, method: str, t: Any, z: Any, times: Any, **options: Any) -> list[Any]:
        solver = getattr(integrate, method)(self._slope, t, z, times[-1], **options)
        rows: list[Any] = []
        ordered = self._sign * times
        while solver.status == "running":
            solver.step()
            if solver.status == "failed":
                raise _GaveUp
            if self._last[0] != solver.t:
                self._slope(solver.t, solver.y)
            self._accept()
            passed = times[len(rows) : np.searchsorted(ordered, self._sign * solver.t, "right")]
            if passed.size or self._dense:
                piece = solver.dense_output()
                rows += list(piece(passed).T) if passed.size else []
                self.pieces += [piece] if self._dense and piece.t != piece.t_old else []
        return rows

    def _by_odeint(
        self, method: str, t: Any, z: Any, times: Any, first_step: Any, max_step: float, **more: Any
    ) -> list[Any]:
        def slope(now: float, z: Any) -> Any:
            if self._sign * (now - self._last[0]) > 0:  # LSODA moves on only after a good step.
                self._accept()
            return self._slope(now, z)

        times = np.append(t, np.where(_is_near(times, t), t, times))
        with warnings.catch_warnings(action="ignore", category=integrate.ODEintWarning):
            path, info = integrate.odeint(
                slope, z, times, **more, tcrit=times[-1:], h0=self._sign * (first_step or 0.0),
                hmax=max_step if max_step < np.inf else 0.0, mxstep=2**30, mxhnil=1,
                full_output=True, tfirst=True,
            )  # fmt: skip
        if info["message"] not in ODEINT_SUCCESS:
            raise _GaveUp
        self._slope(times[-1], path[-1])
        self._accept()
        return list(path[1:])

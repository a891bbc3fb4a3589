"""The derivatives of an ODE's solution in all the tracked values that it depends on.

The solution is followed window by window, from the points that SciPy's own solve has passed. For
few unknowns that gives the whole sensitivity matrix. For many, the result is one linear operation,
whose transposed product is the adjoint. Higher derivatives come from steps of Newton's method on
the equations of all nodes, each of which makes one more derivative right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.solver_support.matrix_free import MatrixFree
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.integrate.breaks import Breaks, Unresolved, advanced
from npgrad.vjp_rules.scipy.integrate.fields import Field
from npgrad.vjp_rules.scipy.integrate.guides import STEP_LENGTHS, Guide, Plan, solved_again
from npgrad.vjp_rules.scipy.integrate.methods import choose
from npgrad.vjp_rules.scipy.integrate.paths import Mesh, Path
from npgrad.vjp_rules.scipy.integrate.patterns import MAX_DENSE
from npgrad.vjp_rules.scipy.integrate.tolerances import ROUNDING, Tolerances
from npgrad.vjp_rules.scipy.integrate.windows import (
    UNKNOWN,
    Checkpoint,
    Segment,
    Window,
    delays_along,
)

MAX_KEPT_BYTES = 1 << 27  # Beyond this, the adjoint solves each window again from its checkpoint.
MAX_PUSHED = 1 << 22  # Elements in the nodes of the directions that are pushed together.
LEAST_STEPS = 14  # With their nodes, they find a pulse that lasts a hundredth of the interval.
MAX_STALLS = 30
TINY_STEP = 3e-5  # Of the time since the start.
LOOSEST_IF_SMALL = 1e-5  # For a few states, more accuracy than SciPy's default costs little.


@dataclass
class Problem:
    """An initial value problem that SciPy has solved. Its times are those of the field.

    Attributes:
        t0, y0: They may be tracked.
        options: What else SciPy's method needs to solve it again.
    """

    t0: Any
    y0: Any
    guide: Guide
    is_stiff: bool
    rtol: float
    atol: Any
    max_step: float
    critical: Any  # Times that a step may not pass.
    options: dict[str, Any]


class _March:
    """Goes through the windows of a problem, from any checkpoint."""

    def __init__(
        self, field: Field, problem: Problem, times: Any, is_dense: bool, order: int
    ) -> None:
        self._field, self._problem, self._order, end = field, problem, order, times[-1]
        self._times = None if is_dense or order > 1 else times
        self.start, state = float(raw(problem.t0)), np.array(raw(problem.y0), float).ravel()
        # The error is that of a first derivative, and the next ones are less accurate.
        rtol = max(problem.rtol * 0.03 ** (order - 1), ROUNDING)
        rtol = min(rtol, LOOSEST_IF_SMALL) if field.size <= MAX_DENSE else rtol
        atol = np.broadcast_to(np.asarray(problem.atol, float), state.shape) * rtol / problem.rtol
        problem.guide.rtol = problem.rtol
        blank = np.zeros((1, len(state)))
        self.first = Checkpoint(self.start, state, None, Tolerances(rtol, atol, blank, blank))
        point, known = field.at(np.array([self.start]), state), self.first.tolerances
        self.plan: Plan | None
        self.method, self.plan = choose(field, point, problem.guide, problem.is_stiff, end, known)
        field.columns.limit = self.method.columns
        self.breaks, self.doubt = Breaks(field, self.start, end), ""
        self._longest = min((end - self.start) / LEAST_STEPS, 3 * problem.max_step)
        self._most_steps = 20_000 + 30 * problem.guide.calls

    def segments(
        self, at: Checkpoint, end: float, plan: Plan | None
    ) -> Iterator[tuple[Checkpoint, Segment]]:
        """Yield each window with the checkpoint at its start."""
        method, steps, stalls, tighter = self.method, 0, 0, 1.0
        most = method.steps
        while True:
            path = self._guess(plan, at, most) if plan else None
            if path is None:
                plan = self._solved_again(at, end, most, tighter)
                path = self._guess(plan, at, most) or self._constant(at, end)
            window = Window(self._field, method, self.breaks, at, self._order, self._times)
            segment, after = window.settle(path)
            self.doubt = self.doubt or window.doubt
            yield at, segment
            if after.time >= end - self.margin(end):
                return
            steps += len(segment.path)
            stalls = (
                stalls + 1 if after.time - at.time < 1e-3 * (at.time - self.start) / steps else 0
            )
            if stalls > MAX_STALLS or steps > self._most_steps:
                raise Unresolved(UNKNOWN)
            at, most = after, min(2 * most, method.steps)
            if window.has_diverged:
                plan, tighter = None, max(tighter / 10, 1e-3)
                most = min(2 * len(segment.path) + 16, method.steps)

    def margin(self, end: float) -> float:
        """Return by how much a path may fall short of its end, for a break that lies there."""
        return 4e-11 * (end - self.start) + 64 * np.spacing(abs(end))

    def _guess(self, plan: Plan, at: Checkpoint, most: int) -> Path | None:
        path = plan.path(at.time, at.state, self._longest, most)
        if path is not None and len(self._problem.critical):
            return path.divided(self._problem.critical)
        return path

    def _constant(self, at: Checkpoint, end: float) -> Path:
        scheme = self.method.scheme
        starts, ends = np.array([[at.time], [min(at.time + self._longest, end)]])
        return Path(scheme, starts, ends, np.tile(at.state, (1, scheme.degree + 1, 1)))

    def _solved_again(self, at: Checkpoint, end: float, most: int, tighter: float) -> Plan:
        problem = self._problem
        tolerances = at.tolerances.seeing(np.abs(at.state)[None])
        atol = np.minimum(problem.atol, 1e-6 * tolerances.units()) * tighter + 1e-300
        name = problem.guide.method if problem.guide.method in STEP_LENGTHS else "LSODA"
        options = problem.options | {"rtol": max(problem.rtol * tighter, ROUNDING), "atol": atol}
        guide = solved_again(
            name, self._field.slope, (at.time, end), at.state, 16 * most, **options
        )
        return self.method.plan(guide, end, at.tolerances)


class Sensitivities:
    """The derivatives of a solution at some times.

    Args:
        times: Sorted, and from the start on.
        is_dense: Other times may be asked for later.

    Attributes:
        doubt: Completes "the derivative of <solver>", if there is a reason to warn.
    """

    def __init__(self, field: Field, problem: Problem, times: Any, is_dense: bool) -> None:
        self._field, self._times, solve = field, times, field.solve
        self.order, self.doubt = len(solve.tapes), ""
        self._start = self._change_of_start(problem)
        if tapes_of(self._start):
            field.start_place = field.unknowns.place(self._start)
        self._march = _March(field, problem, times, is_dense, self.order)
        self._by_newton = self.order > 1 or not field.is_recorded
        self._keeps_nodes = is_dense or self._by_newton
        self._windows: list[tuple[Checkpoint, Segment | None, slice]] = []
        self._reached = self._march.start
        self._slopes: list[Any] = []
        with np.errstate(all="ignore"):
            matrices = self._follow()
        solve.tapes.update(*map(tapes_of, field.unknowns.values))
        self.order = len(solve.tapes)
        self.doubt = self.doubt or self._march.breaks.levels.doubt or self._march.doubt
        self._changes = self._tracked(matrices) if self._windows else None

    def _change_of_start(self, problem: Problem) -> Any:
        """Return zeros with the derivatives of the state at the fixed time at which it starts."""
        field, state = self._field, np.array(raw(problem.y0), float).ravel()
        change = field.solve.attach(np.zeros(state.shape), problem.y0)
        if not tapes_of(problem.t0):
            return field.solve.attach(state, change) if tapes_of(change) else state
        delay = field.solve.attach(np.float64(0), problem.t0)
        point = field.at(np.array([raw(problem.t0)], float), state)
        return field.solve.attach(state, advanced(field, point, change, -delay, self.order, delay))

    def _rows(self, segment: Segment, start: int) -> slice:
        """Return which times are in a segment, of those from ``start`` on."""
        end = segment.path.ends[-1]
        is_last = end >= self._times[-1] - self._march.margin(self._times[-1])
        return slice(
            start, len(self._times) if is_last else int(np.searchsorted(self._times, end, "right"))
        )

    def _follow(self) -> list[Any]:
        """Solve all windows. Return the sensitivities that each has at its times or nodes."""
        matrices, kept, rows = [], 0, slice(0, 0)
        plan, self._march.plan = self._march.plan, None
        try:
            for checkpoint, segment in self._march.segments(
                self._march.first, self._times[-1], plan
            ):
                path, nodes = segment.path, segment.solution.nodes
                rows, self._reached = self._rows(segment, rows.stop), path.ends[-1]
                corrected = path.with_states(path.states + nodes[0])
                self._slopes.append(
                    corrected if self._keeps_nodes else corrected.at(self._times[rows], order=1)
                )
                if self._field.columns.is_complete and not self._by_newton:
                    matrices.append(self._read(path, nodes[1:], rows))
                kept += segment.stepper.nbytes + 3 * path.states.nbytes
                # With few unknowns the windows serve only if more unknowns turn up later.
                is_needed = not self._field.columns.is_complete or len(self._windows) < 2
                is_kept = self._keeps_nodes or (is_needed and kept < MAX_KEPT_BYTES)
                light = segment._replace(solution=None)  # type: ignore[arg-type]
                self._windows.append((checkpoint, light if is_kept else None, rows))
        except Unresolved as error:
            self.doubt = error.args[0]
        return matrices

    def _read(self, path: Path, nodes: Any, rows: slice) -> Any:
        """Take the results of a window from its nodes, as an array of (column, row, entry)."""
        if self._keeps_nodes:
            return nodes.reshape(len(nodes), -1, nodes.shape[-1])
        steps = path.steps_of(self._times[rows])
        return (path.weights(steps, self._times[rows])[:, None] @ nodes[:, steps])[:, :, 0]

    def _spread(self, path: Path, g: Any, rows: slice) -> Any:
        """The transpose of ``_read``."""
        if self._keeps_nodes:
            return g.reshape(len(g), *path.states.shape)
        steps, nodes = path.steps_of(self._times[rows]), np.zeros((len(g), *path.states.shape))
        terms = path.weights(steps, self._times[rows])[:, :, None] * g[:, :, None]
        if steps.size:
            firsts = np.flatnonzero(np.diff(steps, prepend=-1))
            nodes[:, steps[firsts]] = np.add.reduceat(terms, firsts, axis=1)
        return nodes

    def _tracked(self, matrices: list[Any]) -> Any:
        """Return zeros with the derivatives of the states at the times, or else at all nodes."""
        field, size = self._field, self._field.size
        if self._by_newton or self.order > 1:
            return self._newton()
        count = sum(x.states.size // size if self._keeps_nodes else len(x) for x in self._slopes)
        if not field.unknowns.size:
            return np.zeros((count, size))
        if not field.columns.is_complete:
            return MatrixFree(self._push, self._pull, 1, 2).change(
                field.unknowns.vector(), (count, size)
            )
        matrix = np.zeros((field.unknowns.size, count, size))
        ends = np.cumsum([part.shape[1] for part in matrices])
        for part, end in zip(matrices, ends, strict=True):
            matrix[: len(part), end - part.shape[1] : end] = part
        self._windows = self._windows if self._keeps_nodes else []
        flat = matrix.reshape(len(matrix), -1)
        forward, backward = (
            (lambda x: (x @ flat).reshape(-1, count, size)),
            (lambda g: g.reshape(len(g), -1) @ flat.T),
        )
        return MatrixFree(forward, backward, 1, 2).change(field.unknowns.vector(), (count, size))

    def _segments(self, i: int) -> list[tuple[Segment, slice]]:
        """Return the segment of a window, which is solved again if it was not kept."""
        checkpoint, segment, rows = self._windows[i]
        if segment is not None:
            return [(segment, rows)]
        end = self._windows[i + 1][0].time if i + 1 < len(self._windows) else self._reached
        found = [x for _, x in self._march.segments(checkpoint, end, None)]
        ends = np.searchsorted(self._times[rows], [x.path.ends[-1] for x in found[:-1]], "right")
        bounds = [rows.start, *(rows.start + ends), rows.stop]
        return list(zip(found, map(slice, bounds, bounds[1:]), strict=True))

    def _push(self, directions: Any) -> Any:
        """Integrate the sensitivities along some rows of the unknowns."""
        x, results = self._field.starts(directions).copy(), []
        for i in range(len(self._windows)):
            for segment, rows in self._segments(i):
                path, stepper, parts = segment.path, segment.stepper, []
                size = max(MAX_PUSHED // path.states.size, 1)
                for chunk in (slice(j, j + size) for j in range(0, len(x), size)):
                    slopes = segment.points.push(directions[chunk])[1].swapaxes(0, 1)
                    forcing = slopes.reshape(-1, *path.states.shape)
                    forcing[:, :, 0] = np.nan_to_num(forcing[:, :, 0], posinf=0, neginf=0)
                    delays = delays_along(stepper.jumps, directions[chunk])
                    nodes = stepper.solve(x[chunk], forcing, delays).nodes
                    parts.append(self._read(path, nodes, rows))
                    x[chunk] = nodes[:, -1, -1]
                results.append(np.concatenate(parts))
        return np.concatenate(results, axis=1)

    def _pull(self, gs: Any) -> Any:
        """Integrate the adjoint of some cotangents of the results."""
        field, end = self._field, gs.shape[1]
        x, total = np.zeros((len(gs), field.size)), np.zeros((len(gs), field.unknowns.size))
        for i in reversed(range(len(self._windows))):
            for segment, rows in reversed(self._segments(i)):
                path, stepper = segment.path, segment.stepper
                count = (
                    path.states.size // field.size if self._keeps_nodes else rows.stop - rows.start
                )
                g, end = gs[:, end - count : end], end - count
                size = max(MAX_PUSHED // path.states.size, 1)
                for chunk in (slice(j, j + size) for j in range(0, len(x), size)):
                    x[chunk], forcing, delays, _ = stepper.pull(
                        self._spread(path, g[chunk], rows), x[chunk]
                    )
                    total[chunk] += segment.points.pull(
                        forcing.reshape(len(forcing), -1, field.size).swapaxes(0, 1)
                    )
                    for jump, delay in zip(stepper.jumps, delays.T, strict=True):
                        total[chunk, : len(jump.by_unknowns)] += delay[:, None] * jump.by_unknowns
        if field.start_place:
            total[:, field.start_place] += x
        return total

    def _newton(self) -> Any:
        solve, size = self._field.solve, self._field.size
        change, parts = solve.attach(np.zeros(size), self._start), []
        for i in range(len(self._windows)):
            for segment, _ in self._segments(i):
                nodes = self._nodes_by_newton(segment, change)
                parts.append(nodes.reshape(-1, size))
                change = nodes[-1, -1]
        return np.concatenate(parts)

    def _nodes_by_newton(self, segment: Segment, start: Any) -> Any:
        """Return zeros with the derivatives of the states at the nodes of a segment."""
        path, stepper, shape = segment.path, segment.stepper, segment.path.states.shape

        def forward(x: Any) -> Any:
            forcing = x[:, :, 1:].copy()
            forcing[:, :, 0] = np.nan_to_num(forcing[:, :, 0], posinf=0, neginf=0)
            return stepper.solve(0 * x[:, 0, 0], forcing, kicks=x[:, :, 0]).nodes

        def backward(g: Any) -> Any:
            _, forcing, _, kicks = stepper.pull(g, 0 * g[:, 0, 0])
            return np.concatenate([kicks[:, :, None], forcing], axis=2)

        inverse, nodes = MatrixFree(forward, backward, 3, 3), np.zeros(shape)
        first = self._field.solve.attach(np.zeros(shape[2]), start)
        # A solve may start exactly on a kink, which it leaves at once.
        times, states = path.times(), path.states.copy()
        times[0, 0] += 1e-9 * path.lengths[0]
        states[0, 0] += 1e-9 * (states[0, 1] - states[0, 0]) / path.scheme.nodes[1]
        points = self._field.at(times, states)
        for _ in range(self.order):
            slopes = points.tracked(nodes.reshape(-1, shape[2])).reshape(shape)
            defects = (
                slopes - path.scheme.slopes @ (nodes - nodes[:, :1]) / path.lengths[:, None, None]
            )
            arrivals = {0: first}
            for jump, place in zip(stepper.jumps, segment.places, strict=True):
                before = arrivals.get(jump.step, nodes[jump.step - 1, -1])
                arrivals[jump.step] = self._march.breaks.crossed(
                    path.breaks[place], jump, before, self.order
                )
            gaps = np.stack([np.zeros(shape[2]), *[x - nodes[k, 0] for k, x in arrivals.items()]])
            rows = np.zeros(len(path), int)
            rows[list(arrivals)] = 1 + np.arange(len(arrivals))
            residuals = np.concatenate([gaps[rows][:, None], defects], axis=1)
            if tapes_of(residuals):
                nodes = nodes + inverse.change(residuals, shape)
        return nodes

    def expansion(self, times: Any = None) -> list[Any]:
        """Return the Taylor coefficients in time of the states, at the first times or at others.

        The value of the lowest one means nothing. Where the derivative is unknown it is NaN.
        """
        given, size = self._times if times is None else times, self._field.size
        if self._changes is None:
            return [unknown_changes(self._field, len(given)), np.zeros((len(given), size))]
        if not self._keeps_nodes:
            found = [self._changes, np.concatenate(self._slopes)]
        else:
            paths, mesh = self._slopes, self._mesh()
            known = given[given <= self._reached] if self.is_cut_short else given
            steps = mesh.steps_of(known)
            states = np.concatenate([x.states - x.states[:, :1] for x in paths])
            nodes = states[steps] + self._changes.reshape(states.shape)[steps]
            orders = range(min(self.order, mesh.scheme.degree) + 1)
            found = [(mesh.weights(steps, known, i)[:, None] @ nodes)[:, 0] for i in orders]
        if missing := len(given) - len(raw(found[0])):
            rest = [
                unknown_changes(self._field, missing),
                *[np.zeros((missing, size))] * (len(found) - 1),
            ]
            found = [np.concatenate(pair) for pair in zip(found, rest, strict=True)]
        return found

    def has_tiny_step_at(self, times: Any) -> bool:
        """Whether rounding spoils a second derivative in time, as it does right beside a jump."""
        if self.order < 2 or not (self._keeps_nodes and self._slopes):
            return False
        mesh = self._mesh()
        lengths = mesh.lengths[mesh.steps_of(times)]
        return bool(np.any(lengths < TINY_STEP * (times - self._march.start)))

    def _mesh(self) -> Mesh:
        starts = np.concatenate([x.starts for x in self._slopes])
        return Mesh(self._slopes[0].scheme, starts, np.concatenate([x.ends for x in self._slopes]))

    @property
    def is_cut_short(self) -> bool:
        return bool(self._reached < self._times[-1] - self._march.margin(self._times[-1]))


def unknown_changes(field: Field, count: int) -> Any:
    """Return states whose derivatives are NaN, in all that the field is known to depend on."""
    shared = [x for branch in field.recorded.branches for x in branch.shared if tapes_of(x)]
    values = [*field.unknowns.values, *shared]
    if not field.is_recorded:
        values.append(field.parameters.change())  # type: ignore[attr-defined]
    return np.full((count, field.size), np.nan) * sum([np.sum(np.real(x)) for x in values])

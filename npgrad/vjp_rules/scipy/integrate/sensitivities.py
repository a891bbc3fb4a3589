"""The derivatives of an ODE's solution in all the tracked values that it depends on.

The sensitivity equations are integrated window by window, along the points of SciPy's own solve.
For few parameters, that gives the whole matrix of forward sensitivities. For many, the result is
one linear operation, whose transposed product is the adjoint. Higher derivatives come from Newton
steps on the collocation equations of all nodes. Each step makes one more order correct.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from npgrad.core import forks
from npgrad.core.values import raw
from npgrad.errors import GradientWarning, NonDifferentiableError, describe_site, user_site, warn
from npgrad.solver_support.matrix_free import MatrixFree
from npgrad.solver_support.recorded import NewBranch
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.integrate.breaks import Unresolved, advanced
from npgrad.vjp_rules.scipy.integrate.cancellation import CANCELS, Cancellation
from npgrad.vjp_rules.scipy.integrate.fields import Field
from npgrad.vjp_rules.scipy.integrate.marching import March, Problem
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.steppers import Jump
from npgrad.vjp_rules.scipy.integrate.tolerances import ROUNDING
from npgrad.vjp_rules.scipy.integrate.windows import (
    UNKNOWN,
    Checkpoint,
    Segment,
    delays_along,
)

MAX_KEPT_BYTES = 1 << 27  # Beyond this, the adjoint solves each window again from its checkpoint.
MAX_PUSHED = 1 << 22  # The most elements in the node values of directions that are solved together.
MAX_MAGNIFIED = 3e-3  # The relative error of a sensitivity that cancellation may cause.
TIGHTENING, TIGHTEST = 300, 1e-11
TINY_STEP = 3e-5  # A step is tiny if it is shorter than this fraction of the time since the start.


class Sensitivities:
    """The derivatives of an ODE's solution at some output times.

    Parameters
    ----------
    times
        The output times, in increasing order and not before the initial time.
    is_dense
        Whether other times may be asked for later.

    Attributes
    ----------
    caveat
        The reason to warn when the derivatives are used, if there is one.
    jumps
        The jumps of the right-hand side, by their times. ``None`` stands for a jump that does not
        move.
    """

    def __init__(self, field: Field, problem: Problem, times: Any, is_dense: bool) -> None:
        self._field, self._times, solve = field, times, field.solve
        self.order, self.caveat = len(solve.tapes), ""
        self._site = user_site()  # For messages from windows that are solved again later.
        self._start = self._change_of_start(problem)
        if tapes_of(self._start):
            field.start_place = field.params.place(self._start)
        self._by_newton = self.order > 1 or not field.is_recorded
        self._keeps_nodes = is_dense or self._by_newton
        # The parameter vector and the sensitivity matrix at all nodes, if the nodes are kept.
        self._at_nodes: tuple[Any, Any] | None = None
        with np.errstate(all="ignore"):
            matrices = self._solved(partial(March, field, problem, times, is_dense, self.order))
        solve.tapes.update(*map(tapes_of, field.params.values))
        self.order = len(solve.tapes)
        self.caveat = self.caveat or self._march.caveat
        self._changes: Any = self._tracked(matrices) if self._windows else None

    def _change_of_start(self, problem: Problem) -> Any:
        """Return the initial state, tracked as the state at a start time that is held fixed."""
        field, state = self._field, np.array(raw(problem.y0), float).ravel()
        change = field.solve.attach(np.zeros(state.shape), problem.y0)
        if not tapes_of(problem.t0):
            return field.solve.attach(state, change) if tapes_of(change) else state
        delay = field.solve.attach(np.float64(0), problem.t0)
        point = field.at(np.array([raw(problem.t0)], float), state)
        return field.solve.attach(state, advanced(field, point, change, -delay, self.order, delay))

    def _rows(self, segment: Segment, start: int) -> slice:
        """Return the slice of the output times that lie in a segment, from index ``start`` on."""
        end = segment.path.ends[-1]
        is_last = end >= self._times[-1] - self._march.margin(self._times[-1])
        return slice(
            start, len(self._times) if is_last else int(np.searchsorted(self._times, end, "right"))
        )

    def _solved(self, march: Callable[[float], March]) -> list[Any]:
        """Integrate the sensitivities, and return the matrix of each window.

        If cancellation may have spoilt them, tighten the tolerance until two results agree.
        """
        matrices = self._follow(march(1.0), first := Cancellation())
        max_growth = max(MAX_MAGNIFIED / self._march.rtol, 100) ** (1 / self.order)
        if self.caveat or not len(
            columns := first.spoiled_columns(max_growth, self._segments_from)
        ):
            return matrices
        before = first
        while True:
            rtol = max(self._march.rtol / TIGHTENING, ROUNDING)
            matrices = self._follow(march(rtol), after := Cancellation())
            if self.caveat or first.agree(columns, before, after):
                return matrices
            if rtol <= TIGHTEST:
                self.caveat = CANCELS
                return matrices
            before = after

    def _segments_from(self, time: float) -> Iterator[Segment]:
        ends = [*[checkpoint.time for checkpoint, *_ in self._windows[1:]], np.inf]
        for i in range(bisect_left(ends, time), len(ends)):
            yield from (x for x, _ in self._segments(i) if x.path.ends[-1] >= time)

    def _follow(self, march: March, cancellation: Cancellation) -> list[Any]:
        """Solve all windows. Return the sensitivities of each at its output times or its nodes."""
        self._windows: list[tuple[Checkpoint, Segment | None, slice]] = []
        self._march, self._reached = march, march.start
        # For each window: its corrected path if the nodes are kept, or else the time derivatives at
        # its output times.
        self._corrected: list[Any] = []
        self.jumps: dict[float, Jump | None] = {}
        matrices, kept, rows = [], 0, slice(0, 0)
        plan, self._march.plan = self._march.plan, None
        try:
            for checkpoint, segment in self._march.segments(
                self._march.first, self._times[-1], plan
            ):
                path, nodes = segment.path, segment.solution.nodes
                rows, self._reached = self._rows(segment, rows.stop), path.ends[-1]
                cancellation.observe(segment)
                moving = dict(zip(segment.places, segment.stepper.jumps, strict=True))
                self.jumps |= {
                    x.times[0]: moving.get(i) for i, x in enumerate(path.breaks) if x.jumps
                }
                corrected = path.with_states(path.states + nodes[0])
                self._corrected.append(
                    corrected if self._keeps_nodes else corrected.at(self._times[rows], order=1)
                )
                if self._field.columns.is_complete and not self._by_newton:
                    matrices.append(self._read(path, nodes[1:], rows))
                kept += segment.stepper.nbytes + 3 * path.states.nbytes
                # With few parameters, a window is needed again only if more of them turn up later.
                is_needed = not self._field.columns.is_complete or len(self._windows) < 2
                is_kept = self._keeps_nodes or (is_needed and kept < MAX_KEPT_BYTES)
                light = segment._replace(solution=None)  # type: ignore[arg-type]
                self._windows.append((checkpoint, light if is_kept else None, rows))
        except Unresolved as error:
            self.caveat = error.args[0]
        return matrices

    def _read(self, path: Path, nodes: Any, rows: slice) -> Any:
        """Interpolate a window's nodes at its output times, with axes (column, row, entry)."""
        if self._keeps_nodes:
            return nodes.reshape(len(nodes), -1, nodes.shape[-1])
        steps = path.steps_of(self._times[rows])
        return (path.weights(steps, self._times[rows])[:, None] @ nodes[:, steps])[:, :, 0]

    def _spread(self, path: Path, g: Any, rows: slice) -> Any:
        """Apply the transpose of ``_read``, which maps cotangents of the outputs to the nodes."""
        if self._keeps_nodes:
            return g.reshape(len(g), *path.states.shape)
        steps, nodes = path.steps_of(self._times[rows]), np.zeros((len(g), *path.states.shape))
        terms = path.weights(steps, self._times[rows])[:, :, None] * g[:, :, None]
        if steps.size:
            firsts = np.flatnonzero(np.diff(steps, prepend=-1))
            nodes[:, steps[firsts]] = np.add.reduceat(terms, firsts, axis=1)
        return nodes

    def _tracked(self, matrices: list[Any]) -> Any:
        """Return zeros that have the derivatives of the states.

        They are the states at all nodes if the nodes are kept, and otherwise those at the output
        times.
        """
        field, size = self._field, self._field.size
        if self._by_newton or self.order > 1:
            return self._newton()
        count = sum(x.states.size // size if self._keeps_nodes else len(x) for x in self._corrected)
        if not field.params.size:
            return np.zeros((count, size))
        if not field.columns.is_complete:
            return MatrixFree(self._push, self._pull, 1, 2).change(
                field.params.vector(), (count, size)
            )
        matrix = np.zeros((field.params.size, count, size))
        ends = np.cumsum([part.shape[1] for part in matrices])
        for part, end in zip(matrices, ends, strict=True):
            matrix[: len(part), end - part.shape[1] : end] = part
        self._windows = self._windows if self._keeps_nodes else []
        flat, vector = matrix.reshape(len(matrix), -1), field.params.vector()
        self._at_nodes = (vector, matrix) if self._keeps_nodes else None
        forward, backward = (
            (lambda x: (x @ flat).reshape(-1, count, size)),
            (lambda g: g.reshape(len(g), -1) @ flat.T),
        )
        return MatrixFree(forward, backward, 1, 2).change(vector, (count, size))

    def _segments(self, i: int) -> list[tuple[Segment, slice]]:
        """Return the segments of window ``i`` and their rows, recomputing them if not kept."""
        checkpoint, segment, rows = self._windows[i]
        if segment is not None:
            return [(segment, rows)]
        end = self._windows[i + 1][0].time if i + 1 < len(self._windows) else self._reached
        known = self._march.caveat
        name = f"{self._field.solve.name} at {describe_site(self._site)}"
        try:
            found = [x for _, x in self._march.segments(checkpoint, end, None)]
        except (Unresolved, NewBranch) as error:
            raise NonDifferentiableError(f"the derivative of {name} {UNKNOWN}") from error
        if self._march.caveat != known:
            warn(f"the derivative of {name} {self._march.caveat}", GradientWarning)
        ends = np.searchsorted(self._times[rows], [x.path.ends[-1] for x in found[:-1]], "right")
        bounds = [rows.start, *(rows.start + ends), rows.stop]
        return list(zip(found, map(slice, bounds, bounds[1:]), strict=True))

    def _push(self, directions: Any) -> Any:
        """Integrate the forward sensitivities along each row of ``directions``."""
        x, results = self._field.starts(directions).copy(), []
        for i in range(len(self._windows)):
            for segment, rows in self._segments(i):
                path, stepper, parts = segment.path, segment.stepper, []
                size = max(MAX_PUSHED // path.states.size, 1)
                for chunk in (slice(j, j + size) for j in range(0, len(x), size)):
                    derivatives = segment.points.push(directions[chunk])[1].swapaxes(0, 1)
                    forcing = derivatives.reshape(-1, *path.states.shape)
                    forcing[:, :, 0] = np.nan_to_num(forcing[:, :, 0], posinf=0, neginf=0)
                    delays = delays_along(stepper.jumps, directions[chunk])
                    nodes = stepper.solve(x[chunk], forcing, delays).nodes
                    parts.append(self._read(path, nodes, rows))
                    x[chunk] = nodes[:, -1, -1]
                results.append(np.concatenate(parts))
        return np.concatenate(results, axis=1)

    def _pull(self, gs: Any) -> Any:
        """Integrate the adjoint for a stack of cotangents, and return those of the parameters."""
        field, end = self._field, gs.shape[1]
        x, total = np.zeros((len(gs), field.size)), np.zeros((len(gs), field.params.size))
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
                        total[chunk, : len(jump.by_params)] += delay[:, None] * jump.by_params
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
            return stepper.solve(0 * x[:, 0, 0], forcing, impulses=x[:, :, 0]).nodes

        def backward(g: Any) -> Any:
            _, forcing, _, impulses = stepper.pull(g, 0 * g[:, 0, 0])
            return np.concatenate([impulses[:, :, None], forcing], axis=2)

        inverse, nodes = MatrixFree(forward, backward, 3, 3), np.zeros(shape)
        first = self._field.solve.attach(np.zeros(shape[2]), start)
        # A solve may start exactly on a kink, so evaluate just after the start.
        times, states = path.times(), path.states.copy()
        times[0, 0] += 1e-9 * path.lengths[0]
        states[0, 0] += 1e-9 * (states[0, 1] - states[0, 0]) / path.scheme.nodes[1]
        points = self._field.at(times, states)
        for _ in range(self.order):
            derivatives = points.tracked(nodes.reshape(-1, shape[2])).reshape(shape)
            defects = (
                derivatives
                - path.scheme.differentiation @ (nodes - nodes[:, :1]) / path.lengths[:, None, None]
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

    def expansion(self, times: Any = None, extra: int = 0) -> list[Any]:
        """Return the Taylor coefficients in time of the states, by default at the output times.

        The coefficient of order 0 only carries derivatives, and its value has no meaning. It is NaN
        where the derivatives are unknown. ``extra`` is the number of transforms that began after
        the solve and that differentiate ``times``.
        """
        given, size = self._times if times is None else times, self._field.size
        if self._changes is None:
            return [unknown_changes(self._field, len(given)), np.zeros((len(given), size))]
        if not self._keeps_nodes:
            found = [self._changes, np.concatenate(self._corrected)]
        else:
            found = self._interpolated(
                given[given <= self._reached] if self.is_cut_short else given, extra
            )
        if missing := len(given) - len(raw(found[0])):
            rest = [
                unknown_changes(self._field, missing),
                *[np.zeros((missing, size))] * (len(found) - 1),
            ]
            found = [np.concatenate(pair) for pair in zip(found, rest, strict=True)]
        return found

    def _interpolated(self, times: Any, extra: int) -> list[Any]:
        path = self._path
        steps = path.steps_of(times)
        if self._at_nodes is not None and len(times) == 1 and not extra:
            # Use the parameters directly. A solver that calls the dense output then sees only a few
            # parameters, and not one for every node.
            vector, matrix = self._at_nodes
            derivatives = (
                path.weights(steps, times) @ matrix.reshape(-1, *path.states.shape)[:, steps[0]]
            )
            return [(vector @ derivatives[:, 0])[None], path.at(times, steps, 1)]
        states = path.states[steps]
        nodes = states - states[:, :1] + self._changes.reshape(path.states.shape)[steps]
        orders = range(min(self.order + extra, path.scheme.degree) + 1)
        return [(path.weights(steps, times, i)[:, None] @ nodes)[:, 0] for i in orders]

    def has_tiny_step_at(self, times: Any) -> bool:
        """Return whether a second derivative is taken at a time inside a tiny step.

        Such steps occur right beside a jump, and rounding spoils a second derivative in time there.
        """
        if self.order < 2 or not (self._keeps_nodes and self._corrected):
            return False
        lengths = self._path.lengths[self._path.steps_of(times)]
        return bool(np.any(lengths < TINY_STEP * (times - self._march.start)))

    @forks.cached_property
    def _path(self) -> Path:
        """The paths of all windows joined into one. It exists only if the nodes are kept."""
        parts = zip(*[(x.starts, x.ends, x.states) for x in self._corrected], strict=True)
        starts, ends, states = map(np.concatenate, parts)
        return Path(self._corrected[0].scheme, starts, ends, states)

    @property
    def is_cut_short(self) -> bool:
        return bool(self._reached < self._times[-1] - self._march.margin(self._times[-1]))


def unknown_changes(field: Field, count: int) -> Any:
    """Return states whose derivatives are NaN in every known parameter of the right-hand side."""
    shared = [x for branch in field.recorded.branches for x in branch.shared if tapes_of(x)]
    values = [*field.params.values, *shared]
    if not field.is_recorded:
        values.append(field.parameters.change())  # type: ignore[attr-defined]
    return np.full((count, field.size), np.nan) * sum([np.sum(np.real(x)) for x in values])

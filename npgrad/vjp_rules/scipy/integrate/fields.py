"""The right-hand side of an ODE, or vector field, and its derivatives at a batch of points.

They are computed from the recorded callback. A callback that cannot be recorded is called once for
each point.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.columns import Columns
from npgrad.solver_support.recorded import OutsideDomain, Recorded, or_else
from npgrad.solver_support.samples import Labels, ParameterVector, Samples
from npgrad.solver_support.sensitivity import Local, Parameters
from npgrad.vjp_rules.scipy.integrate.patterns import Pattern, entries_of

MAX_INFLUENCES = 1 << 20  # The most points times parameters from which influences are estimated.


class Field:
    """The right-hand side of an ODE, given by a recorded callback.

    Parameters
    ----------
    sign
        The direction of integration, 1 or -1. All times here are multiplied by it, so they
        increase.
    kind
        The type in which the callback takes the time.
    size
        The number of states.
    """

    is_recorded = True

    def __init__(
        self, solve: Solve, recorded: Recorded, sign: float, kind: type, size: int
    ) -> None:
        self.solve, self.recorded, self.sign, self.kind = solve, recorded, sign, kind
        self.size, self.params, self.columns = size, ParameterVector(), Columns(0)
        self.start_place: slice | None = None  # The initial state's slice of the parameter vector.
        self._pattern: Pattern | None = None

    def rhs(self, t: Any, y: Any) -> Any:
        """Evaluate the right-hand side at one point, as plain data."""
        try:
            found = self.recorded.at(self.kind(self.sign * t), np.array(y, float).ravel())[1]
        except OutsideDomain:
            found = np.nan
        return self.sign * np.broadcast_to(np.ravel(found), self.size)

    def at(self, times: Any, states: Any) -> Points:
        points = self.sign * times.ravel(), states.reshape(-1, self.size)
        groups = self.recorded.partition(points, self.kind)
        return Points(self, Samples(groups, points, self.size))

    def include(self, samples: Samples, units: Any) -> None:
        """Give columns to the parameters that ``samples`` reads for the first time."""
        params = self.params
        for branch, _ in samples.groups:
            params.slots(branch)

        def influences() -> Any:
            # Thin out the points. With very many parameters, this pass would otherwise cost as much
            # as the adjoint itself.
            stride = 1 + samples.count * params.size // MAX_INFLUENCES
            groups = [(branch, rows[::stride]) for branch, rows in samples.groups]
            found = Samples(groups, samples.points, self.size).influences(params, units)
            # Treat the initial state as a parameter that acts at the typical rate of the ODE.
            if self.start_place:
                rate = np.nanmean(np.abs(samples.values()) / units) * np.sqrt(samples.count)
                found[self.start_place] = (rate or 1.0) / units
            return found

        self.columns.extend(params.size, influences, params.sizes)

    def starts(self, directions: Any) -> Any:
        """Return the derivative of the initial state along each row of ``directions``."""
        place = self.start_place
        return directions[:, place] if place else np.zeros((len(directions), self.size))

    def joint_pattern(self, patterns: list[Pattern]) -> Pattern:
        """Return the union of these sparsity patterns and all earlier ones."""
        self._pattern = reduce(Pattern.union, patterns, self._pattern or patterns[0])
        return self._pattern


class Points:
    """The right-hand side at a batch of points. The first axis of each result is the point."""

    def __init__(self, field: Field, samples: Samples) -> None:
        self._field, self.samples = field, samples

    def _signed(self, x: Any) -> Any:
        return x if self._field.sign > 0 else -x

    @property
    def has_switches(self) -> bool:
        return self.samples.has_switches

    @property
    def is_smooth(self) -> bool:
        """Whether the right-hand side is known to have no sharp switch at these points."""
        bodies = {branch.body for branch, _ in self.samples.groups}
        return not any(
            x.is_guarded_by_value or any(s.kind.is_sharp for s in x.switches) for x in bodies
        )

    def branch(self, i: int) -> Branch | None:
        return self.samples.branch(i)

    def values(self) -> Any:
        return self._signed(self.samples.values())

    def labels(self) -> Labels:
        return self.samples.labels()

    def forcing(self, units: Any) -> tuple[Any, Any]:
        """Return the values, and their derivatives along the direction of each column."""
        self._field.include(self.samples, units)
        return self.push(self._field.columns.matrix)

    def push(self, directions: Any) -> tuple[Any, Any]:
        values, derivatives = self.samples.push(self._field.params, directions)
        return self._signed(values), self._signed(derivatives)

    def pull(self, g: Any) -> Any:
        return self._signed(self.samples.pull(self._field.params, g))

    def jacobian(self) -> tuple[Pattern, Any]:
        """Return the sparsity pattern of the Jacobian in the state, and its entries."""
        parts = [(rows, *entries_of(x, points)) for x, rows, points in self.samples.parts()]
        joint = self._field.joint_pattern([x for _, x, _ in parts] or [Pattern(self._field.size)])
        if len(parts) == 1 and parts[0][1] is joint and len(parts[0][2]) == self.samples.count:
            return joint, self._signed(parts[0][2])
        entries = self.samples.blank(len(joint.keys))
        for rows, pattern, found in parts:
            rows = np.arange(len(entries))[rows]
            entries[rows[:, None], np.searchsorted(joint.keys, pattern.keys)] = found
        return joint, self._signed(entries)

    def products(
        self, like: Any, times: Any, states: Any, count: int, transposed: bool, uses_masks: bool
    ) -> Callable[[int, Any], Any]:
        """Return ``product(i, vectors)``, which multiplies ``count`` vectors by a Jacobian.

        The Jacobian is taken at ``times[i]`` and ``states[i]``, on the branch of this batch's point
        ``like[i]``.
        """
        field, calls = self._field, np.empty(self.samples.count, object)
        for branch, rows in self.samples.groups:
            calls[rows] = partial(branch.body.product(count, transposed, uses_masks), *branch.data)
        runs, is_forward = calls[like].tolist(), field.sign > 0
        times = (field.sign * times).tolist() if field.kind is float else list(field.sign * times)

        def product(i: int, vectors: Any) -> Any:
            found = runs[i](times[i], states[i], vectors)[0]
            return found if is_forward else -found

        return product

    def tracked(self, changes: Any, delays: Any = None) -> Any:
        """Evaluate on the tapes, with ``changes`` added to the states and ``delays`` to the times.

        Both are zeros that carry derivatives.
        """
        times, states = self.samples.points
        moved = times if delays is None else times + self._field.sign * delays
        return self._signed(self.samples.tracked([moved, states + changes]))


class EagerField(Field):
    """A right-hand side that cannot be recorded, and so is called for each point.

    It is valid only while the solver's call lasts.

    Attributes
    ----------
    has_switches
        Whether a switch has depended on differentiated values. Such a switch cannot be located.
    """

    is_recorded = False

    def __init__(
        self, solve: Solve, f: Callable[..., Any], sign: float, kind: type, size: int
    ) -> None:
        super().__init__(solve, Recorded(None), sign, kind, size)
        self._f, self.has_switches = f, False
        self.parameters = Parameters(solve, max(solve.tapes, key=lambda tape: tape.rank))

    def call(self, t: Any, y: Any) -> Any:
        time = self.kind(self.sign * t) if t is raw(t) else self.sign * t
        found = np.ravel(self.solve.evaluate(self._f, time, y))
        return self.sign * np.broadcast_to(found, self.size)

    def rhs(self, t: Any, y: Any) -> Any:
        return self.solve.plain_call(self.call, t, np.array(y, float).ravel())

    def at(self, times: Any, states: Any) -> Points:
        return _EagerPoints(self, times.ravel(), states.reshape(-1, self.size))


class _EagerPoints(Points):
    _field: EagerField
    has_switches = is_smooth = False

    def __init__(self, field: EagerField, times: Any, states: Any) -> None:
        self._field, self._points = field, list(zip(times, states, strict=True))

    def _each(self, f: Callable[[Any, Any], Any], otherwise: Any) -> list[Any]:
        return [or_else(otherwise, f, t, y) for t, y in self._points]

    def branch(self, i: int) -> None:
        return None

    def values(self) -> Any:
        return np.array(self._each(self._field.rhs, np.full(self._field.size, np.nan)))

    def labels(self) -> Labels:
        return Labels.none(len(self._points))

    def _linearized(self, t: Any, y: Any) -> tuple[Any, Any, Any]:
        field = self._field
        local = Local(field.parameters, lambda y: field.call(t, y), y)
        field.has_switches |= bool(local.deciding)
        rows = local.rows()
        in_state = np.stack(list(map(local.in_argument, rows)))
        return local.value, in_state, np.stack(list(map(field.parameters.flatten, rows)))

    def forcing(self, units: Any) -> tuple[Any, Any]:
        field, n = self._field, self._field.size
        outside = np.full(n, np.nan), np.full((n, n), np.nan), np.zeros((n, 0))
        values, self._jacobians, parts = zip(*self._each(self._linearized, outside), strict=True)
        first = field.params.size  # The initial state comes before the other parameters.
        derivatives = np.zeros((len(parts), first + field.parameters.size, n))
        for row, part in zip(derivatives, parts, strict=True):
            row[first : first + part.shape[1]] = part.T
        influences = np.linalg.norm(derivatives / units, axis=(0, 2))
        influences[:first] = 1 / units[:first]
        field.columns.extend(len(influences), lambda: influences, lambda: np.ones(len(influences)))
        return np.array(values), field.columns.matrix @ derivatives

    def jacobian(self) -> tuple[Pattern, Any]:
        size = self._field.size
        entries = np.reshape(self._jacobians, (-1, size * size))
        keys = np.flatnonzero(entries.any(axis=0))
        pattern = self._field.joint_pattern([Pattern(size, keys)])
        return pattern, entries[:, pattern.keys]

    def tracked(self, changes: Any, delays: Any = None) -> Any:
        field = self._field
        times = [t if delays is None else t + delays for t, _ in self._points]
        calls = zip(times, self._points, changes, strict=True)
        return np.stack([field.call(t, y + z) for t, (_, y), z in calls])

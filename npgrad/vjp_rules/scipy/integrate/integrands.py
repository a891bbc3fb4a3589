"""The integrand of ``quad`` and its derivatives in the parameters, at a batch of points.

A real integrand has one *part*, and a complex one has a real and an imaginary part. An integrand
that cannot be recorded is called once for each point.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.columns import Columns
from npgrad.solver_support.recorded import Recorded, Untraceable, or_else
from npgrad.solver_support.samples import Labels, ParameterVector, Samples
from npgrad.solver_support.sensitivity import Local, Parameters
from npgrad.transforms.jacobians import jacobian

MAX_COLUMNS = 64


def _parts(y: Any, is_complex: bool) -> Any:
    """Replace the last axis, which has length 1, with an axis of the real and imaginary parts."""
    return np.concatenate([y.real, y.imag], axis=-1) if is_complex else y


class Integrand:
    """An integrand that has been recorded."""

    has_switches = False

    def __init__(self, solve: Solve, recorded: Recorded, is_complex: bool) -> None:
        self.solve, self.recorded, self.is_complex = solve, recorded, is_complex
        self.params, self.columns = ParameterVector(), Columns(MAX_COLUMNS)

    def at(self, x: Any) -> Nodes:
        points = [x.ravel()]
        groups = self.recorded.partition(points, float)
        return Nodes(self, Samples(groups, points, 1, complex if self.is_complex else float))

    def parts(self, value: Any) -> Any:
        """Return the parts of the value at one point."""
        return _parts(np.ravel(value), self.is_complex).real

    def vector(self) -> Any:
        """Return the tracked values that the integrand has been seen to read, as one vector."""
        return self.params.vector()


class Nodes:
    """An integrand at some points. Results have the axes (point, ..., part)."""

    def __init__(self, integrand: Integrand, samples: Samples) -> None:
        self._integrand, self._samples = integrand, samples

    @property
    def has_switches(self) -> bool:
        return self._samples.has_switches

    def branch(self, i: int) -> Branch | None:
        return self._samples.branch(i)

    def values(self) -> Any:
        return _parts(self._samples.values(), self._integrand.is_complex)

    def labels(self) -> Labels:
        return self._samples.labels()

    def _include(self) -> ParameterVector:
        params = self._integrand.params
        for branch, _ in self._samples.groups:
            params.slots(branch)
        return params

    def rows(self) -> Any:
        """Return the value at each point, followed by its derivative along each column."""
        samples, params, columns = self._samples, self._include(), self._integrand.columns
        columns.extend(params.size, lambda: samples.influences(params, 1.0), params.sizes)
        values, derivatives = samples.push(params, columns.matrix)
        return _parts(np.concatenate([values[:, None], derivatives], 1), self._integrand.is_complex)

    def derivatives(self, order: int) -> list[Any]:
        """Return all derivatives in the parameters up to ``order``, for a batch of one point."""
        samples, params = self._samples, self._include()
        is_complex = self._integrand.is_complex
        if not samples.groups:
            return [
                np.full((1 + is_complex, *[params.size] * i), np.nan) for i in range(1, order + 1)
            ]
        if order == 1:
            return [_parts(samples.push(params, np.eye(params.size))[1][0], is_complex).T]

        def moved(change: Any) -> Any:
            found = samples.tracked(samples.points, lambda branch: params.moved(branch, change))
            return _parts(found[0], is_complex)

        return _derivatives(moved, np.zeros(params.size), order)

    def tracked(self, x: Any) -> Any:
        """Evaluate at tracked points ``x`` that equal the plain ones, recording on the tapes."""
        if x is not raw(x) and any(
            branch.body.is_guarded_by_value for branch, _ in self._samples.groups
        ):
            raise Untraceable
        return _parts(self._samples.tracked([x]), self._integrand.is_complex)


def _derivatives(f: Callable[[Any], Any], x: Any, order: int) -> list[Any]:
    found = []
    for _ in range(order):
        f = jacobian(f)
        found.append(f(x))
    return found


class EagerIntegrand(Integrand):
    """An integrand that cannot be recorded, and so is called for each point.

    Attributes
    ----------
    has_switches
        Whether a switch has depended on differentiated values. Such a switch cannot be located.
    """

    def __init__(self, solve: Solve, is_complex: bool) -> None:
        super().__init__(solve, Recorded(None), is_complex)
        self.parameters = Parameters(solve, max(solve.tapes, key=lambda tape: tape.rank))

    def call(self, x: Any) -> Any:
        y = self.solve.evaluate(self.solve["func"], x, *self.solve.args).reshape(1)
        return _parts(y if self.is_complex else y.real, self.is_complex)

    def at(self, x: Any) -> Nodes:
        return _EagerNodes(self, x.ravel().tolist())

    def vector(self) -> Any:
        return self.parameters.change()


class _EagerNodes(Nodes):
    _integrand: EagerIntegrand
    has_switches = False

    def __init__(self, integrand: EagerIntegrand, points: list[float]) -> None:
        self._integrand, self._points = integrand, points

    def _each(self, f: Callable[[float], Any]) -> list[Any]:
        outside = np.full((1, 1 + self._integrand.is_complex), np.nan)
        return [or_else(outside, f, x) for x in self._points]

    def branch(self, i: int) -> None:
        return None

    def values(self) -> Any:
        solve, call = self._integrand.solve, self._integrand.call
        return np.concatenate(self._each(lambda x: solve.plain_call(call, x)[None]))

    def labels(self) -> Labels:
        return Labels.none(len(self._points))

    def _row(self, x: float) -> Any:
        integrand = self._integrand
        local = Local(integrand.parameters, lambda: integrand.call(x))
        integrand.has_switches |= bool(local.deciding)
        return np.vstack([local.value, local.jacobians()[1].T])

    def rows(self) -> Any:
        integrand, found = self._integrand, self._each(self._row)
        integrand.columns.matrix = np.eye(integrand.parameters.size)
        rows = np.zeros((len(found), 1 + integrand.parameters.size, 1 + integrand.is_complex))
        for row, part in zip(rows, found, strict=True):
            row[: len(part)] = part
        return rows

    def derivatives(self, order: int) -> list[Any]:
        if order > 1:
            self._integrand.solve.refuse(
                "weight= or a singularity more than once, if npgrad cannot record the operations "
                "of the integrand",
                "Use a change of variable that makes the integrand smooth.",
            )
        return [self.rows()[0, 1:].T]

    def tracked(self, x: Any) -> Any:
        points = self._points if x is raw(x) else x
        return np.stack(list(map(self._integrand.call, points)))

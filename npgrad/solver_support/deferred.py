"""First derivatives of many small solves, computed together when the first of them is needed.

A model that calls ``quad`` or ``brentq`` for each data point would otherwise spend nearly all its
time on setting up each derivative.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.native.slopes import isolated
from npgrad.core.attempts import attempted
from npgrad.core.context import context
from npgrad.core.primitive import Unlisted
from npgrad.core.tape import Node
from npgrad.core.values import live_nodes, raw
from npgrad.dispatch import Op
from npgrad.solver_support.bodies import Body, body_for, pulled_back, recorded_call
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.recorded import Recorded
from npgrad.solver_support.reuse import sharing_session
from npgrad.solver_support.samples import ParameterVector
from npgrad.solver_support.switches import tapes_of

MAX_PARAMETERS = 64
MAX_STACKED = 64  # Elements of an array that may differ between the solves of a batch.
_DOUBLES = (float, np.float64)


class Method(NamedTuple):
    """The two ways to differentiate the solves of one solver.

    Attributes
    ----------
    together
        Returns the derivatives of a batch, with axes (solve, parameter, ...). They are NaN for a
        solve that it cannot differentiate reliably.
    alone
        The general rule, which such a solve falls back on. It takes a solve, its callback, the
        job's problem and the extra operands. It returns a value that has the derivatives, and a
        caveat.
    """

    together: Callable[[Batch], Any]
    alone: Callable[..., tuple[Any, str]]


class _Group(NamedTuple):
    """Solves that can be differentiated in one batch.

    Attributes
    ----------
    places
        Maps the index of each tracked operand to its slice of the parameter vector.
    waiting
        The jobs that are in no batch yet. The references are weak, so that a result that is dropped
        costs nothing.
    """

    method: Method
    body: Body
    places: dict[int, slice]
    size: int
    blank_solve: Solve
    waiting: list[weakref.ref[Job]]


class _Latest(NamedTuple):
    """The parameter vector of the latest solve of a kind, which the next one can usually reuse."""

    group: _Group
    tracking: Hashable
    vector: Any


class Job:
    """One solve whose derivatives are computed on demand. It holds only plain data.

    Attributes
    ----------
    operands
        The callback's shared values, and then the solver's own operands, such as its limits.
    problem
        Any other data that the method needs.
    """

    def __init__(self, group: _Group, operands: list[Any], problem: Any) -> None:
        self.group, self.operands, self.problem = group, operands, problem
        # Set by the batch. If they are not finite, the general rule replaces them.
        self._derivatives: Any = None
        self._is_final = False
        self.caveat = ""
        group.waiting.append(weakref.ref(self))

    def derivatives(self) -> Any:
        """Return the derivatives of the result, as an array with axes (parameter, ...)."""
        if not self._is_final:
            with isolated(), np.errstate(all="ignore"):
                if self._derivatives is None:
                    self._run_batch()
                if not self._is_final:
                    self._derivatives, self.caveat = self._alone()
            self._is_final = True
        return self._derivatives

    def _run_batch(self) -> None:
        waiting = self.group.waiting
        references = waiting[:]  # Other threads may append meanwhile.
        del waiting[: len(references)]
        jobs = [self, *[job for each in references if (job := each()) not in (None, self)]]
        found = attempted(lambda: self.group.method.together(Batch(jobs)))
        if found is None:
            found = np.full(len(jobs), np.nan)
        are_sure = np.isfinite(found.reshape(len(jobs), -1)).all(axis=1).tolist()
        for job, derivatives, is_sure in zip(jobs, found, are_sure, strict=True):
            if not job._is_final:
                job._derivatives, job._is_final = derivatives, is_sure

    def _alone(self) -> tuple[Any, str]:
        group, caveats = self.group, []

        def change_of(*operands: Any) -> Any:
            solve, count = group.blank_solve.blank(), group.body.shared
            solve.tapes.update(*map(tapes_of, operands))
            recorded = Recorded.of_one_branch(group.body, list(operands[:count]))
            change, caveat = group.method.alone(solve, recorded, self.problem, *operands[count:])
            caveats.append(caveat)
            return change

        with recorded_call(change_of, self.operands, list(group.places)) as call:
            change = call.finish(call.result)
            seeds = np.eye(np.size(change)).reshape(-1, *np.shape(change))
            cotangents = pulled_back(call, seeds)
        derivatives = np.zeros((group.size, len(seeds)))
        for place, g in zip(group.places.values(), cotangents, strict=True):
            derivatives[place] += raw(g).reshape(len(seeds), -1).T
        return derivatives.reshape(group.size, *np.shape(change)), caveats[0]


class Batch:
    """The common callback of several jobs, evaluated at points that belong to any of them.

    Attributes
    ----------
    size
        The number of parameters.
    places
        Maps the index of each tracked operand to its slice of the parameter vector.
    """

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs, first, body = jobs, jobs[0].operands, jobs[0].group.body
        self.size, self.places = jobs[0].group.size, jobs[0].group.places
        self._stacks = {}  # The operands that differ between the jobs become part of the point.
        for i in range(body.shared):
            if _may_differ(first[i]) and any([job.operands[i] is not first[i] for job in jobs]):
                self._stacks[i] = np.array([job.operands[i] for job in jobs])
        common = [i for i in range(body.shared) if i not in self._stacks]
        self._order = order = [*common, *self._stacks, body.shared]
        if self._stacks:
            inputs = [body.graph.inputs[i] for i in order]
            body = body_for(Graph(inputs, body.graph.equations, body.graph.outputs), len(common))
        self._body, self._common = body, [first[i] for i in common]

    def push(self, owners: Any, x: Any, in_point: bool = False) -> list[Any]:
        """Return the values at ``x``, and the derivatives with axes (point, parameter, ...).

        Parameters
        ----------
        owners
            The index of the job to which each point belongs.
        in_point
            Whether to differentiate in the entries of the point too, after the parameters.
        """
        directions, tangents = np.eye(self.size + in_point * x[0].size), {}
        for slot, i in enumerate(self._order[:-1]):
            if i in self.places:
                shape = np.shape(self.jobs[0].operands[i])
                tangents[slot] = directions[:, self.places[i]].reshape(len(directions), *shape)
        if in_point:
            tangents[len(self._order) - 1] = directions[:, self.size :].reshape(-1, *x.shape[1:])
        points = [*[stack[owners] for stack in self._stacks.values()], x]
        if not tangents:
            values = self._body.values(self._common, points)
            return [values, np.zeros((len(x), self.size, *values.shape[1:]))]
        return self._body.push(self._common, points, tangents)


def _is_double(data: Any) -> bool:
    return type(data) in _DOUBLES or type(data) is np.ndarray and data.dtype == float


def _may_differ(data: Any) -> bool:
    return type(data) in _DOUBLES or _is_double(data) and data.size <= MAX_STACKED


def _key(data: Any) -> Hashable:
    """Return a key that must be equal for this operand in all solves of a batch."""
    if _may_differ(data):
        return None
    return id(data) if type(data) is np.ndarray else repr(data)


def deferred(
    solve: Solve, method: Method, branch: Branch, value: Any, problem: Any, *extra: Any
) -> Any:
    """Return the solver's value with a derivative that is computed later, in a batch.

    Return ``None`` if this solve cannot be deferred.

    Parameters
    ----------
    problem
        Plain data for the method.
    extra
        Arguments of the solver that may be tracked.
    """
    body, operands = branch.body, [*branch.shared, *extra]
    if len(solve.tapes) != 1 or branch.tree is not None or not body.is_self_contained:
        return None
    session, data = sharing_session(), [*branch.data, *map(raw, extra)]
    known = session.deferred_solves if session else {}
    form = solve.name, body, *map(_key, data)
    # A call of backward() frees the node of the parameter vector, which then cannot be reused.
    tracking = *map(live_nodes, operands), context.counts.backward_calls
    latest = known.get(form)
    if latest is None or latest.tracking != tracking:
        params = ParameterVector()
        places = {i: params.place(x) for i, x in enumerate(operands) if live_nodes(x)}
        if not (0 < params.size <= MAX_PARAMETERS and all([_is_double(data[i]) for i in places])):
            return None
        group = _Group(method, body, places, params.size, solve.blank(), [])
        if latest is not None and latest.group.places == places:
            group = latest.group
        latest = known[form] = _Latest(group, tracking, params.vector())
    solve.is_deferred = True
    job = Unlisted(Job(latest.group, data, problem))
    return _labelled(solve.name)(latest.vector, value, job=job)


def _pull(g: Any, job: Unlisted[Job]) -> Any:
    derivatives = job.value.derivatives()
    g = warn_if_used(g, True, job.value.caveat) if job.value.caveat else g
    return (
        g * derivatives
        if derivatives.ndim == 1
        else derivatives.reshape(len(derivatives), -1) @ np.ravel(g)
    )


def _push(node: Node, tangents: Sequence[Any]) -> Any:
    job = node.options["job"].value
    derivatives = job.derivatives()
    found = np.reshape(
        tangents[0] @ derivatives.reshape(len(derivatives), -1), derivatives.shape[1:]
    )
    return warn_if_used(found, True, job.caveat) if job.caveat else found


_solution = Op("deferred_solution", lambda vector, value, *, job: value, _pull, None, push=_push)
_labelled = functools.cache(_solution.labelled)

"""``solve_ivp`` and ``odeint``, by the forward sensitivity equations.

For y' = f(t, y, p), the sensitivity S = dy/dp solves S' = (df/dy) S + df/dp. It is integrated
beside y in a second solve, under error control and before the call returns: by the backward pass
the callback may read other values. The result is then linear in the parameters, in every mode.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import integrate, sparse

from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.numpy_api.rule_support import as_constant
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.sensitivity import Field, Local, Parameters, generic
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy._modelled import StandIn, copied_for
from npgrad.vjp_rules.scipy.integrate.control import UNKNOWN, Control
from npgrad.vjp_rules.scipy.integrate.stepping import ODEINT_SUCCESS, Run
from npgrad.vjp_rules.scipy.integrate.tolerances import Tolerances

MAX_PROBES = 200
MAX_DENSE = 150  # LSODA has no sparse matrices; a larger system gets the diagonal blocks only.
_ODEINT_TOLERANCE = 1.49012e-8
_EXPLICIT = ("RK23", "RK45", "DOP853")


class _MoreParameters(Exception):
    """The callback has taken a branch on which it reads a tracked value for the first time."""


@dataclass
class _Problem:
    """An initial value problem that SciPy has solved: ``states`` has a row for each time."""

    f: Callable[[Any, Any], Any]
    t0: Any
    y0: Any
    times: Any
    states: Any
    method: Any
    rtol: Any
    atol: Any
    max_step: float
    critical: Any  # Times that a step may not pass.
    first_step: Any = None  # Its length, whichever way the time runs.
    dense: bool = False  # Whether S is wanted between the times too.


class _Sensitivities:
    """The system for y and S, laid out as y and then one block of the size of y for each column."""

    def __init__(self, solve: Solve, problem: _Problem) -> None:
        self.solve, self.problem = solve, problem
        self.parameters = Parameters(solve, solve.only_tape())
        self.t0, self.times = np.float64(raw(problem.t0)), np.asarray(raw(problem.times), float)
        self.y0 = np.array(raw(problem.y0), float).ravel()
        self.size = self.y0.size
        self.between: Any = None  # For a dense problem, y and S as a function of time.
        self.slope0 = self._probe(self.t0, self.y0)
        # Starting later is starting from an earlier point of the same path.
        self.starts = [np.zeros((0, self.size))]
        self.starts += [np.eye(self.size)] if tapes_of(problem.y0) else []
        self.starts += [-self.slope0[None]] if tapes_of(problem.t0) else []

    def _local(self, t: Any, y: Any) -> Local:
        return Local(self.parameters, lambda y: self.problem.f(t, y), y)

    def _probe(self, t: Any, y: Any) -> Any:
        """The slope, having noted the parameters that it depends on."""
        local = self._local(t, y)
        local.pull(generic(local.value.shape))
        return local.value

    def change(self, failed: bool) -> tuple[Any, str]:
        """An array that has the derivatives of the states, and why they are doubtful."""
        problem, found = self.problem, None
        doubt = "is unknown, since the solver did not reach the end"
        while not failed:
            try:
                found, doubt = self._integrate()
                break
            except _MoreParameters:
                for i in range(0, len(self.times), 1 + len(self.times) // MAX_PROBES):
                    self._probe(self.times[i], problem.states[i])
        self.solve.only_tape()
        moved = [np.ravel(x) for x in (problem.y0, problem.t0) if tapes_of(x)]
        inputs = self.inputs = np.concatenate([self.parameters.change(), *moved])
        if found is None:
            return np.full(problem.states.shape, np.nan) * np.sum(inputs), doubt
        change = inputs @ found
        if tapes_of(problem.times):
            pairs = zip(self.times, problem.states, strict=True)
            slopes = np.array([self._local(t, y).value for t, y in pairs])
            change = change + problem.times[:, None] * slopes
        return change, doubt

    def _integrate(self) -> tuple[Any, str]:
        """S as an array of (time, column, state), or ``None``, and a doubt."""
        n, count = self.size, self.parameters.size
        start = np.concatenate([self.y0[None], np.zeros((count, n)), *self.starts])
        columns = len(start) - 1

        def slope(t: Any, z: Any) -> tuple[Any, Local]:
            blocks = z.reshape(-1, n)
            local = self._local(t, blocks[0])
            if n > 2 * columns + 3:
                moving = local.push(blocks[1:]) if columns else np.zeros(0)
            else:
                in_state, in_parameters = local.jacobians()
                moving = blocks[1:] @ in_state.T
                if self.parameters.size == count:
                    moving = moving + np.concatenate(
                        [in_parameters.T, np.zeros((columns - count, n))]
                    )
            if self.parameters.size != count:
                raise _MoreParameters
            return np.concatenate([local.value, moving.ravel()]), local

        field, problem = Field(slope, self.solve.calls), self.problem
        if np.all(self.times == self.t0):
            return np.tile(start[1:], (len(self.times), 1, 1)), ""
        if not np.isfinite(field(self.t0, start.ravel())[0]).all():
            return None, UNKNOWN
        states = np.vstack([self.y0, problem.states])
        damping = self._block if problem.method in ("BDF", "Radau") else None
        span = self.t0, self.times[-1]
        tolerances = Tolerances(problem.rtol, problem.atol, states, *span, damping)

        def attempt(stops: Any, budget: int) -> Run:
            run = Run(field, n, start.ravel(), budget)
            atol = tolerances.atol.ravel()
            run.solve(
                problem.method, self.times, stops, problem.dense, rtol=tolerances.rtol, atol=atol,
                first_step=problem.first_step, max_step=problem.max_step,
                **self._newton(lambda t, z: field(np.float64(t), z)[0], len(start), atol),
            )  # fmt: skip
            return run

        known = self.t0, self.times, problem.states, self.solve.visited
        run, doubt = Control(field, start, *known, tolerances).settle(attempt, problem.critical)
        if run is None:
            return None, doubt
        if problem.dense:
            steps = [self.t0, *(piece.t for piece in run.pieces)]
            self.between = integrate.OdeSolution(steps, run.pieces)
        return run.path.reshape(len(self.times), -1, n)[:, 1:], doubt

    def _block(self, t: Any, z: Any) -> Any:
        return self._local(np.float64(t), z[: self.size]).jacobians(in_parameters=False)[0]

    def _newton(self, slope: Any, blocks: int, atol: Any) -> dict[str, Any]:
        """The options that give an implicit method the Jacobian of the whole system."""
        problem, n = self.problem, self.size

        def jacobian(t: Any, z: Any) -> Any:
            """It only steers Newton's iteration, so differences do for the way S' depends on y."""
            here, coupling = slope(t, z), np.zeros((n, z.size))
            for i, h in enumerate(1e-7 * (np.abs(z[:n]) + atol[:n]) + np.finfo(float).tiny):
                moved = z.copy()
                moved[i] += h
                coupling[i, n:] = (slope(t, moved) - here)[n:] / h
            left = sparse.csc_array(np.nan_to_num(coupling.T, posinf=0, neginf=0))
            left.resize(z.size, z.size)
            return left + sparse.kron(sparse.eye_array(blocks), self._block(t, z), "csc")

        def banded(t: Any, z: Any) -> Any:
            packed, (i, j) = np.zeros((2 * n - 1, n)), np.indices((n, n))
            packed[i - j + n - 1, j] = self._block(t, z)
            return np.tile(packed, blocks)

        if problem.method != "LSODA":
            return {} if problem.method in _EXPLICIT else {"jac": jacobian}
        if blocks * n > MAX_DENSE and not problem.dense:
            return {"Dfun": banded, "ml": n - 1, "mu": n - 1}
        return {"jac" if problem.dense else "Dfun": lambda t, z: jacobian(t, z).toarray()}


class _Dense(StandIn):
    """For ``result.sol``. It never calls back, since the callback may read other values by then."""

    _constants = "ts", "t_min", "t_max", "n_segments"

    def __init__(self, system: _Sensitivities, plain: Any, doubt: str) -> None:
        super().__init__(plain)
        self._solve, self._inputs, self._between = system.solve, system.inputs, system.between
        self._size, self._doubt = system.size, doubt

    def __call__(self, t: Any) -> Any:
        t = as_array(t)
        times = copied_for("the dense output of solve_ivp", t)
        value, times = self._plain(times), np.ravel(times)
        if len({*tapes_of(self._inputs), *tapes_of(t)}) > 1:
            self._solve.refuse("dense_output=, to second order")
        if self._between is None:
            unknown = np.full(value.shape, np.nan) * np.sum(self._inputs)
            return self._solve.attach(value, unknown, self._doubt or "is unknown without a step")
        change = self._inputs @ self._between(times).T.reshape(len(times), -1, self._size)[:, 1:]
        if tapes_of(t):
            change = change + t.reshape(-1, 1) * np.array([self._slope(time) for time in times])
        return self._solve.attach(value, change.T, self._doubt)

    def _slope(self, t: Any) -> Any:
        """Of the polynomial for the step that holds ``t``, by differences of fourth order."""
        ends = np.sort(self._plain.ts)
        i = np.clip(np.searchsorted(ends, t) - 1, 0, len(ends) - 2)
        piece = self._plain.interpolants[i if self._plain.ascending else -1 - i]
        h = 1e-3 * (piece.t_max - piece.t_min)
        return piece(t + h * np.array([-2, -1, 1, 2])) @ [1, -8, 8, -1] / (12 * h)


def _crossing(solve: Solve, f: Any, event: Any, t: Any, y: Any) -> tuple[Any, Any]:
    """The time and state at which ``event`` is 0, given the tracked state at the fixed time."""

    def level(point: Any) -> Any:
        return solve.evaluate(event, point[0], point[1:], *solve.args).reshape(())

    state = np.array(raw(y))
    slope = np.ravel(as_constant(f(t, state.copy())))
    local = Local(Parameters(solve, solve.only_tape()), level, np.append(t, state))
    rate = local.pull(np.ones(1)) @ np.append(1.0, slope)
    doubt = "" if rate else "does not exist, since an event's function jumps or only touches 0"
    delay = -level(np.concatenate([[t], y])) / (rate or np.nan)
    return solve.attach(t, delay, doubt), solve.attach(state, y + slope * delay)


def _events(solve: Solve, problem: _Problem, result: Any) -> tuple[Any, Any] | None:
    """Track the events in ``result``. Returns the time and state of one that ended the solve."""
    times, first = np.unique(np.concatenate(result.t_events), return_index=True)
    if not times.size:
        return None
    states = np.concatenate([y for y in result.y_events if len(y)])[first]
    if problem.critical[0] < raw(problem.t0):
        times, states = times[::-1], states[::-1]
    at_events = _Sensitivities(solve, replace(problem, times=times, states=states))
    change, doubt = at_events.change(not result.success)
    events, stop = [solve["events"]] if callable(solve["events"]) else solve["events"], None
    for i, event in enumerate(events):
        found = []
        for t, y in zip(result.t_events[i], result.y_events[i], strict=True):
            y = solve.attach(y, change[np.argmax(times == t)], doubt)
            found.append(_crossing(solve, problem.f, event, t, y))
            if result.status == 1 and t == times[-1] and getattr(event, "terminal", False):
                stop = found[-1]
        if found:
            result.t_events[i], result.y_events[i] = map(np.stack, zip(*found, strict=True))
    solve.only_tape()
    return stop


@solver("scipy.integrate", integrate.solve_ivp)
def solve_ivp(solve: Solve) -> Any:
    result = solve.run(("fun", "events", "options"), replayed="fun")
    if not solve.tapes or not (len(result.t) or result.t_events or result.sol):
        return result
    if np.iscomplexobj(result.y):
        solve.refuse("a complex y0", "Integrate the real and imaginary parts as real states.")
    method = getattr(solve["method"], "__name__", solve["method"])
    if solve["method"] not in (method, getattr(integrate, method, None)):
        solve.refuse("a solver class of your own as method=")
    options = solve.constant(solve["options"] if isinstance(solve["options"], dict) else {})

    def f(t: Any, y: Any) -> Any:
        slope = solve.evaluate(
            solve["fun"], t, y[:, None] if solve["vectorized"] else y, *solve.args
        )
        return slope if slope.size == y.size else np.broadcast_to(slope, y.shape)

    t0, end = solve.array("t_span")
    times = result.t
    if solve["t_eval"] is not None:
        times = solve.array("t_eval")[: len(times)]
    elif tapes_of(t0) or tapes_of(end):
        # The steps keep their places as fractions of the interval.
        fractions = (times - raw(t0)) / (raw(end) - raw(t0)) if raw(end) != raw(t0) else [0, 1]
        times = solve.attach(times, t0 + np.asarray(fractions) * (end - t0))
    problem = _Problem(
        f, t0, solve.array("y0"), times, np.transpose(result.y), method,
        options.get("rtol", 1e-3), options.get("atol", 1e-6), options.get("max_step", np.inf),
        [raw(end)], options.get("first_step"),
    )  # fmt: skip
    stop = _events(solve, problem, result) if result.t_events else None
    at_steps = result.sol is not None and solve["t_eval"] is None
    if result.sol is not None and not at_steps:
        steps = result.sol.ts
        whole = replace(problem, times=steps, states=result.sol(steps).T, dense=True)
        system = _Sensitivities(solve, whole)
        result.sol = _Dense(system, result.sol, system.change(not result.success)[1])
    if not len(result.t):
        return result
    system = _Sensitivities(solve, replace(problem, dense=at_steps))
    change, doubt = system.change(not result.success)
    if at_steps:
        result.sol = _Dense(system, result.sol, doubt)
    if stop and solve["t_eval"] is None:  # The last step ends at the event.
        times = np.concatenate([times[:-1], np.reshape(stop[0], 1)])
        change = np.concatenate([change[:-1], stop[1][None]])
    result.t, result.y = solve.attach(result.t, times), solve.attach(result.y, change.T, doubt)
    return result


@solver("scipy.integrate", integrate.odeint)
def odeint(solve: Solve) -> Any:
    # Only the full output tells of a failure.
    states, info = solve.run(
        ("func", "Dfun"), replayed="func", time_place=0 if solve["tfirst"] else 1, full_output=True
    )
    if solve.tapes and states.size:

        def f(t: Any, y: Any) -> Any:
            point = (t, y) if solve["tfirst"] else (y, t)
            return solve.evaluate(solve["func"], *point, *solve.args)

        rtol, atol, hmax, tcrit, h0 = (
            solve.constant(solve[name]) for name in ("rtol", "atol", "hmax", "tcrit", "h0")
        )
        rtol, atol = (_ODEINT_TOLERANCE if tol is None else tol for tol in (rtol, atol))
        times = solve.array("t")
        problem = _Problem(
            f, times[0], solve.array("y0"), times, states, "LSODA", rtol, atol, hmax or np.inf,
            [] if tcrit is None else np.ravel(tcrit), abs(h0),
        )  # fmt: skip
        failed = info["message"] not in ODEINT_SUCCESS
        states = solve.attach(states, *_Sensitivities(solve, problem).change(failed))
    return (states, info) if solve["full_output"] else states

"""The rules of ``solve_ivp`` and ``odeint``.

SciPy computes the value. Its steps are the initial guess for the path along which the sensitivity
equations are integrated.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.recorded import Untraceable
from npgrad.solver_support.sensitivity import Local, Parameters
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy._modelled import StandIn, copied_for
from npgrad.vjp_rules.scipy.integrate.breaks import advanced
from npgrad.vjp_rules.scipy.integrate.fields import EagerField, Field
from npgrad.vjp_rules.scipy.integrate.guides import POINTS_PER_STEP, STEP_LENGTHS, Guide
from npgrad.vjp_rules.scipy.integrate.marching import Problem
from npgrad.vjp_rules.scipy.integrate.sensitivities import Sensitivities, unknown_changes
from npgrad.vjp_rules.scipy.integrate.step_times import beside_moving_jumps, following_jumps

ODEINT_SUCCESS = ("Integration successful.", "Nothing was done; the integration time was 0.")
FAILED = (
    "is unknown, since the solver did not reach the end of the interval. See the message that "
    "SciPy gives for the failure"
)
READ_AT_JUMP = (
    "is unreliable beyond the first order, since the solution is evaluated at a time that depends "
    "on the parameters and lies on a jump in the right-hand side of the ODE. Integrate up to the "
    "jump in a separate call, with a right-hand side that does not have it"
)
HAS_MEMORY = (
    "is unreliable, since the right-hand side of the ODE gives different results when it is called "
    "again with the same arguments. Make it depend only on the time, the state and the "
    "parameters, and use events to switch between modes"
)
NO_STEP = "is unknown, since the solver took no step. Give t_span two different times"
DEGENERATE_EVENT = (
    "does not exist, since an event function jumps across 0, or touches 0 without crossing it. Use "
    "an event function that changes sign smoothly, such as y[0] - threshold"
)
MAX_SAMPLED_CALLS = 16
# Differentiating a minimum of the dense output needs two extra derivatives in time. Higher ones are
# inaccurate.
MAX_EXTRA_ORDERS = 2
_ODEINT_TOLERANCE = 1.49012e-8
_EXPLICIT = ("RK23", "RK45", "DOP853")


class _Ode:
    """The user's right-hand side, during one call of a solver.

    Parameters
    ----------
    ordered
        Maps a time and a state to the arguments of ``f``.
    kind
        The type in which the solver passes the time.
    """

    def __init__(
        self, solve: Solve, f: Any, ordered: Callable[..., Any] | None, kind: type, guide: Guide
    ) -> None:
        self.solve, self.guide, self._f, self._kind = solve, guide, f, kind
        self._ordered = ordered or (lambda t, y: (t, y))
        self.recorded = solve.recorded(f, ordered)
        self._sampled_calls: list[tuple[Any, Any, Any]] = []
        self._replays: list[tuple[Any, Any, Any]] = []
        self._stride = self._calls = 1

    def callback(self, logs: bool, is_time_first: bool = True) -> Callable[..., Any]:
        """Return the function for SciPy's solver. With ``logs``, it logs its calls in the guide."""
        solve, recorded, note, kind = self.solve, self.recorded, self.guide.note, self._kind

        def plain(t: Any, y: Any) -> Any:
            rhs = solve.plain_call(self._f, *self._ordered(t, y), *solve.args)
            if not recorded.is_pure:
                self._sample_call(t, y, rhs)
            return rhs

        at_vector = recorded.repeated(plain)

        def rhs(t: Any, y: Any, *args: Any) -> Any:
            if not is_time_first:
                t, y = y, t
            if logs and y.size == len(y):
                note(t, y)
            if type(t) is not kind:  # A few such calls are not worth a trace of their own.
                return plain(t, y)
            return at_vector(t, y) if y.ndim == 1 else recorded.value(plain, t, y)

        return rhs

    def _sample_call(self, t: Any, y: Any, rhs: Any) -> None:
        """Keep an evenly spread sample of the calls of a right-hand side that has side effects.

        ``_has_memory`` repeats them later, to see whether the results have changed.
        """
        self._sample_replays()
        self._calls += 1
        if self._calls % self._stride == 0 and y.size == len(y):
            self._sampled_calls.append((t, y.copy(), np.array(rhs).ravel()))
            if len(self._sampled_calls) == MAX_SAMPLED_CALLS:
                self._sampled_calls, self._stride = self._sampled_calls[1::2], 2 * self._stride

    def _sample_replays(self) -> None:
        """Add a sample of the calls that were replayed before the first side effect."""
        former, guide = self.recorded.former, self.guide
        if former is None:
            return
        self.recorded.former, stride = None, 1 + 2 * len(guide.times) // MAX_SAMPLED_CALLS
        for time, y in zip(guide.times[:-1:stride], guide.states[:-1:stride], strict=True):
            t = self._kind(guide.sign * time)
            if (rhs := former.replay(t, y)) is not None:
                self._replays.append((t, y, np.ravel(rhs)))

    def _has_memory(self, field: Field) -> bool:
        self._sample_replays()
        if not (calls := self._replays + self._sampled_calls):
            return False
        times, states, derivatives = zip(*calls, strict=True)
        again = field.sign * field.at(field.sign * np.array(times), np.array(states)).values()
        before = np.broadcast_to(derivatives, again.shape)
        return bool(np.any(np.abs(again - before) > 1e-4 * np.abs(before).max(axis=0) + 1e-300))

    def solution(
        self, problem: Problem, times: Any, failed: bool, is_dense: bool = False
    ) -> _Solution:
        """Differentiate the states at the plain ``times``, which are not multiplied by the sign."""
        solve, sign, size = self.solve, self.guide.sign, np.size(raw(problem.y0))
        field = Field(solve, self.recorded, sign, self._kind, size)
        try:
            found = _Solution(field, problem, sign * times, failed, is_dense)
            has_memory = self._has_memory(field)
        except Untraceable:
            field = EagerField(solve, self._call, sign, self._kind, size)
            found = _Solution(field, problem, sign * times, failed, is_dense)
            has_memory = self._has_memory(field)
        found.caveat = found.caveat or (HAS_MEMORY if has_memory else "")
        self.guide.times, self.guide.states = [], []
        if not self.recorded.is_pure and field.is_recorded:
            # Call the function once more on the tape, so that differentiating a value that it
            # stored at a trial point raises an exception.
            t, y = self._kind(sign * raw(problem.t0)), np.array(raw(problem.y0), float).ravel()
            t, y = self._sampled_calls[-1][:2] if self._sampled_calls else (t, y)
            for tape in solve.tapes.copy():
                Local(Parameters(solve, tape), lambda y: self._call(t, y), y.ravel())
        return found

    def _call(self, t: Any, y: Any) -> Any:
        return self.solve.evaluate(self._f, *self._ordered(t, y), *self.solve.args)


class _Solution:
    """The derivatives of the states at some output times, which may be tracked themselves."""

    def __init__(
        self, field: Field, problem: Problem, times: Any, failed: bool, is_dense: bool
    ) -> None:
        self._field, self.sign = field, field.sign
        self.sensitivities: Sensitivities | None = None
        start, state = raw(problem.t0), np.array(raw(problem.y0), float).ravel()
        self.caveat, self._at_start = FAILED * failed, None
        if failed:
            field.at(np.array([start], float), state).forcing(np.ones(field.size))
            unknown = unknown_changes(field, len(times)) + np.nan * (
                np.sum(problem.y0) + problem.t0
            )
            self._terms = [unknown]
        elif np.all(times == start):
            self._at_start = field.at(np.array([start], float), state), problem
            self._terms = [np.zeros((len(times), field.size))]
        else:
            order, places = np.unique(times, return_inverse=True)
            self.sensitivities = Sensitivities(field, problem, order, is_dense)
            self.caveat = self.sensitivities.caveat
            terms = self.sensitivities.expansion()
            self._terms = terms if np.array_equal(order, times) else [x[places] for x in terms]

    def change(self, rows: Any, times: Any) -> Any:
        """Return a tracked array that has the derivatives of the states at some output times.

        ``rows`` selects those times, and ``times`` holds their values, which may be tracked.
        """
        field = self._field
        if self._at_start is not None:
            (point, problem), order = self._at_start, len(field.solve.tapes)
            change = field.solve.attach(np.zeros(field.size), problem.y0)
            start = field.solve.attach(np.float64(0), problem.t0)
            steps = field.solve.attach(np.zeros(len(times)), field.sign * times) - start
            return np.stack([advanced(field, point, change, step, order, start) for step in steps])
        return self.moved([x if rows is ... else x[rows] for x in self._terms], times)

    def at_own_steps(self, rows: Any, times: Any) -> tuple[Any, Any]:
        """Track the times of the solver's own steps. Return them and the ``change`` at them."""
        field, jumps = self._field, self.sensitivities.jumps if self.sensitivities else {}
        if self.caveat == FAILED:  # The time at which the solver failed depends on the parameters.
            change = self.change(rows, times)
            return field.solve.attach(raw(times), change[:, 0], FAILED), change
        if self.caveat or not jumps:
            return times, self.change(rows, times)
        if len(field.solve.tapes) == 1:
            times = following_jumps(field, jumps, times, self._terms[0])
            return times, self.change(rows, times)
        change, is_beside = self.change(rows, times), beside_moving_jumps(field, jumps, times)
        if is_beside.any():
            times, change = (
                np.where(is_beside, field.solve.attach(raw(x), y, READ_AT_JUMP), x).T
                for x, y in ((times, times + 0 * change[:, 0]), (change.T, change.T))
            )
        return times, change

    def moved(self, terms: list[Any], times: Any) -> Any:
        """Sum the Taylor series ``terms``, so that the states follow tracked ``times``."""
        if not tapes_of(times):
            return terms[0]
        delays = self._field.solve.attach(np.zeros((len(times), 1)), self._field.sign * times)
        total = terms[-1]
        for term in terms[-2::-1]:
            total = term + delays * total
        plain = self._field.sign * np.asarray(raw(times), float)
        if self.sensitivities and self.sensitivities.has_tiny_step_at(plain):
            return self._field.solve.attach(raw(total), total, READ_AT_JUMP)
        return total

    def time_derivative(self, row: int) -> Any:
        """Return the time derivative of the state at one output time, as plain data."""
        if len(self._terms) == 1:
            return np.zeros(self._field.size)
        return self._field.sign * raw(self._terms[1])[row]

    def between(self, times: Any) -> Any:
        """Return an array that has the derivatives of the dense output at any ``times``."""
        if self.sensitivities is None:
            return np.full((len(times), self._field.size), np.nan) * np.sum(self._terms[0])
        extra = len(set(tapes_of(times)) - self._field.solve.tapes)
        if extra > MAX_EXTRA_ORDERS:
            self._field.solve.refuse(
                f"more than {MAX_EXTRA_ORDERS} derivatives of the dense output sol(t) in t",
                "Evaluate the right-hand side of the ODE at sol(t) for the first of them.",
            )
        plain = self._field.sign * np.asarray(raw(times), float)
        order = np.argsort(plain)
        terms = self.sensitivities.expansion(plain[order], extra)
        return self.moved([x[np.argsort(order)] for x in terms], times)


class _Dense(StandIn):
    """The stand-in for the dense output ``result.sol``.

    It never calls the right-hand side, since the values that this reads may have changed by then.
    """

    _constants = "ts", "t_min", "t_max", "n_segments"

    def __init__(self, solve: Solve, solution: _Solution, plain: Any) -> None:
        super().__init__(plain)
        self._solve, self._solution = solve, solution

    def __call__(self, t: Any) -> Any:
        t = as_array(t)
        value = self._plain(copied_for("the dense output of solve_ivp", t))
        caveat = self._solution.caveat or ("" if self._solution.sensitivities else NO_STEP)
        return self._solve.attach(value, self._solution.between(t.reshape(-1)).T, caveat)


def _crossing(
    solve: Solve, solution: _Solution, row: int, event: Any, t: Any, y: Any
) -> tuple[Any, Any]:
    """Return the tracked time and state of an event, which is at the output time ``row``."""

    def level(point: Any) -> Any:
        return solve.evaluate(event, point[0], point[1:], *solve.args).reshape(())

    def state(time: Any) -> Any:
        change = solution.change(slice(row, row + 1), np.reshape(time, 1))
        return solve.attach(y, change, solution.caveat)

    tape = max(solve.tapes, key=lambda tape: tape.rank)
    local = Local(Parameters(solve, tape), level, np.append(t, y))
    rate = local.pull(np.ones(1)) @ np.append(1.0, solution.time_derivative(row))
    caveat = "" if rate else DEGENERATE_EVENT
    time = t
    for _ in solve.tapes.copy():  # Each Newton step makes one more order of derivative correct.
        delay = -level(np.concatenate([[time], state(time)])) / (rate or np.nan)
        time = solve.attach(t, time + delay, caveat)
    return time, state(time)


def _track_events(solve: Solve, solution: _Solution, row: int, result: Any) -> Any:
    """Track the times and states of the events, which are the output times from ``row`` on.

    Return the time of the terminal event that ended the integration, or ``None``.
    """
    events, stop = [solve["events"]] if callable(solve["events"]) else solve["events"], None
    last = max(np.concatenate(result.t_events), key=lambda t: solution.sign * t, default=None)
    for i, event in enumerate(events):
        found = []
        for t, y in zip(result.t_events[i], result.y_events[i], strict=True):
            found.append(_crossing(solve, solution, row, event, t, y))
            row += 1
            if result.status == 1 and t == last and getattr(event, "terminal", False):
                stop = found[-1][0]
        if found:
            result.t_events[i], result.y_events[i] = map(np.stack, zip(*found, strict=True))
    return stop


def _as_column(t: Any, y: Any) -> tuple[Any, Any]:
    return t, y[:, None] if y.ndim == 1 else y


def _swapped(t: Any, y: Any) -> tuple[Any, Any]:
    return y, t


def _sign(times: Any) -> float:
    """Return the direction of ``times``, 1 or -1. Invalid times are left for SciPy to report."""
    try:
        ends = np.asarray(times, float)[[0, -1]]
    except (TypeError, ValueError, IndexError):
        return 1.0
    return -1.0 if ends[1] < ends[0] else 1.0


@solver("scipy.integrate", integrate.solve_ivp)
def solve_ivp(solve: Solve) -> Any:
    method = solve["method"]
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    is_scipys = name in STEP_LENGTHS and method in (name, getattr(integrate, name))
    guide = Guide(name if is_scipys else "", _sign(solve.constant(solve["t_span"], matters=False)))

    ordered = _as_column if solve["vectorized"] else None
    ode = _Ode(solve, solve["fun"], ordered, float if name == "LSODA" else np.float64, guide)
    changed: dict[str, Any] = {"fun": ode.callback(logs=guide.method not in POINTS_PER_STEP)}
    if guide.method in POINTS_PER_STEP:
        changed["method"] = guide.logging(getattr(integrate, name))
    if (events := solve["events"]) is not None:
        changed["events"] = (
            solve.replayed(events) if callable(events) else list(map(solve.replayed, events))
        )
    result = solve.run(("fun", "events", "options"), **changed)
    if not solve.tapes or not (len(result.t) or result.t_events or result.sol):
        return result
    if np.iscomplexobj(result.y):
        solve.refuse("a complex y0", "Integrate the real and imaginary parts as real states.")
    options = solve.constant(solve["options"] if isinstance(solve["options"], dict) else {})
    t0, end = solve.array("t_span")
    times = result.t
    if solve["t_eval"] is not None:
        times = solve.array("t_eval")[: len(times)]
    elif tapes_of(t0) or tapes_of(end):
        # The steps keep their places as fractions of the interval.
        fractions = (times - raw(t0)) / (raw(end) - raw(t0)) if raw(end) != raw(t0) else [0, 1]
        times = solve.attach(times, t0 + np.asarray(fractions) * (end - t0))
    again = {key: options[key] for key in ("jac_sparsity", "max_step") if key in options}
    if name == "LSODA":
        again = {"ml": options.get("lband"), "mu": options.get("uband")}
    problem = Problem(
        guide.sign * t0, solve.array("y0"), guide, name not in _EXPLICIT and bool(result.nlu),
        float(np.min(options.get("rtol", 1e-3))), options.get("atol", 1e-6),
        options.get("max_step", np.inf), (), again if is_scipys else {},
    )  # fmt: skip
    is_dense = result.sol is not None
    wanted = [raw(times), *(result.t_events or ()), result.sol.ts[-1:] if is_dense else ()]
    solution = ode.solution(
        problem, np.concatenate(wanted, dtype=float), not result.success, is_dense
    )
    stop = _track_events(solve, solution, len(times), result) if result.t_events else None
    if is_dense:
        result.sol = _Dense(solve, solution, result.sol)
    if stop is not None and solve["t_eval"] is None:  # The last step ends at the event.
        times = np.concatenate([times[:-1], np.reshape(stop, 1)])
    if len(times):
        rows = ... if len(wanted[0]) == sum(map(len, wanted)) else slice(len(times))
        if solve["t_eval"] is None:
            times, change = solution.at_own_steps(rows, times)
        else:
            change = solution.change(rows, times)
        result.t, result.y = (
            solve.attach(result.t, times),
            solve.attach(result.y, change.T, solution.caveat),
        )
    return result


@solver("scipy.integrate", integrate.odeint)
def odeint(solve: Solve) -> Any:
    is_time_first = solve["tfirst"]
    guide = Guide("LSODA", _sign(solve.constant(solve["t"], matters=False)))
    ode = _Ode(solve, solve["func"], None if is_time_first else _swapped, float, guide)
    # Only the full output reports a failure.
    states, info = solve.run(
        ("func", "Dfun"), func=ode.callback(True, is_time_first), full_output=True
    )
    if solve.tapes and states.size:
        rtol, atol, hmax, tcrit = (
            solve.constant(solve[x]) for x in ("rtol", "atol", "hmax", "tcrit")
        )
        rtol, atol = (_ODEINT_TOLERANCE if tol is None else tol for tol in (rtol, atol))
        times = solve.array("t")
        problem = Problem(
            guide.sign * times[0], solve.array("y0"), guide, bool(np.any(info["nje"][-1:])),
            float(np.min(rtol)), atol, hmax or np.inf,
            () if tcrit is None else guide.sign * np.ravel(tcrit),
            {"ml": solve["ml"], "mu": solve["mu"]},
        )  # fmt: skip
        solution = ode.solution(
            problem, np.asarray(raw(times), float), info["message"] not in ODEINT_SUCCESS
        )
        states = solve.attach(states, solution.change(..., times), solution.caveat)
    return (states, info) if solve["full_output"] else states

"""``quad``, by Leibniz's rule: the integral of the derivative, and the integrand at the limits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.callbacks import Solve, solver, tapes_of
from npgrad.sensitivity import Field, Local, Parameters
from npgrad.values import raw

_OPTIONS = "epsabs epsrel limit points weight wvar maxp1 limlst".split()


def _integral(f: Any, a: float, b: float, options: dict[str, Any]) -> tuple[float, bool, Any]:
    """The integral, whether it converged, and where the interval was divided."""
    value, _, info, *complaint = integrate.quad(f, a, b, full_output=1, **options)
    return value, not complaint, info["alist"][: info["last"]] if "alist" in info else ()


def _under_the_sign(solve: Solve, f: Any, parts: int, a: float, b: float) -> tuple[Any, str]:
    """An array with the derivatives of the integral between fixed limits, and a doubt."""
    parameters = Parameters(solve, solve.only_tape())

    def derivatives(x: Any) -> tuple[Any, Any]:
        local = Local(parameters, lambda: f(x))
        return np.concatenate([local.value, local.jacobians()[1].T.ravel()]), local.branch()

    field = Field(derivatives, parts, solve.calls // 2)
    at = functools.cache(lambda x: field(np.float64(x)).tolist())

    def entry(i: int, x: float) -> float:
        row = at(x)
        return row[i] if i < len(row) else 0.0  # That parameter was first read elsewhere.

    options = {name: solve.constant(solve[name]) for name in _OPTIONS}
    if options["weight"] is not None:
        options["points"] = None
    values = [_integral(functools.partial(entry, i), a, b, options) for i in range(parts)]
    doubt = "" if all(value[1] for value in values) else "is unreliable, since it did not converge"
    options["limit"] *= 4
    attempts = [options]
    breaks = [x for value in values for x in value[2] if min(a, b) < x < max(a, b)]
    if breaks and options["weight"] is None and np.isfinite(b - a):
        # What the integrand took many steps to find, its derivative could miss.
        attempts.insert(0, {**options, "points": breaks})
    slopes: list[float] = []
    while len(slopes) < parts * parameters.size:
        for attempt in attempts:
            slope, converged, _ = _integral(
                functools.partial(entry, parts + len(slopes)), a, b, attempt
            )
            if converged:
                break
        else:
            doubt = doubt or "is unreliable, since the integral of the derivative did not converge"
        slopes.append(slope)
    solve.only_tape()
    return parameters.change() @ np.reshape(slopes, (-1, parts)), doubt or field.doubt()


@solver("scipy.integrate", integrate.quad)
def quad(solve: Solve) -> Any:
    result = solve.run(("func",), hints=("points", "epsabs", "epsrel"))
    if not solve.tapes:
        return result
    a, b = (solve.array(name).reshape(()) for name in "ab")
    if solve["weight"] is not None:
        if solve["wvar"] is not None and tapes_of(solve.array("wvar")):
            solve.refuse("a tracked wvar=", "Write the weight into the integrand.")
        if tapes_of(a) or tapes_of(b):
            solve.refuse("weight= and a tracked limit", "Write the weight into the integrand.")
    is_complex = bool(solve["complex_func"])

    def f(x: Any) -> Any:
        y = solve.evaluate(solve["func"], x, *solve.args)
        return np.stack([y.real, y.imag]).ravel() if is_complex else np.real(y).ravel()

    change, doubt = _under_the_sign(solve, f, 1 + is_complex, float(raw(a)), float(raw(b)))
    for limit, sign in (a, -1), (b, 1):
        if tapes_of(limit) and np.isfinite(raw(limit)):
            change = change + sign * raw(f(np.float64(raw(limit)))) * limit
    change = change[0] + 1j * change[1] if is_complex else change
    return solve.attach(result[0], change, doubt), *result[1:]

"""``quad``, by Leibniz's rule: the integral of the derivative, and the integrand at the limits."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import integrate

from npgrad.core.values import raw
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.sensitivity import Field, Local, Parameters
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.integrate.integrals import Integrals

_OPTIONS = "epsabs epsrel limit points weight wvar maxp1 limlst".split()


def _under_the_sign(solve: Solve, f: Any, parts: int, a: float, b: float) -> tuple[Any, str]:
    """An array with the derivatives of the integral between fixed limits, and a doubt."""
    parameters = Parameters(solve, solve.only_tape())

    def derivatives(x: Any) -> tuple[Any, Local]:
        local = Local(parameters, lambda: f(x))
        return np.concatenate([local.value, local.jacobians()[1].T.ravel()]), local

    slopes, doubt = np.zeros((0, parts)), ""
    if a != b:
        options = {name: solve.constant(solve[name]) for name in _OPTIONS}
        field = Field(derivatives, solve.calls // 2)
        found, doubt = Integrals(field, parts, min(a, b), max(a, b), **options).run()
        slopes = np.sign(b - a) * np.reshape(found, (-1, parts))
    solve.only_tape()
    return parameters.change() @ slopes, doubt


def _at_limit(f: Any, limit: float, other: float) -> Any:
    """The integrand as it is just inside a limit, at which it may switch off."""
    value = raw(f(np.float64(limit)))
    return raw(f(np.nextafter(limit, other))) if np.isfinite(value).all() else value


def _reversed_sign() -> float:
    """Some versions of SciPy sort the limits of a complex integral, and forget to negate it."""
    return -np.sign(integrate.quad(lambda x: 1 + 0j, 1, 0, complex_func=True)[0].real)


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
    for limit, other, sign in (a, b, -1), (b, a, 1):
        if tapes_of(limit) and np.isfinite(raw(limit)):
            change = change + sign * _at_limit(f, float(raw(limit)), float(raw(other))) * limit
    if not is_complex:
        return solve.attach(result[0], change, doubt), *result[1:]
    change = (change[0] + 1j * change[1]) * (_reversed_sign() if raw(b) < raw(a) else 1.0)
    # Between equal limits SciPy returns a real 0.
    return solve.attach(complex(result[0]), change, doubt), *result[1:]

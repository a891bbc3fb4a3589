"""Rules for the Sylvester, Lyapunov and Riccati equations. Each solves an adjoint equation."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.linalg.matrices import adjoint
from npgrad.vjp_rules.scipy.linalg.tools import common, stacked


def _sylvester_vjp(g: Any, a: Any, b: Any, out: Any) -> Any:
    gq = sylvester(a.T, b.T, g)
    return -gq @ out.T, -out.T @ gq, gq


sylvester: Op = Op(
    "scipy.linalg.solve_sylvester",
    lambda a, b, q: linalg.solve_sylvester(*common(a, b, q)),
    joint=_sylvester_vjp,
    host_only=True,
)


@composite(linalg.solve_sylvester)
@stacked(2, 2, 2)
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    return sylvester(a, b, q)


def _lyapunov_vjp(g: Any, a: Any, out: Any) -> Any:
    ga, gb, gq = _sylvester_vjp(g, a, adjoint(a), out)
    return ga + adjoint(gb), gq


_lyapunov = Op(
    "scipy.linalg.solve_continuous_lyapunov",
    lambda a, q: linalg.solve_continuous_lyapunov(*common(a, q)),
    joint=_lyapunov_vjp,
    host_only=True,
)


@composite(linalg.solve_continuous_lyapunov)
@stacked(2, 2)
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    return _lyapunov(np.atleast_2d(a), np.atleast_2d(q))


def _run_stein(a: Any, q: Any, *, method: str | None, check: bool) -> Any:
    a, q = common(a, q)
    if check or np.isfinite(q).all():
        return linalg.solve_discrete_lyapunov(a, q, method)
    return np.full_like(q, np.nan)


def _stein_vjp(g: Any, a: Any, out: Any, method: str | None) -> Any:
    gq = _stein(a.T, g, method=method, check=False)
    return gq @ a.conj() @ out.T + (gq.T @ a @ out).conj(), gq


_stein: Op = Op(
    "scipy.linalg.solve_discrete_lyapunov", _run_stein, joint=_stein_vjp, host_only=True
)


@composite(linalg.solve_discrete_lyapunov)
@stacked(2, 2)
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Any:
    return _stein(a, q, method=method, check=True)


def _run_riccati(
    a: Any, b: Any, q: Any, r: Any, e: Any, s: Any, *, discrete: bool, given: Any, balanced: bool
) -> Any:
    solver = linalg.solve_discrete_are if discrete else linalg.solve_continuous_are
    return solver(a, b, q, r, e if given[0] else None, s if given[1] else None, balanced)


def _riccati_vjp(g: Any, a: Any, b: Any, r: Any, e: Any, s: Any, out: Any, discrete: bool) -> Any:
    """Solve the adjoint equation, which is a Lyapunov equation for the closed loop.

    The Riccati equation is stationary in the gain, so the gain counts as a constant. SciPy takes
    only Hermitian ``q`` and ``r``, and their gradients are Hermitian too.
    """
    a, b, r, e, s, x = (m.conj() for m in (a, b, r, e, s, out))
    if discrete:
        gain = np.linalg.solve(r + adjoint(b) @ x @ b, adjoint(b) @ x @ a + adjoint(s))
    else:
        gain = np.linalg.solve(r, adjoint(b) @ x @ e + adjoint(s))
    closed, inverse = a - b @ gain, np.linalg.inv(e)
    loop, source = inverse @ closed, inverse @ (g + adjoint(g)) @ adjoint(inverse) / 2
    if discrete:
        p = _stein(loop, source, method=None, check=False)
        ga, ge = 2 * x @ closed @ p, -2 * x @ e @ p
    else:
        p = sylvester(loop, adjoint(loop), -source)
        ga, ge = 2 * x @ e @ p, 2 * x @ closed @ p
    return ga, -ga @ adjoint(gain), p, gain @ p @ adjoint(gain), ge, -2 * p @ adjoint(gain)


_riccati = Op(
    "riccati", _run_riccati, label="a Riccati equation", joint=_riccati_vjp, host_only=True
)


def _riccati_solver(discrete: bool) -> Any:
    @stacked(2, 2, 2, 2, 2, 2)
    def solve_are(
        a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
    ) -> Any:
        a, b, q, r = map(np.atleast_2d, (a, b, q, r))
        given = e is not None, s is not None
        e = np.atleast_2d(e) if given[0] else np.eye(len(a), dtype=a.dtype)
        s = np.atleast_2d(s) if given[1] else np.zeros(b.shape, b.dtype)
        return _riccati(a, b, q, r, e, s, discrete=discrete, given=given, balanced=balanced)

    return solve_are


composite(linalg.solve_continuous_are)(_riccati_solver(discrete=False))
composite(linalg.solve_discrete_are)(_riccati_solver(discrete=True))

"""Solve the adjoint system of an iterative solver.

Differentiating the iterations themselves is wrong where they end early, as for a symmetric ``b``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import linalg

UNSOLVED = (
    "cannot be trusted: the solver did not converge. Raise its limit on the iterations, or "
    "precondition the system."
)
ADJOINT_UNSOLVED = (
    "cannot be trusted: the solver did not converge on the adjoint system, the transposed system "
    "that is solved for the derivative. Check that the matrix is not singular, then raise maxiter "
    "or precondition the system."
)
# Used if the call gave only an absolute tolerance, which suits only its own b.
_ADJOINT_RTOL = 1e-10
SETTINGS = "rtol", "maxiter", "restart", "shift", "inner_m", "outer_k", "m", "k", "truncate"
HERMITIAN = linalg.cg, linalg.minres
SOLVERS = [
    getattr(linalg, name)
    for name in "cg bicgstab gmres bicg cgs qmr tfqmr minres lgmres gcrotmk".split()
]


def _by_minres(a: Any, b: Any, **keywords: Any) -> tuple[Any, int]:
    """Run ``minres`` on a ``b`` of norm 1, and report failure if the system has no solution.

    SciPy's test is relative to the size of ``x``, so a huge ``x`` passes it with any residual. Only
    a second solve tells a singular matrix from one that is ill-conditioned.
    """

    def residual(x: Any) -> Any:
        return b - a @ x + keywords.get("shift", 0.0) * x

    x, info = linalg.minres(a, b, **keywords)
    rest = residual(x)
    size = np.linalg.norm(rest)
    if info or size**2 <= max(keywords["rtol"], np.finfo(x.dtype).eps):
        return x, info
    x = x + size * linalg.minres(a, rest / size, **keywords)[0]
    return x, int(not np.linalg.norm(residual(x)) < size / 2)


def solve_adjoint(func: Any, a: Any, b: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Solve for the cotangent ``b``, with the user's keywords that do not depend on their ``b``."""
    if not np.isfinite(b).all():
        return np.full(b.shape, np.nan, np.result_type(a.dtype, b)), np.intp(-1)
    # Some solvers test for a breakdown on an absolute scale, and a cotangent may be tiny.
    size = np.linalg.norm(b)
    if not size:
        return np.zeros(b.shape, np.result_type(a.dtype, b)), np.intp(0)
    keywords = {name: keywords[name] for name in keywords.keys() & {*SETTINGS, "M", "M1", "M2"}}
    keywords["rtol"] = keywords.get("rtol", 1e-5) or _ADJOINT_RTOL
    x, info = (_by_minres if func is linalg.minres else func)(a, b / size, **keywords)
    # BiCG-type solvers often break down on a basis vector, which is the cotangent for a row of a
    # Jacobian. Close to a breakdown they may even report success with a wrong solution.
    is_checked = info == 0 and func not in HERMITIAN
    if info < 0 or (
        is_checked
        and not np.linalg.norm(a @ x - b / size)
        <= 10 * keywords["rtol"] + 1e4 * np.finfo(x.dtype).eps
    ):
        x, info = linalg.gmres(a, b / size, rtol=keywords["rtol"], M=keywords.get("M"))
    return x * size, np.intp(info)

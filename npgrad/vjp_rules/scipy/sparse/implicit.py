"""Rules for iterative solvers whose ``LinearOperator`` depends on tracked values."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.primitive import Unlisted
from npgrad.dispatch import Op
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.sparse.adjoint import (
    ADJOINT_UNSOLVED,
    HERMITIAN,
    SETTINGS,
    SOLVERS,
    UNSOLVED,
    solve_adjoint,
)
from npgrad.vjp_rules.scipy.sparse.operators import Operator


class _System(NamedTuple):
    """A linear system as it was when it was solved. ``get`` returns its operator ``A``."""

    func: Any
    get: Callable[[], Any]
    settings: dict[str, Any]
    preconditioners: dict[str, Any]

    def solve(self, b: Any, transposed: bool) -> tuple[Any, Any]:
        a, given = self.get(), self.preconditioners
        if transposed:
            swapped = {"M": "M", "M1": "M2", "M2": "M1"}
            a, given = a.T, {swapped[name]: m.T for name, m in given.items()}
        return solve_adjoint(self.func, a, b, self.settings | given)


def _solved(b: Any, system: Unlisted[_System], transposed: bool) -> Any:
    x, info = _inverse(b, system=system, transposed=transposed)
    return warn_if_used(x, info != 0, ADJOINT_UNSOLVED)


_inverse: Op = Op(
    "operator_solve",
    lambda b, *, system, transposed: system.value.solve(b, transposed),
    lambda g, system, transposed: _solved(g[0], system, not transposed),
    label="an iterative solve",
    multiple=True,
    host_only=True,
)
# The step that would remove a residual. Only its derivative is used, so its value is left at 0.
_correction = Op(
    "operator_correction",
    lambda residual, *, system: np.zeros_like(residual),
    lambda g, system: _solved(g, system, True),
    label="an iterative solve",
    host_only=True,
)


@solver("scipy.sparse.linalg", *SOLVERS)
def _implicit(solve: Solve) -> tuple[Any, int]:
    """Differentiate a solve by recording the correction ``x + A^-1 (b - A x)``.

    With ``A^-1`` as a constant, each correction makes one more order of derivatives right. So one
    is recorded for each level of nested transforms.
    """
    names = inspect.signature(solve.func).parameters.keys()
    a, shift = Operator(solve["A"]), solve.array("shift") if "shift" in names else None
    given: list[str] = [
        name for name in ("M", "M1", "M2") if name in names and solve[name] is not None
    ]
    preconditioners = {name: Operator(solve[name]) for name in given}
    plain = {name: m.plain for name, m in preconditioners.items()}
    solve.args = ()
    value, info = solve.run(("callback",), hints=("x0", "rtol", "atol"), A=a.plain, **plain)
    b = solve.array("b").ravel()

    def residual(x: Any) -> Any:
        r = b - a(x) if shift is None else b - a(x) + shift * x
        return r.astype(value.dtype)

    first = residual(value)
    if not tapes_of(first):
        return value, info
    get = a.as_system(value.dtype, solve.func in HERMITIAN)
    settings = {name: solve.constant(solve[name]) for name in SETTINGS if name in names}
    kept = {name: m.as_preconditioner(value.dtype) for name, m in preconditioners.items()}
    kept = {} if None in kept.values() else kept
    system = Unlisted(_System(solve.func, get, settings, kept))
    x = value + _correction(first, system=system)
    if a.is_differentiated or tapes_of(shift):
        for _ in tapes_of(first)[1:]:
            x = x + _correction(residual(x), system=system)
    return solve.attach(value, x, UNSOLVED if info else ""), info

"""The rule of ``nquad``, ``dblquad`` and ``tplquad``, which differentiates nested ``quad`` calls.

SciPy's own nesting stores the largest error estimate so far. That adds a side effect and a switch
to every outer integrand, which makes the derivative up to a hundred times as slow.
"""

from __future__ import annotations

from typing import Any

from scipy import integrate

from npgrad.core.wrapper import Wrapper
from npgrad.numpy_api.rule_support import call_library
from npgrad.solver_support.callbacks import Solve, solver
from npgrad.solver_support.operation import cannot_be_replayed
from npgrad.vjp_rules.scipy.integrate import quadrature  # noqa: F401 - it registers quad.


class _Nested(Wrapper):
    """The integral of ``f`` over its first variables, as a function of its remaining arguments."""

    def __init__(self, f: Any, ranges: list[Any], options: list[Any]) -> None:
        self._f, self._ranges, self._options = f, ranges, options

    def __call__(self, *args: Any) -> Any:
        *inner_ranges, limits = self._ranges
        *inner_options, options = self._options
        low, high = call_library(limits, *args) if callable(limits) else limits
        options = dict(call_library(options, *args) if callable(options) else options)
        if "points" in options:
            options["points"] = [x for x in options["points"] if low <= x <= high]
        f = _Nested(self._f, inner_ranges, inner_options) if inner_ranges else self._f
        return call_library(integrate.quad, f, low, high, args=args, **options)[0]

    def _reachable(self) -> tuple[Any, ...]:
        return self._f, self._ranges, self._options


@solver("scipy.integrate", integrate.nquad)
def nquad(solve: Solve) -> Any:
    cannot_be_replayed("computes a multiple integral; compute that outside the compiled function")
    result = solve.run(("func", "ranges", "opts"))
    if not solve.tapes:
        return result
    ranges, options = list(solve["ranges"]), solve["opts"] or {}
    options = [options] * len(ranges) if isinstance(options, dict) else list(options)
    change = _Nested(solve["func"], ranges, options)(*(solve["args"] or ()))
    return solve.attach(result[0], change), *result[1:]

"""The first derivatives of many regular roots, from the compiled derivatives of their callback.

This speeds up a model that solves the same small equations for each of its data points.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.attempts import attempted
from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.deferred import Batch, Method, deferred
from npgrad.solver_support.recorded import Recorded
from npgrad.solver_support.samples import Samples
from npgrad.vjp_rules.scipy.optimize.implicit import EXACT, SETTLED, condition, root_change

MAX_UNKNOWNS = 16
MAX_CONDITION = 1e8


class _Root(NamedTuple):
    x: Any
    guess: Any  # The initial guess or the bracket.


def _newton(batch: Batch, owners: Any, x: Any) -> tuple[Any, Any]:
    """Return the Newton steps, and the roots' derivatives with axes (root, parameter, unknown)."""
    values, derivatives = batch.push(owners, x, in_point=True)
    derivatives = derivatives.reshape(len(x), -1, x[0].size)
    matrices = derivatives[:, batch.size :]
    if x[0].size == 1:
        inverses = 1 / matrices
    else:
        inverses = np.linalg.inv(matrices)
        inverses[~(condition(matrices, inverses) < MAX_CONDITION)] = np.nan
    steps = (values.reshape(len(x), 1, -1) @ inverses)[:, 0]
    return steps, -derivatives[:, : batch.size] @ inverses


def _together(batch: Batch) -> Any:
    x = np.array([job.problem.x for job in batch.jobs])
    steps, derivatives = _newton(batch, np.arange(len(x)), x)
    sizes = np.abs(x).reshape(steps.shape)
    if (rows := np.flatnonzero(~(np.abs(steps) <= EXACT * sizes).all(axis=1))).size:
        # An inexact root is accepted if its Newton step is small and hardly changes the
        # derivatives.
        after = _newton(batch, rows, x[rows] - steps[rows].reshape(x[rows].shape))[1]
        allowed = SETTLED * np.abs(after).max(axis=2, keepdims=True)
        is_near = np.abs(steps[rows]).max(axis=1) <= SETTLED * sizes[rows].max(axis=1)
        is_settled = is_near & (np.abs(after - derivatives[rows]) <= allowed).all(axis=(1, 2))
        derivatives[rows] = np.where(is_settled[:, None, None], after, np.nan)
    return derivatives.reshape(len(x), batch.size, *x.shape[1:])


def _by_general_rule(solve: Solve, recorded: Recorded, root: _Root) -> tuple[Any, str]:
    def residual(x: Any) -> Any:
        samples = Samples(
            [(recorded.branches[0], np.zeros(1, int))], [np.asarray(raw(x))[None]], root.x.size
        )
        return samples.tracked([as_array(x)[None]])[0]

    return root_change(solve, residual, root.x, True, root.guess)


_METHOD = Method(_together, _by_general_rule)


def _branch_around(recorded: Recorded, x: Any) -> Branch | None:
    """Return the branch that the callback takes at the exact root, or ``None`` if unsure."""
    branch = recorded.branches[-1]
    if len(recorded.branches) == 1 and not branch.body.has_guards:
        return branch
    if x.size > 1 or not x.any():
        return None
    sides = [x * (1 - SETTLED), x * (1 + SETTLED)]
    kind = float if branch.body.signature == (float,) else lambda side: side
    (left, below), (right, above) = [recorded.at(kind(side)) for side in sides]
    return left if left is right and np.all(np.sign(below) == -np.sign(above)) else None


def regular_root(solve: Solve, recorded: Recorded, root: Any, guess: Any) -> Any:
    """Return the root with a deferred derivative, or ``None`` to leave it to the general rule."""
    x = np.array(root)
    if len(solve.tapes) > 1 or not recorded.is_pure or x.dtype != float or x.size > MAX_UNKNOWNS:
        return None
    branch = attempted(lambda: _branch_around(recorded, x))
    solve.include(recorded)
    if branch is None or not branch.body.is_regular:
        return None
    graph = branch.body.graph
    if graph.inputs[-1].shape != x.shape or [math.prod(y.shape) for y in graph.outputs] != [x.size]:
        return None
    is_plain_bracket = type(guess) is tuple and {int, float}.issuperset(map(type, guess))
    guess = guess if is_plain_bracket else np.array(solve.constant(guess, matters=False))
    return deferred(solve, _METHOD, branch, root, _Root(x, guess))

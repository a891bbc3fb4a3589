"""The first derivative of a regular root, from the compiled slopes of a recorded callback.

It serves a model that solves the same small equations for each of its data points.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.attempts import attempted
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.recorded import Recorded
from npgrad.solver_support.samples import Unknowns
from npgrad.vjp_rules.scipy.optimize.implicit import SETTLED, condition

MAX_UNKNOWNS, MAX_PARAMETERS = 16, 64
MAX_CONDITION = 1e8
EXACT = 1e-14  # A relative step of Newton's method that is only rounding.


def _newton(branch: Branch, unknowns: Unknowns, x: Any) -> tuple[Any, Any]:
    """Return Newton's step from a point, and the slopes of the root as (parameter, unknown)."""
    count, directions = unknowns.size, np.eye(unknowns.size + x.size)
    tangents = unknowns.tangents(branch, directions)
    tangents[len(branch.data)] = directions[:, count:].reshape(-1, *x.shape)
    value, slopes = branch.body.push(branch.data, [x[None]], tangents)
    slopes = slopes.reshape(len(directions), x.size)
    if x.size == 1:
        inverse = 1 / slopes[count:]
    else:
        inverse = np.linalg.inv(slopes[count:])
        if not condition(slopes[count:], inverse) < MAX_CONDITION:
            inverse *= np.nan
    return (value.ravel() @ inverse).reshape(x.shape), -slopes[:count] @ inverse


def _branch(recorded: Recorded, x: Any) -> Branch:
    """Return the branch at a point, given in the type in which the solver has passed it."""
    is_float = recorded.branches[-1].body.signature == (float,)
    return recorded.at(float(x) if is_float else x[()])[0]


def _change(recorded: Recorded, x: Any) -> Any:
    """Return a value with the root's derivative, or ``None`` to leave it to the general rule."""
    branch, unknowns = _branch(recorded, x), Unknowns()
    if branch.tree is not None or not branch.body.is_regular or not unknowns.slots(branch):
        return None
    if unknowns.size > MAX_PARAMETERS or branch.body.graph.outputs[0].dtype != x.dtype:
        return None
    step, slopes = _newton(branch, unknowns, x)
    if not (np.abs(step) <= EXACT * np.abs(x)).all():
        # The root is inexact. One step must be small, and keep both the branch and the slopes.
        x, before = x - step, slopes
        if not np.abs(step).max() <= SETTLED * np.abs(x).max():
            return None
        if _branch(recorded, x) is not branch:
            return None
        slopes = _newton(branch, unknowns, x)[1]
        if not (np.abs(slopes - before) <= SETTLED * np.abs(slopes).max(axis=1)[:, None]).all():
            return None
    if not np.isfinite(slopes).all():
        return None
    return unknowns.vector() @ (slopes if x.ndim else slopes[:, 0])


def regular_root(solve: Solve, recorded: Recorded, root: Any) -> Any:
    """Return the root with its derivative, or ``None`` if it needs a closer look."""
    x = np.asarray(root)
    if len(solve.tapes) > 1 or not recorded.is_pure or x.dtype != float or x.size > MAX_UNKNOWNS:
        return None
    with np.errstate(all="ignore"):
        change = attempted(lambda: _change(recorded, x))
    solve.include(recorded)
    return None if change is None or len(solve.tapes) > 1 else solve.attach(root, change)

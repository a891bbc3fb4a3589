"""Reading the bounds, constraints and matrices that SciPy's optimisers take."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

from npgrad.core.operands import as_array
from npgrad.core.values import on_host
from npgrad.dispatch import to_host
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.solver_support.callbacks import Solve, holds_tracked
from npgrad.vjp_rules.scipy.sparse.entries import converted

_OBJECTS = optimize.Bounds, optimize.LinearConstraint, optimize.NonlinearConstraint


class Constraint(NamedTuple):
    """The constraint ``low <= function(x) <= high``. All three terms may be tracked."""

    function: Callable[[Any], Any]
    low: Any
    high: Any
    matrix: Any = None  # The plain Jacobian, if it is known to be constant.


def plain(solve: Solve, given: Any) -> Any:
    """Return an argument with its tracked values made plain, also inside bounds and constraints."""
    if not isinstance(given, _OBJECTS):
        return solve.constant(_unpacked(given))
    given = copy.copy(given)
    vars(given).update(
        {key: solve.wrap_callbacks(plain(solve, x)) for key, x in vars(given).items()}
    )
    return given


def _unpacked(given: Any) -> Any:
    """Convert an object array, which may hold both ``None`` and tracked values, to nested lists."""
    return given.tolist() if type(given) is np.ndarray and given.dtype == object else given


def listed(given: Any) -> Any:
    """Convert an iterator to a list, so that it can be read twice. Leave other values alone."""
    return call_library(list, given) if isinstance(given, Iterator) else given


def numbers(given: Any) -> Any:
    """Convert to a float64 array that stays tracked, with NaN in place of ``None``."""
    given = _unpacked(given)
    if not holds_tracked(given):
        return np.array(given, float)
    return to_host(as_array(tracked_contents(_without_none(given)))).astype(np.float64)


def _without_none(given: Any) -> Any:
    if type(given) in (list, tuple):
        return [_without_none(_unpacked(item)) for item in given]
    return np.nan if given is None else given


def matrix_of(given: Any) -> Any:
    """Convert to a dense or a CSR matrix that stays tracked."""
    return converted(given, "csr") if sparse.issparse(given) else np.atleast_2d(numbers(given))


def product(left: Any, right: Any) -> Any:
    """Return ``left @ right``, where one of the two may be sparse."""
    return call_library(operator.matmul, left, right)


def limits(low: Any, high: Any, size: int) -> tuple[Any, Any]:
    """Return lower and upper limits as two vectors, which are infinite where there is no limit."""
    pair = []
    for given, default in (low, -np.inf), (high, np.inf):
        x = np.broadcast_to(np.ravel(numbers(given)), size)
        pair.append(np.where(np.isnan(on_host(x)), default, x))
    return pair[0], pair[1]


def from_sides(bounds: Any, size: int) -> tuple[Any, Any]:
    """Return the ``limits`` given by a ``Bounds``, or by a pair ``(lower, upper)``."""
    low, high = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
    return limits(low, high, size)


def from_pairs(bounds: Any, size: int) -> tuple[Any, Any]:
    """Return the ``limits`` given by a ``Bounds``, by one pair for each unknown, or by ``None``."""
    if bounds is None:
        return limits(None, None, size)
    if isinstance(bounds, optimize.Bounds):
        return from_sides(bounds, size)
    bounds = _unpacked(bounds)
    if isinstance(tracked_contents(bounds), np.ndarray) or hasattr(bounds, "ndim"):
        return from_sides(numbers(bounds).reshape(-1, 2).T, size)
    low, high = (
        [_scalar(x) for x in side] for side in zip(*map(tracked_contents, bounds), strict=True)
    )
    return limits(low, high, size)


def _scalar(x: Any) -> Any:
    return tracked_contents(x).reshape(()) if getattr(x, "ndim", 0) else x


def each_constraint(given: Any) -> list[Any]:
    """Return the ``constraints`` of ``minimize`` as a list. A single one may be given bare."""
    if isinstance(given, (dict, *_OBJECTS)):
        return [given]
    return [] if given is None else list(given)


def plain_constraints(solve: Solve, given: Any) -> Any:
    """Return the ``constraints`` of ``minimize`` with plain data and wrapped functions."""
    # SciPy only passes "args" on to the functions, so they stay tracked.
    if isinstance(given, dict):
        return {
            key: tracked_contents(x) if key == "args" else solve.wrap_callbacks(x)
            for key, x in given.items()
        }
    if given is None or isinstance(given, _OBJECTS):
        return plain(solve, given)
    return [plain_constraints(solve, each) for each in given]


def constraint_of(solve: Solve, given: Any) -> Constraint:
    """Convert one of the ``constraints`` of ``minimize`` to a tracked ``Constraint``."""
    if isinstance(given, optimize.LinearConstraint):
        a = matrix_of(given.A)
        matrix = solve.constant(a)
        matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
        return Constraint(lambda x: product(a, x), given.lb, given.ub, matrix)
    if isinstance(given, dict):
        f, args = given["fun"], tuple(tracked_contents(given.get("args", ())))
        low, high = 0.0, 0.0 if given["type"].lower() == "eq" else np.inf
    else:
        f, args, low, high = given.fun, (), given.lb, given.ub
    return from_function(solve, f, args, low, high)


def from_function(solve: Solve, f: Any, args: Any, low: Any, high: Any) -> Constraint:
    """Return the constraint ``low <= f(x, *args) <= high``."""
    return Constraint(lambda x: np.ravel(solve.evaluate(f, x.copy(), *args)), low, high)

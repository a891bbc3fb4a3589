"""Records each place where captured code finds a differentiated value exactly equal to another."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from npgrad.autodiff.branch_bytecode import lead_to_the_same
from npgrad.autodiff.ties import NORMS, Kind, Tie
from npgrad.capture.array_likes import as_numbers, is_other_array
from npgrad.capture.call_hooks import choose_by_type, choose_for
from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import owner_of_module
from npgrad.capture.shadow_buffers import INERT, resolve
from npgrad.core.levels import Tracker
from npgrad.core.operands import as_array
from npgrad.core.tape import Node
from npgrad.core.values import SCALAR_TYPES, Value, is_array, is_differentiated, nodes_of, raw
from npgrad.errors import LIBRARY_FOLDERS, site_in
from npgrad.numpy_api.methods import Surface
from npgrad.numpy_api.rule_support import may_need_derivative

_OPERAND_NAMES = ("x", "a", "a1", "b", "a2")
_EQUALITIES = (Kind.EQUAL, Kind.ZERO, Kind.ONE)
_MAGNITUDES = {
    "np.absolute", "operator.abs", "np.sqrt", "math.sqrt", "np.hypot", "math.hypot", "np.square",
    "output",  # A compiled function may have returned any of them.
    *NORMS,
}  # fmt: skip
_MAX_TOLERANCE = 1e-6
_REAL_NUMBERS = (int, float, np.float64, np.float32)
_RECENT = 4  # How many ties to search for a mask, which is reduced soon after it is made.


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0]):
        frame = frame.f_back
    return frame


def _note(kind: Kind, a: Any, b: Any, where: Any, mask: Any = None, equal: bool = True) -> None:
    if context.capture is None:
        return
    if not (where.any() if np.ndim(where) else where):
        if context.capture.ties and not np.ndim(where):
            _dismiss_conjuncts(outcome=not equal)
        return
    frame = _users_frame()
    if str(frame.f_globals.get("__name__")).startswith("numpy.testing"):
        return
    branch, returned = (frame.f_code, frame.f_lasti), list[Any]()
    # Only a function that has an array in scope can be expected to use it. A function of the norm
    # alone may return a coefficient, which its caller applies to the vector.
    if kind is Kind.TOLERANCE and any(is_array(raw(x)) for x in frame.f_locals.values()):
        returned = context.capture.pending_returns.setdefault(frame, [])
    while frame.f_back and owner_of_module(frame.f_globals.get("__name__")) != "entered":
        frame = frame.f_back
    tie = Tie(kind, nodes_of(a), nodes_of(b), where, site_in(frame), branch, mask, equal, returned)
    context.capture.ties.append(tie)


def returning(result: Any) -> Any:
    """Record what a function returns, if it has compared a tracked zero with a tolerance."""
    if context.capture is not None and context.capture.pending_returns:
        returned = context.capture.pending_returns.pop(_users_frame(), None)
        if returned is not None:
            items = result if type(result) in (list, tuple) else [result]
            parts = [resolve(item, depth=0) for item in items]
            if all(map(_is_inexact, parts)):
                are_coefficients = type(result) is tuple and not any(map(np.ndim, parts))
                returned += [(x, nodes_of(x)) for x in parts if not are_coefficients]
    return result


def _is_inexact(x: Any) -> bool:
    is_plain = type(x) is np.ndarray or type(x) in SCALAR_TYPES
    return (is_plain or isinstance(x, Value)) and np.result_type(raw(x)).kind in "fc"


def _dismiss_conjuncts(outcome: bool) -> None:
    """Drop ties that decide nothing, like that of ``a`` in ``a == 0 and b == 0`` if ``b != 0``."""
    ties, frame = running_session().ties, _users_frame()
    while ties and ties[-1].branch[0] is frame.f_code and ties[-1].kind in _EQUALITIES:
        untied = ties[-1].branch[1], not ties[-1].mask_means_equal
        if not lead_to_the_same(frame.f_code, untied, (frame.f_lasti, outcome)):
            return
        ties.pop()


def _operand(x: Any) -> Any:
    """Return one side of a comparison as a number or an array, or ``None`` if it is neither."""
    if is_other_array(x):
        return None  # Its own code compares its numbers, with hooks.
    x = as_numbers(x)
    if isinstance(x, Value) or type(x) in SCALAR_TYPES:
        return x
    if isinstance(x, np.ndarray | list | tuple):
        leaves = [x] if isinstance(x, np.ndarray) else list(map(_operand, x))
        if all(leaf is not None and np.result_type(raw(leaf)).kind in "fibcu" for leaf in leaves):
            return as_array(x) if len({np.shape(leaf) for leaf in leaves}) == 1 else None
    return None


def note_equal(a: Any, b: Any, mask: Any = None, equal: bool = True, whole: bool = False) -> None:
    """Record a tie where ``a == b``. With ``whole``, do so only if all elements are equal.

    ``mask`` is the result that the code got, and ``equal`` says whether True in it means equal.
    """
    a, b = _operand(a), _operand(b)
    if a is b or a is None or b is None:
        return
    if not (is_differentiated(a) or is_differentiated(b)):
        if context.trace is not None:
            context.trace.note_equality_test(a, b, whole)
        return
    if not is_differentiated(a):
        a, b = b, a
    if isinstance(b, float | np.floating) and math.isinf(b):
        return  # The neighbours of an infinite value are infinite too.
    where = a == b
    if whole and not np.all(where):
        return
    is_zero = type(b) in SCALAR_TYPES and b == 0
    is_zero = is_zero or (type(b) is np.ndarray and not b.any())
    is_one = type(b) in SCALAR_TYPES and b == 1
    _note(Kind.ZERO if is_zero else Kind.ONE if is_one else Kind.EQUAL, a, b, where, mask, equal)


def compare(name: str, a: Any, b: Any) -> Any:
    """Record any tie in a comparison. Return its result if that was computed, or else ``None``."""
    if name in ("eq", "ne"):
        result = getattr(operator, name)(a, b)
        note_equal(a, b, result, equal=name == "eq")
        return result
    is_first = isinstance(a, Value)
    x, bound = (a, b) if is_first else (b, a)
    if type(bound) not in _REAL_NUMBERS or not 0 <= bound <= _MAX_TOLERANCE:
        return None
    if type(raw(x)) in SCALAR_TYPES:
        may_tie = abs(raw(x)) <= bound
    else:  # Searching an array for zeros is costly, so only magnitudes are searched.
        may_tie = bound == 0 and any(map(_is_magnitude, nodes_of(x)))
    if not (may_tie and is_differentiated(x)):
        return None
    if bound > 0:
        _note(Kind.TOLERANCE, x, 0, x == 0)
    # Otherwise 0 takes the same branch as values above it.
    elif is_first == (name in ("gt", "le")):
        result = getattr(operator, name)(a, b)
        _note(Kind.LEAST, x, 0, x == 0, result, equal=name in ("le", "ge"))
        return result
    return None


def _is_magnitude(node: Tracker) -> bool:
    return isinstance(node, Node) and node.op is not None and node.op.name in _MAGNITUDES


def note_zeros(x: Any) -> None:
    """Record the zeros of ``x`` as ties, since its elements are about to be used as booleans."""
    if may_need_derivative(x):
        note_equal(x, 0, equal=False)


def _watch(*functions: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register ``note(result, *args)`` to run after each captured call of these functions."""

    def decorate(note: Callable[..., None]) -> Callable[..., None]:
        def call_and_note(chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = chosen(*args, **kwargs)
            operands = *args, *[kwargs[name] for name in _OPERAND_NAMES if name in kwargs]
            if operands and "out" not in kwargs:
                note(result, *operands)
            return result

        @choose_for(*functions)
        def choose(f: Any, args: tuple[Any, ...]) -> Any:
            chosen = choose_by_type(f, args)
            is_plain = INERT.issuperset(map(type, args))
            return chosen if is_plain else functools.partial(call_and_note, chosen)

        return note

    return decorate


@_watch(np.equal, np.isclose)
def _elementwise_equal(result: Any, a: Any, b: Any = None, *rest: Any) -> None:
    note_equal(a, b, result)


@_watch(np.not_equal)
def _elementwise_unequal(result: Any, a: Any, b: Any = None, *rest: Any) -> None:
    note_equal(a, b, result, equal=False)


@_watch(np.array_equal, np.array_equiv, np.allclose, math.isclose, cmath.isclose)
def _all_equal(result: Any, a: Any, b: Any = None, *rest: Any) -> None:
    sides = _operand(a), _operand(b)
    if any(map(is_differentiated, sides)) and result:
        note_equal(a, b, whole=True)


@_watch(
    np.nonzero,
    np.count_nonzero,
    np.flatnonzero,
    np.argwhere,
    np.logical_not,
    np.where,
    Surface.nonzero,
)
def _truth_of_each(result: Any, x: Any, *rest: Any) -> None:
    note_zeros(resolve(x, depth=0))


def _reduced(x: Any, is_all: bool) -> None:
    x = resolve(x, depth=0)
    if may_need_derivative(x):
        note_equal(x, 0, whole=not is_all)
    elif context.capture is not None:
        # all(a == b) and any(a != b) depend on a tie only if all the elements are equal.
        ties = context.capture.ties
        for i in range(len(ties))[: -_RECENT - 1 : -1]:
            if ties[i].mask is x and ties[i].mask_means_equal == is_all:
                if not np.all(ties[i].where):
                    del ties[i]


@_watch(np.all, Surface.all)
def _all(result: Any, x: Any, *axis: Any) -> None:
    if not np.ndim(result):
        _reduced(x, is_all=True)


@_watch(np.any, Surface.any)
def _any(result: Any, x: Any, *axis: Any) -> None:
    if not np.ndim(result):
        _reduced(x, is_all=False)


def note_builtin_reduction(f: Any, x: Any) -> None:
    """Record the ties for Python's own ``all`` or ``any`` of an array."""
    if isinstance(x, Value | np.ndarray):
        _reduced(x, is_all=f is all)


@_watch(
    np.nan_to_num, np.isnan, np.isinf, np.isfinite, math.isnan, math.isinf, math.isfinite,
    np.nansum, np.nanmean, np.nanprod, np.nancumsum, np.nanstd, np.nanvar,
)  # fmt: skip
def _replaces_nan(result: Any, x: Any, *rest: Any) -> None:
    if is_differentiated(x := resolve(x, depth=0)):
        _note(Kind.NOT_FINITE, x, 0, ~np.isfinite(x))

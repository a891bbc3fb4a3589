"""Rules for ``np.polynomial``'s arithmetic, which drops trailing zeros around each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import polynomial
from numpy.polynomial import polyutils

from npgrad.core.operands import as_array
from npgrad.errors import function_name
from npgrad.numpy_api.define import constant_call
from npgrad.numpy_api.rule_support import call_library
from npgrad.vjp_rules.shortcuts import any_differentiated, detour, follow, value_of
from npgrad.vjp_rules.trimmed_polynomials import (
    is_shortened,
    keeping_zeros,
    keeps_zeros,
    leading_zeros,
    shortened,
    whole,
)

_BASES = {
    "poly": polynomial.polynomial,
    "cheb": polynomial.chebyshev,
    "leg": polynomial.legendre,
    "lag": polynomial.laguerre,
    "herm": polynomial.hermite,
    "herme": polynomial.hermite_e,
}


def _restored(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return [whole(x, "back") for x in args], {name: whole(x, "back") for name, x in kwargs.items()}


def _on_whole(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    longer, keywords = _restored(args, kwargs)
    return follow(func, *longer, **keywords)


def _lengthened(func: Any, c: Any, *args: Any, **kwargs: Any) -> Any:
    """Call ``func`` on two coefficients or more, since it returns early for a single zero."""
    c = np.atleast_1d(as_array(whole(c, "back")))
    if c.shape != (1,):
        return follow(func, c, *args, **kwargs)
    return follow(func, np.append(c, np.zeros(1, c.dtype)), *args, **kwargs)[:-1]


def _line(func: Any, off: Any, scl: Any) -> Any:
    return np.stack([off * func(1, 0)[0] + scl * func(0, 1)[0], scl * func(0, 1)[1]])


def _divide(func: Any, c1: Any, c2: Any) -> Any:
    """Divide by the trimmed divisor, since the quotient is not smooth where its degree changes."""
    divisor = np.atleast_1d(as_array(c2))
    divisor = shortened(divisor, len(divisor) - leading_zeros(divisor[::-1]), "back")
    return follow(func, whole(c1, "back"), divisor)


def _with_numpys_length(func: Any, compute: Callable[..., Any], nested: bool = False) -> None:
    """Register ``compute``, which keeps all coefficients, and trim its result as ``func`` does.

    With ``nested``, it also replaces the calls that NumPy's own polynomial code makes.
    """

    def lengths(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        return np.array([c.shape[-1] for c in (result if type(result) is tuple else [result])])

    plain_lengths = constant_call(lengths, label=function_name(func))

    def handler(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keeps_zeros():
            return compute(func, *args, **kwargs)
        wanted = plain_lengths(*args, **kwargs)
        with keeping_zeros():
            full = compute(func, *args, **kwargs)
        if type(full) is tuple:
            return tuple(shortened(c, int(n), "back") for c, n in zip(full, wanted, strict=True))
        return shortened(full, int(wanted[0]), "back")

    detour(func, handler, lambda *args: (nested or not keeps_zeros()) and any_differentiated(args))


def _trimseq(func: Any, seq: Any) -> Any:
    if keeps_zeros():
        return seq
    full = as_array(whole(seq, "back"))
    return shortened(full, len(full) - leading_zeros(full[::-1]), "back")


def _trimcoef(func: Any, c: Any, tol: Any = 0) -> Any:
    """Trim coefficients. With a positive ``tol``, those dropped have no derivative to keep."""
    with keeping_zeros():
        kept = value_of(func, c, tol)
        (full,) = follow(polyutils.as_series, [whole(c, "back")])
    return kept if tol else shortened(full, len(kept), "back")


def _as_series(func: Any, alist: Any, trim: bool = True) -> Any:
    """Keep dropped coefficients through ``as_series``, with which the classes copy theirs."""
    copies = follow(func, [whole(c, "back") for c in alist], trim=False)
    if trim:
        return [_trimseq(func, c) for c in copies]
    return [shortened(c, np.size(given), "back") for c, given in zip(copies, alist, strict=True)]


def _negated(func: Any, self: Any) -> Any:
    coef = shortened(-whole(self.coef, "back"), len(self.coef), "back")
    return call_library(type(self), coef, self.domain, self.window, self.symbol)


def _any_shortened(*args: Any) -> bool:
    return any(map(is_shortened, args))


detour(polynomial.Polynomial.__neg__, _negated, lambda self: is_shortened(self.coef))
detour(polyutils.trimseq, _trimseq)
detour(polyutils.trimcoef, _trimcoef)
detour(
    polyutils.as_series,
    _as_series,
    lambda *args: any(type(x) in (list, tuple) and _any_shortened(*x) for x in args),
)
for _prefix, _module in _BASES.items():
    _conversions = [] if _prefix == "poly" else [f"{_prefix}2poly", f"poly2{_prefix}"]
    for _name in [*(_prefix + verb for verb in ("add", "sub", "mul", "pow", "der")), *_conversions]:
        _with_numpys_length(getattr(_module, _name), _on_whole)
    _with_numpys_length(getattr(_module, f"{_prefix}div"), _divide)
    _with_numpys_length(getattr(_module, f"{_prefix}int"), _lengthened)
    _with_numpys_length(getattr(_module, f"{_prefix}mulx"), _lengthened, nested=True)
    _with_numpys_length(getattr(_module, f"{_prefix}line"), _line, nested=True)
    detour(getattr(_module, f"{_prefix}val"), _on_whole, _any_shortened)

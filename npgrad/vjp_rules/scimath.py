"""Rules for ``np.lib.scimath``, whose functions turn complex outside their real domain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import scimath

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite


def _negative(x: Any) -> Any:
    return x < 0


def _beyond_one(x: Any) -> Any:
    return np.abs(x) > 1


def _complex_if(outside: Callable[[Any], Any], x: Any) -> Any:
    """Cast ``x`` to complex if any element is outside the domain. This has to branch on values."""
    x = as_array(x)
    if x.dtype.kind == "c" or not np.any(outside(x)):
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbBhH" else np.complex128)


def _define(func: Any, ufunc: np.ufunc, outside: Callable[[Any], Any]) -> None:
    composite(func)(lambda x: ufunc(_complex_if(outside, x)))


_define(scimath.sqrt, np.sqrt, _negative)
_define(scimath.log, np.log, _negative)
_define(scimath.log2, np.log2, _negative)
_define(scimath.log10, np.log10, _negative)
_define(scimath.arccos, np.arccos, _beyond_one)
_define(scimath.arcsin, np.arcsin, _beyond_one)
_define(scimath.arctanh, np.arctanh, _beyond_one)


@composite(scimath.logn)
def logn(n: Any, x: Any) -> Any:
    return np.log(_complex_if(_negative, x)) / np.log(_complex_if(_negative, n))


@composite(scimath.power)
def power(x: Any, p: Any) -> Any:
    p = as_array(p)
    if p.dtype.kind == "i" and np.any(p < 0):
        p = p * 1.0
    return np.power(_complex_if(_negative, x), p)

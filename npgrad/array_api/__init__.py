"""The Python array API standard, 2025.12, with its ``linalg`` and ``fft`` extensions.

This is the namespace that ``Array.__array_namespace__()`` returns, so code that is written for the
standard can be differentiated. Each function calls NumPy's, and has the same derivative.

The functions accept `npgrad.Array` objects and ndarrays, and return `npgrad.Array` objects, with a
0-d array in place of a scalar. Inside a transform such as `npgrad.grad`, they return what NumPy's
functions would, so masks and indices are ndarrays there.

Examples
--------
>>> import npgrad
>>> import npgrad.array_api as xp
>>> x = npgrad.asarray([3.0, 4.0], requires_grad=True)
>>> xp.linalg.vector_norm(x).backward()
>>> x.grad
Array([0.6, 0.8])
"""

# ruff: noqa: F401, I001
# fmt: off
import numpy as _np
from npgrad.core.pickle_names import publish as _publish
from numpy import (
    bool, complex64, complex128, e, float32, float64, inf, int8, int16, int32, int64, nan, newaxis,
    pi, uint8, uint16, uint32, uint64,
)

from npgrad.array_api import fft, linalg, special
from npgrad.array_api._creation import (
    arange, asarray, empty, empty_like, eye, from_dlpack, full, full_like, linspace, meshgrid, ones,
    ones_like, tril, triu, zeros, zeros_like,
)
from npgrad.array_api._dtypes import (
    __array_namespace_info__, astype, can_cast, finfo, iinfo, isdtype, result_type,
)
from npgrad.array_api._elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign,
    cos, cosh, divide, equal, exp, expm1, floor, floor_divide, greater, greater_equal, hypot, imag,
    isfinite, isinf, isnan, less, less_equal, log, log10, log1p, log2, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter,
    not_equal, positive, pow, real, reciprocal, remainder, round, sign, signbit, sin, sinh, sqrt,
    square, subtract, tan, tanh, trunc,
)
from npgrad.array_api._manipulation import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, expand_dims, flip, moveaxis, pad,
    permute_dims, repeat, reshape, roll, squeeze, stack, take, take_along_axis, tile, unstack,
)
from npgrad.array_api._reductions import (
    all, any, cumulative_prod, cumulative_sum, diff, max, mean, min, prod, std, sum, var,
)
from npgrad.array_api._searching import (
    argmax, argmin, argsort, count_nonzero, isin, nonzero, searchsorted, sort, unique_all,
    unique_counts, unique_inverse, unique_values, where,
)
from npgrad.array_api.linalg import matmul, matrix_transpose, tensordot, vecdot
# fmt: on

__array_api_version__ = "2025.12"
__all__ = [name for name in globals() if not name.startswith("_")]
_publish(__name__)

# xarray takes these from the namespace of any array that has one, though no standard lists them.
_FOR_XARRAY = frozenset(
    "cross cumprod cumsum einsum gradient lib median nanquantile quantile transpose".split()
)


def __getattr__(name: str) -> object:
    if name in _FOR_XARRAY:
        return getattr(_np, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Rules for NumPy's top-level polynomial functions, which put the highest power first."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.operands import as_array
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError, warn
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.trimmed_polynomials import leading_zeros, shortened, whole

_AT_REPEATED_ROOT = (
    "cannot be trusted, because the result uses a repeated root, whose derivative is infinite. "
    "Use only the roots that are distinct, or work with the coefficients."
)


def _refuse_poly1d(name: str, *operands: Any) -> None:
    if any(isinstance(x, np.poly1d) for x in operands):
        raise NonDifferentiableError(
            f"{name} would return a np.poly1d, which cannot hold an npgrad array. "
            "Pass the coefficients, p.coeffs, in place of the np.poly1d p."
        )


def _coefficients(p: Any) -> Any:
    p = as_array(p)
    return p if p.ndim else p.reshape(1)


def _whole(p: Any) -> Any:
    return _coefficients(whole(p, "front"))


@composite(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    _refuse_poly1d("np.polyval", x)
    x = as_array(x)
    value = np.zeros_like(x)
    for coefficient in as_array(whole(p, "front")):
        value = value * x + coefficient
    return value


def _termwise(name: str, combine: Any, a1: Any, a2: Any) -> Any:
    _refuse_poly1d(name, a1, a2)
    both = _whole(a1), _whole(a2)
    length = max(map(len, both))
    aligned = [
        p if len(p) == length else np.concatenate([np.zeros(length - len(p), p.dtype), p])
        for p in both
    ]
    return _like_numpys(combine(*aligned), max(len(_coefficients(p)) for p in (a1, a2)))


def _like_numpys(p: Any, length: int) -> Any:
    return shortened(p, length, "front") if p.ndim == 1 else p


@composite(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return _termwise("np.polyadd", np.add, a1, a2)


@composite(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return _termwise("np.polysub", np.subtract, a1, a2)


def _factor(p: Any) -> Any:
    p = _whole(p)
    if p.ndim > 1:
        raise ValueError("Polynomial must be 1d only.")
    if not p.size:
        return np.zeros_like(p, shape=1)
    return p if needs_derivative(p) else p[leading_zeros(p) :]


@composite(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    _refuse_poly1d("np.polymul", a1, a2)
    factors = _factor(a1), _factor(a2)
    product = np.convolve(*factors)
    return shortened(product, len(product) - sum(map(leading_zeros, factors)), "front")


@composite(np.polydiv)
def polydiv(u: Any, v: Any) -> tuple[Any, Any]:
    _refuse_poly1d("np.polydiv", u, v)
    given = len(_coefficients(u))
    u, v = _whole(u) + 0.0, _coefficients(v) + 0.0
    rest, scale = u.astype((u[0] + v[0]).dtype), 1.0 / v[0]
    digits, cancelled = [], []
    for _ in range(len(u) - len(v) + 1):
        digits.append(scale * rest[0])
        head = rest[: len(v)] - digits[-1] * v
        cancelled.append(head[:1])
        rest = np.concatenate([head[1:], rest[len(v) :]])
    quotient = np.stack(digits) if digits else np.zeros_like(rest, shape=1)
    quotient = shortened(quotient, max(given - len(v) + 1, 1), "front")
    # NumPy drops leading terms of the remainder by their size. It may keep the rounding error of a
    # cancelled term, and may drop small true ones.
    rest = np.concatenate([*cancelled, rest])
    zeros = leading_zeros(rest, 1e-8)
    return quotient, shortened(rest[min(zeros, len(digits)) :], len(rest) - zeros, "front")


@composite(np.polyder)
def polyder(p: Any, m: Any = 1) -> Any:
    if (m := int(m)) < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    length, p = len(as_array(p)), as_array(whole(p, "front"))
    for _ in range(m):
        p = np.arange(len(p) - 1, 0, -1) * p[:-1]
    return _like_numpys(p, max(length - m, 0))


@composite(np.polyint)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Any:
    if (m := int(m)) < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    length, p = len(as_array(p)), as_array(whole(p, "front"))
    k = _coefficients(0.0 if k is None else k)
    if len(k) == 1 and m > 1:
        k = k * np.ones(m)
    if len(k) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for i in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), k[i : i + 1]])
    return _like_numpys(p, length + m)


@composite(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = as_array(x)
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count = len(x) if N is None else operator.index(N)
    x = x.astype(np.promote_types(x.dtype, int), copy=False)
    if count <= 0:
        return np.zeros_like(x, shape=(len(x), count))
    powers = [np.ones_like(x), x][:count]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], axis=1)


_in_conjugate_pairs = Op(
    "in_conjugate_pairs", lambda z: np.all(np.sort(z) == np.sort(np.conjugate(z))), label="np.poly"
)


@composite(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    zeros = _coefficients(seq_of_zeros)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = np.linalg.eigvals(zeros)
    elif zeros.ndim != 1:
        raise ValueError("input must be 1d or non-empty square 2d array.")
    if not zeros.size:
        return 1.0
    zeros = zeros.astype(np.mintypecode(zeros.dtype.char), copy=False)
    p, nothing = np.ones(1, zeros.dtype), np.zeros(1, zeros.dtype)
    for zero in zeros:
        p = np.concatenate([p, nothing]) - np.concatenate([nothing, zero * p])
    return p.real.copy() if p.dtype.kind == "c" and _in_conjugate_pairs(zeros) else p


def _find_repeated(p: Any, roots: Any) -> Any:
    """Return a mask of the roots that rounding in ``p`` could move 1% of the way to another."""
    gaps = np.abs(roots[:, None] - roots)
    np.fill_diagonal(gaps, np.inf)
    noise = np.finfo(roots.dtype).eps * np.polyval(np.abs(p), np.abs(roots))
    slope = np.abs(np.polyval(np.polyder(p), roots))
    return slope * gaps.min(axis=1, initial=np.inf) <= 100 * noise


_repeated = Op("repeated_roots", _find_repeated, label="np.roots", host_only=True)


def _roots_vjp(g: Any, p: Any, out: Any) -> Any:
    """Differentiate p(r) = 0 implicitly. This also covers the zero coefficients NumPy strips."""
    g = warn_if_used(g, _repeated(p, out), _AT_REPEATED_ROOT)
    return -(g / polyval(polyder(p), out)) @ vander(out, len(p))


_roots = Op("np.roots", lambda p: np.roots(p), _roots_vjp, dynamic=True, host_only=True)


@composite(np.roots)
def roots(p: Any) -> Any:
    return _roots(_whole(p))


def _check_samples(x: Any, y: Any, w: Any) -> None:
    if x.ndim != 1:
        raise TypeError("expected 1D vector for x")
    if x.size == 0:
        raise TypeError("expected non-empty vector for x")
    if y.ndim not in (1, 2):
        raise TypeError("expected 1D or 2D array for y")
    if len(x) != len(y):
        raise TypeError("expected x and y to have same length")
    if w is not None and w.ndim != 1:
        raise TypeError("expected a 1-d array for weights")
    if w is not None and len(w) != len(y):
        raise TypeError("expected w and y to have the same length")


@composite(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    if deg < 0:
        raise ValueError("expected deg >= 0")
    x, y, w = as_array(x) + 0.0, as_array(y) + 0.0, None if w is None else as_array(w)
    _check_samples(x, y, w)
    terms = int(deg) + 1
    if rcond is None:
        rcond = len(x) * np.finfo(x.dtype).eps
    design = vander(x, terms)
    if w is not None:
        design = (design * w[:, None]).astype(design.dtype, casting="same_kind", copy=False)
        y = (y.T * w).T.astype(y.dtype, casting="same_kind", copy=False)
    scale = np.sqrt(np.sum(design * design, axis=0))
    design = design / scale
    scaled, residuals, rank, singular_values = np.linalg.lstsq(design, y, rcond)
    p = (scaled.T / scale).T
    if full:
        return p, residuals, rank, singular_values, rcond
    if rank != terms:
        warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning)
    if not cov:
        return p
    covariance = np.linalg.inv(design.T @ design) / (scale[:, None] * scale)
    if y.ndim == 2:
        covariance = covariance[:, :, None]
    if cov == "unscaled":
        return p, covariance
    if len(x) <= terms:
        raise ValueError(
            "the number of data points must exceed order to scale the covariance matrix"
        )
    return p, covariance * (residuals / (len(x) - terms))

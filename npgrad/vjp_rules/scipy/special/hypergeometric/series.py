"""Hypergeometric series and their factors, as jets with an estimate of their rounding error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from npgrad.vjp_rules.scipy.special.jets import Jet

EPS = float(np.finfo(float).eps)
_MAX_TERMS, _MAX_ASYMPTOTIC_TERMS = 6000, 200
_LOWEST = -900  # With a lower parameter below this, terms may underflow before they grow again.


@dataclass(frozen=True)
class Estimate:
    """The jet ``jet * exp(scale)``, with the error ``roundings * EPS * size * exp(scale)``.

    ``size`` is what the jet would be if all the terms of its sums had the same sign.
    """

    jet: Jet
    size: Jet
    scale: Any = 0.0
    roundings: Any = 1.0

    def __mul__(self, other: Estimate) -> Estimate:
        scale, roundings = self.scale + other.scale, self.roundings + other.roundings
        return Estimate(self.jet * other.jet, self.size * other.size, scale, roundings)

    def __add__(self, other: Estimate) -> Estimate:
        # A term that is exactly 0 must not make the other underflow.
        scales = [np.where(x.size.parts.any(axis=0), x.scale, -1e300) for x in (self, other)]
        scale = np.maximum(*scales)
        mine, theirs = (np.exp(each - scale) for each in scales)
        size = self.size * mine + other.size * theirs
        error = self.size * (mine * self.roundings) + other.size * (theirs * other.roundings)
        roundings = np.max(error.parts / np.where(size.parts == 0, 1, size.parts), axis=0)
        return Estimate(self.jet * mine + other.jet * theirs, size, scale, roundings)

    def derivative(self) -> tuple[Any, Any]:
        """Return the highest derivative in the jet, and its error."""
        half = np.exp(self.scale / 2)
        error = 2 * EPS * self.roundings * self.size.parts[-1]
        return self.jet.parts[-1] * half * half, error * half * half


# A way to compute a function is a pair of functions of its parameters and its variable. The first
# says where the formula is worth trying, and the second is the formula.
Way = tuple[Callable[..., Any], Callable[..., Estimate]]


def exact(x: Jet) -> Estimate:
    return Estimate(x, abs(x))


def exp(x: Jet) -> Estimate:
    ones, scale = [1.0] * (x.order + 1), x.value.real
    jet = x.mapped(ones) * np.exp(x.value - scale)
    return Estimate(jet, abs(x).mapped(ones), scale, 1 + np.abs(x.value))


def power(z: Any, exponent: Jet) -> Estimate:
    return exp(exponent * np.log(z))


def gamma(x: Jet, sign: int = 1) -> Estimate:
    """Return the gamma function, or with ``sign`` -1 its reciprocal, which has no poles."""
    left = x.value < 0.5
    y = Jet(np.where(left, (1 - x).parts, x.parts))
    derivatives = [special.polygamma(k, y.value) for k in range(x.order)]
    log = y.mapped([special.gammaln(y.value), *derivatives]) * np.where(left, -sign, sign)
    whole = np.rint(x.value)
    angle, parity = np.pi * (x - whole).value, 1 - 2 * (whole % 2)
    waves = np.sin(angle), np.cos(angle), -np.sin(angle), -np.cos(angle)
    sine = x.mapped([parity * np.pi ** (k - 1) * waves[k % 4] for k in range(x.order + 1)])
    one = x.constant(1.0)
    reflection = Jet(np.where(left, sine.parts, one.parts))
    return exp(log) * exact(reflection if sign == -1 else one / reflection)


def last_term(upper: Sequence[Jet]) -> Any:
    """Return the degree at which a series ends because of a constant parameter, or else inf."""
    degree: Any = np.inf
    for a in upper:
        ends = is_pole(a) & ~a.parts[1:].any(axis=0)
        degree = np.minimum(degree, np.where(ends, -a.value, np.inf))
    return degree


def is_pole(x: Jet) -> Any:
    return (x.value <= 0) & ((x - np.rint(x.value)).value == 0)


def series(upper: Sequence[Jet], lower: Sequence[Jet], z: Any) -> Estimate:
    """Sum the hypergeometric series with these parameters. A divergent one counts as asymptotic."""
    excess, one = len(upper) - len(lower) - 1, [*upper, *lower][0].constant(1.0)
    sums, sizes = np.full(one.parts.shape, np.nan, z.dtype), np.full(one.parts.shape, np.nan)
    scales, counts = np.zeros(len(z)), np.ones(len(z))
    index, last = np.arange(len(z)), last_term(upper) + np.zeros(len(z))
    term = total = bound = size = one
    for n in range(_MAX_TERMS):
        ratio = one * (z / (n + 1))
        most = abs(ratio)
        for a in upper:
            factor = a + n
            ratio, most = ratio * factor, most * abs(factor)
        for c in lower:
            # Avoid the poles beyond the last term.
            factor = one / (c + np.where(n < last, n, 1 - c.value))
            ratio, most = ratio * factor, most * abs(factor)
        term, bound = term * ratio, bound * most
        total, size = total + term, size + bound
        if n % 4 != 3:
            continue
        # This bounds every later ratio of two terms, for as long as an asymptotic series is useful.
        rate = np.abs(z) * math.prod(np.maximum(np.abs(a.value), 1) + n for a in upper) / (n + 1)
        for c in lower:
            rate = rate / np.where((c.value > -n) & (c.value > _LOWEST), c.value + n, 0)
        rate = np.maximum(rate, np.abs(z)) if excess == 0 else rate
        is_small = (rate < 1) & (bound.parts <= EPS / 4 * (1 - rate) * size.parts).all(axis=0)
        done, largest = is_small | (n >= last), size.parts.max(axis=0)
        diverges = excess > 0 and (n > _MAX_ASYMPTOTIC_TERMS) | (n * np.abs(z) > 2)
        diverges = diverges | (excess == 0 and np.abs(z) >= 1)
        going = ~done & np.isfinite(largest) & ~(diverges & np.isinf(last))
        sums[:, index[done]], sizes[:, index[done]] = total.parts[:, done], size.parts[:, done]
        counts[index] = n
        if not going.any():
            break
        if np.any(largest > 1e100):
            unit = np.where(largest > 1e100, 1e-100, 1.0)
            term, total, bound, size = (x * unit for x in (term, total, bound, size))
            scales[index[going]] -= np.log(unit[going])
        if not going.all():
            upper, lower = [a[going] for a in upper], [c[going] for c in lower]
            term, total, bound, size, one = (x[going] for x in (term, total, bound, size, one))
            index, last, z = index[going], last[going], z[going]
    return Estimate(Jet(sums), Jet(sizes), scales, counts)

"""Rows that hold a function's derivatives against differences of mpmath's values."""

import functools
import itertools
import math
from dataclasses import dataclass

import mpmath as mp
import numpy as np

import npgrad

STEP_BITS = 60
TOLERANCE = {64: 1e-9, 32: 1e-4}
ROUNDINGS = 64  # How many units in its last place an argument may be off by.


class fixed(tuple):
    """The values of an argument that is not differentiated."""


def both(*values):
    return (*values, *(-x for x in values))


def _short(x):
    """``x`` as a float32 where that changes little, so that one reference serves both widths."""
    if isinstance(x, complex):
        return complex(_short(x.real), _short(x.imag))
    near = float(np.float32(x)) if 1e-37 < abs(x) < 1e38 else x
    return float(x if near != x and near == round(near) and abs(x) < 1e6 else near)


@dataclass
class Row:
    """``func`` on the grid of ``axes``, or at the points ``at``. ``via`` is called in its place."""

    func: object
    reference: object
    axes: tuple
    at: tuple
    via: object
    order: int
    tolerance: float
    most: int  # How many of its points a quick run checks.

    @property
    def name(self):
        return getattr(self.func, "__name__", "sph_harm_y") + ("(complex)" * self.is_complex)

    @functools.cached_property
    def points(self):
        points = [*itertools.product(*self.axes), *self.at]
        return [
            tuple(_short(x) if i in self.free else x for i, x in enumerate(point))
            for point in points
        ]

    @property
    def is_complex(self):
        return any(isinstance(x, complex) for axis in self.axes for x in axis)

    @functools.cached_property
    def free(self):
        return [i for i, axis in enumerate(self.axes) if not isinstance(axis, fixed)]

    @property
    def derivatives(self):
        """Each is the positions of the arguments that it is taken in, in order."""
        orders = range(1, self.order + 1)
        return [wrt for n in orders for wrt in itertools.product(self.free, repeat=n)]

    def __call__(self, *args):
        return (self.via or self.func)(*args)

    def __post_init__(self):
        self._value = functools.cache(self._value)
        self.exact = functools.cache(self.exact)

    def _value(self, point, bits):
        return mp.mpmathify(self.reference(*point))

    def exact(self, point, wrt, finer=0):
        """A central difference, with as many digits as it takes to stand clear of rounding."""
        least = min([1, *(abs(point[i]) for i in self.free if point[i])])
        scales = {i: math.frexp(min(abs(point[i]) or least, 1))[1] for i in self.free}
        steps = {i: mp.ldexp(1, scale - STEP_BITS - finer) for i, scale in scales.items()}
        span = max(abs(math.frexp(abs(point[i]))[1]) for i in self.free)
        bits = self.order * (STEP_BITS + min(span, 100)) + span + 80
        while True:
            with mp.workprec(bits):
                terms = []
                for signs in itertools.product((1, -1), repeat=len(wrt)):
                    moved = [mp.mpmathify(x) for x in point]
                    for i, sign in zip(wrt, signs, strict=True):
                        moved[i] += sign * steps[i] / wrt.count(i)
                    terms.append(math.prod(signs) * self._value(tuple(moved), bits))
                volume = mp.fprod(2 * steps[i] / wrt.count(i) for i in wrt)
                slope, noise = mp.fsum(terms) / volume, mp.ldexp(max(map(abs, terms)), 50 - bits)
                if abs(slope) > noise / volume:
                    return slope
                if noise / volume < 1e-320:
                    return mp.mpf(0)
            bits *= 2

    def allowance(self, point, wrt, eps):
        """What rounding the arguments would change, as next to a zero, and the step's own error."""
        here, total = self.exact(point, wrt), 0
        for i in self.free:
            moved = (*point[:i], point[i] * (1 - 2.0**-48), *point[i + 1 :])
            total += abs(self.exact(moved, wrt) - here)
        return total * 2.0**48 * eps * ROUNDINGS + 2 * abs(self.exact(point, wrt, 1) - here)


def row(func, reference, *axes, at=(), via=None, order=2, tolerance=0.0, most=None):
    simple = all(type(x) is not complex for x in axes[0]) and len(axes) == 1
    most = most or (12 if simple else 4 if len(axes) < 3 else 2)
    return Row(func, reference, axes, tuple(at), via, order, tolerance, most)


def derivative(f, wrt):
    """An elementwise derivative, by reverse mode. In a complex argument, ``f`` is holomorphic."""
    if not wrt:
        return f
    inner, i = derivative(f, wrt[:-1]), wrt[-1]
    gradient = npgrad.grad(lambda *xs: np.sum(np.real(inner(*xs))), i)
    return lambda *xs: np.conjugate(gradient(*xs))


def columns(points, bits):
    """The points as one array for each argument."""
    arrays = [np.array(column) for column in zip(*points, strict=True)]
    narrow = {"f": np.float32, "c": np.complex64} if bits == 32 else {}
    return [x.astype(narrow.get(x.dtype.kind, x.dtype)) for x in arrays]


def _is_close(got, want, bits, tolerance, allowance=0):
    least = float(np.finfo(f"f{bits // 8}").tiny) * 1e3
    return abs(mp.mpmathify(complex(got)) - want) <= tolerance * abs(want) + allowance + least


def is_usable(row, point, value, bits):
    """Whether the library's own value is right. Of several arguments, it may not underflow."""
    limits, want = np.finfo(f"f{bits // 8}"), row.exact(point, ())
    if not np.isfinite(value) or (0 < abs(want) < float(limits.tiny) and len(row.free) > 1):
        return False
    return _is_close(value, want, bits, TOLERANCE[bits], 4 * float(limits.eps))


def usable_points(row, points, bits):
    """Those of the points that are usable and fit the width."""
    narrowed = zip(*(x.tolist() for x in columns(points, bits)), strict=True)
    points = [point for point, narrow in zip(points, narrowed, strict=True) if point == narrow]
    values = row(*columns(points, bits)) if points else []
    return [p for p, value in zip(points, values, strict=True) if is_usable(row, p, value, bits)]


def verdict(row, point, wrt, got, bits):
    """``"right"``, ``"wrong"``, or ``"loud"`` for an inf or a NaN, which comes with a warning."""
    limits = np.finfo(f"f{bits // 8}")
    wrt = tuple(sorted(wrt))
    want, tolerance = row.exact(point, wrt), max(TOLERANCE[bits], row.tolerance)
    if not np.isfinite(got):
        steps = [row.exact(point, part) for part in {wrt, *((i,) for i in wrt)}]
        return "right" if max(map(abs, steps)) > float(limits.max) / 1e3 else "loud"
    if _is_close(got, want, bits, tolerance):
        return "right"
    allowance = row.allowance(point, wrt, float(limits.eps))
    return "right" if _is_close(got, want, bits, tolerance, allowance) else "wrong"

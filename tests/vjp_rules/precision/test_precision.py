"""Every elementwise rule against mpmath, in the tails and at special points.

A large or slow row is thinned out. Set NPGRAD_EVERY_POINT=1 to check all points, in a few minutes.
"""

import contextlib
import math
import os
import warnings

import numpy as np
import pytest
from scipy import special

import npgrad
from npgrad import nn
from npgrad.core import registry
from tests.compiler.kit import native

mp = pytest.importorskip("mpmath")

from tests.vjp_rules.precision import kit, rows_numpy, rows_python, rows_special  # noqa: E402

EVERY_POINT = bool(os.environ.get("NPGRAD_EVERY_POINT"))
ON_ARRAYS = rows_numpy.ROWS + rows_special.ROWS


@pytest.fixture(autouse=True)
def on_native_code():
    with native():
        yield


def thinned(points, most):
    """Some of the points, at a stride that does not fall in step with the axes of a grid."""
    if EVERY_POINT or len(points) <= most:
        return points
    stride = next(n for n in range(int(len(points) * 0.38), 9999) if math.gcd(n, len(points)) == 1)
    return [points[-1 - i * stride % len(points)] for i in range(most)]


@contextlib.contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def derivatives_of(row):
    return {wrt: kit.derivative(row.via or row.func, wrt) for wrt in row.derivatives}


def faults(row, points, slopes, bits):
    """An inf or a NaN passes only in a second derivative at an extreme point."""
    found = []
    for wrt, values in slopes.items():
        for point, got in zip(points, values, strict=True):
            verdict = kit.verdict(row, point, wrt, got, bits)
            extreme = len(wrt) > 1 and any(x and not 1e-19 < abs(x) < 1e19 for x in point)
            if verdict == "wrong" or (verdict == "loud" and not extreme):
                want = row.exact(point, tuple(sorted(wrt)))
                found.append(f"float{bits} d{wrt} at {point}: {got}, not {complex(want)}")
    return found


@pytest.mark.parametrize("row", ON_ARRAYS, ids=lambda row: row.name)
@pytest.mark.sampled(3)
def test_on_arrays(row):
    derivatives = derivatives_of(row)

    def slopes(*xs):
        return {wrt: f(*xs) for wrt, f in derivatives.items()}

    chosen = thinned(row.points, row.most)
    for bits in (32, 64):
        with quietly():
            points = kit.usable_points(row, chosen, bits)
            got = slopes(*kit.columns(points, bits)) if points else {}
        assert faults(row, points, got, bits) == []
    assert points

    # What is not finite cannot be compiled, since it has to warn.
    points = [
        point for point, *ys in zip(points, *got.values(), strict=True) if np.isfinite(ys).all()
    ]
    if not EVERY_POINT:
        derivatives = dict([derivatives.popitem()])
    compiled = npgrad.jit(slopes, strict=True)
    with quietly():
        compiled(*kit.columns(points, 64))
        got = compiled(*kit.columns(points, 64))
    assert compiled.stats().replays
    assert faults(row, points, got, 64) == []


@pytest.mark.parametrize("row", rows_python.ROWS, ids=lambda row: row.name)
def test_on_python_numbers(row):
    derivatives = derivatives_of(row)
    for point in thinned(row.points, 4 // len(row.free)):
        with quietly():
            try:
                usable = kit.is_usable(row, point, row(*point), 64)
            except (OverflowError, ValueError, ZeroDivisionError):
                continue
            if usable:
                got = {wrt: [f(*point)] for wrt, f in derivatives.items()}
                assert faults(row, [point], got, 64) == []


def test_every_elementwise_rule_has_a_row():
    registry.load_waiting(everything=True)
    public = {getattr(special, name) for name in special.__all__}

    def is_elementwise(func, entry):
        if isinstance(func, np.ufunc):
            return func.signature is None and func is not np.divmod  # It is made of two others.
        in_math = getattr(func, "__module__", None) in ("math", "cmath")
        return func in public or (in_math and entry.kind == "primitive")

    covered = {row.func for row in ON_ARRAYS + rows_python.ROWS}
    smooth = {f: e for f, e in registry.entries.items() if e.kind in ("primitive", "composite")}
    assert [f for f, e in smooth.items() if is_elementwise(f, e) and f not in covered] == []


@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("library", [special, nn])
def test_a_dominant_logit_in_both_modes(library, wrap):
    z, small = np.array([45.0, 0, 1]), np.exp([-45.0, -44.0])
    for f in (library.softmax, library.log_softmax):
        reverse = wrap(npgrad.grad(lambda z, f=f: f(z)[0]))
        forward = wrap(lambda z, f=f: npgrad.jvp(f, (z,), (np.array([1.0, 0, 0]),))[1][0])
        for _ in range(2):
            np.testing.assert_allclose(reverse(z), [small.sum(), *-small], rtol=1e-12)
            np.testing.assert_allclose(forward(z), small.sum(), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "reference", "parameters"),
    [
        ("jv", "besselj", (-3.0,)),
        ("kv", "besselk", (0.25,)),
        ("hankel1", "hankel1", (-3.5,)),
        ("hyp0f1", "hyp0f1", (-1.5,)),
        ("hyp1f1", "hyp1f1", (-2.0, 1.25)),
        ("hyp2f1", "hyp2f1", (0.5, 1.25, 2.5)),
    ],
)
def test_a_real_parameter_at_complex_points(name, reference, parameters):
    points, (first, *rest) = np.array([0.5 + 0.875j, 3 - 0.125j, -20 + 2j]), parameters
    got = npgrad.jvp(lambda a: getattr(special, name)(a, *rest, points), (first,), (1.0,))[1]
    want = [mp.diff(lambda a, z=z: getattr(mp, reference)(a, *rest, z), first) for z in points]
    np.testing.assert_allclose(got, np.array(want, complex), rtol=1e-9)


def test_too_many_degrees_of_freedom_are_loud():
    with pytest.warns(npgrad.GradientWarning):
        npgrad.grad(special.fdtr, 1)(4.0, 1e13, 1.5)


def test_an_infinite_mixed_derivative_of_a_power_is_loud():
    with pytest.warns(npgrad.GradientWarning):
        npgrad.grad(npgrad.grad(np.power, 1))(0.0, 1.0)

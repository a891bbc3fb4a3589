"""The exp, log and tanh that the kernels of a loop compute without the C library."""

import warnings

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from tests.compiler.loops import kit

rng = np.random.default_rng(0)
SIZES = np.exp(rng.uniform(-745, 709, 20_000))
POINTS = {
    np.exp: np.r_[rng.uniform(-745, 709.7, 20_000), rng.normal(size=20_000), SIZES[SIZES < 1]],
    np.log: np.r_[SIZES, rng.uniform(0.5, 2, 20_000), 1 + 1e-9 * rng.normal(size=1000)],
    np.tanh: np.r_[-SIZES, rng.normal(size=20_000), rng.uniform(0, 25, 20_000)],
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e308, -1e308, 709.79, -745.2]


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")


def in_a_loop(function, points):
    """The function of the points. Only native iterations meet them."""
    rows, out = np.ones((8, len(points))), np.zeros((8, len(points)))
    rows[6] = points
    body = "for i in range(8):\n    out[i] = function(rows[i])\nreturn x[0]"
    with recording_loops() as loops:
        npgrad.grad(kit.function(body, function=function, rows=rows, out=out))(kit.X)
    kit.assert_native(loops)
    return out[6]


@pytest.mark.parametrize("function", POINTS)
def test_it_is_within_three_units_in_the_last_place(function):
    want = function(POINTS[function].astype(np.longdouble))
    error = np.abs(in_a_loop(function, POINTS[function]) - want) / np.spacing(
        np.abs(want.astype(float))
    )
    assert error.max() <= 3


@pytest.mark.parametrize("function", POINTS)
def test_special_values(function):
    with np.errstate(all="ignore"):
        got, want = in_a_loop(function, np.tile(SPECIAL, 20)), function(np.tile(SPECIAL, 20))
    np.testing.assert_allclose(got, want, rtol=1e-15)
    assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize(
    ("function", "point", "text"),
    [(np.exp, 710.0, "overflow"), (np.log, 0.0, "divide by zero"), (np.log, -1.0, "invalid value")],
)
def test_numpys_warning_is_given(function, point, text):
    with warnings.catch_warnings(record=True, action="always") as caught:
        in_a_loop(function, np.r_[np.ones(99), point, np.ones(100)])
    assert [str(w.message) for w in caught] == [f"{text} encountered in {function.__name__}"]


@pytest.mark.parametrize("n", [1.5, 2.5, -1.5, -3.5])
def test_a_power_with_a_half(n):
    points, power = np.r_[SPECIAL, SIZES[:200] ** 0.1], kit.function(f"return x**{n}")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(in_a_loop(power, points), power(points), rtol=1e-15)

"""The functions that kernels compute without the C library."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from npgrad.compiler.native.inline_math import ULP
from tests.compiler import kit as compiler_kit
from tests.compiler.loops import kit

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e308, -1e308, 709.79, -745.2]
SPECIAL += [1e-45, 3e38, 88.73, -104.0, 2.0**20, -2.0, 1e22]
FUNCTIONS = [getattr(np, name) for name in ULP]


def sizes(dtype, n=20_000):
    limits = np.finfo(dtype)
    exponents = np.log([float(limits.smallest_subnormal), float(limits.max)])
    return np.exp(np.random.default_rng(0).uniform(*exponents, n))


def points_for(function, dtype, n=20_000):
    """Return points of all magnitudes, and points where the function cancels or changes method."""
    rng, largest = np.random.default_rng(1), np.log(float(np.finfo(dtype).max))
    usual, any_size = rng.normal(size=n), sizes(dtype, n)
    near = usual * 10.0 ** rng.uniform(-16, 0, n)
    if function in (np.exp, np.expm1):
        points = np.r_[rng.uniform(-1.04, 0.999, n) * largest, usual, near, any_size[any_size < 1]]
    elif function is np.log:
        points = np.r_[any_size, rng.uniform(0.5, 2, n), abs(1 + near)]
    elif function is np.log1p:
        points = np.r_[any_size, rng.uniform(-0.999, 2, n), near / 9, abs(near) - 0.999]
    elif function is np.tanh:
        points = np.r_[-any_size, usual, rng.uniform(0, 25, n)]
    else:
        quarters = rng.integers(-(2**19), 2**19, n) * np.pi / 2
        points = np.r_[any_size, 9 * usual, quarters, quarters + near]
    return points.astype(dtype)


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")


def in_a_loop(function, points):
    """Apply the function to the points in a late iteration of a loop, which runs natively."""
    rows, out = np.ones((8, len(points))), np.zeros((8, len(points)))
    rows[6] = points
    body = "for i in range(8):\n    out[i] = function(rows[i])\nreturn x[0]"
    with recording_loops() as loops:
        npgrad.grad(kit.function(body, function=function, rows=rows, out=out))(kit.X)
    kit.assert_native(loops)
    return out[6]


def under_jit(function, points):
    compiled = npgrad.jit(lambda x: function(x), strict=True)
    with compiler_kit.native(), compiler_kit.left_to_numpy() as names:
        compiled(np.ones_like(points))
    result = compiled(points)
    assert not names and compiled.stats().replays == 1
    return result


WAYS = [(in_a_loop, np.float64), (under_jit, np.float64), (under_jit, np.float32)]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="the reference needs more digits")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("run", "dtype"), WAYS)
def test_it_is_within_its_bound(function, run, dtype):
    points = points_for(function, dtype)
    want = function(points.astype(np.longdouble))
    error = np.abs(run(function, points) - want) / np.spacing(np.abs(want.astype(dtype)))
    assert error.max() <= ULP[function.__name__]


def test_the_docs_state_the_bounds():
    page = (Path(__file__).parents[3] / "docs" / "jit.md").read_text()
    rows = re.findall(r"^\| ((?:`\w+`,? )+)\| (\d) ulp \|$", page, re.MULTILINE)
    assert {name: int(n) for names, n in rows for name in re.findall(r"\w+", names)} == ULP


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("run", "dtype"), WAYS)
def test_special_values(function, run, dtype):
    with np.errstate(all="ignore"):
        points = np.tile(SPECIAL, 20).astype(dtype)
        got, want = run(function, points), function(points)
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps, strict=True)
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
    points, power = np.r_[SPECIAL, sizes(np.float64, 200) ** 0.1], kit.function(f"return x**{n}")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(in_a_loop(power, points), power(points), rtol=1e-15)

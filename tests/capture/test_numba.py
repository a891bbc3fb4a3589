"""A numba function is differentiated as Python, and warns if that changes its value."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit
from tests.capture.kit import X

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
IMAGE = np.array([200, 100], np.uint8)


@numba.njit
def brightness(x, image):
    return x[0] * (image[0] + image[1])


@numba.njit
def brightness_into(x, image, out):
    out[0] = brightness(x, image)


@numba.njit
def hashed(x):
    s = 1
    for _ in range(5):
        s = s * 6364136223846793005 + 1442695040888963407
    return x[0] * ((s >> 33) % 1000)


def into_a_buffer(x):
    out = np.zeros(1)
    brightness_into(x, IMAGE, out)
    return out[0]


DIFFER = [lambda x: brightness(x, IMAGE), into_a_buffer, lambda x: hashed(x)]


@pytest.mark.parametrize("f", DIFFER)
def test_another_value_warns(f):
    with pytest.warns(npgrad.GradientWarning, match="gives other values when it runs as Python"):
        npgrad.grad(f)(X)


@pytest.mark.parametrize("f", DIFFER)
def test_jit_gives_numbas_value(f):
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        assert npgrad.jit(f)(X) == f(X)


def test_a_parameter_of_zero_does_not_hide_it():
    with pytest.warns(npgrad.GradientWarning, match="gives other values"):
        npgrad.grad(DIFFER[0])(0 * X)


def test_a_frozen_global():
    scope = {"GAIN": 2.0}
    exec("def f(x): return GAIN * x", scope)
    kernel = numba.njit(scope["f"])
    assert npgrad.grad(lambda x: kernel(x))(1.0) == 2
    scope["GAIN"] = 3.0
    with pytest.warns(npgrad.GradientWarning, match="freezes globals"):
        npgrad.grad(lambda x: kernel(x))(1.0)


def test_a_replay_does_not_pass_over_other_integers():
    compiled = npgrad.jit(npgrad.grad(lambda x, image: brightness(x, image)))
    assert_allclose(compiled(X, IMAGE // 2), [150, 0, 0])
    with pytest.warns(RuntimeWarning) as caught:
        compiled(X, IMAGE)
    assert any(warning.category is npgrad.GradientWarning for warning in caught)


@pytest.mark.parametrize("check", kit.MODES)
def test_another_order_of_summing_is_no_difference(check):
    kernel = numba.njit(lambda x: np.sum(np.sin(x[0] * np.arange(999.0))) * x[1], fastmath=True)
    check(lambda x: kernel(x / 999) / 99)

import numpy as np
import pytest

import npgrad


def tracked(values, dtype=None):
    return npgrad.asarray(np.array(values, dtype), requires_grad=True)


def derivative(f, order):
    return f if order == 0 else npgrad.grad(derivative(f, order - 1))


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda x: np.clip(x, 0), TypeError),
        (lambda x: np.clip(x, 0, 1, min=0), ValueError),
        (lambda x: np.clip(x, 0, 1, nonsense=0), TypeError),
        (lambda x: np.round(x, 1.5), TypeError),
        (lambda x: np.i0(x * 1j), TypeError),
        (lambda x: np.isposinf(x * 1j), TypeError),
        (lambda x: np.nan_to_num(x[0], copy=False), ValueError),
        (lambda x: np.nan_to_num(x, nan=1j), TypeError),
    ],
)
def test_errors_are_numpys(call, error):
    for x in (np.ones(2), tracked([1.0, 1.0])):
        with pytest.raises(error):
            call(x)


@pytest.mark.parametrize(
    "f, at_zero",
    [(np.sinc, [0, -(np.pi**2) / 3, 0, np.pi**4 / 5]), (np.i0, [0, 1 / 2, 0, 3 / 8])],
)
def test_smooth_at_zero(f, at_zero):
    assert [derivative(f, order)(0.0) for order in (1, 2, 3, 4)] == pytest.approx(at_zero)


def test_slope_of_i0_is_accurate():
    special = pytest.importorskip("scipy.special")
    x = np.concatenate([np.geomspace(1e-12, 700, 200), [-3.0, -20.0, 20.000001, -50.0]])
    slope = npgrad.grad(lambda x: np.sum(np.i0(x)))(x)
    np.testing.assert_allclose(slope, special.i1(x), rtol=1e-14)


def test_second_derivative_on_a_bound_of_clip_warns():
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        derivative(lambda x: np.clip(x, 0, 1) ** 2, 2)(1.0)


def test_comparisons_of_whole_arrays_give_python_bools():
    def f(x):
        assert np.allclose(x, x) is True
        assert np.array_equal(x, x + 1) is False
        assert np.array_equiv(x, x[None]) is True
        return np.sum(x)

    npgrad.grad(f)(np.ones(2))


def test_nan_to_num_keeps_the_gradient_of_the_finite_half():
    odd = np.array([complex(np.nan, 0), complex(0, np.inf)])

    def f(z):
        cleaned = np.nan_to_num(z + odd, posinf=0)
        return np.sum(cleaned.real + 2 * cleaned.imag)

    np.testing.assert_array_equal(npgrad.grad(f)(np.ones(2, complex)), [2j, 1])

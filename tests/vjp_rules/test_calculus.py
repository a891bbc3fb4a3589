import numpy as np
import pytest

import npgrad

XP, FP = np.array([0.0, 1.0, 3.0]), np.array([1.0, 3.0, 4.0])


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda x: np.diff(x, -1), ValueError),
        (lambda x: np.diff(x[0]), ValueError),
        (lambda x: np.ediff1d(x, to_end=1j), TypeError),
        (lambda x: np.gradient(x, 1.0, 2.0), TypeError),
        (lambda x: np.gradient(x, [1, 2]), ValueError),
        (lambda x: np.gradient(x, edge_order=3), ValueError),
        (lambda x: np.gradient(x[:2], edge_order=2), ValueError),
        (lambda x: np.trapezoid(x, axis=1), IndexError),
        (lambda x: np.interp(x, XP, FP[:2]), ValueError),
        (lambda x: np.interp(x, [], []), ValueError),
        (lambda x: np.interp(x * 1j, XP, FP), TypeError),
        (lambda x: np.interp(x, XP, FP, period=0), ValueError),
        (lambda x: np.convolve(x, []), ValueError),
        (lambda x: np.convolve(x[None], x), ValueError),
        (lambda x: np.convolve(x, x, "wrap"), ValueError),
        (lambda x: np.correlate(x, x[0]), ValueError),
        (lambda x: np.linspace(x, 1, -1), ValueError),
        (lambda x: np.linspace(x, 1, 2.0), TypeError),
        (lambda x: np.geomspace(x, 0), ValueError),
    ],
)
def test_errors_are_numpys(call, error):
    for x in (np.ones(3), npgrad.asarray(np.ones(3), requires_grad=True)):
        with pytest.raises(error):
            call(x)


def test_interp_warns_if_the_knots_are_out_of_order():
    with pytest.warns(npgrad.GradientWarning, match="xp is not increasing"):
        npgrad.grad(lambda fp: np.interp(1.5, [0.0, 4.0, 1.0, 2.0], fp))(np.ones(4))


def test_second_derivative_of_interp_on_a_knot():
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        npgrad.hessian(lambda x: np.interp(x, XP, FP) ** 2)(1.0)
    in_values = npgrad.hessian(lambda fp: np.sum(np.interp(XP, XP, fp) ** 2))(FP)
    np.testing.assert_array_equal(in_values, 2 * np.eye(3))


def test_interp_ignores_the_values_of_pieces_that_are_not_used():
    fp = np.array([1.0, 3.0, np.nan])
    gradient = npgrad.grad(lambda x: np.sum(np.interp(x, XP, fp, right=0)))(np.array([-1, 0.5, 9]))
    np.testing.assert_array_equal(gradient, [0, 2, 0])


def test_a_tracked_end_of_interp_is_loud_where_numpy_does_not_dispatch():
    with pytest.raises(npgrad.GradientLostError):
        np.interp(-1.0, XP, FP, left=npgrad.asarray(1.0, requires_grad=True))


@pytest.mark.parametrize("number", [2, 2.0])
@pytest.mark.parametrize(
    "f",
    [
        lambda t: np.linspace(0, t, 3),
        lambda t: np.logspace(0, 1, 3, base=t),
        lambda t: np.geomspace(t, 5, 3),
        lambda t: np.gradient(FP, t),
        lambda t: np.trapezoid(FP, dx=t),
        lambda t: np.interp(t, XP, FP),
        lambda t: np.convolve(t, FP),
    ],
)
def test_python_numbers(f, number):
    value, slope = npgrad.value_and_grad(lambda t: np.sum(f(t)))(number)
    assert value == pytest.approx(np.sum(f(number)))
    assert slope == pytest.approx(np.sum(f(2 + 1e-6) - f(2 - 1e-6)) / 2e-6)

import numpy as np
import pytest

import npgrad


def tracked(values):
    return npgrad.asarray(np.array(values, float), requires_grad=True)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda x: np.polyval(x[0], x), TypeError),
        (lambda x: np.polyder(x, -1), ValueError),
        (lambda x: np.polyint(x, 3, [1, 2]), ValueError),
        (lambda x: np.polymul(x[None], x), ValueError),
        (lambda x: np.poly(x[None]), ValueError),
        (lambda x: np.roots(x[None]), ValueError),
        (lambda x: np.vander(x[None]), ValueError),
        (lambda x: np.vander(x, -1), ValueError),
        (lambda x: np.polyfit(x, x, -1), ValueError),
        (lambda x: np.polyfit(x, x[:2], 1), TypeError),
        (lambda x: np.polyfit(x, x, 1, w=x[:2]), TypeError),
        (lambda x: np.polyfit(x, x, 2, cov=True), ValueError),
        (
            npgrad.differentiable(lambda x: np.polynomial.polynomial.polyval2d(x, x[:2], x)),
            ValueError,
        ),
    ],
)
def test_errors_are_numpys(call, error):
    for x in (np.array([1.0, 2.0, 4.0]), tracked([1, 2, 4])):
        with pytest.raises(error):
            call(x)


@pytest.mark.parametrize("func", [np.polyadd, np.polysub, np.polymul, np.polydiv, np.polyval])
def test_a_result_that_would_be_a_poly1d_is_refused(func):
    with pytest.raises(npgrad.NonDifferentiableError, match="poly1d"):
        func(tracked([1, 2]), np.poly1d([1, 2]))


def test_a_poly1d_can_be_called():
    assert npgrad.grad(np.poly1d([1, 0, 2]))(3.0) == 6


@pytest.mark.parametrize(
    "f, p",
    [
        (lambda p: np.polymul(p, [1, 2]), [0.0, 1.0, 2.0]),
        (lambda p: np.polymul(p, [1, 2]), [0.0, 0.0]),
        (lambda p: np.polydiv(p, [1, 0, 1])[1], [1.0, 0.0, 1.0, 5.0]),
        (lambda p: np.trim_zeros(p, "f"), [0.0, 1.0, 2.0]),
    ],
)
def test_a_dropped_leading_zero_warns(f, p):
    np.testing.assert_array_equal(f(tracked(p)).numpy(), f(np.array(p)))
    with pytest.warns(npgrad.GradientWarning, match="leading coefficient"):
        npgrad.grad(lambda p: np.sum(f(p)))(np.array(p))


@pytest.mark.parametrize("roots", [[1, 1], [0.3, 0.3, 2], [0.7, 0.7, 0.7], [0, 0, 1]])
def test_a_repeated_root_warns(roots):
    with pytest.warns(npgrad.GradientWarning) as caught:
        npgrad.grad(lambda p: np.sum(np.roots(p)).real)(np.poly(roots))
    assert "repeated root" in str(caught[0].message)


def test_a_simple_root_beside_a_repeated_one_is_exact():
    gradient = npgrad.grad(lambda p: np.max(np.roots(p).real))(np.poly([1, 1, 3]))
    np.testing.assert_allclose(gradient, -np.array([27, 9, 3, 1]) / 4)


def test_polyfit_warns_of_low_rank():
    with pytest.warns(np.exceptions.RankWarning):
        np.polyfit([1.0, 1.0, 1.0], tracked([1, 2, 3]), 1)

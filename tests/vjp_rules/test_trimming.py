"""Polynomials whose highest coefficient is 0, which NumPy drops."""

import numpy as np
import pytest
from numpy import polynomial
from numpy.polynomial import Chebyshev, Laguerre, Legendre, Polynomial

import npgrad
from tests.vjp_rules.special_points import check_at

OTHER = np.array([1.0, -2.0, 0.7])
DESCENDING = {
    "call": lambda c: np.poly1d(c)(1.5),
    "calculus": lambda c: np.poly1d(c).deriv()(1.5) + np.poly1d(c).integ(2)(1.5),
    "arithmetic": lambda c: (1 - 2 * np.poly1d(c) ** 2 / 3 + -np.poly1d(c) * c[0])(1.5),
    "cancelling": lambda c: (np.poly1d(c + OTHER) - np.poly1d(OTHER))(1.5),
    "item": lambda c: np.poly1d(c)[2],
    "polymul": lambda c: np.polyval(np.polyadd(np.polymul(c, OTHER), [1.0]), 1.5),
    "polydiv": lambda c: [np.polyval(p, 1.5) for p in np.polydiv(np.polymul(c, c), OTHER)],
}
ASCENDING = {
    "arithmetic": lambda c: (1 - (-(Polynomial(c) ** 2)) / 3 * c[2])(1.5),
    "calculus": lambda c: (2 * Laguerre(c)).deriv().integ(2)(0.5),
    "constant": lambda c: Legendre(c[2:]).integ()(0.5),
    "product": lambda c: (Legendre(c) * Legendre(c))(0.5),
    "division": lambda c: [(Chebyshev(c) // [1, 2.0])(1.5), (Chebyshev(c) % [1, 2.0])(1.5)],
    "convert": lambda c: Chebyshev(c).convert(kind=Polynomial)(1.5),
    "basis": lambda c: polynomial.hermite.hermval(0.5, polynomial.hermite.poly2herm(c)),
    "line": lambda c: Laguerre(polynomial.laguerre.lagline(c[0], c[2]))(0.5),
    "trim": lambda c: Polynomial(c).trim()(1.5),
}


@pytest.mark.parametrize("c", [[0, 1, 2], [0, 0, 0]], ids=str)
@pytest.mark.parametrize("name", DESCENDING)
def test_a_leading_zero_keeps_its_derivative(name, c):
    check_at(DESCENDING[name], c)


@pytest.mark.parametrize("c", [[1, 2, 0], [0, 0, 0]], ids=str)
@pytest.mark.parametrize("name", ASCENDING)
def test_a_trailing_zero_keeps_its_derivative(name, c):
    check_at(ASCENDING[name], c)


def test_the_finite_roots_move_with_a_leading_zero():
    check_at(lambda c: min(np.poly1d(c).roots, key=abs), [0, 1, 2], step=1e-4)


@pytest.mark.parametrize(
    "f",
    [
        lambda c: np.poly1d(c[::-1]).integ().coeffs,
        lambda c: (np.poly1d(c[::-1]) ** 2).deriv().coeffs,
        lambda c: np.polydiv(np.polymul(c[::-1], OTHER), [1, 2])[0],
        lambda c: (Legendre(c) ** 2).deriv().coef,
        lambda c: (Polynomial(c) * 1 // Polynomial([1, 2])).integ().coef,
        lambda c: polynomial.chebyshev.chebmulx(c),
    ],
)
@pytest.mark.parametrize("c", [[1.0, 2, 0], [0.0, 0, 0]], ids=str)
def test_the_coefficients_are_numpys_and_using_them_warns(f, c):
    value, _ = npgrad.vjp(f, np.array(c))
    np.testing.assert_array_equal(value, f(np.array(c)))
    with pytest.warns(npgrad.GradientWarning, match="leading coefficient"):
        npgrad.grad(lambda c: np.sum(f(c)) + c[0])(np.array(c))


def test_a_constant_zero_is_dropped_quietly():
    check_at(lambda c: np.poly1d([0.0, c[0], c[1]]).coeffs, [1, 2])
    check_at(lambda c: polynomial.polynomial.polymul([c[0], c[1], 0.0], OTHER), [1, 2])


def test_coefficients_below_a_tolerance_are_dropped_quietly():
    check_at(lambda c: Polynomial(c).trim(0.5)(1.5), [1, 2, 0])


def test_a_write_to_the_short_coefficients_is_not_passed_over():
    def f(c):
        p = np.poly1d(c)
        p[0] = 5.0
        return p(1.5)

    with pytest.warns(npgrad.GradientWarning, match="leading coefficient"):
        assert npgrad.value_and_grad(f)(np.array([0.0, 1, 2]))[0] == 6.5


def test_a_polynomial_outlives_its_transform():
    kept = []
    npgrad.grad(lambda c: kept.append(np.poly1d(c)) or kept[0](1.0))(np.array([0.0, 1, 2]))
    assert kept[0].order == 1
    assert kept[0](2.0) == 4

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import npgrad

LEVELS = np.array([1e-12, 0.01, 0.4, 0.6, 0.999])


def extrapolated(f, x, step):
    def central(h):
        return (f(x + h) - f(x - h)) / (2 * h)

    return (4 * central(step / 2) - central(step)) / 3


def assert_derivative(f, x, step):
    np.testing.assert_allclose(npgrad.jvp(f, (x,), (1.0,))[1], extrapolated(f, x, step), rtol=1e-7)


@pytest.mark.parametrize("a", [0.05, 1.0, 300.0, 1e5])
def test_incomplete_gamma_in_its_shape(a):
    step = 1e-3 * min(a, np.sqrt(a)) / 10
    low, high = special.gammaincinv(a, LEVELS), special.gammainccinv(a, LEVELS)
    assert_derivative(lambda a: np.log(special.gammainc(a, low)), a, step)
    assert_derivative(lambda a: np.log(special.gammaincc(a, high)), a, step)


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.5), (0.5, 30.0), (30.0, 0.5), (400.0, 900.0)])
def test_incomplete_beta_in_its_shapes(a, b):
    x = special.betaincinv(a, b, LEVELS)
    assert_derivative(lambda a: np.log(special.betainc(a, b, x)), a, 1e-4 * a)
    assert_derivative(lambda b: np.log(special.betainc(a, b, x)), b, 1e-4 * b)


@pytest.mark.parametrize("v", [0.1, -1.5, 20.0])
def test_bessel_k_in_its_order(v):
    assert_derivative(lambda v: np.log(special.kve(v, [1e-10, 1e-3, 1.0, 30.0, 1e3])), v, 1e-3)


@pytest.mark.parametrize("sigma", [1e-2, 0.03, 0.04, 1.0])
def test_voigt_profile_near_the_lorentzian(sigma):
    assert_derivative(lambda s: special.voigt_profile([0.0, 0.3, 2.0], s, 1.0), sigma, 1e-3)


def test_complete_elliptic_integral_has_a_curvature_at_zero():
    assert npgrad.hessian(special.ellipk)(0.0) == pytest.approx(9 * np.pi / 64, rel=1e-9)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda n: special.eval_legendre(n, 0.5), "scipy.special.eval_legendre .* argument n"),
        (lambda n: special.polygamma(n, 1.0), "scipy.special.polygamma .* argument n"),
        (lambda x: special.zeta(x), "scipy.special.zeta .* argument x"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(npgrad.NonDifferentiableError, match=message):
        npgrad.grad(f)(2.0)


@pytest.mark.parametrize(
    ("f", "at"),
    [
        (lambda a: special.hyp1f1(a, -2.0, 0.5), -1.0),  # Any other a has a pole here.
        (lambda v: special.jv(v, 0.0), 0.0),
        (lambda v: special.iv(v, -1.0), 2.0),  # Other orders have no real value here.
        (lambda b: special.hyperu(-1 + 1e-9, b, 0.2), 47.0),  # Every formula cancels.
    ],
)
def test_a_parameter_without_an_accurate_derivative_warns(f, at):
    with pytest.warns(npgrad.GradientWarning) as caught:
        assert np.isnan(npgrad.grad(f)(at))
    assert "could not be computed to 7 digits" in str(caught[0].message)


@pytest.mark.parametrize("side", [0.0, -0.0])
@pytest.mark.parametrize("x", [1.05, 1.9, 30.0])
@pytest.mark.parametrize("c", [1.9, 2.0])
def test_hyp2f1_keeps_the_side_of_its_cut(side, x, c):
    assert_derivative(lambda a: special.hyp2f1(a, 0.7, a + c - 0.3, complex(x, side)), 0.3, 1e-3)


@pytest.mark.parametrize("f", [special.jvp, special.yvp, special.ivp, special.kvp, special.h1vp])
def test_derivatives_of_bessel_functions_in_their_order(f):
    assert_derivative(lambda v: f(v + np.array([0, 0.5, -3]), 1.7) + f(v, 2.5, n=2), 1.0, 1e-3)


def test_rules_load_when_scipy_wraps_its_ufuncs():
    script = "import npgrad, scipy.special as s; assert npgrad.grad(s.expit)(0.0) == 0.25"
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)

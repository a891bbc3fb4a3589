"""Rules for orthogonal polynomials, the dilogarithm and Lambert's W."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define, no_derivative
from npgrad.vjp_rules.scipy.special.names import eval_gegenbauer, eval_genlaguerre, eval_jacobi
from npgrad.vjp_rules.slopes import power_series


def _lowered(f: Any, n: Any, *args: Any) -> Any:
    """Evaluate the polynomial ``f`` of degree ``n - 1``, or 0 if ``n`` is 0."""
    return np.where(n == 0, 0, f(n - 1 + (n == 0), *args))


def _jacobi_derivative(n: Any, alpha: Any, beta: Any, x: Any) -> Any:
    return (n + alpha + beta + 1) / 2 * _lowered(eval_jacobi, n, alpha + 1, beta + 1, x)


# These two map a negative degree to the equivalent positive one, since Gegenbauer's polynomials
# lack that symmetry.
def _legendre_derivative(n: Any, x: Any) -> Any:
    return _lowered(eval_gegenbauer, np.maximum(n, -1 - n), 1.5, x)


def _chebyu_derivative(n: Any, x: Any) -> Any:
    derivative = 2 * _lowered(eval_gegenbauer, np.maximum(n, -2 - n), 2.0, x)
    return np.where(n < -1, -derivative, derivative)


define(special.eval_legendre, "n", lambda g, x, y: g * _legendre_derivative(x, y))
define(special.eval_chebyt, "n", lambda g, x, y: g * (x * _lowered(special.eval_chebyu, x, y)))
define(special.eval_chebyu, "n", lambda g, x, y: g * _chebyu_derivative(x, y))
define(special.eval_laguerre, "n", lambda g, x, y: g * -_lowered(eval_genlaguerre, x, 1.0, y))
define(
    special.eval_hermite, "n", lambda g, x, y: g * (2 * x * _lowered(special.eval_hermite, x, y))
)
define(
    special.eval_hermitenorm,
    "n",
    lambda g, x, y: g * (x * _lowered(special.eval_hermitenorm, x, y)),
)
define(
    eval_genlaguerre, "n", "alpha", lambda g, x, y, z: g * -_lowered(eval_genlaguerre, x, y + 1, z)
)
define(
    eval_gegenbauer,
    "n",
    "alpha",
    lambda g, x, y, z: g * (2 * y * _lowered(eval_gegenbauer, x, y + 1, z)),
)
define(eval_jacobi, "n", "alpha", "beta", lambda g, x, y, z, w: g * _jacobi_derivative(x, y, z, w))


def _spence_derivative(x: Any) -> Any:
    taylor = [-((-1) ** k) / (k + 1) for k in range(18)]
    near = np.abs(x - 1) < 0.1
    far = np.where(near, 2, x)
    return np.where(near, power_series(taylor, np.where(near, x - 1, 0)), np.log(far) / (1 - far))


define(special.spence, lambda g, x: g * _spence_derivative(x))

_lambertw = Op(
    "scipy.special.lambertw",
    lambda z, k, *, tol: special.lambertw(z, k, tol),
    lambda g, out: g * (np.exp(-out) / (1 + out)),
    no_derivative("scipy.special.lambertw", "k"),
    structure=Elementwise(),
    host_only=True,
)


@composite(special.lambertw)
def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Any:
    return _lambertw(z, k, tol=tol)

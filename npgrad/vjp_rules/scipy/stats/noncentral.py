"""Derivatives of the noncentral chi-squared distribution in its degrees of freedom."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from npgrad.core.registry import handlers
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.vjp_rules.scipy.special import hypergeometric
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.accuracy import (
    STEP,
    Method,
    accurate,
    differenced,
    everywhere,
    times,
)
from npgrad.vjp_rules.scipy.special.bessel import in_order
from npgrad.vjp_rules.scipy.stats.scores import gamma_score
from npgrad.vjp_rules.slopes import double


def _density(z: Any, df: Any, nc: Any) -> Any:
    return handlers[stats.rv_continuous.pdf](stats.ncx2, z, df, nc)


def df_score(z: Any, df: Any, nc: Any) -> Any:
    """Differentiate the log-density in ``df``.

    The density is the central one times ``hyp0f1``, which is computed as a Bessel function for
    large arguments.
    """
    z, half, nc = double(z), double(df) / 2, double(nc)
    far = nc * z > 400 * (half + 1)
    point = np.where(far, 0.0, nc * z / 4)
    series = hypergeometric.derivative("hyp0f1", 0, half, point) / special.hyp0f1(half, point)
    order, x, shift = np.where(far, half - 1, 1.0), np.where(far, z, 30.0), np.where(far, nc, 30.0)
    root = np.sqrt(shift * x)
    bessel = np.log(x / shift) / 2 + in_order("ive", order, root) / special.ive(order, root)
    return np.where(far, bessel, gamma_score(z / 2, half) + series) / 2


def _cdf_derivative_fn(z: Any, df: Any, nc: Any, *, order: int) -> Any:
    """Differentiate in ``df`` by finite differences of the nearer tail, where SciPy is accurate."""

    def run(df: Any, nc: Any, z: Any) -> tuple[Any, Any]:
        is_upper = z > df + nc

        def tail(df: Any) -> Any:
            values = np.empty(df.shape)
            values[:, is_upper] = -stats.ncx2.sf(z[is_upper], df[:, is_upper], nc[is_upper])
            values[:, ~is_upper] = stats.ncx2.cdf(z[~is_upper], df[:, ~is_upper], nc[~is_upper])
            return values

        rate = np.abs(np.log(z / (df + nc))) + 3 / np.sqrt(df + 2 * nc + 1)
        return differenced(tail, df, np.minimum(STEP / rate, df / 6), order)

    derivative = accurate([Method(everywhere, run)], df, nc, z, is_complex=False)
    return np.where((z <= 0) | (z == np.inf), 0.0, derivative)


def _mixed(z: Any, df: Any, nc: Any, order: int) -> Any:
    if order > 1:
        raise NonDifferentiableError(
            "scipy.stats.ncx2.cdf cannot be differentiated twice in df and then in another "
            "argument. Use finite differences for this third derivative."
        )
    return _density(z, df, nc) * df_score(z, df, nc)


_cdf_derivative: Op = Op(
    "ncx2_cdf_derivative",
    _cdf_derivative_fn,
    lambda g, z, df, nc, order: g * _mixed(z, df, nc, order),
    lambda g, z, df, nc, order: times(g, _cdf_derivative(z, df, nc, order=order + 1)),
    lambda g, z, df, nc, order: g * -_mixed(z, df + 2, nc, order),
    structure=Elementwise(),
    label="scipy.stats.ncx2",
    host_only=True,
)


def df_shift(z: Any, df: Any, nc: Any) -> Any:
    z, df, nc = map(double, (z, df, nc))
    return _cdf_derivative(z, df, nc, order=1) / _density(z, df, nc)

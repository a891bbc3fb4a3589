"""Calls into statsmodels, as its users write them."""

import numpy as np
import statsmodels.api as sm

PACKAGE = "statsmodels"
FIELD = "statistics and econometrics"

_RNG = np.random.default_rng(1)
_DESIGN = sm.add_constant(_RNG.uniform(0.5, 3.0, (40, 2)))
_COUNTS = _RNG.poisson(np.exp(_DESIGN @ [0.2, 0.5, -0.2]))
_RESPONSE = _DESIGN @ [1.0, 2.0, -0.5] + _RNG.normal(0.0, 0.3, 40)
_SERIES = np.convolve(_RNG.normal(size=62), [1.0, 0.6, 0.3], mode="valid")


def poisson_log_likelihood(x=(0.3, 0.4, -0.15)):
    """Log-likelihood of a Poisson generalised linear model."""
    return sm.GLM(_COUNTS, _DESIGN, family=sm.families.Poisson()).loglike(x)


def profiled_least_squares(x=(1.4, 0.7)):
    """Residual sum of squares of a regression on transformed regressors."""
    regressors = np.column_stack([_DESIGN[:, 1] ** x[0], np.exp(-x[1] * _DESIGN[:, 2])])
    return sm.OLS(_RESPONSE, sm.add_constant(regressors)).fit().ssr


def arma_log_likelihood(x=(0.4, 0.25, 1.2)):
    """Log-likelihood of an ARMA(1, 1) model in state-space form."""
    return sm.tsa.SARIMAX(_SERIES, order=(1, 0, 1)).loglike(x)

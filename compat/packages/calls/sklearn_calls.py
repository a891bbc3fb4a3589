"""Calls into scikit-learn, as its users write them."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

PACKAGE = "scikit-learn"
FIELD = "machine learning"

_RNG = np.random.default_rng(2)
_X = _RNG.uniform(0.2, 3.0, (30, 3))
_Y = np.sin(_X[:, 0]) + 0.5 * _X[:, 1] + _RNG.normal(0.0, 0.1, 30)


def gaussian_process_evidence(x=(1.5, 1.2, 0.05)):
    """Log marginal likelihood by kernel hyperparameters."""
    kernel = x[0] * RBF(length_scale=x[1]) + WhiteKernel(noise_level=x[2])
    process = GaussianProcessRegressor(kernel=kernel, optimizer=None).fit(_X, _Y)
    return process.log_marginal_likelihood()


def ridge_validation_error(x=(2.0, 0.7)):
    """Validation error of a pipeline, by penalty and feature exponent."""
    features = _X ** x[1]
    model = make_pipeline(StandardScaler(), Ridge(alpha=x[0])).fit(features[:20], _Y[:20])
    return mean_squared_error(_Y[20:], model.predict(features[20:]))


def logistic_loss(x=(-0.6, 1.1, -0.2)):
    """Cross-entropy of a hand-written logistic model."""
    return log_loss(_Y > 1.5, 1 / (1 + np.exp(-_X @ x)))

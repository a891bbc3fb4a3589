"""Calls into filterpy, as its users write them."""

import numpy as np
from filterpy.common import Q_discrete_white_noise
from filterpy.kalman import KalmanFilter, MerweScaledSigmaPoints, unscented_transform

PACKAGE = "filterpy"
FIELD = "state estimation"

_READINGS = np.arange(15.0) + 0.6 * np.sin(2.3 * np.arange(15.0))


def tracking_log_likelihood(x=(0.4, 0.05)):
    """Log-likelihood of a constant-velocity filter by its noise levels."""
    tracker = KalmanFilter(dim_x=2, dim_z=1)
    tracker.x = np.array([0.0, 1.0])
    tracker.F = np.array([[1.0, 1.0], [0.0, 1.0]])
    tracker.H = np.array([[1.0, 0.0]])
    tracker.P *= 10.0
    tracker.R *= x[0]
    tracker.Q = Q_discrete_white_noise(dim=2, dt=1.0, var=x[1])
    total = 0.0
    for reading in _READINGS:
        tracker.predict()
        tracker.update(reading)
        total += tracker.log_likelihood
    return total


def unscented_radar_spread(x=(10.0, 0.6, 0.3, 0.04)):
    """A range and bearing carried to Cartesian axes by the unscented transform."""
    points = MerweScaledSigmaPoints(n=2, alpha=0.5, beta=2.0, kappa=1.0)
    distance, bearing = points.sigma_points(x[:2], np.diag(x[2:])).T
    sigmas = np.column_stack([distance * np.cos(bearing), distance * np.sin(bearing)])
    mean, covariance = unscented_transform(sigmas, points.Wm, points.Wc)
    return mean[0] + np.trace(covariance)

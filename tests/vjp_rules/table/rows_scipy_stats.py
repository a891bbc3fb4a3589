import numpy as np
from scipy import stats

import npgrad
from tests.vjp_rules.table.kit import DOUBLE, Case, Exact, each, positive, real, uniform

UNIT, COUNTS = uniform(0.1, 0.9, 2), np.array([0, 2, 5])
NORMAL = stats.multivariate_normal


def method(dist, name, *args, then=lambda result: result, **kwargs):
    via = npgrad.differentiable(lambda *a, **k: then(getattr(dist, name)(*a, **k)))
    return Case(getattr(type(dist), name), *args, via=via, dtypes=DOUBLE, host_only=True, **kwargs)


def estimated(name, points):
    sample = np.cos(np.arange(10.0) ** 2).reshape(2, 5)
    return method(stats.gaussian_kde(sample, weights=np.arange(1.0, 6)), name, points)


def covariance(n):
    """Not symmetric: SciPy reads one triangle."""
    noise = uniform(-0.2, 0.2, n, n)
    return type(noise)("covariance", lambda rng, _: np.eye(n) + noise.make(rng, False))


def probability(name, *args, frozen=False, **kwargs):
    """In a symmetric ``cov``, since it depends on SciPy's version which triangle is read."""

    def call(x, mean, cov, **limit):
        cov = (cov + cov.T) / 2
        if frozen:
            return getattr(NORMAL(mean, cov), name)(x, **limit)
        return getattr(NORMAL, name)(x, mean, cov, **limit)

    func, via = getattr(type(NORMAL), name), npgrad.differentiable(call)
    return Case(func, *args, via=via, dtypes=DOUBLE, host_only=True, **kwargs)


ROWS = [
    *[
        method(stats.gamma, name, positive(2), positive(), loc=uniform(-1, 0), scale=positive())
        for name in ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf")
    ],
    method(stats.lognorm, "ppf", UNIT, positive(), real(), positive()),
    method(stats.norm, "isf", q=UNIT, scale=positive(3, 1)),
    method(stats.t, "freeze", positive(), scale=positive(), then=lambda dist: dist.logpdf(COUNTS)),
    *[
        method(stats.binom, name, COUNTS, 6, p=uniform(0.2, 0.8))
        for name in ("pmf", "logpmf", "cdf", "logcdf", "sf", "logsf")
    ],
    *[method(stats.poisson, name, 0.4, positive(2)) for name in ("ppf", "isf")],
    method(NORMAL, "logpdf", each(real(2), real(3, 1, 2)), real(2), covariance(2)),
    method(NORMAL, "logpdf", real(3), real(), positive()),
    method(NORMAL, "pdf", real(3, 2), real(2), cov=each(positive(), positive(2))),
    method(NORMAL, "entropy", cov=covariance(3)),
    method(NORMAL, "__call__", real(2), covariance(2), then=lambda dist: dist.pdf([0.0, 1.0])),
    probability("cdf", real(3, 2), real(2), covariance(2)),
    probability("cdf", real(3), real(), positive(), lower_limit=real()),
    probability("logcdf", UNIT, UNIT, covariance(2), frozen=True, lower_limit=uniform(-2, -1, 2)),
    *[method(NORMAL([0, 1], [[1, 0.5], [0.5, 2]]), name, UNIT) for name in ("cdf", "logcdf")],
    method(stats.ncx2, "sf", positive(2), positive(), positive()),
    *[estimated(name, real(2, 3)) for name in ("evaluate", "logpdf")],
    Exact(lambda s: stats.gamma.pdf([-1.0, 0.0], 2, scale=s), [1.0, 1.0], grad=[0.0, 0.0]),
    Exact(lambda a: stats.gamma.cdf([0.0, np.inf], a, scale=a), [0.5, 0.5], grad=[0.0, 0.0]),
    Exact(lambda mu: stats.poisson.logpmf(0, mu), [0.0], grad=[-1.0]),
    Exact(lambda x: stats.norm.logsf(x), [100.0], grad=[-100.00999800099926]),
]

import numpy as np
import pytest
from scipy import stats

import npgrad
from npgrad.vjp_rules.scipy.stats.counts import COUNTS
from npgrad.vjp_rules.scipy.stats.families import FAMILIES

SHAPES = {
    "beta": (1.7, 2.6),
    "f": (3.2, 5.5),
    "truncnorm": (-0.8, 1.4),
    "genpareto": (0.3,),
    "genextreme": (-0.2,),
    "kappa4": (0.2, -0.3),
    "triang": (0.4,),
    "ncx2": (3.0, 1.6),
    "bernoulli": (0.3,),
    "geom": (0.3,),
    "nbinom": (2.5, 0.4),
    "binom": (0.4,),
}
KNOWN = {
    type(d): d for d in reversed(vars(stats).values()) if type(d) in FAMILIES | COUNTS
}.values()
LEVELS = np.array([0.15, 0.6, 0.9])
DATA = np.random.default_rng(0).gamma(3, size=(6, 2))


def differences(f, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + d) - f(x - d)) / (2 * step) for d in steps], x.shape)


def assert_right(f, x):
    x = np.array(x, float)
    value, gradient = npgrad.value_and_grad(f)(x)
    assert value == pytest.approx(f(x), rel=1e-12)
    np.testing.assert_allclose(gradient, differences(f, x), rtol=2e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore:The shape parameter of the erlang")
@pytest.mark.parametrize("dist", KNOWN, ids=lambda dist: dist.name)
def test_each_family(dist):
    shapes = SHAPES.get(dist.name, (1.6,) * dist.numargs)
    if isinstance(dist, stats.rv_discrete):
        fixed, counts = (4,) * (dist.name == "binom"), np.array([-1, 0, 1, 3, 4, 7])
        assert_right(lambda p: dist.pmf(counts, *fixed, *p) @ np.cos(counts), shapes)
        assert_right(lambda p: dist(*fixed, *p).sf(counts) @ np.cos(counts), shapes)
        return
    points = [-9.0, *dist.ppf(LEVELS, *shapes, 0.2, 1.3)]
    assert_right(lambda p: dist(*p).pdf(points).sum(), (*shapes, 0.2, 1.3))
    if dist.name.startswith("vonmises"):  # Its distribution function goes on beyond 0 and 1.
        assert_right(lambda p: dist.cdf(points, *p).sum(), (*shapes, 0.2, 1.3))
        return
    assert_right(lambda p: dist.logsf(points, *p).sum(), (*shapes, 0.2, 1.3))
    assert_right(lambda p: dist.ppf(LEVELS * p[0], *p[1:]).sum(), (1, *shapes, 0.2, 1.3))


@pytest.mark.parametrize("dist", [stats.genextreme, stats.genpareto])
def test_extreme_values_at_shape_zero(dist):
    assert_right(lambda p: np.sum(dist.logpdf(DATA, *p) + dist.cdf(DATA, *p)), [0.0, -0.1, 2.0])


@pytest.mark.parametrize(("df", "nc"), [(0.3, 0.0), (2.0, 5.0), (4.0, 900.0), (300.0, 40.0)])
@pytest.mark.parametrize("method", ["logpdf", "logcdf", "logsf"])
def test_noncentral_degrees_of_freedom(df, nc, method):
    points = stats.ncx2.ppf([1e-6, 0.3, 0.8, 1 - 1e-6], df, nc)

    def f(df):
        return getattr(stats.ncx2, method)(points, df, nc)

    step = 1e-4 * df
    got, want = npgrad.jvp(f, (df,), (1.0,))[1], (f(df + step) - f(df - step)) / (2 * step)
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-11)


def test_censored_likelihood_has_a_hessian():
    ends = np.array([0.0, 1.0, 2.5, np.inf])

    def loss(p):
        lifetime = stats.gamma(p[0], scale=p[1])
        return np.log(np.diff(lifetime.cdf(ends))).sum() + lifetime.logpdf(DATA).sum()

    npgrad.check_grads(loss, np.array([2.2, 0.9]))


@pytest.mark.filterwarnings("error")
def test_open_ends_contribute_nothing():
    edges = np.array([-np.inf, 0.0, 1.0, np.inf])

    def loss(p):
        z = (edges - p[0]) / p[1]
        truncated = stats.truncnorm.logpdf(DATA, z[1], z[3], *p)
        return np.log(np.diff(stats.norm.cdf(z))).sum() + truncated.sum()

    assert_right(loss, [0.3, 1.5])


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: stats.skew(x, bias=False) + stats.kurtosis(x) + stats.moment(x, 3),
        lambda x: stats.gmean(x) + stats.hmean(x) + stats.sem(x) + stats.variation(x),
        lambda x: stats.iqr(x) + stats.median_abs_deviation(x) + stats.trim_mean(x, 0.2),
        lambda x: stats.zscore(x)[0] + stats.describe(x).variance + stats.entropy(x),
        lambda x: np.add(*stats.pearsonr(x, DATA[:, 1])) + stats.linregress(DATA[:, 1], x).slope,
        lambda x: stats.gaussian_kde(DATA[:, 1], bw_method=x[0])(2.0)[0],
        lambda x: stats.gennorm(*x[:3]).logpdf(1.0) + stats.lognorm(x[3] / 9, scale=x[4]).mean(),
    ],
)
def test_capture_descends_into_the_rest(statistic):
    assert_right(statistic, DATA[:, 0])


def test_a_subclass_is_followed():
    class Tilted(type(stats.norm)):
        def _pdf(self, x):
            return np.exp(-(x**4))

    tilted = Tilted()
    assert_right(lambda p: tilted.pdf(0.7, *p), [0.1, 1.2])


def test_normal_with_equal_variances():
    def loss(p):
        return stats.multivariate_normal(p[:2], [[p[2], p[3]], [p[3], 1.0]]).logpdf(DATA).sum()

    npgrad.check_grads(loss, np.array([0.1, 0.2, 1.0, 0.0]))


def test_a_frozen_normal_outlives_its_transform():
    kept = []

    def loss(mean):
        kept.append(stats.multivariate_normal(mean, seed=1))
        return kept[0].logpdf([0.0, 1.0])

    npgrad.grad(loss)(np.ones(2))
    np.testing.assert_array_equal(kept[0].rvs(), stats.multivariate_normal([1, 1], seed=1).rvs())


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: stats.poisson.logpmf(x, 2.0), "poisson.logpmf .* argument k"),
        (lambda x: stats.binom.pmf(1, x, 0.5), "binom.pmf .* argument n"),
        (lambda x: stats.multivariate_normal([x, 0]).rvs(), "multivariate_normal.rvs"),
        (lambda x: stats.multivariate_normal.cdf([1, x], None, np.ones((2, 2)), True), "singular"),
        (lambda x: stats.multivariate_normal.pdf([0, 0], [0, 0], [x, 0], True), "singular"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(npgrad.NonDifferentiableError, match=message):
        npgrad.grad(f)(2.0)


def test_errors_are_scipys():
    with pytest.raises(TypeError, match="multiple values"):
        npgrad.grad(lambda x: stats.norm.pdf(x, 0, loc=1))(2.0)
    with pytest.raises(ValueError, match="positive semidefinite"):
        npgrad.grad(lambda x: stats.multivariate_normal([0, 0], [x, -1]).dim * x)(2.0)

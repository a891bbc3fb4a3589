"""``multivariate_normal.cdf``, compared with a one-factor model, which is a single integral."""

import numpy as np
import pytest
from scipy import special, stats

import npgrad

NORMAL = stats.multivariate_normal
NODES = np.linspace(-12, 12, 1201)[:, None]
HAS_RNG = "rng" in NORMAL.cdf.__code__.co_varnames

pytestmark = pytest.mark.filterwarnings("ignore:jit cannot compile")


def parameters(size):
    """Return rows of upper limits, lower limits, means, loadings and standard deviations."""
    k = np.arange(size)
    return np.array([1 + np.cos(k), np.sin(k) - 2, k / 9, np.cos(k + 0.5), 0.6 + k / 7])


def covariance(p):
    return np.outer(p[3], p[3]) + np.diag(p[4] ** 2)


def exact(p, two_sided):
    masses = special.ndtr((p[0] - p[2] - p[3] * NODES) / p[4])
    if two_sided:
        masses = masses - special.ndtr((p[1] - p[2] - p[3] * NODES) / p[4])
    return 0.02 * np.sum(np.prod(masses, axis=1) * stats.norm.pdf(NODES[:, 0]))


def cdf(p, two_sided, name="cdf"):
    limit = p[1] if two_sided else None
    return getattr(NORMAL, name)(p[0], p[2], covariance(p), lower_limit=limit)


def assert_close(got, want, tolerance):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.max(np.abs(want)))


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(
    ("size", "tolerance"), [(1, 1e-13), (2, 1e-13), (3, 1e-10), (4, 1e-8), (5, 1e-7), (6, 1e-4)]
)
def test_gradient(size, tolerance, two_sided):
    p = parameters(size)
    assert_close(npgrad.grad(cdf)(p, two_sided), npgrad.grad(exact)(p, two_sided), tolerance)


@pytest.mark.parametrize(
    "transform",
    [
        npgrad.hessian,
        lambda f: lambda p: npgrad.jvp(npgrad.grad(f), (p,), (p,))[1],
        lambda f: lambda p: npgrad.jvp(f, (p,), (p,))[1],
        lambda f: npgrad.jit(npgrad.grad(f)),
        lambda f: lambda p: npgrad.vmap(npgrad.grad(f))(np.stack([p, 1.1 * p])),
    ],
)
def test_transforms(transform):
    p = parameters(3)
    got = transform(lambda p: cdf(p, True, "logcdf"))(p)
    assert_close(got, transform(lambda p: np.log(exact(p, True)))(p), 1e-7)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("size", [2, 3])
def test_logarithm_in_a_tail(size):
    p = parameters(size)
    p[0] -= 7
    want = npgrad.grad(lambda p: np.log(exact(p, False)))(p)
    assert_close(npgrad.grad(cdf)(p, False, "logcdf"), want, 1e-8)


@pytest.mark.filterwarnings("error")
def test_infinite_and_reversed_limits():
    ends = np.array([[np.inf, 0.3, 1.0], [0.5, np.inf, np.inf], [-1.0, 0.2, 0.4]])
    starts = np.array([[-0.5, -np.inf, -1.0], [-np.inf, 0.1, -np.inf], [1.0, -np.inf, -1.0]])

    def f(p):
        return NORMAL(p[2], covariance(p)).cdf(ends, lower_limit=starts)

    def reference(p):
        limits = np.clip([ends, starts], -50, 50).swapaxes(0, 1)
        return np.stack([exact(np.vstack([each, p[2:]]), True) for each in limits])

    p = parameters(3)
    assert_close(npgrad.jacobian(f)(p), npgrad.jacobian(reference)(p), 1e-9)
    hessians = [npgrad.hessian(lambda p, h=h: h(p).sum())(p) for h in (f, reference)]
    assert_close(*hessians, 1e-8)


def test_the_gradient_in_cov_is_in_the_lower_triangle():
    got = npgrad.grad(lambda cov: NORMAL.cdf([0, 0], cov=cov))(np.eye(2))
    np.testing.assert_allclose(got, [[0, 0], [1 / (2 * np.pi), 0]], atol=1e-16)
    with pytest.warns(npgrad.GradientWarning) as caught:
        npgrad.grad(lambda r: NORMAL.cdf([0, 0], cov=[[1, r], [0, 1]]))(0.5)
    assert "not symmetric" in str(caught[0].message)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_covariance_object(frozen):
    def f(p):
        cov = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance(p)))
        x = parameters(2)[0]
        return NORMAL(cov=cov).cdf(x) if frozen else NORMAL.cdf(x, cov=cov)

    p = parameters(2)
    want = npgrad.grad(lambda p: NORMAL.cdf(parameters(2)[0], cov=covariance(p)))(p)
    assert_close(npgrad.grad(f)(p), want, 1e-12)


@pytest.mark.skipif(not HAS_RNG, reason="SciPy's integration has a generator of its own")
@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
def test_the_draws_are_those_of_the_plain_call(wrap):
    def f(p):
        seeded = NORMAL(p[2], covariance(p), seed=3)
        first = seeded.cdf(p[0]) + seeded.logcdf(p[0]) + seeded.cdf(p[0], rng=rng)
        return first + cdf(p, True) + NORMAL.cdf(p[0], p[2], covariance(p), rng=5)

    p, found = parameters(3), []
    differentiated = wrap(npgrad.value_and_grad(f))
    for each in (f, lambda p: differentiated(p)[0]):
        rng = np.random.default_rng(0)
        np.random.seed(1)
        found.append([each(p), each(p), rng.random(), np.random.random()])
    assert found[0] == found[1]

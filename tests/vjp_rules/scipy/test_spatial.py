import numpy as np
import pytest
from scipy.spatial import distance

import npgrad
from tests.vjp_rules.scipy.programs import check, normal

METRICS = "euclidean sqeuclidean cityblock chebyshev minkowski cosine correlation canberra"
WEIGHTED = [*METRICS.split(), "braycurtis"]


@pytest.mark.parametrize("metric", [*WEIGHTED, "seuclidean", "mahalanobis"])
def test_metric(metric):
    points = normal(6, 3)
    check(lambda x: distance.cdist(x / 2, x / 2, metric), points)
    check(lambda x: distance.squareform(distance.pdist(x, metric)), points)
    if metric in WEIGHTED:
        w = np.array([1.0, 2.0, 0.5])
        check(lambda x, w: distance.cdist(x, points, metric, w=w), normal(2, 3), w)
        check(getattr(distance, metric), points[0], points[1])


@pytest.mark.parametrize("columns", [2, 6])
def test_distance_to_itself(columns):
    def matern(x):
        r = distance.cdist(x, x)
        return np.sum((1 + r) * np.exp(-r)) + np.sqrt(distance.cdist(x, x, "sqeuclidean")).sum()

    npgrad.check_grads(matern, normal(3, columns))


def test_points_that_coincide():
    def f(x):
        return np.sum(distance.pdist(x) ** 2)

    assert not npgrad.grad(f)(np.ones((2, 2))).any()
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        npgrad.hessian(f)(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: distance.pdist(x, "hamming"), "hamming"),
        (lambda x: distance.pdist(x, lambda u, v: u @ v), "function as its metric"),
        (lambda x: distance.pdist(x, "minkowski", p=2 + x[0, 0]), "argument p"),
    ],
)
def test_refusals(f, name):
    with pytest.raises(npgrad.NonDifferentiableError, match=name):
        npgrad.grad(lambda x: f(x).sum())(np.eye(3))

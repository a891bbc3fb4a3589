import numpy as np
import pytest
from scipy import spatial
from scipy.spatial import distance, transform
from scipy.spatial.transform import Rotation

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


@pytest.mark.parametrize("kind", [spatial.KDTree, spatial.cKDTree])
@pytest.mark.parametrize("boxsize", [None, 1.0])
def test_nearest_neighbours(kind, boxsize):
    def f(data, x):
        found = kind(data, boxsize=boxsize).query(x, [1, 3], distance_upper_bound=0.4)[0]
        return np.where(np.isinf(found), 0, found)

    data, x = normal(9, 2) % 1, normal(5, 2) % 1
    check(f, data, x)
    check(lambda x: f(data, x), x, jit=True)
    check(lambda x: kind(data).query(x)[0], x[0])


def test_what_a_tracked_tree_cannot_follow_is_refused():
    with pytest.raises(npgrad.NonDifferentiableError, match="maxes"):
        npgrad.grad(lambda x: spatial.KDTree(x).maxes.sum())(normal(4, 2))


def test_hull_of_a_polygon():
    def f(x):
        hull = spatial.ConvexHull(x)
        return np.append(hull.points[hull.vertices], [hull.area, hull.volume])

    check(f, normal(7, 2))


needs_python_rotations = pytest.mark.skipif(
    not hasattr(transform, "_rotation_xp"), reason="needs SciPy 1.17"
)


@needs_python_rotations
def test_rotations_at_the_identity():
    check(lambda m: Rotation.from_matrix(m).as_rotvec(), np.eye(3))
    check(lambda v: Rotation.from_rotvec(v).apply([1, 2, 3]), np.zeros(3), jit=True)
    check(lambda q: Rotation.from_quat(q).as_euler("xyz"), np.array([0.0, 0, 0, 1]))


@needs_python_rotations
@pytest.mark.parametrize("n", [-1.0, 0.0, 1.0])
def test_whole_powers_of_a_rotation(n):
    check(lambda v, n: (Rotation.from_rotvec(v) ** n).as_matrix(), normal(3), n)


@needs_python_rotations
def test_stacks_of_rotations():
    def f(angles, times):
        turns = Rotation.from_euler("xyz", angles) * Rotation.from_rotvec(angles[0])
        between = transform.Slerp([0, 1, 3], turns)(times)
        return between[::-1].apply(angles[:2]) + turns.mean(angles[0] ** 2).as_mrp()

    check(f, normal(3, 3), np.array([0.4, 2.1]))
    check(lambda a, b: Rotation.align_vectors(a, b)[1], normal(4, 3), normal(5, 3)[1:])

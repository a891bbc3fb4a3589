"""A float32 or float16 gradient that is a sum of many like terms does not drift."""

import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist

import npgrad
from tests.device import standin

N = 300_000


def ones(x, *shape):
    return np.ones((N, *shape), x.dtype)


def tenth(y):
    return np.sum(y * 0.1, dtype=np.float64)


def first(x):
    return np.zeros(N, int)


# Each is a function of an array of this length, in which every element is used N times.
PROGRAMS = {
    "a bias": (20, lambda x: ones(x, 20) + x),
    "a bias of short rows": (3, lambda x: ones(x, 3) + x),
    "a scale": (20, lambda x: ones(x, 20) * x),
    "a scale of short rows": (3, lambda x: ones(x, 3) * x),
    "a bias between two axes": (3, lambda x: np.ones((N // 2, 3, 2), x.dtype) + x[:, None]),
    "broadcast_to": (3, lambda x: np.broadcast_to(x, (N, 3))),
    "tile": (3, lambda x: np.tile(x, N)),
    "repeat": (3, lambda x: np.repeat(x[None], N, axis=0)),
    "repeat by counts": (2, lambda x: np.repeat(x, [N, N])),
    "where": (3, lambda x: np.where(ones(x, 3) > 0, x, 0)),
    "assignment": (3, lambda x: np.copyto(y := np.zeros_like(x, shape=(N, 3)), x) or y),
    "a gather": (1, lambda x: x[first(x)]),
    "a gather of rows": (3, lambda x: x[None][first(x)]),
    "a gather by two indices": (1, lambda x: x[None][first(x), first(x)]),
    "take": (3, lambda x: np.take(x[:, None], first(x), axis=1)),
    "pad": (1, lambda x: np.pad(x, (0, N - 1), mode="edge")),
    "cumsum": (1, lambda x: np.cumsum(np.concatenate([x, ones(x)[1:]]))),
    "matrix times vector": (3, lambda x: ones(x, 3) @ x),
    "matrix times matrix": (6, lambda x: ones(x, 3) @ x.reshape(3, 2)),
    "outer": (3, lambda x: np.outer(ones(x), x)),
    "einsum": (3, lambda x: np.einsum("ij,j->i", ones(x, 3), x)),
    "einsum of each": (3, lambda x: np.einsum("ij,j->ij", ones(x, 3), x)),
    "cdist": (1, lambda x: cdist(ones(x, 1) / 2, x[:, None], "sqeuclidean")),
}


@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_many_uses(name, wrap):
    length, f = PROGRAMS[name]
    gradient, x = wrap(npgrad.grad(lambda x: tenth(f(x)))), np.ones(length, np.float32)
    for _ in range(2):
        assert gradient(x).dtype == np.float32
        np.testing.assert_allclose(gradient(x), N / 10, rtol=1e-4)


@pytest.mark.parametrize("name", ["a bias", "a scale", "a gather", "a gather of rows", "cumsum"])
def test_many_uses_in_float16_and_on_a_device(name):
    length, f = PROGRAMS[name]
    gradient = npgrad.grad(lambda x: tenth(f(x)))
    np.testing.assert_allclose(gradient(np.ones(length, np.float16)), N / 10, rtol=2e-3)
    moved = npgrad.asarray(np.ones(length, np.float32), device=standin.NAME)
    np.testing.assert_allclose(gradient(moved).numpy(), N / 10, rtol=1e-4)


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x[0], lambda x: x[np.array([0])]])
@pytest.mark.parametrize(
    ("dtype", "count", "rtol"), [(np.float32, 5000, 2.5e-5), (np.float16, 400, 2e-3)]
)
def test_a_long_loop(use, dtype, count, rtol):
    gradient = npgrad.grad(lambda x: sum(tenth(use(x)) for _ in range(count)))
    np.testing.assert_allclose(gradient(np.ones(1, dtype)), count / 10, rtol=rtol)


def test_a_long_loop_under_jit_and_in_the_careful_pass():
    def f(x):
        return sum(tenth(x) + tenth(x[0]) for _ in range(10)) + np.where(False, np.sqrt(x[1]), 0)

    for gradient in (npgrad.grad(f), npgrad.jit(npgrad.grad(f))):
        for x in ([1, 1], [1, 1], [1, 0]):
            np.testing.assert_allclose(gradient(np.array(x, np.float16)), [2, 1], rtol=2e-3)


def test_log_softmax_over_a_long_leading_axis():
    x = np.zeros((N, 2), np.float32)
    gradient = npgrad.grad(lambda x: tenth(special.log_softmax(x, axis=0)))(x)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


def test_add_at_keeps_the_rounding_of_numpy():
    plain, terms = np.zeros(1, np.float32), np.full(N, 0.1, np.float32)
    tracked = npgrad.asarray(plain.copy())
    for x in (plain, tracked):
        np.add.at(x, first(x), terms)
    assert tracked.numpy() == plain

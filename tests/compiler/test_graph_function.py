"""``graph``, and simplifications that never change a result."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npgrad
from npgrad import graph

X = np.array([0.5, 1.0, 2.0])
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e308, 5e-324, -2.0])


def test_listing():
    g = graph(lambda x, n: np.sum(np.sin(x) * n), X, 2)
    assert len(g) == 3
    lines = str(g).splitlines()
    assert lines[0] == "graph(x0: float64[3]):" and "np.sin(x0)" in lines[1]
    dot = g.to_dot()
    assert dot.startswith("digraph {") and dot.count("shape=box") == 3 and dot.count("->") == 4


@pytest.mark.parametrize(
    "f, length",
    [
        (lambda x: np.sin(x) + np.sin(x), 2),
        (lambda x: (np.exp(x), np.cos(x))[1], 1),
        (lambda x: np.sin(1 * x * 1 / 1) ** 1, 1),
        (lambda x: np.negative(-x), 0),
        (lambda x: x.copy().astype(float), 0),
        (lambda x: np.broadcast_to(x[0], 3) * x, 2),
    ],
)
def test_simplify(f, length):
    g = graph(f, X)
    before = len(g)
    assert len(g.simplify()) == length < before == len(g)
    for replay in g, g.simplify(), g.simplify().simplify():
        assert_array_equal(replay(X + 1), f(X + 1), strict=True)


@pytest.mark.parametrize(
    "expression",
    """
x * 0, x - x, x / x, x + 0, x - 0, 0 - x, x**0, x**2, 1 / (1 / x), np.exp(np.log(x)), (x + 1) - 1
x * 0.0, x * -0.0, x + 0.0, x + -0.0, x * True, x * 1, x * np.float64(1), x * (1 + 0j)
x * np.ones((2, 1)), x + np.zeros(8), x * np.ones(8), x / np.ones(8, "f4"), x ** np.full(8, 2)
np.where(True, x, 0), np.where(np.ones((2, 8)), x, 1), np.where(x > 0, np.ones(8), np.zeros(8))
np.broadcast_to(x[3], 8) + 1, np.broadcast_to(x, (2, 8)) * np.ones(8), -np.broadcast_to(x, (1, 8))
x[:2], x[:2:1], x[1], x[True], x[[1]], x.sum(), x.sum(keepdims=True), x.astype("f4").astype("f8")
""".strip().splitlines(),
)
@pytest.mark.parametrize("dtype", ["f8", "f4", "c16"])
@np.errstate(all="ignore")
def test_identities_hold_for_special_values(expression, dtype):
    f, x = eval(f"lambda x: ({expression})"), SPECIAL.astype(dtype)
    for got, want in zip(graph(f, np.ones(8, dtype)).simplify()(x), f(x), strict=True):
        assert_array_equal(got, want, strict=True)
        assert_array_equal(np.signbit(got.real)[want == 0], np.signbit(want.real)[want == 0])


def test_writes_are_replayed_but_not_made_while_recording():
    def f(x):
        x[0] += 1

    x = X.copy()
    g = graph(f, x)
    assert_array_equal(x, X)
    assert g.simplify()(x) is None and x[0] == 1.5


def test_a_replay_is_guarded():
    g = graph(lambda x, n: x * n if x[0] > 0 else x, X, 2).simplify()
    for args in (X[:2], 2), (X.astype("f4"), 2), (X, 3), (X,), ([X], 2):
        with pytest.raises(TypeError, match="traced with"):
            g(*args)
    with pytest.raises(ValueError, match="branch"):
        g(-X, 2)
    with pytest.raises(ValueError, match="branch"):
        npgrad.jacobian(g)(-X, 2)


def test_what_cannot_be_recorded_is_an_error():
    with pytest.raises(RuntimeError, match=r"test_graph_function.py:\d+.*bytes"):
        graph(lambda x: x * x.tobytes()[0], X)

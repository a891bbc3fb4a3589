"""A branch on exactly equal values warns if, and only if, they differ at neighbouring points."""

import dataclasses
import math
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit

X = np.array([0.0, 2.0, 2.0])
DATA = np.array([1.0, np.nan, 3.0])


@dataclasses.dataclass
class Point:
    a: float
    b: float


def filled(x):
    buffer = np.zeros(len(x) + 1)
    buffer[:-1] = x
    return buffer


def newton(a):
    root, last = 1.0, 0.0
    while root != last:
        root, last = (root + a / root) / 2, root
    return root


def fixed_point(a, close):
    y = 0.0
    while not close(new := 0.3 * np.cos(y) + a, y):
        y = new
    return y


def program(body):
    used = math, Point, filled, newton, fixed_point
    return kit.function(body, X=X, DATA=DATA, pd=pd, **{thing.__name__: thing for thing in used})


TIES = """
np.log(3.0) if x[0] == 0 else (3.0 ** x[0] - 1) / x[0]
np.sin(x[0]) / x[0] if x[0] != 0.0 else 1.0
1 / (1 + x[0]) if x[0] else 1.0
1.0 if not float(x[0]) else 1 + x[0]
1.0 if x[1] == x[2] else np.expm1(x[1] - x[2]) / (x[1] - x[2])
1.0 if x[1] in (1, 2) else x[1]
[5.0, 7.0][[0.0, 2.0].index(x[1])]
1.0 if np.array_equal(x, X) else x.sum()
1.0 if np.allclose(X, x) else x.sum()
1.0 if np.isclose(x, X).all() else x.sum()
1.0 if math.isclose(x[1], 2) else x.sum()
1.0 if np.isclose(x[1], b=2) else x.sum()
1.0 if {'a': x[1]} == {'a': 2} else x.sum()
1.0 if (x == X).all() else x.sum()
1.0 if all(x == X) else x.sum()
x.sum() if np.any(x != X) else 1.0
x.sum() if np.not_equal(x, X).any() else 1.0
1.0 if tuple(x) == (0.0, 2.0, 2.0) else x.sum()
1.0 if x.tolist() == X.tolist() else x.sum()
1.0 if Point(x[0], x[1]) == Point(0.0, 2.0) else x.sum()
1.0 if np.array_equal(filled(x)[:3], X) else x.sum()
1.0 if not (x - X).any() else x.sum()
1.0 if not filled(x - X).any() else x.sum()
x.sum() if np.all(x) else 1.0
1.0 if np.linalg.norm(x - X) == 0 else x.sum()
1.0 if np.abs(x - X).max() == 0 else x.sum()
d = x - X;; 1.0 if d @ d == 0 else x.sum()
1.0 if math.sqrt(x[0] * x[0] + (x[1] - 2) ** 2) == 0 else x.sum()
x.sum() if np.linalg.norm(x - X) > 0 else 1.0
x.sum() if 0 < math.hypot(x[0], x[1] - 2) else 1.0
np.where(x == 0, 1.0, np.exp(x)).sum()
x.sum() if np.any(np.abs(x - X) > 0) else 1.0
x.sum() if np.abs(x - X).max() > 1e-12 else 1.0
1.0 if np.linalg.norm(x - X) < 1e-12 else x.sum()
1.0 if x[0] == 0 and x[1] == 2 else x.sum()
x[x != 0].sum()
sum(filter(None, x))
sum(filter(bool, x))
np.where(x[0], 2, 3) * x[0]
sum(x[i] for i in np.nonzero(x)[0])
(x * pd.Series(1.0, range(3)) == 0).sum() * x[1]
np.nan_to_num(np.expm1(x) / x).sum()
y = np.expm1(x) / x;; y[np.isnan(y)] = 1;; y.sum()
y = np.expm1(x) / x;; np.where(np.isfinite(y), y, 1).sum()
np.nansum(x * np.log(x))
"""
QUIET = """
x[0] if x[0] > 0 else 0.0
-x[0] if x[0] <= 0 else x[0]
max(x[1], x[2]) + sorted([(x[1], 0), (x[2], 1)])[0][0]
1 + x[0] / 2 if abs(x[0]) < 1e-8 else np.expm1(x[0]) / x[0]
np.where(np.abs(x) < 1e-8, 1 + x / 2, np.expm1(x) / x).sum()
1.0 if abs(x[0]) < 1e-8 else np.sin(x[0]) / x[0]
r = np.linalg.norm(x - X);; 1 - (x - X) @ (x - X) / 6 if r < 1e-8 else np.sin(r) / r
y = 1.0 if x[0] == 0 and x[1] == 0 else x.sum();; y
y = x.sum() if x[0] or x[1] else 1.0;; y
x.sum() if np.any(np.abs(x - [0, 2, 5]) > 0) else 1.0
p = 1 / (1 + np.exp(-20 * x));; np.log(np.where(p == 1, 1.0, p)).sum()
newton(x[1])
fixed_point(x[1], lambda a, b: abs(a - b) < 1e-12)
fixed_point(x[1], lambda a, b: np.allclose(a, b, rtol=0, atol=1e-17))
1.0 if x[1] == 3 else x.sum()
1.0 if np.array_equal(x, [0, 2, 5]) else x.sum()
1.0 if np.allclose(x, X + [0, 0, 1e-12]) else x.sum()
1.0 if (x == [0, 2, 5]).all() else x.sum()
1.0 if np.all(np.isclose(x, [0, 2, 5])) else x.sum()
x.sum() if any(x != [0, 2, 5]) else 1.0
1.0 if tuple(x) == (0.0, 2.0, 5.0) else x.sum()
x.sum() if np.array_equal(x, x.copy()) else 1.0
x.sum() if x.any() else 1.0
x.sum() if npgrad.stop_gradient(x[0]) == 0 else 1.0
y = x + [0, 0, 1];; y[y == y.max()].sum()
b = filled(x + 1);; sum(v for v in b if v != 0)
y = x * [0, 1, 1];; y[y != 0].sum()
y = np.maximum(x - 1, 0);; np.where(y == 0, 1.0, y).sum()
K = np.exp(np.outer(x, x) / 7);; K.sum() if np.allclose(K, K.T) else 0.0
p = x + [0, 0, 1];; d = np.abs(p[:, None] - p);; np.sum(1 / np.where(d == 0, np.inf, d))
p = x + [0, 0, 1];; sum(1 / abs(a - b) for a in p for b in p if abs(a - b) > 0)
assert x[0] == 0, 'not zero';; x.sum()
if not np.isclose(x.sum(), 4): raise ValueError(f'the sum is {x.sum()}');; x[1] ** 2
np.nansum((x - DATA) ** 2 / x[1])
np.nan_to_num(np.log(x - 1)).sum()
1.0 if np.log(x[1] * 0) == -np.inf else x.sum()
"""


@pytest.fixture(autouse=True)
def no_floating_point_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("body", TIES.strip().splitlines())
def test_a_tie_warns(body):
    with pytest.warns(npgrad.GradientWarning, match=r"at <string>:\d.*Neighbouring points"):
        npgrad.grad(program(body))(X)


@pytest.mark.parametrize("body", TIES.strip().splitlines())
def test_a_replay_does_not_pass_over_a_tie(body):
    compiled = npgrad.jit(npgrad.grad(program(body)), strict=True)
    if ".index" not in body:
        compiled(X + [0.1, 0.2, 0.3])
    for _ in range(2):
        with pytest.warns(npgrad.GradientWarning, match="Neighbouring points"):
            compiled(X)


@pytest.mark.parametrize("body", QUIET.strip().splitlines())
def test_these_are_no_ties(body):
    gradient = npgrad.grad(program(body))
    compiled = npgrad.jit(gradient, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", npgrad.GradientWarning)
        for _ in range(2):
            assert_allclose(compiled(X), gradient(X))
    assert compiled.stats().replays


def test_a_cache_of_the_last_point():
    last = {}

    def model(x):
        if "x" not in last or not np.array_equal(x, last["x"]):
            last.update(x=x.copy(), value=np.sum(x**2))
        return last["value"]

    assert_allclose(npgrad.grad(lambda x: model(x) + model(x))(X), 4 * X)
    line = model.__code__.co_firstlineno + 1
    with pytest.warns(npgrad.GradientWarning, match=f"test_ties.py:{line}.*cache"):
        npgrad.grad(model)(X)


def unturned(w):
    angle = np.linalg.norm(w)
    if angle < 1e-10:
        return np.eye(3)
    return np.cos(angle) * np.eye(3) + np.sin(angle) * np.cross(np.eye(3), w / angle)


def series(w):
    if np.linalg.norm(w) < 1e-10:
        return np.eye(3) + np.cross(np.eye(3), w)
    return unturned(w)


def clipped(w):
    length = np.linalg.norm(w)
    return w if length < 1e-10 else w * np.tanh(length) / length


def sinc(angle):
    value = 1.0 if angle < 1e-10 else np.sin(angle) / angle
    return value


def coefficients(w):
    angle = np.linalg.norm(w)
    a, b = (1.0, 0.5) if angle < 1e-10 else (np.sin(angle) / angle, (1 - np.cos(angle)) / angle**2)
    return a, b


def is_small(w):
    return np.linalg.norm(w) < 1e-10


def test_a_penalty_does_not_hide_a_shortcut():
    def loss(w):
        return unturned(w)[0, 1] + np.sum((w - 1) ** 2)

    compiled = npgrad.jit(npgrad.grad(loss), strict=True)
    compiled(X)
    for gradient in npgrad.grad(loss), compiled, compiled:
        with pytest.warns(npgrad.GradientWarning, match="exactly equal"):
            gradient(np.zeros(3))


@pytest.mark.parametrize(
    "model",
    [
        series,
        clipped,
        lambda w: sinc(np.linalg.norm(w)) * w,
        lambda w: coefficients(w)[0] * w,
        lambda w: w if is_small(w) else np.sin(w),
    ],
)
def test_a_shortcut_that_keeps_its_first_order_term_is_quiet(model):
    def loss(w):
        return np.sum((model(w) - X) ** 2) + w @ w

    assert_allclose(npgrad.grad(loss)(np.zeros(3)), kit.differences(loss, np.zeros(3)), atol=1e-6)


def special(lam):
    return 1.0 if lam == 0 else np.expm1(lam) / lam


@pytest.mark.parametrize(
    "derive",
    [
        lambda: npgrad.grad(special)(0),
        lambda: npgrad.grad(special)(np.float32(0)),
        lambda: npgrad.hessian(special)(0.0),
        lambda: npgrad.jvp(special, (0.0,), (1.0,)),
        lambda: npgrad.grad(npgrad.checkpoint(lambda x: special(x) + x))(0.0),
        lambda: npgrad.grad(lambda a: npgrad.grad(lambda x: x * special(a))(1.0))(0.0),
        lambda: npgrad.differentiable(special)(npgrad.asarray(0.0, requires_grad=True)),
    ],
)
def test_in_every_style(derive):
    with pytest.warns(npgrad.GradientWarning, match="exactly equal"):
        derive()


def test_an_int_beside_floats_is_a_switch():
    def f(p):
        return p["a"] ** 2 if p["order"] == 2 else p["a"]

    assert npgrad.grad(f)({"a": 3.0, "order": 2})["a"] == 6

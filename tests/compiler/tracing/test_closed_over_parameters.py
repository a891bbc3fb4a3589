"""``Array`` objects that a compiled function reads, writes and differentiates from outside."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npgrad import asarray, grad, jit, no_grad
from npgrad.core.values import on_host

X = np.array([0.5, 1.0, 2.0])
BATCHES = [X * k for k in (1.0, -2.0, 0.5, 3.0, -1.0, 2.0)]

STEPS = {
    "descends": "w.grad = None; loss(x).backward()\nwith no_grad(): w[...] -= 0.1 * w.grad",
    "accumulates": "loss(x).backward()",
    "clears afterwards": "loss(x).backward()\nwith no_grad(): w[1:] -= w.grad[1:]\nw.grad = None",
    "scales the gradient": "loss(x).backward(); w.grad[...] *= 0.5",
    "writes through a view": "view[...] += x[1:]; return state * 2",
    "returns what it holds": "state[...] = state * x; return state",
    "branches on it": "state[...] -= x\nreturn state.sum() if state[0] > 0 else x",
    "converts it": "return x * float(state[0]) + state.numpy()",
    "returns the loss": "y = loss(x); y.backward(); return y, y.item()",
    "only reads": "with no_grad(): return loss(x)",
}


def build(body):
    w, state = asarray(X.copy(), requires_grad=True), asarray(X * 2)
    scope = {"np": np, "no_grad": no_grad, "w": w, "state": state, "view": state[1:]}
    lines = "\n".join(f"    {line}" for line in body.splitlines())
    exec(f"def loss(x): return np.sum(np.sin(w * x) * state)\ndef step(x):\n{lines}", scope)
    return scope["step"], w, state


def assert_same(got, want):
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert type(got) is type(want)
        if want is not None:
            assert_allclose(on_host(got), on_host(want))


@pytest.mark.parametrize("body", STEPS.values(), ids=STEPS)
def test_a_replay_does_what_the_function_does(body):
    (f, w, state), (g, twin, twin_state) = build(body), build(body)
    compiled = jit(g, strict=True)
    for i, x in enumerate(BATCHES * 2):
        assert_same((compiled(x), twin, twin_state, twin.grad), (f(x), w, state, w.grad))
        if i == 7:
            with no_grad():
                w += 1
                twin += 1
            w.grad = twin.grad = None
    assert compiled.stats().replays >= 4


def test_leaves_as_arguments():
    def step(w, x):
        np.sum(w * w * x).backward()

    compiled = jit(step, strict=True)
    a, b = (asarray(X.copy(), requires_grad=True) for _ in range(2))
    for w in a, a, a, b, a, b:
        compiled(w, X)
    assert_allclose(a.grad, 8 * X * X)
    assert_allclose(b.grad, 4 * X * X)
    assert compiled.stats().replays


def test_a_result_that_is_still_on_the_tape_runs_uncompiled():
    w = asarray(X.copy(), requires_grad=True)
    by_argument = jit(lambda w: np.sum(w * w))
    with pytest.warns(RuntimeWarning, match="its result still needs a call of backward"):
        by_closure = jit(lambda: np.sum(w * w))
        for _ in range(3):
            by_argument(w).backward()
            by_closure().backward()
    assert_allclose(w.grad, 12 * X)


def test_a_write_protects_what_an_older_tape_saved():
    w, c = asarray(X.copy(), requires_grad=True), asarray(X.tolist())
    bump = jit(lambda: c.__iadd__(1.0), strict=True)
    bump(), bump()
    y = np.sum(w * c)
    bump()
    y.backward()
    assert_allclose(w.grad, X + 2)


@pytest.mark.parametrize("place", [np.copy, lambda x: asarray(x.copy())])
def test_an_argument_that_is_written_by_another_name(place):
    w, other = place(X), place(X)

    def step(v):
        w[...] += v
        return v.sum()

    compiled, want = jit(step, strict=True), X.copy()
    for v in w, w, w, w, other, w, other, w:
        want += want if v is w else X
        assert float(compiled(v)) == (want if v is w else X).sum()
        assert_allclose(w, want)
    assert compiled.stats().replays


def test_outside_arrays_in_a_dataclass_that_is_differentiated():
    params = dataclasses.make_dataclass("Params", ["w"])(np.ones(10_000))
    compiled = jit(lambda: grad(lambda p: np.sum(p.w**2))(params).w, strict=True)
    for value in 1.0, 2.0, 3.0:
        params.w[...] = value
        assert_allclose(compiled(), 2 * value)


def test_threads_read_the_same_arrays():
    w = asarray(X.copy())
    compiled = jit(lambda x: np.sum(np.outer(x, w)), strict=True)
    xs = [np.ones(n % 7 + 1) for n in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(map(float, pool.map(compiled, xs))), [len(x) * X.sum() for x in xs])


def test_a_gradient_that_is_a_view_stays_one():
    w, flat = asarray(X.copy(), requires_grad=True), asarray(np.zeros(5))
    w.grad = flat[:3]
    with pytest.warns(RuntimeWarning, match="is a view"):
        f = jit(lambda: w.grad.sum())
        for total in 3, 6, 9:
            flat += 1
            assert f() == total


def test_the_caller_may_draw_from_a_generator_that_the_function_can_reach():
    rng = np.random.default_rng(0)
    idle = jit(lambda x: x if len(x) else rng.random(), strict=True)
    peeking = jit(lambda x: x + copy.deepcopy(rng).random(), strict=True)
    with pytest.warns(RuntimeWarning, match="keeps tracing.*generator rng changed"):
        for _ in range(50):
            assert_allclose(peeking(X) - idle(X), rng.random())
    assert idle.stats().traces == 1


def test_a_trace_under_no_grad_is_not_replayed_with_the_tape_on():
    w = asarray(X.copy(), requires_grad=True)
    f = jit(lambda w: np.sum(w * w))
    with no_grad():
        f(w), f(w)
    f(w).backward()
    assert_allclose(w.grad, 2 * X)

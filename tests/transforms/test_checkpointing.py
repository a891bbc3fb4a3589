"""``checkpoint`` changes what is kept, and nothing else."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import checkpoint, grad

X = np.array([0.5, 1.0, 2.0])


def chain(wrap, x):
    step = wrap(lambda h: np.tanh(h * x))
    return step(step(step(x)))


def closure_only(wrap, x):
    w = x * x
    return wrap(lambda: np.sin(w))() * w


def nested(wrap, x):
    return wrap(lambda a: wrap(lambda b: np.sin(a * b))(a * x) * a)(x)


def containers(wrap, x):
    out = wrap(lambda p, k: {"a": p[0] * p[1], "b": (np.exp(p[0]), k, p[0])})([x, X], k="text")
    return out["a"] * out["b"][2]


def argument_overwritten_later(wrap, x):
    y, c = x * 2, X.copy()
    z = wrap(lambda y, c: np.sin(y * c))(y, c)
    y *= x
    c[:] = 0
    return y * z


def writes_to_its_argument(wrap, x):
    def step(y):
        y[0] *= y[1]
        return np.sin(y)

    y = x * x
    return wrap(step)(y) * y


def returns_a_view_of_its_argument(wrap, x):
    y = x * x
    wrap(lambda y: y[1:])(y)[0] = x[0]
    return y


def returns_one_array_twice(wrap, x):
    a, b = wrap(lambda x: (np.sin(x),) * 2)(x)
    a *= x
    return b


def closes_over_a_stale_view(wrap, x):
    y = x * x
    view = y[::-1]
    y[0] = x[1]
    return wrap(lambda first: np.sin(view) * first[0])(y[:1])


def unused_infinite_slope(wrap, x):
    return wrap(lambda x: np.sqrt(x - x[0]))(x)[1:]


@pytest.mark.parametrize(
    "program",
    [
        chain,
        closure_only,
        nested,
        containers,
        argument_overwritten_later,
        writes_to_its_argument,
        returns_a_view_of_its_argument,
        returns_one_array_twice,
        closes_over_a_stale_view,
        unused_infinite_slope,
    ],
)
def test_derivatives_are_unchanged(program):
    def derivatives(wrap):
        def f(x):
            return np.sum(program(wrap, x) ** 2)

        compiled, leaf = npgrad.jit(grad(f), strict=True), npgrad.asarray(X, requires_grad=True)
        compiled(X + 1)
        f(leaf).backward()
        forward = npgrad.jvp(f, (X,), (X,))
        return *forward, grad(f)(X), npgrad.hessian(f)(X), compiled(X), leaf.grad.numpy(), f(X)

    for got, want in zip(derivatives(checkpoint), derivatives(lambda f: f), strict=True):
        assert_allclose(got, want, atol=1e-12)


def test_intermediate_values_are_freed_and_recomputed():
    made = []

    @checkpoint
    def block(x):
        inner = np.exp(x)
        made.append(weakref.ref(inner._raw))
        return np.sum(inner * inner)

    _, pullback = npgrad.vjp(block, X)
    assert [ref() for ref in made] == [None]
    assert_allclose(pullback(1.0)[0], 2 * np.exp(2 * X))
    assert [ref() for ref in made] == [None, None]


def test_random_numbers_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(RuntimeError, match="random"):
        grad(checkpoint(lambda x: np.sum(x * rng.random(3))))(X)


@pytest.mark.parametrize("rebind", [lambda w: w * 2, lambda w: w * w])
def test_a_changed_closure_is_refused_even_if_its_value_is_the_same(rebind):
    def f(x):
        w = x
        y = checkpoint(lambda: np.sin(w))()
        w = rebind(w)
        return y

    with pytest.raises(RuntimeError, match="checkpoint"):
        grad(f)(1.0)


def test_a_closure_that_is_rebound_to_an_older_equal_value_is_refused():
    def f(weights):
        h = 1.0
        for w in weights:
            h = checkpoint(lambda h: np.sin(h * w))(h)  # noqa: B023 - the mistake under test.
        return h

    with pytest.raises(RuntimeError, match="checkpoint"):
        grad(f)([1.0, 1.0])


def test_plain_calls_pass_through():
    assert_array_equal(checkpoint(np.sin)(X), np.sin(X), strict=True)

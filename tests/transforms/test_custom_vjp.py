"""Operations with rules that the user wrote."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import GradientLostError, NonDifferentiableError, grad, primitive

X = np.array([0.5, 1.0, 2.0])


@primitive
def power(x, n=2, *, scale=1.0):
    assert type(x) in (np.ndarray, np.float64, float, complex)
    return scale * x**n


power.defvjp(lambda g, out, x, n=2, scale=1.0: g * np.conj(power(x, n - 1, scale=scale * n)), None)
sincos = primitive(lambda x: (np.sin(x), np.cos(x), len(x)))
sincos.defvjp(lambda g, out, x: g[0] * out[1] - g[1] * out[0])
scaled = primitive(lambda a, b: a * b)
scaled.defvjp(lambda g, out, a, b: np.sum(g * b), lambda g, out, a, b: g * a)


@pytest.mark.parametrize(
    "mine, numpys",
    [
        (lambda x: power(x, 4, scale=3.0), lambda x: 3 * x**4),
        (lambda x: power(x[::-1])[0], lambda x: x[2] ** 2),
        (lambda x: sincos(x)[1], np.cos),
        (lambda x: (s := sincos(x))[0] * s[1] * s[2], lambda x: 1.5 * np.sin(2 * x)),
        (lambda x: scaled(x[0], x) + scaled(2.0, x), lambda x: (x[0] + 2) * x),
        (lambda x: power(x * (1 + 2j), 3).imag, lambda x: -2 * x**3),
    ],
)
def test_to_any_order_in_either_mode(mine, numpys):
    def everything(f, x):
        third = npgrad.jacobian(npgrad.jacobian(npgrad.jacobian(f)))
        return f(x), npgrad.jvp(f, (x,), (x,))[1], third(x)

    compiled = npgrad.jit(lambda x: everything(mine, x), strict=True)
    compiled(X + 1)
    for results in everything(mine, X), compiled(X):
        for got, want in zip(results, everything(numpys, X), strict=True):
            assert_allclose(got, want, atol=1e-12)


def test_backward_style_and_plain_calls():
    x = npgrad.asarray(X, requires_grad=True)
    power(x).sum().backward()
    assert_array_equal(x.grad.numpy(), 2 * X)
    assert type(power(X)) is np.ndarray and power.__name__ == "power"


def test_a_function_of_python_numbers():
    erf = primitive(math.erf)
    erf.defvjp(lambda g, out, x: g * 2 / math.sqrt(math.pi) * np.exp(-x * x))
    assert_allclose(grad(grad(erf))(1.0), -4 / math.sqrt(math.pi) / math.e)


def test_the_function_may_reuse_memory_and_the_rule_may_overwrite_g():
    workspace = np.zeros(3)

    def rule(g, out, x):
        g *= out
        return g

    exp = primitive(lambda x: np.exp(x, out=workspace))
    exp.defvjp(rule)
    got = grad(lambda x: np.sum((exp(x) + exp(2 * x) + x) * X))(X)
    assert_allclose(got, (np.exp(X) + 2 * np.exp(2 * X) + 1) * X)


def test_a_rule_may_use_its_arguments_as_scratch_space():
    def rule(g, out, x):
        x *= 2
        out[:] = 0
        return g * x

    square = primitive(lambda x: x * x)
    square.defvjp(rule)
    _, pullback = npgrad.vjp(lambda x: np.sin(x) + square(x), X)
    for _ in range(2):
        assert_allclose(pullback(np.ones(3))[0], np.cos(X) + 2 * X)


def test_a_rule_may_return_memory_that_it_reuses():
    workspace = np.zeros(3)
    double = primitive(lambda x: 2 * x)
    double.defvjp(lambda g, out, x: np.multiply(g, 2, out=workspace))
    da, db = grad(lambda a, b: np.sum(double(a) + 5 * double(b)), (0, 1))(X, X)
    assert_array_equal([da, db], [[2] * 3, [10] * 3])


def test_a_changed_list_argument_does_not_change_the_gradient():
    times = primitive(lambda x, c: x * c[0])
    times.defvjp(lambda g, out, x, c: g * c[0], None)

    def f(x):
        factors = [2.0]
        y = times(x, factors)
        factors[0] = 100.0
        return y

    assert grad(f)(1.0) == 2


def test_a_rule_that_needs_plain_arrays():
    spread = primitive(lambda x: np.repeat(x * x, 4))
    spread.defvjp(lambda g, out, x: 2 * x * np.frombuffer(g.tobytes()).reshape(-1, 4).sum(1))
    assert_array_equal(npgrad.jacobian(spread)(X), np.repeat(np.diag(2 * X), 4, axis=0))
    with pytest.raises(NonDifferentiableError, match="forward mode"):
        npgrad.jvp(spread, (X,), (X,))
    with pytest.raises(GradientLostError):
        npgrad.hessian(lambda x: np.sum(spread(x) ** 2))(X)


def test_an_unused_element_contributes_nothing():
    root = primitive(np.sqrt)
    root.defvjp(lambda g, out, x: g / (2 * out))
    assert_array_equal(grad(lambda x: root(x)[1])(np.array([0.0, 4.0])), [0, 0.25])
    with pytest.warns(npgrad.GradientWarning, match="sqrt"):
        grad(root)(0.0)


def product(a, b):
    return a * b


def right(g, out, a, b):
    return g * b


@pytest.mark.parametrize("rules", [(right,), (right, None, None), (right, 1.0)])
def test_wrong_rules_are_refused_at_once(rules):
    with pytest.raises(TypeError, match="product"):
        primitive(product).defvjp(*rules)


@pytest.mark.parametrize(
    "rules, call, error",
    [
        ((), lambda op, x: op(x, X), NonDifferentiableError),
        ((right, None), lambda op, x: op(X, x), NonDifferentiableError),
        ((right, None), lambda op, x: op(X, b=x), NonDifferentiableError),
        ((right, right), lambda op, x: op({"x": x}, X), NonDifferentiableError),
        ((right, None), lambda op, x: op(x[0], X), ValueError),
        ((lambda *_: 1.0, None), lambda op, x: op(x, X), ValueError),
        ((lambda *_: None, None), lambda op, x: op(x, X), TypeError),
    ],
)
def test_errors_name_the_operation(rules, call, error):
    op = primitive(product)
    if rules:
        op.defvjp(*rules)
    with pytest.raises(error, match="product"):
        grad(lambda x: np.sum(call(op, x)))(X)


def test_a_tracked_value_by_closure_is_an_error():
    def f(x):
        op = primitive(lambda y: y * x)
        op.defvjp(lambda g, out, y: g * x)
        return op(x)

    with pytest.raises(GradientLostError, match="argument"):
        grad(f)(2.0)

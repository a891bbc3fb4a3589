"""A ``Graph`` is differentiated, and traced again, by evaluating it through the dispatcher."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad import grad, graph, hessian, jacobian, jit, nn

X = np.array([0.5, -1.0, 2.0])


def relaxed(x):
    u = np.zeros(5)
    for i in range(3):
        edge = u[i : i + 2]
        u[i + 1] = np.sin(x[i]) * np.sum(edge) + x[i] * u[0]
        u[0] += x[i] ** 2
    return np.sum(u**2)


FUNCTIONS = {
    "writes": relaxed,
    "a mask and a branch": lambda x: np.sum(x[x > 0] ** 3) if x[0] > 0 else 0.0,
    "several results": lambda x: np.linalg.eigh(np.outer(x, x) + np.diag(X))[0] @ X**2,
    "a constant part": lambda x: np.sum(npgrad.stop_gradient(x) * x**2),
    "a gradient": lambda x: np.sum(grad(lambda x: np.sum(np.tanh(x) * abs(x)))(x) ** 2),
    "a loop over directions": lambda x: np.sum(jacobian(np.cumprod)(np.tile(x, 4)) ** 2),
}


@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_derivatives_at_another_point(f):
    recorded = graph(f, X)
    for g in recorded, recorded.simplify():
        for transform in grad, hessian, lambda f: jit(grad(f), strict=True):
            assert_allclose(transform(g)(1.1 * X), transform(f)(1.1 * X), rtol=1e-10)
        assert_allclose(npgrad.jvp(g, (1.1 * X,), (X,)), npgrad.jvp(f, (1.1 * X,), (X,)))


def test_the_backward_style():
    x = npgrad.asarray(2 * X, requires_grad=True)
    graph(relaxed, X)(x).backward()
    assert_allclose(x.grad.numpy(), grad(relaxed)(2 * X))


def test_an_outer_jit_takes_over_the_guards():
    compiled = jit(graph(lambda x: 2 * x if x[0] > 0 else x, X))
    assert_allclose([compiled(X), compiled(2 * X)], [2 * X, 4 * X])
    assert compiled.stats().replays == 1
    with pytest.raises(ValueError, match="branch"):
        compiled(-X)


def test_a_write_to_an_argument_keeps_its_gradient():
    def square_into(out, x):
        out[:] = x * x

    g = graph(square_into, np.zeros(3), X)

    def loss(x):
        out = np.zeros(3)
        g(out, x)
        return np.sum(out)

    assert_allclose(grad(loss)(X), 2 * X)


def test_simplifying_keeps_the_rules_that_are_there_for_accuracy():
    far = np.array([25.0, -400.0, 1.0])
    slope = grad(lambda x: np.sum(np.tanh(x)))
    assert_allclose(jacobian(graph(slope, X).simplify())(far), jacobian(slope)(far), rtol=1e-12)
    first = graph(lambda x: nn.log_softmax(x)[0], X).simplify()
    assert_allclose(grad(first)(np.array([50.0, 0, 0]))[0], 2 * np.exp(-50))


def test_a_warning_names_the_traced_line():
    def f(x):
        return np.sum(np.sqrt(x))

    g = graph(f, X * X)
    with pytest.warns(
        npgrad.GradientWarning, match=f"np.sqrt at .*:{f.__code__.co_firstlineno + 1}"
    ):
        grad(g)(0 * X)


def test_ties_and_kinks_warn():
    special = graph(lambda x: np.sum(np.where(x == 0, 1, np.expm1(x) / np.where(x == 0, 1, x))), X)
    assert np.isfinite(grad(special)(X)).all()
    with pytest.warns(npgrad.GradientWarning, match="exactly equal"):
        grad(special)(X - 0.5)
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        jacobian(graph(grad(lambda x: np.sum(abs(x))), X))(X - 0.5)


def test_a_shortcut_for_a_constant_is_refused():
    def product(p, q):
        return np.sum(np.polymul(p, X) * np.sum(q))

    g = graph(product, X, X)
    assert_allclose(grad(g, 1)(X, X), grad(product, 1)(X, X))
    with pytest.raises(npgrad.NonDifferentiableError, match="took for a constant"):
        grad(g)(X, X)


def doubled_without_grad(x):
    with npgrad.no_grad():
        return x * 2


def stored_without_grad(x):
    y = x * 0
    with npgrad.no_grad():
        y[:] = x
    return y


@pytest.mark.parametrize(
    "constant",
    [lambda x: x.detach(), lambda x: x[0].item(), doubled_without_grad, stored_without_grad],
)
def test_what_leaves_the_tape_is_refused(constant):
    g = graph(lambda x: np.sum(constant(x) * x), npgrad.asarray(X))
    with pytest.raises(npgrad.NonDifferentiableError, match="took for a constant"):
        g(npgrad.asarray(X, requires_grad=True))

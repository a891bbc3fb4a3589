"""Every transform, to any order, through a compiled loop."""

import numpy as np
import pytest

import npgrad
from npgrad import checkpoint, grad, hessian, hvp, jacobian, jit, jvp, optim
from npgrad.compiler.loop_report import recording_loops
from tests.compiler.loops import kit
from tests.compiler.loops.kit import V, X


def path(x, steps=30):
    u, s = np.ones(3), 0.1
    for i in range(steps):
        u[i % 3] += 0.05 * np.sin(s * x[0]) * u[i % 2]
        s = s + 0.03 * (u @ x) if s < 1 else 0.7 * s * x[2]
    return u * s


def loss(x):
    return np.sum(path(x) ** 2)


def with_a_call(x):
    u = x
    for _ in range(20):
        u = 0.8 * u + 0.1 * np.sin(np.fft.fft(u * x).real)
    return u @ u


def checkpoints_in_a_loop(x):
    step, u = checkpoint(lambda u: 0.9 * u + 0.1 * np.sin(u * x)), x
    for _ in range(12):
        u = step(u)
    return u @ u


def loop_of_checkpointed_loops(x):
    for _ in range(3):
        x = 0.5 + 0.1 * checkpoint(path)(x)
    return x @ x


def along_v(f):
    return lambda x: jvp(f, (x,), (V,))[1]


TRANSFORMS = {
    "grad": lambda: grad(loss),
    "vjp": lambda: lambda x: npgrad.vjp(path, x)[1](V),
    "jacobian": lambda: jacobian(path),
    "jvp": lambda: along_v(path),
    "hessian": lambda: hessian(loss),
    "hvp": lambda: lambda x: hvp(loss)(x, V),
    "grad of jvp": lambda: grad(along_v(loss)),
    "jvp of jvp": lambda: along_v(along_v(path)),
    "third order": lambda: grad(lambda x: hvp(loss)(x, V) @ V),
    "jacobian of hessian": lambda: jacobian(hessian(loss)),
    "hessian with a call": lambda: hessian(with_a_call),
    "jvp with a call": lambda: along_v(with_a_call),
    "grad of jit": lambda: grad(jit(loss)),
    "hessian of jit": lambda: hessian(jit(loss)),
    "checkpoint around": lambda: grad(checkpoint(loss)),
    "hessian of checkpoint": lambda: hessian(checkpoint(loss)),
    "checkpoint between": lambda: grad(loop_of_checkpointed_loops),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    kit.agrees(TRANSFORMS[name](), X)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_jit_of_a_transform_replays_whatever_the_branches_do(name):
    fast = jit(TRANSFORMS[name]())
    kit.agrees(fast, X)
    for x in (1.01 * X, 0.99 * X):
        with npgrad.no_compile():
            want = fast(x)
        kit.assert_same(fast(x), want)
    assert fast.stats().replays >= 1


def vector_rows(z):
    return [np.sin(z[k] * z[k + 1]) for k in range(40)]


def matrix_rows(z):
    return [np.outer(z[k], np.cos(z[k + 1])) for k in range(40)]


@pytest.mark.parametrize("join", [np.concatenate, np.hstack, np.vstack])
@pytest.mark.parametrize("make", [vector_rows, matrix_rows])
@pytest.mark.parametrize("step", [1, -2])
def test_the_jacobian_of_rows_that_a_loop_has_listed(join, make, step):
    def defects(z):
        rows = make(z)
        return join([*rows[::step], 2 * rows[0]])

    kit.agrees(jacobian(defects), np.linspace(0.1, 2, 400).reshape(-1, 2))


def test_a_branch_that_flips_in_a_loop_keeps_the_trace():
    fast = jit(grad(loss))
    for x in (X, 2 * X, 0.1 * X, -X):
        got = fast(x)
        with npgrad.no_compile():
            kit.assert_same(got, grad(loss)(x))
    assert fast.stats().traces == 1


def test_the_backward_style():
    def gradient(x):
        x = npgrad.asarray(x, requires_grad=True)
        npgrad.differentiable(loss)(x).backward()
        return np.asarray(x.grad)

    kit.agrees(gradient, X)


@pytest.mark.parametrize("transform", [lambda f: f, grad])
def test_a_graph_does_not_grow_with_the_iterations(transform):
    def graph_of(steps):
        f = kit.function(f"""
            s = x[0]
            for i in range({steps}):
                s = s + 0.01 * np.sin(s * x[1]) if s < 1 else s * x[2]
            return s
        """)
        return transform(f), npgrad.graph(transform(f), X)

    (_, short), (f, long) = graph_of(100), graph_of(1000)
    assert len(long) <= len(short) < 100
    with npgrad.no_compile():
        want = f(1.1 * X)
    kit.assert_same(long(1.1 * X), want)


@pytest.mark.parametrize(
    "fit",
    [
        lambda **how: optim.least_squares(lambda x: path(x, 12) - 1, X, max_nfev=3, **how),
        lambda **how: optim.minimize(loss, X, options={"maxiter": 2}, **how),
        lambda **how: optim.minimize(loss, X, method="trust-ncg", options={"maxiter": 1}, **how),
    ],
    ids=["least_squares", "minimize", "second order"],
)
def test_an_optimizer_compiles_no_loop_if_jit_is_false(fit):
    with recording_loops() as loops:
        want = fit(jit=False)
    assert loops.native_share == 0
    with recording_loops() as loops:
        got = fit()
    kit.assert_native(loops)
    kit.assert_same(got.x, want.x, 1e-6)


def test_a_loop_that_calls_a_checkpoint_stays_in_python():
    loops = kit.agrees(grad(checkpoints_in_a_loop), X, share=0)
    assert any(
        "npgrad.checkpoint" in record.obstacle[0] for record in loops.values() if record.obstacle
    )


def test_third_derivatives_through_a_list_whose_length_varies():
    def loss(x):
        cells = [0.0] * 200
        for i in range(1, 200):
            cells[i] += np.sin(cells[i - 1] + x[i % 3])
        return sum(cells)

    def second(x):
        return npgrad.jvp(lambda x: npgrad.jvp(loss, (x,), (V,))[1], (x,), (V,))[1]

    kit.agrees(npgrad.grad(second), X)

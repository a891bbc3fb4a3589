"""Indexing, views and writes give NumPy's values, and the derivatives of those values."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad.core.values import on_host
from tests.device.standin import STANDIN

RNG = np.random.default_rng(0)
X, V = RNG.uniform(0.3, 1, (2, 3, 4))

INDICES = """
1
-1, 2
np.int64(1), np.array(2)
1, 2, ...
...
()
1:
::-1, ::2
2:0:-1, -3:
1:1
None, 1, None
..., 0
[0, 2, 0]
[]
[0, 0, 2], [1, 1, 3]
[[0], [-1]], [1, 3, 1]
:, [3, 3]
1, [0, 2]
[0, 1], None, [2, 2]
range(2)
np.array([2, 0], np.uint8)
[True, False, True]
:, np.arange(4) > 1
[True, False, True], [1, 1]
x > 0.6
x[:, 0] > 0.5, 1:
True
False
np.argsort(x[:, 0])
np.argmax(x[:, 0]), np.argmin(x[0])
np.argmax(x[:, 0])
""".strip().splitlines()

PROGRAMS = """
v = y[1:][:, ::2]; v[0] = x[0, :2] ** 2
v = y[::-1].T[1:]; y[1] *= x[0]; y = v
v = y.reshape(2, 6)[1].reshape(3, 2).T; v *= v
v = y.T.reshape(-1); v[:] = 0
v = y.ravel(); v[[1, 1, 5]] = x[0, :3]
a, b = y[:2], y[1:]; a *= b; b += a
y[1:] = y[:-1]
y += y[::-1]
y[:, :3] *= y[:, :3].T
y[0], y[1] = y[1], y[0]
y[[0, 1]] = y[[1, 0]]
y[0] = y[0]
y[[0, 0]] += x[1:]
y[0] = x[None, None, 1]
y[0] = [x[0, 0], 1, 2, x[1, 1]]
z = y * y; y[:] = 0; y += z
z = np.exp(y); v = z[0]; v *= 2; y = z
z = np.sin(y[1]); y[1, 1:] = 3; y = y * z
y += 1.5; y -= x; y *= 2; y /= x + 1; y **= 2; y %= 7.7
y += 1; y += np.float32(2); y += [1, 2, 3, 4]; y += x[0]
y @= x.T @ x / 9
y //= 0.37; y += x
v = y[1, 2, ...]; v *= x[0, 0]
np.multiply(y[0], y[1], out=y[1])
np.add.at(y[1:], ([0, 0], [1, 1]), x[0, :2] ** 2)
z = np.zeros_like(x); v = z[1:]; z[1] = x[0] ** 2; y = v
z = np.ones((3, 4), like=x); w = z * x; z.T[1:] = x.T[:3]; y = z * w
z = np.zeros_like(x); z[0] = x[0]; z[1] = z[0] * x[1]; z[2] = z[1] * z[0]; y = z
v = np.broadcast_to(y[0], (2, 4)); y[0] *= x[1]; y = v * v[1]
v = np.broadcast_to(y[:, :1], (3, 5))[1:, ::2]; y *= x; y = v
z = y[0, 0, ...].copy(); v = np.broadcast_to(z, 4); z *= x[1, 1]; y = v[1:] * x[0, 1:]
y *= x[0, 1]; y = y[[0], 2] + np.diagonal(y)
y = np.sign(np.broadcast_to(y[0], (3, 4))) * y
z = y * (1 + 2j); z.real[0] = x[1] ** 2; y = z
z = y * (1 + 2j); v = z.imag.T; v[1:] *= x.T[1:]; y = z * z
z = y * (1 + 2j); v = z[::2].imag; z *= z; y = v
z = y + 1j; z.imag = z.real * x; z.real = 2; y = z
z = y + 1j; z[0] = x[1]; z.imag[[0, 0], [1, 1]] = x[0, :2]; y = z
plain = np.ones(4); y = y * plain; plain[:] = 5; y = y * plain
rows = np.array([0, 1]); y = y[rows]; rows[:] = 2
mask = X > 0.6; y[mask] = 0; mask[:] = True
""".strip().splitlines()

LAYOUTS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
}


def loss_of(program):
    scope = {"np": np, "X": X}
    exec(f"def run(x):\n y = x * x\n {program}\n return y", scope)
    run = scope["run"]

    def loss(x):
        y = run(x)
        return np.sum(np.real(np.sin(y * 0.3 + np.arange(y.size).reshape(y.shape)) * (1 + 1j)))

    return loss


def difference(f, x, v):
    up, down = x.copy("K"), x.copy("K")
    up += 1e-6 * v
    down -= 1e-6 * v
    return (f(up) - f(down)) / 2e-6


def check(program, layout=np.array):
    f, x = loss_of(program), layout(X)

    def everything(x, v):
        return *npgrad.value_and_grad(f)(x), npgrad.hvp(f)(x, v)

    value, gradient, product = results = everything(x, V)
    assert_allclose(value, f(x), rtol=1e-13)
    assert_allclose(np.sum(gradient * V), difference(f, x, V), rtol=1e-6, atol=1e-7)
    assert_allclose(product, difference(npgrad.grad(f), x, V), rtol=1e-6, atol=1e-6)
    assert_allclose(npgrad.jvp(f, (x,), (V,))[1], np.sum(gradient * V), atol=1e-12)

    compiled = npgrad.jit(everything, strict=True)
    compiled(layout(X + 1e-4), V)
    for got, want in zip(compiled(x, V), results, strict=True):
        assert_allclose(got, want, atol=1e-12)

    leaf = npgrad.asarray(x, requires_grad=True)
    f(leaf).backward()
    assert_allclose(leaf.grad.numpy(), gradient, atol=1e-12)

    # An unused infinite derivative sends the same program through the masked pass.
    def with_unused_inf(x):
        return f(x) + np.sum(np.where(False, np.sqrt(0 * x), 0))

    assert_allclose(npgrad.grad(with_unused_inf)(x), gradient, atol=1e-12)
    assert_allclose(npgrad.hvp(with_unused_inf)(x, V), product, atol=1e-12)
    assert_array_equal(x, X)


USES = ["y = y[{0}]", "y[{0}] = np.cos(x[{0}])", "y[{0}] = x[1, 1]", "y[{0}] *= x[{0}]"]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("index", INDICES)
def test_indexing(index, use):
    check(use.format(index))


@pytest.mark.parametrize("index", INDICES)
def test_indexing_through_a_view(index):
    check(f"z = np.concatenate([y.T, x.T]); v = z[::-2].T; v[{index}] += x[{index}]; y = z")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_views_and_writes(program, layout):
    check(program, LAYOUTS[layout])


@pytest.mark.parametrize("program", [*PROGRAMS, *(USES[3].format(index) for index in INDICES)])
@pytest.mark.sampled(5)
def test_on_a_device(program):
    f, on_device = loss_of(program), (STANDIN.upload(X), STANDIN.upload(V))
    assert_allclose(on_host(npgrad.grad(f)(on_device[0])), npgrad.grad(f)(X), atol=1e-12)
    compiled = npgrad.jit(npgrad.hvp(f), strict=True)
    compiled(STANDIN.upload(X + 1e-4), on_device[1])
    for product in npgrad.hvp(f), compiled:
        assert_allclose(on_host(product(*on_device)), npgrad.hvp(f)(X, V), atol=1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_users_memory_as_the_root(layout):
    memory = LAYOUTS[layout](np.zeros((3, 4)))
    x, root = npgrad.asarray(X, requires_grad=True), npgrad.asarray(memory)
    view = root[1:, ::-2]
    root.T[1:][2] = x[:, 0] ** 2
    view[0] *= 3
    view.sum().backward()
    assert_allclose(memory[:, 3], X[:, 0] ** 2 * [1, 3, 1])
    assert_allclose(x.grad.numpy(), np.outer(2 * X[:, 0] * [0, 3, 1], [1, 0, 0, 0]))


def test_an_outer_buffer_joins_an_inner_level():
    def outer(a):
        buffer = a * np.ones(2)

        def inner(b):
            buffer[0] = a * b * b
            return np.sum(buffer * b)

        return npgrad.grad(inner)(2.0) + buffer[0]  # 12a + a + 4a

    assert npgrad.value_and_grad(outer)(3.0) == (51, 17)


def test_a_write_into_another_precision():
    def f(x):
        narrow, whole = np.zeros(4, "f4", like=x), np.zeros(4, int, like=x * 1)
        narrow[1:] = x[0, 1:]
        return np.sum(narrow * 2) + np.sum(whole)

    want = np.zeros((3, 4))
    want[0, 1:] = 2
    assert_array_equal(npgrad.grad(f)(X), want, strict=True)


@pytest.mark.parametrize("index", [0, slice(1), [0, 0], [True, False]])
def test_an_overwritten_element_contributes_nothing(index):
    def f(x):
        y = np.sqrt(x)
        y[index] = 1
        return y.sum()

    assert_array_equal(npgrad.grad(f)(np.array([0.0, 4.0])), [0, 0.25])


def test_a_long_loop_needs_no_recursion():
    def f(x):
        y = np.zeros_like(x)
        for i in range(1, len(x)):
            y[i] = y[i - 1] + x[i]
        return y[-1]

    assert_array_equal(npgrad.grad(f)(np.ones(3000)), np.arange(3000) > 0)


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("product", [operator.mul, np.multiply])
def test_a_write_protects_each_of_many_earlier_uses(size, product):
    def f(x):
        a = np.ones(size) * x[0]
        total = sum([np.sum(product(a, x[1])) for _ in range(300)])
        a *= 0.5
        return total

    with npgrad.no_compile():
        assert npgrad.grad(f)(np.array([2.0, 3.0])).tolist() == [900 * size, 600 * size]

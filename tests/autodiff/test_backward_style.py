"""``asarray``, ``backward``, ``.grad``, ``no_grad`` and ``detach``."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import asarray, no_grad
from tests.device import standin


def leaf(values=(1.0, 2.0, 3.0), **kwargs):
    return asarray(values, requires_grad=True, **kwargs)


def test_a_line():
    x, w, b = leaf(1), leaf(2), leaf(3)
    y = w * x + b
    y.backward()
    assert (y.item(), x.grad, w.grad, b.grad, y.grad) == (5, 2, 1, 1, None)
    assert type(y.item()) is float and y.requires_grad and not x.grad.requires_grad


@pytest.mark.parametrize("device", ["cpu", standin.NAME])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_gradient_descent(device, shape):
    w = leaf(np.ones(shape), device=device, dtype="f4")
    for _ in range(3):
        np.sum(w * w * np.float64(1)).backward()
        assert (w.grad.device, w.grad.dtype, w.grad.shape) == (device, np.float32, shape)
        with no_grad():
            w -= 0.1 * w.grad
        w.grad = None
    assert_allclose(w.numpy(), 0.8**3, rtol=1e-6)


def test_gradients_accumulate_and_are_not_shared():
    a, b, seed = leaf(), leaf(), np.ones(3)
    (a + b).backward(seed)
    a.grad *= 5
    (a + b).backward(seed)
    a.backward([1, 0, 0])
    assert_array_equal([a.grad.numpy(), b.grad.numpy(), seed], [[7, 6, 6], [2, 2, 2], [1, 1, 1]])
    a.grad[...] = 0
    a[1:][0].backward()
    assert a.grad.tolist() == [0, 1, 0]


def test_a_second_backward_needs_retain_graph():
    x = leaf(2.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    for again in y, y + x:
        with pytest.raises(RuntimeError, match="retain_graph"):
            again.backward()
    assert x.grad == 8


@pytest.mark.parametrize(
    "view", [lambda w: w[1:], lambda w: w.reshape(3, 1)[1:].T, lambda w: w[::-1][:2]]
)
def test_a_view_of_an_input_follows_its_updates(view):
    w = leaf()
    v = view(w)
    for _ in range(2):
        w.grad = None
        np.sum(v * v).backward()
        assert_array_equal(w.grad.numpy(), 2 * w.numpy() * [0, 1, 1])
        with no_grad():
            w += 1


def test_memory_is_shared_both_ways():
    plain = np.zeros(3)
    x = leaf(plain)
    plain[0] = 1
    x.numpy()[1] = 2
    x.detach()[2] = 3
    assert x.tolist() == plain.tolist() == [1, 2, 3]
    assert not np.shares_memory(asarray(plain, copy=True).numpy(), plain)
    assert np.shares_memory(asarray(plain, copy=False).numpy(), plain)
    assert asarray(x) is x


@pytest.mark.parametrize("made_from", [list, np.array])
@pytest.mark.parametrize(
    "handle",
    [lambda x: x.numpy(), lambda x: x.detach(), lambda x: np.asarray(x.detach()), leaf],
    ids=["numpy", "detach", "asarray", "twin"],
)
@pytest.mark.parametrize("early", [True, False])
def test_a_later_change_does_not_reach_the_gradient(made_from, handle, early):
    x = leaf(made_from([1.0, 2.0]))
    alias = handle(x) if early else None
    y = np.sum(x * x)
    with no_grad():
        (alias if early else handle(x))[:] = 9
    y.backward()
    assert x.grad.tolist() == [2, 4]


def test_no_grad():
    x = leaf()
    with no_grad():
        y, view = x * 2, x[1:]
        with no_grad():
            assert float(x[0]) == 1
        assert not (x + 1).requires_grad
        assert npgrad.grad(lambda t: t * t)(3.0) == 6
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: x * 2).result().requires_grad
    assert not y.requires_grad and not view.requires_grad and not view[0].requires_grad
    with pytest.raises(KeyError), no_grad():
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_as_a_decorator_and_reused():
    x, off = leaf(), no_grad()
    double = no_grad()(lambda x: 2 * x)
    for _ in range(2):
        with off:
            assert not (x + 1).requires_grad
        assert not double(x).requires_grad and (x + 1).requires_grad


def test_detached_values_are_constants():
    x = leaf()
    y = x * 1
    with no_grad():
        y[0] = 2 * x[0]
    np.sum(y * x.detach() * npgrad.stop_gradient(x)).backward()
    assert x.grad.tolist() == [0, 4, 9]


def test_a_write_through_a_detached_handle_is_a_constant():
    x = leaf()
    y = x * x
    y.detach()[0] = 5
    y.sum().backward()
    assert x.grad.tolist() == [0, 4, 6]


def test_a_tracked_write_into_a_detached_value_is_refused():
    x = leaf()
    state = (x * 2).detach()
    with pytest.raises(npgrad.GradientLostError, match="copy"):
        state += x
    state = state.copy()
    state += x
    state.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_requires_grad_can_be_switched():
    x = asarray([1.0, 2.0])
    early = x[:1]
    x.requires_grad = True
    (x.sum() + early.sum()).backward()
    assert x.grad.tolist() == [2, 1]
    x.requires_grad = False
    assert not (x * 2).requires_grad and x.grad is None


def test_copies():
    x = leaf()
    twin = copy.deepcopy(x)
    np.sum(twin + 2 * x.copy() + x.to(dtype="f4") + x.to(standin.NAME).to("cpu")).backward()
    assert (twin.grad.tolist(), x.grad.tolist()) == ([1, 1, 1], [4, 4, 4])


def test_complex():
    z = leaf([3 + 4j])
    abs(z).backward()
    (z * 1j).backward([1.0])
    assert_allclose(z.grad.numpy(), [0.6 + 0.8j - 1j])


def test_with_transforms():
    w = leaf(2.0)
    npgrad.grad(lambda x: x**3)(w).backward()
    assert w.grad == 12
    npgrad.grad(lambda x: w * w * x)(1.0).backward()
    npgrad.jit(lambda x: x * x)(w).backward()
    assert w.grad == 20


def test_a_long_chain_is_freed_without_recursion():
    x = y = leaf(1.0)
    for _ in range(20_000):
        y = y + x
    y.backward(retain_graph=True)
    del y
    assert x.grad == 20_001


@pytest.mark.parametrize(
    "statement, error, message",
    [
        ("x.backward()", ValueError, "sum"),
        ("(x[0] * 1j).backward()", ValueError, "real"),
        ("x.backward(np.ones(2))", ValueError, "shape"),
        ("x.detach().sum().backward()", RuntimeError, "requires_grad"),
        ("x += 1", RuntimeError, "no_grad"),
        ("x[1:][0] = 1", RuntimeError, "no_grad"),
        ("np.sin(x, out=x)", RuntimeError, "no_grad"),
        ("x.grad = np.ones(2)", ValueError, "shape"),
        ("(x * 2).grad = np.ones(3)", RuntimeError, "requires_grad"),
        ("(x * 2).requires_grad = False", RuntimeError, "detach"),
        ("asarray([1], int, requires_grad=True)", TypeError, "int64"),
        ("asarray(['a'])", TypeError, "numbers"),
        ("asarray([1.0], copy=False)", ValueError, "copy"),
        ("asarray(x, device='nowhere')", ValueError, "cpu"),
        ("x + x.to('standin')", ValueError, "devices"),
        ("npgrad.Array([1.0])", TypeError, "asarray"),
    ],
)
def test_bad_input(statement, error, message):
    x = leaf()
    with pytest.raises(error, match=message):
        exec(statement, {"x": x, "np": np, "asarray": asarray, "npgrad": npgrad})
    assert x.numpy().tolist() == [1, 2, 3]

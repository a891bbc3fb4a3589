"""Where arrays are, how they get there, and what happens where devices meet."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import array_api as xp
from npgrad import asarray, grad, jacobian, jit, value_and_grad
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.device import standin
from tests.device.standin.library import needs_cupy

pytestmark = pytest.mark.parametrize("gpu", standin.GPUS)
X = np.array([0.5, 1.0, 2.0])
eager_and_jit = pytest.mark.parametrize("run", [lambda f: f, lambda f: jit(f, strict=True)])


def test_ways_to_get_there(gpu):
    x = asarray(X)
    there = [
        asarray(X, device=gpu),
        x.to(gpu),
        x.to_device(gpu),
        np.zeros_like(x, device=gpu) + X,
        np.asarray(X, like=x.to(gpu)),
        np.ones(3, like=x.to(gpu)) * X,
        xp.asarray(X, device=gpu),
        pickle.loads(pickle.dumps(x.to(gpu))),
    ]
    for y in there:
        assert y.device == gpu
        assert_array_equal(y.numpy(), X)
    back = x.to(gpu, np.float32).to("cpu", np.float64)
    assert (back.device, back.dtype) == ("cpu", np.float64)
    assert f"device='{gpu}'" in repr(there[0])
    assert npgrad.device.is_available(gpu)


def test_a_family_stands_for_its_current_gpu(gpu):
    family = gpu.partition(":")[0]
    assert asarray(X, device=family).device == f"{family}:0"
    assert not npgrad.device.is_available(f"{family}:99")
    with pytest.raises(ValueError, match=f"no device '{family}:99'.*'{family}:0'"):
        asarray(X, device=f"{family}:99")


@eager_and_jit
def test_a_raw_array_is_shared_and_comes_back_raw(gpu, run):
    raw = standin.put(X, gpu)
    asarray(raw)[0] = 3.0
    f = run(value_and_grad(lambda x: np.sum(x**2)))
    for value, gradient in f(raw), f(raw):
        assert type(value) is type(gradient) is type(raw)
        assert_array_equal(on_host(gradient), [6, 2, 4])


@eager_and_jit
def test_each_gradient_arrives_on_its_inputs_device(gpu, run):
    def f(a, b, c):
        return np.sum(np.sin(a.to(gpu) * b * c).to("cpu") * a)

    compiled = run(grad(f, (0, 1, 2)))
    for scale in 1.0, 2.0:
        got = compiled(asarray(X), asarray(X, device=gpu), scale)
        want = grad(lambda a, b, c: np.sum(np.sin(a * b * c) * a), (0, 1, 2))(X, X, scale)
        assert [getattr(g, "device", "cpu") for g in got] == ["cpu", gpu, "cpu"]
        for g, expected in zip(got, want, strict=True):
            assert_allclose(on_host(g), expected)


def test_backward_crosses_devices(gpu):
    a, b = asarray(X, requires_grad=True), asarray(X, device=gpu, requires_grad=True)
    np.sum(a.to(gpu) * b**2).backward()
    assert (a.grad.device, b.grad.device) == ("cpu", gpu)
    assert_allclose(b.grad, 2 * X**2)


def test_a_graph_shows_shapes_dtypes_and_devices(gpu):
    text = str(npgrad.graph(lambda x: np.sin(x.to(gpu, np.float32)).to("cpu"), asarray(X)))
    assert f"float32[3] on {gpu} = np.sin" in text
    assert "float32[3] on cpu = to" in text


@eager_and_jit
def test_arrays_on_two_devices_are_an_error_that_names_both(gpu, run):
    for f in np.add, lambda a, b: np.concatenate([a, b]), lambda a, b: a.__setitem__(0, b[:1]):
        with pytest.raises(ValueError, match=f"'cpu' and '{gpu}'"):
            run(f)(asarray(X), asarray(X, device=gpu))


def fills_a_buffer(x):
    out = np.zeros((2, 3))
    out[0] = x**2
    out[1, 1:] += x[:-1]
    np.add.at(out, (1, [0, 0]), x[2])
    np.multiply(out[0], x, out=out[0])
    return np.sum(out[::-1].T @ out)


def fills_with_floats_first(x):
    out = np.ones(3)
    out[0] = math.exp(x[0])
    out[1:] = x[1:] * out[0]
    return np.sum(out * x) + np.array([float(x[1]), 2.0]) @ x[:2]


def accumulates(x):
    total = before = np.sum(x)
    total += x[0]
    first = x[0]
    x[0] = 7.0
    return total * before * first if isinstance(total, float) and isinstance(x, np.ndarray) else 0


def looks_things_up(x):
    table = np.array([3.0, 5.0, 7.0])
    table[x > 1.5] = 4.0
    return np.sum(table[np.argsort(-x)] * x) + x[np.argmax(x)] * round(x[1], 1) + x.tolist()[0]


@eager_and_jit
@pytest.mark.parametrize(
    "f", [fills_a_buffer, fills_with_floats_first, accumulates, looks_things_up]
)
def test_the_device_is_the_only_change(gpu, f, run):
    compiled = run(value_and_grad(f))
    for x in X, X + 0.01, X + 0.02:
        got, want = compiled(asarray(x, device=gpu)), value_and_grad(f)(x)
        assert got[1].device == gpu
        assert_allclose(on_host(got[0]), want[0])
        assert_allclose(on_host(got[1]), want[1])


def test_a_buffer_that_existed_before_gets_the_true_values(gpu):
    buffer = np.ones(4)

    def f(x):
        buffer[1:] = x * 2
        return buffer.sum()

    assert_array_equal(grad(f)(asarray(X, device=gpu)), [2, 2, 2])
    assert_array_equal(buffer, [1, 1, 2, 4])


def test_a_tracked_python_float_stays_weak(gpu):
    data = asarray(X, np.float32, device=gpu)
    assert value_and_grad(lambda c: np.sum(c * data))(2.0)[0].dtype == np.float32


def test_a_host_copy_cannot_be_written_to_by_mistake(gpu):
    x = asarray(X, device=gpu)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 1
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)
    with pytest.raises(npgrad.GradientLostError):
        np.asarray(asarray(x, requires_grad=True))


def test_a_trip_through_the_host_warns_once(gpu):
    with standin.host_trips() as trips:
        for _ in range(2):
            roots = np.roots(asarray([1.0, -3.0, 2.0], device=gpu))
    assert roots.device == gpu
    assert sum(trip.startswith("np.roots") for trip in trips) == 1


@pytest.mark.parametrize(
    "setup, message",
    [
        ("sys.modules['cupy'] = None", "needs CuPy.*pip install"),
        pytest.param("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "driver", marks=needs_cupy),
    ],
)
def test_what_is_missing_is_named(gpu, setup, message):
    script = f"""
import os, re, sys, npgrad
assert "cupy" not in sys.modules
{setup}
assert not npgrad.device.is_available("cuda")
try:
    npgrad.asarray([1.0], device="cuda")
except RuntimeError as error:
    sys.exit(not re.search({message!r}, str(error)))
sys.exit(1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@eager_and_jit
def test_numpy_parameters_meet_data_on_a_gpu_and_give_numpy_results(gpu, run):
    data = asarray(np.outer(X, X), device=gpu)
    for transform, f in (
        (value_and_grad, lambda w: np.sum(data @ w)),
        (jacobian, lambda w: data @ w),
    ):
        compiled = run(transform(f))
        for result in flatten([compiled(X), compiled(X)])[0]:
            assert isinstance(result, np.ndarray | np.float64)
    fit = npgrad.optim.minimize(lambda w: np.sum((w - data[1]) ** 2), np.zeros(3))
    assert_allclose(fit.x, X, atol=1e-6)

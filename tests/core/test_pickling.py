"""Decorated functions, arrays, models and optimisers through pickle, cloudpickle and deepcopy."""

import copy
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import checkpoint, differentiable, grad, jit, nn, optim, primitive
from tests.device import standin

X = np.array([0.7, 1.3, 2.1])


def through(library, protocol):
    return lambda obj: pickle.loads(library.dumps(obj, protocol))


COPIERS = {
    **{f"pickle {protocol}": through(pickle, protocol) for protocol in (2, 4, 5)},
    "cloudpickle": through(cloudpickle, 5),
    "deepcopy": copy.deepcopy,
}
each_way = pytest.mark.parametrize("duplicate", COPIERS.values(), ids=COPIERS)


@jit
def compiled(x):
    return np.sum(x**2)


@grad
def slope(x):
    return np.sum(x**2)


@primitive
def square(x):
    return x**2


square.defvjp(lambda g, out, x: 2 * g * x)


@jit
@npgrad.value_and_grad
@checkpoint
@differentiable
def stacked(x):
    return np.sum(square(x))


class Scaled:
    def __init__(self, scale):
        self.scale = scale
        self.fast = jit(self.plain)

    def plain(self, x):
        return self.scale * x

    @jit
    def method(self, x):
        return self.scale * x

    @staticmethod
    @jit
    def static(x):
        return 3 * x

    @classmethod
    @jit
    def of_class(cls, x):
        return 3 * x


@each_way
@pytest.mark.parametrize("f", [compiled, slope, square, stacked, Scaled.method, Scaled.static])
def test_a_decorated_function_goes_by_its_name(duplicate, f):
    assert duplicate(f) is f


@each_way
def test_what_is_made_of_decorated_functions(duplicate):
    assert_allclose(duplicate(jit(grad(compiled)))(X), 2 * X)
    assert_allclose(duplicate(npgrad.jacobian(square))(X), np.diag(2 * X))
    assert_allclose(duplicate(functools.partial(slope, X))(), 2 * X)
    for name in "fast", "method", "static", "of_class":
        assert_allclose(duplicate(getattr(Scaled(3), name))(X), 3 * X)


def test_a_shallow_copy_is_a_function_of_its_own():
    other = copy.copy(square).defvjp(lambda g, out, x: g)
    assert (grad(other)(3.0), grad(square)(3.0)) == (1, 6)
    assert copy.copy(compiled).stats().traces == 0


SCRIPT = """
import pickle, sys, cloudpickle, numpy as np, npgrad
@npgrad.primitive
def square(x): return x * x
square.defvjp(lambda g, out, x: 2 * g * x)
@npgrad.jit
@npgrad.checkpoint
def power(x, n): return power(square(x), n - 1) if n else x
class Model:
    @npgrad.grad
    def slope(x): return power(x, 2)
things = power, square, Model.slope
assert all(pickle.loads(pickle.dumps(f)) is f for f in things)
assert cloudpickle.dumps(things) == cloudpickle.dumps(things)
sys.stdout.buffer.write(cloudpickle.dumps(things))
"""


def test_cloudpickle_takes_the_functions_of_a_script_along():
    root = Path(npgrad.__file__).parents[1]
    things = pickle.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=root))
    for power, square, slope in things, COPIERS["cloudpickle"](things):
        assert (power(2.0, 2), grad(square)(3.0), slope(2.0)) == (16, 6, 32)


@each_way
@pytest.mark.parametrize("device", ["cpu", standin.NAME])
def test_an_input_of_backward_stays_one(duplicate, device):
    x = npgrad.asarray(X, np.float32, device=device, requires_grad=True)
    np.sum(x).backward()
    with npgrad.no_grad():
        quietly = duplicate(x)
    twin, same = duplicate([x, x])
    assert twin is same
    for y in twin, quietly:
        assert (y.requires_grad, y.grad, y.dtype, y.device) == (True, None, x.dtype, device)
        np.sum(y**2).backward()
        assert_allclose(y.grad.numpy(), 2 * X, 1e-6)
    assert_array_equal(x.grad.numpy(), 1)


def test_a_pickle_that_would_cut_a_gradient_is_refused():
    x = npgrad.asarray(X, requires_grad=True)
    for cut in (
        lambda: pickle.dumps(2 * x),
        lambda: pickle.dumps(x[1:]),
        lambda: grad(lambda x: len(pickle.dumps(x)) * 1.0)(x),
        lambda: grad(lambda model: len(pickle.dumps(model)) * 1.0)(Network()),
    ):
        with pytest.raises(npgrad.GradientLostError):
            cut()


def test_memory_that_is_shared_in_a_pickle_may_still_be_overwritten():
    plain = X.copy()
    plain, x = COPIERS["pickle 4"]((plain, npgrad.asarray(plain, requires_grad=True)))
    loss = np.sum(x**2)
    plain[:] = 0
    loss.backward()
    assert_allclose(x.grad.numpy(), 2 * X)
    assert not x.numpy().any()


class Network(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(3, 4, rng=0), nn.Linear(4, 2, rng=1)]
        self.layers[0].owner = self
        self.tied, self.frozen = self.layers[0].bias, nn.Parameter(2.0, requires_grad=False)

    def forward(self, x):
        return self.layers[1](np.tanh(self.layers[0](x) + self.tied)) * self.frozen


def step(model, opt):
    opt.zero_grad()
    loss = np.sum(model(X) ** 2)
    loss.backward()
    opt.step()
    return loss.item()


@each_way
@pytest.mark.parametrize("device", ["cpu", standin.NAME])
@pytest.mark.parametrize(
    "make",
    [
        lambda model: optim.Adam(model.parameters(), 0.1),
        lambda model: optim.SGD(model, 0.01, momentum=0.9),
        lambda model: optim.RMSprop(dict(model.named_parameters()), np.cos),
    ],
)
def test_an_optimiser_goes_on_training_its_model(duplicate, device, make):
    model = Network().to(device)
    opt = make(model)
    step(model, opt)
    pairs = [duplicate((model, opt)), duplicate((opt, model))[::-1]]
    want = [step(model, opt) for _ in range(3)]
    for twin, its_opt in pairs:
        assert [step(twin, its_opt) for _ in range(3)] == want
        assert twin.layers[0].owner is twin and twin.frozen.item() == 2


@each_way
def test_a_loaded_optimiser_compiles(duplicate):
    model = Network()
    opt = optim.Adam(model.parameters(), 0.1)
    fast = jit(functools.partial(step, *duplicate((model, opt))), strict=True)
    assert_allclose([fast() for _ in range(5)], [step(model, opt) for _ in range(5)])
    assert fast.stats().replays


@each_way
@pytest.mark.parametrize("make", [np.array, standin.put])
def test_an_optimiser_of_plain_arrays(duplicate, make):
    params = {"w": make(X), "name": "fit"}
    twin, opt = duplicate((params, optim.SGD(params, 1.0, momentum=0.5)))
    opt.step({"w": X, "name": None})
    assert not npgrad.asarray(twin["w"]).numpy().any()
    assert_array_equal(npgrad.asarray(params["w"]).numpy(), X)


def test_a_kept_activation_is_pickled_as_a_constant():
    model = Network()
    model.layers[1].history = [model(X)]
    twin, opt = COPIERS["pickle 4"]((model, optim.SGD(model, 0.01)))
    assert not twin.layers[1].history[0].requires_grad and model.layers[1].history[0].requires_grad
    assert step(twin, opt) > step(twin, opt)

import copy
import functools
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

from npgrad import (
    asarray,
    check_grads,
    grad,
    jit,
    nn,
    no_grad,
    optim,
    stop_gradient,
    value_and_grad,
)
from tests.device import standin

WORDS, LABELS = np.array([[0, 3], [2, 1], [4, 4]]), np.array([1, 0, 4])


class Model(nn.Module):
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.embedding = nn.Embedding(5, 3, rng=rng)
        self.layers = [nn.GRUCell(3, 4, rng=rng), np.tanh, {"out": nn.Linear(4, 3, False, rng=rng)}]
        self.tied = self.embedding.weight
        self.gain = nn.Parameter(1)
        self.offset = rng.normal(size=5)
        self.rate = 0.5

    def forward(self, words):
        cell, activation, named = self.layers
        h = None
        for column in words.T:
            h = cell(self.embedding(column), h)
        return self.gain * named["out"](activation(h)) @ self.tied.T + self.offset


def loss(model):
    decay = sum(np.sum(p**2) for p in model.parameters())
    return nn.cross_entropy(model(WORDS), LABELS) + 1e-3 * decay


def assert_same_state(a, b, rtol=0):
    assert a.state_dict().keys() == b.state_dict().keys()
    for name, value in a.state_dict().items():
        assert_allclose(value, b.state_dict()[name], rtol=rtol)


def test_parameters_are_found_once_each_in_order():
    model = Model()
    model.kept = model(WORDS)
    cell = [f"layers.0.{name}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    names = ["embedding.weight", *cell, "layers.2.out.weight", "gain"]
    assert [name for name, _ in model.named_parameters()] == names
    assert list(model.state_dict()) == [*names, "offset"]
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())
    assert not isinstance(model.kept, nn.Parameter)
    assert not model.eval().layers[0].training and model.train().layers[0].training


def test_a_module_is_an_argument_of_grad():
    model = Model()
    loss(model).backward()
    compiled = jit(grad(loss), strict=True)
    for gradient in grad(loss)(model), compiled(model), compiled(model):
        assert type(gradient) is Model and gradient.tied is gradient.embedding.weight
        for g, p in zip(gradient.parameters(), model.parameters(), strict=True):
            assert_allclose(np.asarray(g), p.grad)
    assert compiled.stats().replays
    check_grads(loss, model, order=1)


def test_forward_runs_under_capture():
    class Rotation(nn.Module):
        def __init__(self):
            self.angle = nn.Parameter(0.3)

        def forward(self):
            out = np.zeros(2)
            out[0] = math.sin(self.angle)
            return out.sum()

    assert grad(lambda model: model())(Rotation()).angle.item() == pytest.approx(math.cos(0.3))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("given", [Model.parameters, lambda model: model])
def test_both_styles_train_alike_and_leave_frozen_parameters(given, compiled):
    a, b = Model(), Model()
    a.gain.requires_grad = b.gain.requires_grad = False
    first, second = optim.Adam(given(a), 0.1), optim.Adam(given(b), 0.1)

    def by_backward(model):
        model.zero_grad()
        loss(model).backward()
        first.step()

    def by_grad(model):
        second.step(grad(loss)(model))

    for step, model in (by_backward, a), (by_grad, b):
        step = jit(step, strict=True) if compiled else step
        for _ in range(6):
            step(model)
        assert not compiled or step.stats().replays >= 3
    assert_same_state(a, b, 1e-9)
    assert b.gain.item() == 1 and loss(b) < loss(Model())


def test_a_compiled_function_sees_every_change_to_its_module():
    model, f = Model(), jit(lambda model: model(WORDS) * model.training, strict=True)
    for change in "0", "0", "model.gain *= 2", "model.offset += 1", "model.eval()", "model.train()":
        with no_grad():
            exec(change)
            assert_allclose(f(model), model(WORDS) * model.training)


@pytest.mark.parametrize("gpu", standin.GPUS)
def test_to_moves_in_place(gpu):
    model, want = Model(), loss(Model()).item()
    parameters, early = model.parameters(), optim.Adam(model)
    loss(model).backward()
    assert model.to(gpu).to(np.float32) is model
    for p in parameters:
        assert (p.device, p.dtype) == (p.grad.device, p.grad.dtype) == (gpu, np.float32)
    assert loss(model).item() == pytest.approx(want, rel=1e-5)
    with pytest.raises(ValueError, match="make the optimiser after"):
        early.step()
    assert_same_state(model.to("cpu"), Model(), 1e-6)


def test_state_goes_through_savez(tmp_path):
    model, other = Model(), Model(1)
    np.savez(tmp_path / "model.npz", **model.state_dict())
    with pytest.raises(ValueError, match="'gain' has shape"):
        other.load_state_dict({**model.state_dict(), "gain": np.ones(2)})
    assert_same_state(other, Model(1))
    other.load_state_dict(np.load(tmp_path / "model.npz"))
    assert_same_state(other, model)
    model.state_dict()["gain"][...] = 5
    assert model.gain.item() == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(duplicate):
    model = Model()
    clone = duplicate(model)
    loss(clone).backward()
    optim.SGD(clone, 1.0).step()
    assert clone.tied is clone.embedding.weight and clone.gain.item() != 1
    assert model.gain.grad is None
    assert_same_state(model, Model())


def test_ravel_and_back():
    params = {"a": np.ones((2, 2), "f4"), "b": (3, "name", np.arange(2))}
    vector, unravel = nn.ravel(params)
    assert_array_equal(vector, [1, 1, 1, 1, 3, 0, 1])
    back = unravel(vector * 2)
    assert back["a"].dtype == np.float32 and back["b"][:2] == (6, "name")
    with pytest.raises(ValueError, match=r"shape \(7,\)"):
        unravel(vector[1:])
    assert_array_equal(grad(lambda x: np.sum(nn.ravel(x)[0] ** 2))(params)["b"][2], [0, 2])


def test_scipy_trains_a_module():
    vector, unravel = nn.ravel(Model())
    assert type(vector) is np.ndarray
    fit = minimize(
        value_and_grad(lambda v: loss(unravel(v))), vector, jac=True, options={"maxiter": 20}
    )
    assert loss(unravel(fit.x)).item() == pytest.approx(fit.fun) and fit.fun < 0.2


def test_layers_name_what_does_not_fit():
    with pytest.raises(ValueError, match=r"takes 3 features, but got shape \(2, 4\)"):
        nn.Linear(3, 1)(np.ones((2, 4)))
    with pytest.raises(TypeError, match="integers"):
        nn.Embedding(3, 1)([0.0])
    with pytest.raises(NotImplementedError, match="forward"):
        nn.Module()()


HOLDERS = {
    "method": lambda self, layer: self.inner,
    "closure": lambda self, layer: lambda x: self.layer(x),
    "default": lambda self, layer: lambda x, layer=layer: layer(x),
    "partial": lambda self, layer: functools.partial(nn.Linear.forward, layer),
    "jit": lambda self, layer: jit(self.inner),
    "object": lambda self, layer: Caller(layer),
}


class Caller:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class Indirect(nn.Module):
    def __init__(self, hold):
        self.layer = nn.Linear(2, 1)
        self.forward = hold(self, self.layer)

    def inner(self, x):
        return self.layer(x)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_copies_call_their_own_layers(hold):
    for model in Indirect(hold), copy.deepcopy(Indirect(hold)):
        gradient = grad(lambda model: model(np.array([2.0, 3.0]))[0])(model)
        assert [g.tolist() for g in gradient.parameters()] == [[[2, 3]], [1]]


def test_a_stored_view_of_a_parameter_is_refused():
    layer = nn.Linear(2, 2)
    layer.transposed = layer.weight.T
    with pytest.raises(TypeError, match="Linear.transposed is a view of a parameter"):
        grad(lambda layer: layer.transposed.sum())(layer)


def test_buffers_advance_under_grad():
    class Counting(nn.Module):
        def __init__(self):
            self.w, self.calls = nn.Parameter([1.0]), 0
            self.rebound, self.in_place = np.zeros(1), asarray([0.0])

        def forward(self):
            self.calls += 1
            self.rebound = self.rebound + stop_gradient(self.w)
            self.in_place += stop_gradient(self.w)
            return self.w[0]

    model = Counting()
    for _ in range(2):
        grad(Counting.forward)(model)
    assert len(model.parameters()) == 1 and model.calls == 2
    assert model.state_dict() == {"w": 1, "rebound": 2, "in_place": 2}


def test_frozen_parameters_are_neither_clipped_nor_updated():
    model = Model()
    for parameter in model.parameters():
        parameter.requires_grad = False
    model = pickle.loads(pickle.dumps(model))
    optim.clip_grad_value_(model.parameters(), 0.01)
    gradient = grad(loss)(model)
    assert optim.clip_grad_norm_(gradient, 1.0) == 0
    optim.AdamW(model).step(gradient)
    assert_same_state(model, Model())


def test_a_model_and_its_optimiser_are_copied_together():
    model = Model()
    clone, opt = copy.deepcopy((model, optim.SGD(model, 1.0)))
    opt.step(grad(loss)(clone))
    assert model.gain.item() == 1 != clone.gain.item()


def test_optim_minimize_takes_a_module():
    assert loss(optim.minimize(loss, Model(), options={"maxiter": 5}).x) < loss(Model())

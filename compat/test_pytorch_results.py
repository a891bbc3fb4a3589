"""The optimisers and layers give the numbers that ``pytorch/record.py`` recorded from PyTorch."""

import inspect
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from compat.pytorch import cases
from npgrad import nn, optim

RECORDED = json.loads(cases.RESULTS.read_text(encoding="utf-8"))


def assert_as_recorded(arrays, recorded, rtol=1e-10):
    assert arrays.keys() == recorded.keys()
    for name, x in arrays.items():
        got, want = cases.summary(x), recorded[name]
        assert got["shape"] == want["shape"], name
        kind = "values" if "values" in want else "sums"
        assert_allclose(got[kind], want[kind], rtol=rtol, atol=1e-11, err_msg=name)


def parameters(dtype):
    return [npgrad.asarray(x, requires_grad=True) for x in cases.start(dtype)]


def differentiate(f, inputs, **named_parameters):
    """Return a function's value, and its gradients in the float inputs and the parameters."""
    arrays = [npgrad.asarray(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    value = f(*arrays)
    value.backward(cases.weights(value.shape))
    leaves = {f"input {i}": x for i, x in enumerate(arrays) if x.requires_grad} | named_parameters
    return {"value": value.numpy()} | {name: np.asarray(x.grad) for name, x in leaves.items()}


@pytest.mark.parametrize("name", cases.OPTIMISERS)
def test_names_and_defaults(name):
    _, *ours = inspect.signature(getattr(optim, name)).parameters.values()
    theirs = RECORDED["signatures"][name]
    positional = [p.name for p in ours if p.kind is not p.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)]
    assert {p.name: repr(p.default) for p in ours}.items() <= theirs.items()


@pytest.mark.parametrize("label", cases.RUNS)
def test_twenty_steps(label):
    name, settings, dtype = cases.RUNS[label]
    tracked, plain = parameters(dtype), cases.start(dtype)
    cases.train(tracked, getattr(optim, name)(tracked, **settings))
    optimiser = getattr(optim, name)(plain, **settings)
    for step in range(cases.STEPS):
        gradients = npgrad.grad(cases.loss)(plain, step)
        optimiser.step(gradients if step % 3 else [gradients[0], None])
    for params in plain, [x.numpy() for x in tracked]:
        rtol = 2e-4 if dtype == "float32" else 1e-10
        assert_as_recorded({"parameters": np.stack(params)}, RECORDED["runs"][label], rtol)


@pytest.mark.parametrize("label", cases.CLIPPING)
def test_clipping(label):
    (name, args), params = cases.CLIPPING[label], parameters("float64")
    cases.loss(params, step=1).backward()
    norm = getattr(optim, name)(params, *args)
    found = {"gradients": np.stack([x.grad for x in params])}
    found |= {} if norm is None else {"norm": norm}
    assert_as_recorded(found, RECORDED["clipping"][label])


@pytest.mark.parametrize("label", cases.FUNCTIONS)
def test_functions(label):
    name, shapes, args, kwargs = cases.FUNCTIONS[label]
    found = differentiate(lambda *xs: getattr(nn, name)(*xs, *args, **kwargs), cases.arrays(shapes))
    assert_as_recorded(found, RECORDED["functions"][label])


@pytest.mark.parametrize("label", cases.CROSS_ENTROPIES)
def test_cross_entropy(label):
    target, reduction = cases.CROSS_ENTROPIES[label]
    found = differentiate(
        lambda x: nn.cross_entropy(x, target, axis=1, reduction=reduction), [cases.LOGITS]
    )
    assert_as_recorded(found, RECORDED["functions"][label])


@pytest.mark.parametrize("name", cases.LAYERS)
def test_layers_take_pytorchs_state(name):
    (sizes, inputs), recorded = cases.LAYERS[name], RECORDED["layers"][name]
    layer = getattr(nn, name)(*sizes)
    shapes = {k: x["shape"] for k, x in recorded.items() if not k.startswith(("value", "input"))}
    layer.load_state_dict(cases.layer_state(shapes))
    assert_as_recorded(differentiate(layer, inputs, **dict(layer.named_parameters())), recorded)

"""The optimisers and layers, against PyTorch's."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad import nn, optim

torch = pytest.importorskip("torch")
functional = torch.nn.functional
RNG = np.random.default_rng(0)
SETTINGS = {
    "SGD": [{"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}],
    "RMSprop": [{"alpha": 0.9, "momentum": 0.5}, {"centered": True, "eps": 0.01}],
    "Adadelta": [{"rho": 0.5, "eps": 0.01}],
    "Adam": [{"betas": (0.5, 0.7), "amsgrad": True, "eps": 0.01}],
    "AdamW": [{"amsgrad": True}],
}
COMMON = [{}, {"lr": 0.05, "weight_decay": 0.1}, {"maximize": True, "weight_decay": 0.1}]


@pytest.mark.parametrize("name", SETTINGS)
def test_names_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (optim, torch.optim))
    positional = [p.name for p in ours.values() if p.kind is not p.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)]
    assert all(p.default == theirs[p.name].default for p in ours.values())


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize("name, settings", [(n, s) for n in SETTINGS for s in COMMON + SETTINGS[n]])
def test_twenty_steps(name, settings, dtype):
    start = (RNG.normal(size=(2, 4)) * (1 + 0.5j if dtype is np.complex128 else 1)).astype(dtype)
    plain = list(start.copy())
    tracked = [npgrad.asarray(x.copy(), requires_grad=True) for x in start]
    theirs = [torch.tensor(x, requires_grad=True) for x in start]
    optimisers = [getattr(optim, name)(x, **settings) for x in (plain, tracked)]
    their_optimiser = getattr(torch.optim, name)(theirs, **settings)
    for step in range(20):

        def loss(xs, used=1 + step % 3):  # Now and then the second has no gradient.
            return sum((abs(x - 0.3) ** 3).sum() for x in xs[:used])

        gradients = npgrad.grad(loss)(plain)
        optimisers[0].step(gradients if step % 3 else [gradients[0], None])
        for optimiser, xs in (optimisers[1], tracked), (their_optimiser, theirs):
            optimiser.zero_grad()
            loss(xs).backward()
            optimiser.step()
    want = [x.detach().numpy() for x in theirs]
    for got in plain, [x.numpy() for x in tracked]:
        assert_allclose(got, want, rtol=2e-4 if dtype is np.float32 else 1e-10)


def compare(ours, theirs, *inputs):
    """Values, and gradients in the inputs."""
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    want = theirs(*tensors)
    got, pullback = npgrad.vjp(ours, *inputs)
    assert_allclose(got, want.detach(), atol=1e-12)
    g = RNG.normal(size=want.shape)
    for part, expected in zip(
        pullback(g), torch.autograd.grad(want, tensors, torch.tensor(g)), strict=True
    ):
        assert_allclose(part, expected, atol=1e-11)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("filters", [(3, 2, 3, 2), (9, 2, 1, 1)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"padding": "same", "dilation": (1, 3)},
        {"stride": (2, 3), "padding": (1, 2)},
        {"padding": 4},
    ],
)
def test_conv2d(filters, settings):
    compare(
        lambda *xs: nn.conv2d(*xs, **settings),
        lambda *xs: functional.conv2d(*xs, **settings),
        *[RNG.normal(size=shape) for shape in [(2, 2, 7, 8), filters, filters[:1]]],
    )


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((2, 3), 1)])
def test_pooling(name, settings):
    ours, theirs = getattr(nn, name), getattr(functional, name)
    compare(
        lambda x: ours(x, *settings), lambda x: theirs(x, *settings), RNG.normal(size=(2, 5, 7))
    )


@pytest.mark.parametrize(
    "name, sizes, shapes",
    [
        ("Linear", (3, 2), [(4, 5, 3)]),
        ("Conv2d", (2, 3, 2), [(1, 2, 4, 4)]),
        ("GRUCell", (3, 2), [(4, 3), (4, 2)]),
    ],
)
def test_layers_take_pytorchs_state(name, sizes, shapes):
    ours, theirs = getattr(nn, name)(*sizes), getattr(torch.nn, name)(*sizes).double()
    ours.load_state_dict(theirs.state_dict())
    with npgrad.no_grad():
        compare(ours, theirs, *[RNG.normal(size=shape) for shape in shapes])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", [RNG.integers(3, size=(4, 5)), RNG.random((4, 3, 5))])
def test_cross_entropy(target, reduction):
    compare(
        lambda x: nn.cross_entropy(x, target, axis=1, reduction=reduction),
        lambda x: functional.cross_entropy(x, torch.tensor(target), reduction=reduction),
        RNG.normal(size=(4, 3, 5)),
    )

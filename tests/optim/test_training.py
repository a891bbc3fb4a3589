"""The optimisers for training. ``compat/test_pytorch_results.py`` checks their numbers."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npgrad import asarray, grad, jit, optim, value_and_grad
from npgrad.core.pytree import flatten, map_leaves
from npgrad.core.values import on_host
from tests.device import standin

METHODS = {
    "sgd": lambda p: optim.SGD(p, 0.05, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.3, lr_decay=0.1),
    "rmsprop": lambda p: optim.RMSprop(p, 0.02, momentum=0.5, centered=True),
    "adadelta": lambda p: optim.Adadelta(p, 20.0),
    "adam": lambda p: optim.Adam(
        p, lambda n: 0.1 * min(1, (n + 1) / 3) * math.cos(n / 20), amsgrad=True
    ),
    "adamw": lambda p: optim.AdamW(p, 0.1),
}
each_method = pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
BATCHES = np.random.default_rng(0).normal(size=(10, 5, 3))


def start(dtype=np.float64):
    return {"w": np.linspace(-1, 1, 6, dtype=dtype).reshape(3, 2), "b": [np.array(0.5, dtype)]}


def loss(params, x):
    return np.mean((np.tanh(x @ params["w"]) + params["b"][0] - 2) ** 2)


def functional(make, params):
    opt = make(params)

    def step(x):
        value, gradient = value_and_grad(loss)(params, x)
        optim.clip_grad_norm_(gradient, 2.0)
        opt.step(gradient)
        return value

    return step, params, opt


def by_backward(make, params, device=None):
    params = map_leaves(lambda x: asarray(x, device=device, requires_grad=True), params)
    opt = make(params)

    def step(x):
        opt.zero_grad()
        value = loss(params, x)
        value.backward()
        optim.clip_grad_norm_(params, 2.0)
        opt.step()
        return value.item()

    return step, params, opt


def assert_close(got, want, **tolerance):
    for a, b in zip(flatten(got)[0], flatten(want)[0], strict=True):
        assert a.dtype == b.dtype
        assert_allclose(on_host(a), on_host(b), **tolerance)


@each_method
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("style", [functional, by_backward])
def test_a_compiled_step_advances_everything(make, style, dtype):
    plain_step, want, plain_opt = functional(make, start(dtype))
    step, got, opt = style(make, start(dtype))
    compiled = jit(step, strict=True)
    for x in BATCHES.astype(dtype):
        assert compiled(x) == pytest.approx(plain_step(x), rel=1e-4)
    tolerance = {"rtol": 1e-9 if dtype is np.float64 else 1e-3, "atol": 1e-7}
    assert_close((got, opt.state_dict()), (want, plain_opt.state_dict()), **tolerance)
    assert opt.state_dict()["step"] == len(BATCHES)
    assert compiled.stats().replays >= len(BATCHES) - 4
    assert loss(want, BATCHES[0]) < loss(start(), BATCHES[0])


@pytest.mark.parametrize("gpu", standin.GPUS)
def test_on_a_gpu_a_step_sends_one_flag(gpu):
    plain_step, want, _ = functional(METHODS["adamw"], start())
    params = map_leaves(lambda x: asarray(x, device=gpu), start())
    step, got, _ = functional(METHODS["adamw"], params)
    compiled = jit(step, strict=True)
    for x in BATCHES:
        plain_step(x)
        with standin.watch() as log:
            compiled(x)
    assert_close(got, want)
    assert gpu != standin.NAME or [e for e in log if e[0] == "down"] == [log[-1]] == [("down", 1)]


def test_parameters_may_be_arguments_of_the_compiled_step():
    plain_step, want, _ = functional(METHODS["adamw"], start())
    params = start()
    opt = METHODS["adamw"](params)

    @jit
    def step(params, x):
        gradient = grad(loss)(params, x)
        optim.clip_grad_norm_(gradient, 2.0)
        opt.step(gradient)

    for x in BATCHES:
        step(params, x), plain_step(x)
    assert_close(params, want)
    assert step.stats().replays


def test_a_changed_learning_rate_takes_effect_under_jit():
    w = np.zeros(2)
    opt = optim.SGD(w, lr=1.0)
    step = jit(opt.step, strict=True)
    for opt.lr in range(10):
        step(np.ones(2))
    assert_array_equal(w, [-45, -45])
    assert step.stats().traces <= 3
    with pytest.raises(AttributeError, match="only the lr"):
        opt.momentum = 0.9


def test_state_is_matched_by_name():
    first = optim.SGD({"a": np.zeros(1), "b": np.zeros(1)}, 1.0, momentum=0.5)
    first.step({"a": [2.0], "b": [0.0]})
    params = {"b": np.zeros(1), "a": np.zeros(1)}
    second = optim.SGD(params, 1.0, momentum=0.5)
    second.load_state_dict(first.state_dict())
    second.step({"a": [0.0], "b": [0.0]})
    assert params == {"a": -1, "b": 0}


@each_method
@pytest.mark.parametrize("style", [functional, by_backward])
def test_a_resumed_run_continues_bit_for_bit(make, style, tmp_path):
    step, params, opt = style(make, start())
    for x in BATCHES[:4]:
        step(x)
    np.savez(tmp_path / "state.npz", **opt.state_dict())
    resumed_step, resumed, other = style(make, map_leaves(lambda x: on_host(x).copy(), params))
    other.load_state_dict(np.load(tmp_path / "state.npz"))
    for x in BATCHES[4:]:
        assert resumed_step(x) == step(x)
    assert_close(resumed, params, rtol=0)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda s: s.pop("params.b.0.exp_avg"), "'params.b.0.exp_avg' is missing"),
        (lambda s: s.update(extra=np.ones(1)), "'extra' is not expected"),
        (lambda s: s.update({"params.b.0.exp_avg_sq": np.ones(4)}), r"has shape \(4,\), not \(\)"),
        (lambda s: s.update(step=np.array(0.5)), "has dtype float64, not int64"),
    ],
)
def test_a_mismatched_state_changes_nothing(change, message):
    opt = optim.Adam(start())
    before = opt.state_dict()
    state = {name: x + 1 for name, x in before.items()}
    change(state)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(state)
    assert_close(opt.state_dict(), before, rtol=0)


@pytest.mark.parametrize(
    "grads, message",
    [
        ({"w": np.ones((3, 2))}, "entries"),
        ({"w": np.ones((3, 2)), "b": [1.0, 2.0]}, "entries"),
        ({"w": np.ones((3, 2)), "b": [np.ones(2)]}, r"params\['b'\]\[0\] has shape \(2,\)"),
        ({"w": np.ones(2), "b": [1.0]}, "has shape"),
        ({"w": np.ones((3, 2)), "b": [1j]}, "dtype complex128"),
        (None, r"step\(grads\)"),
    ],
)
def test_a_gradient_that_does_not_fit_changes_nothing(grads, message):
    params = start()
    opt = optim.Adam(params)
    before = copy.deepcopy((params, opt.state_dict()))
    with pytest.raises((ValueError, TypeError), match=message):
        opt.step(grads)
    assert_close((params, opt.state_dict()), before, rtol=0)


@pytest.mark.parametrize(
    "params, message",
    [
        ({"b": 1.0}, r"params\['b'\] is a float"),
        ([np.arange(3)], "has dtype int64"),
        (np.broadcast_to(1.0, 3), "read-only"),
        ([asarray([1.0], requires_grad=True) * 2], "computed from other arrays"),
        ([], "no parameters"),
        ([{"params": [np.ones(1)], "lr": 0.1}], "parameter groups"),
        ([np.ones(2)] * 2, "twice"),
    ],
)
def test_what_cannot_be_updated_in_place_is_refused(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optim.SGD(params)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"betas": (1.0, 0.9)}, {"eps": -1}, {"weight_decay": float("nan")}]
)
def test_settings_are_checked(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} has to be"):
        optim.Adam(np.ones(2), **settings)


def test_views_lists_and_missing_gradients():
    memory = np.zeros((2, 4))
    opt = optim.SGD({"odd": memory[0, 1::2], "idle": memory[1], "name": "x"}, lr=1.0)
    opt.step({"odd": [1, 2], "idle": None, "name": None})
    assert_array_equal(memory, [[0, -1, 0, -2], [0, 0, 0, 0]])


def test_clipping():
    grads = {"a": np.array([3.0, 0.0], "f4"), "b": np.array([4j]), "c": None}
    assert optim.clip_grad_norm_(grads, 10) == 5
    assert optim.clip_grad_norm_(grads, 1, np.inf) == 4
    assert_allclose([*grads["a"], *grads["b"]], [0.75, 0, 1j], rtol=1e-6)
    optim.clip_grad_value_(grads, 0.5)
    assert_allclose([*grads["a"], *grads["b"]], [0.5, 0, 0.5j])
    with pytest.raises(TypeError, match="in place"):
        optim.clip_grad_value_([np.float64(2)], 1)

"""What crosses between the host and the GPU, as the stand-in logs it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npgrad import asarray, grad, jit, no_grad, value_and_grad
from tests.device import standin

RNG = np.random.default_rng(0)
INPUTS, LABELS = RNG.normal(size=(16, 5)), RNG.integers(3, size=16)
WEIGHTS = [RNG.normal(size=shape) for shape in [(5, 8), (8,), (8, 3)]]


def on_gpu(x, **options):
    return asarray(x, device=standin.NAME, **options)


def mlp(weights, inputs, labels):
    scores = np.maximum(inputs @ weights[0] + weights[1], 0) @ weights[2]
    scores = scores - scores.max(axis=1, keepdims=True)
    logs = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return -np.mean(logs[np.arange(len(labels)), labels])


def waits(log):
    return [event for event in log if event == "wait" or event[0] == "down"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_sends_one_flag_after_the_last_launch(compiled):
    f = jit(value_and_grad(mlp), strict=True) if compiled else value_and_grad(mlp)
    arguments = list(map(on_gpu, WEIGHTS)), on_gpu(INPUTS), on_gpu(LABELS)
    f(*arguments)
    with standin.watch() as log:
        _, gradient = f(*arguments)
    assert waits(log) == [log[-1]] == [("down", 1)]
    assert ("kernel" in log) == compiled
    assert_allclose(gradient[0], grad(mlp)(WEIGHTS, INPUTS, LABELS)[0])


def test_a_compiled_training_step_sends_one_flag_after_the_last_launch():
    weights = [on_gpu(w, requires_grad=True) for w in WEIGHTS]

    @jit
    def step(inputs, labels):
        mlp(weights, inputs, labels).backward()
        with no_grad():
            for w in weights:
                w -= 0.1 * w.grad
                w.grad = None

    batch, want = (on_gpu(INPUTS), on_gpu(LABELS)), WEIGHTS
    for _ in range(3):
        with standin.watch() as log:
            step(*batch)
        want = [w - 0.1 * g for w, g in zip(want, grad(mlp)(want, INPUTS, LABELS), strict=True)]
    assert waits(log) == [log[-1]] == [("down", 1)]
    assert not [event for event in log if event[0] == "up"]
    assert_allclose(weights[0].numpy(), want[0])

    with pytest.raises(IndexError):  # A failed guard changes nothing.
        step(batch[0], on_gpu(LABELS + 1))
    assert_allclose(weights[0].numpy(), want[0])


def test_a_replay_without_guards_does_not_wait():
    f, x = jit(lambda x: np.tanh(x * 2).sum(axis=0), strict=True), on_gpu(INPUTS)
    f(x)
    with standin.watch() as log:
        f(x)
    assert log == ["kernel"]


@pytest.mark.parametrize("size", [10, 20_000])
@pytest.mark.parametrize("moved_inside", [False, True])
def test_constants_are_uploaded_once_and_again_when_they_change(size, moved_inside):
    data = np.linspace(0, 1, size)
    f = jit(lambda x: x.to(standin.NAME) @ data, strict=True)
    x = asarray(np.ones(size)) if moved_inside else on_gpu(np.ones(size))
    f(x), f(x)
    with standin.watch() as log:
        f(x)
    assert log.count(("up", size)) == moved_inside
    for _ in range(3):
        data += 1
        assert float(f(x)) == pytest.approx(data.sum())


def test_filling_a_plain_buffer_stays_on_the_gpu():
    def f(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = out[i - 1] + x[i] ** 2
        return out.sum()

    x = on_gpu(np.ones(50))
    with standin.watch() as log:
        grad(f)(x)
    assert len(waits(log)) <= 2  # The buffer's true values, and the flag.

"""jit(f) gives what f gives on every call."""

import types

import numpy as np
import pytest

import npgrad
from tests.integration.traps import check

pytestmark = pytest.mark.filterwarnings("error:jit cannot compile")
GAIN = 2.0
# Each state is used several times, in case replay starts only after a warm-up.
REPEATS = range(3)


def test_pure_function_with_new_values_and_shapes():
    fast = npgrad.jit(npgrad.grad(lambda x: np.mean(x * x)))
    inputs = [np.arange(float(n)) + k for n in (2, 3, 2) for k in REPEATS]
    # All calls come first, so a reused output buffer shows up as well.
    results = [fast(x) for x in inputs]
    for x, got in zip(inputs, results, strict=True):
        check.equal(got, 2 * x / x.size)


def test_global_is_rebound(monkeypatch):
    fast = npgrad.jit(npgrad.grad(lambda x: np.sum(GAIN * x)))
    for gain in (2.0, 7.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        for _ in REPEATS:
            check.equal(fast(np.array([1.0])), [gain])


def test_closure_cell_and_attribute_change():
    model = types.SimpleNamespace(rate=1.0)
    shift = 0.0
    fast = npgrad.jit(lambda x: model.rate * x + shift)
    for state in ((1.0, 0.0), (1.0, 5.0), (3.0, 5.0)):
        model.rate, shift = state
        for _ in REPEATS:
            check.equal(fast(np.array([2.0])), [2 * state[0] + state[1]])


def test_captured_array_feeds_a_derived_constant():
    # The division involves no traced value, so a tape never sees `w` itself.
    w = np.array([1.0, 1.0])
    fast = npgrad.jit(npgrad.grad(lambda x: np.sum(x * (w / w.sum()))))
    for first in (1.0, 3.0):
        w[0] = first
        for _ in REPEATS:
            check.equal(fast(np.ones(2)), w / w.sum())


def test_branch_and_mask_follow_the_data():
    def f(x):
        kept = x[x > 0]
        return np.sum(kept) / len(kept) if x[0] > 0 else -np.sum(kept)

    fast = npgrad.jit(npgrad.grad(f))
    for x, want in (([1, 2], [0.5, 0.5]), ([1, -2], [1, 0]), ([-1, 2], [0, -1])):
        for _ in REPEATS:
            check.equal(fast(np.array(x, dtype=float)), want)


def test_random_draws_advance():
    rng, twin = np.random.default_rng(5), np.random.default_rng(5)
    noisy = npgrad.jit(lambda x: x + rng.normal(size=2))
    with pytest.warns(RuntimeWarning, match="jit cannot compile.*rng"):
        check.equal(noisy(np.ones(2)), 1 + twin.normal(size=2))
    for _ in range(4):
        check.equal(noisy(np.ones(2)), 1 + twin.normal(size=2))

"""npgrad decides when to compile by counting work, so every run makes the same decisions."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npgrad import grad, no_compile, optim
from npgrad.compiler import policy
from npgrad.compiler.policy import Policy
from npgrad.optim.auto_jit import AutoJit


def chain(x, steps):
    for _ in range(steps):
        x = np.sin(x)
    return np.sum(x)


def first_compiled_call(f, *args):
    auto = AutoJit(f, None)
    for call in range(500):
        if auto.begin_call():
            return call
        auto.eagerly(f, *args)
    return None


@no_compile()  # The loop has to cost what it does in Python.
def test_more_work_is_compiled_sooner(monkeypatch):
    monkeypatch.setattr(policy, "STARTUP_WORK", 6000)
    small, large = np.ones(2), np.ones(200_000)
    assert first_compiled_call(grad(chain), small, 1) is None
    assert first_compiled_call(grad(chain), small, 99) == policy.TRACE_CALLS + 20
    assert first_compiled_call(grad(chain), large, 1) == policy.TRACE_CALLS + 40


def test_further_traces_have_to_be_earned():
    account, traces = Policy(asked=True), 0
    for _ in range(10_000):
        account.calls += 1
        if account.wants_trace:
            account.note_trace(lambda: 1e9)
            traces += 1
    earned = policy.OVERHEAD * 10_000 / policy.TRACE_CALLS
    assert traces == pytest.approx(policy.FREE_TRACES_IF_ASKED + earned, abs=1)


def test_larger_arrays_earn_native_code_sooner():
    small, large = (policy.replays_before_native_code(work, 20) for work in (20, 2000))
    assert small == 100 * large > 1000


def test_a_slow_machine_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(policy, "STARTUP_WORK", 600)

    def fit(delay):
        calls = []

        def objective(x):
            return np.sum((x[1:] - np.exp(x[:-1] ** 2 / 9)) ** 2 * 100 + (1 - x[:-1]) ** 2)

        def callback(x):
            calls.append(x.copy())
            time.sleep(delay)

        with monkeypatch.context() as patch:
            patch.setattr(policy.Policy, "note_trace", lambda *args: calls.append(np.zeros(10)))
            optim.minimize(objective, np.zeros(10), callback=callback, options={"maxiter": 60})
        return np.array(calls)

    quick = fit(0)
    assert not quick.any(axis=1).all(), "it was never compiled"
    assert_array_equal(fit(0.01), quick)

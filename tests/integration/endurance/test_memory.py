"""Memory stays flat and bounded. ``benchmarks/endurance.py`` does the same at full size."""

import numpy as np
import pytest

import npgrad
from benchmarks import endurance
from tests.device import standin


@pytest.mark.parametrize("name", endurance.CALLS)
@pytest.mark.sampled(3)
def test_calls_leave_nothing_behind(name):
    assert endurance.objects_left(endurance.CALLS[name](), 200) < 50


def test_a_leak_is_noticed():
    kept = []
    # A few objects of earlier tests may be freed meanwhile.
    assert endurance.objects_left(lambda i: kept.append([i]), 200) > 150


@pytest.mark.parametrize("style", endurance.LONG_TAPES.values(), ids=endurance.LONG_TAPES)
def test_a_long_tape_is_built_and_freed_without_recursion(style):
    assert endurance.in_a_small_stack(style, 30_000) == 1


def test_checkpoints_save_memory():
    plain, with_checkpoints = endurance.simulation_peaks(30, 30)
    assert with_checkpoints < plain / 5


@pytest.mark.parametrize("device", ["cpu", *standin.GPUS])
@pytest.mark.parametrize(
    "f", [npgrad.jacobian(np.sin), npgrad.hessian(np.vdot), npgrad.jit(npgrad.jacobian(np.sin))]
)
def test_a_matrix_that_cannot_fit_is_refused_at_once(f, device):
    x = npgrad.asarray(np.ones(10**6), device=device)
    with pytest.raises(MemoryError, match="1,000,000 x 1,000,000 .* 8,000.0 GB.*hvp, vjp"):
        f(*[x] * (2 if f.__name__ == "vdot" else 1))

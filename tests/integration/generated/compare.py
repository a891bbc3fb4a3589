"""Holds generated programs against plain NumPy and finite differences, on every path.

    python -m tests.integration.generated.compare 0 100000

runs a range of seeds, and prints each failing program with as few statements as still fail. With
``--in-turns``, a program takes only one of the paths beside the eager one, at a third of the cost.
"""

import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import pytest

import npgrad
from npgrad.core.values import on_host
from tests.compiler.kit import native
from tests.device import standin
from tests.integration.generated.programs import define, old, statements

STEP = 1e-6


def assert_close(what, got, want, tolerance):
    got, scale = on_host(got), 1 + np.max(np.abs(want))
    if not (got.shape == np.shape(want) and np.all(np.abs(got - want) <= tolerance * scale)):
        raise AssertionError(f"{what}: got {got}, expected {want}")


def compiled(f, x, v, narrow, value, gradient, seed):
    """The first call finds that ``old`` is written to, the second traces, and the third replays."""
    contents, function = old.copy(), npgrad.jit(npgrad.value_and_grad(f), strict=True)
    with native(seed % 2):
        for point in x, x + STEP * v:
            function(point, narrow)
        old[:] = 9
        got = function(x, narrow)
    return [("value", got[0], value), ("gradient", got[1], gradient), ("old", old, contents)]


def on_the_stand_in(f, x, v, narrow, value, gradient, seed):
    got = npgrad.value_and_grad(f)(standin.put(x), narrow)
    return [("value", got[0], value), ("gradient", got[1], gradient)]


def in_another_mode(f, x, v, narrow, value, gradient, seed):
    if seed % 3 == 0:
        slope = npgrad.jvp(lambda x: f(x, narrow), (x,), (v,))[1]
        return [("forward", np.append(gradient, slope), np.append(gradient, gradient @ v))]
    if seed % 3 == 1 or narrow is np.float32:
        leaf = npgrad.asarray(x, requires_grad=True)
        (npgrad.differentiable(f)(leaf, narrow) + 0 * leaf[0]).backward()
        return [("backward()", leaf.grad, gradient)]
    low, high = (npgrad.grad(f)(x + t * STEP * v, narrow) for t in (-1, 1))
    with warnings.catch_warnings(record=True) as doubts:
        warnings.filterwarnings("always", ".*at a kink", npgrad.GradientWarning)
        product = npgrad.hvp(f)(x, v, narrow)
    if not doubts:
        assert_close("second order", product, (high - low) / (2 * STEP), 1e-5)
    return []


PATHS = compiled, on_the_stand_in, in_another_mode


def compare(program, seed, in_turns=False):
    """Raises if a path disagrees. Returns False if finite differences can say nothing."""
    f, (x, v) = define(program), np.random.default_rng(seed).uniform(-1, 1, (2, 4))
    narrow = np.float32 if seed % 4 == 3 else np.float64
    exact, rough = (1e-9, 1e-6) if narrow is np.float64 else (1e-3, 1e-3)

    # At a kink or a jump, or where the program is too steep, the two sides disagree.
    low, middle, high = (f(x + t * STEP * v, np.float64) for t in (-1, 0, 1))
    slope, want, contents = (high - low) / (2 * STEP), f(x, narrow), old.copy()
    if not (abs(high - 2 * middle + low) < 1e-9 and abs(want - middle) < 1e-4):
        return False

    value, gradient = npgrad.value_and_grad(f)(x, narrow)
    assert_close("value", value, want, exact)
    assert_close("old", old, contents, exact)
    assert_close("gradient", gradient @ v, slope, rough * (1 + np.abs(gradient).max()))
    for path in [PATHS[seed // 12 % len(PATHS)]] if in_turns else PATHS:
        for what, got, expected in path(f, x, v, narrow, value, gradient, seed):
            assert_close(f"{what}, {path.__name__}", got, expected, exact)
    return True


def fault(program, seed, in_turns):
    """What went wrong, or whether the program could be checked."""
    try:
        with np.errstate(all="ignore"):
            return compare(program, seed, in_turns)
    except (Exception, pytest.fail.Exception) as error:  # noqa: BLE001 - it is reported.
        return traceback.format_exception_only(error)[0].strip()


def main(start, stop, in_turns):
    warnings.simplefilter("error")
    counts = Counter()
    for seed in range(start, stop):
        outcome = fault(program := statements(seed), seed, in_turns)
        counts[{True: "right", False: "not differentiable"}.get(outcome, "failed")] += 1
        if isinstance(outcome, str):
            for i in reversed(range(len(program))):
                if isinstance(less := fault(program[:i] + program[i + 1 :], seed, in_turns), str):
                    program, outcome = program[:i] + program[i + 1 :], less
            print(f"seed {seed}: {' ;; '.join(map(str, program))}\n    {outcome[:300]}", flush=True)
    print(f"seeds {start} to {stop}: {dict(counts)}")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), "--in-turns" in sys.argv))

"""Holds generated programs with compiled loops against the same programs in plain Python.

    python -m tests.integration.generated.test_loops 0 1000

runs a range of seeds, prints each failing program with as few statements as still fail, and counts
the reasons for which Python ran iterations.
"""

import io
import os
import sys
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from unittest import mock

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from tests.integration.generated.loop_programs import define, smaller, source

TOLERANCE = 1e-8
SEEDS = range(16, 27)
WITH_VIEWS = [15, 55, 95, 105, 109]  # In these, views outlive the loop.
NOT_COMPILED = {16, 20, 26}  # Their iterations change an array that a growing list holds.


def assert_same(what, got, want):
    assert type(got) is type(want), f"{what}: got a {type(got)}, expected a {type(want)}"
    if isinstance(want, dict):
        assert list(got) == list(want), f"{what}: got {list(got)}, expected {list(want)}"
        for key in want:
            assert_same(f"{what}.{key}", got[key], want[key])
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{what}: got {len(got)} items, expected {len(want)}"
        for i, pair in enumerate(zip(got, want, strict=True)):
            assert_same(f"{what}[{i}]", *pair)
    elif isinstance(want, float | np.floating | np.ndarray):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: {got!r}, not {want!r}"
        error = np.max(np.abs(got - want), initial=0) / (1 + np.max(np.abs(want), initial=0))
        assert error <= TOLERANCE, f"{what}: off by {error:.2g}, got {got}, expected {want}"
    else:
        assert got == want, f"{what}: got {got!r}, expected {want!r}"


def observe(function, x, data):
    """All that a call of ``value_and_grad`` gives and prints."""
    with redirect_stdout(io.StringIO()) as out:
        (value, (state, outline)), slope = function(x.copy(), data.copy())
    found = {"printed": out.getvalue(), "state": state, "outline": outline}
    return found | {"value": value, "gradient": slope}


def other_modes(f, x, v, data):
    with redirect_stdout(io.StringIO()):
        product = npgrad.hvp(lambda x: f(x, data)[0])(x, v)
        return {"hvp": product, "jvp": npgrad.jvp(lambda x: f(x, data)[0], (x,), (v,))}


def is_generated(record):
    """Whether a loop is in ``f`` itself, and not in the functions that describe its results."""
    return record.place is not None and record.place[0].co_qualname.partition(".")[0] == "f"


class NoReference(Exception):
    """The program fails without any compiling."""


def compare(text, seed, only_eager=False):
    """Raises if compiling changes anything. Gives the records of the loops in the eager calls."""
    rng = np.random.default_rng(seed)
    (x, far, v), data = rng.uniform(-1, 1, (3, 4)), rng.uniform(-1, 1, 110)
    points = {"first": x, "near": x + 1e-5 * v, "far": far}  # The near one takes the same branches.
    f = define(text)
    eager = npgrad.value_and_grad(f, has_aux=True)
    try:
        with npgrad.no_compile():
            wanted = {name: observe(eager, point, data) for name, point in points.items()}
            modes = other_modes(f, x, v, data) if seed % 3 == 0 and not only_eager else None
    except Exception as error:
        raise NoReference(repr(error)) from error

    with recording_loops() as report:
        for name in "first", "far":
            assert_same(f"eager, {name}", observe(eager, points[name], data), wanted[name])
    records = [record for record in report.values() if is_generated(record)]
    if only_eager:
        return records
    if modes:
        assert_same("other modes", other_modes(f, x, v, data), modes)
    jitted = npgrad.jit(eager)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*uncompiled")
        for name, point in points.items():
            assert_same(f"jit, {name}", observe(jitted, point, data), wanted[name])
    return records


@cache
def checked(seed):
    try:
        with mock.patch.dict(os.environ, NPGRAD_LOOP_WARMUP="2"):
            return compare(source(seed), seed)
    except Exception as error:
        error.add_note(f"python -m tests.integration.generated.test_loops {seed} {seed + 1}")
        raise


@pytest.mark.parametrize("seed", [*SEEDS, *WITH_VIEWS])
@pytest.mark.sampled(3)
def test_compiling_changes_nothing(seed):
    records = checked(seed)
    if seed in NOT_COMPILED:
        assert any(record.native or record.obstacle for record in records)
    else:
        assert any(record.native for record in records), records


def test_most_iterations_are_native():
    records = [record for seed in {*SEEDS} - NOT_COMPILED for record in checked(seed)]
    native, python = sum(r.native for r in records), sum(r.python for r in records)
    assert native / (native + python) > 0.85


def fault(text, seed, only_eager=False):
    """What went wrong, or the records."""
    try:
        return compare(text, seed, only_eager)
    except Exception as error:  # noqa: BLE001 - it is reported.
        return traceback.format_exception_only(error)[0].strip()


def shrunk(text, seed, message):
    """The shortest program that is found to fail with the same kind of error, and its message."""
    position, kind = 0, message.partition(":")[0]
    only_eager = isinstance(fault(text, seed, only_eager=True), str)
    while position < len(candidates := list(smaller(text))):
        less = candidates[position]
        is_endless = "while" in less and less.count("i += 1") < text.count("i += 1")
        is_endless |= "while True" in less and less.count("break") < text.count("break")
        is_endless |= "while j" in less and less.count("j -= 1") < text.count("j -= 1")
        outcome = None if is_endless else fault(less, seed, only_eager)
        if isinstance(outcome, str) and outcome.partition(":")[0] == kind:
            text, message = less, outcome
        else:
            position += 1
    return text, message


def main(start, stop):
    os.environ["NPGRAD_LOOP_WARMUP"] = "2"
    warnings.filterwarnings("error", "npgrad's generated code failed")
    failed, reasons = 0, Counter()
    for seed in range(start, stop):
        if isinstance(outcome := fault(text := source(seed), seed), str):
            text, message = shrunk(text, seed, outcome)
            failed += 1
            print(f"seed {seed}: {message[:300]}\n{text}\n", flush=True)
            continue
        for record in outcome:
            reasons.update({why for why, _ in [*record.stops, *filter(None, [record.obstacle])]})
    for reason, count in reasons.most_common(20):
        print(f"{count:5} {reason}")
    print(f"seeds {start} to {stop}: {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))

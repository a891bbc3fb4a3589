"""Test helpers that control the compiler, and report what it did."""

import contextlib
import math
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose

import npgrad
from npgrad.compiler.fusion import blocks, merging
from npgrad.compiler.ir.schedule import Group
from npgrad.compiler.native import pool
from npgrad.compiler.passes import partition
from npgrad.compiler.runtime import executable
from npgrad.core.pytree import flatten


def native(is_on=True):
    """Generate code for every equation that has any, however little it does, or for none."""
    return mock.patch.object(partition, "MIN_GAIN", -math.inf if is_on else math.inf)


@contextlib.contextmanager
def in_small_blocks():
    """Treat small arrays as large ones: in many blocks, and on three threads."""
    limits = dict(BLOCK_BYTES=512, WORK_PER_PART=20, MIN_SHARED=4, _MIN_RUN=2)
    with native(), mock.patch.multiple(blocks, **limits), mock.patch.object(pool, "CORES", 3):
        with mock.patch.object(merging, "MIN_WIDENED", 4):
            yield


@contextlib.contextmanager
def left_to_numpy():
    """Yield the names of the primitives that are run by NumPy calls, apart from views."""
    names, emit = [], executable.emit

    def noting(schedule, *args):
        calls = [unit for unit in schedule.units if not isinstance(unit, Group)]
        names.extend(call.op.name for call in calls if not call.is_view)
        return emit(schedule, *args)

    with mock.patch.object(executable, "emit", noting):
        yield names


def check(f, *args, traced_on=None, by_numpy=()):
    """Assert that a replay gives what ``f`` gives, and leaves only ``by_numpy`` to NumPy."""
    compiled = npgrad.jit(f, strict=True)
    with left_to_numpy() as names:
        compiled(*traced_on or args)
        results = compiled(*args)
    assert compiled.stats().replays == 1
    assert by_numpy is None or set(names) == set(by_numpy)
    for got, want in zip(flatten(results)[0], flatten(f(*args))[0], strict=True):
        assert type(got) is type(want)
        tolerance = 1e-4 if np.result_type(want).char in "fF" else 1e-11
        assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)

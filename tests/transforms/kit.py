"""Ways to force, and to watch, each path of the transforms that compute many derivatives."""

from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest

import npgrad
from npgrad.autodiff import tangent_level
from npgrad.core.attempts import attempted
from npgrad.transforms import batched_passes
from npgrad.transforms.linearize import Linearization

_ATTEMPTING = (
    "transforms.batched_passes", "transforms.sparse_plans", "sparsity.probing",
    "compiler.mapping.vmap",
)  # fmt: skip


@contextmanager
def failed_attempts():
    """The errors after which a batch was computed member by member, which hides them."""
    failures = []

    def watched(work):
        def run():
            try:
                return work()
            except Exception as error:
                failures.append(error)
                raise

        return attempted(run)

    with pytest.MonkeyPatch.context() as patch:
        for name in _ATTEMPTING:
            patch.setattr(import_module(f"npgrad.{name}"), "attempted", watched)
        yield failures


def forgetful_jvp(*args):
    """``jvp`` as it goes in a long simulation, where it forgets the operations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tangent_level, "WINDOW_BYTES", 0)
        patch.setattr(tangent_level, "_MIN_WINDOW", 1)
        return npgrad.jvp(*args)


def dense_jacobians(f, x):
    """That of a function of vectors, by rows and by columns."""
    with Linearization(f, (x,), {}, [0], ["x"]) as call:
        y = call.finish(call.result)
        [rows] = batched_passes.by_rows(call, np.arange(y.size), y.size)
        [columns] = batched_passes.by_columns(call, np.arange(x.size), x.size)
    zeros = np.zeros((y.size, x.size))
    return zeros if rows is None else rows, zeros if columns is None else columns.T

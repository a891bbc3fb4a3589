"""Holds many derivatives at once against one at a time, on generated programs.

    python -m tests.integration.generated.test_batches 0 10000

runs a range of seeds. Every tenth program has compiled loops.
"""

import io
import os
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest

import npgrad
from tests.integration.generated import loop_programs, programs
from tests.integration.generated.compare import assert_close
from tests.transforms.kit import dense_jacobians, forgetful_jvp


def function_of(seed):
    """From four numbers to a vector."""
    if seed % 10:
        f = programs.define(programs.statements(seed), as_vector=True)
        return lambda x: f(x, np.float64)
    f = loop_programs.define(loop_programs.source(seed // 10))
    data = np.random.default_rng(seed).uniform(-1, 1, 110)
    return lambda x: f(x, data.copy())[0] * np.append(x, 1)


def compare(seed):
    """Raises if two ways disagree. Returns False if the program has no reliable derivative."""
    f, rng = function_of(seed), np.random.default_rng(seed)
    xs, v = rng.uniform(-1, 1, (5, 4)), rng.uniform(-1, 1, 4)
    xs[1:3] = xs[0] + 1e-4 * xs[1:3]  # These take the branches of the first.

    def loss(x):
        return np.sum(np.sin(f(x)))

    try:
        with npgrad.no_compile():
            values, gradients = (np.stack(list(map(g, xs))) for g in (f, npgrad.grad(loss)))
            pullback = npgrad.vjp(f, xs[0])[1]
            expected = np.stack([pullback(g)[0] for g in np.eye(values.shape[1])])
            product = npgrad.hvp(loss)(xs[0], v)
    except (npgrad.GradientWarning, ArithmeticError):
        return False
    rows, columns = dense_jacobians(f, xs[0])
    sparse = npgrad.jacobian(f, sparse=True)
    checks = {
        "rows": (rows, expected),
        "columns": (columns, expected),
        "sparse": (sparse(xs[0]).toarray(), expected),
        "sparse elsewhere": (np.cos(values[4]) @ sparse(xs[4]), gradients[4]),
        "sparse Hessian": (npgrad.hessian(loss, sparse=True)(xs[0]) @ v, product),
        "jvp": (forgetful_jvp(f, (xs[0],), (v,))[1], expected @ v),
        "jvp of grad": (forgetful_jvp(npgrad.grad(loss), (xs[0],), (v,))[1], product),
        "vmap": (npgrad.vmap(f)(xs), values),
        "vmap of grad": (npgrad.vmap(npgrad.grad(loss))(xs), gradients),
        "grad of vmap": (npgrad.grad(lambda xs: np.sum(npgrad.vmap(loss)(xs)))(xs), gradients),
    }
    if seed % 4 == 0:
        compiled = npgrad.jit(npgrad.vmap(npgrad.grad(loss)))
        compiled(xs[:3] + 1e-7)
        checks["jit of vmap"] = compiled(xs[:3]), gradients[:3]
    for what, (found, wanted) in checks.items():
        assert_close(what, found, wanted, 1e-7)
    return True


def checked(seed):
    with (
        np.errstate(all="ignore"),
        mock.patch.dict(os.environ, NPGRAD_LOOP_WARMUP="2"),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="error"),
    ):
        warnings.filterwarnings("ignore", ".*uncompiled")
        return compare(seed)


@pytest.mark.parametrize("start", range(171, 231, 15))
@pytest.mark.sampled(5)
def test_generated_programs(start):
    assert sum(map(checked, range(start, start + 15))) > 10


def main(start, stop):
    failed = 0
    for seed in range(start, stop):
        try:
            checked(seed)
        except Exception as error:  # noqa: BLE001 - it is reported.
            failed += 1
            print(f"seed {seed}: {traceback.format_exception_only(error)[0][:200]}", flush=True)
    print(f"seeds {start} to {stop}: {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))

"""Every row of ``table/`` in forward mode, for many directions, under vmap, and for its pattern."""

import numpy as np
import pytest

import npgrad
from tests.transforms.kit import dense_jacobians, failed_attempts, forgetful_jvp
from tests.vjp_rules.test_table import (
    ROWS,
    assert_all_close,
    inexact_parts,
    is_double,
    scalar_loss,
)

NEED_MATCHING_INPUTS = ("scipy.linalg._solvers.solve_discrete_are",)
DTYPE_VARIES = ("linalg.eigvals",)  # Real for some members and complex for others.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def as_real_vector(parts):
    halves = [half for y in parts for half in ([y.real, y.imag] if np.iscomplexobj(y) else [y])]
    return np.concatenate([np.ravel(half).astype(np.float64) for half in halves])


def of_real_vector(row, xs):
    """The row as a function from one real vector to another."""

    def f(v):
        given, start = [], 0
        for x in xs:
            part = v[start : (start := start + x.size)]
            if np.iscomplexobj(x):
                part = part + 1j * v[start : (start := start + x.size)]
            given.append(part.reshape(x.shape).copy())
        return as_real_vector([np.asarray(y) for y in inexact_parts(row(*given))])

    return f


def assert_near(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7 * (1 + np.abs(want).max(initial=0)))


def check_matrices(row, dtype):
    xs = row.inputs(dtype)
    f, x = of_real_vector(row, xs), as_real_vector(xs)
    if not (inexact_parts(row(*xs)) and x.size and f(x).size):
        return
    value, pullback = npgrad.vjp(f, x)
    u, v = np.cos(np.arange(1.0, 1 + value.size)), np.sin(np.arange(1.0, 1 + x.size))
    with failed_attempts() as failures:
        by_rows, by_columns = dense_jacobians(f, x)
        pattern = npgrad.jacobian(f, sparse=True)(x)
    assert failures == []
    assert_near(u @ by_rows, pullback(u)[0])
    assert_near(by_columns, by_rows)
    assert_near(pattern.toarray(), by_rows)
    assert_near(forgetful_jvp(f, (x,), (v,))[1], by_rows @ v)


def stacked(f, members):
    """What vmap has to give for a function that returns a list, unless the shapes differ."""
    results = list(map(f, members))
    if len({tuple(map(np.shape, result)) for result in results}) == 1:
        return [np.stack(parts) for parts in zip(*results, strict=True)]
    return None


def check_vmap(row, dtype):
    members = [row.inputs(dtype, seed) for seed in range(3)]
    stacks, loss = stacked(list, members), scalar_loss(row)
    gradient = npgrad.grad(loss)

    def values(xs):
        return inexact_parts(row(*xs))

    with failed_attempts() as failures:
        if expected := stacked(values, members):
            assert_all_close(npgrad.vmap(values)(stacks), expected, dtype)
        outside = npgrad.grad(lambda stacks: np.sum(npgrad.vmap(loss)(stacks)))
        assert_all_close(outside(stacks), stacked(gradient, members), dtype)
        if len(stacks) == 1 or row.name.startswith(NEED_MATCHING_INPUTS):
            assert_all_close(npgrad.vmap(gradient)(stacks), stacked(gradient, members), dtype)
        else:
            for i in (0, len(stacks) - 1):  # All other inputs are shared.
                axes = [0 if j == i else None for j in range(len(stacks))]
                mixed = [
                    [*members[0][:i], xs[i], *members[0][i + 1 :]] for xs in [stacks, *members]
                ]
                found = npgrad.vmap(gradient, (axes,))(mixed[0])
                assert_all_close(found, stacked(gradient, mixed[1:]), dtype)
    assert failures == [] or row.name.startswith(DTYPE_VARIES)


@pytest.mark.parametrize("row", [row for row in ROWS if row.order], ids=lambda row: row.name)
@pytest.mark.sampled(11)
def test_row_in_batches(row):
    for dtype in filter(is_double, filter(row.inputs, row.dtypes)):
        check_matrices(row, dtype)
        check_vmap(row, dtype)

"""Generated programs of views, writes, aliases and plain buffers.

NPGRAD_EXAMPLES sets how many are tried.
"""

import os

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit

# Each variable has four elements, so that any statement fits any of them.
START = "m = np.full((4, 4), 0.5);; t = np.outer(x, x);; a = x * 1.5;; b = np.ones(4);; c = m[1]"
START += ";; d = old[1:5];; old[:] = np.arange(6) / 7"
VALUES = """
{q} | {q}[::-1] | {q}.reshape(2, 2).T.ravel() | {q}.reshape(2, 2)[::-1, ::-1].reshape(4)
{q}.copy() | m[{i}] | m[:, {i}] | m.T[{i}] | m.ravel()[::5] | t[{i}] | t[:, {i}]
old[2:] | old[3::-1]
np.zeros(4) | np.asarray({q}) | np.array({q}) | {q}.view() | {q}[[{i}, {j}, 0, 1]]
np.sin({q}) * {r}
np.array([{q}[{i}], 1.0, {r}[{j}], x[0]]) | m.dot({q}) / 4 | np.ascontiguousarray({q}) | x * {q}
"""
WRITES = """
{p}[{i}] = {q}[{j}] * x[{i}] | {p}[{i}] = 0.25 | {p}[{i}] += math.sin({q}[{j}]) | {p}[:] = {q}
{p}[1:] = {q}[:-1] | {p}[::2] *= {q}[1::2] | {p} += {q} | {p} *= np.cos({q}) | {p} -= x
{p} *= 0.5 | {p}[MASK] = {q}[{i}] | {p}[[{i}, {j}]] = {q}[:2] | {p}.fill({q}[{i}])
np.copyto({p}, {q}, where=MASK)
np.multiply({q}, x, out={p}) | np.sin({q}, {p}) | np.add.at({p}, [{i}, {j}, {i}, 0], {q} * x)
np.fill_diagonal(m, {q} * x) | m[{i}] = {q} | t[:, {i}] = {q} | m += np.outer({q}, x) / 4
m[:] = m.T
{p}[{i}], {q}[{j}] = {q}[{j}], {p}[{i}] | {p}.flat[{i}] = x[{j}] | np.cumsum({q} / 2, out={p})
for k, e in enumerate({q}): {p}[3 - k] = e * x[k] | total += {p} @ {q} | total += np.nansum({p})
"""


def _options(text):
    return [option for line in text.strip().splitlines() for option in line.split(" | ")]


variables, indices = st.sampled_from("abcd"), st.integers(0, 3)
statements = st.builds(
    str.format,
    st.sampled_from(["{p} = " + value for value in _options(VALUES)] + _options(WRITES)),
    **dict.fromkeys("pqr", variables),
    **dict.fromkeys("ij", indices),
)


@settings(
    max_examples=int(os.environ.get("NPGRAD_EXAMPLES", 150)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(statements, min_size=3, max_size=12), st.sampled_from(kit.MODES))
def test_values_and_gradients(lines, check):
    result = "np.concatenate([a, b, c, d, old, m.ravel(), t.ravel(), [total]]) / 4"
    program = ";; ".join(["import math", "total = 0.0", START, *lines, result])
    old, x = np.zeros(6), np.array([0.7, -0.9, 0.4, 0.55])
    loss = kit.scalar(kit.function(program, old=old, MASK=np.array([True, False, True, True])))
    check(loss, x)
    kit.eager(loss, x)
    loss(x)
    true = old.copy()
    npgrad.grad(loss)(x)
    assert_allclose(old, true, rtol=1e-12, atol=1e-14, equal_nan=False)

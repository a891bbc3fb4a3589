"""Batched reads and writes match a loop over the members, on random indices."""

import itertools

import numpy as np
import pytest

from npgrad.batching.calls import BatchCall
from npgrad.batching.rules import run_batch
from npgrad.core.region import SLOT, Region
from npgrad.memory.region_primitives import add, put, take

SHAPE, SIZE = (3, 4, 3, 2), 5


def random_index(rng):
    """Return a random region, and its index arrays with different values for each member."""
    index, arrays = [], []
    for axis in range(rng.integers(0, 5)):
        kind = rng.integers(6)
        if kind == 0 and ... not in index and axis < 2:
            index.append(...)
        elif kind == 1:
            index += [None, slice(None)]
        elif kind == 2:
            index.append(slice(1, None))
        elif kind == 3:
            index.append(int(rng.integers(-2, 2)))
        else:
            index.append(SLOT)
            arrays.append(rng.integers(-2, 2, (SIZE, *[(), (2,), (3, 1)][rng.integers(3)])))
    return Region(tuple(index)), arrays


@pytest.mark.parametrize("op", [take, put, add], ids=repr)
def test_a_batch_is_its_members(op):
    rng = np.random.default_rng(0)
    for _ in range(150):
        region, arrays = random_index(rng)
        x = rng.normal(size=(SIZE, *SHAPE))
        selected = np.shape(take.fn(x[0], *[a[0] for a in arrays], region=region))
        value = rng.normal(size=(SIZE, *selected[rng.integers(len(selected) + 1) :]))
        stacks = [x, *[value] * op.mutates, *arrays]
        for mapped in list(itertools.product([False, True], repeat=len(stacks)))[1:]:
            members = [
                [np.array(s[i * m]) for s, m in zip(stacks, mapped, strict=True)]
                for i in range(SIZE)
            ]
            expected = np.stack([op.fn(*member, region=region) for member in members])
            operands = [s.copy() if m else s[0] for s, m in zip(stacks, mapped, strict=True)]
            found = run_batch(BatchCall(op, operands, mapped, {"region": region}, SIZE))
            np.testing.assert_allclose(found, expected, strict=True, err_msg=f"{region} {mapped}")

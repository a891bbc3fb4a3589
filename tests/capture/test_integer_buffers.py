"""A tracked value that is written into an array of integers is truncated, with derivative 0."""

import pytest

from tests.capture import kit

WRITES = """
n[0] = 9 * x[0]
n[:] = 9 * x
n[[2, 0]] = [9 * x[0], -9 * x[1]]
n[x > 0.5] = 9 * x[2]
n.flat[1:] = 9 * x[1:]
n.fill(9 * x[0])
n.put([0, 1], 9 * x[:2])
np.copyto(n, 9 * x, casting='unsafe')
np.multiply(x, 9, out=n, casting='unsafe')
n = np.full_like(n, 9 * x[0])
n = np.array([9 * x[0], 2, x[1]], int)
n = np.zeros(3, bool);; n[:2] = x[:2]
n = np.ma.array(n);; n[:] = 9 * x
""".strip().splitlines()


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize("write", WRITES)
def test_write(write, check):
    check(kit.scalar(kit.function(f"n = np.arange(3);; {write};; n * x")))

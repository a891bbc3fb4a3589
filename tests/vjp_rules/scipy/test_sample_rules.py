"""``scipy.integrate``'s rules for samples are plain NumPy, which capture follows."""

import numpy as np
import pytest
from scipy import integrate

from tests.vjp_rules.scipy.programs import check, normal


@pytest.mark.parametrize("n", [2, 5, 6])
@pytest.mark.parametrize(
    "name", ["trapezoid", "simpson", "cumulative_trapezoid", "cumulative_simpson"]
)
def test_samples(name, n):
    rule = getattr(integrate, name)
    check(lambda y, x: rule(y, x=x), normal(2, n), np.arange(n) ** 1.3, jit=n == 6)
    check(lambda y, dx: rule(y, dx=dx, axis=0), normal(n, 2), 0.3)


def test_romb():
    check(integrate.romb, normal(9), 0.2)

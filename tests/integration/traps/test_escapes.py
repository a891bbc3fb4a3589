"""Ways for a tracked value to slip off the tape."""

import numpy as np
from scipy import sparse

from tests.integration.traps import check


def test_code_that_detaches_whatever_it_can():
    def plain(value):
        return value.detach() if hasattr(value, "detach") else value

    check.grad(lambda x: np.sum(plain(x) * x), [3.0, 5.0], [6.0, 10.0])


def test_a_scalar_is_not_a_sequence():
    def f(x):
        first = x[0]
        return first * (5 if hasattr(first, "__len__") or np.iterable(first) else 2)

    check.grad(f, [3.0, 5.0], [2.0, 0.0])


def test_sparse_matrix_times_tracked_vector():
    m = sparse.csr_array(np.array([[0.0, 2.0], [3.0, 4.0]]))
    check.grad(lambda x: np.sum(m @ x) + x[0], [1.0, 1.0], [4.0, 6.0])


def test_masked_constant_keeps_its_mask():
    seen = np.ma.array([1.0, -999.0, 3.0], mask=[False, True, False])
    check.grad(lambda x: (x * seen).sum(), [1.0, 1.0, 1.0], [1.0, 0.0, 3.0])

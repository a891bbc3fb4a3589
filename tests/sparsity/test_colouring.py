"""A colouring recovers every entry of a matrix, and needs few passes."""

import numpy as np
import pytest
from scipy import sparse

from npgrad.sparsity.colouring import compress, compress_symmetric, count_of
from npgrad.sparsity.probing import search


def band(n, width=1):
    return sum(np.eye(n, k=k) for k in range(-width, width + 1))


def with_dense(matrix, rows=(), columns=()):
    matrix[list(rows)] = matrix[:, list(columns)] = 1
    return matrix


def passes(mask, compressor):
    """Return the number of passes for a pattern, after checking that they give its entries."""
    values = np.random.default_rng(0).uniform(1, 2, mask.shape)
    matrix = (mask != 0) * (values + values.T if compressor is compress_symmetric else values)
    pattern = sparse.csr_array(matrix)
    columns, rows, positions = compressor(pattern)
    vectors = [matrix @ (columns == c) for c in range(count_of(columns))]
    vectors += [(rows == c) @ matrix for c in range(count_of(rows))]
    np.testing.assert_array_equal(np.concatenate([[], *vectors])[positions], pattern.data)
    return len(vectors)


@pytest.mark.parametrize(
    ("mask", "most"),
    [
        (np.eye(50), 1),
        (band(50), 3),
        (with_dense(band(200), rows=[7]), 4),
        (with_dense(band(200), columns=[7]), 4),
        (with_dense(band(200), [0, 90], [0, 199]), 7),
        (np.vstack([band(400), np.kron(np.eye(20), np.ones(20))]), 4),
        (np.ones((3, 40)), 3),
        (np.zeros((4, 5)), 0),
        (np.kron(band(30), np.eye(30)) + np.kron(np.eye(30), band(30)), 7),
    ],
)
def test_known_patterns(mask, most):
    assert passes(mask, compress) <= most


def test_symmetry_makes_an_arrowhead_cheap():
    assert passes(with_dense(np.eye(300), [299], [299]), compress_symmetric) == 2
    assert passes(with_dense(band(300), [5, 100], [5, 100]), compress_symmetric) <= 5


@pytest.mark.parametrize("seed", range(40))
def test_random_patterns(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((40, 40)) < rng.choice([0.02, 0.05, 0.3])
    mask = with_dense(mask, rng.integers(40, size=seed % 3), rng.integers(40, size=seed % 2))
    assert passes(mask[: 10 + seed], compress) <= 40
    assert passes(mask | mask.T, compress_symmetric) <= 40


def test_a_pattern_is_found_from_few_products():
    mask, asked = with_dense(band(3000, 2), rows=[11], columns=[2500]) != 0, []

    def reach(moved):
        asked.append(len(moved))
        return moved @ sparse.csr_array(mask.T * 1.0) != 0

    found = np.zeros_like(mask)
    found[search(reach, *mask.shape, np.inf)] = True
    np.testing.assert_array_equal(found, mask)
    assert sum(asked) < 400

"""Repeated indices, broadcasting, axis bookkeeping, empty arrays and dtypes."""

import numpy as np

from tests.integration.traps import check


def test_repeated_index_read():
    pick = np.array([2, 0, -1, 2])
    check.grad(lambda x: np.sum(x[pick] ** 2), [1.0, 5.0, 3.0], [2.0, 0.0, 18.0])


def test_repeated_index_write_keeps_the_last():
    slots = np.array([1, 1, 0])

    def f(x):
        y = 0 * x
        y[slots] = x
        return 2 * y[0] + 7 * y[1]

    check.grad(f, [1.0, 2.0, 3.0], [0.0, 7.0, 2.0])


def test_add_at_keeps_every_repeat():
    slots = np.array([1, 1, 0])

    def f(x):
        y = 0 * x
        np.add.at(y, slots, x)
        return 2 * y[0] + 7 * y[1]

    check.grad(f, [1.0, 2.0, 3.0], [7.0, 7.0, 2.0])


def test_where_broadcasts_its_branches():
    mask = np.array([[True, False, True], [False, False, True]])
    check.grad(lambda x: np.sum(np.where(mask, x, 10 * x)), [[1.0], [2.0]], [[12], [21]])


def test_einsum_repeated_label():
    v = np.array([3.0, 5.0])
    check.grad(lambda a: np.einsum("kk,k->", a, v), [[1.0, 2.0], [3.0, 4.0]], np.diag(v))


def test_einsum_ellipsis_stretches_length_one():
    b = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    check.grad(lambda a: np.sum(np.einsum("...j,...j->...", a, b)), [[1.0, 1.0]], [[9, 12]])


def test_transpose_with_negative_axes():
    w = np.arange(8.0).reshape(2, 2, 2)
    check.grad(
        lambda x: np.sum(w * np.transpose(x, (-1, 0, 1))),
        np.ones((2, 2, 2)),
        np.einsum("kij->ijk", w),
    )


def test_pad_by_reflection():
    w = np.array([1.0, 2.0, 4.0, 8.0, 16.0, 32.0])
    check.grad(
        lambda x: np.sum(w * np.pad(x, (2, 1), mode="reflect")),
        [1.0, 2.0, 3.0],
        [4.0, 42.0, 17.0],
    )


def test_empty_arrays():
    check.grad(lambda x: np.sum(np.diff(x)) + 3 * x[0], [2.0], [3.0])
    check.grad(lambda x: np.sum(x**2), np.empty((0, 3)), np.empty((0, 3)))


def test_float32_input_with_float64_constant():
    w = np.array([0.5, 3.0])
    x = np.array([2.0, -1.0], dtype=np.float32)
    check.grad(lambda x: np.sum(w * x * x), x, [2.0, -6.0])


def test_integer_input_is_not_truncated():
    check.grad(lambda x: np.sum(x * x / 8), np.array([1, 3]), [0.25, 0.75])

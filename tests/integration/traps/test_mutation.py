"""In-place writes, views, and plain arrays that change after they were used."""

import numpy as np

import npgrad
from tests.integration.traps import check


def test_constant_buffer_reused_in_a_loop():
    buffer = np.empty(2)

    def f(x):
        total = 0.0
        for k in (1.0, 2.0, 3.0):
            buffer[:] = k, k * k
            total = total + np.sum(buffer * x)
        return total

    check.grad(f, [1.0, 1.0], [6.0, 14.0])


def test_index_array_changed_after_use():
    pick = np.empty(2, dtype=int)

    def f(x):
        pick[:] = 0, 1
        y = x[pick]
        pick[:] = 2, 2
        return np.sum(y * y)

    check.grad(f, [1.0, 2.0, 3.0], [2.0, 4.0, 0.0])


def test_write_through_a_view_of_a_view():
    def f(x):
        y = 1 * x
        column = y.reshape(2, 2).T[0]
        column *= 5
        return np.sum(y * y)

    check.grad(f, [1.0, 2.0, 3.0, 4.0], [50.0, 4.0, 150.0, 8.0])


def test_augmented_assignment_reaches_aliases():
    def f(x):
        y = 1 * x
        same, tail = y, y[1:]
        y += x * x
        return same[0] + 10 * tail[0]

    check.grad(f, [1.0, 2.0], [3.0, 50.0])


def test_recurrence_written_in_place():
    def f(x):
        y = 1 * x
        for i in range(1, 3):
            y[i] = y[i - 1] * y[i]
        return np.sum(y)

    check.grad(f, [2.0, 3.0, 4.0], [16.0, 10.0, 6.0])


def test_saved_result_is_overwritten():
    def f(x):
        y = np.exp(x)
        before = np.sum(y)
        y[0] = 100.0
        return before + np.sum(y)

    check.grad(f, [0.0, 1.0], [1.0, 2 * np.e])


def test_function_overwrites_its_argument():
    def f(x):
        x[0] = x[0] * x[1]
        return np.sum(x * x)

    check.grad(f, [2.0, 3.0], [36.0, 30.0])


def test_the_callers_array_is_left_alone():
    def f(x):
        x *= 2
        return np.sum(x * x)

    x = np.array([1.0, 2.0])
    check.equal(npgrad.grad(f)(x), [8.0, 16.0])
    check.equal(x, [1.0, 2.0])


def test_returned_gradients_own_their_memory():
    gradient = npgrad.grad(lambda a, b: np.sum(a + b), argnums=(0, 1))
    ga, gb = gradient(np.zeros(2), np.zeros(2))
    ga[0] = 9.0
    check.equal(ga, [9.0, 1.0])
    check.equal(gb, [1.0, 1.0])

"""Ties and corners: ties share the gradient evenly, and a cone has slope 0 at its tip."""

import numpy as np

from tests.integration.traps import check


def test_tied_max_hands_out_one_unit():
    check.grad(np.max, [4.0, 1.0, 4.0], [0.5, 0.0, 0.5])


def test_clip_on_a_tracked_bound():
    # Raising the value and its bound together raises the result at rate 1.
    check.grad(lambda x: np.clip(x[0], -5.0, x[1]), [2.0, 2.0], [0.5, 0.5])


def test_sort_with_a_tie():
    w = np.array([1.0, 10.0, 100.0])
    check.grad(lambda x: np.sum(w * np.sort(x)), [5.0, 2.0, 5.0], [55.0, 1.0, 55.0])


def test_norm_at_the_origin():
    check.grad(np.linalg.norm, [0.0, 0.0, 0.0], [0.0, 0.0, 0.0])


def test_kinks_that_cancel_in_stable_softplus():
    # f is smooth, so the choices made for maximum and abs have to agree.
    def f(x):
        return np.sum(np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))))

    check.grad(f, [0.0, np.log(3.0)], [0.5, 0.75])

import operator

import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, FLOAT, Case, each, real

ALL = FLOAT + COMPLEX
MASK = np.array([True, False, True])


def filled(make):
    """Make a buffer beside ``x``, and write ``x`` into it."""

    def via(x, *args, **kwargs):
        buffer = make(*args, dtype=x.dtype, like=x, **kwargs)
        buffer[...] = buffer * x if make is not np.empty else x
        return buffer

    return via


def filled_like(make):
    def via(x, **kwargs):
        buffer = make(x, **kwargs)
        buffer[...] = buffer + x if make is not np.empty_like else x
        return buffer

    return via


def beside(func):
    return lambda x, **kwargs: func(x, like=x, **kwargs)


ROWS = [
    Case(
        np.sum,
        real(2, 3, 2),
        axis=each(None, 0, -1, (0, 2), ()),
        keepdims=each(False, True),
        dtypes=ALL,
    ),
    Case(np.sum, each(real(), real(0, 2))),
    Case(np.sum, real(2, 3), axis=1, where=MASK, initial=1.5),
    Case(np.sum, real(3), dtype=np.float64),
    Case(np.broadcast_to, each(real(3), real(2, 1), real()), (2, 2, 3)),
    Case(np.reshape, real(2, 3), each(-1, (3, 2), (1, 6)), order=each("C", "F", "A")),
    Case(np.reshape, real(2, 3), 6, copy=True),
    Case(np.ravel, each(real(2, 3), real()), order=each("C", "F", "K")),
    Case(np.transpose, real(2, 3, 2), each(None, (1, 2, 0), (-1, 0, 1))),
    Case(np.swapaxes, real(2, 3, 2), 0, -2),
    Case(np.matrix_transpose, real(2, 3, 2)),
    Case(np.linalg.matrix_transpose, real(2, 3)),
    Case(np.real, each(real(3), real()), dtypes=ALL),
    Case(np.imag, each(real(3), real()), dtypes=ALL),
    Case(np.copy, each(real(2, 3), real())),
    Case(np.astype, real(3), each(np.float64, np.complex128, int, bool), copy=each(True, False)),
    Case(np.where, MASK, real(2, 3), each(real(2, 1), 0.5), dtypes=ALL),
    Case(
        np.concatenate,
        [real(2, 3), real(2, 3), np.ones((2, 3))],
        axis=each(0, -1, None),
        dtypes=ALL,
    ),
    Case(np.concatenate, (real(2), [1, 2], real(0))),
    Case(np.concatenate, real(2, 3)),
    Case(np.stack, [real(2, 3), real(2, 3)], axis=each(0, 1, -1), dtypes=ALL),
    Case(np.stack, [real(), 2.0, real()]),
    *[
        Case(
            func,
            each(real(3), real(2, 3), real(2, 2, 3)),
            each(real(3), real(3, 2), real(2, 1, 3, 2)),
            dtypes=ALL,
        )
        for func in (np.matmul, operator.matmul)
    ],
    Case(np.matmul, real(2, 0), real(0, 3)),
    *[
        Case(func, real(2, 3))
        for func in (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj)
    ],
    Case(np.result_type, real(2), via=lambda x: np.result_type(x, 1j).itemsize),
    Case(np.common_type, real(2), via=lambda x: np.common_type(x)(1)),
    Case(np.can_cast, real(2), np.float32),
    *[
        Case(func, real(3), via=lambda x, func=func: (func(x, x[1:]), func(x, x + 1)))
        for func in (np.may_share_memory, np.shares_memory)
    ],
    *[
        Case(func, real(3), via=filled_like(func), shape=each(None, (2, 3)))
        for func in (np.zeros_like, np.ones_like, np.empty_like)
    ],
    Case(np.full_like, real(2, 3), each(real(), real(3), 2)),
    Case(np.full, real(3), via=lambda x: np.full((2, 3), x, like=x)),
    *[
        Case(func, real(3), 3, via=filled(func))
        for func in (np.zeros, np.ones, np.empty, np.eye, np.identity, np.tri, np.arange)
    ],
    Case(np.array, real(2), via=lambda x: np.array([[x[0], 1], [x[1] ** 2, x[0]]], like=x)),
    Case(np.array, real(2), via=beside(np.array), ndmin=each(0, 3), dtype=each(None, complex)),
    *[
        Case(func, real(2, 3), via=beside(func))
        for func in (np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
    ],
]

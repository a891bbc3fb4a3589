import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, real

ALL = FLOAT + COMPLEX
MASK = np.array([True, False, True])
PICKS = np.array([[2, 0], [1, 1]])


def take_into(x):
    out = np.zeros_like(x, shape=2)
    np.take(x, [2, 0], out=out)
    return out


def cross_block(x):
    return x[np.ix_(x[:, 0] > -3, [0, 0])]


ROWS = [
    Case(np.take, real(2, 3), each(1, PICKS, [-1, -1], []), each(None, 1)),
    Case(np.take, real(3), [-4, 1, 7], mode=each("wrap", "clip"), dtypes=ALL),
    Case(np.take, real(), each(0, [0, 0])),
    Case(np.take, real(3), via=take_into),
    Case(np.take_along_axis, each(real(2, 3), real(1, 3)), PICKS, -1, dtypes=ALL),
    Case(np.take_along_axis, real(2, 3), PICKS[0], None),
    Case(np.take_along_axis, real(0, 3), PICKS[:0], 1),
    Case(np.compress, each(MASK, [0, 2], [False]), real(2, 3), each(None, 1), dtypes=DOUBLE),
    Case(np.extract, MASK, real(3, 1), dtypes=ALL),
    Case(np.extract, real(4), via=lambda x: np.extract(x > 0, x)),
    Case(np.choose, PICKS, each([real(2), 1.5, real(2, 1)], real(3)), dtypes=ALL),
    Case(np.choose, each(-1, [3, 0]), (real(), real()), mode=each("wrap", "clip"), dtypes=DOUBLE),
    Case(np.select, [MASK, [True, True, False]], [real(2, 1), 2], each(0, real(3)), dtypes=ALL),
    Case(np.select, real(), via=lambda x: np.select([x > 0], [x**2], -x)),
    Exact(lambda x: np.select([x > 0], [np.sqrt(x)], x), [-1.0, 0.0, 4.0], grad=[1, 1, 0.25]),
    Case(np.diagonal, real(2, 3), each(0, 2, -1, 5, -5), dtypes=DOUBLE),
    Case(np.diagonal, real(2, 3, 2), 1, each(0, -1), 1, dtypes=ALL),
    Case(np.linalg.diagonal, real(2, 3, 2), offset=-1),
    Case(np.diag, each(real(2), real(3, 2), real(0)), each(0, 1, -2), dtypes=DOUBLE),
    Case(np.diagflat, each(real(2, 2), real()), -1, dtypes=ALL),
    Exact(lambda x: np.diag(np.sqrt(x)), [[4.0, 0.0], [0.0, 1.0]], grad=[[0.25, 0], [0, 0.5]]),
    Exact(lambda x: np.sqrt(np.diag(x)), [4.0, 1.0], grad=[0.25, 0.5]),
    *[Case(func, real(2, 2, 3), each(0, -1), dtypes=ALL) for func in (np.tril, np.triu)],
    *[Case(func, each(real(3), real(0, 2)), 1, dtypes=DOUBLE) for func in (np.tril, np.triu)],
    *[Case(func, real(2, 2)) for func in (np.nonzero, np.flatnonzero, np.argwhere)],
    Case(np.nonzero, real(2, 3), via=lambda x: x[np.nonzero(np.where(MASK, x, 0))]),
    Case(np.ix_, real(2), [], MASK),
    Case(np.ix_, real(2, 3), via=cross_block),
    Case(
        np.unravel_index,
        real(3),
        order=each("C", "F"),
        via=lambda x, order: np.unravel_index((x + 2).astype(int), (2, 3), order=order),
    ),
    Case(
        np.ravel_multi_index,
        real(2, 3),
        via=lambda x: np.ravel_multi_index(x.astype(int), (2, 3), mode="wrap"),
    ),
    *[
        Case(func, real(3, 3), *args, via=lambda x, *args, func=func: x[func(x, *args)])
        for func, *args in [
            (np.diag_indices_from,),
            (np.tril_indices_from, -1),
            (np.triu_indices_from,),
        ]
    ],
    Case(np.packbits, real(2, 3), via=lambda x: np.packbits(x > 0, 1, bitorder="little")),
    Case(np.unpackbits, real(2), via=lambda x: np.unpackbits((x + 9).astype(np.uint8), count=9)),
    Case(
        np.min_scalar_type,
        each(real(), real(2)),
        via=lambda x: np.min_scalar_type(x).itemsize,
        orders=0,
    ),
]

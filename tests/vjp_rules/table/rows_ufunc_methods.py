"""The methods of ufuncs, with one ufunc for each way in which they are carried out."""

import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, positive, real

KINDS = (np.add, np.multiply, np.maximum, np.fmin, np.logaddexp, np.hypot, np.subtract, np.divide)
FLAT = (np.logical_and, np.logical_or, np.logical_xor, np.floor_divide)
MASK = np.array([[True, False, True], [False, False, False]])


def at(ufunc):
    def call(a, index, *operands):
        a = a[...].copy()
        ufunc.at(a, index, *operands)
        return a

    return call


def maximum_at(x):
    return at(np.maximum)(x[:1], [0, 0, 0], x[1:])


ROWS = [
    *(
        rows
        for f in KINDS
        for rows in (
            Case((f, "reduce"), positive(3, 2)),
            Case((f, "reduce"), positive(2, 3), 1, where=MASK, initial=positive(), dtypes=DOUBLE),
            Case((f, "accumulate"), positive(3, 2)),
            Case((f, "reduceat"), positive(2, 5), [0, 3, 1, 2, 4], axis=1, dtypes=DOUBLE),
            Case((f, "at"), positive(3), [2, 0, 2], positive(3), via=at(f), dtypes=DOUBLE),
        )
    ),
    *(
        rows
        for f in FLAT
        for rows in (
            Case((f, "reduce"), real(3, 2), dtypes=DOUBLE),
            Case((f, "accumulate"), real(3, 2), axis=1, dtypes=DOUBLE),
            Case((f, "reduceat"), real(4), [0, 2], dtypes=DOUBLE),
        )
    ),
    Case((np.logaddexp, "reduce"), real(2, 3, 2), each(None, (0, 2)), keepdims=each(False, True)),
    Case((np.logaddexp2, "reduce"), real(2, 3), where=MASK[0], axis=1, dtype=np.float64),
    Case((np.hypot, "reduce"), each(real(), real(0), real(1))),
    Case((np.add, "reduce"), real(2, 2), axis=None, initial=None),
    Case((np.divide, "reduce"), positive(3), dtypes=COMPLEX),
    *(
        Case((f, "accumulate"), each(real(0), real(1), real(7)), dtypes=DOUBLE)
        for f in (np.minimum, np.logaddexp, np.subtract)
    ),
    Exact(np.maximum.accumulate, [1.0, 1.0, 0.0, 1.0, 2.0], [7 / 3, 4 / 3, 0, 1 / 3, 1]),
    Exact(np.maximum.accumulate, [1.0, np.nan, 2.0], grad=[1, 2, 0]),
    Exact(lambda x: np.fmax.accumulate(x)[1:], [np.nan, 1.0, np.nan], grad=[0, 2, 0]),
    Exact(lambda x: np.maximum.accumulate(np.sqrt(x)), [4.0, 0.0], grad=[0.5, 0]),
    Exact(np.logaddexp.reduce, [-np.inf, 800.0, 800.0], grad=[0, 0.5, 0.5]),
    Case((np.multiply, "reduceat"), real(3), []),
    Case((np.subtract, "outer"), real(2, 2), each(real(3), 2.0), dtypes=FLOAT + COMPLEX),
    Case((np.arctan2, "outer"), real(2), real(3), dtype=np.float64),
    Case((np.less, "outer"), real(2), [0.0, 1.0]),
    Case((np.multiply, "at"), real(2, 3), (slice(None), [1, 1]), real(2), via=at(np.multiply)),
    Case((np.multiply, "at"), real(), (), real(), via=at(np.multiply)),
    Case((np.add, "at"), real(2, 3), ([0, 0], [1, 1]), 2.0, via=at(np.add), dtypes=COMPLEX),
    *(Case((f, "at"), real(3), [0, 2, 0], via=at(f)) for f in (np.sin, np.floor)),
    Case((np.ldexp, "at"), real(3), [0, 0], [1, 2], via=at(np.ldexp)),
    Exact(maximum_at, [2.0, 2.0, 1.0, 2.0], grad=[1 / 3, 1 / 3, 0, 1 / 3]),
]

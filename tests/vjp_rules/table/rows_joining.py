import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, each, numpy_before, real
from tests.vjp_rules.table.rows_shapes import written_through

ALL = FLOAT + COMPLEX
MASK = np.array([True, False, True])
FRAME = np.array([[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], bool)
STACKS = np.hstack, np.vstack, np.dstack, np.column_stack

ROWS = [
    *[
        Case(func, each([real(), 2.0], (real(2), [1, 2]), [real(2, 2), real(2, 2)]))
        for func in STACKS
    ],
    *[Case(func, [real(0), real(0)], dtype=complex, casting="safe") for func in STACKS[:2]],
    Case(np.block, [[real(2, 2), np.ones((2, 1))], [real(2), real()]], dtypes=ALL),
    Case(np.block, each(real(2), real(), [real(2), 1], [[[real(2)]]])),
    Case(np.block, [[real(2), np.ones(1)], [real(3)]]),
    Case(np.append, real(2, 2), each(real(), [1, 2])),
    Case(np.append, real(2, 2), real(1, 2), axis=0, dtypes=ALL),
    Case(np.insert, real(2, 3), each(1, -1), each(real(), real(2), real(2, 2)), 1, dtypes=DOUBLE),
    Case(np.insert, real(2, 3), [1], each(real(2), real(2, 1)), axis=1, dtypes=DOUBLE),
    Case(np.insert, real(3), each([3, 0], [1, 1], slice(2), MASK), real(2), dtypes=ALL),
    Case(np.insert, each(real(2, 2), real(), real(0)), each(0, []), 5, dtypes=DOUBLE),
    Case(np.delete, real(2, 3), each(-1, [0, 0], [], slice(1, None), MASK), axis=1),
    Case(np.delete, each(real(2, 2), real()), 0, dtypes=ALL),
    Case(
        np.trim_zeros,
        real(3, 4),
        each("fb", "F", "b"),
        each(None, 1),
        via=lambda x, trim, axis: np.trim_zeros(np.where(FRAME, x, 0), trim, axis),
        dtypes=DOUBLE,
    ),
    Case(np.trim_zeros, each(real(2), real(0), real(1) if numpy_before("2.4.0") else real())),
    Case(np.trim_zeros, real(2), "f", via=lambda x, trim: np.trim_zeros(0 * x, trim)),
    Case(np.split, real(2, 4), each(2, [1, 3], [3, 1, 9], []), axis=-1),
    Case(np.split, real(4), 2, via=written_through(np.split)),
    Case(np.array_split, each(real(5), real(0)), 3, dtypes=ALL),
    Case(np.hsplit, each(real(4), real(1, 4)), 2),
    Case(np.vsplit, real(2, 2), [1]),
    Case(np.dsplit, real(1, 2, 2), 2),
    Case(np.unstack, each(real(2), real(3, 2)), axis=-1, dtypes=ALL),
]

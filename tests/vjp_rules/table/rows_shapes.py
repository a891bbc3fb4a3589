import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, each, real

ALL = FLOAT + COMPLEX


def written_through(view):
    """Change an array by way of a view of it."""

    def via(x, *args, **kwargs):
        y = x.copy()
        part = view(y, *args, **kwargs)
        part = part[0] if isinstance(part, tuple | list) else part
        part[0] = part[-1] ** 2
        return y

    return via


ROWS = [
    Case(np.expand_dims, real(2, 3), each(1, (0, -1))),
    Case(np.expand_dims, each(real(), real(0)), 0, dtypes=ALL),
    Case(np.squeeze, real(1, 3, 1), each(None, -1)),
    Case(np.squeeze, each(real(), real(1), real(0, 1))),
    *[
        Case(func, each(real(), real(2), real(2, 3)), dtypes=DOUBLE)
        for func in (np.atleast_1d, np.atleast_2d, np.atleast_3d)
    ],
    Case(np.atleast_2d, real(2), [1.0], real()),
    Case(np.moveaxis, real(2, 3, 2), 0, -1, dtypes=ALL),
    Case(np.moveaxis, real(2, 3, 1), (0, 1), (-1, 0)),
    Case(np.rollaxis, real(2, 3, 2), each(0, -1), each(0, 2), dtypes=DOUBLE),
    Case(np.broadcast_arrays, real(2, 1), real(3), each(real(), 1.0)),
    Case(np.meshgrid, real(2), real(3), indexing=each("xy", "ij"), sparse=each(False, True)),
    Case(np.meshgrid, real(2), [1, 2], real(), copy=False),
    Case(np.meshgrid, real(2)),
    Case(np.flip, real(2, 3), each(None, 1, (0, -1))),
    Case(np.flip, each(real(), real(0)), dtypes=ALL),
    Case(np.fliplr, real(2, 3)),
    Case(np.flipud, real(2, 3)),
    Case(np.rot90, real(2, 3, 2), each(0, 1, 2, -1), (2, 1), dtypes=DOUBLE),
    Case(np.roll, real(2, 3), each(0, 1, -4), each(None, 1), dtypes=DOUBLE),
    Case(np.roll, real(2, 3), (1, 2), each((0, 1), (1, 1), 1), dtypes=ALL),
    Case(np.roll, each(real(), real(0)), 1),
    Case(np.tile, real(2, 3), each(1, 2, 0, (2, 1, 2)), dtypes=DOUBLE),
    Case(np.tile, each(real(), real(0)), each((), (2, 2)), dtypes=ALL),
    Case(np.repeat, real(2, 3), each(0, 1, 2, [2]), each(None, 0), dtypes=DOUBLE),
    Case(np.repeat, real(2, 3), [2, 0, 1], -1, dtypes=ALL),
    Case(np.repeat, each(real(), real(0)), 2),
    Case(np.resize, real(2, 2), each(3, (3, 3), 0, ())),
    Case(np.resize, each(real(), real(0)), 2),
    Case(sliding_window_view, real(5), each(1, 2, 4, 0), dtypes=ALL),
    Case(sliding_window_view, real(3, 4), (2, 2), each(None, (1, 1), (-1, 0))),
    *[
        Case(func, real(3, 2), *args, via=written_through(func), dtypes=DOUBLE)
        for func, *args in [(np.flip,), (np.rot90,), (np.moveaxis, 0, 1), (np.atleast_3d,)]
    ],
    Case(sliding_window_view, real(4), 3, writeable=True, via=written_through(sliding_window_view)),
]

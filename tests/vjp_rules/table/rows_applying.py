import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, real

ALL = FLOAT + COMPLEX


def products(line, scale=1.0):
    return scale * line[:, None] * line[:2]


def three_pieces(x):
    pieces = [lambda v, power: v**power, 2.0, lambda v, power: np.sin(v)]
    return np.piecewise(x, [x < 0, x > 1], pieces, power=3)


def two_pieces(x, level):
    return np.piecewise(x, x > 0, [np.exp, level])


ROWS = [
    Case(
        np.apply_along_axis, each(np.sum, np.sin, products), each(0, -1), real(2, 3), dtypes=DOUBLE
    ),
    Case(np.apply_along_axis, products, 1, real(2, 2, 1), scale=real(), dtypes=ALL),
    Case(np.apply_along_axis, np.sum, 0, each(real(3), real(0, 2))),
    Case(np.apply_over_axes, np.sum, real(2, 3, 2), each(1, (0, -1)), dtypes=ALL),
    Case(np.piecewise, each(real(2, 3), real(), real(0)), via=three_pieces),
    Case(np.piecewise, each(real(4), real()), real(), via=two_pieces),
    Exact(lambda x: np.piecewise(x, [x > 0], [np.sqrt]), [0.0, 4.0], grad=[0, 0.25]),
]

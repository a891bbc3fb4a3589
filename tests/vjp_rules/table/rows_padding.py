import numpy as np

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, real

ALL = FLOAT + COMPLEX
WIDTHS = ((1, 0), (2, 1))


def with_squares(line, widths, axis, options):
    line[: widths[0]] = options["scale"] * line[widths[0]] ** 2


def inside_empty(x):
    return np.pad(x, 1, "empty")[1:-1]


ROWS = [
    Case(np.pad, real(2, 3), each(0, 1, (0, 2), [[1], [2]]), dtypes=DOUBLE),
    Case(np.pad, real(2, 3), WIDTHS, constant_values=each(1.5, real(), real(2, 2)), dtypes=ALL),
    Case(np.pad, real(2, 3), WIDTHS, each("edge", "wrap", "reflect", "symmetric", "mean")),
    Case(np.pad, real(3), (7, 4), each("wrap", "reflect", "symmetric"), dtypes=COMPLEX),
    Case(
        np.pad,
        each(real(3), real(1, 2)),
        (7, 2),
        each("reflect", "symmetric"),
        reflect_type="odd",
        dtypes=DOUBLE,
    ),
    Case(np.pad, real(2, 3), WIDTHS, "linear_ramp", end_values=each(1, real(2))),
    Case(
        np.pad,
        real(4),
        (1, 2),
        each("maximum", "minimum", "mean", "median"),
        stat_length=each(None, (2, 9)),
        dtypes=DOUBLE,
    ),
    Case(np.pad, real(2, 3), WIDTHS, with_squares, scale=2.0),
    Case(np.pad, real(2), via=inside_empty),
    Case(np.pad, each(real(), real(0)), 1),
    Case(np.pad, real(0, 2), ((0, 0), (1, 1)), "reflect"),
    Exact(lambda x: np.pad(x, 1, "maximum"), [1.0, 3.0, 3.0], grad=[1.0, 2.0, 2.0]),
]

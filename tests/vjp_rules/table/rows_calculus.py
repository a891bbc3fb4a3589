import numpy as np

from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    FLOAT,
    Case,
    Exact,
    each,
    given,
    positive,
    real,
    uniform,
)

ALL = FLOAT + COMPLEX
KNOTS = [-1.5, -0.4, 0.3, 1.2]
POINTS = given([-2.0, -1.0, 0.0, 0.1, 1.0, 1.7])
XP, FP = np.array([0.0, 1.0, 3.0]), np.array([1.0, 3.0, 4.0])
MODES = each("full", "same", "valid")

ROWS = [
    Case(np.diff, each(real(4), real(0), real(1)), dtypes=ALL),
    Case(np.diff, real(3, 2), n=each(0, 2), axis=0),
    Case(np.diff, real(2, 2), prepend=each(0, real()), append=real(2, 1)),
    Case(np.diff, real(4), via=lambda x: np.diff(x > 0)),
    Case(np.ediff1d, each(real(2, 2), real(), real(0)), dtypes=ALL),
    Case(np.ediff1d, real(3), to_begin=each(None, real(1, 2)), to_end=1.0),
    Case(np.gradient, real(2, 3), dtypes=ALL),
    Case(np.gradient, real(4), each(2, positive(), given(KNOTS)), edge_order=each(1, 2)),
    Case(np.gradient, real(3), each(XP, [0, 2, 4], given([0.0, 1.0, 2.0])), edge_order=2),
    Case(np.gradient, real(3, 2), positive(), XP, axis=(1, 0)),
    Case(np.gradient, np.array([[1, 4], [9, 2], [0, 5]]), given(XP), axis=-2),
    Case(np.trapezoid, each(real(2, 3), real(1), real(0)), dtypes=ALL),
    Case(np.trapezoid, real(3, 2), each(real(3), real(3, 2)), axis=0),
    Case(np.trapezoid, real(2, 3), dx=each(0.5, real())),
    Case(np.interp, each(POINTS, real(), real(0), real(2, 2)), given(KNOTS), real(4)),
    Case(np.interp, POINTS, given(KNOTS), real(4), left=real(), right=each(0, real())),
    Case(np.interp, np.array([-1, 0.5, 1, 3, 4]), XP, real(3), dtypes=ALL),
    Case(np.interp, uniform(0, 3, 3), XP, FP * (1 + 2j)),
    Case(np.interp, POINTS, given([0.5]), real(1), left=real()),
    Case(np.interp, POINTS, given(KNOTS), real(4), period=each(-2.05, given(2.05))),
    # On a knot the two sides share evenly; at an end only the inner one counts, if there is a jump.
    Exact(lambda x: np.interp(x, XP, FP), [-np.inf, 0, 1, 3, 4], grad=[0, 1, 1.25, 0.25, 0]),
    Exact(lambda x: np.interp(x, XP, FP, 0, np.nan), [0.0, 3.0], grad=[2, 0.5]),
    Exact(lambda xp: np.interp(1.0, xp, FP), XP, grad=[0, -1.25, 0]),
    Exact(lambda fp: np.interp([0, 1, 2], [0, 0, 2, 2], fp), [1.0] * 4, grad=[0, 1.5, 0.5, 1]),
    Exact(lambda fp: np.interp([0.5, 1], XP, np.sqrt(fp)), [1.0, 1, 0], grad=[0.25, 0.75, 0]),
    *[
        Case(func, real(n), real(m), MODES, dtypes=dtypes)
        for func in (np.convolve, np.correlate)
        for n, m, dtypes in ((3, 2, ALL), (2, 3, COMPLEX), (4, 4, DOUBLE), (3, 4, DOUBLE))
    ],
    Case(np.convolve, real(), [1, 2]),
    Case(np.correlate, np.arange(4), real(2), each(0, 1, 2), dtypes=DOUBLE),
    Exact(lambda x: np.convolve(np.sqrt(x), [1, 2])[:2], [1.0, 1, 0], grad=[1.5, 0.5, 0]),
    Case(np.linspace, real(), real(), each(0, 1, 4), dtypes=ALL),
    Case(np.linspace, real(2), 3, 3, endpoint=each(True, False), retstep=True, axis=-1),
    Case(np.linspace, np.arange(2), real(2, 1), 3, dtype=each(np.float64, int), axis=1),
    Case(np.logspace, real(), real(), 3, dtypes=ALL),
    Case(np.logspace, 0, real(), 3, False, each(2, positive(), positive(2)), np.float64, -1),
    Case(np.geomspace, positive(), positive(), each(0, 1, 4), dtypes=ALL),
    Case(np.geomspace, -1, uniform(-3, -2, 2), 3, each(True, False), np.float64, 1),
]

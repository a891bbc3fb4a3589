import numpy as np
from numpy.lib import scimath

from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    FLOAT,
    Case,
    Exact,
    each,
    given,
    nonzero,
    positive,
    real,
    uniform,
)

ALL = FLOAT + COMPLEX
SHAPES = each(real(2, 2), real(), real(0))
ODD = np.array([0.0, np.nan, np.inf, -np.inf])
MASK = np.array([True, False, True])


def into_copy(func):
    """Call ``func`` with a copy of its last argument as a positional ``out``."""

    def call(*args, **kwargs):
        out = args[-1] * 1
        assert func(*args[:-1], out, **kwargs) is out
        return out

    return call


def cleaned_in_place(x):
    y = x + ODD
    assert np.nan_to_num(y, copy=False, posinf=1.0, neginf=-1.0) is y
    return y


def with_odd(func):
    return lambda x, **kwargs: func(x + ODD.astype(x.dtype), **kwargs)


ROWS = [
    Case(np.clip, SHAPES, -1, 0.5),
    Case(np.clip, real(2, 3), each(None, uniform(-1, 0, 3)), each(None, uniform(0, 1, 2, 1))),
    Case(np.clip, np.arange(-2, 3), uniform(-1, 0), uniform(0, 1)),
    Case(np.clip, real(3), positive(), -1.0),
    Case(np.clip, real(4), min=uniform(-1, 0)),
    Case(np.clip, real(4), max=0.0, dtype=np.float64),
    Case(np.clip, real(4), -1, 1, via=lambda x, *bounds: x.clip(*bounds), dtypes=COMPLEX),
    Case(np.clip, real(3), -1, 1, real(3), where=MASK, via=into_copy(np.clip)),
    Case(np.clip, positive(3), via=lambda x: np.clip(x.astype(np.uint8), -5, 300)),
    Exact(lambda x: np.clip(x, 0, 1), [-1.0, 0.0, 0.5, 1.0, 2.0], grad=[0, 0.5, 1, 0.5, 0]),
    Exact(lambda x: np.clip(x, [0, 1], 1), [0.5, 1.0], grad=[1, 0]),
    Exact(lambda x: np.clip(np.log(x), -1, 1), [0.0, 1.0, np.inf], grad=[0, 1, 0]),
    Exact(lambda x: np.sqrt(np.clip(x, 0, None)), [-1.0, 4.0], grad=[0, 0.25]),
    *[Case(func, SHAPES, dtypes=ALL) for func in (np.round, np.sinc, np.angle, np.nan_to_num)],
    *[Case(func, SHAPES, dtypes=ALL) for func in (np.iscomplex, np.isreal, np.real_if_close)],
    *[Case(func, SHAPES) for func in (np.fix, np.i0, np.isposinf, np.isneginf)],
    Case(np.around, real(3), decimals=each(1, -1)),
    Case(np.round, real(3), 1, real(3), via=into_copy(np.round)),
    Case(np.sinc, given([0.0, 1e-9, 0.159, 0.16, -3.0])),
    Case(np.i0, each(given([0.0, 1e-9, -8.0]), given([-19.9, 20.0, 20.1]), given([60.0]))),
    Case(np.angle, nonzero(3), deg=True, dtypes=ALL),
    Exact(np.angle, [0.0, -1.0], grad=[0, 0]),
    Case(np.unwrap, each(uniform(-9, 9, 2, 4), real(0))),
    Case(np.unwrap, uniform(-9, 9, 3, 2), discont=each(None, 4.0), axis=0, period=positive()),
    Exact(np.unwrap, [0.0, np.pi, 0.0], grad=[1, 1, 1]),
    Case(
        np.nan_to_num, real(4), nan=real(), posinf=2, neginf=real(), via=with_odd(np.nan_to_num)
    ),
    Case(np.nan_to_num, real(4), via=with_odd(np.nan_to_num), dtypes=ALL, orders=0),
    Case(np.nan_to_num, real(4), via=cleaned_in_place, dtypes=ALL),
    Exact(lambda x: np.nan_to_num(np.log(x)), [-1.0, 2.0], grad=[0, 0.5]),
    Exact(lambda x: np.nan_to_num(np.log(x), neginf=0), [-1.0, 0, 2], grad=[0, 0, 0.5], warns=True),
    Case(np.real_if_close, real(3), tol=0.9, dtypes=COMPLEX),
    Case(np.real_if_close, real(2), via=lambda x: np.real_if_close(x + 1e-15j), dtypes=DOUBLE),
    *[Case(func, real(4), via=with_odd(func)) for func in (np.isposinf, np.isneginf)],
    *[
        Case(func, real(3), each(real(2, 3), 0.5), atol=1.0, equal_nan=True, dtypes=ALL)
        for func in (np.isclose, np.allclose)
    ],
    *[
        Case(func, given([1.0, 2.0]), each(np.array([1, 2]), np.array([[1, 2]])), orders=0)
        for func in (np.array_equal, np.array_equiv)
    ],
    *[
        Case(func, each(given([0.5, 0.2]), given([-2.0, 0.5, 3.0]), given(-1.5), real(0)))
        for func in (
            scimath.sqrt, scimath.log, scimath.log2, scimath.log10, scimath.arccos, scimath.arcsin,
            scimath.arctanh,
        )
    ],
    Case(scimath.sqrt, real(3), dtypes=COMPLEX),
    Case(scimath.logn, each(3, given(-2.0)), given([-2.0, 0.5])),
    Case(scimath.power, each(given([-2.0, 0.5]), positive(2)), each(-2, real(2))),
]  # fmt: skip

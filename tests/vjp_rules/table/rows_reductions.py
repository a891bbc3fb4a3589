"""Reductions, running reductions, moments and their forms that skip NaN."""

import warnings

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
)

ALL = FLOAT + COMPLEX
MASK = np.array([[True, False, True], [True, True, False]])
HOLES = np.array([[0, np.nan, 0, 0], [0, 0, 0, np.nan], [0, 0, 0, 0]], np.float32)
ZEROS = given([[0.0, 2.0, 3.0, 0.5], [0.0, 1.5, 0.0, 2.0], [2.0, 0.0, 0.0, 0.0]])
NAN = np.nan


def zeros_fixed(func):
    """A test of a zero that moves with the input would be a tie."""
    return lambda x, **kwargs: func(x * (abs(x) > 0.1), **kwargs)


def holed(func):
    """``func`` on data with NaNs, which finite differences can still move."""
    return lambda x, *args, **kwargs: func(x + HOLES, *args, **kwargs)


def quiet(func):
    def call(*args, **kwargs):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return func(*args, **kwargs)

    return call


def into_out(func):
    return lambda x: func(x, axis=0, out=np.zeros_like(x[0]))


ROWS = [
    *(
        rows
        for f in (np.max, np.min, np.prod, np.mean, np.var, np.std, np.ptp)
        for rows in (
            Case(f, real(2, 3), dtypes=ALL),
            Case(f, real(2, 3, 2), axis=each(1, (2, 0)), keepdims=each(False, True), dtypes=DOUBLE),
            Case(f, real(0, 2), axis=1, dtypes=DOUBLE),
            Case(f, real(), orders=1),
            Case(f, real(3, 2), via=into_out(f), dtypes=DOUBLE),
        )
    ),
    *(Case(f, real(2, 3), -1) for f in (np.amax, np.amin)),
    Case(np.max, real(2, 3), axis=each(None, 1), where=MASK, initial=real()),
    Case(np.min, real(2, 3), axis=0, keepdims=True, initial=0.1, dtypes=ALL),
    Case(np.max, real(0), initial=1.0),
    Exact(np.max, [4.0, 1.0, 4.0], grad=[0.5, 0, 0.5]),
    Exact(np.min, [1.0, NAN, 0.0], grad=[0, 1, 0]),
    Exact(lambda x: np.max(x, initial=2.0), [2.0, 2.0], grad=[1 / 3, 1 / 3]),
    Exact(lambda x: np.max(np.sqrt(x)), [0.0, 4.0], grad=[0, 0.25]),
    Exact(lambda x: np.min(x, where=x > 1, initial=9), [1.0, 2.0, 2.0], grad=[0, 0.5, 0.5]),
    Case(np.prod, ZEROS, axis=each(0, 1), dtypes=DOUBLE),
    Case(np.prod, real(2, 3), axis=1, where=MASK, initial=real()),
    Case(np.prod, real(0), dtype=np.float64),
    Exact(np.prod, [0.0, 2.0, 3.0], grad=[6, 0, 0]),
    *(Case(f, real(2, 3), axis=each(None, 1), where=MASK) for f in (np.mean, np.var, np.std)),
    Case(np.mean, real(3), dtype=np.float64),
    Case(np.mean, real(0), via=quiet(np.mean), orders=0),
    Case(np.var, real(4), ddof=each(1, 0.5), dtype=np.float64),
    Case(np.std, real(2, 3), 1, correction=1, mean=real(2, 1), dtypes=ALL),
    Case(np.var, real(1), ddof=2, via=quiet(np.var), orders=0),
    Exact(np.std, [2.0, 2.0], grad=[0, 0]),
    Case(np.average, real(2, 3), axis=each(None, 1), returned=True),
    Case(np.average, real(2, 3), weights=positive(2, 3), returned=True, dtypes=ALL),
    Case(np.average, real(2, 2, 3), (2, 0), positive(3, 2), True, keepdims=each(False, True)),
    Case(np.average, [1, 2, 4], weights=positive(3)),
    Case(np.cov, each(real(4), real(2, 4)), dtypes=ALL),
    Case(np.cov, real(4, 2), each(real(4), real(4, 1)), rowvar=False, bias=True),
    Case(np.cov, real(2, 4), ddof=each(0, 2), fweights=[1, 3, 2, 1], aweights=positive(4)),
    Case(np.cov, real(2, 3), fweights=[1, 3, 2], dtype=np.float64),
    Case(np.cov, real(0, 3), orders=0),
    Case(np.corrcoef, each(real(4), real(3, 4)), dtypes=ALL),
    Case(np.corrcoef, real(4, 2), real(4), rowvar=False, dtype=np.float64),
    *(
        rows
        for f in (np.all, np.any, np.argmax, np.argmin, np.count_nonzero)
        for rows in (
            Case(f, ZEROS, axis=-1, keepdims=each(False, True), dtypes=DOUBLE, via=zeros_fixed(f)),
            Case(f, ZEROS, keepdims=each(False, True), dtypes=DOUBLE, via=zeros_fixed(f)),
            Case(f, real(), dtypes=ALL),
        )
    ),
    Exact(lambda x: np.count_nonzero(x) * x, [0.0, 2.0], grad=[1, 1], warns=True),
    *(Case(f, ZEROS, axis=1, where=np.arange(4) % 3 > 0) for f in (np.all, np.any)),
    *(
        rows
        for f in (np.cumsum, np.cumprod)
        for rows in (
            Case(f, real(2, 3), axis=each(None, 0), dtypes=ALL),
            Case(f, each(real(), real(0), ZEROS), axis=-1, dtype=np.float64),
        )
    ),
    Exact(lambda x: np.cumprod(x)[1], [2.0, 3.0, np.inf], grad=[3, 2, 0]),
    Exact(lambda x: np.cumsum(np.sqrt(x))[0], [4.0, 0.0], grad=[0.25, 0]),
    *(
        rows
        for f in (np.cumulative_sum, np.cumulative_prod)
        for rows in (Case(f, real(3)), Case(f, real(2, 3), axis=-1, include_initial=True))
    ),
    *(
        rows
        for f in (np.nansum, np.nanprod, np.nanmax, np.nanmin, np.nanmean, np.nanvar, np.nanstd)
        for rows in (
            Case(f, real(3, 4), via=holed(f), dtypes=ALL),
            Case(f, real(3, 4), 1, keepdims=True, via=holed(f), dtypes=DOUBLE),
            Case(f, real(), orders=1, dtypes=DOUBLE),
        )
    ),
    *(
        Case(f, real(3, 4), 1, where=np.arange(4) > 0, via=holed(f), dtypes=DOUBLE, **options)
        for f, options in (
            (np.nansum, {"initial": 2.0}),
            (np.nanmax, {"initial": 0.0}),
            (np.nanmean, {"dtype": np.float64}),
            (np.nanvar, {"ddof": 1}),
            (np.nanstd, {"correction": 1, "mean": real(3, 1)}),
        )
    ),
    *(
        Case(f, real(3, 4), each(None, 1), via=holed(f))
        for f in (np.nancumsum, np.nancumprod, np.nanargmax, np.nanargmin)
    ),
    *(
        Exact(lambda x, f=f: quiet(f)(x, axis=1)[1], [[NAN, NAN], [NAN, value]], [[0, 0], [0, 1]])
        for f, value in ((np.nanmax, -np.inf), (np.nanmean, 2.0), (np.nanmedian, 3.0))
    ),
]

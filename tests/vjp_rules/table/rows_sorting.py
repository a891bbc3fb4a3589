"""Sorting, sets, quantiles and histograms."""

import numpy as np

from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    FLOAT,
    Case,
    Exact,
    each,
    given,
    numpy_before,
    positive,
    real,
)
from tests.vjp_rules.table.rows_reductions import holed, quiet

ALL = FLOAT + COMPLEX
METHODS = each(
    "inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf",
    "hazen", "weibull", "linear", "median_unbiased", "normal_unbiased", "lower", "higher",
    "midpoint", "nearest",
)  # fmt: skip
LEVELS = [0, 0.1, 0.25, 0.5, 0.7, 0.875, 1]
EDGES = given([-2.5, -0.3, 0.4, 1.5])
POINTS = np.array([[0.1, 0.9], [0.5, 0.2], [0.7, 0.6], [1.0, 0.4], [3.0, 0.5]])
WEIGHTS = np.array([1.0, 10.0, 100.0])

ROWS = [
    Case(np.sort, real(2, 3), axis=each(None, 0, -1), dtypes=ALL),
    Case(np.sort, each(real(0), real(2, 0), real(0, 2), real(4)), stable=True, dtypes=DOUBLE),
    Exact(lambda x: WEIGHTS * np.sort(x), [5.0, 2.0, 5.0], grad=[55, 1, 55]),
    Exact(lambda x: np.sort(x)[:2], [np.nan, 2.0, 1.0], grad=[0, 1, 1]),
    Exact(lambda x: np.sort(np.sqrt(x))[1:], [4.0, 0.0], grad=[0.25, 0]),
    Case(np.sort_complex, real(4), dtypes=ALL),
    Case(np.argsort, each(real(), real(2, 3)), axis=each(None, 0), kind="stable"),
    Case(np.partition, real(5, 2), each(1, [0, -2]), axis=each(None, 0)),
    Exact(lambda x: np.partition(x, 1)[1], [5.0, 2.0, 5.0], grad=[0.5, 0, 0.5]),
    Case(np.argpartition, real(5), 2),
    Case(np.lexsort, (real(4), given([1.0, 0.0, 1.0, 0.0]))),
    Case(np.searchsorted, EDGES, each(real(), real(2, 2)), side="right"),
    Case(np.searchsorted, given([3.0, -1.0]), real(2), sorter=np.array([1, 0])),
    Case(np.digitize, real(4), EDGES, right=True),
    Case(np.unique, each(real(), real(0), real(2, 2)), dtypes=ALL),
    Case(np.unique, real(3, 2), True, True, True, axis=each(None, 0, -1), dtypes=DOUBLE),
    Case(np.unique, given([np.nan, 1, np.nan]), equal_nan=each(True, False), orders=0),
    Exact(lambda x: WEIGHTS[:2] * np.unique(x), [5.0, 2.0, 5.0], grad=[5, 1, 5]),
    *(
        Case(f, real(2, 2))
        for f in (np.unique_all, np.unique_counts, np.unique_inverse, np.unique_values)
    ),
    Case(np.isin, given([1.0, 2.0]), [2.0, 3.0], invert=each(False, True), orders=0),
    Case(np.union1d, real(2, 2), each(real(2), [0.5, 0.5])),
    Case(np.setxor1d, real(3), real(2), each(False, True)),
    Case(np.setdiff1d, real(3), real(2), each(False, True)),
    Case(np.intersect1d, given([3.0, 1, 2, 3]), [3, 0, 1], return_indices=True, orders=0),
    Exact(lambda x: np.intersect1d(x[:2], x[2:]), [1.0, 2.0, 2.0, 3.0], grad=[0, 0.5, 0.5, 0]),
    Exact(lambda x: np.setxor1d(x[:2], x[2:]), [1.0, 2.0, 2.0, 4.0], grad=[1, 0, 0, 1]),
    Exact(lambda x: np.setdiff1d(x, [2.0]), [1.0, 2.0, 1.0], grad=[0.5, 0, 0.5]),
    Case(np.median, each(real(), real(4), real(5)), dtypes=ALL),
    Case(np.median, real(2, 3, 2), each(1, (2, 0)), keepdims=each(False, True), dtypes=DOUBLE),
    Case(np.median, real(0, 2), each(0, 1), via=quiet(np.median), orders=0),
    Case(np.median, given([[1, np.nan, 2], [3, 1, 2]]), 1, orders=0),
    Exact(np.median, [2.0, 2.0, 2.0, 0.0, 7.0], grad=[1 / 3, 1 / 3, 1 / 3, 0, 0]),
    Case(np.nanmedian, real(3, 4), each(None, 1), via=holed(np.nanmedian)),
    Case(np.quantile, real(4), LEVELS, method=METHODS, dtypes=DOUBLE),
    Case(np.quantile, real(5), given([0.03, 0.33, 0.72]), method=each("linear", "hazen", "lower")),
    Case(np.quantile, each(real(), real(4)), each(0.3, 1)),
    Case(np.quantile, real(2, 3, 2), [[0.2], [0.6]], (0, 2), keepdims=each(False, True)),
    Case(np.quantile, real(3, 4), LEVELS, 1, via=holed(np.quantile), orders=0),
    Case(
        np.quantile, real(3, 4), each(0.4, LEVELS), 1, method="inverted_cdf", weights=positive(4),
        dtypes=DOUBLE,
    ),
    Exact(lambda q: np.quantile([0.0, 1, 4], q), [0.0, 0.5, 1.0], grad=[2, 4, 6]),
    Case(np.percentile, real(2, 3), each(30, [10, 75], given(40.0)), axis=1),
    Case(
        np.nanquantile, real(3, 4), LEVELS, 1, method=METHODS, via=holed(np.nanquantile),
        orders=0, dtypes=DOUBLE,
    ),
    Case(np.nanquantile, real(3, 4), given(0.3), 1, via=holed(np.nanquantile), dtypes=DOUBLE),
    Case(
        np.nanquantile, real(3, 4), LEVELS, 1, method="inverted_cdf", weights=positive(3, 4),
        via=holed(np.nanquantile), dtypes=DOUBLE,
    ),
    Case(np.nanpercentile, real(3, 4), 40, each(None, 0), via=holed(np.nanpercentile)),
    Case(np.bincount, [2, 0, 2, 3], real(4), minlength=each(0, 6)),
    Case(np.bincount, real(4), via=lambda x: np.bincount(np.argsort(x) // 2), orders=0),
    Case(np.histogram, real(6), each(3, EDGES), density=each(False, True), weights=positive(6)),
    Case(np.histogram, POINTS, 2, (0, 1), weights=real(5, 2), dtypes=ALL),
    Case(np.histogram, real(6), 3, (given(-1.0), given(2.5)), True, dtypes=DOUBLE),
    Case(np.histogram, each(real(0), real(6)), "sturges", dtypes=DOUBLE),
    Case(np.histogram_bin_edges, real(2, 3), each(3, "sqrt", EDGES)),
    Case(np.histogram2d, real(5), real(5), each(2, [2, EDGES], EDGES), weights=real(5)),
    Case(np.histogramdd, real(5, 2), (2, 3), density=True, weights=positive(5)),
    Case(np.histogramdd, POINTS, 2, [(0, 1), None], weights=real(5)),
    Case(np.histogramdd, each(real(5), [real(4), real(4)]), 2, dtypes=DOUBLE),
]  # fmt: skip
if hasattr(np, "in1d"):
    ROWS += Case(vars(np)["in1d"], given([1.0, 2.0]), [2.0, 3.0], orders=0)
if not numpy_before("2.5.0"):
    ROWS += [
        Case(func, real(2, 3), axis=each(None, 0), descending=True, dtypes=ALL)
        for func in (np.sort, np.argsort)
    ]
    ROWS += Case(
        np.argsort, real(9), via=lambda x: np.argsort(x > 0, stable=True, descending=True), orders=0
    )
    ROWS += [Exact(lambda x: np.sort(x, descending=True)[0], [np.nan, 2.0, 1.0], grad=[0, 1, 0])]

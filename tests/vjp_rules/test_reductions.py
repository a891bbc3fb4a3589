"""Reductions, sorting and statistics: errors, warnings, kinks and what a table row cannot say."""

import warnings

import numpy as np
import pytest

import npgrad
from npgrad.core import registry
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.vjp_rules.table.kit import numpy_before

X = np.array([[0.5, 2.0, 1.25], [3.0, 0.75, 1.5]])
SMOOTH = (np.power, np.float_power, np.arctan2, np.copysign, np.nextafter, np.logaddexp2, np.fmax)
registry.load_waiting(everything=True)
BINARY = [f for f in registry.entries if isinstance(f, np.ufunc) and (f.nin, f.nout) == (2, 1)]
# Where real input gives a complex result, NumPy's .at drops the imaginary part, and npgrad refuses.
BINARY = [f for f in BINARY if not all(types[-1] in "FDG" for types in f.types)]


def outcome(f, x):
    """Return the results or the exception class, and all but the floating-point warnings."""
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        try:
            result = [on_host(part) for part in flatten(f(x))[0]]
        except (ValueError, TypeError, IndexError, ZeroDivisionError, RuntimeError) as error:
            result = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return result, {str(warning.message).rstrip(".") for warning in caught}


def assert_as_numpy(f, x):
    tracked = npgrad.asarray(x, copy=True, requires_grad=x.dtype.kind == "f")
    (got, got_warnings), (want, want_warnings) = outcome(f, tracked), outcome(f, x.copy())
    assert got_warnings == want_warnings
    if isinstance(want, type) or isinstance(got, type):
        assert got is want
        return
    for part, expected in zip(got, want, strict=True):
        assert (part.shape, part.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(part, expected, rtol=2e-3 if part.dtype == "e" else 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.max(x[:0]),
        lambda x: np.max(x, axis=2),
        lambda x: np.max(x, where=x > 1),
        lambda x: np.nanmax(x[:0]),
        lambda x: np.nanmin(x * np.nan, axis=0),
        lambda x: np.nanargmax(x * np.nan),
        lambda x: np.argmax(x, axis=(0,)),
        lambda x: np.mean(x[:0], axis=0),
        lambda x: np.mean(x, axis=0, where=x > 2),
        lambda x: np.var(x, ddof=6),
        lambda x: np.var(x, ddof=1, correction=1),
        lambda x: np.nanvar(x, axis=0, ddof=2),
        lambda x: np.nanmean(x, dtype=int),
        lambda x: np.nanmedian(x * np.nan, axis=1),
        lambda x: np.nanquantile(x * np.nan, [0.2, 0.5], axis=1),
        lambda x: np.average(x, weights=[1, 2, 3]),
        lambda x: np.average(x, axis=0, weights=[1, -1]),
        lambda x: np.cov(x, fweights=[1.5, 1, 1]),
        lambda x: np.cov(x, aweights=[1, 1]),
        lambda x: np.cov(x[:, :1]),
        lambda x: np.cumulative_sum(x),
        lambda x: np.sort(x, order="field"),
        lambda x: np.sort(x, kind="stable", stable=True),
        lambda x: np.partition(x, 3),
        lambda x: np.partition(x, 1.0),
        lambda x: np.quantile(x, 1.5),
        lambda x: np.quantile(x[:0], 0.5),
        lambda x: np.quantile(x * 1j, 0.5),
        lambda x: np.quantile(x, 0.5, method="other"),
        lambda x: np.quantile(x, 0.5, weights=x),
        pytest.param(
            lambda x: np.quantile(x, 0.5, weights=0 * x, method="inverted_cdf"),
            marks=pytest.mark.skipif(numpy_before("2.4.0"), reason="NumPy divides 0 by 0"),
        ),
        lambda x: np.histogram(x, "auto", weights=x),
        lambda x: np.histogram(x, [2, 1]),
        lambda x: np.bincount(x[0]),
        lambda x: np.bincount([0, 1], x[0]),
        lambda x: np.bincount([], x[0, :0], minlength=2),
        lambda x: np.subtract.reduce(x, axis=None),
        lambda x: np.subtract.reduce(x[:0]),
        lambda x: np.add.reduce(x[:0], initial=None),
        lambda x: np.add.accumulate(x, axis=None),
        lambda x: np.add.reduceat(x, [0, 2]),
        lambda x: np.sin.reduce(x),
        lambda x: np.multiply.at(x * 1, [2], 2.0),
    ],
)
def test_errors_and_warnings_are_numpys(f):
    assert_as_numpy(f, X)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16])
def test_other_dtypes_give_numpys_results(dtype):
    x = (3 * X).astype(dtype)
    for name in (
        "max min ptp prod mean var std average cumsum cumprod nansum nanmax nanmean nanstd median "
        "nanmedian sort sort_complex unique unique_all count_nonzero cov corrcoef"
    ).split():
        assert_as_numpy(getattr(np, name), x)
    assert_as_numpy(lambda x: np.min(x, 1, where=X > 1, initial=1), x)
    assert_as_numpy(lambda x: np.quantile(x, [0.5], method="nearest"), x)
    if dtype is not bool:
        assert_as_numpy(lambda x: (np.quantile(x, 0.3), np.histogram(x, 2)), x)


def after_at(ufunc, x):
    y = x[0].copy()
    ufunc.at(y, [0, 2, 0], x[1])
    return y


@pytest.mark.parametrize("ufunc", BINARY, ids=lambda ufunc: ufunc.__name__)
def test_every_binary_ufunc_has_every_method(ufunc):
    for f in (
        lambda x: ufunc.reduce(x),
        lambda x: ufunc.accumulate(x, 1),
        lambda x: ufunc.reduceat(x, [0, 2], 1),
        lambda x: ufunc.outer(x[0], x[1]),
        lambda x: after_at(ufunc, x),
    ):
        assert_as_numpy(f, X)
        assert_as_numpy(f, np.array([[1, 3, 2], [2, 1, 3]]))
        if ufunc in SMOOTH:
            npgrad.check_grads(f, X, order=1)


@pytest.mark.parametrize(
    "f", [np.max, np.median, np.std, lambda x: np.sort(x)[0], lambda x: np.nanmin(x)]
)
def test_second_derivative_at_a_tie_warns(f):
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        npgrad.hessian(lambda x: f(x) ** 2)(np.ones(3))


def test_second_derivative_in_q_at_an_element_warns():
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        npgrad.hessian(lambda q: np.quantile([0.0, 1.0, 4.0], q))(0.5)


@pytest.mark.parametrize(("f", "winner"), [(np.max, 3), (np.median, 2)])
def test_ties_among_losers_are_no_kink(f, winner):
    hessian = npgrad.hessian(lambda x: f(x) ** 2)(np.array([0.0, 0.0, 1.0, 3.0, 2.0]))
    np.testing.assert_array_equal(hessian, np.diag(2.0 * (np.arange(5) == winner)))


def test_quantile_methods_agree_with_numpy_on_and_between_elements():
    levels = np.arange(41) / 40
    for method in ("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "midpoint"):
        for n in range(1, 11):
            assert_as_numpy(lambda x, m=method: np.quantile(x, levels, method=m), np.arange(n) / 1)


def test_at_cannot_put_a_gradient_into_a_plain_array():
    def f(x):
        y = np.zeros(2)
        np.maximum.at(y, [0, 1, 0], x)
        return y.sum()

    with pytest.raises(npgrad.GradientLostError):
        f(npgrad.asarray(X[0], requires_grad=True))


def test_jit_follows_a_change_of_order():
    def loss(x):
        return np.median(x) * np.max(x) + np.sort(x)[1] + np.percentile(x, 30) + np.unique(x).sum()

    compiled = npgrad.jit(npgrad.grad(loss), strict=True)
    for x in ([1.0, 2.0, 3.0, 4.0], [4.0, 1.0, 3.0, 2.0], [2.0, 2.0, 5.0, 5.0]):
        np.testing.assert_allclose(compiled(np.array(x)), npgrad.grad(loss)(np.array(x)))

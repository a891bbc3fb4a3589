"""A keyword gives NumPy's value and the right gradient, or is refused by name."""

import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host

rng = np.random.default_rng(0)
CUBE, WIDE, SQUARE, LINE = (rng.uniform(0.5, 2, s) for s in [(2, 3, 2), (2, 3), (3, 3), (7,)])
MASK = np.arange(12).reshape(CUBE.shape) % 5 != 0
METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
weibull linear median_unbiased normal_unbiased lower higher midpoint nearest""".split()
PAD_MODES = "constant edge linear_ramp maximum mean median minimum reflect symmetric wrap".split()
NORMS = [None, 1, -1, 2, -2, np.inf, -np.inf]

REDUCING = {"axis": [(0, 2), -1], "keepdims": [True], "where": [MASK], "initial": [1.3]}
REDUCING |= {"ddof": [1], "correction": [1], "dtype": [np.complex128]}
REDUCTIONS = "sum prod max min mean std var median".split()
REDUCTIONS += [f"nan{name}" for name in REDUCTIONS] + ["ptp", "average"]
QUANTILES = [np.quantile, np.percentile, np.nanquantile, np.nanpercentile]
FFTS = [getattr(np.fft, name) for name in np.fft.__all__ if name.rstrip("2n").endswith("fft")]


def calls(func, x, *args, **choices):
    """Yield one test case for each combination of the keywords' values."""
    for values in itertools.product(*choices.values()):
        kwargs = dict(zip(choices, values, strict=True))
        shown = ",".join(f"{k}={'mask' if v is MASK else v}" for k, v in kwargs.items())
        yield pytest.param(func, x, args, kwargs, id=f"{func.__name__}({shown})")


def reductions():
    for func in (getattr(np, name) for name in REDUCTIONS):
        for keyword in inspect.signature(func).parameters:
            if keyword in REDUCING:
                start = {"initial": [1.3]} if func.__name__.endswith(("max", "min")) else {}
                yield from calls(func, CUBE, **{**start, keyword: REDUCING[keyword]})


CALLS = [
    *reductions(),
    *(c for f in QUANTILES for c in calls(f, CUBE, 0.37, method=METHODS, axis=[(0, 1)])),
    *(c for f in FFTS for c in calls(f, WIDE, norm=["ortho", "forward"])),
    *calls(np.pad, WIDE, (1, 4), mode=PAD_MODES),
    *calls(np.pad, WIDE, 4, mode=["reflect", "symmetric"], reflect_type=["odd"]),
    *calls(np.pad, WIDE, 2, mode=["maximum", "mean", "median", "minimum"], stat_length=[2]),
    *calls(np.pad, WIDE, 2, mode=["linear_ramp"], end_values=[(1.0, 3.0)]),
    *calls(np.take, LINE, [-9, 2, 9], mode=["wrap", "clip"]),
    *calls(np.convolve, LINE, [1.0, 2.0], mode=["full", "same", "valid"]),
    *calls(np.correlate, LINE, [1.0, 2.0], mode=["full", "same", "valid"]),
    *calls(np.interp, LINE, [0.9, 1.2, 1.6], [1.0, 4.0, 2.0], left=[7.0], right=[8.0]),
    *calls(np.interp, LINE, [0.9, 1.2, 1.6], [1.0, 4.0, 2.0], period=[0.8]),
    *calls(np.polyfit, LINE, np.cos(LINE), 2, w=[None, LINE], cov=[False, True, "unscaled"]),
    *calls(np.unique, WIDE, axis=[None, 1], return_inverse=[True], return_counts=[True]),
    *calls(np.sort, WIDE, axis=[None, 0], kind=[None, "stable"]),
    *calls(np.linalg.eigvalsh, SQUARE, UPLO=["L", "U"]),
    *calls(np.linalg.eigh, SQUARE, UPLO=["L", "U"]),
    *calls(np.linalg.cholesky, SQUARE + 4 * np.eye(3), upper=[False, True]),
    *calls(np.linalg.svd, WIDE, full_matrices=[False, True], compute_uv=[False]),
    *calls(np.linalg.svd, WIDE, full_matrices=[False]),
    *calls(np.linalg.svd, SQUARE, hermitian=[True]),
    *calls(np.linalg.qr, WIDE, mode=["reduced", "complete", "r", "raw"]),
    *calls(np.linalg.pinv, SQUARE, hermitian=[False, True], rcond=[1e-12, 0.4]),
    *calls(np.linalg.norm, CUBE, ord=[*NORMS, "fro", "nuc"], axis=[(2, 1)], keepdims=[True]),
    *calls(np.linalg.norm, CUBE, ord=[*NORMS, 0, 3, 0.5], axis=[1]),
]
REFUSED = {"qr(mode=raw)": "raw"}


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("func", "x", "args", "kwargs"), CALLS)
def test_keyword(func, x, args, kwargs, request):
    def parts(x, **more):
        return flatten(func(x, *args, **kwargs, **more))[0]

    tracked = npgrad.asarray(x, copy=True, requires_grad=True)
    if word := REFUSED.get(request.node.callspec.id):
        with pytest.raises(npgrad.NonDifferentiableError, match=word):
            parts(tracked)
        return
    wanted = parts(x)
    for got, want in zip(parts(tracked), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert_allclose(on_host(got), want, atol=1e-12)
    npgrad.check_grads(lambda x: [y**2 for y in parts(x) if y.dtype.kind in "fc"], x, order=1)

    if "out" in inspect.signature(func).parameters and func not in FFTS:
        out = npgrad.asarray(np.zeros_like(wanted[0]))
        assert parts(tracked, out=out)[0] is out
        assert out.requires_grad
        assert_allclose(on_host(out), wanted[0], atol=1e-12)

"""Differentiate through one library, named on the command line. Set SCIPY_ARRAY_API=1.

Each call is held against plain NumPy's value and against finite differences, in both styles. In
the ``backward()`` style the library works through ``npgrad.array_api``.
"""

import sys
import traceback
import warnings

import numpy as np
from numpy.testing import assert_allclose

import npgrad

X = np.array([[0.9, 0.21, 0.33, 0.5], [0.14, 0.72, 0.26, 0.8], [0.37, 0.18, 0.61, 0.45]])
DATA = np.cos(np.arange(12.0)).reshape(3, 4) ** 2


def like(x, data):
    """The standard allows no mixing of array types."""
    return x.__array_namespace__().asarray(data)


def array_api_extra():
    import array_api_extra as xpx

    return {
        "apply_where": lambda x: xpx.apply_where(x > 0.4, x, lambda a: a**2, lambda a: -a),
        "at.add": lambda x: xpx.at(x)[x > 0.4].add(1.0, copy=True) * x,
        "at.set": lambda x: xpx.at(x * 2)[0, :].set(x[1, :] ** 2),
        "atleast_nd": lambda x: xpx.atleast_nd(x, ndim=4),
        "cov": xpx.cov,
        "create_diagonal": lambda x: xpx.create_diagonal(x, offset=1),
        "kron": lambda x: xpx.kron(x, x),
        "nan_to_num": xpx.nan_to_num,
        "pad": lambda x: xpx.pad(x, 1),
        "sinc": xpx.sinc,
    }


def scipy():
    from scipy import cluster, fft, integrate, special, stats
    from scipy.spatial.transform import Rotation

    return {
        "cluster.vq.whiten": cluster.vq.whiten,
        "fft.rfft": lambda x: abs(fft.rfft(x)),
        "integrate.cumulative_simpson": integrate.cumulative_simpson,
        "integrate.trapezoid": integrate.trapezoid,
        "Rotation.as_matrix": lambda x: Rotation.from_quat(x).as_matrix(),
        "special.gammaln": special.gammaln,
        "special.logsumexp": special.logsumexp,
        "special.logsumexp(axis)": lambda x: special.logsumexp(x, axis=1),
        "special.softmax": lambda x: special.softmax(x, axis=1),
        "stats.gmean": stats.gmean,
        "stats.skew": stats.skew,
        "stats.variation": stats.variation,
        "stats.zscore": stats.zscore,
    }


def sklearn():
    from sklearn import metrics, set_config
    from sklearn.metrics import pairwise

    set_config(array_api_dispatch=True)
    raw = {"multioutput": "raw_values"}
    return {
        "cosine_similarity": lambda x: pairwise.cosine_similarity(x, like(x, DATA)),
        "mean_absolute_error": lambda x: metrics.mean_absolute_error(like(x, DATA), x, **raw),
        "mean_squared_error": lambda x: metrics.mean_squared_error(like(x, DATA), x, **raw),
        "r2_score": lambda x: metrics.r2_score(like(x, DATA), x, **raw),
        "rbf_kernel": lambda x: pairwise.rbf_kernel(x, like(x, DATA)),
        # These end in float(), which only a transform or npgrad.differentiable can follow.
        "mean_squared_error, averaged": npgrad.differentiable(
            lambda x: metrics.mean_squared_error(DATA, x)
        ),
    }


def xarray():
    import xarray as xr

    def labelled(x):
        return xr.DataArray(x, dims=("time", "site"), coords={"site": list("abcd")})

    calls = {
        "arithmetic": lambda a: np.sin(a) * a.T + labelled(DATA),
        "concat": lambda a: xr.concat([a, a**2], "time"),
        "cumprod": lambda a: a.cumprod("time"),
        "cumsum": lambda a: a.cumsum("time"),
        "diff": lambda a: a.diff("time"),
        "differentiate": lambda a: a.differentiate("time"),
        "dot": lambda a: xr.dot(a, a, dim="site"),
        "mean": lambda a: a - a.mean("time"),
        "median": lambda a: a.median("time", skipna=False),
        "pad": lambda a: a.pad(time=1, mode="reflect"),
        "quantile": lambda a: a.quantile(0.3, "time"),
        "rolling": lambda a: a.rolling(time=2, min_periods=1).mean(),
        "sel": lambda a: a.sel(site=["c", "a"]),
        "shift": lambda a: a.shift(time=1).fillna(0.0),
        "std": lambda a: a.std("site"),
        "sum": lambda a: a.sum(),
        "weighted": lambda a: a.weighted(labelled(DATA)).mean("time"),
        "where": lambda a: a.where(a > 0.4, 0.0),
    }
    return {name: lambda x, f=f: f(labelled(x)).data for name, f in calls.items()}


def check(name, f):
    want = np.asarray(f(X.copy()))
    weights = np.cos(1.0 + np.arange(want.size)).reshape(want.shape)
    steps = 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    slopes = [np.sum(np.asarray(f(X + step) - f(X - step)) * weights) / 2e-6 for step in steps]
    gradient = np.reshape(slopes, X.shape)

    value, pullback = npgrad.vjp(f, X)
    assert_allclose(value, want, atol=1e-12)
    assert_allclose(pullback(weights)[0], gradient, rtol=1e-5, atol=1e-7)

    x = npgrad.asarray(X, copy=True, requires_grad=True)
    y = f(x)
    assert_allclose(y.numpy(), want, atol=1e-12)
    y.backward(weights)
    assert_allclose(x.grad.numpy(), gradient, rtol=1e-5, atol=1e-7)


def main(library):
    warnings.simplefilter("error", npgrad.GradientWarning)
    libraries = {f.__name__: f for f in (array_api_extra, scipy, sklearn, xarray)}
    failed = 0
    for name, f in libraries[library]().items():
        try:
            check(name, f)
        except Exception:  # noqa: BLE001 - report every call, not only the first
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}")
        else:
            print(f"ok {name}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

"""Rules for ``scipy.spatial.distance``. A distance of zero has derivative 0, as ``abs`` has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import distance

from npgrad.autodiff.masked_pass import kink, share
from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise
from npgrad.core.values import raw
from npgrad.dispatch import Op
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.scipy._modelled import exactly, refused, setting, value_of

_FEW_COLUMNS = 4


def _reciprocal(x: Any, power: Any = 1) -> Any:
    """Return ``x ** -power``, or 0 where ``x`` is 0."""
    zero = x == 0
    safe = np.where(zero, 1, x)
    return kink(np.where(zero, 0, 1 / (safe if power == 1 else safe**power)), lambda: zero, x)


_root = Op(
    "distance_root",
    lambda total, *, p: total ** (1 / p),
    lambda g, out, p: share(g, _reciprocal(out, p - 1)) / p,
    structure=Elementwise(),
    label="a distance",
)


def _weighted(terms: Any, w: Any) -> Any:
    return np.sum(terms if w is None else terms * w, -1)


def _sqeuclidean(u: Any, v: Any, w: Any = None) -> Any:
    return _weighted(np.square(u - v), w)


def _chebyshev(u: Any, v: Any, w: Any = None) -> Any:
    return np.max(abs(u - v) if w is None else np.where(w > 0, abs(u - v), 0), -1)


def _minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    p = setting("the Minkowski distance", "p", p)
    if p == np.inf:
        return _chebyshev(u, v, w)
    if p == 1:
        return _weighted(abs(u - v), w)
    return _root(_sqeuclidean(u, v, w) if p == 2 else _weighted(abs(u - v) ** p, w), p=p)


def _cosine(u: Any, v: Any, w: Any = None) -> Any:
    u, v = (x / np.sqrt(_weighted(x * x, w))[..., None] for x in (u, v))
    u = u if w is None else u * w
    return 1 - (u[:, 0] @ v[0].T if u.ndim == 3 else np.sum(u * v, -1))


def _correlation(u: Any, v: Any, w: Any = None) -> Any:
    total = u.shape[-1] if w is None else np.sum(w)
    u, v = (x - _weighted(x, w)[..., None] / total for x in (u, v))
    return _cosine(u, v, w)


def _canberra(u: Any, v: Any, w: Any = None) -> Any:
    size = abs(u) + abs(v)
    return _weighted(abs(u - v) / np.where(size == 0, 1, size), w)


def _braycurtis(u: Any, v: Any, w: Any = None) -> Any:
    return _weighted(abs(u - v), w) / _weighted(abs(u + v), w)


def _mahalanobis(u: Any, v: Any, VI: Any) -> Any:
    gap = u - v
    return _root(np.sum(gap @ VI * gap, -1), p=2)


# The model of each metric, under all of SciPy's names for it. A model takes points that broadcast,
# with their coordinates in the last axis.
_METRICS: dict[str, Callable[..., Any]] = {
    "euclidean euclid eu e": partial(_minkowski, p=2),
    "sqeuclidean sqeuclid sqe": _sqeuclidean,
    "seuclidean se s": lambda u, v, V: _minkowski(u, v, 2, 1 / V),
    "cityblock cblock cb c": partial(_minkowski, p=1),
    "chebyshev chebychev cheby cheb ch": _chebyshev,
    "minkowski pnorm mi m": _minkowski,
    "mahalanobis mahal mah": _mahalanobis,
    "cosine cos": _cosine,
    "correlation co": _correlation,
    "canberra": _canberra,
    "braycurtis": _braycurtis,
}
_MODELS = {names.split()[0]: model for names, model in _METRICS.items()}
_NAMES = {alias: names.split()[0] for names in _METRICS for alias in names.split()}


def _euclidean_vjp(
    g: Any, a: Any, b: Any, out: Any, squared: bool, same: bool, wanted: tuple[bool, ...]
) -> tuple[Any, ...]:
    """Avoid an array with an element for each pair and column, unless the columns are few."""
    if same and out.ndim == 2:
        # The distance of a point to itself is always 0, so it is not a kink.
        itself = np.eye(len(a), dtype=bool)
        g, out = np.where(itself, 0, g), np.where(itself, 1, out)
    g = 2 * g if squared else share(g, _reciprocal(out))
    if out.ndim == 1:
        g = scatter_add(g, np.triu_indices(len(a), 1), (len(a), len(a)))
    if 0 < a.shape[1] <= _FEW_COLUMNS:
        pulls = [g * (a[:, i, None] - b[:, i]) for i in range(a.shape[1])]
        return (
            np.stack([np.sum(pull, 1) for pull in pulls], 1) if wanted[0] else None,
            -np.stack([np.sum(pull, 0) for pull in pulls], 1) if wanted[1] else None,
            None,
        )
    # The two terms cancel less when the origin is among the points.
    centre = np.sum(np.where(np.isfinite(a), a, 0), 0) / max(len(a), 1)
    a, b = a - centre, b - centre
    return (
        np.sum(g, 1)[:, None] * a - g @ b if wanted[0] else None,
        np.sum(g, 0)[:, None] * b - g.T @ a if wanted[1] else None,
        None,
    )


_euclidean = Op(
    "euclidean_distance",
    lambda a, b, value, *, squared, same: value,
    label="the Euclidean distance",
    joint=_euclidean_vjp,
    host_only=True,
)


def _distances(func: Any, sets: list[Any], metric: Any, options: dict[str, Any]) -> Any:
    """Compute ``cdist`` of two sets of points, or ``pdist`` of one."""
    same = sets[0] is sets[-1]
    sets = [as_array(points) for points in sets]
    options = {key: as_array(x) if key != "p" else x for key, x in options.items() if x is not None}
    if callable(metric) and getattr(distance, getattr(metric, "__name__", ""), None) is not metric:
        raise refused(
            f"scipy.spatial.distance.{func.__name__} cannot be differentiated with a function as "
            "its metric. Pass the name of one of SciPy's metrics, or call the function in a loop "
            "over the pairs."
        )
    value = value_of(func)(*sets, metric, **options)
    name = _NAMES.get(metric.__name__ if callable(metric) else metric.lower())
    if name is None:
        if not any(map(needs_derivative, (*sets, *options.values()))):
            return value
        raise refused(
            f"scipy.spatial.distance.{func.__name__} cannot be differentiated with "
            f"metric={metric!r}. Use one of these metrics: {', '.join(_MODELS)}."
        )
    a, b = (points.astype(np.float64, copy=False) for points in (sets[0], sets[-1]))
    if name in ("euclidean", "sqeuclidean") and not options:
        return _euclidean(a, b, value, squared=name == "sqeuclidean", same=same)
    if name == "seuclidean" and not options:
        options["V"] = np.var(np.concatenate(sets), 0, ddof=1)
    if name == "mahalanobis" and not options:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(sets).T)))
    if len(sets) == 1:
        u, v = (read(a, index) for index in np.triu_indices(len(a), 1))
        return exactly(value, _MODELS[name](u, v, **options))
    model = _MODELS[name](a[:, None], b[None], **options)
    return exactly(value, np.where(np.eye(len(a), dtype=bool), 0, model) if same else model)


@composite(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    return _distances(distance.cdist, [XA, XB], metric, kwargs)


@composite(distance.pdist)
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    return _distances(distance.pdist, [X], metric, kwargs)


@composite(distance.minkowski)
def minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    """Differentiate ``minkowski`` and so ``euclidean``. The other vector distances need no rule."""
    u, v, w = as_array(u), as_array(v), None if w is None else as_array(w)
    value = value_of(distance.minkowski)(u, v, p, w)
    gap = u - v
    return exactly(value, _minkowski(abs(gap) if gap.dtype.kind == "c" else gap, 0, p, w))


@composite(distance.squareform)
def squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    X = as_array(X)
    value = value_of(distance.squareform)(X, force, checks)
    if X.ndim == 2:
        return exactly(value, read(X, np.triu_indices(len(X), 1)))
    upper = scatter_add(X, np.triu_indices(len(value), 1), raw(value).shape)
    return exactly(value, upper + upper.T)

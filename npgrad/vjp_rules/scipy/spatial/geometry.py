"""Rules for k-d trees and convex hulls.

Which points are neighbours counts as constant. Lengths and volumes depend on the coordinates.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from scipy import spatial

from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import StandIn, copied_for, exactly, setting, value_of
from npgrad.vjp_rules.scipy.spatial.distance import _minkowski


def _nearest(tree: Any, data: Any, x: Any, p: Any, distances: Any, index: Any) -> tuple[Any, Any]:
    places = as_array(index).reshape(*x.shape[:-1], -1)
    found = places < tree.n
    gap = x[..., None, :] - read(data, np.where(found, places, 0))
    if tree.boxsize is not None:
        gap = gap - tree.boxsize * np.round(gap / np.where(tree.boxsize > 0, tree.boxsize, 1))
    return exactly(distances, np.where(found, _minkowski(gap, 0, p), 0)), index


def _query(tree: Any, *args: Any) -> tuple[Any, Any]:
    distances, index = spatial.cKDTree.query(tree, *args)
    return np.asarray(distances)[()], np.asarray(index, np.intp)[()]


@composite(spatial.cKDTree.query)
def query(
    self: Any,
    x: Any,
    k: Any = 1,
    eps: Any = 0.0,
    p: Any = 2.0,
    distance_upper_bound: Any = np.inf,
    workers: int = 1,
) -> Any:
    x, tree = as_array(x), self._plain if isinstance(self, _Tree) else self
    values = value_of(_query, multiple=True)(tree, x, k, eps, p, distance_upper_bound, workers)
    return _nearest(tree, self.data, x, p, *values)


@composite(spatial.cKDTree.query_ball_point)
def query_ball_point(self: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = copied_for("KDTree.query_ball_point", (args, kwargs))
    return spatial.cKDTree.query_ball_point(self, *args, **kwargs)


class _Tree(StandIn):
    _constants = "n", "m", "size", "leafsize", "indices", "boxsize"

    def __init__(self, kind: type, data: Any, *args: Any, **kwargs: Any) -> None:
        self.data = as_array(data).astype(np.float64)
        name = kind.__name__
        args, kwargs = setting(name, "boxsize", (args, kwargs))
        super().__init__(kind(copied_for(name, self.data), *args, **kwargs))

    def query(self, *args: Any, **kwargs: Any) -> Any:
        return query(self, *args, **kwargs)

    def query_ball_point(self, *args: Any, **kwargs: Any) -> Any:
        return query_ball_point(self._plain, *args, **kwargs)

    def query_pairs(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = copied_for("KDTree.query_pairs", (args, kwargs))
        return self._plain.query_pairs(*args, **kwargs)


for _kind in (spatial.cKDTree, spatial.KDTree):
    register(_kind, "composite", partial(_Tree, _kind))


class _Hull(StandIn):
    _constants = "vertices", "simplices", "neighbors", "coplanar", "ndim", "npoints", "nsimplex"

    def __init__(self, points: Any, *args: Any, **kwargs: Any) -> None:
        self.points = as_array(points).astype(np.float64)
        super().__init__(spatial.ConvexHull(copied_for("ConvexHull", self.points), *args, **kwargs))

    @property
    def volume(self) -> Any:
        """The total volume of the simplices between each facet and an interior point."""
        cones = read(self.points, self.simplices) - self._plain.points[self.vertices].mean(0)
        total = np.sum(abs(np.linalg.det(cones))) / math.factorial(self.ndim)
        return exactly(np.float64(self._plain.volume), total)

    @property
    def area(self) -> Any:
        corners = read(self.points, self.simplices)
        edges = corners[:, 1:] - corners[:, :1]
        total = np.sum(np.sqrt(np.linalg.det(edges @ edges.mT))) / math.factorial(self.ndim - 1)
        return exactly(np.float64(self._plain.area), total)


register(spatial.ConvexHull, "composite", _Hull)

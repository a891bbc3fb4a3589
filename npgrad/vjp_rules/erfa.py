"""Rules for ERFA's vector geometry, which astropy's coordinates use. Angles are in radians."""

from __future__ import annotations

from typing import Any

import numpy as np
from erfa import ufunc

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite


def _doubles(*operands: Any) -> list[Any]:
    return [as_array(x).astype(np.float64, copy=False) for x in operands]


@composite(ufunc.s2c)
def unit_vector(longitude: Any, latitude: Any) -> Any:
    longitude, latitude = np.broadcast_arrays(*_doubles(longitude, latitude))
    width = np.cos(latitude)
    return np.stack([width * np.cos(longitude), width * np.sin(longitude), np.sin(latitude)], -1)


@composite(ufunc.s2p)
def vector(longitude: Any, latitude: Any, radius: Any) -> Any:
    return unit_vector(longitude, latitude) * as_array(radius)[..., None]


@composite(ufunc.c2s)
def angles(p: Any) -> tuple[Any, Any]:
    x, y, z = np.moveaxis(_doubles(p)[0], -1, 0)
    return np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))


@composite(ufunc.p2s)
def angles_and_radius(p: Any) -> tuple[Any, Any, Any]:
    return *angles(p), length(p)


@composite(ufunc.pm)
def length(p: Any) -> Any:
    return np.linalg.norm(*_doubles(p), axis=-1)


composite(ufunc.pdp)(lambda a, b: np.vecdot(*_doubles(a, b)))
composite(ufunc.pxp)(lambda a, b: np.cross(*_doubles(a, b)))
composite(ufunc.rxp)(lambda r, p: np.matvec(*_doubles(r, p)))
composite(ufunc.rxr)(lambda a, b: np.matmul(*_doubles(a, b)))

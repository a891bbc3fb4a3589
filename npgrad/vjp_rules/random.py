"""Rules for random draws with tracked parameters, by the reparameterisation trick.

Each draw is a function of the parameters and of a standard draw from the same stream.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite

_KINDS = (np.random.Generator, np.random.RandomState)


def _methods(name: str) -> list[Any]:
    return [getattr(kind, name) for kind in _KINDS]


def _standard(draw: Any, size: Any, *parameters: Any) -> Any:
    """Make as many standard draws as NumPy would for these parameters and this size."""
    shape = np.broadcast_shapes(*[p.shape for p in parameters])
    if size is None:
        return draw(shape or None)
    draws = draw(size)
    if np.broadcast_shapes(shape, np.shape(draws)) != np.shape(draws):
        raise ValueError(f"parameters of shape {shape} do not fit the size {size}")
    return draws


def _parameter(x: Any) -> Any:
    return as_array(x).astype(np.float64, copy=False)


def _scale(x: Any, name: str) -> Any:
    x = _parameter(x)
    if np.any(x < 0):
        raise ValueError(f"{name} < 0")
    return x


@composite(*_methods("normal"))
def normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    loc, scale = _parameter(loc), _scale(scale, "scale")
    return loc + scale * _standard(rng.standard_normal, size, loc, scale)


@composite(*_methods("lognormal"))
def lognormal(rng: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return np.exp(normal(rng, mean, _scale(sigma, "sigma"), size))


@composite(*_methods("uniform"))
def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low, high = _parameter(low), _parameter(high)
    width = high - low
    if isinstance(rng, np.random.Generator):
        _scale(width, "high - low")
    return low + width * _standard(rng.random, size, low, high)


@composite(*_methods("exponential"))
def exponential(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    scale = _scale(scale, "scale")
    return scale * _standard(rng.standard_exponential, size, scale)

"""Rules for Toeplitz and other structured matrices, which only repeat the given elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy
from scipy import linalg

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite, constant
from npgrad.vjp_rules.scipy._modelled import exactly, refused, value_of
from npgrad.vjp_rules.scipy.linalg.tools import stacked

constant(linalg.issymmetric, linalg.ishermitian)


@stacked(1, 1)
def _toeplitz(c: Any, r: Any) -> Any:
    places = np.arange(len(c))[:, None] + np.arange(len(r))[::-1]
    return np.concatenate([r[:0:-1], c])[places]


_FLATTENS = np.lib.NumpyVersion(scipy.__version__) < "1.17.0"  # Later releases take stacks.


@composite(linalg.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Any:
    as_vectors = np.ravel if _FLATTENS else np.atleast_1d
    c = as_vectors(as_array(c))
    return _toeplitz(c, c.conj() if r is None else as_vectors(as_array(r)))


@composite(linalg.solve_toeplitz)
def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Any:
    parts = tuple(map(as_array, c_or_cr)) if isinstance(c_or_cr, tuple) else (as_array(c_or_cr),)
    b = as_array(b)
    if b.ndim > 2 or any(part.ndim > 1 for part in parts):
        raise refused(
            "scipy.linalg.solve_toeplitz cannot be differentiated for a stack of systems. Call it "
            "in a loop, for one system at a time."
        )
    value = value_of(linalg.solve_toeplitz)(parts if len(parts) > 1 else parts[0], b, check_finite)
    return exactly(value, np.linalg.solve(toeplitz(*parts), b))


@composite(linalg.hankel)
def hankel(c: Any, r: Any = None) -> Any:
    c = as_array(c).ravel()
    r = np.zeros(c.shape, c.dtype) if r is None else as_array(r).ravel()
    return np.concatenate([c, r[1:]])[np.arange(len(c))[:, None] + np.arange(len(r))]


@composite(linalg.circulant)
def circulant(c: Any) -> Any:
    c = np.atleast_1d(as_array(c))
    return np.take(c, linalg.circulant(np.arange(c.shape[-1])), axis=-1)


@composite(linalg.block_diag)
def block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(as_array(x)) for x in arrs]
    stack = np.broadcast_shapes(*[x.shape[:-2] for x in blocks])
    edges = np.cumsum([0, *(x.shape[-1] for x in blocks)])
    rows = [
        np.pad(
            np.broadcast_to(x, stack + x.shape[-2:]),
            [(0, 0)] * (len(stack) + 1) + [(edges[i], edges[-1] - edges[i + 1])],
        )
        for i, x in enumerate(blocks)
    ]
    return np.concatenate(rows, axis=-2)

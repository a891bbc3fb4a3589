"""Rules for ``eigsh`` and ``expm_multiply`` of ``scipy.sparse.linalg``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.vjp_rules.linalg.matrices import adjoint
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, refused, value_of
from npgrad.vjp_rules.scipy.linalg.spectral import _all_pairs, aligned, matching
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed
from npgrad.vjp_rules.scipy.sparse.entries import converted

MAX_DENSE = 3000  # The limit on rows, since the derivative of eigsh needs the whole spectrum.
_STEP, _TERMS = 4, 36  # The 1-norm of one step, and the Taylor terms that it needs in float64.


def _hermitian(a: Any) -> Any:
    if isinstance(a, linalg.LinearOperator) or np.shape(a)[0] > MAX_DENSE:
        raise refused(
            "scipy.sparse.linalg.eigsh can be differentiated only for a matrix of at most "
            f"{MAX_DENSE} rows, and not for a LinearOperator, since its derivative needs all the "
            "eigenvalues. For the first derivative of a simple eigenvalue of A, find its unit "
            "eigenvector v from constant data and compute np.vdot(v, A @ v)."
        )
    a = tracked_contents(call_library(a.toarray)) if sparse.issparse(a) else as_array(a)
    return (a + adjoint(a)) / 2


def _eigsh(a: Any, m: Any, options: Any) -> tuple[Any, ...]:
    found = linalg.eigsh(sparse.csc_array(a), M=m if m is None else sparse.csc_array(m), **options)
    return found if isinstance(found, tuple) else (found,)


@composite(linalg.eigsh)
def eigsh(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(linalg.eigsh, args, kwargs)
    if given["Minv"] is not None or given["OPinv"] is not None or given["mode"] != "normal":
        raise refused(
            "scipy.sparse.linalg.eigsh cannot be differentiated with Minv=, OPinv= or mode=. Leave "
            "those arguments out."
        )
    a, m = (x if x is None else _hermitian(x) for x in (given.pop("A"), given.pop("M")))
    w, *vectors = value_of(_eigsh, multiple=True)(a, m, given)
    all_w, all_v = _all_pairs(a, m, True, 1, not vectors)
    order = matching(w, all_w)
    w = exactly(w, all_w[order])
    return (w, aligned(vectors[0], all_v[:, order])) if vectors else w


def _expm_multiply(parts: Any, shape: Any, b: Any, options: Any) -> tuple[Any, Any]:
    """Return SciPy's result and the 1-norm of the matrix."""
    a = parts[0]
    if len(parts) > 1:
        a = from_compressed(a, parts[1], parts[2], shape, parts[3])
    norm = linalg.onenormest(a) if isinstance(a, linalg.LinearOperator) else abs(a).sum(0).max()
    return linalg.expm_multiply(a, b, **options), norm


def _advanced(a: Any, x: Any, time: Any, norm: Any) -> Any:
    steps = max(int(np.ceil(norm * abs(time) / _STEP)), 1)
    for _ in range(steps):
        term = x
        for k in range(1, _TERMS):
            term = tracked_contents(call_library(a.dot, term)) * (time / (steps * k))
            x = x + term
    return x


@composite(linalg.expm_multiply)
def expm_multiply(*args: Any, **kwargs: Any) -> Any:
    """Differentiate a Taylor series of fixed length.

    SciPy's series ends when the value has converged. At a steady state that happens at once, before
    the derivative has converged.
    """
    given = arguments_of(linalg.expm_multiply, args, kwargs)
    a, b = given.pop("A"), given.pop("B")
    if sparse.issparse(b):
        raise refused(
            "scipy.sparse.linalg.expm_multiply can be differentiated only for a dense B. Pass "
            "B.toarray()."
        )
    if not isinstance(a, linalg.LinearOperator):
        a = converted(a, "csr") if sparse.issparse(a) else as_array(a)
    b = as_array(b)
    parts = tuple(compressed(a)) if sparse.issparse(a) else (a,)
    value, norm = value_of(_expm_multiply, multiple=True)(parts, a.shape, b, given)
    if value.ndim == b.ndim:
        return exactly(value, _advanced(a, b, 1.0, norm))
    count, start = len(value), given["start"]
    step = (given["stop"] - start) / (
        count - (given["endpoint"] is None or bool(given["endpoint"]))
    )
    path = [_advanced(a, b, start, norm)]
    for _ in range(count - 1):
        path.append(_advanced(a, path[-1], step, norm))
    return exactly(value, np.stack(path))

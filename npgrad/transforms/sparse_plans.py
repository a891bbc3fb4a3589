"""The passes that compute the entries of a sparse Jacobian, and the check of its pattern."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from npgrad.autodiff.cotangents import beside, dtype_of
from npgrad.core import forks
from npgrad.core.attempts import attempted
from npgrad.dispatch import to_host
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.rule_support import as_constant
from npgrad.sparsity.colouring import (
    Compression,
    compress,
    compress_symmetric,
    coordinates,
    count_of,
)
from npgrad.transforms.batched_passes import by_columns, by_rows
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.leaves import is_complex, size_of, split
from npgrad.transforms.linearize import Linearization


class SparsePlan:
    """A pattern, with the colours of its rows and columns."""

    def __init__(self, pattern: Any, symmetric: bool = False) -> None:
        pattern = sparse.csr_array(pattern + pattern.T if symmetric else pattern)
        pattern.sum_duplicates()
        kind = np.int32 if max(pattern.nnz, *pattern.shape) < 2**31 else np.int64
        pattern.indices, pattern.indptr = pattern.indices.astype(kind), pattern.indptr.astype(kind)
        self.pattern, self._symmetric = pattern, symmetric
        self._compression = compress_symmetric(pattern) if symmetric else compress(pattern)

    @forks.cached_property
    def _backward(self) -> Compression:
        return (compress_symmetric if self._symmetric else compress)(self.pattern, forward=False)

    def entries(self, call: Linearization) -> Any:
        """Compute the Jacobian's entries in CSR order. They are wrong if the pattern omits any."""
        inputs = [dtype_of(x) for x in call.inputs if x is not None]
        dtype = np.result_type(*inputs, 1j if any(map(is_complex, call.outputs)) else 1.0)
        if not self.pattern.nnz:
            return np.zeros(0, dtype)
        compression, vectors = self._compression, []
        if count := count_of(compression.columns):
            stacks = by_columns(call, compression.columns, count)
            if stacks is None:
                compression = self._backward
            else:
                vectors.append(_flat(stacks, call.outputs, count))
        if count := count_of(compression.rows):
            vectors.append(_flat(by_rows(call, compression.rows, count), call.inputs, count))
        joined = vectors[0] if len(vectors) == 1 else np.concatenate(vectors)
        return joined[compression.positions].astype(dtype, copy=False)

    def misses(self, call: Linearization, entries: Any, tolerance: float) -> tuple[Any, str]:
        """Return a mask of the rows, or else the columns, with entries outside the pattern.

        Such an entry is lost or added to another one, so products with random vectors are wrong.
        The second result is "row" or "column".
        """
        mask = self._disagreement(call, entries, tolerance, forward=True)
        if mask is not None:
            return mask, "row"
        return self._disagreement(call, entries, tolerance, forward=False), "column"

    def _disagreement(
        self, call: Linearization, entries: Any, tolerance: float, forward: bool
    ) -> Any:
        step = 1 if forward else -1
        (lines, places), shape = coordinates(self.pattern)[::step], self.pattern.shape[::step]
        entries, mask = as_constant(entries), np.False_
        with np.errstate(all="ignore"):
            probes = _probes(entries, places, shape[1])
            products = (_forward_products if forward else _backward_products)(call, probes)
            if products is None:
                return None
            for probe, product in zip(probes, products, strict=True):
                terms = probe[places] * entries
                terms = terms.real if product.dtype.kind == "f" else terms
                found, scale = (scatter_add(x, lines, shape[:1]) for x in (terms, abs(terms)))
                mask = mask | (abs(as_constant(product) - found) > tolerance * scale)
        return mask


def _probes(entries: Any, places: Any, length: int) -> list[Any]:
    """Return a random vector, and one that is divided by the size of each column.

    An entry escapes both only if it is as small as rounding in its row and also in its column.
    For a backward product the places are rows.
    """
    sizes = scatter_add(abs(entries), places, (length,))
    plain, other = np.random.default_rng(0).uniform(1, 2, (2, length))
    return [plain, other / np.where((sizes > 1e-30) & (sizes < 1e30), sizes, 1.0)]


def _flat(stacks: list[Any], leaves: list[Any], count: int) -> Any:
    """Join the vectors of ``count`` passes, end to end."""
    parts = [
        np.zeros((count, size_of(x)), dtype_of(x)) if g is None else to_host(g).reshape(count, -1)
        for g, x in zip(stacks, leaves, strict=True)
        if size_of(x)
    ]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).reshape(-1)


def _directions(v: Any, leaves: list[Any]) -> list[Any]:
    pairs = zip(split(v, leaves), leaves, strict=True)
    return [t if t is None else beside(t.astype(dtype_of(x))[()], x) for t, x in pairs]


def _forward_products(call: Linearization, vs: list[Any]) -> Any:
    """Return the Jacobian times each vector, or ``None`` if forward mode cannot take the call."""
    if any(map(is_complex, call.inputs)):
        return None

    def push_each() -> list[Any]:
        push = Pushforward(call).push
        return [push(_directions(v, call.inputs)) for v in vs]

    pushed = attempted(push_each)
    return pushed and [_flat(tangents, call.outputs, 1) for tangents in pushed]


def _backward_products(call: Linearization, us: list[Any]) -> Any:
    pulled = [call.pull(_directions(u, call.outputs)) for u in us]
    return [np.conjugate(_flat(gs, call.inputs, 1)) for gs in pulled]

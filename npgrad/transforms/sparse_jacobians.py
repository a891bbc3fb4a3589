"""Sparse Jacobians: find the pattern or reuse it, and compute its entries in a few passes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from npgrad.autodiff.cotangents import beside, dtype_of
from npgrad.core import forks
from npgrad.core.context import attempted, context
from npgrad.core.values import on_host, raw
from npgrad.device.cpu import CPU
from npgrad.dispatch import to_host
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.rule_support import as_constant, stores_in_attribute
from npgrad.sparsity.colouring import Compression, compress, compress_symmetric, count_of
from npgrad.sparsity.propagation import dependencies
from npgrad.transforms.batched_passes import by_columns, by_rows, is_complex, size_of, split
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.linearize import Form, Linearization, hand_back

MAX_PLANS = 8
_BYTES_PER_ENTRY = 120  # At most, while a pattern is found and coloured.


class Plan:
    """A pattern, and the passes that give its entries."""

    def __init__(self, pattern: Any, symmetric: bool = False) -> None:
        pattern = sparse.csr_array(pattern + pattern.T if symmetric else pattern)
        pattern.sum_duplicates()
        kind = np.int32 if max(pattern.nnz, *pattern.shape) < 2**31 else np.int64
        pattern.indices, pattern.indptr = pattern.indices.astype(kind), pattern.indptr.astype(kind)
        self.pattern, self._symmetric = pattern, symmetric
        self._compression = compress_symmetric(pattern) if symmetric else compress(pattern)
        self._probe: Any = None

    @forks.cached_property
    def _backward(self) -> Compression:
        return (compress_symmetric if self._symmetric else compress)(self.pattern, forward=False)

    def entries(self, call: Linearization) -> Any:
        """In the order of the pattern. They are right if the Jacobian has no others."""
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

    def misses(self, call: Linearization, entries: Any, tolerance: float) -> Any:
        """A mask of the rows that have entries outside the pattern, by one more pass.

        Such an entry is lost, or added to another one, so the product with a vector is wrong.
        """
        height, columns = self.pattern.shape[0], self.pattern.indices
        rows = np.repeat(np.arange(height), np.diff(self.pattern.indptr))
        probe = self._probe_for(entries)
        product = _product(call, probe)
        if product is None:
            return np.zeros(height, bool)
        terms = as_constant(entries) * probe[columns]
        found, scale = (scatter_add(x, rows, (height,)) for x in (terms, abs(terms)))
        return abs(as_constant(product) - found) > tolerance * scale

    def _probe_for(self, entries: Any) -> Any:
        """Each column counts alike in it, whatever the units of its input."""
        if self._probe is None:
            scales = np.zeros(self.pattern.shape[1])
            np.fmax.at(scales, self.pattern.indices, abs(on_host(entries)))
            scales = np.where((scales > 1e-30) & (scales < 1e30), scales, 1.0)
            self._probe = np.random.default_rng(0).uniform(1, 2, len(scales)) / scales
        return self._probe


def _flat(stacks: list[Any], leaves: list[Any], count: int) -> Any:
    """The vectors of ``count`` passes, end to end."""
    parts = [
        np.zeros((count, size_of(x)), dtype_of(x)) if g is None else to_host(g).reshape(count, -1)
        for g, x in zip(stacks, leaves, strict=True)
        if size_of(x)
    ]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).reshape(-1)


def _product(call: Linearization, v: Any) -> Any:
    """The Jacobian times a vector, or ``None`` if forward mode cannot take the call."""
    pairs = zip(split(v, call.inputs), call.inputs, strict=True)
    tangents = [t if t is None else beside(t.astype(dtype_of(x))[()], x) for t, x in pairs]
    pushed = attempted(lambda: Pushforward(call).push(tangents))
    return pushed and _flat(pushed, call.outputs, 1)


class Entries(NamedTuple):
    """A sparse matrix whose values may be tracked."""

    pattern: Any
    values: Any

    def whole(self) -> Any:
        """As a ``csr_array``, which shares nothing with the pattern."""
        pattern, values = self.pattern, hand_back(self.values, Form.PLAIN)
        parts = raw(values), pattern.indices.copy(), pattern.indptr.copy()
        matrix = sparse.csr_array(parts, pattern.shape)
        if values is not raw(values):
            matrix.data = values
            stores_in_attribute(matrix, "data")
        return matrix

    def block(self, rows: slice, columns: slice) -> Any:
        places = Entries(self.pattern, np.arange(1, self.pattern.nnz + 1)).whole()[rows, columns]
        return Entries(places, self.values[places.data - 1]).whole()


_plans: OrderedDict[tuple[bytes, bool], Plan] = OrderedDict()
_lock = forks.lock()


def _keep(key: tuple[bytes, bool], plan: Plan) -> Plan:
    with _lock:
        _plans[key] = plan
        _plans.move_to_end(key)
        if len(_plans) > MAX_PLANS:
            _plans.popitem(last=False)
    return plan


def sparse_jacobian(call: Linearization, symmetric: bool, limit: float = np.inf) -> Entries:
    """That of a finished call. It raises ``TooManyEntries`` past the ``limit`` or the memory."""
    sets, outputs = dependencies(call.sources, call.sinks, list(map(size_of, call.outputs)))
    key = sets.key(outputs), symmetric

    def search() -> Any:
        with forks.importing:  # The answer comes from a library that is loaded now.
            return sets.pattern(outputs, min(limit, CPU.free_memory() / _BYTES_PER_ENTRY))

    plan = _keep(key, _plans.get(key) or Plan(search(), symmetric))
    values = plan.entries(call)
    tolerance = np.finfo(values.dtype).eps ** 0.65
    if not sets.is_certain and np.any(plan.misses(call, values, tolerance)):
        if context.trace is not None:
            context.trace.discard()  # A replay has to stop here, and not to expect this.
        fresh = search()
        both = fresh + plan.pattern
        if both.nnz > plan.pattern.nnz:  # Else it was only rounding.
            # With the old entries too, a loop whose branches keep changing settles on one pattern.
            plan = _keep(key, Plan(both if both.nnz <= 4 * fresh.nnz else fresh, symmetric))
            values = plan.entries(call)
    return Entries(plan.pattern, values)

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
from npgrad.sparsity.colouring import (
    Compression,
    compress,
    compress_symmetric,
    coordinates,
    count_of,
)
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
        self._probes: dict[str, Any] = {}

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

    def misses(self, call: Linearization, entries: Any, tolerance: float) -> tuple[Any, str]:
        """A mask of the rows, or else of the columns, that have entries outside the pattern.

        Such an entry is lost, or added to another one, so the product with a vector is wrong.
        """
        (height, width), (rows, columns) = self.pattern.shape, coordinates(self.pattern)
        weights = self._weights(entries, columns, width, "row")
        if (product := _forward_product(call, weights)) is not None:
            terms, lines, length, line = weights[columns], rows, height, "row"
        else:
            weights = self._weights(entries, rows, height, "column")
            product = _backward_product(call, weights)
            terms, lines, length, line = weights[rows], columns, width, "column"
        terms = terms * as_constant(entries)
        terms = terms.real if product.dtype.kind == "f" else terms
        found, scale = (scatter_add(x, lines, (length,)) for x in (terms, abs(terms)))
        return abs(as_constant(product) - found) > tolerance * scale, line

    def _weights(self, entries: Any, places: Any, length: int, line: str) -> Any:
        """That vector. All its elements count alike in the product, whatever their units."""
        if line not in self._probes:
            scales = np.zeros(length)
            np.fmax.at(scales, places, abs(on_host(entries)))
            scales = np.where((scales > 1e-30) & (scales < 1e30), scales, 1.0)
            self._probes[line] = np.random.default_rng(0).uniform(1, 2, length) / scales
        return self._probes[line]


def _flat(stacks: list[Any], leaves: list[Any], count: int) -> Any:
    """The vectors of ``count`` passes, end to end."""
    parts = [
        np.zeros((count, size_of(x)), dtype_of(x)) if g is None else to_host(g).reshape(count, -1)
        for g, x in zip(stacks, leaves, strict=True)
        if size_of(x)
    ]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).reshape(-1)


def _directions(v: Any, leaves: list[Any]) -> list[Any]:
    pairs = zip(split(v, leaves), leaves, strict=True)
    return [t if t is None else beside(t.astype(dtype_of(x))[()], x) for t, x in pairs]


def _forward_product(call: Linearization, v: Any) -> Any:
    """The Jacobian times a vector, or ``None`` if forward mode cannot take the call."""
    if any(map(is_complex, call.inputs)):
        return None
    pushed = attempted(lambda: Pushforward(call).push(_directions(v, call.inputs)))
    return pushed and _flat(pushed, call.outputs, 1)


def _backward_product(call: Linearization, u: Any) -> Any:
    return np.conjugate(_flat(call.pull(_directions(u, call.outputs)), call.inputs, 1))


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


class Search:
    """The pattern of a finished call. Past a ``limit`` or the memory: ``TooManyEntries``."""

    def __init__(self, call: Linearization, symmetric: bool, limit: float = np.inf) -> None:
        self._call, self._symmetric, self._limit = call, symmetric, limit
        sizes = list(map(size_of, call.outputs))
        self._sets, self._outputs = dependencies(call.sources, call.sinks, sizes)
        self._key = self._sets.key(self._outputs), symmetric
        self.plan = _keep(self._key, _plans.get(self._key) or Plan(self._pattern(), symmetric))

    def _pattern(self) -> Any:
        with forks.importing:  # The answer comes from a library that is loaded now.
            limit = min(self._limit, CPU.free_memory() / _BYTES_PER_ENTRY)
        return self._sets.pattern(self._outputs, limit)

    def jacobian(self) -> Entries:
        """A pattern that holds only for some values is checked, and searched for again."""
        call, plan = self._call, self.plan
        values = plan.entries(call)
        tolerance = np.finfo(values.dtype).eps ** 0.65
        if not self._sets.is_certain and np.any(plan.misses(call, values, tolerance)[0]):
            if context.trace is not None:
                context.trace.discard()  # A replay has to stop here, and not to expect this.
            fresh = self._pattern()
            both = fresh + plan.pattern
            if both.nnz > plan.pattern.nnz:  # Else it was only rounding.
                # With the old entries too, a loop whose branches change settles on one pattern.
                pattern = both if both.nnz <= 4 * fresh.nnz else fresh
                plan = _keep(self._key, Plan(pattern, self._symmetric))
                values = plan.entries(call)
        return Entries(plan.pattern, values)

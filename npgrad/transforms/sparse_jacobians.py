"""Sparse Jacobians: find the pattern of a call or reuse it, and return SciPy's matrix."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.core import forks
from npgrad.core.context import context
from npgrad.device.cpu import CPU
from npgrad.numpy_api.rule_support import compressed_matrix
from npgrad.sparsity.propagation import dependencies
from npgrad.transforms.leaves import size_of
from npgrad.transforms.linearize import Form, Linearization, hand_back
from npgrad.transforms.sparse_plans import SparsePlan

MAX_PLANS = 8
MAX_KEPT_ENTRIES = 10_000_000  # In all plans but the latest.
_BYTES_PER_ENTRY = 120  # At most, while a pattern is found and coloured.

_plans: OrderedDict[tuple[bytes, bool], SparsePlan] = OrderedDict()
_lock = forks.lock()


def _keep(key: tuple[bytes, bool], plan: SparsePlan) -> SparsePlan:
    with _lock:
        _plans.pop(key, None)
        while (
            len(_plans) >= MAX_PLANS
            or sum([kept.pattern.nnz for kept in _plans.values()]) > MAX_KEPT_ENTRIES
        ):
            _plans.popitem(last=False)
        _plans[key] = plan
    return plan


def sparse_jacobian(call: Linearization, symmetric: bool, limit: float = np.inf) -> tuple[Any, Any]:
    """Return the pattern of a finished call's Jacobian, and its entries, which may be tracked.

    Raise ``TooManyEntries`` if the pattern has more than ``limit`` entries or would fill the
    memory.
    """
    sets, outputs = dependencies(call.sources, call.sinks, list(map(size_of, call.outputs)))

    def list_pattern() -> Any:
        with forks.importing:  # The first call of free_memory imports a module.
            fitting = CPU.free_memory() / _BYTES_PER_ENTRY
        return sets.pattern(outputs, min(limit, fitting))

    key = sets.key(outputs), symmetric
    kept = _plans.get(key)
    plan = _keep(key, kept or SparsePlan(list_pattern(), symmetric))
    entries = plan.entries(call)
    # A trace needs the check as a guard, even if the pattern is new.
    if sets.is_certain or (kept is None and context.trace is None) or _holds(plan, call, entries):
        return plan.pattern, entries
    if context.trace is not None:
        context.trace.discard()  # Its guard would expect the check to fail.
    fresh = list_pattern()
    both = fresh + plan.pattern
    if both.nnz == plan.pattern.nnz:
        return plan.pattern, entries
    # With the old entries too, a loop whose branches change settles on one pattern.
    plan = _keep(key, SparsePlan(both if both.nnz <= 4 * fresh.nnz else fresh, symmetric))
    return plan.pattern, plan.entries(call)


def _holds(plan: SparsePlan, call: Linearization, entries: Any) -> bool:
    """Return whether a pattern that was found at another point is confirmed at this one."""
    tolerance = np.finfo(entries.dtype).eps ** 0.65
    return bool(np.all(np.isfinite(entries))) and not np.any(
        plan.misses(call, entries, tolerance)[0]
    )


def as_matrix(pattern: Any, entries: Any) -> Any:
    """Return a ``csr_array`` that shares no memory with the pattern."""
    arrays = hand_back(entries, Form.PLAIN), pattern.indices.copy(), pattern.indptr.copy()
    return compressed_matrix(sparse.csr_array, *arrays, pattern.shape)


def as_block(pattern: Any, entries: Any, rows: slice, columns: slice) -> Any:
    """Return a block of the matrix with this pattern and these entries."""
    places = as_matrix(pattern, np.arange(1, pattern.nnz + 1))[rows, columns]
    return as_matrix(places, entries[places.data - 1])

"""Probing for the pattern of an operation whose structure does not give it, like a compiled loop.

A masked tangent shows which elements of the results depend on a group of operand elements. The
search starts with large blocks of operand elements and splits them repeatedly. Blocks that reach no
result in common are probed together. The pattern is valid only for the values of this call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.autodiff.cotangents import beside
from npgrad.autodiff.forward import Step
from npgrad.autodiff.masked_pass import Masked
from npgrad.batching.directions import Directions, stack_of
from npgrad.core.attempts import attempted
from npgrad.core.context import untraced
from npgrad.core.values import on_host
from npgrad.sparsity.colouring import colour_columns, count_of
from npgrad.sparsity.sets import Pairs, Sets, check_count, ranges

SPLIT = 4
MAX_BLOCKS = 64  # A result that this many blocks reach is assumed to depend on all their elements.
_ROUNDS = 3  # Each round of random groups leaves about 40% of the false positives.
_BATCH = 1 << 21  # The number of elements in one batch of probes.


def sets_of_results(sets: Sets, step: Step, operands: Sequence[Any]) -> list[Any]:
    """Define the sets of one operation's results. The search runs only when a pattern is built."""
    node, sizes = step.node, [math.prod(y.shape) for y in step.results]
    given = np.concatenate([x.ravel() for x in operands if x is not None])
    reach = partial(_reached, step, [x is not None for x in operands])

    def find(limit: float) -> Pairs:
        with untraced(), np.errstate(all="ignore"):
            rows, columns = search(reach, sum(sizes), len(given), limit)
        return rows, given[columns]

    found = sets.found_later(sum(sizes), find, given, node.op, node.site)
    parts = np.split(found, np.cumsum(sizes)[:-1])
    return [part.reshape(y.shape) for part, y in zip(parts, step.results, strict=True)]


def _reached(step: Step, is_moving: Sequence[bool], moved: Any) -> Any:
    """For each mask over the operands' elements, find the results' elements that it reaches."""
    node, count, start = step.node, len(moved), 0
    like = next((x for x in node.saved if hasattr(x, "shape")), 0.0)
    tangents: list[Any] = [None] * len(is_moving)
    for slot, parent in enumerate(node.parents):
        if parent is not None and is_moving[slot]:
            used = moved[:, start : (start := start + math.prod(parent.shape))]
            used = beside(used.reshape(count, *parent.shape), like)
            tangents[slot] = Masked(Directions(used.astype(parent.dtype)), Directions(used), [])
    results = attempted(partial(step, tangents))
    masks = []
    for i, y in enumerate(step.results):
        used = not results or (results[i] is not None and on_host(stack_of(results[i].used)))
        masks.append(np.broadcast_to(used, (count, *y.shape)).reshape(count, -1))
    return np.concatenate(masks, axis=1)


def search(reach: Callable[[Any], Any], height: int, width: int, limit: float) -> Pairs:
    """Find the rows and columns of a pattern's entries. ``reach`` multiplies it by masks."""
    size = SPLIT ** max(math.ceil(math.log(max(width, 1), SPLIT)), 1)
    rows, blocks = np.arange(height if width else 0), np.zeros(height if width else 0, np.int64)
    found: list[Pairs] = []
    while len(rows):
        is_settled = _is_settled(rows, size)
        starts = blocks[is_settled] * size
        lengths = np.minimum(size, width - starts)
        check_count(int(lengths.sum()), limit)
        found.append((np.repeat(rows[is_settled], lengths), ranges(starts, lengths)))
        rows, blocks, size = rows[~is_settled], blocks[~is_settled], size // SPLIT
        if len(rows):
            check_count(len(rows) * SPLIT, limit)
            rows, blocks = _refined(reach, rows, blocks, size, height, width)
    empty = np.empty(0, np.int64)
    return np.concatenate([empty, *(x for x, _ in found)]), np.concatenate(
        [empty, *(x for _, x in found)]
    )


def _refined(
    reach: Callable[[Any], Any], rows: Any, blocks: Any, size: int, height: int, width: int
) -> Pairs:
    """Split each block into parts of this size, and keep those that reach the block's row."""
    count = -(-width // size)

    def reaching(rows: Any, parts: Any, groups: Any) -> Any:
        return _reaching(reach, rows, groups[parts], groups[np.arange(width) // size], height)

    colours = _colours(rows, blocks, height, -(-count // SPLIT))
    groups = np.repeat(colours, SPLIT) * SPLIT + np.tile(np.arange(SPLIT), len(colours))
    random_groups = 2 * int(np.quantile(np.bincount(rows)[rows], 0.75))
    rows, parts = np.repeat(rows, SPLIT), (blocks[:, None] * SPLIT + np.arange(SPLIT)).ravel()
    rows, parts = rows[parts < count], parts[parts < count]
    if count_of(groups) <= 2 * _ROUNDS * random_groups:
        is_kept = reaching(rows, parts, groups)
        return rows[is_kept], parts[is_kept]
    # Scattered entries, as from an unordered mesh, need many colours. Random groups are cheaper.
    # They keep all true parts and a few false positives, which the next splits remove.
    rng = np.random.default_rng(size)
    for _ in range(_ROUNDS):
        is_kept = reaching(rows, parts, rng.integers(random_groups, size=count))
        rows, parts = rows[is_kept], parts[is_kept]
    is_last = _is_settled(rows, size)
    is_kept, last = ~is_last, (rows[is_last], parts[is_last])
    is_kept[is_last] = reaching(*last, _colours(*last, height, count))
    return rows[is_kept], parts[is_kept]


def _is_settled(rows: Any, size: int) -> Any:
    """Return for each pair of a row and a block of this size whether splitting stops there."""
    return (np.bincount(rows) >= MAX_BLOCKS)[rows] | (size == 1)


def _colours(rows: Any, blocks: Any, *shape: int) -> Any:
    return colour_columns(sparse.csr_array((np.ones(len(rows), bool), (rows, blocks)), shape))


def _reaching(
    reach: Callable[[Any], Any], rows: Any, groups: Any, of_column: Any, height: int
) -> Any:
    """Return for each pair of a row and a group of columns whether the group reaches the row."""
    found = np.zeros(len(rows), bool)
    count, step = count_of(groups), max(_BATCH // (height + len(of_column)), 1)
    for start in range(0, count, step):
        reached = reach(np.arange(start, min(start + step, count))[:, None] == of_column)
        now = (start <= groups) & (groups < start + step)
        found[now] = reached[groups[now] - start, rows[now]]
    return found

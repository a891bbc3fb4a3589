"""The backward step of a large elementwise operation, in blocks that stay in the cache.

A rule's temporaries then cost no memory traffic and no page faults, and its result can overwrite
the cotangent that it was computed from.
"""

from __future__ import annotations

from copy import copy
from typing import Any, Protocol

import numpy as np

from npgrad.autodiff.cotangents import fit
from npgrad.core.interfaces import BackwardPass
from npgrad.core.primitive import Primitive
from npgrad.core.summation import wide
from npgrad.core.tape import Node
from npgrad.core.values import SCALAR_TYPES

MIN_ELEMENTS = 1 << 17
_BLOCK = 1 << 14


class _Sweep(BackwardPass, Protocol):
    def take_owned(self, node: Node) -> Any:
        """Remove and return a node's cotangent so far, if it is an ndarray that may be changed."""


def applies(op: Primitive, node: Node, g: Any) -> bool:
    """Return whether the rule of a node with a large plain cotangent can run in blocks."""
    if op.ufunc is None or op.linear or g.size // len(g) > _BLOCK:
        return False
    return all(x is None or type(x) is np.ndarray or type(x) in SCALAR_TYPES for x in node.saved)


def pull(sweep: _Sweep, op: Primitive, node: Node, g: Any, owned: bool) -> None:
    """Pass ``g`` on to the parents of ``node``."""
    rows = _BLOCK // (g.size // len(g))

    def spans(shape: tuple[int, ...]) -> bool:
        return len(shape) == g.ndim and shape[0] == len(g)

    # For each parent: its slot, its total, and whether that already holds something.
    jobs: list[tuple[int, Any, bool]] = []
    for slot, parent in enumerate(node.parents):
        if parent is None:
            continue
        earlier = next((job for job in jobs if node.parents[job[0]] is parent), None)
        if earlier:
            jobs.append((slot, earlier[1], True))
        elif not spans(parent.shape):  # Each block adds a term.
            jobs.append((slot, np.zeros(parent.shape, wide(parent.dtype)), True))
        elif (total := sweep.take_owned(parent)) is not None:
            jobs.append((slot, total, True))
        elif owned and parent.shape == g.shape and parent.dtype == g.dtype:
            jobs.append((slot, g, False))
            owned = False
        else:
            jobs.append((slot, np.empty(parent.shape, parent.dtype), False))

    sliced = [i for i, x in enumerate(node.saved) if spans(getattr(x, "shape", ()))]
    block = copy(node)
    block.saved = list(node.saved)
    for start in range(0, len(g), rows):
        span = slice(start, start + rows)
        for i in sliced:
            block.saved[i] = node.saved[i][span]
        parts = [op.rule(slot).call(g[span], block, slot) for slot, _, _ in jobs]
        parts = [part.copy() if part.base is not None and jobs[1:] else part for part in parts]
        for (_, total, adds), part in zip(jobs, parts, strict=True):
            target = total[span] if spans(total.shape) else total
            part = fit(part, target.shape, target.dtype)
            if adds:
                target += part
            else:
                target[...] = part
    for parent, total in {node.parents[slot]: total for slot, total, _ in jobs}.items():
        assert parent is not None
        sweep.send(parent, total if total.ndim else total[()], bool(total.ndim))

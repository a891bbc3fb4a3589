"""Keeps the recent traces of a function, and compares them to learn which lengths vary."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.passes.generalize import Mismatch, generalize
from npgrad.compiler.tracing.length_reads import LengthReads

MAX_EQUATIONS = 5000  # A longer graph is not kept.
_MAX_SAMPLES = 3


class _Sample(NamedTuple):
    key: Hashable
    graph: Graph
    reads: LengthReads


def _is_alike(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Return whether the inputs have a graph's shapes, or an index array or mask has changed.

    Arguments may vary in length only together with an index array or a mask.
    """
    pairs = zip(graph.inputs, inputs, strict=False)
    changed = [x for x, given in pairs if type(given) is np.ndarray and x.shape != given.shape]
    return not changed or any(x.dtype.kind in "biu" for x in changed)


class Samples:
    """The latest traces of a function. Each ``key`` is a signature without argument lengths."""

    def __init__(self) -> None:
        self._latest: list[_Sample] = []
        self.may_trace_lengths = True

    def _like(self, key: Hashable, inputs: Sequence[Any]) -> list[_Sample]:
        return [x for x in self._latest if x.key == key and _is_alike(x.graph, inputs)]

    def last_reads(self, key: Hashable, inputs: Sequence[Any]) -> LengthReads | None:
        if not self.may_trace_lengths:
            return None
        return next((sample.reads for sample in self._like(key, inputs)), None)

    def add(
        self, key: Hashable, inputs: Sequence[Any], graph: Graph, reads: LengthReads
    ) -> Graph | None:
        """Keep a simplified trace, and merge it with an earlier one that has other lengths.

        Return the merged graph, which accepts any such lengths, or ``None`` if there is none.
        """
        if len(graph.equations) > MAX_EQUATIONS:
            return None
        others, reads.earlier = self._like(key, inputs), None
        self._latest = [_Sample(key, graph, reads), *self._latest[: _MAX_SAMPLES - 1]]
        found = []
        for other in others:
            try:
                if reads.agree_with(other.reads):
                    found.append(generalize(other.graph, graph, reads.changed_lengths(other.reads)))
            except Mismatch:
                continue
        # A graph in which more lengths vary has more checks, and accepts more calls.
        return max(found, key=lambda general: len(general.equations), default=None)

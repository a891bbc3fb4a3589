"""The forward pass, which pushes the tangents of the inputs through the recorded operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from typing import Any

from npgrad.autodiff import tangent_rules
from npgrad.autodiff.masked_pass import Masked
from npgrad.autodiff.transposition import TransposedRule
from npgrad.batching.directions import Directions
from npgrad.core.tape import Node, output, reached_from
from npgrad.errors import runs_rules


def ancestors(sinks: Iterable[Node | None], known: Container[Node] = ()) -> list[Node]:
    """Return the sinks and all nodes that they depend on, oldest first."""
    met = reached_from(sinks, lambda node: node not in known)
    return sorted([x for x in met if x not in known], key=attrgetter("order"), reverse=True)


def results_by_operation(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Map the node of each operation to the nodes of its results."""
    results: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op is output:
            results.setdefault(node.parents[0], []).append(node)  # type: ignore[arg-type]
        elif node.op is not None:
            results[node] = [node]
    for node, found in results.items():
        if len(found) > 1 or node.op and node.op.multiple:
            found[:] = [result for result in found if result is not node]
    return results


class Step:
    """Computes the tangents of one operation, and keeps its derivatives for later directions."""

    __slots__ = ("_rules", "_slopes", "node", "results")

    def __init__(self, node: Node, results: Sequence[Node]) -> None:
        self.node, self.results = node, results
        self._rules: dict[bool, TransposedRule] = {}
        self._slopes: dict[int, Any] = {}

    @property
    def warnings(self) -> list[str]:
        """The warnings that the operation's rule has given for masked tangents."""
        return self._rules[True].warnings if True in self._rules else []

    @runs_rules
    def __call__(self, tangents: Sequence[Any], owned: bool = False) -> list[Any]:
        """Push the operands' tangents. If ``owned``, a write may change the first in place."""
        node, op = self.node, self.node.op
        assert op is not None
        like = next((t for t in tangents if t is not None), None)
        if like is None and tangents:
            return [None] * len(self.results)
        if op.push is not None:
            pushed = op.push(node, tangents)
            parts = [pushed[y.options["index"]] if op.multiple else pushed for y in self.results]
            return [tangent_rules.total([t], y) for t, y in zip(parts, self.results, strict=True)]
        if type(like) is Directions and tangent_rules.scales_each_element(node):
            return [self._scaled(tangents)]
        if op.pull is None and tangent_rules.has_tangent_rule(node) or op.indexed:
            return [tangent_rules.tangent(node, tangents, owned)]
        masked = type(like) is Masked
        if masked not in self._rules:
            self._rules[masked] = TransposedRule(node, self.results, like, masked)
        return self._rules[masked](node.parents, tangents)

    def _scaled(self, tangents: Sequence[Any]) -> Any:
        terms = []
        for slot, t in enumerate(tangents):
            if t is not None:
                if slot not in self._slopes:
                    self._slopes[slot] = tangent_rules.slope(self.node, slot, t)
                terms.append(None if self._slopes[slot] is None else t * self._slopes[slot])
        return tangent_rules.total(terms, self.node)


class ForwardPass:
    """Pushes tangents to some nodes of a tape, any number of times. Inf and NaN are left alone."""

    def __init__(self, sinks: Sequence[Node | None]) -> None:
        self.sinks = sinks
        self.steps = [Step(*each) for each in results_by_operation(ancestors(sinks)).items()]
        self._last_use = {x: step for step in self.steps for x in step.node.parents}
        for sink in sinks:
            self._last_use.pop(sink, None)

    def run(
        self, seeds: dict[Any, Any], take: Callable[..., list[Any]] = Step.__call__
    ) -> list[Any]:
        """Return the sinks' tangents, given those of some inputs. ``None`` stands for zero.

        With another function as ``take``, it propagates something else, such as sparsity patterns.
        """
        tangents, last_use = {x: t for x, t in seeds.items() if x is not None}, self._last_use
        owned: set[Node | None] = set()  # Their tangents are buffers of which there is no view.
        for step in self.steps:
            op, parents = step.node.op, step.node.parents
            assert op is not None
            is_owned = op.indexed and parents[0] in owned
            if op.mutates:
                is_owned &= last_use.get(parents[0]) is step and parents[0] is not parents[1]
                owned.add(step.node)
            elif owned and not op.indexed:
                owned.difference_update(parents)
            pushed = take(step, list(map(tangents.get, parents)), is_owned)
            tangents.update(zip(step.results, pushed, strict=True))
            for parent in parents:
                if last_use.get(parent) is step:
                    tangents.pop(parent, None)
        return list(map(tangents.get, self.sinks))

    def footprint(self) -> tuple[float, int]:
        """Return the mean number of elements in a step, and the most that are alive at once."""
        computed = alive = peak = 0
        sizes: dict[Node | None, int] = {}
        for step in self.steps:
            for node in (*step.node.parents, *step.results):
                if node is not None and node not in sizes:
                    sizes[node] = math.prod(node.shape)
                    alive += sizes[node]
            is_write = step.node.op is not None and step.node.op.mutates
            touched = step.node.parents[1:2] if is_write else step.results
            computed, peak = computed + sum(sizes.get(x, 1) for x in touched), max(peak, alive)
            alive -= sum(
                sizes.get(x, 0) for x in {*step.node.parents} if self._last_use.get(x) is step
            )
        return computed / max(len(self.steps), 1), peak

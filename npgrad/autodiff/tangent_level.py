"""The level of ``jvp``, which carries a tangent for each value and forgets the operations.

It remembers only the latest ones, which the search for ties looks back on. Older nodes give up
their operands and become inputs with a tangent, and live only as long as their values do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from npgrad.autodiff.backward import caveat_message, not_finite_message
from npgrad.autodiff.forward import Step, ancestors, results_by_operation
from npgrad.autodiff.masked_pass import Masked
from npgrad.core.context import context, refusal_undoer
from npgrad.core.primitive import Primitive
from npgrad.core.structures import Elementwise
from npgrad.core.tape import Node, Tape, node_on
from npgrad.core.values import Value, on_host
from npgrad.errors import GradientWarning, Site, warn

WINDOW_BYTES = 1 << 18  # The level remembers between one and two windows of operations.
_MIN_WINDOW, _BYTES_PER_NODE = 3, 500


@dataclass(slots=True)
class _Tangent:
    """A tangent, with the warnings and the error to report if it reaches a result."""

    value: Any  # ``None`` for zero. It is ``Masked`` if it depends on the inputs only in part.
    owned: bool = False  # It is the result of a write, and there is no view of it.
    # For each warning, a masked tangent that uses the elements which it is about.
    warnings: dict[str, Masked] = field(default_factory=dict)
    culprit: tuple[Primitive, Site | None] | None = None  # Where it first was not finite.
    error: Exception | None = None


class TangentLevel(Tape):
    """Forward mode in constant memory, once the inputs have been given their ``seeds``."""

    def __init__(self) -> None:
        super().__init__()
        self.has_forgotten = False
        self._tangents: WeakKeyDictionary[Node, _Tangent] = WeakKeyDictionary()
        # The number of nodes in the earlier window, and the bytes in the later one.
        self._older = self._bytes = 0
        self._ties = [0, 0]  # The count of ties at the start of each window.

    def seed(self, source: Node, tangent: Any) -> None:
        self._tangents[source] = _Tangent(tangent)

    def slope_along(self, node: Node, g: Any) -> Any:
        """Multiply the cotangent of an input or of a forgotten node by that node's tangent."""
        known = self._tangents.get(node)
        if known is None or known.error:
            return g
        t = known.value
        return g * (0.0 if t is None else t.value if isinstance(t, Masked) else t)

    def _add(
        self, op: Primitive, parents: Any, options: Any, shape: Any, dtype: Any, depth: int
    ) -> Node:
        if self.nodes is not None:
            is_full = self._bytes > WINDOW_BYTES and len(self.nodes) >= self._older + _MIN_WINDOW
            # A trace and a solver look for the operands of what was recorded since they began.
            if is_full and context.trace is None and not context.open_solves:
                self._move_on(self.nodes)
            self._bytes += _BYTES_PER_NODE + (0 if op.view else math.prod(shape) * dtype.itemsize)
        return super()._add(op, parents, options, shape, dtype, depth + 1)

    def _add_outputs(self, node: Node, outs: Sequence[Value]) -> None:
        super()._add_outputs(node, outs)
        if self.nodes is not None:
            self.nodes += filter(None, [node_on(self, out) for out in outs])

    def _move_on(self, nodes: list[Node]) -> None:
        ties = context.count_ties()
        older, nodes[: self._older] = nodes[: self._older], []
        self.has_forgotten |= bool(older)
        self._push(older, forgets=ties <= self._ties[0])
        self._older, self._bytes, self._ties = len(nodes), 0, [self._ties[1], ties]

    def _push(self, nodes: list[Node], forgets: bool) -> None:
        """Find the tangents of some nodes. This empties the list, so that each can be freed."""
        operations = list(results_by_operation(ancestors(nodes, self._tangents)).items())[::-1]
        listed, undo_refusal = set(map(id, nodes)), refusal_undoer()
        nodes.clear()
        saved, self.nodes = self.nodes, None
        try:
            with np.errstate(all="ignore"):
                while operations:
                    self._advance(*operations.pop(), listed if forgets else ())
        finally:
            self.nodes = saved
            undo_refusal()

    def _advance(self, node: Node, results: list[Node], forgotten: Any) -> None:
        op = node.op
        assert op is not None
        given = [self._tangents.get(x) if x else None for x in node.parents]
        owned = bool(op.indexed and given[0] and given[0].owned)
        if op.mutates:
            owned &= id(node) in forgotten and _is_last_use_of_target(node)
        elif not op.indexed:
            for each in filter(None, given):
                each.owned = False
        # One result may have a derivative where another has none, as with equal eigenvalues.
        for group in [results] if op.push else [[y] for y in results]:
            for y, t in zip(group, _step(Step(node, group), given, owned), strict=True):
                self._tangents[y] = t
        if id(node) in forgotten:
            for done in (node, *results):
                done.op, done.parents, done.options, done.saved = None, (), {}, ()

    def tangents_of(self, sinks: Sequence[Node | None]) -> list[Any]:
        """Return the outputs' tangents, and give the errors and warnings that reach them."""
        self._push(list(filter(None, sinks)), forgets=False)
        found = [self._tangents.get(sink) if sink else None for sink in sinks]
        values = [t and (t.value.value if isinstance(t.value, Masked) else t.value) for t in found]
        messages: dict[str, None] = {}
        for t, value in zip(found, values, strict=True):
            if t is not None:
                if t.error is not None:
                    raise t.error
                messages |= dict.fromkeys(t.warnings)
                if value is not None and not np.isfinite(on_host(value)).all():
                    messages[not_finite_message(t.culprit)] = None
        for message in messages:
            warn(message, GradientWarning)
        return values


def _is_last_use_of_target(write: Node) -> bool:
    """Return whether nothing else refers to the node of the array that a write has changed."""
    target = ref(write.parents[0]) if write.parents[0] else None
    write.parents = [None, *write.parents[1:]]
    return target is not None and target() is None


def _step(step: Step, given: Sequence[_Tangent | None], owned: bool) -> list[_Tangent]:
    node, present = step.node, list(filter(None, given))
    assert node.op is not None
    tangents, caveats = [t and t.value for t in given], list[str]()
    error = next((t.error for t in present if t.error), None)
    try:
        if error is None:
            results = [_Tangent(t) for t in _with_masks(step, tangents, owned, caveats)]
            for message in {message: None for t in present for message in t.warnings}:
                _note(results, message, step([t and t.warnings.get(message) for t in given]))
            for message in [caveat_message(node.op, node.site, x) for x in caveats] + step.warnings:
                _note(results, message, _warned_elements(step, tangents))
    except Exception as raised:  # noqa: BLE001 - it matters only if a result depends on this one.
        error = raised
    if error is not None:
        return [_Tangent(None, error=error) for _ in step.results]
    culprit = next((t.culprit for t in present if t.culprit), None)
    for t in results:
        t.owned, t.culprit = node.op.mutates, culprit
        if type(t.value) is Masked and not node.op.linear:
            is_finite = np.isfinite(on_host(t.value)).all()
            t.culprit = None if is_finite else culprit or (node.op, node.site)
        t.value = _simplest(t.value)
    return results


def _warned_elements(step: Step, tangents: list[Any]) -> list[Masked | None]:
    """Return masks of the elements that a rule warns about, which are NaN without a mask."""
    plain = step([t if t is None else _parts(t)[0] for t in tangents])
    return [t if t is None else Masked(np.zeros_like(t), ~np.isfinite(t), []) for t in plain]


def _note(results: Sequence[_Tangent], message: str, elements: Sequence[Masked | None]) -> None:
    for t, part in zip(results, elements, strict=True):
        if part is not None and on_host(part.used).any():
            t.warnings[message] = t.warnings[message] + part if message in t.warnings else part


def _with_masks(step: Step, tangents: list[Any], owned: bool, caveats: list[str]) -> list[Any]:
    """Push the tangents, with masks if any element is 0 or not finite.

    There is no tape, so the masks cannot be left to a second pass.
    """
    op = step.node.op
    assert op is not None
    if Masked not in map(type, tangents):
        if op.linear and not isinstance(op.structure, Elementwise):
            if all(t is not None or i in op.flat_slots for i, t in enumerate(tangents)):
                return step(tangents, owned)
        elif all(map(_is_regular, values := step(tangents))):
            return values
    masked = [t if t is None else Masked(*_parts(t), caveats) for t in tangents]
    return step(masked, owned)


def _parts(t: Any) -> tuple[Any, Any]:
    return (t.value, t.used) if type(t) is Masked else (t, np.ones_like(t, bool))


def _is_regular(t: Any) -> bool:
    """Return whether all elements of a tangent are finite and not 0, so that it needs no mask."""
    if type(t) is np.float64:
        return bool(t) and math.isfinite(t)
    return t is None or bool((data := on_host(t)).all() and np.isfinite(data.sum()))


def _simplest(t: Any) -> Any:
    if type(t) is not Masked:
        return t
    used = on_host(t.used)
    return t.value if used.all() else t if used.any() else None

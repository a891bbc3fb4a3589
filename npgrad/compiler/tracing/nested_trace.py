"""The trace of a call inside a transform.

The transform's tapes record the call as if it were not traced, so it is right whatever the
function does. The trace only looks on, and declines to be replayed if it has missed anything.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np

from npgrad.capture.shadow_buffers import SHADOWED, owner_of, resolve, unshadow
from npgrad.compiler.ir.graph import Var
from npgrad.compiler.tracing.arguments import OpenedModules, is_input
from npgrad.compiler.tracing.call_trace import CallTrace
from npgrad.compiler.tracing.closed_over_ndarrays import ClosedOverArray, input_owner
from npgrad.compiler.tracing.outside_state import Outside
from npgrad.compiler.tracing.trace import Traced
from npgrad.core.context import context
from npgrad.core.levels import Level, Tracker
from npgrad.core.primitive import Primitive
from npgrad.core.pytree import Tree, map_leaves
from npgrad.core.storage import Storage, link_of
from npgrad.core.tape import AMBIENT, Node, Tape, next_order
from npgrad.core.values import (
    HOST_CLASSES,
    Value,
    is_array,
    live_nodes,
    nodes_of,
    raw,
    snapshot,
    wrap,
)
from npgrad.memory.indexing import is_view

Levels = frozenset[Level]


def can_be_traced(x: Any) -> bool:
    """False for a plain array that may take tracked values, but cannot be given a shadow first."""
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "fc" and x.size and x.flags.writeable):
        return True
    return input_owner(x) is not None


class NestedTrace(CallTrace):
    """Its graph is differentiated on replay, so it has to hold every path that a gradient takes.

    Args:
        opened: The parameters of these modules are inputs, after the other arguments.
        follows_writes: Writes to arguments are recorded. That goes wrong if the function also
            reaches an argument by another name, so it is only done once a write has been seen.
    """

    def __init__(self, outside: Outside, opened: OpenedModules, follows_writes: bool) -> None:
        super().__init__(outside, keeps_derivatives=True)
        self.declined = False  # Whether the obstacle arises only inside a transform.
        self.has_missed_a_write = False
        self.watched_storages: set[Storage] = set()  # The shadows of guarded outside ndarrays.
        self.closes_over: set[Tape] = set()  # The tapes of the outside values that it reads.
        self._opened, self._follows_writes = opened, follows_writes
        self._start, self._last_outer_rank = next_order(), Tape().rank
        self._ties = context.count_ties()
        self._tapes: dict[Var, Levels] = {}  # The outer tapes that a replay will put each on.
        self._versions: dict[Storage, int] = {}  # Of the memory that is older than the call.
        self._watched: set[Tracker] = set()  # Nodes of the outside values that guards watch.
        self._closed_over: dict[Tracker, Traced] = {}

    def decline(self, reason: str) -> None:
        if self.active:
            self.abandon(reason)
            self.declined = True

    def _note(self, note: Primitive, *values: Any, **options: Any) -> None:
        """No note is needed, since a replay differentiates the same inputs as this call."""

    def _outer_nodes(self, x: Any) -> tuple[Tracker, ...]:
        """The nodes of a value on the tapes that were running before the call."""
        nodes = nodes_of(x)
        last = self._last_outer_rank
        return tuple([n for n in nodes if 0 < n.level.rank < last and n.level.active])

    def _outer_tapes(self, x: Any) -> Levels:
        return frozenset([node.level for node in self._outer_nodes(x)])

    def _handles(self, leaves: list[Any], shared: Container[int]) -> list[Any]:
        self._values = {id(x): self._as_value(x) for x in filter(is_input, leaves)}
        arrays = [x for x in self._values.values() if is_array(x._raw)]
        self._argument_storages = Counter(link_of(x).storage for x in arrays)
        handles = super()._handles(leaves, shared)
        for parameter in self._opened.parameters:
            self._open(parameter)
        self._argument_count = len(self.inputs)
        return handles

    def _open(self, parameter: Value) -> None:
        """Make an input of a module's parameter, by tracing the module's own handle on it."""
        node, storage = self.new_input(parameter._raw, in_array=True), link_of(parameter).storage
        self.reusable &= self.node_of(parameter) is None  # Two of the modules share it.
        self._tapes[node.var], self._versions[storage] = (
            self._outer_tapes(parameter),
            storage.version,
        )
        self._storages.append(None)
        if self.reusable:
            parameter._nodes = (node, *nodes_of(parameter))
            self._cleanup.callback(self._untrace, parameter)

    def _untrace(self, x: Value) -> None:
        x._nodes = tuple(node for node in nodes_of(x) if node.level is not self)

    def _as_value(self, x: Any) -> Value:
        """An argument as a ``Value``. A plain array gets a shadow, which all its aliases share."""
        if isinstance(x, Value):
            return x
        owner = input_owner(x) if type(x) is np.ndarray else None
        if owner is not None:
            if id(owner) not in SHADOWED:
                self._cleanup.callback(ClosedOverArray(owner).forget_if_unwritten)
            if isinstance(shadow := resolve(x), Value):
                return shadow
        value: Value = wrap(x)
        if is_array(x):
            link_of(value).storage.has_plain_alias = True
        return value

    def _handle(self, x: Any, node: Traced) -> Value:
        """A traced handle on the argument's own storage, so that writes work as without a trace."""
        value = self._values[id(x)]
        handle = wrap(value._raw, (node, *[n for n in nodes_of(value) if isinstance(n, Node)]))
        handle.__class__ = type(value)
        self._tapes[node.var] = self._outer_tapes(value)
        followed = None
        if is_array(value._raw):
            link = link_of(value)
            storage, handle._link = link.storage, copy(link)
            if (
                self._follows_writes
                and not is_view(value)
                and self._argument_storages[storage] == 1
            ):
                followed, storage.nodes = storage, (node, *storage.nodes)
                self._cleanup.callback(self._leave, storage)
            else:
                self._versions[storage] = storage.version
        self._storages.append(followed)
        return handle

    def _leave(self, storage: Storage) -> None:
        storage.nodes = tuple(node for node in storage.nodes if node.level is not self)

    def is_taken_for_an_argument(self, storage: Storage) -> bool:
        """Whether the trace could mistake an outside handle on this storage for an argument."""
        parameters = [link_of(x).storage for x in self._opened.parameters]
        return storage in self._storages[: self._argument_count] + parameters

    def watch(self, value: Value) -> None:
        """Note an outside value that is being differentiated, and that a guard watches."""
        self._watched.update(nodes_of(value))
        self.closes_over.update(
            n.level
            for n in live_nodes(value)
            if isinstance(n.level, Tape) and n.level is not AMBIENT
        )
        if is_array(value._raw):
            storage = link_of(value).storage
            self._watched.update(storage.nodes)
            self._versions.setdefault(storage, storage.version)

    def _held_input(self, storage: Storage) -> Traced:
        node = super()._held_input(storage)
        self._tapes[node.var] = self._outer_tapes(wrap(storage.data, storage.nodes))
        return node

    def constant(self, x: Any) -> Traced:
        """A node for an untraced value: a constant, or one more input if it has a gradient."""
        nodes = self._outer_nodes(x)
        if not nodes:
            if self._is_unwatched_argument(x):
                self.decline("it reads an argument by another name, which no guard watches")
            return super().constant(x)
        if nodes[-1] not in self._closed_over:
            if not all(map(self._comes_from_watched_values, nodes)):
                self.decline("it reads a value that is being differentiated in an unwatched way")
            node = self._closed_over[nodes[-1]] = self.new_input(raw(x), in_array=True)
            self._tapes[node.var] = self._outer_tapes(x)
            self._storages.append(None)
            self.outside_inputs.append(wrap(snapshot(raw(x)), nodes))
        return self._closed_over[nodes[-1]]

    def _is_unwatched_argument(self, x: Any) -> bool:
        """Whether an untraced array lies in an argument's memory, and would be frozen unguarded."""
        data = raw(x)
        if isinstance(x, Value) and x._link is not None:
            storage = x._link.storage
        elif type(data) is np.ndarray and (shadowed := SHADOWED.get(id(owner_of(data)[0]))):
            storage = shadowed.storage
        else:
            return False
        return storage in self._argument_storages and storage not in self.watched_storages

    def _comes_from_watched_values(self, node: Tracker) -> bool:
        """Whether a node was computed from watched values alone, and so holds while they do."""
        stack = [node]
        while stack:
            if (node := stack.pop()) not in self._watched:
                if not isinstance(node, Node) or node.order > self._start or node.level is AMBIENT:
                    return False
                self._watched.add(node)
                stack += filter(None, node.parents)
        return True

    def var_of(self, x: Any) -> Var:
        var = super().var_of(x)
        if self._tapes.get(var, frozenset()) != self._outer_tapes(x):
            self.decline("it takes a value off a tape, as detach() and no_grad() do")
        return var

    def record(
        self,
        op: Primitive,
        operands: Sequence[Any],
        raws: list[Any],
        parents: Sequence[Tracker | None],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        tapes: Levels = frozenset()
        for slot, x in enumerate(operands):
            if isinstance(x, Value) and not (op.constant or slot in op.flat_slots):
                tapes |= self._tapes.get(self.var_of(x), frozenset())
        super().record(op, operands, raws, parents, options, outs)
        for out in outs if tapes else ():
            var = cast("Traced", out._nodes[-1]).var
            if var.dtype.kind in "fc" or (var.kind is int and not op.multiple):
                self._tapes[var] = tapes

    def _run_captured(self, f: Callable[[], Any]) -> Any:
        """Call ``f`` in the running session, and give shadows for the buffers that it returns."""
        result = f()
        self.observer.hands_to_npgrad(result)
        return map_leaves(lambda y: resolve(y, depth=0), result)

    def lift(self, owner: Any) -> None:
        super().lift(owner)
        self._cleanup.callback(self.lifted[id(owner)].forget_if_unwritten)

    def _check_effects(self, f: Any, changed_container: bool) -> None:
        for storage, version in self._versions.items():
            if storage.version != version:
                if storage in self._argument_storages and not self._follows_writes:
                    self.has_missed_a_write = True
                self.decline("it writes to a view, or to an array that it closes over")
        outside = filter(None, self._storages[self._argument_count :])
        written = [s for s in outside if self.var_of(wrap(s.data, s.nodes)) not in self.inputs]
        if written or any(
            buffer in self.observer.outside for buffer in self.shadowed_buffers.values()
        ):
            self.decline("it writes to an array that it closes over")
        if any(leaf.grad is not old for leaf, old in self._old_gradients):
            self.decline("it changes a .grad")
        if context.capture and context.capture.count_ties() != self._ties:
            self.discard()  # Only the transform can tell whether the tie matters.
        super()._check_effects(f, changed_container or self._opened.has_changed())

    def _same_objects(self, results: list[Any]) -> dict[int, int]:
        """The recording's ``same_objects``. It declines any other alias among the results.

        A replay would return a copy, which a later write by the caller would change alone.
        """
        places = {id(argument.handle): argument.position for argument in self._arguments.values()}
        older = {*self._versions, *self._argument_storages, *self._held}
        taken = set(map(id, older | {lifted.storage for lifted in self.lifted.values()}))
        same = {}
        for i, y in enumerate(results):
            if id(y) in places:
                same[i] = places[id(y)]
            elif is_array(raw(y)):
                memory = link_of(y).storage if isinstance(y, Value) else owner_of(y)[0]
                if id(memory) in taken or any(map(self.observer.is_outside, (y, memory))):
                    self.decline("it returns a view of another array, or one that it closes over")
                taken.add(id(memory))
                places[id(y)] = len(self.inputs) + i
        return same

    def _finish(self, f: Any, results: list[Any], tree: Tree | None, wrapped: list[bool]) -> None:
        super()._finish(f, results, tree, wrapped)
        self.returns_tape, same = False, self._same_objects(results)
        if self.recording is not None:
            differentiated = tuple(bool(self._tapes.get(var)) for var in self.inputs)
            self.recording = replace(
                self.recording, same_objects=same, differentiated=differentiated
            )

    def _would_be_array(self, y: Any) -> bool:
        """Whether a result would be an ``Array``, which masks, indices and numbers would not."""
        if not super()._would_be_array(y):
            return False
        return type(y) not in HOST_CLASSES or (is_array(y._raw) and y.dtype.kind in "fc")

    def _as_result(self, y: Any, wrapped: bool) -> Any:
        if id(y) in self._arguments:
            return self._arguments[id(y)].given
        if not isinstance(y, Value):
            return y
        self._untrace(y)
        if y._link is not None:
            self._leave(y._link.storage)
        if (buffer := unshadow(y)) is not y:
            return buffer
        return y if wrapped or y._nodes else raw(y)

"""The trace of a call inside a transform.

The transform's tapes record the call as if it were not traced, so the derivative is right whatever
the function does. The trace only observes, and *declines* to be replayed if it has missed anything.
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
from npgrad.compiler.tracing.outside_state import OutsideState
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
    """Return whether an input can be traced inside a transform.

    A writable float array cannot if it is unable to get a shadow, since tracked values may be
    written into it.
    """
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "fc" and x.size and x.flags.writeable):
        return True
    return input_owner(x) is not None


class NestedTrace(CallTrace):
    """A trace whose graph is differentiated on replay, and so needs every path of a gradient.

    Parameters
    ----------
    opened : OpenedModules
        The modules whose parameters are inputs, after the other arguments.
    follows_writes : bool
        Whether writes to arguments are recorded. Recording them goes wrong if the function also
        reaches an argument through an alias, so it is done only once a write has been seen.
    """

    def __init__(self, outside: OutsideState, opened: OpenedModules, follows_writes: bool) -> None:
        super().__init__(outside, keeps_derivatives=True)
        self.declined = False  # Whether the obstacle arises only inside a transform.
        self.has_missed_a_write = False
        self.watched_storages: set[Storage] = set()  # The shadows of guarded outside ndarrays.
        self.closes_over: set[Tape] = set()  # The tapes of the outside values that it reads.
        self._opened, self._follows_writes = opened, follows_writes
        self._start, self._last_outer_rank = next_order(), Tape().rank
        self._ties = context.count_ties()
        # The outer tapes that will track each variable in a replay.
        self._tapes: dict[Var, Levels] = {}
        self._versions: dict[Storage, int] = {}  # For the storages that existed before the call.
        self._watched: set[Tracker] = set()  # The nodes of the outside values that are guarded.
        self._closed_over: dict[Tracker, Traced] = {}

    def decline(self, reason: str) -> None:
        if self.active:
            self.abandon(reason)
            self.declined = True

    def _note(self, note: Primitive, *values: Any, **options: Any) -> None:
        """Record nothing, since a replay differentiates the same inputs as this call does."""

    def _outer_nodes(self, x: Any) -> tuple[Tracker, ...]:
        """Return the nodes of a value on the tapes that were running before the call."""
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
        """Make a module's parameter an input, by tracing the module's own handle on it."""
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
        """Return an argument as a ``Value``. A plain array gets a shadow, as do its aliases."""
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
        """Return a traced handle on the argument's own storage, so that writes work as usual."""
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
        """Return whether the trace could mistake an outside handle on a storage for an input."""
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

    def _parameter_input(self, storage: Storage) -> Traced:
        node = super()._parameter_input(storage)
        self._tapes[node.var] = self._outer_tapes(wrap(storage.data, storage.nodes))
        return node

    def constant(self, x: Any) -> Traced:
        """Return a constant's node for an untraced value, or a new input's if it is tracked."""
        nodes = self._outer_nodes(x)
        if not nodes:
            if self._is_unwatched_argument(x):
                self.decline(
                    "it reads an argument through another variable too; use only the argument"
                )
            return super().constant(x)
        if nodes[-1] not in self._closed_over:
            if not all(map(self._comes_from_watched_values, nodes)):
                self.decline(
                    "it reads a value that is being differentiated from a place that npgrad "
                    "cannot check for changes; pass it as an argument"
                )
            node = self._closed_over[nodes[-1]] = self.new_input(raw(x), in_array=True)
            self._tapes[node.var] = self._outer_tapes(x)
            self._storages.append(None)
            self.closed_over_inputs.append(wrap(snapshot(raw(x)), nodes))
        return self._closed_over[nodes[-1]]

    def _is_unwatched_argument(self, x: Any) -> bool:
        """Return whether an untraced array aliases an argument, and no guard covers it.

        Such an array would become a constant of the graph, and go stale.
        """
        data = raw(x)
        if isinstance(x, Value) and x._link is not None:
            storage = x._link.storage
        elif type(data) is np.ndarray and (shadowed := SHADOWED.get(id(owner_of(data)[0]))):
            storage = shadowed.storage
        else:
            return False
        return storage in self._argument_storages and storage not in self.watched_storages

    def _comes_from_watched_values(self, node: Tracker) -> bool:
        """Return whether a node depends only on watched values, and is valid while they are."""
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
            self.decline("it stops the gradient of a value, as detach() and no_grad() do")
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
        """Call ``f`` in the running session, and replace returned buffers by their shadows."""
        result = f()
        self.observer.hands_to_npgrad(result)
        return map_leaves(lambda y: resolve(y, depth=0), result)

    def add_array_input(self, owner: Any) -> None:
        super().add_array_input(owner)
        self._cleanup.callback(self.array_inputs[id(owner)].forget_if_unwritten)

    def _check_effects(self, f: Any, changed_container: bool) -> None:
        for storage, version in self._versions.items():
            if storage.version != version:
                if storage in self._argument_storages and not self._follows_writes:
                    self.has_missed_a_write = True
                self.decline(
                    "it writes to an argument that is a view, or to an array that is not one of "
                    "its arguments"
                )
        outside = filter(None, self._storages[self._argument_count :])
        written = [s for s in outside if self.var_of(wrap(s.data, s.nodes)) not in self.inputs]
        if written or any(
            buffer in self.observer.outside for buffer in self.shadowed_buffers.values()
        ):
            self.decline("it writes to an array that is not one of its arguments")
        if any(leaf.grad is not old for leaf, old in self._old_gradients):
            self.decline("it changes a .grad")
        if context.capture and context.capture.count_ties() != self._ties:
            self.discard()  # Only the transform can tell whether the tie matters.
        super()._check_effects(f, changed_container or self._opened.has_changed())

    def _same_objects(self, results: list[Any]) -> dict[int, int]:
        """Return the recording's ``same_objects``, and decline if a result is any other alias.

        A replay would return a copy in place of the alias, so a later write by the caller would
        change only that copy.
        """
        places = {id(argument.handle): argument.position for argument in self._arguments.values()}
        older = {*self._versions, *self._argument_storages, *self._parameter_nodes}
        taken = set(map(id, older | {shadowed.storage for shadowed in self.array_inputs.values()}))
        same = {}
        for i, y in enumerate(results):
            if id(y) in places:
                same[i] = places[id(y)]
            elif is_array(raw(y)):
                memory = link_of(y).storage if isinstance(y, Value) else owner_of(y)[0]
                if id(memory) in taken or any(map(self.observer.is_outside, (y, memory))):
                    self.decline(
                        "it returns a view of another array, or an array that existed before the "
                        "call; return a copy"
                    )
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
        """Return whether a result would be an ``Array``. Masks, indices and numbers would not."""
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

"""The trace of one call of a function: its arguments, what it closes over, and its result."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture import session
from npgrad.capture.call_hooks import call
from npgrad.capture.context import running_session
from npgrad.compiler.ir.guards import same_bits
from npgrad.compiler.tracing.arguments import (
    flatten_arguments,
    is_changed,
    is_input,
    repeats,
    write_back,
)
from npgrad.compiler.tracing.closed_over_ndarrays import ClosedOverArray
from npgrad.compiler.tracing.closed_over_parameters import ClosedOverParameters
from npgrad.compiler.tracing.outside_state import OutsideState
from npgrad.compiler.tracing.recording import ClosedOverInput, Recording
from npgrad.compiler.tracing.sparse_results import split_matrices
from npgrad.compiler.tracing.split_arguments import (
    Splitting,
    copy_state,
    has_changed,
    split_arguments,
)
from npgrad.compiler.tracing.trace import Trace, Traced
from npgrad.core.adapters import adapter_of
from npgrad.core.context import OutermostCall, context
from npgrad.core.escape_guards import observe
from npgrad.core.parts import Parts, joined, split, unflatten_and_join
from npgrad.core.pytree import Tree, containers, flatten, map_leaves, skeleton, unflatten
from npgrad.core.storage import Storage, link_of
from npgrad.core.tape import AMBIENT, Leaf, Node, node_on
from npgrad.core.values import SCALAR_TYPES, Value, is_array, raw, snapshot, wrap
from npgrad.memory.indexing import is_view


class _Argument(NamedTuple):
    position: int  # Its position among the inputs.
    given: Any
    handle: Value  # What the function gets in its place.


class CallTrace(Trace):
    """Runs a function once, with traced handles in place of its array and float arguments."""

    def __init__(
        self, outside: OutsideState | None = None, keeps_derivatives: bool = False
    ) -> None:
        super().__init__(outside, keeps_derivatives)
        self.closed_over_inputs: list[ClosedOverInput] = []
        self.identities: list[tuple[int, Any, bool]] = []
        self.recording: Recording | None = None  # Set when the call ends without an obstacle.
        self.returns_tape = False
        self.has_made_keys = False  # Whether a tracked value was the key of a cache.
        # The plain arrays that traced values were written into, by id.
        self.shadowed_buffers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._storages: list[Storage | None] = []  # For each input whose writes are recorded.
        self._arguments: dict[int, _Argument] = {}  # By the id of the handle.
        # The storages of the closed-over parameters, with the node that each had for backward().
        self._parameter_nodes: dict[Storage, Node | None] = {}
        self._old_gradients: list[tuple[Leaf, Any]] = []
        self._cleanup = ExitStack()

    def run(
        self,
        f: Callable[..., Any],
        args: Any,
        kwargs: Any,
        start: Callable[[], None] | None = None,
        shared: Container[int] = (),
        splitting: Splitting = Splitting.NONE,
    ) -> Any:
        """Call ``f``, record it and return its result, whether or not it can be replayed.

        ``start`` is called first, under capture. It turns the arguments whose positions are in
        ``shared`` into closed-over inputs, so those are passed to ``f`` unchanged. ``splitting``
        says which duck arrays among the arguments have their numbers made inputs.
        """
        given, tree = flatten_arguments((args, kwargs))
        parts = split_arguments(given, splitting)
        leaves, layout = flatten_arguments(parts)
        outer = context.trace, context.outermost
        with self._cleanup:
            traced = unflatten(layout, self._handles(leaves, shared))
            handles, copied = list[Any](), tree

            def traced_call() -> Any:
                nonlocal handles, copied
                if start is not None:
                    start()
                handles = joined(traced)
                args, kwargs = unflatten(tree, handles)
                copied = flatten_arguments((args, kwargs))[1]
                try:
                    return self._split_result(call(f, *args, **kwargs))
                finally:
                    self.has_made_keys = running_session().cache_keys.is_in_use
                    for each in zip(given, parts, traced, handles, strict=True):
                        self._follow_changes(*each)

            try:
                context.trace, context.outermost = self, outer[1] or OutermostCall(leaves)
                result = self._run_captured(traced_call)
                results, out_tree = flatten(result)
                self.observer.reads_text([result, *results])
                self.observer.finish()
                self._check_effects(f, is_changed(copied, handles))
                self._takes_arrays = bool(self._parameter_nodes) or any(
                    isinstance(x, Value) for x in leaves
                )
                wrapped = list(map(self._would_be_array, results))
                self._finish(f, results, out_tree, wrapped)
            finally:
                (context.trace, context.outermost), self.active = outer, False
                if copied is not tree and is_changed(copied, handles):
                    originals = {id(x): leaf for x, leaf in zip(handles, given, strict=True)}
                    write_back(
                        tree, copied, lambda x: originals.get(id(x), x if _on_tape(x) else raw(x))
                    )
            return unflatten_and_join(out_tree, map(self._as_result, results, wrapped))

    def _run_captured(self, f: Callable[[], Any]) -> Any:
        return session.run(f, (), {})

    def _handles(self, leaves: list[Any], shared: Container[int]) -> list[Any]:
        """Return the leaves with a traced handle for each input. Repeated arrays share one."""
        inputs = list(filter(is_input, leaves))
        handles: list[Any] = []
        repeated = dict(repeats(inputs))
        for i, x in enumerate(inputs):
            node = self.new_input(raw(x), in_array=isinstance(x, Value))
            if i in shared or i in repeated:
                self._storages.append(None)
                handles.append(x if i in shared else handles[repeated[i]])
            else:
                handles.append(self._handle(x, node))
                self._arguments[id(handles[i])] = _Argument(i, x, handles[i])
        self._argument_count, rest = len(inputs), iter(handles)
        return [next(rest) if is_input(x) else x for x in leaves]

    def _handle(self, x: Any, node: Traced) -> Value:
        """Return the handle that replaces an argument, and add its entry to ``_storages``."""
        if isinstance(x, Value) and is_array(x._raw):
            link_of(x).storage.protect()
            link_of(x).storage.bounds = None
        handle = wrap(raw(x), (node,))
        self._storages.append(link_of(handle).storage)
        return handle

    def _split_result(self, result: Any) -> Any:
        """Return the result with ``Parts`` in place of the duck arrays that the call created."""

        def is_made_here(y: Any) -> bool:
            adapter = adapter_of(y)
            return adapter is not None and adapter.is_exact(y) and not self.observer.is_outside(y)

        result = split(result, is_made_here)
        for container in containers(flatten(result)[1]):
            if type(container) is Parts:
                for x in flatten(container.metadata.rest)[0]:
                    observe(x, "is an attribute of an array that the function returns")
        return split_matrices(result, self.observer.is_outside)

    def _follow_changes(self, given: Any, parts: Any, handles: Any, obj: Any) -> None:
        """Copy any change to a split argument back to the original, and abandon the trace.

        The function worked on a copy of the argument, which a replay would not change.
        """
        if type(parts) is Parts and has_changed(parts, handles, obj):
            self.abandon(f"it changes the {type(given).__name__} that it was given; change a copy")
            copy_state(given, joined(map_leaves(raw, split(obj))))

    def add_array_input(self, owner: Any) -> None:
        """Make a closed-over ndarray an input of the trace."""
        shadowed = ClosedOverArray(owner, self.new_input(owner, varies=False))
        self.array_inputs[id(owner)] = shadowed
        self._storages.append(shadowed.storage)
        self.closed_over_inputs.append(owner)

    def add_parameter_inputs(self, value: Value) -> None:
        """Make the storage of a closed-over ``Array``, and its ``.grad``, inputs of the trace."""
        if link_of(value).storage in self._parameter_nodes:
            return
        parameters = ClosedOverParameters([value])
        gradients = [leaf.grad for leaf in parameters.leaves if leaf.grad is not None]
        if any(map(is_view, gradients)):
            self.abandon("the .grad of an Array is a view of another array; assign a copy to .grad")
            return
        storages = self._cleanup.enter_context(parameters.traced(self._parameter_input))
        self.reusable &= self._parameter_nodes.keys().isdisjoint(storages)
        self._parameter_nodes.update(
            {storage: node_on(AMBIENT, _root(storage)) for storage in storages}
        )
        self._old_gradients += [(leaf, leaf.grad) for leaf in parameters.leaves]
        self._storages += storages
        self.closed_over_inputs.append(parameters)

    def _parameter_input(self, storage: Storage) -> Traced:
        return self.new_input(storage.data, varies=False, in_array=True)

    def closed_over_data(self) -> list[Any]:
        """Return the array that holds the memory of each closed-over input."""
        arrays = {id(x.storage): x.array for x in self.array_inputs.values()}
        storages = self._storages[self._argument_count :]
        return [arrays.get(id(storage), storage.data) for storage in storages if storage]

    def is_argument(self, handle: Any, array: Any) -> bool:
        if id(handle) not in self._arguments:
            return False
        position, given, _ = self._arguments[id(handle)]
        if self.active and array in self.observer.outside:
            self.identities.append((position, array, given is array))
        return given is array

    def note_write(self, buffer: Any) -> None:
        super().note_write(buffer)
        self.shadowed_buffers[id(buffer)] = buffer
        own = [s.data for s in self._storages if s is not None and type(s.data) is np.ndarray]
        if any(np.may_share_memory(buffer, data) for data in own):
            # The buffer aliases an argument. The next trace will use one input for both.
            self.active = self.reusable = False

    def _check_effects(self, f: Any, changed_container: bool) -> None:
        if changed_container:
            self.abandon(
                "it changes a list, dict or other container that it was given; return a new one"
            )
        if not all(same_bits(data, copy) for data, copy in self.handed_out):
            self.abandon("it changes an array after converting it to a plain ndarray")
        if any(node_on(AMBIENT, _root(s)) is not node for s, node in self._parameter_nodes.items()):
            self.abandon(
                "it writes a value that still needs a call of backward() into an Array that "
                "outlives the call; detach() the value, or use npgrad.no_grad()",
                f,
            )

    def _finish(self, f: Any, results: list[Any], tree: Tree | None, wrapped: list[bool]) -> None:
        fixed = {i: y for i, y in enumerate(results) if not _is_data(y)}
        for y in fixed.values():
            if not isinstance(y, str | bytes | type | np.dtype | slice | None):
                self.abandon(
                    f"it returns a {type(y).__name__}, which npgrad cannot rebuild; return arrays "
                    "and numbers, or tuples, lists, dicts or dataclasses of them",
                    f,
                )
        self.returns_tape = any(map(_on_tape, results))
        outputs = [self.var_of(y) for y in results if _is_data(y)]
        written, gradients = {}, []
        for i, storage in enumerate(list(self._storages)):
            node = None if storage is None else self.node_of(_root(storage))
            if storage is not None and (node is None or node.var is not self.inputs[i]):
                written[i] = len(outputs)
                outputs.append(self.var_of(_root(storage)))
        for leaf, old in self._old_gradients:
            if leaf.grad is not old:
                gradients.append((leaf, None if leaf.grad is None else len(outputs)))
                outputs += [] if leaf.grad is None else [self.var_of(leaf.grad)]
        if self.active:
            self.recording = Recording(
                self.graph(outputs),
                skeleton(tree),
                fixed,
                wrapped,
                self._takes_arrays,
                written,
                gradients,
                self.closed_over_inputs,
                self.identities,
            )

    def _would_be_array(self, y: Any) -> bool:
        """Return whether a result would be an ``Array`` if the call were not traced."""
        if not isinstance(y, Value):
            return False
        node = self.node_of(y)
        return self._takes_arrays if node is None else node.in_array

    def _as_result(self, y: Any, wrapped: bool) -> Any:
        """Convert a leaf of the traced result to what the caller gets."""
        return y if _on_tape(y) else wrap(snapshot(raw(y))) if wrapped else raw(y)

    def release(self) -> None:
        super().release()
        self.recording, self._storages, self._arguments = None, [], {}
        self.closed_over_inputs, self.identities, self._parameter_nodes, self._old_gradients = (
            [],
            [],
            {},
            [],
        )


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Value) or type(leaf) in SCALAR_TYPES or is_input(leaf)


def _root(storage: Storage) -> Value:
    return wrap(storage.data, storage.nodes)


def _on_tape(y: Any) -> bool:
    """Return whether a gradient can still flow back from a value."""
    nodes = y._nodes if isinstance(y, Value) else ()
    return any(isinstance(n, Node) and n.level.active and n.saved is not None for n in nodes)

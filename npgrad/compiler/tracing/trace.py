"""The level that records every primitive, differentiable or not, as a ``Step``."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture import session
from npgrad.capture.call_hooks import call
from npgrad.capture.pandas_support import Labelled
from npgrad.capture.shadow_buffers import owner_of
from npgrad.compiler.ir.graph import Step, expect_type, expect_value, pick, same_bits
from npgrad.compiler.tracing.arguments import flatten_arguments, is_changed, repeats, write_back
from npgrad.compiler.tracing.closed_over_ndarrays import Lifted
from npgrad.compiler.tracing.closed_over_parameters import Held
from npgrad.compiler.tracing.jacobian_loop import record_loop
from npgrad.compiler.tracing.observer import Observer
from npgrad.compiler.tracing.outside_state import Outside
from npgrad.core.escape_guards import TEXT
from npgrad.core.pytree import flatten, map_leaves, unflatten
from npgrad.core.tape import AMBIENT, Leaf, Level, node_on, state
from npgrad.core.values import (
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Storage,
    Value,
    is_array,
    link_of,
    nodes_of,
    on_host,
    raw,
    snapshot,
    unbroadcast,
    wrap,
)
from npgrad.device.registry import device_of
from npgrad.dispatch import Op
from npgrad.errors import describe_site, describe_type, user_site
from npgrad.memory.indexing import is_view


def is_input(leaf: Any) -> bool:
    """Whether a leaf of the arguments may vary between replays; the rest are guarded."""
    data = raw(leaf)
    if is_array(data):
        is_subclass = isinstance(data, np.ndarray) and type(data) not in (np.ndarray, np.memmap)
        return not is_subclass and data.dtype.kind in "fibcu"
    return isinstance(data, float | complex | np.inexact) and type(data) in SCALAR_TYPES


class Constants:
    """Private copies of plain arrays. Equal ones are stored once, and uniform ones as a scalar."""

    def __init__(self) -> None:
        self._by_checksum: dict[Any, list[Step]] = {}

    def step(self, data: Any) -> Step:
        if is_array(data):
            host = unbroadcast(on_host(data))
            key: Any = data.shape, data.dtype, zlib.crc32(np.ascontiguousarray(host).data)
        else:
            key = type(data), repr(data)
        known = self._by_checksum.setdefault(key, [])
        for step in known:
            if same_bits(step.value, data):
                return step
        known.append(Step.constant(_compact(data)))
        return known[-1]


def _compact(data: Any) -> Any:
    if is_array(data) and data.size > 1:
        host = on_host(data)
        first = np.array(host.flat[0])
        if first == host.flat[-1] and same_bits(np.broadcast_to(first, data.shape), host):
            return np.broadcast_to(device_of(data).upload(first), data.shape)
    return snapshot(data)


class Trace(Level):
    """One call of a function, recorded. It is always the outermost level."""

    rank = 0
    differentiates = False

    def __init__(self, outside: Outside | None = None) -> None:
        """Without ``outside`` to watch it, what the function reads is taken to be constant."""
        self.active = True
        self.observer = Observer(self, outside)
        self.constants = Constants()
        self.steps: list[Step] = []
        self.inputs: list[Step] = []  # Those among the arguments, then the ``outside_inputs``.
        self.outside_inputs: list[Any] = []  # Each is an ndarray or a ``Held``.
        self.lifted: dict[int, Lifted] = {}  # The ndarrays among them, by id.
        self.identities: list[tuple[int, Any, bool]] = []  # Whether input i is a certain array.
        self.outputs: list[Step] = []  # The array leaves of the result, then the following.
        self.written: dict[int, int] = {}  # For each input that was written to: its output.
        self.gradients: list[tuple[Leaf, int | None]] = []  # The same for each new ``.grad``.
        self.obstacle: str | None = None  # Why the function cannot be replayed.
        self.fault: Exception | None = None  # Of code that was generated on the way.
        self.reusable = True  # False if only this call cannot.
        # The plain buffers that took traced values, by id.
        self.adopted: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._storages: list[Storage | None] = []  # Of the inputs.
        self._arguments: dict[int, tuple[int, Any, Any]] = {}  # By the id of an input's handle.
        self._held: dict[Storage, Any] = {}  # With the node that each had on the ambient tape.
        self._old_gradients: list[tuple[Leaf, Any]] = []
        self._holding = ExitStack()
        self._lent: list[tuple[Any, Any]] = []

    def run(
        self,
        f: Callable[..., Any],
        args: Any,
        kwargs: Any,
        start: Callable[[], None] | None = None,
        shared: Container[int] = (),
    ) -> Any:
        """Call ``f`` and record it. Gives what ``f`` gives, whether or not it can be replayed.

        ``start`` is called first, under capture. It makes outside inputs of the inputs whose
        positions are ``shared``, so those pass as they are.
        """
        leaves, tree = flatten_arguments((args, kwargs))
        handles = self._handles(leaves, shared)
        args, kwargs = unflatten(tree, handles)
        copied = flatten_arguments((args, kwargs))[1]

        def traced_call() -> Any:
            if start is not None:
                start()
            return self._without_tables(call(f, *args, **kwargs), f)

        state.trace, outer, state.given = self, state.given, state.given or [leaves]
        try:
            with self._holding:
                result = session.run(traced_call, (), {})
                results, self.tree = flatten(result)
                self.observer.reads_text([result, *results])
                self.observer.finish()
                self._check_side_effects(is_changed(copied, handles))
                if any(node_on(AMBIENT, _root(s)) is not node for s, node in self._held.items()):
                    self.abandon("it leaves an outside Array on the tape of backward()", f)
                self.takes_arrays = bool(self._held) or any(isinstance(x, Value) for x in leaves)
                self._take_outputs(f, results)
        finally:
            state.trace, state.given, self.active = None, outer, False
            if is_changed(copied, handles):
                given = {id(x): leaf for x, leaf in zip(handles, leaves, strict=True)}
                write_back(tree, copied, lambda x: given.get(id(x), x if _on_tape(x) else raw(x)))
        pairs = zip(results, self.wrapped, strict=True)
        plain = [y if _on_tape(y) else wrap(snapshot(raw(y))) if w else raw(y) for y, w in pairs]
        return unflatten(self.tree, plain)

    def _handles(self, leaves: list[Any], shared: Container[int]) -> list[Any]:
        """The leaves with traced handles for inputs. An array that comes twice has one handle."""
        inputs = list(filter(is_input, leaves))
        handles: list[Any] = []
        repeated = dict(repeats(inputs))
        for i, x in enumerate(inputs):
            if i in shared or i in repeated:
                self._input_step(raw(x))
                self._storages.append(None)
                handles.append(x if i in shared else handles[repeated[i]])
            else:
                handles.append(self._input(x))
                self._arguments[id(handles[i])] = i, x, handles[i]
        self._argument_count, rest = len(inputs), iter(handles)
        return [next(rest) if is_input(x) else x for x in leaves]

    def _without_tables(self, result: Any, f: Any) -> Any:
        """A pandas table is returned as it is, which a replay cannot do."""
        tables = [y for y in flatten(result)[0] if type(y) is Labelled]
        if not tables or any(_on_tape(table.values) for table in tables):
            return result
        self.abandon("it returns a pandas table", f)
        return map_leaves(lambda y: y._plain() if type(y) is Labelled else y, result)

    def lift(self, owner: Any) -> None:
        """Make an input of an outside ndarray."""
        self.lifted[id(owner)] = lifted = Lifted(owner, self._input_step(owner))
        self._storages.append(lifted.storage)
        self.outside_inputs.append(owner)

    def hold(self, value: Value) -> None:
        """Make inputs of the storage of an outside ``Array``, and of its gradient."""
        if link_of(value).storage in self._held:
            return
        held = Held([value])
        gradients = [leaf.grad for leaf in held.leaves if leaf.grad is not None]
        if any(map(is_view, gradients)):
            self.abandon("the .grad of an Array is a view of another array")
            return
        storages = self._holding.enter_context(held.traced(self._input_step))
        self.reusable &= self._held.keys().isdisjoint(storages)
        self._held.update({storage: node_on(AMBIENT, _root(storage)) for storage in storages})
        self._old_gradients += [(leaf, leaf.grad) for leaf in held.leaves]
        self._storages += storages
        self.outside_inputs.append(held)

    def outside_data(self) -> list[Any]:
        """The memory of each outside input, as this call found it."""
        lifted = {id(x.storage): x.array for x in self.lifted.values()}
        storages = self._storages[self._argument_count :]
        return [lifted.get(id(storage), storage.data) for storage in storages if storage]

    def is_argument(self, handle: Any, array: Any) -> bool:
        """``handle is array`` as the plain call would find it, with a guard on that."""
        if id(handle) not in self._arguments:
            return False
        position, given, _ = self._arguments[id(handle)]
        if array in self.observer.outside and self.active:
            self.identities.append((position, array, given is array))
        return given is array

    def _take_outputs(self, f: Any, results: list[Any]) -> None:
        # What is not an array or a number is the same on every replay.
        self.fixed = {i: y for i, y in enumerate(results) if not _is_data(y)}
        for y in self.fixed.values():
            if not isinstance(y, str | bytes | type | np.dtype | slice | None):
                self.abandon(f"it returns a {type(y).__name__}, which may hold arrays", f)
        self.returns_tape = any(map(_on_tape, results))
        self.wrapped = list(map(self._is_array_uncompiled, results))
        self.outputs = [self._step(y) for y in results if _is_data(y)]
        for i, storage in enumerate(self._storages):
            if storage is not None and node_on(self, _root(storage)) is not self.inputs[i]:
                self.written[i] = len(self.outputs)
                self.outputs.append(self._step(_root(storage)))
        for leaf, old in self._old_gradients:
            if leaf.grad is not old:
                self.gradients.append((leaf, None if leaf.grad is None else len(self.outputs)))
                self.outputs += [] if leaf.grad is None else [self._step(leaf.grad)]

    def _is_array_uncompiled(self, y: Any) -> bool:
        if not isinstance(y, Value):
            return False
        step: Any = node_on(self, y)
        return self.takes_arrays if step is None else step.in_array

    def _input_step(self, data: Any) -> Step:
        step = Step(None, (), {}, data)
        step.level = self
        self.inputs.append(step)
        return step

    def _input(self, leaf: Any) -> Any:
        data = raw(leaf)
        step = self._input_step(data)
        step.varies, step.in_array = True, isinstance(leaf, Value)
        if isinstance(leaf, Value) and is_array(data):
            link_of(leaf).storage.protect()
            link_of(leaf).storage.bounds = None
        handle = wrap(data, (step,))  # type: ignore[arg-type]
        self._storages.append(link_of(handle).storage)
        return handle

    def _check_side_effects(self, changed_container: bool) -> None:
        if changed_container:
            self.abandon("it changes a container that it was given")
        if not all(same_bits(data, copy) for data, copy in self._lent):
            self.abandon("it changes an array after converting it to a plain ndarray")

    def _step(self, x: Any) -> Step:
        return node_on(self, x) or self.constant(raw(x))  # type: ignore[return-value]

    def constant(self, data: Any) -> Step:
        """The step for plain data as it is now."""
        if self.lifted and type(data) is np.ndarray:
            self.pin(data)  # Code without hooks has handed it to an operation.
        step = self.constants.step(data)
        if step.level is not self:
            step.level = self
            self.steps.append(step)
        return step

    def with_one_traced(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        """Arguments with which a call is recorded, so that its result is not frozen."""
        if any(
            isinstance(x, Value) and node_on(self, x) for x in flatten_arguments((args, kwargs))[0]
        ):
            return args
        for i, x in enumerate(args):
            if is_input(x):
                nodes: Any = self.constant(raw(x)), *nodes_of(x)
                return *args[:i], wrap(snapshot(raw(x)), nodes), *args[i + 1 :]
        self.abandon("it calls a primitive without an array or a float among its arguments")
        return args

    def _add(self, op: Op, parents: Sequence[Step], options: dict[str, Any], data: Any) -> Step:
        step = Step(op, parents, options, data)
        step.level = self
        for parent in parents:
            step.varies |= parent.varies
            step.in_array |= parent.in_array
        step.in_array &= step.kind not in PYTHON_NUMBERS
        self.steps.append(step)
        return step

    def record(
        self,
        op: Op,
        operands: Sequence[Any],
        raws: list[Any],
        parents: list[Any],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        if "raise" in np.geterr().values():
            self.abandon("NumPy is set to raise floating-point errors, which a replay would miss")
        sources = [
            parent or self.constant(data) for parent, data in zip(parents, raws, strict=True)
        ]
        step = self._add(op, sources, options, () if op.multiple else outs[0]._raw)
        # A mask decides how many elements are read, and Python's ** can turn complex.
        masked = op.view and any(p is not None and p.dtype == bool for p in parents[1:])
        dynamic = op.dynamic or masked or (op.ufunc is np.power and step.kind in (float, complex))
        for index, out in enumerate(outs):
            node = self._add(pick, (step,), {"index": index}, out._raw) if op.multiple else step
            if dynamic:
                expected = {"kind": node.kind, "shape": node.shape, "dtype": node.dtype}
                node = self._add(expect_type, (node,), expected, out._raw)
            out._nodes += (node,)  # type: ignore[operator]

    def escape(self, value: Value, node: Any, how: str) -> None:
        if node.varies and how is TEXT and self.observer.is_formatting:
            self.observer.has_formatted = True
            return
        if node.varies and (how is TEXT or node.dtype.kind in "fc"):
            self.abandon(f"a {describe_type(value._raw)} value {how}")
            return
        copy = snapshot(value._raw)
        self._add(expect_value, (node,), {"value": copy}, None)
        if is_array(copy):
            self._lent.append((value._raw, copy))

    def abandon(self, reason: str, where: Any = None) -> None:
        """Stop recording: the function does something that a replay would not."""
        code = getattr(where, "__code__", None)
        site = (code, 0) if code else user_site()
        self.obstacle = self.obstacle or f"at {describe_site(site)}, {reason}"
        self.active = False

    def note_write(self, buffer: Any) -> None:
        """Called before a plain buffer takes its first traced value."""
        self.adopted[id(buffer)] = buffer
        self.observer.changes(buffer)
        own = [s.data for s in self._storages if s is not None and type(s.data) is np.ndarray]
        if any(np.may_share_memory(buffer, data) for data in own):
            # An argument shows the same memory. The next trace will know, and take them as one.
            self.active = self.reusable = False

    def pin(self, array: Any, release: bool = False) -> None:
        """Called before the contents of an outside array reach code that is not traced.

        With ``release`` that code may also write to it, so it goes back to being a plain array.
        """
        lifted = self.lifted.get(id(owner_of(array)[0]))
        if lifted is not None:
            lifted.pinned = True
            if release and not lifted.storage.version:
                lifted.forget()

    def release(self) -> None:
        """Break the cycles with its steps, so that their memory goes with the program."""
        for step in (*self.inputs, *self.steps):
            step.level = _ENDED
        self.steps, self.outputs, self._storages = [], [], []
        self.lifted, self._arguments = {}, {}
        del self.observer

    def loop(self, run: Any, directions: Any, unrolled: Any) -> list[Any]:
        """Record a loop over the directions of a Jacobian as one step."""
        return record_loop(self, run, directions, unrolled)

    def discard(self) -> None:
        """Do not replay this call, which issued a warning; another call may be fine."""
        self.reusable = False


_ENDED = Trace()
_ENDED.active = False


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Value) or type(leaf) in SCALAR_TYPES or is_input(leaf)


def _root(storage: Storage) -> Value:
    return wrap(storage.data, storage.nodes)


def _on_tape(y: Any) -> bool:
    """Whether a gradient can still flow back from a value."""
    nodes = y._nodes if isinstance(y, Value) else ()
    return any(n.level.differentiates and n.level.active and n.saved is not None for n in nodes)

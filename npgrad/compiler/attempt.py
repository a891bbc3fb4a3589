"""An attempt to compile a call, which traces the call and decides whether it can be replayed.

See ``tracing/__init__.py`` for the terms *outside object* and *obstacle*.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture.entered_functions import SUPPORTED
from npgrad.capture.shadow_buffers import SHADOWED, owner_of
from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.ir.lengths import lengths_in
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.aliasing import writes_to_alias
from npgrad.compiler.runtime.program import Program
from npgrad.compiler.tracing import closed_over_ndarrays
from npgrad.compiler.tracing.arguments import (
    OpenedModules,
    flatten_arguments,
    is_input,
    repeats,
)
from npgrad.compiler.tracing.bookkeeping import Counters
from npgrad.compiler.tracing.call_trace import CallTrace
from npgrad.compiler.tracing.nested_trace import NestedTrace
from npgrad.compiler.tracing.outside_state import OutsideState, global_random_state
from npgrad.compiler.tracing.recording import Recording
from npgrad.compiler.tracing.split_arguments import Splitting, costly_arguments, split_arguments
from npgrad.compiler.tracing.watch import Subject
from npgrad.compiler.variants import Variant, tracked_runner
from npgrad.compiler.varying_lengths import Samples
from npgrad.core.adapters import StandIn, adapter_of
from npgrad.core.parts import Metadata, holds_parts
from npgrad.core.pytree import Tree, extras
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, Tape, in_transform, node_on
from npgrad.core.values import Value, duplicate, is_array, live_nodes, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import describe_site

WARM_UP_CALLS = 2  # This many calls may fill caches or import modules, and still be compiled later.


class TraceHistory:
    """What the earlier traces of one function have shown, which guides its next trace."""

    def __init__(self) -> None:
        # The arrays whose contents have been seen to change, and so should be inputs.
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.uses_a_gpu = False  # If so, the other arrays are constants, which are uploaded once.
        self.warm_up_calls = WARM_UP_CALLS
        self.writes_to_arguments = False
        self.splitting = Splitting.CHEAP
        # The ids of the arguments that ``CHEAP`` leaves unsplit.
        self._costly: list[int] | None = None
        self.samples = Samples()
        self.counters = Counters()
        self.package_warm_up_calls = WARM_UP_CALLS

    def flatten(self, args: Any, kwargs: Any) -> tuple[list[Any], Tree | None]:
        """Return the leaves and the tree of a call's arguments, split as for the next trace."""
        return flatten_arguments(split_arguments((args, kwargs), self.splitting))

    def has_new_objects(self, args: Any, kwargs: Any) -> bool:
        """Return whether unsplit arguments were replaced, and if so split all from now on."""
        if self.splitting is not Splitting.CHEAP:
            return False
        earlier, self._costly = self._costly, costly_arguments((args, kwargs))
        if earlier and earlier != self._costly:
            self.splitting = Splitting.ALL
        return self.splitting is Splitting.ALL

    def __contains__(self, array: Any) -> bool:
        return id(array) in self._arrays

    def note(self, array: Any) -> None:
        self._arrays[id(array)] = array

    def add(self, changes: Iterable[Subject]) -> list[Subject]:
        """Note the changed arrays as future inputs, and return the changes that this won't fix."""
        before, rest = set(self._arrays), []
        for change in changes:
            is_plain = type(change.array) is np.ndarray
            owner = closed_over_ndarrays.input_owner(change.array) if is_plain else None
            if owner is None or id(owner) in before:
                rest.append(change)
            else:
                self.note(owner)
        return rest


class Attempt(OutsideState):
    """Traces one call, and decides which of the outside arrays that it reads become inputs."""

    _key: Hashable = None
    takes_other_lengths = False  # Whether its variant accepts arguments of other lengths.
    declined = False  # Whether the obstacle arises only because the call is inside a transform.

    def __init__(
        self, f: Callable[..., Any], args: Any, kwargs: Any, history: TraceHistory
    ) -> None:
        super().__init__()
        self._f, self._args, self._kwargs, self._history = f, args, kwargs, history
        leaves, tree = history.flatten(args, kwargs)
        self.has_split_arguments = holds_parts(tree)
        self._inputs = list(filter(is_input, leaves))
        self._roots, trees = [f, *(leaf for leaf in leaves if not is_input(leaf))], [tree]
        if self.has_split_arguments:
            self._roots += map(type, filter(adapter_of, flatten_arguments((args, kwargs))[0]))
        while trees:  # The methods of the containers' classes have to be watched too.
            if (tree := trees.pop()) is not None:
                attributes = [x for x in extras(tree).values() if type(x) is not Metadata]
                self._roots += [type(tree.container), *tree.keys, *attributes]
                trees += tree.children
        self.takes_leaves = any(node_on(AMBIENT, x) for x in self._inputs)
        self.returns_tape = False
        self.closes_over: Collection[Tape] = ()  # The tapes of the outside values that it reads.
        self._trace = self._new_trace()
        self._fixed: dict[int, Any] = {}  # The outside arrays that are constants.
        # An argument that the function also changes as a closed-over array has to be that same
        # array on each replay.
        self._shared = {i: x for i, x in enumerate(self._inputs) if self._is_also_closed_over(x)}
        own = [x for i, x in enumerate(self._inputs) if i not in self._shared]
        # The ids of the owning arrays that must not become closed-over inputs.
        self._never_inputs = {id(owner_of(raw(x))[0]) for x in own}
        self._own_storages = {link_of(x).storage for x in own if isinstance(x, Value)}
        history.uses_a_gpu |= any(device_of(raw(x)) is not CPU for x in self._inputs)

    def _new_trace(self) -> CallTrace:
        return CallTrace(self)

    def _is_also_closed_over(self, x: Any) -> bool:
        if isinstance(x, Value):
            return bool(node_on(AMBIENT, x)) or link_of(x).storage.data in self._history
        return (
            type(x) is np.ndarray
            and closed_over_ndarrays.input_owner(x) in self._history
            and SUPPORTED
        )

    def watch_lengths(self, key: Hashable) -> None:
        """Compare this trace with earlier ones that have this signature, apart from lengths."""
        self._key = key
        self._trace.length_reads.earlier = self._history.samples.last_reads(key, self._inputs)

    @property
    def has_traced_lengths(self) -> bool:
        """Whether the function got a traced int for a length that it read."""
        return any(None in shape for shape in self._trace.length_reads.fixed.values())

    def start(self) -> None:
        """Start watching the function, and those of its arguments that are not plain inputs."""
        self.reach("an argument", *self._shared.values(), *self._roots)
        if not SUPPORTED:
            self._trace.observer.runs_without_hooks(*self._roots)

    def take_array(self, name: str, obj: Any, in_library: bool) -> None:
        trace, owner = self._trace, owner_of(raw(obj))[0]
        self._history.uses_a_gpu |= device_of(raw(obj)) is not CPU
        if isinstance(obj, Value):
            # The next trace uses one input for both.
            if link_of(obj).storage in self._own_storages:
                self._history.note(link_of(obj).storage.data)
                trace.discard()
            else:
                self._never_inputs.add(id(owner))
                trace.add_parameter_inputs(obj)
            trace.guard_contents(owner)
        elif id(owner) in trace.array_inputs:
            if in_library or closed_over_ndarrays.input_owner(obj) is None:
                trace.guard_contents(obj)
        elif not in_library and self._should_be_input(obj):
            trace.add_array_input(owner)
        else:
            if in_library or closed_over_ndarrays.input_owner(obj) is None:
                self._never_inputs.add(id(owner))
            if id(obj) not in self._fixed:
                self._fixed[id(obj)] = obj
                # Compare with the graph's own copy, if there is one. The comparison then brings
                # that copy into the CPU's cache for the replay.
                numeric = obj.dtype.kind in "fibcu"
                copy = trace.constants.var(obj).value if numeric else obj.copy()
                self.watch_contents(name, obj, copy)

    def _should_be_input(self, array: Any) -> bool:
        owner = closed_over_ndarrays.input_owner(array)
        if owner is None or id(owner) in self._never_inputs or id(owner) in SHADOWED:
            return False
        is_large = array.nbytes >= closed_over_ndarrays.MIN_BYTES and not self._history.uses_a_gpu
        return SUPPORTED and self._trace.active and (is_large or owner in self._history)

    def run(self) -> Any:
        """Trace the call and return its result. Set ``obstacle`` if it cannot be compiled."""
        with self._history.counters.marked():
            return self._run()

    def _run(self) -> Any:
        trace, draws = self._trace, global_random_state()
        result = trace.run(
            self._f, self._args, self._kwargs, self.start, self._shared, self._history.splitting
        )
        self.obstacle = trace.obstacle
        if self.obstacle and trace.stopped_in_a_package and self._history.package_warm_up_calls:
            self._history.package_warm_up_calls -= 1  # The package may be loading its data.
            self.obstacle, trace.reusable = None, False
            return result
        if trace.returns_tape and not self.obstacle:
            self.returns_tape = True
            reason = (
                "its result still needs a call of backward(); call backward() inside the "
                "function, or use npgrad.no_grad()"
            )
            self.obstacle = self._at(None, reason)
        if not self.obstacle:
            self._check_changes(has_drawn=global_random_state() != draws)
        if not self._history.uses_a_gpu and any(
            y.device != "cpu" for e in trace.equations for y in e.outputs
        ):
            self._history.uses_a_gpu = True
        if self._history.uses_a_gpu:
            trace.reusable &= all(x.array in self._history for x in trace.array_inputs.values())
        if not self.obstacle and trace.reusable:
            self._guard_array_contents()
        return result

    def _without_bookkeeping(self, changes: list[Subject]) -> list[Subject]:
        """Return the changes that a replay would have to make, and stop watching the others."""
        needless = list(filter(self._is_bookkeeping, changes))
        self.watch.drop(lambda subject: any(subject is change for change in needless))
        return [change for change in changes if not any(change is x for x in needless)]

    def _is_bookkeeping(self, change: Subject) -> bool:
        """Return whether a package has advanced its own counter, or cached by a tracked key."""
        holder = self.of_packages.get(change.holder)
        if holder is None:
            return False
        if change.part is iter:
            return self._trace.has_made_keys and self.has_only_grown(holder)
        before, now = self.watch.readings(change)
        if type(before) is type(now) is int and now > before:
            self._history.counters.add(holder, change.part)
            self._trace.reusable = False  # The next trace will see how the counter is used.
        return type(before) is type(now) and (change.holder, change.part) in self._history.counters

    def _check_changes(self, has_drawn: bool) -> None:
        # A write counts even if it left the contents unchanged, since it may change them on another
        # call.
        changes = self._without_bookkeeping(self.watch.changes()) + [
            Subject(self.name_of(array), id(array), array=array)
            for array in self._fixed.values()
            if self._was_written(owner_of(array)[0])
        ]
        rest = self._history.add(changes)
        self._trace.reusable &= not changes
        if has_drawn:
            generator = id(getattr(np.random.random, "__self__", None))
            reason = "it draws random numbers; pass them in as an argument"
            self.obstacle = self._at(generator, reason)
        elif rest and self._history.warm_up_calls and all(c.may_be_a_cache for c in rest):
            self._history.warm_up_calls -= 1
        elif rest:
            change = min(rest, key=lambda change: change.may_be_a_cache)
            reason = (
                f"it changes {change.name}, which compiled code would not do; make that change "
                "outside the function"
            )
            if change.holder in self._generators:
                reason = f"it draws from {change.name}; pass the numbers in as an argument"
            self.obstacle = self._at(change.holder, reason)

    def _was_written(self, owner: Any) -> bool:
        return self._trace.shadowed_buffers.get(id(owner)) is owner

    def _guard_array_contents(self) -> None:
        for shadowed in self._trace.array_inputs.values():
            if shadowed.is_guarded:
                if self._was_written(shadowed.array) or not shadowed.is_unchanged():
                    reason = (
                        "it changes an array that is also read by code that npgrad cannot record"
                    )
                    self.obstacle = self._at(id(shadowed.array), reason)
                    return
                name = self.name_of(shadowed.array) if shadowed.array in self else "an array"
                self.watch_contents(name, shadowed.array, shadowed.storage.data)

    def compile(self) -> Variant | None:
        """Return a variant for the call that has run, or ``None`` if it cannot be replayed."""
        trace, recording = self._trace, self._trace.recording
        if self.obstacle or not trace.reusable or recording is None:
            return None
        trace.identities += [(i, x, True) for i, x in self._shared.items()]
        unused = {*self._shared, *dict(repeats(self._inputs))}
        watch, fixed = self.finish(trace.observer.touched), list(self._fixed.values())
        arguments = [None if i in unused else x for i, x in enumerate(self._inputs)]
        inputs = [*arguments, *trace.closed_over_data()]
        trace.release()
        if writes_to_alias(recording.written, inputs, fixed):
            return None
        return Variant(watch, recording, fixed, unused, self._runner(recording))

    def _runner(self, recording: Recording) -> Callable[[Sequence[Any]], Any]:
        graph, samples = simplify(recording.graph), self._history.samples
        self._trace.length_reads.note_results(recording.graph.equations)
        general = samples.add(self._key, self._inputs, graph, self._trace.length_reads)
        if general is not None:
            self.takes_other_lengths = any(lengths_in(x.shape) for x in general.inputs)
        return Program(recording, general or graph, native=True).run

    def work(self) -> float:
        """Return what the traced call costs uncompiled, in the units of ``core/work.py``."""
        return Graph([], self._trace.equations, []).work()

    def _at(self, changed: int | None, reason: str) -> str:
        """Prefix a reason with the line that last changed an object, or the function's line."""
        site = None if changed is None else self._trace.observer.touched.get(changed)
        f = self._f
        while hasattr(f, "_f"):
            f = f._f
        if site is None and hasattr(f, "__code__"):
            site = f.__code__, 0
        return reason if site is None else f"at {describe_site(site)}, {reason}"


class NestedAttempt(Attempt):
    """An attempt inside a transform, where closed-over values may be differentiated too."""

    _trace: NestedTrace

    def _new_trace(self) -> CallTrace:
        opened = OpenedModules(self._roots[1:])
        self._roots = [x for x in self._roots if x not in opened] + opened.settings
        self._inputs += opened.parameters
        return NestedTrace(self, opened, self._history.writes_to_arguments)

    def _is_also_closed_over(self, x: Any) -> bool:
        return False

    def _runner(self, recording: Recording) -> Callable[[Sequence[Any]], Any]:
        return tracked_runner(recording)

    def _visit(self, name: str, obj: Any, in_library: bool) -> None:
        if isinstance(obj, StandIn):
            self._trace.decline(
                f"it reads {name}, a table that is being differentiated; pass it as an argument"
            )
        else:
            super()._visit(name, obj, in_library)

    def _visit_value(self, name: str, obj: Value) -> None:
        if not in_transform(obj):
            super()._visit_value(name, obj)
            return
        if is_array(obj._raw) and self._trace.is_taken_for_an_argument(link_of(obj).storage):
            # A call with other arguments may work.
            self._trace.active = self._trace.reusable = False
            return
        self.watch.equal(Subject(name, id(obj)), partial(live_nodes, obj))
        self.watch.identical(Subject(name, id(obj)), partial(raw, obj), raw(obj))
        self._trace.watch(obj)
        if is_array(obj._raw):
            storage = link_of(obj).storage
            self._fixed[id(obj)] = obj._raw
            if storage.has_plain_alias:
                self.watch_contents(name, obj._raw, duplicate(obj._raw))

    def take_array(self, name: str, obj: Any, in_library: bool) -> None:
        shadowed = None if isinstance(obj, Value) else SHADOWED.get(id(owner_of(obj)[0]))
        if shadowed is not None and shadowed.may_hold_nan:
            self._trace.decline(
                f"it reads {name}, an array that holds values that are being differentiated; "
                "pass it as an argument"
            )
        elif shadowed is not None and self._trace.is_taken_for_an_argument(shadowed.storage):
            self._trace.discard()
        else:
            if shadowed is not None:
                self._trace.watched_storages.add(shadowed.storage)
            super().take_array(name, obj, in_library)

    def run(self) -> Any:
        result = super().run()
        self.declined, self.closes_over = self._trace.declined, self._trace.closes_over
        if self._trace.has_missed_a_write:  # The next attempt will record the write.
            self._history.writes_to_arguments = True
            self.obstacle, self._trace.reusable = None, False
        return result

"""One attempt to compile a call: trace it, and see whether it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture.entered_functions import SUPPORTED
from npgrad.capture.shadow_buffers import ADOPTED, owner_of
from npgrad.compiler.ir.graph import GuardFailed
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.program import Program
from npgrad.compiler.tracing import closed_over_ndarrays
from npgrad.compiler.tracing.arguments import flatten_arguments, repeats
from npgrad.compiler.tracing.closed_over_parameters import Held
from npgrad.compiler.tracing.outside_state import Outside, global_random_state
from npgrad.compiler.tracing.trace import Trace, is_input
from npgrad.compiler.tracing.watch import Subject, Watch
from npgrad.core.pytree import extras
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import Value, link_of, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import describe_site

WARM_UP_CALLS = 2  # So many calls may fill caches, or import modules, without being held to it.


class Variant:
    """A program with its guards, and the outside arrays that it needs beside the arguments."""

    def __init__(
        self, watch: Watch, program: Program, trace: Trace, constants: list[Any], unused: set[int]
    ) -> None:
        self.changes, self._program = watch.changes, program
        self._outside_inputs = trace.outside_inputs
        self._identities = trace.identities
        self._constants = constants  # The outside arrays that are no inputs.
        self._unused = unused  # The positions of arguments that are another input too.
        self.writes = program.writes
        self._takes_only_arguments = not (self._outside_inputs or self._identities or self.writes)

    def replay(self, arguments: Sequence[Any]) -> Any:
        if self._takes_only_arguments:
            return self._program.run(arguments)
        for i, array, is_same in self._identities:
            if (arguments[i] is array) != is_same:
                raise GuardFailed
        inputs = list(arguments)
        for i in self._unused:
            inputs[i] = None
        for source in self._outside_inputs:
            inputs += (*source.roots, *source.gradients()) if type(source) is Held else (source,)
        if self._program.writes_to_alias(inputs, self._constants):
            raise GuardFailed
        return self._program.run(inputs)


class Volatile:
    """What earlier traces of one function have shown about the outside."""

    def __init__(self) -> None:
        # The arrays whose contents have been seen to change, and so should be inputs.
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.uses_a_gpu = False  # Then the others are constants, so that they are uploaded once.
        self.warm_up_calls = WARM_UP_CALLS

    def __contains__(self, array: Any) -> bool:
        return id(array) in self._arrays

    def note(self, array: Any) -> None:
        self._arrays[id(array)] = array

    def add(self, changes: Iterable[Subject]) -> list[Subject]:
        """Note the changed arrays, and give the changes that lifting them will not help with."""
        before, rest = set(self._arrays), []
        for change in changes:
            is_plain = type(change.array) is np.ndarray
            owner = closed_over_ndarrays.liftable_owner(change.array) if is_plain else None
            if owner is None or id(owner) in before:
                rest.append(change)
            else:
                self.note(owner)
        return rest


class Attempt(Outside):
    """It decides for each outside array, as the function gets to it, whether it is an input."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, volatile: Volatile) -> None:
        super().__init__()
        self._f, self._args, self._kwargs, self._volatile = f, args, kwargs, volatile
        leaves, tree = flatten_arguments((args, kwargs))
        self._inputs = list(filter(is_input, leaves))
        self._roots, trees = [f, *(leaf for leaf in leaves if not is_input(leaf))], [tree]
        while trees:  # The classes of containers have methods.
            if (tree := trees.pop()) is not None:
                self._roots += [type(tree.container), *tree.keys, *extras(tree).values()]
                trees += tree.children
        self.takes_leaves = any(node_on(AMBIENT, x) for x in self._inputs)
        self.returns_tape = False
        self._trace = Trace(self)
        self._fixed: dict[int, Any] = {}  # The outside arrays that are constants.
        # An argument that the function also changes by another name has to be that same array.
        self._shared = {i: x for i, x in enumerate(self._inputs) if self._is_also_outside(x)}
        own = [x for i, x in enumerate(self._inputs) if i not in self._shared]
        self._barred = {id(owner_of(raw(x))[0]) for x in own}  # Owners that cannot be lifted.
        self._own_storages = {link_of(x).storage for x in own if isinstance(x, Value)}
        volatile.uses_a_gpu |= any(device_of(raw(x)) is not CPU for x in self._inputs)

    def _is_also_outside(self, x: Any) -> bool:
        if isinstance(x, Value):
            return bool(node_on(AMBIENT, x)) or link_of(x).storage.data in self._volatile
        return (
            type(x) is np.ndarray
            and closed_over_ndarrays.liftable_owner(x) in self._volatile
            and SUPPORTED
        )

    def start(self) -> None:
        """Reach what the call is given."""
        self.reach("an argument", *self._shared.values(), *self._roots)
        if not SUPPORTED:
            self._trace.observer.runs_unseen(*self._roots)

    def take_array(self, name: str, obj: Any, in_library: bool) -> None:
        trace, owner = self._trace, owner_of(raw(obj))[0]
        self._volatile.uses_a_gpu |= device_of(raw(obj)) is not CPU
        if isinstance(obj, Value):
            if link_of(obj).storage in self._own_storages:  # The next trace takes them as one.
                self._volatile.note(link_of(obj).storage.data)
                trace.discard()
            else:
                self._barred.add(id(owner))
                trace.hold(obj)
            trace.pin(owner)
        elif id(owner) in trace.lifted:
            if in_library or closed_over_ndarrays.liftable_owner(obj) is None:
                trace.pin(obj)
        elif not in_library and self._is_worth_lifting(obj):
            trace.lift(owner)
        else:
            if in_library or closed_over_ndarrays.liftable_owner(obj) is None:
                self._barred.add(id(owner))
            if id(obj) not in self._fixed:
                self._fixed[id(obj)] = obj
                # The graph's own copy, if it has one: then the comparison warms the cache for it.
                numeric = obj.dtype.kind in "fibcu"
                copy = trace.constants.step(obj).value if numeric else obj.copy()
                self.watch_contents(name, obj, copy)

    def _is_worth_lifting(self, array: Any) -> bool:
        owner = closed_over_ndarrays.liftable_owner(array)
        if owner is None or id(owner) in self._barred or id(owner) in ADOPTED:
            return False
        is_large = array.nbytes >= closed_over_ndarrays.MIN_BYTES and not self._volatile.uses_a_gpu
        return SUPPORTED and self._trace.active and (is_large or owner in self._volatile)

    def run(self) -> Any:
        """The function's result. Afterwards ``obstacle`` says why it cannot be compiled, if so."""
        trace, draws = self._trace, global_random_state()
        result = trace.run(self._f, self._args, self._kwargs, self.start, self._shared)
        self.obstacle = trace.obstacle
        if trace.returns_tape and not self.obstacle:
            self.returns_tape = True
            reason = "its result is on the tape; call backward() inside it, or use no_grad()"
            self.obstacle = self._at(None, reason)
        if not self.obstacle:
            self._check_changes(has_drawn=global_random_state() != draws)
        if not self._volatile.uses_a_gpu and any(step.device != "cpu" for step in trace.steps):
            self._volatile.uses_a_gpu = True
        if self._volatile.uses_a_gpu:
            trace.reusable &= all(x.array in self._volatile for x in trace.lifted.values())
        if not self.obstacle and trace.reusable:
            self._guard_pinned_arrays()
        return result

    def _check_changes(self, has_drawn: bool) -> None:
        # A write counts even if it left the contents as they were, as it may on this call only.
        changes = self.watch.changes() + [
            Subject(self.name_of(array), id(array), array=array)
            for array in self._fixed.values()
            if self._was_written(owner_of(array)[0])
        ]
        rest = self._volatile.add(changes)
        self._trace.reusable &= not changes
        if has_drawn:
            generator = id(getattr(np.random.random, "__self__", None))
            reason = "it draws random numbers; pass them in as an argument"
            self.obstacle = self._at(generator, reason)
        elif rest and self._volatile.warm_up_calls and all(c.may_be_a_cache for c in rest):
            self._volatile.warm_up_calls -= 1
        elif rest:
            change = min(rest, key=lambda change: change.may_be_a_cache)
            reason = f"it changes {change.name}, which a replay would not do"
            self.obstacle = self._at(change.holder, reason)

    def _was_written(self, owner: Any) -> bool:
        return self._trace.adopted.get(id(owner)) is owner

    def _guard_pinned_arrays(self) -> None:
        for lifted in self._trace.lifted.values():
            if lifted.pinned:
                if self._was_written(lifted.array) or not lifted.is_unchanged():
                    reason = "it changes an array that code outside the trace reads"
                    self.obstacle = self._at(id(lifted.array), reason)
                    return
                name = self.name_of(lifted.array) if lifted.array in self else "an array"
                self.watch_contents(name, lifted.array, lifted.storage.data)

    def compile(self) -> Variant | None:
        """A variant, if the call that has run can be replayed."""
        trace = self._trace
        if self.obstacle or not trace.reusable:
            return None
        program = Program(trace, *simplify(trace.steps, trace.outputs), fuse=True)
        trace.identities += [(i, x, True) for i, x in self._shared.items()]
        unused = {*self._shared, *dict(repeats(self._inputs))}
        watch, fixed = self.finish(trace.observer.touched), list(self._fixed.values())
        arguments = [None if i in unused else x for i, x in enumerate(self._inputs)]
        inputs = [*arguments, *trace.outside_data()]
        trace.release()
        if program.writes_to_alias(inputs, fixed):
            return None
        return Variant(watch, program, trace, fixed, unused)

    def _at(self, changed: int | None, reason: str) -> str:
        """A reason with the line that last touched an object, or else that of the function."""
        site = None if changed is None else self._trace.observer.touched.get(changed)
        f = self._f
        while hasattr(f, "_f"):
            f = f._f
        if site is None and hasattr(f, "__code__"):
            site = f.__code__, 0
        return reason if site is None else f"at {describe_site(site)}, {reason}"

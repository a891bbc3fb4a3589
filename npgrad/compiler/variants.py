"""One attempt to compile a call: watch the outside, trace, and see whether it can be replayed."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from threading import active_count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture.buffers import ADOPTED, owner_of
from npgrad.capture.entering import SUPPORTED
from npgrad.compiler import lifting
from npgrad.compiler.arguments import flatten_arguments
from npgrad.compiler.holding import Held
from npgrad.compiler.outside import Outside, global_random_state
from npgrad.compiler.program import Program
from npgrad.compiler.simplify import simplify
from npgrad.compiler.steps import GuardFailed
from npgrad.compiler.trace import Constants, Trace, is_input
from npgrad.compiler.watch import Subject
from npgrad.device.known import CPU, device_of
from npgrad.errors import describe_site
from npgrad.storage import is_view
from npgrad.tape import AMBIENT, node_on
from npgrad.tree import extras
from npgrad.values import Value, raw


class Variant:
    """A program, with the outside arrays that it needs beside the arguments."""

    def __init__(
        self,
        outside: Outside,
        program: Program,
        held: Held,
        lifted: list[Any],
        constants: list[Any],
        shared: dict[int, Any],
    ) -> None:
        self.outside, self._program, self._held = outside, program, held
        self._lifted = lifted  # The outside arrays that are inputs.
        self._constants = constants  # The other outside arrays.
        self._shared = shared  # By position: the arguments that are outside arrays too.
        self.writes = program.writes
        self._takes_only_arguments = not (held or lifted or program.writes)

    def replay(self, arguments: Sequence[Any]) -> Any:
        if self._takes_only_arguments:
            return self._program.run(arguments)
        inputs = [*arguments, *self._held.roots, *self._held.gradients(), *self._lifted]
        for i, array in self._shared.items():
            if inputs[i] is not array:
                raise GuardFailed
            inputs[i] = None
        if self._program.writes_to_alias(inputs, self._constants):
            raise GuardFailed
        return self._program.run(inputs)


class Volatile:
    """The outside arrays whose contents have been seen to change, and so should be inputs."""

    def __init__(self) -> None:
        self._owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.uses_a_gpu = False  # Then the others are constants, so that they are uploaded once.

    def __contains__(self, owner: Any) -> bool:
        return id(owner) in self._owners

    def add(self, changes: Iterable[Subject]) -> list[Subject]:
        """Note the changed arrays, and give the changes that lifting them will not help with."""
        before, rest = set(self._owners), []
        for change in changes:
            owner = (
                lifting.liftable_owner(change.holder) if type(change.holder) is np.ndarray else None
            )
            if owner is None or id(owner) in before:
                rest.append(change)
            else:
                self._owners[id(owner)] = owner
        return rest


class Attempt:
    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, volatile: Volatile) -> None:
        self._f, self._args, self._kwargs, self._volatile = f, args, kwargs, volatile
        leaves, tree = flatten_arguments((args, kwargs))
        self._inputs = list(filter(is_input, leaves))
        roots, trees = [f, *(leaf for leaf in leaves if not is_input(leaf))], [tree]
        while trees:  # The classes of containers have methods.
            if (tree := trees.pop()) is not None:
                roots += [type(tree.container), *extras(tree).values()]
                trees += tree.children
        self._outside = outside = Outside(roots)
        leaves = [x for x in self._inputs if node_on(AMBIENT, x)]
        self.takes_leaves, self.returns_tape = bool(leaves), False
        self._held = Held([*outside.values, *leaves])
        arrays = map(raw, (*self._inputs, *outside.values, *outside.arrays))
        volatile.uses_a_gpu |= any(device_of(array) is not CPU for array in arrays)
        self.obstacle = outside.obstacle and self._at(None, outside.obstacle)
        if any(leaf.grad is not None and is_view(leaf.grad) for leaf in self._held.leaves):
            self.obstacle = self._at(None, "the .grad of an Array is a view of another array")

    def _to_lift(self) -> dict[int, Any]:
        """The owners of the outside arrays that become inputs, by id."""
        if self._outside.runs_unseen:
            return {}
        # An argument that the function also changes by another name has to be that same array.
        changed = {id(x) for x in self._outside.arrays if owner_of(x)[0] in self._volatile}
        lift, barred = {}, {id(owner_of(raw(x))[0]) for x in self._inputs if id(x) not in changed}
        barred |= {id(owner_of(raw(x))[0]) for x in self._held.roots}
        for array in self._outside.arrays:
            owner = lifting.liftable_owner(array)
            is_large = array.nbytes >= lifting.MIN_BYTES and not self._volatile.uses_a_gpu
            if owner is None or id(array) in self._outside.in_library_objects:
                barred.add(id(owner_of(array)[0]))
            elif is_large or owner in self._volatile:
                lift[id(owner)] = owner
        return {k: v for k, v in lift.items() if SUPPORTED and k not in barred and k not in ADOPTED}

    def run(self) -> tuple[Any, Variant | None]:
        """The function's result, and a variant if this call can be replayed."""
        outside, lift, constants = self._outside, self._to_lift(), Constants()
        fixed = [array for array in outside.arrays if id(owner_of(array)[0]) not in lift]
        for array in fixed:
            # The graph's own copy, if it has one: then the comparison warms the cache for it.
            numeric = array.dtype.kind in "fibcu"
            outside.watch_contents(array, constants.step(array).value if numeric else array.copy())
        self._trace = trace = Trace(constants)
        draws = global_random_state()
        held, lifted_arrays = self._held, list(lift.values())
        shared = {
            i: x
            for i, x in enumerate(self._inputs)
            if (held.holds(x) if isinstance(x, Value) else id(owner_of(x)[0]) in lift)
        }
        old_gradients = held.gradients()
        ids = set(map(id, shared.values()))
        result = trace.run(self._f, self._args, self._kwargs, lifted_arrays, held, ids)
        if trace.returns_tape and not trace.obstacle:
            self.returns_tape = True
            reason = "its result is on the tape; call backward() inside it, or use no_grad()"
            self.obstacle = self._at(None, reason)
            return result, None

        # A write counts even if it left the contents as they were, as it may on this call only.
        adopted = {id(buffer()) for buffer in trace.adopted}
        written = [a for a in fixed if id(owner_of(a)[0]) in adopted]
        changes = outside.changes() + [Subject(outside.names[id(a)], a) for a in written]
        if trace.obstacle:
            self.obstacle = trace.obstacle
        elif rest := self._volatile.add(changes):
            self.obstacle = self._at(
                rest[0].holder, f"it changes {rest[0].name}, which a replay would not do"
            )
        elif self._has_drawn(draws):
            generator = getattr(np.random.random, "__self__", None)
            self.obstacle = self._at(
                generator, "it draws random numbers; pass them in as an argument"
            )
        if not self._volatile.uses_a_gpu and any(step.device != "cpu" for step in trace.steps):
            self._volatile.uses_a_gpu = True
            trace.reusable &= all(array in self._volatile for array in lifted_arrays)
        if self.obstacle or changes or not trace.reusable:
            return result, None
        for lifted in trace.lifted:
            if lifted.pinned:
                if id(lifted.array) in adopted or not lifted.is_unchanged():
                    self.obstacle = self._at(
                        lifted.array, "it changes an array that code outside the trace reads"
                    )
                    return result, None
                outside.names.setdefault(id(lifted.array), "an array")
                outside.watch_contents(lifted.array, lifted.storage.data)
        if SUPPORTED and not (trace.ran_unseen or outside.runs_unseen):
            outside.ignore_generators_but(trace.touched)
        program = Program(trace, *simplify(trace.steps, trace.outputs), fuse=True)
        trace.release()
        own = [None if i in shared else x for i, x in enumerate(self._inputs)]
        if program.writes_to_alias([*own, *held.roots, *old_gradients, *lifted_arrays], fixed):
            return result, None
        return result, Variant(outside, program, held, lifted_arrays, fixed, shared)

    def _has_drawn(self, before: Any) -> bool:
        now, trace = global_random_state(), self._trace
        # Event loops in other threads draw from ``random`` all the time, as on a Dask worker.
        seen = id(getattr(random.random, "__self__", None)) in trace.touched
        may_be_mine = seen or trace.ran_unseen or self._outside.runs_unseen or not SUPPORTED
        return now[0] != before[0] or (now != before and (may_be_mine or active_count() == 1))

    def _at(self, changed: Any, reason: str) -> str:
        """A reason with the line that last touched an object, or else that of the function."""
        site = None if changed is None else self._trace.touched.get(id(changed))
        f = self._f
        while hasattr(f, "_f"):
            f = f._f
        if site is None and hasattr(f, "__code__"):
            site = f.__code__, 0
        return reason if site is None else f"at {describe_site(site)}, {reason}"

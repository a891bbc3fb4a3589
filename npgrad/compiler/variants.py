"""One attempt to compile a call: watch the outside, trace, and see whether it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from npgrad.capture.buffers import ADOPTED, owner_of
from npgrad.capture.entering import SUPPORTED
from npgrad.compiler import lifting
from npgrad.compiler.outside import Outside, global_random_state
from npgrad.compiler.program import Program
from npgrad.compiler.simplify import simplify
from npgrad.compiler.trace import Constants, Trace, is_input
from npgrad.compiler.watch import Subject
from npgrad.errors import describe_site
from npgrad.tree import extras, flatten
from npgrad.values import raw


class Variant(NamedTuple):
    outside: Outside
    program: Program
    lifted: list[Any]  # The outside arrays that are inputs.
    constants: list[Any]  # The other outside arrays.


class Volatile:
    """The outside arrays whose contents have been seen to change, and so should be inputs."""

    def __init__(self) -> None:
        self._owners: WeakValueDictionary[int, Any] = WeakValueDictionary()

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
        leaves, tree = flatten((args, kwargs))
        self._inputs = list(filter(is_input, leaves))
        roots, trees = [f, *(leaf for leaf in leaves if not is_input(leaf))], [tree]
        while trees:  # The classes of containers have methods.
            if (tree := trees.pop()) is not None:
                roots += [type(tree.container), *extras(tree).values()]
                trees += tree.children
        self._outside = Outside(roots)
        self.obstacle = self._outside.obstacle and self._at(None, self._outside.obstacle)

    def _to_lift(self) -> dict[int, Any]:
        """The owners of the outside arrays that become inputs, by id."""
        if self._outside.runs_unseen:
            return {}
        lift, barred = {}, {id(owner_of(raw(x))[0]) for x in self._inputs}
        for array in self._outside.arrays:
            owner = lifting.liftable_owner(array)
            if owner is None or id(array) in self._outside.in_library_objects:
                barred.add(id(owner_of(array)[0]))
            elif array.nbytes >= lifting.MIN_BYTES or owner in self._volatile:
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
        result = trace.run(self._f, self._args, self._kwargs, list(lift.values()))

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
        elif global_random_state() != draws:
            generator = getattr(np.random.random, "__self__", None)
            self.obstacle = self._at(
                generator, "it draws random numbers; pass them in as an argument"
            )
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
        program = Program(trace, *simplify(trace.steps, trace.outputs), fuse=True)
        trace.release()
        variant = Variant(outside, program, list(lift.values()), fixed)
        aliased = program.writes_to_alias([*self._inputs, *variant.lifted], fixed)
        return result, None if aliased else variant

    def _at(self, changed: Any, reason: str) -> str:
        """A reason with the line that last touched an object, or else that of the function."""
        site = None if changed is None else self._trace.touched.get(id(changed))
        f = self._f
        while hasattr(f, "_f"):
            f = f._f
        if site is None and hasattr(f, "__code__"):
            site = f.__code__, 0
        return reason if site is None else f"at {describe_site(site)}, {reason}"

"""Follows every path through the bytecode of a loop, and through the functions that it calls.

None of the user's code is run. A path that meets something unsupported ends in a failing guard.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, GeneratorType
from typing import Any

from npgrad.capture.control_flow import Flow, Loop
from npgrad.capture.entered_functions import remember
from npgrad.capture.rewrite import flow_of
from npgrad.compiler.loops import (
    arrays,
    calls,
    inputs,
    iterators,
    mappings,
    merging,
    sequences,
    wording,
)
from npgrad.compiler.loops.instructions import HANDLERS, JUMP, NOTHING, PURPOSES
from npgrad.compiler.loops.merging import Flat, Merge
from npgrad.compiler.loops.sources import Source
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    UNBOUND,
    Constant,
    Fork,
    Frame,
    Function,
    Invoke,
    Number,
    Object,
    Result,
    Resume,
    State,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)
from npgrad.compiler.native.elements import NoNativeCode
from npgrad.compiler.native.program import Role
from npgrad.errors import LIBRARY_FOLDERS

RETURNED, YIELDED = -1, -2  # Special targets of an edge that leaves a function.
NO_CONSUMER = "it is in a generator whose caller is not compiled"
MAX_DEPTH = 16  # Nested calls.
MAX_EFFORT = 30_000  # Bytecode instructions for all attempts at one loop: a second or two.
MAX_VERSIONS = 6  # Copies of one loop's body, for states that cannot be merged.
MAX_UNROLLED, MAX_UNROLLED_IN_ALL = 8, 64

Edge = tuple[int, State]
Outcome = tuple[State, Symbol]
_flows: dict[int, Flow] = {}


class TooLong(Exception):
    """Raised if the loop has too much code, or too many paths that cannot be merged."""


def flow_for(code: CodeType) -> Flow:
    if id(code) not in _flows:
        remember(_flows, code, flow_of(code))
    return _flows[id(code)]


class Interpreter:
    def __init__(self, t: Translation) -> None:
        self.t, self._copies = t, 1

    def region(self, loop: Loop | None, starts: Sequence[Edge]) -> list[Edge]:
        """Follow paths until they leave a loop or the function, or come back to the loop's head."""
        t, flow = self.t, starts[0][1].frames[-1].flow
        pending: dict[int, list[State]] = {}
        for position, state in starts:
            pending.setdefault(position, []).append(state)
        leaving: list[Edge] = []
        while pending:
            position = min(pending, key=flow.rank.__getitem__)
            states = merging.merge(t, pending.pop(position))
            inner = flow.innermost.get(position)
            while inner is not None and inner is not loop and inner.parent is not loop:
                inner = inner.parent
            if inner is loop or inner is None:
                edges = [edge for state in states for edge in self._straight(state)]
            elif position == inner.head:
                edges = [edge for state in states for edge in self._loop(inner, state)]
            else:  # A generator resumes in the middle of its loop.
                edges = (
                    self.region(inner, [(position, state) for state in states]) if states else []
                )
            for target, state in edges:
                stays = target >= 0 and (
                    loop is None or (target in loop.body and target != loop.head)
                )
                if stays:
                    pending.setdefault(target, []).append(state)
                else:
                    leaving.append((target, state))
        return leaving

    def _straight(self, state: State) -> list[Edge]:
        """Follow a path for as long as it neither forks nor meets another."""
        t = self.t
        t.follow(state)
        while True:
            frame = t.frame
            flow, position = frame.flow, frame.position
            step, code = flow.steps[position], flow.code()
            t.effort += 1
            if t.effort > MAX_EFFORT:
                raise TooLong
            if code is not None and not code.co_filename.startswith(LIBRARY_FOLDERS[0]):
                t.b.site = code, step.offset
            if step.name == "YIELD_VALUE" and len(t.state.frames) > 1 and flow.is_in_try(position):
                t.stop(Unsupported("a generator yields inside a try or with statement"))
                return []
            if step.name in ("RETURN_VALUE", "RETURN_CONST", "RETURN_GENERATOR") or (
                step.name == "YIELD_VALUE" and len(t.state.frames) > 1
            ):
                if step.name == "RETURN_CONST":
                    frame.stack.append(mappings.as_symbol(t, step.arg))
                return [
                    (
                        RETURNED if step.name in ("RETURN_VALUE", "RETURN_CONST") else YIELDED,
                        t.pause(),
                    )
                ]
            edges = []
            for after, x in self.outcomes(lambda: self._execute(step.name, step.arg)):  # noqa: B023
                frame = after.frames[-1]
                frame.stack += [] if x is NOTHING or x is JUMP else [x]
                frame.position = step.arg if x is JUMP else position + 1
                edges.append((frame.position, after))
            if len(edges) != 1 or len(flow.sources[edges[0][0]]) > 1 or len(step.successors) > 1:
                return edges
            t.follow(edges[0][1])

    def _execute(self, name: str, arg: Any) -> Result:
        t = self.t
        if name == "YIELD_VALUE":
            consumer = inputs.load(t, Source("consumer"))
            if isinstance(consumer, Constant):
                raise Unsupported(NO_CONSUMER)
            return t.stand_in("consume", consumer, t.frame.stack.pop())
        if name not in HANDLERS:
            code = t.frame.flow.code()
            if "RAISE" in name and code is not None and wording.is_stand_in(code):
                raise Unsupported(
                    f"it calls {wording.name_of_code(code)} with arguments that are unsupported "
                    "or make it raise"
                )
            purposes = (text for word, text in PURPOSES.items() if word in name)
            raise Unsupported(
                next(purposes, f"npgrad cannot compile one of its statements (bytecode {name})")
            )
        return HANDLERS[name](t, arg) or NOTHING

    def outcomes(self, compute: Callable[[], Result]) -> list[Outcome]:
        """Evaluate a possibly deferred result, and return each of its values with its state."""
        t, site = self.t, self.t.b.site
        try:
            result = compute()
            if isinstance(result, Invoke) and isinstance(result.function, Function):
                return self._enter(self._frame_for(result.function, result))
        except Unsupported as reason:
            t.stop(reason)
            return []
        except NoNativeCode:
            t.stop(Unsupported("it has an operation for which npgrad has no compiled version"))
            return []
        finally:
            t.b.site = site
        if isinstance(result, Invoke):
            return self.outcomes(
                lambda: calls.call(t, result.function, result.args, result.keywords)
            )
        if isinstance(result, Fork):
            return self._fork(result)
        if isinstance(result, Then):
            return self._then(result)
        if isinstance(result, Resume):
            return self._resume(result.generator)
        return [(t.pause(), arrays.named(t, result))]

    def _fork(self, fork: Fork) -> list[Outcome]:
        t, found = self.t, list[Outcome]()
        for condition, compute in fork.cases:
            if condition.value is True:
                return found + self.outcomes(compute)
            if condition.value is None:
                otherwise, taken = t.b.branch(condition)
                rest = t.state.copy(otherwise)
                t.follow(t.state.copy(taken))
                found += self.outcomes(compute)
                t.follow(rest)
        t.stop(Unsupported("a key or an index is not among those of its dict or list"))
        return found

    def _then(self, then: Then) -> list[Outcome]:
        t, found, count = self.t, list[Outcome](), len(then.saved)
        t.frame.stack += then.saved
        for state, x in self.outcomes(then.first):
            t.follow(state)
            stack = t.frame.stack
            saved, stack[len(stack) - count :] = stack[len(stack) - count :], []
            found += self.outcomes(lambda: then.second(x, saved))  # noqa: B023
        return found

    def _frame_for(self, f: Function, call: Invoke) -> Frame:
        t, code = self.t, f.code
        if (
            len(t.state.frames) > MAX_DEPTH
            or sum(x.flow.code() is code for x in t.state.frames) > 3
        ):
            raise Unsupported(
                f"it calls {code.co_name} recursively, or through too many nested calls"
            )
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Unsupported(f"it calls {code.co_name}, which is an async function")
        count, names = code.co_argcount, code.co_varnames
        named_only = names[count : count + code.co_kwonlyargcount]
        rest = iter(names[count + code.co_kwonlyargcount :])
        variables = dict(zip(names[:count], call.args, strict=False))
        is_wrong = len(call.args) > count and not code.co_flags & inspect.CO_VARARGS
        if code.co_flags & inspect.CO_VARARGS:
            variables[next(rest)] = Tuple(tuple(map(arrays.stored, call.args[count:])))
        allowed = {*names[code.co_posonlyargcount : count], *named_only}
        extra = {name: arrays.stored(x) for name, x in call.keywords.items() if name not in allowed}
        known = {name: x for name, x in call.keywords.items() if name in allowed}
        is_wrong |= not variables.keys().isdisjoint(known) or bool(
            extra and not code.co_flags & inspect.CO_VARKEYWORDS
        )
        variables |= known
        if code.co_flags & inspect.CO_VARKEYWORDS:
            variables[next(rest)] = t.new(dict, extra)
        if not variables.keys() >= set(names[:count]):
            defaults = sequences.known_items(t, self._part(f, f.defaults, "__defaults__")) or ()
            variables = (
                dict(zip(names[count - len(defaults) : count], defaults, strict=True)) | variables
            )
        if not variables.keys() >= set(named_only):
            found = self._part(f, f.keyword_defaults, "__kwdefaults__")
            variables = (mappings.items(t, found) if isinstance(found, Object) else {}) | variables
        if is_wrong or not variables.keys() >= {*names[:count], *named_only}:
            raise Unsupported(f"it calls {wording.name_of_code(code)} with unsupported arguments")
        cells = dict(zip(code.co_freevars, f.cells, strict=True))
        return Frame(
            flow_for(code),
            f.scope,
            cells,
            {name: arrays.stored(x) for name, x in variables.items()},
        )

    def _part(self, f: Function, known: Symbol | None, name: str) -> Symbol:
        return inputs.load(self.t, f.source.then("getattr", name)) if f.source else known or NONE

    def _enter(self, frame: Frame) -> list[Outcome]:
        t = self.t
        t.state.frames.append(frame)
        states = []
        for how, state in self.region(None, [(0, t.pause())]):
            t.follow(state)
            callee = state.frames.pop()
            if how == YIELDED:  # The call has only created its generator.
                callee.position += 1
                callee.stack.append(NONE)
            t.frame.stack.append(
                t.new(GeneratorType, {"frame": callee}) if how == YIELDED else callee.stack[-1]
            )
            states.append(state)
        return [(state, state.frames[-1].stack.pop()) for state in merging.merge(t, states)]

    def _resume(self, generator: Object) -> list[Outcome]:
        t, site = self.t, self.t.b.site
        frame = t.state.heap[generator].get("frame")
        if frame is None:
            return [(t.pause(), UNBOUND)]
        marks = {key: x for key, x in t.state.heap[generator].items() if key != "frame"}
        t.state.heap[generator] = marks
        t.frame.stack.append(generator)
        t.state.frames.append(frame.copy())
        states = []
        for how, state in self.region(None, [(frame.position, t.pause())]):
            callee, stack = state.frames.pop(), state.frames[-1].stack
            this: Any = stack.pop()
            stack.append(callee.stack.pop() if how == YIELDED else UNBOUND)
            if how == YIELDED:
                callee.position += 1
                callee.stack.append(NONE)
                state.heap[this] = {"frame": callee, **marks}
            states.append(state)
        t.b.site = site
        return [(state, state.frames[-1].stack.pop()) for state in merging.merge(t, states)]

    def _loop(self, loop: Loop, state: State) -> list[Edge]:
        t = self.t
        t.follow(state)
        code = t.frame.flow.code()
        if code is not None and not code.co_filename.startswith(LIBRARY_FOLDERS[0]):
            t.inner_loops[code, t.frame.flow.steps[loop.head].offset] = None
        is_for = t.frame.flow.steps[loop.head].name == "FOR_ITER"
        try:
            count = iterators.remaining(t, t.frame.stack[-1]) if is_for else None
            is_short = (
                count is not None
                and count <= MAX_UNROLLED
                and count * self._copies <= MAX_UNROLLED_IN_ALL
            )
            is_short |= (
                count is not None
                and count <= inputs.MAX_ITEMS
                and iterators.holds_objects(t, t.frame.stack[-1])
            )
        except Unsupported as reason:
            t.stop(reason)
            return []
        if count is None or not is_short:
            return self.rolled(loop, state, "temporary")[1]
        copies, self._copies = self._copies, self._copies * max(count, 1)
        states, leaving = [state], list[Edge]()
        for _ in range(count + 1):
            edges = self.region(loop, [(loop.head, each) for each in states]) if states else []
            states = [each for target, each in edges if target == loop.head]
            leaving += [edge for edge in edges if edge[0] != loop.head]
        self._copies = copies
        return leaving + [
            edge for each in states for edge in self.rolled(loop, each, "temporary")[1]
        ]

    def rolled(
        self, loop: Loop, state: State, role: Role, at_head: Callable[[int], None] | None = None
    ) -> tuple[list[Merge], list[Edge]]:
        """Translate a loop without unrolling it.

        The body is translated again until its code fits every state that arrives at the loop's
        head.
        """
        t, b = self.t, self.t.b
        first_block, operations = len(b.blocks), t.operations
        while True:
            del b.blocks[first_block:]
            t.operations = operations
            found = self._attempt(loop, state, role, at_head)
            if found is not None:
                return found

    def _version(self, flat: Flat, role: Role, entry: Flat) -> Merge:
        t = self.t
        key: Hashable = "variations", flat.skeleton
        variations = t.hints.setdefault(key, merging.variations_of(flat))
        if flat is not entry:
            merging.vary_all_but(t, flat, variations, entry.leaves if role == "temporary" else [])
        version = Merge(t, flat, variations, role)
        version.shared_objects |= t.hints.get(("shared objects", flat.skeleton), set())
        while version.widen(flat):
            pass
        if role == "state" and flat is entry:
            self._carry_inputs(flat, version)
        version.block.starts_loop = True
        return version

    def _carry_inputs(self, entry: Flat, version: Merge) -> None:
        """Make each outside number that the loop changes an input, of any type that it may take."""
        t, wanted = self.t, dict[Hashable, Any]()
        for x, variation in zip(entry.leaves, version.variations, strict=True):
            source = t.origins.get(x)
            if source is not None and isinstance(x, Number) and variation.varying:
                kinds = inputs.carried_kinds(variation.kinds)
                if ("varies", source) not in t.hints or not kinds <= x.kinds:
                    wanted |= {("varies", source): True, ("kinds", source): kinds | x.kinds}
        if any(t.hints.get(key) != value for key, value in wanted.items()):
            t.hints |= wanted
            t.retry(*wanted.popitem())

    def _attempt(
        self, loop: Loop, state: State, role: Role, at_head: Callable[[int], None] | None
    ) -> tuple[list[Merge], list[Edge]] | None:
        t, fields = self.t, len(self.t.written)
        flats = merging.flatten(t, [state])
        if not flats:
            return [], []
        [entry] = flats
        versions, leaving = [self._version(entry, role, entry)], list[Edge]()
        arrivals: list[tuple[Merge, Flat]] = []
        for number, version in enumerate(versions):
            t.follow(version.open())
            t.tick()
            if at_head is not None:
                at_head(number)
            edges = self.region(loop, [(loop.head, t.pause())])
            leaving += [edge for edge in edges if edge[0] != loop.head]
            if len(t.written) != fields:
                return None
            is_stale = False
            for flat in merging.flatten(t, [each for target, each in edges if target == loop.head]):
                known = next((each for each in versions if each.skeleton == flat.skeleton), None)
                if known is None:
                    known = self._another_version(versions, flat, role, entry)
                elif known.widen(flat, getattr(known, "leaves", None)):
                    t.hints["shared objects", flat.skeleton] = known.shared_objects
                    is_stale |= hasattr(known, "leaves")
                arrivals += [(known, flat)] if known else []
            if is_stale:
                return None
        for version, flat in [(versions[0], entry), *arrivals]:
            version.enter(flat)
        return versions, leaving

    def _another_version(
        self, versions: list[Merge], flat: Flat, role: Role, entry: Flat
    ) -> Merge | None:
        t = self.t
        t.follow(flat.state)
        try:
            for key, (obj, items) in flat.lists.items():
                if key in entry.lists and len(entry.lists[key][1]) != len(items):
                    sequences.grow(t, obj, items or entry.lists[key][1])
            if len(versions) == MAX_VERSIONS:
                raise Unsupported(
                    "its variables keep changing their types, or which of them are the same object"
                )
        except Unsupported as reason:
            t.stop(reason)
            return None
        versions.append(self._version(flat, role, entry))
        return versions[-1]

"""Analyses a function's bytecode, to find its loops and its live variables."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

_READ = ("LOAD_FAST", "DELETE_FAST")
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_PAIR_EFFECTS = {"LOAD_FAST": 1, "STORE_FAST": -1}  # The stack effect of each half of a pair.
_SAME_AS = {"LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_FAST_CHECK": "LOAD_FAST"}
_INTROSPECTIVE = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "f_locals"}


class Step(NamedTuple):
    """One instruction. The argument of a jump is the position of its target."""

    name: str
    arg: Any
    item: int  # Its position among the items that ``bytecode`` gives.
    offset: int  # Its byte offset in the code object.
    successors: tuple[int, ...]
    stack_effects: tuple[int, ...]  # The change in stack height on the way to each successor.
    handler: int | None  # Where an exception goes.


@dataclass(eq=False)
class Loop:
    head: int
    body: set[int]
    parent: Loop | None = None
    children: list[Loop] = field(default_factory=list)


class Flow:
    """The control-flow graph of a code object.

    ``items`` are the instructions, labels and ``try`` markers that ``bytecode`` finds in the code.
    Jumps to exception handlers count for the liveness of variables, but form no loops.
    """

    def __init__(self, code: CodeType, items: Sequence[Any]) -> None:
        self.code = weakref.ref(code)  # Weak, since the hooked copy keeps this object alive.
        self.steps = _steps(code, items)
        self.names = frozenset(code.co_varnames)
        self.first_argument = code.co_varnames[0] if code.co_argcount else ""
        self.is_introspective = not _INTROSPECTIVE.isdisjoint(code.co_names)
        self.rank = {at: rank for rank, at in enumerate(self._reverse_postorder())}
        self.sources: dict[int, list[int]] = {at: [] for at in self.rank}
        for at in self.rank:
            for target in self.steps[at].successors:
                self.sources[target].append(at)
        self.loops: dict[int, Loop] = {}  # By their heads.
        self.innermost: dict[int, Loop] = {}
        self._find_loops()

    def _reverse_postorder(self) -> list[int]:
        order, seen, stack = [], {0}, [(0, iter(self.steps[0].successors[::-1]))]
        while stack:
            following = next((at for at in stack[-1][1] if at not in seen), None)
            if following is None:
                order.append(stack.pop()[0])
            else:
                seen.add(following)
                stack.append((following, iter(self.steps[following].successors[::-1])))
        return order[::-1]

    def _find_loops(self) -> None:
        for head, sources in self.sources.items():  # Outer loops come first.
            todo = [at for at in sources if self.rank[at] >= self.rank[head]]
            if not todo:
                continue
            loop = self.loops[head] = Loop(head, {head}, self.innermost.get(head))
            while todo:
                if (at := todo.pop()) not in loop.body:
                    loop.body.add(at)
                    todo += self.sources[at]
            if loop.parent is not None:
                loop.parent.children.append(loop)
            self.innermost.update(dict.fromkeys(loop.body, loop))

    @cached_property
    def live(self) -> list[frozenset[str]]:
        """For each step, the local variables that it or a later one may read."""
        if self.is_introspective:
            return [self.names] * len(self.steps)
        live = [frozenset[str]()] * len(self.steps)
        changed = True
        while changed:
            changed = False
            for at, step in reversed(list(enumerate(self.steps))):
                names = frozenset[str]().union(*[live[target] for target in step.successors])
                if step.name == "STORE_FAST":
                    names -= {step.arg}
                elif step.name in _READ or (
                    step.name == "LOAD_FAST_AND_CLEAR" and self._is_shadowed(step)
                ):
                    names |= {step.arg}
                if step.handler is not None:
                    names |= live[step.handler]
                changed |= names != live[at]
                live[at] = names
        return live

    def read_in(self, loop: Loop) -> set[str]:
        """Return the variables whose values at the head of a loop may be read inside it."""
        found, seen = set(), dict[int, frozenset[str]]()
        todo = [(loop.head, frozenset[str]())]
        while todo:
            at, assigned = todo.pop()
            if at in loop.body and not (at in seen and seen[at] <= assigned):
                seen[at] = assigned = seen.get(at, assigned) & assigned
                step = self.steps[at]
                if step.name in (*_READ, "LOAD_FAST_AND_CLEAR") and step.arg not in assigned:
                    found.add(step.arg)
                assigned |= {step.arg} if step.name == "STORE_FAST" else set()
                todo += [(target, assigned) for target in step.successors]
        return found

    def _is_shadowed(self, saving: Step) -> bool:
        """Return whether an inlined comprehension's variable is also read outside it."""
        inside: set[int] = set()
        for at, step in enumerate(self.steps):
            if step.name == saving.name and step.arg == saving.arg:
                head = min((head for head in self.loops if head > at), default=None)
                inside |= self.loops[head].body if head is not None else set()
        reads = (
            at
            for at, step in enumerate(self.steps)
            if step.name in _READ and step.arg == saving.arg
        )
        return not inside.issuperset(reads)

    def stack_heights(self, start: int, region: Container[int]) -> dict[int, int]:
        """Return the stack heights relative to ``start``, in a region and at its exits."""
        heights, todo = {start: 0}, [start]
        while todo:
            at = todo.pop()
            for i, target in enumerate(self.steps[at].successors):
                if target not in heights:
                    heights[target] = heights[at] + self.steps[at].stack_effects[i]
                    todo += [target] * (target in region)
        return heights

    def is_in_try(self, at: int) -> bool:
        """Return whether a step is inside a ``try`` block.

        From Python 3.12 on, a whole generator has a handler that only converts ``StopIteration``.
        That handler does not count.
        """
        handler = self.steps[at].handler
        return handler is not None and self.steps[handler].name != "CALL_INTRINSIC_1"

    def exits(self, loop: Loop) -> list[tuple[int, int]]:
        """Return the edges that leave a loop."""
        edges = [(at, target) for at in sorted(loop.body) for target in self.steps[at].successors]
        return [(at, target) for at, target in edges if target not in loop.body]


def _steps(code: CodeType, items: Sequence[Any]) -> list[Step]:
    offsets = (i.offset for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    found: list[tuple[str, Any, int, int, Any, Any]] = []
    labels: dict[int, int] = {}
    handler = None
    for position, item in enumerate(items):
        kind = type(item).__name__
        if kind == "Label":
            labels[id(item)] = len(found)
        elif kind in ("TryBegin", "TryEnd"):
            handler = item.target if kind == "TryBegin" else None
        elif kind == "Instr":
            offset = next(offsets)
            names = _PAIRS.get(item.name) or (_SAME_AS.get(item.name, item.name),)
            for name, arg in zip(names, item.arg if len(names) == 2 else [item.arg], strict=True):
                is_variable = type(arg).__name__ in ("CellVar", "FreeVar")
                found.append(
                    (name, arg.name if is_variable else arg, position, offset, item, handler)
                )
    steps = []
    for at, (name, arg, position, offset, item, handler) in enumerate(found):
        successors: tuple[int, ...] = () if item.is_final() or at + 1 == len(found) else (at + 1,)
        effect = _PAIR_EFFECTS[name] if item.name in _PAIRS else item.stack_effect(jump=False)
        effects = (effect,) * len(successors)
        if item.has_jump():
            arg = labels[id(arg)]
            successors, effects = (*successors, arg), (*effects, item.stack_effect(jump=True))
        target = None if handler is None else labels[id(handler)]
        steps.append(Step(name, arg, position, offset, successors, effects, target))
    return steps

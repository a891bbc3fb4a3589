"""Binds a derivative rule to its operation, by the names of the rule's parameters.

After ``g``, a rule may name:

- an operand or ``out``, which is then saved for it (a tuple, if there are several);
- an option of the operation;
- ``<operand>_shape``, ``<operand>_dtype`` or ``<operand>_transposed``, which save nothing;
- ``position``, the index of the operand, if the operation takes ``*operands``;
- ``wanted``, one bool for each operand, in a joint rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from npgrad.core.tape import Node

Rule = Callable[..., Any]
Getter = Callable[["Node", int], Any]
_FACTS: dict[str, Callable[[Any], Any]] = {
    "shape": lambda data: getattr(data, "shape", ()),
    "dtype": lambda data: data.dtype if hasattr(data, "dtype") else np.result_type(data),
    "transposed": lambda data: getattr(data, "ndim", 0) == 2 and data.flags.fnc,
}


def parameters(fn: Callable[..., Any]) -> tuple[tuple[str, ...], str | None, tuple[str, ...]]:
    """Return the names of a function's positional, starred and keyword-only parameters."""
    if isinstance(fn, np.ufunc):
        return tuple("xyzwv"[: fn.nin]), None, ()
    code = fn.__code__
    positional, keywords = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    starred = code.co_varnames[keywords] if code.co_flags & 0x04 else None
    return code.co_varnames[:positional], starred, code.co_varnames[positional:keywords]


@dataclass(frozen=True)
class Signature:
    """The names that an operation offers to its rules."""

    operands: tuple[str, ...]
    starred: str | None
    options: tuple[str, ...]
    multiple: bool

    def place(self, name: str) -> int | slice | None:
        """Return the position of the operand with this name, or a slice for the starred ones."""
        if name == self.starred:
            return slice(len(self.operands), None)
        return self.operands.index(name) if name in self.operands else None


class BoundRule:
    """A rule, with what it needs saved and a fast way to call it on a node."""

    def __init__(self, rule: Rule, signature: Signature, owner: str) -> None:
        self.places: list[int | slice] = []
        self.facts: list[tuple[str, int | slice, Callable[[Any], Any]]] = []
        self.out = False
        names = parameters(rule)[0][1:]
        getters = [self._getter(name, signature, owner) for name in names]
        slots = [-1 if name == "out" else signature.place(name) for name in names]
        self.call: Callable[[Any, Node, int], Any]
        # The first four cases are faster forms of the last, which costs more than most rules do.
        if not names:
            self.call = lambda g, node, i: rule(g)
        elif len(names) <= 2 and not signature.multiple and all(type(s) is int for s in slots):
            first, second = slots[0], slots[-1]
            if len(names) == 1:
                self.call = lambda g, node, i: rule(g, node.saved[first])
            else:
                self.call = lambda g, node, i: rule(g, node.saved[first], node.saved[second])
        elif len(names) == 1:
            self.call = lambda g, node, i: rule(g, getters[0](node, i))
        elif len(names) == 2:
            self.call = lambda g, node, i: rule(g, getters[0](node, i), getters[1](node, i))
        else:
            self.call = lambda g, node, i: rule(g, *[get(node, i) for get in getters])

    def _getter(self, name: str, signature: Signature, owner: str) -> Getter:
        place = signature.place(name)
        if isinstance(place, slice):
            self.places.append(place)
            start = place.start
            return lambda node, i: tuple(node.saved[start : len(node.parents)])
        if place is not None:
            self.places.append(place)
            return lambda node, i: node.saved[place]
        if name == "out":
            self.out = True
            if signature.multiple:
                return lambda node, i: tuple(node.saved[len(node.parents) :])
            return lambda node, i: node.saved[-1]
        if name == "position":
            return lambda node, i: i - len(signature.operands)
        if name == "wanted":
            return lambda node, i: tuple(parent is not None for parent in node.parents)
        if name not in signature.options:
            operand, _, fact = name.rpartition("_")
            place = signature.place(operand)
            if place is None or fact not in _FACTS:
                raise ValueError(f"a rule of {owner} names {name!r}, which the operation lacks")
            self.facts.append((name, place, _FACTS[fact]))
        return lambda node, i: node.options[name]


class Needs:
    """What has to be saved so that some of an operation's rules can run."""

    __slots__ = ("facts", "has_flat_parents", "operands", "out", "saves")

    def __init__(self, rules: Sequence[BoundRule], count: int, has_flat_parents: bool) -> None:
        self.has_flat_parents = has_flat_parents  # An operand without a rule may be tracked.
        slots: set[int] = set()
        for rule in rules:
            for place in rule.places:
                slots.update(range(count)[place] if isinstance(place, slice) else [place])
        self.operands = tuple(sorted(slots))
        self.out = any(rule.out for rule in rules)
        self.saves = bool(slots) or self.out
        self.facts = tuple({fact[0]: fact for rule in rules for fact in rule.facts}.values())

    def gather_facts(self, raws: list[Any]) -> dict[str, Any]:
        """Return the shapes and dtypes that the rules ask for."""
        facts = {}
        for name, place, read in self.facts:
            data = raws[place]
            facts[name] = read(data) if type(place) is int else tuple(map(read, data))
        return facts

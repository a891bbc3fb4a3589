"""The tape: a level that differentiates, and the nodes that it records."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from npgrad.core.context import OutermostCall, context
from npgrad.core.interfaces import BackwardPass
from npgrad.core.levels import Level, Tracker
from npgrad.core.primitive import Primitive, tape_only
from npgrad.core.snapshots import MIN_SHARED_BYTES, shared_snapshot
from npgrad.core.storage import link_of
from npgrad.core.values import (
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Value,
    is_array,
    kind_of,
    nodes_of,
    snapshot,
    wrap,
)
from npgrad.errors import Site, user_site

ndarray = np.ndarray
# Counts down, so that a min-heap of these yields the newest node first.
next_order = count(-1, -1).__next__
_next_rank = count(2).__next__
_FLOAT, _COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)
_NO_OPTIONS: dict[str, Any] = {}
ON_DOUBLES: dict[str, Any] = {}  # Empty options, whose identity marks arithmetic on real scalars.
_new = object.__new__


class Node(Tracker):
    """One recorded operation on one level. A node without an ``op`` is an input."""

    __slots__ = (
        "__weakref__", "dtype", "op", "options", "order", "parents", "saved", "shape", "site",
    )  # fmt: skip
    site: Site | None

    def __init__(
        self,
        level: Level,
        op: Primitive | None,
        parents: Sequence[Node | None],
        options: dict[str, Any],
        data: Any,
    ) -> None:
        self.level = level
        self.op = op
        self.parents = parents
        self.options = options
        self.order = next_order()
        self.saved: Any = ()  # The operands and results that the rules need. None once released.
        self.site = None
        if type(data) in PYTHON_NUMBERS:
            self.shape: tuple[int, ...] = ()
            self.dtype: np.dtype[Any] = _COMPLEX if type(data) is complex else _FLOAT
        else:
            self.shape = data.shape
            self.dtype = data.dtype

    def release(self) -> None:
        """Drop everything that the node keeps alive."""
        self.saved = None
        self.parents = ()


_Pair = tuple[Node | None, Node | None]


class Leaf(Node):
    """An input of the ``backward()`` style, where its gradient accumulates."""

    __slots__ = ("grad",)

    def __init__(self, data: Any) -> None:
        super().__init__(AMBIENT, None, (), {}, data)
        self.grad: Any = None


def _pull_output(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    assert node.parents[0] is not None
    sweep.send_part(node.parents[0], node.options["index"], node.options["count"], g)


# The ``op`` of a node that stands for one result of an operation with several.
output = Primitive("output", tape_only, pull=_pull_output)


class Tape(Level):
    """A level that differentiates."""

    differentiates = True

    def __init__(self) -> None:
        self.rank = _next_rank()
        self.active = True
        # This list serves to free the nodes when the level ends. Each node knows its own order.
        self.nodes: list[Node] | None = []
        self.on_release: list[Callable[[], None]] = []

    def input(self, data: Any) -> Node:
        """Return a node for an input that the derivative is taken with respect to."""
        return Node(self, None, (), {}, data)

    def release(self) -> None:
        """Free all that was recorded."""
        for node in self.nodes or ():
            node.saved = None
            node.parents = ()
        self.nodes = None
        while self.on_release:
            self.on_release.pop()()

    def record(
        self,
        op: Primitive,
        operands: Sequence[Any],
        raws: list[Any],
        parents: Sequence[Tracker | None],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        if context.listener is not None:
            context.listener.hears_of(op, operands, options)
        needs = op.needs(parents)
        if needs.has_flat_parents:
            parents = _without(op.flat_slots, parents)
            if not any(parents):
                return
        if needs.facts:
            options = options | needs.gather_facts(raws)
        out = outs[0]
        data = out._raw
        if type(data) in PYTHON_NUMBERS:
            shape, dtype = (), _COMPLEX if type(data) is complex else _FLOAT
        else:
            shape, dtype = data.shape, data.dtype
        node = self._add(op, parents, options, shape, dtype, 5)
        if needs.saves:
            saved = node.saved = [None] * (len(raws) + len(outs))
            for slot in needs.operands:
                saved[slot] = self._keep(operands[slot], raws[slot], node, slot)
            if needs.out:
                slot = len(raws)
                for result in outs:
                    saved[slot] = self._keep(result, result._raw, node, slot)
                    slot += 1
        if op.multiple:
            self._add_outputs(node, outs)
        else:
            out._nodes += (node,)
            # Saving a result gives it a storage, before it has all its nodes.
            if out._link is not None and out._link.storage.data is data:
                out._link.storage.nodes = out._nodes

    def _add_outputs(self, node: Node, outs: Sequence[Value]) -> None:
        """Give each result of an operation that has several results a node of its own."""
        for index, out in enumerate(outs):
            if kind_of(out._raw) in "fc":
                place = {"index": index, "count": len(outs)}
                out._nodes += (Node(self, output, (node,), place, out._raw),)
            if out._link is not None and out._link.storage.data is out._raw:
                out._link.storage.nodes = out._nodes

    def record_doubles(self, op: Primitive, parents: _Pair, x: Any, y: Any, out: Any) -> Node:
        """Record arithmetic on real scalars. They are immutable, so no copies are needed."""
        node = self._add(op, parents, ON_DOUBLES, (), _FLOAT, 4)
        node.saved = x, y, out
        return node

    def record_arrays(
        self, op: Primitive, parents: _Pair, a: Any, b: Any, x: Any, y: Any, out: Value
    ) -> None:
        """Record arithmetic on the arrays ``a`` and ``b``, whose raw data is ``x`` and ``y``."""
        data = out._raw
        node = self._add(op, parents, _NO_OPTIONS, data.shape, data.dtype, 4)
        out._nodes = (node,)
        if not op.linear:
            needs = op.needs(parents)
            saved = node.saved = [None, None, None]  # A storage forgets a node that saves nothing.
            if 0 in needs.operands:
                saved[0] = self._keep(a, x, node, 0)
            if 1 in needs.operands:
                saved[1] = self._keep(b, y, node, 1)
            if needs.out:
                saved[2] = self._keep(out, data, node, 2)

    def _add(
        self,
        op: Primitive,
        parents: Any,
        options: dict[str, Any],
        shape: Any,
        dtype: Any,
        depth: int,
    ) -> Node:
        """Return a new node for an operation, with nothing saved yet.

        The user's frame is at least ``depth`` frames up the stack. Skipping those saves time.
        """
        node = _new(Node)  # Calling the class would take twice as long.
        node.level = self
        node.op = op
        node.parents = parents
        node.options = options
        node.order = next_order()
        node.shape = shape
        node.dtype = dtype
        node.saved = ()
        node.site = None if op.linear else user_site(depth)
        if self.nodes is not None:
            self.nodes.append(node)
        return node

    def _keep(self, operand: Any, data: Any, node: Node, slot: int) -> Any:
        """Save an operand for a rule, so that the rule sees this value despite later writes."""
        if operand is data:
            return data if type(data) in SCALAR_TYPES else self.keep_plain(data, node, slot)
        nodes = operand._nodes
        if nodes and nodes[0].level is not self and (outer := self._outer(nodes)):
            return wrap(snapshot(data), outer)
        if type(data) in SCALAR_TYPES:
            return data
        storage = (operand._link or link_of(operand)).storage
        if storage.has_plain_alias:
            data = shared_snapshot(data)
        else:
            storage.watch(node, slot)
        if type(data) is ndarray:
            return data
        kept = wrap(data)
        # If an outer level saves it in turn, that level has to copy it.
        link_of(kept).storage.has_plain_alias = True
        return kept

    def _outer(self, nodes: tuple[Tracker, ...]) -> tuple[Tracker, ...]:
        return tuple([n for n in nodes if n.level.rank < self.rank and n.level.active])

    def keep_plain(self, data: Any, node: Node, slot: int) -> Any:
        """Save a plain operand, which the user may overwrite."""
        if type(data) is ndarray:
            if data.nbytes < MIN_SHARED_BYTES and 0 not in data.strides:
                return data.copy("K")
            session = context.capture if self is not AMBIENT else None
            return data if session and session.borrow(data, node, slot) else shared_snapshot(data)
        return wrap(snapshot(data)) if is_array(data) else data


def _without(slots: Container[int], parents: Sequence[Tracker | None]) -> list[Tracker | None]:
    return [None if i in slots else parent for i, parent in enumerate(parents)]


class _Ambient(Tape):
    """The level of the ``backward()`` style. Its nodes live as long as their values do."""

    def __init__(self) -> None:
        self.rank = 1  # Inside a jit's trace, outside every transform.
        self.nodes, self.on_release = None, []

    @property
    def active(self) -> bool:  # type: ignore[override]
        return context.recording


AMBIENT = _Ambient()


def node_on(tape: Tape, x: Any) -> Node | None:
    """Return the node that a tape has for ``x``, if any."""
    for node in nodes_of(x):
        if node.level is tape:
            return node  # type: ignore[return-value]
    return None


def in_transform(x: Any) -> bool:
    """Return whether a running transform differentiates ``x``."""
    for node in nodes_of(x):
        if node.level.rank > AMBIENT.rank and node.level.active:
            return True
    return False


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """Switch the ``backward()`` style's tape on or off in this thread."""
    before, context.recording = context.recording, enabled
    try:
        yield
    finally:
        context.recording = before


@contextmanager
def reopened(tape: Tape) -> Iterator[None]:
    """Record on a tape during its backward pass, which then takes the new nodes next."""
    if tape is AMBIENT:
        with recording(True):
            yield
        return
    nodes, active, outermost = tape.nodes, tape.active, context.outermost
    context.outermost = outermost or OutermostCall(())  # The first run has checked the devices.
    tape.nodes, tape.active = None, True
    context.transforms += 1
    try:
        yield
    finally:
        context.transforms -= 1
        context.outermost = outermost
        tape.nodes, tape.active = nodes, active


def reached_from(sinks: Iterable[Node | None], goes_on: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that a walk back from the sinks meets. It stops where not ``goes_on``."""
    stack, seen = list(sinks), set[Node]()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if goes_on(node):
                stack += node.parents
    return seen

"""Levels of nesting, and the nodes that they record."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from npgrad.core.snapshots import shared_snapshot
from npgrad.core.values import (
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Value,
    is_array,
    link_of,
    nodes_of,
    snapshot,
    wrap,
)
from npgrad.errors import Site, user_site

if TYPE_CHECKING:
    from npgrad.dispatch import Op

# Counts down, so that a min-heap of these yields the newest node first.
next_order = count(-1, -1).__next__
_next_rank = count(2).__next__
_FLOAT, _COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)
_NO_OPTIONS: dict[str, Any] = {}
_new = object.__new__


class _ThreadState(threading.local):
    transforms = 0  # How many transforms are running their function in this thread.
    recording = True  # False under no_grad.
    careful_passes = 0
    trace: Any = None  # The level of the jit that is tracing, if one is.
    capture: Any = None  # The session of the outermost captured call.
    given: Any = None  # A list: the arguments of the outermost transform or trace that is running.
    switches: Any = None  # A list, for each comparison or the like of differentiated values.
    watcher: Any = None  # Called with each operation that a tape is offered in a solver's callback.
    solves = 0  # How many calls of SciPy's solvers have been followed.


state = _ThreadState()


class Node:
    """One operation on one level. A node without an ``op`` is an input."""

    __slots__ = (
        "__weakref__", "dtype", "level", "op", "options", "order", "parents", "saved", "shape",
        "site",
    )  # fmt: skip
    site: Site | None

    def __init__(
        self,
        level: Level,
        op: Any,
        parents: Sequence[Any],
        options: dict[str, Any],
        data: Any,
    ) -> None:
        self.level = level
        self.op = op
        self.parents = parents
        self.options = options
        self.order = next_order()
        self.saved: Any = ()  # None once released.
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


class Leaf(Node):
    """An input of the ``backward()`` style, where its gradient accumulates."""

    __slots__ = ("grad",)

    def __init__(self, data: Any) -> None:
        super().__init__(AMBIENT, None, (), {}, data)
        self.grad: Any = None


class Level:
    """One layer of nesting. A level with a higher rank runs inside those with a lower one."""

    rank: int
    active: bool
    differentiates: bool

    def record(
        self,
        op: Op,
        operands: Sequence[Any],
        raws: list[Any],
        parents: list[Any],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        """Note an operation that has run, and add this level's node to each result."""
        raise NotImplementedError

    def escape(self, value: Value, node: Node, how: str) -> None:
        """Called before the contents of ``value`` reach code that the level cannot follow."""


class Output:
    """The ``op`` of a node that stands for one result of an operation with several."""

    name = "output"

    @staticmethod
    def pull(sweep: Any, node: Node, g: Any, owned: bool) -> None:
        sweep.send_part(node.parents[0], node.options["index"], node.options["count"], g)


class Tape(Level):
    """A level that differentiates."""

    differentiates = True

    def __init__(self) -> None:
        self.rank = _next_rank()
        self.active = True
        # Only so that values which outlive the level can let go; order comes from the nodes.
        self.nodes: list[Node] | None = []

    def input(self, data: Any) -> Node:
        """A node for a value that is differentiated with respect to."""
        return Node(self, None, (), {}, data)

    def release(self) -> None:
        """Free all that was recorded."""
        for node in self.nodes or ():
            node.saved = None
            node.parents = ()
        self.nodes = None

    def record(
        self,
        op: Op,
        operands: Sequence[Any],
        raws: list[Any],
        parents: list[Any],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        if state.watcher is not None:
            state.watcher(op, operands, options)
        if op.flat_slots:
            parents = [None if i in op.flat_slots else p for i, p in enumerate(parents)]
            if not any(parents):
                return
        needs = op.needs(parents)
        if needs.facts:
            options = {**options, **needs.gather_facts(raws)}
        node = Node(self, op, parents, options, outs[0]._raw)
        if self.nodes is not None:
            self.nodes.append(node)
        if not op.masking:
            node.site = user_site(3)
        if needs.operands or needs.out:
            saved = node.saved = [None] * (len(raws) + len(outs))
            for slot in needs.operands:
                saved[slot] = self._keep(operands[slot], raws[slot], node, slot)
            if needs.out:
                for slot, out in enumerate(outs, len(raws)):
                    saved[slot] = self._keep(out, out._raw, node, slot)
        if not op.multiple:
            outs[0]._nodes += (node,)
            if outs[0]._link is None:
                return
        else:
            for index, out in enumerate(outs):
                if np.result_type(out._raw).kind in "fc":
                    place = {"index": index, "count": len(outs)}
                    out._nodes += (Node(self, Output, (node,), place, out._raw),)
        for out in outs:
            # Saving a result gives it a storage, before it has all its nodes.
            if out._link is not None and out._link.storage.data is out._raw:
                out._link.storage.nodes = out._nodes

    def record_scalars(self, op: Op, parents: tuple[Any, Any], x: Any, y: Any, out: Any) -> Node:
        """``record``, for a binary operation on real scalars: there is nothing to protect."""
        node = _new(Node)
        node.level, node.op, node.parents, node.options = self, op, parents, _NO_OPTIONS
        node.order, node.shape, node.dtype = next_order(), (), _FLOAT
        node.saved = x, y, out
        node.site = None if op.masking else user_site(3)
        if self.nodes is not None:
            self.nodes.append(node)
        return node

    def _keep(self, operand: Any, data: Any, node: Node, slot: int) -> Any:
        """What a rule is given for ``operand``: its present value, whatever happens later."""
        if not isinstance(operand, Value):
            return data if type(data) in SCALAR_TYPES else self.keep_plain(data, node, slot)
        nodes = operand._nodes
        if nodes and nodes[0].level is not self:
            outer = tuple([n for n in nodes if n.level.rank < self.rank and n.level.active])
            if outer:
                return wrap(snapshot(data), outer)
        if type(data) in SCALAR_TYPES:
            return data
        storage = link_of(operand).storage
        if storage.exposed:
            data = shared_snapshot(data)
        else:
            storage.watch(node, slot)
        if type(data) is np.ndarray:
            return data
        kept = wrap(data)
        link_of(kept).storage.exposed = True  # If an outer level saves it in turn, it has to copy.
        return kept

    def keep_plain(self, data: Any, node: Node, slot: int) -> Any:
        """Save a plain operand, which the user may overwrite."""
        if type(data) is np.ndarray:
            session = state.capture if self is not AMBIENT else None
            return data if session and session.borrow(data, node, slot) else shared_snapshot(data)
        return wrap(snapshot(data)) if is_array(data) else data


class _Ambient(Tape):
    """The level of the ``backward()`` style. Its nodes live as long as their values do."""

    def __init__(self) -> None:
        self.rank = 1  # Inside a jit's trace, outside every transform.
        self.nodes = None

    @property
    def active(self) -> bool:  # type: ignore[override]
        return state.recording


AMBIENT = _Ambient()


def node_on(level: Level, x: Any) -> Node | None:
    """The node that ``level`` has for ``x``, if any."""
    for node in nodes_of(x):
        if node.level is level:
            return node
    return None


def mark_as_array(x: Any, as_array: bool) -> None:
    """Tell a jit's trace whether a value would be an ``Array`` if it were not traced."""
    step: Any = node_on(state.trace, x) if state.trace else None
    if step is not None:
        step.in_array = as_array


def in_transform(x: Any) -> bool:
    """Whether a running transform differentiates ``x``."""
    return any(node.level.rank > AMBIENT.rank and node.level.active for node in nodes_of(x))


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """Switch the ``backward()`` style's tape on or off in this thread."""
    before, state.recording = state.recording, enabled
    try:
        yield
    finally:
        state.recording = before

"""``checkpoint``: forget what a function recorded, and record it again when it is needed."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from npgrad.capture import session
from npgrad.core.pytree import flatten, unflatten
from npgrad.core.tape import AMBIENT, Node, Output, Tape, next_order, node_on, recording, state
from npgrad.core.values import (
    Value,
    duplicate,
    is_array,
    link_of,
    live_nodes,
    nodes_of,
    on_host,
    raw,
    snapshot,
    wrap,
)
from npgrad.core.wrapper import Wrapper
from npgrad.dispatch import Op
from npgrad.errors import function_name


def _frozen(x: Any) -> Any:
    """A copy that later writes do not reach, with the same nodes."""
    if not is_array(raw(x)):
        return x
    data = duplicate(raw(x))
    return wrap(data, nodes_of(x)) if isinstance(x, Value) else data


def _digest(tape: Any, outputs: list[Any], start: int) -> Any:
    """A checksum of a run's results, and of the constants that its derivative depends on.

    The results alone can agree by chance, as they do at zero.
    """
    values = [y for y in outputs if isinstance(y, Value)]
    constants = [
        saved
        for node in _reached([node_on(tape, y) for y in values], lambda order: order < start)
        if node.order < start and isinstance(node.op, Op) and node.op.pull is None
        for saved, parent in zip(node.saved or (), node.parents, strict=False)
        if parent is None and saved is not None
    ]
    return list(map(_checksum, values)), sum(map(_checksum, constants))


def _checksum(x: Any) -> int:
    return zlib.crc32(on_host(x).tobytes())


@contextmanager
def _reopened(tape: Tape) -> Iterator[None]:
    if tape is AMBIENT:
        with recording(True):
            yield
        return
    nodes, active = tape.nodes, tape.active
    tape.nodes, tape.active = None, True
    state.transforms += 1
    given, state.given = state.given, state.given or [()]  # The first run has checked the devices.
    try:
        yield
    finally:
        state.transforms -= 1
        state.given = given
        tape.nodes, tape.active = nodes, active


class _Recomputation:
    """The ``op`` of the one node that stands for a whole call."""

    name = "checkpoint"
    masking = "structure"

    @staticmethod
    def pull(sweep: Any, node: Node, gs: list[Any], owned: bool) -> None:
        f, leaves, tree, digest, first_start = node.saved
        args, kwargs = unflatten(tree, map(_frozen, leaves))
        start = next_order()
        assert isinstance(node.level, Tape)
        with _reopened(node.level), np.errstate(all="ignore"):
            outputs = flatten(session.run(f, args, kwargs))[0]
            sinks = [node_on(node.level, y) for y in outputs]
        # A closed-over view may keep a node that it got during the first run.
        read = _sources(sinks, lambda order: order < start or node.order < order < first_start)
        if _digest(node.level, outputs, start) != digest or not read <= set(node.parents):
            raise RuntimeError(
                f"checkpoint ran {function_name(f)} again for the backward pass and got another "
                "result. It must not draw random numbers, or read anything that changes after "
                "the call; pass such values as arguments."
            )
        # The new nodes are the newest, so the sweep takes them next.
        for sink, g in zip(sinks, gs, strict=True):
            if sink is not None and g is not None:
                sweep.send(sink, g)


def _reached(sinks: list[Any], inside: Callable[[int], bool]) -> set[Node]:
    """The nodes of a run, and those from outside it that it read."""
    stack, seen = list(sinks), set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if inside(node.order):
                stack.extend(node.parents)
    return seen


def _sources(sinks: list[Any], inside: Callable[[int], bool]) -> set[Node]:
    """The nodes from outside a run that its results were computed from."""
    return {node for node in _reached(sinks, inside) if not inside(node.order)}


def _aliased(tape: Tape, start: int, values: list[Any]) -> set[int]:
    """The ids of the values that share memory with another, or with an older array."""
    arrays = {id(x): x for x in values if isinstance(x, Value) and is_array(x._raw)}
    storages = {key: link_of(x).storage for key, x in arrays.items()}
    handles = Counter(storages.values())
    return {
        key
        for key, storage in storages.items()
        if handles[storage] > 1 or any(n.level is tape and n.order > start for n in storage.nodes)
    }


class _Checkpoint(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = flatten((args, kwargs))
        before = [_frozen(x) for x in leaves]
        start = next_order()
        result = session.run(self._f, args, kwargs, tape_outlives=state.capture is None)
        outputs, out_tree = flatten(result)
        levels = [n.level for y in outputs for n in live_nodes(y) if n.order < start]
        tape = max(levels, key=lambda level: level.rank, default=None)
        if not isinstance(tape, Tape):
            return result
        read = _sources([node_on(tape, x) for x in before + outputs], lambda order: order < start)
        call = Node(tape, _Recomputation, tuple(read), {}, 0.0)
        call.saved = self._f, before, tree, _digest(tape, outputs, start), start
        if tape.nodes is not None:
            while tape.nodes and tape.nodes[-1].order < start:
                tape.nodes.pop()
            tape.nodes.append(call)

        # A result that is an alias stays as it was recorded, so that writes still go through it.
        kept = _aliased(tape, start, leaves + outputs) | set(map(id, leaves))
        replaced = {}
        for index, y in enumerate(outputs):
            node = node_on(tape, y)
            if node is not None and node.order < start and id(y) not in kept:
                place = {"index": index, "count": len(outputs)}
                outer = [n for n in live_nodes(y) if n.level is not tape]
                new = Node(tape, Output, (call,), place, y._raw)
                replaced[id(y)] = wrap(snapshot(y._raw), (*outer, new))
        return unflatten(out_tree, [replaced.get(id(y), y) for y in outputs])


def checkpoint(f: Callable[..., Any]) -> Any:
    """``f``, saving only its arguments: the backward pass runs it again, to use less memory.

    Values that ``f`` closes over are differentiated too. If the second run gives another result,
    the backward pass raises.
    """
    return _Checkpoint(f)

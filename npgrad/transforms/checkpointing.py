"""``checkpoint``: forget what a function recorded, and record it again when it is needed."""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from npgrad.autodiff.tangent_level import TangentLevel
from npgrad.capture import session
from npgrad.capture.shadow_buffers import may_be_tracked
from npgrad.core.context import Choices, context
from npgrad.core.interfaces import BackwardPass
from npgrad.core.levels import Tracker
from npgrad.core.parts import joined, split
from npgrad.core.pickle_names import permanent
from npgrad.core.primitive import Primitive, tape_only
from npgrad.core.pytree import Tree, flatten, unflatten
from npgrad.core.storage import link_of
from npgrad.core.tape import Node, Tape, next_order, node_on, output, reached_from, reopened
from npgrad.core.values import (
    Value,
    checksum,
    duplicate,
    is_array,
    live_nodes,
    nodes_of,
    raw,
    snapshot,
    wrap,
)
from npgrad.core.wrapper import Wrapper
from npgrad.errors import function_name

P = ParamSpec("P")
R = TypeVar("R")


class _Call(NamedTuple):
    """What is kept of a checkpointed function's first run."""

    f: Callable[..., Any]
    leaves: list[Any]  # The leaves of the arguments.
    tree: Tree | None
    digest: tuple[list[int], int]
    start: int  # The order of a node from just before it.
    choices: Choices


def _frozen(x: Any) -> Any:
    """Return a copy with the same nodes, which later writes do not reach."""
    if not is_array(raw(x)):
        return x
    data = duplicate(raw(x))
    return wrap(data, nodes_of(x)) if isinstance(x, Value) else data


def _digest(tape: Tape, outputs: list[Any], start: int, choices: Choices) -> tuple[list[int], int]:
    """Return a checksum of a run's results, and of the constants that its derivative depends on.

    The results alone can agree by chance, as they do at zero. A compiled function counts by its
    arguments, since its nodes differ between a trace, a replay and a plain call.
    """
    calls = list(takewhile(lambda call: call.start < start, reversed(choices.calls)))

    def counts(node: Node) -> bool:
        around = bisect(calls, node.order, key=lambda call: call.start)
        if node.order > start or (around < len(calls) and calls[around].end < node.order):
            return False
        return node.op is not None and not node.op.indexed and node.op is not _recomputation

    values = [y for y in outputs if isinstance(y, Value)]
    nodes = reached_from([node_on(tape, y) for y in values], lambda node: node.order < start)
    constants = [
        saved
        for node in filter(counts, nodes)
        for saved, parent in zip(node.saved or (), node.parents, strict=False)
        if parent is None and saved is not None
    ]
    total = sum(map(checksum, constants)) + sum(call.checksum for call in calls)
    return list(map(checksum, values)), total


def _copied(choices: Choices) -> Choices:
    """Return a copy of the log, for a rerun that starts where the present run is."""
    return replace(choices, iterations=dict(choices.iterations), is_repeating=True)


@contextmanager
def _choosing(choices: Choices) -> Iterator[None]:
    """Have compiled functions log how they run, or follow the log where it has entries."""
    outer, context.choices = context.choices, choices
    try:
        yield
    finally:
        context.choices = outer


def _recompute(sweep: BackwardPass, node: Node, gs: list[Any], owned: bool) -> None:
    call: _Call = node.saved
    f, leaves, tree, digest, first_start, choices = call
    args, kwargs = unflatten(tree, map(_frozen, leaves))
    start, tape = next_order(), node.level
    assert isinstance(tape, Tape)
    with reopened(tape), _choosing(_copied(choices)), np.errstate(all="ignore"):
        outputs = flatten(session.run(f, args, kwargs, on_parts=True))[0]
        sinks = [node_on(tape, y) for y in outputs]
    # A closed-over view may keep a node that it got during the first run.
    read = _sources(sinks, lambda order: order < start or node.order < order < first_start)
    if _digest(tape, outputs, start, choices) != digest or not read <= set(node.parents):
        raise RuntimeError(
            f"checkpoint ran {function_name(f)} again for the backward pass and got another "
            "result. It must not draw random numbers, or read anything that changes after "
            "the call; pass such values as arguments."
        )
    # The new nodes are the newest, so the sweep takes them next.
    for sink, g in zip(sinks, gs, strict=True):
        if sink is not None and g is not None:
            sweep.send(sink, g)


# The ``op`` of the one node that stands for a whole call.
_recomputation = Primitive("checkpoint", tape_only, pull=_recompute)


def _sources(sinks: Sequence[Node | None], inside: Callable[[int], bool]) -> set[Node]:
    """Return the nodes from before a run that its results were computed from."""
    met = reached_from(sinks, lambda node: inside(node.order))
    return {node for node in met if not inside(node.order)}


def _aliased(tape: Tape, start: int, values: list[Any]) -> set[int]:
    """Return the ids of the values that share memory with each other, or with an older array."""

    def is_older(node: Tracker) -> bool:
        return node.level is tape and isinstance(node, Node) and node.order > start

    arrays = {id(x): x for x in values if isinstance(x, Value) and is_array(x._raw)}
    storages = {key: link_of(x).storage for key, x in arrays.items()}
    handles = Counter(storages.values())
    return {
        key
        for key, storage in storages.items()
        if handles[storage] > 1 or any(map(is_older, storage.nodes))
    }


@permanent("_Checkpoint")
class _Checkpoint(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return joined(self._call_on_parts(*split((args, kwargs), may_be_tracked)))

    def _call_on_parts(self, args: Any, kwargs: Any) -> Any:
        leaves, tree = flatten((args, kwargs))
        before = [_frozen(x) for x in leaves]
        start = next_order()
        choices = context.choices or Choices()
        from_here = _copied(choices)
        with _choosing(choices):
            result = session.run(
                self._f, args, kwargs, tape_outlives=context.capture is None, on_parts=True
            )
        outputs, out_tree = flatten(result)
        levels = [
            n.level
            for y in outputs
            for n in live_nodes(y)
            if isinstance(n, Node) and n.order < start
        ]
        tape = max(levels, key=lambda level: level.rank, default=None)
        if not isinstance(tape, Tape) or isinstance(tape, TangentLevel):  # jvp has no tape to save.
            return result
        read = _sources([node_on(tape, x) for x in before + outputs], lambda order: order < start)
        call = Node(tape, _recomputation, tuple(read), {}, 0.0)
        call.saved = _Call(
            self._f, before, tree, _digest(tape, outputs, start, choices), start, from_here
        )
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
                new = Node(tape, output, (call,), place, y._raw)
                replaced[id(y)] = wrap(snapshot(y._raw), (*outer, new))
        return unflatten(out_tree, [replaced.get(id(y), y) for y in outputs])


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
    """Wrap a function so that its gradient takes less memory and more time.

    To compute a gradient, npgrad keeps the intermediate values of your code. For the wrapped
    function it keeps only the arguments, and calls the function a second time when it needs the
    rest. Wrap a block of many steps of a long simulation. Values that the function closes over
    are differentiated too.

    Parameters
    ----------
    f : callable
        A function that gives the same result when it is called again. It must not draw random
        numbers, or read anything that changes after the call.

    Returns
    -------
    callable
        A function with the arguments and the results of `f`.

    Raises
    ------
    RuntimeError
        When the gradient is computed, if the second call gives another result.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> @npgrad.checkpoint
    ... def ten_steps(u):
    ...     for _ in range(10):
    ...         u = u - 0.01 * u**3
    ...     return u
    >>> def simulate(u):
    ...     return np.sum(ten_steps(ten_steps(u)))
    >>> npgrad.grad(simulate)(np.array([0.0, 1.0])).round(3)
    array([1.   , 0.598])
    """
    return _Checkpoint(f)

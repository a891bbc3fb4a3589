"""Makes closed-over ``Array`` objects, such as a model's parameters, inputs of a trace.

While the trace runs, the storage of each carries the input's node, so every handle on that storage
is traced, wherever it is kept. The ``.grad`` of each is both an input and an output.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from npgrad.compiler.ir.guards import GuardFailed
from npgrad.core import forks
from npgrad.core.levels import TraceNode, Tracker
from npgrad.core.storage import Link, Storage, link_of
from npgrad.core.tape import AMBIENT, Leaf
from npgrad.core.values import Value
from npgrad.memory.indexing import is_view, root_of

_lock = forks.lock()  # Two traces at once would record each other's operations.
# For each set of parameters that is being traced: the thread, and the storages with its nodes.
_tracing: dict[ClosedOverParameters, tuple[int, list[Storage]]] = {}


class ClosedOverParameters:
    """The storages behind some ``Array`` objects."""

    def __init__(self, values: Sequence[Value]) -> None:
        storages = {id(s): s for s in (link_of(value).storage for value in values)}
        self._roots = [root_of(Link(storage)) for storage in storages.values()]
        self.leaves = [n for s in storages.values() for n in s.nodes if type(n) is Leaf]
        self._have_gradients = [leaf.grad is not None for leaf in self.leaves]

    @property
    def roots(self) -> list[Value]:
        """A handle on each whole storage."""
        return self._roots

    def gradients(self) -> list[Value]:
        """Return the current ``.grad`` of each leaf that had one when it was traced."""
        if [leaf.grad is not None for leaf in self.leaves] != self._have_gradients:
            raise GuardFailed
        gradients = [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        if any(map(is_view, gradients)):
            raise GuardFailed
        return gradients

    @contextmanager
    def traced(self, new_input: Callable[[Storage], TraceNode]) -> Iterator[list[Storage]]:
        """Put an input's node on each storage, and on that of each ``.grad``, within a block."""
        with _lock:
            storages = [link_of(x).storage for x in (*self._roots, *self.gradients())]
            nodes = list(map(new_input, storages))
            try:
                _tracing[self] = threading.get_ident(), storages
                for storage, node in zip(storages, nodes, strict=True):
                    _set_nodes(storage, (node, *storage.nodes))
                yield storages
            finally:
                self._release(storages)

    def _release(self, storages: list[Storage]) -> None:
        for storage in storages:
            _set_nodes(storage, tuple(filter(_outlasts_trace, storage.nodes)))
        for leaf in self.leaves:
            if leaf.grad is not None:
                leaf.grad._nodes = ()
                _set_nodes(link_of(leaf.grad).storage, ())
        _tracing.pop(self, None)


@forks.in_child
def _release_lost_traces() -> None:
    """Release the parameters that other threads were tracing, since a fork ends those threads."""
    for parameters, (thread, storages) in list(_tracing.items()):
        if thread != threading.get_ident():
            parameters._release(storages)


def _outlasts_trace(node: Tracker) -> bool:
    return node.level is AMBIENT or (node.level.differentiates and node.level.active)


def _set_nodes(storage: Storage, nodes: tuple[Tracker, ...]) -> None:
    storage.nodes = nodes
    storage.version += 1

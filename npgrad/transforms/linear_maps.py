"""A linear function of the user's, recorded so that it and its transpose need no further call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from npgrad.autodiff.backward import Seed, backpropagate
from npgrad.core.attempts import attempted
from npgrad.core.forks import cached_property
from npgrad.core.tape import Tape
from npgrad.core.values import Value, on_host, raw
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.linearize import Linearization


@contextmanager
def unlisted(tapes: Iterable[Tape]) -> Iterator[None]:
    """Let what these tapes record meanwhile live only as long as the values that need it."""
    lists = [(tape, tape.nodes) for tape in tapes]
    try:
        for tape, _ in lists:
            tape.nodes = None
        yield
    finally:
        for tape, nodes in lists:
            tape.nodes = nodes


def _plain(saved: Any) -> Any:
    is_on_host = isinstance(saved, Value) and isinstance(raw(saved), np.ndarray | np.number | float)
    return raw(saved) if is_on_host else saved


class LinearMap:
    """The derivative of ``f`` at the vector ``x``. Whatever else ``f`` reads is held constant."""

    def __init__(self, f: Callable[[Any], Any], x: Any) -> None:
        self._call = call = Linearization(f, (x,), {}, [0], ["the vector"], outlives=True)
        try:
            self.value = on_host(call.finish(call.result))
        finally:
            call.tape.active = False
        for node in call.tape.nodes or ():
            if type(node.saved) in (list, tuple):
                node.saved = list(map(_plain, node.saved))
        self._zero = np.zeros_like(x)

    @cached_property
    def _pushforward(self) -> Pushforward:
        return Pushforward(self._call)

    def __call__(self, x: Any) -> Any:
        [y] = self._pushforward.push([x.astype(self._zero.dtype)])
        return np.zeros_like(self.value) if y is None else np.array(on_host(y))

    def transposed(self, y: Any) -> Any:
        [sink], [source] = self._call.sinks, self._call.sources
        reached = backpropagate([Seed(sink, y)] if sink else [], symbolic=True)
        return on_host(reached[source]) if source in reached else self._zero.copy()


def recorded(f: Callable[[Any], Any], x: Any) -> LinearMap | None:
    """Return the ``LinearMap`` of ``f``, or ``None`` if it is not differentiable or not linear."""

    def record() -> LinearMap | None:
        linear, y = LinearMap(f, x), np.sin(np.arange(1, len(x) + 1) ** 2).astype(x.dtype)
        # The tolerance is loose, since a product may hold an iterative solve of its own.
        gap = np.abs(linear.transposed(y) @ x - y @ linear.value)
        return linear if gap <= 1e-3 * np.linalg.norm(y * linear.value) else None

    result: LinearMap | None = attempted(record)
    return result

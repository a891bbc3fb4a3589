"""Computes the value and the gradient on one shard, in a local thread or on a worker."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.compiler.jit import jit
from npgrad.core import forks
from npgrad.core.pytree import Tree, flatten, unflatten
from npgrad.core.values import as_plain
from npgrad.core.wrapper import Wrapper
from npgrad.errors import diverted_warnings
from npgrad.transforms.gradients import value_and_grad


class Part(NamedTuple):
    """The value, the gradients and the warnings from one shard."""

    value: Any
    gradients: list[Any]  # One for each leaf of the parameters.
    warnings: list[Any]


class Evaluator:
    """A loss, compiled once for all the shards of a process."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._compiled = jit(value_and_grad(loss))
        self._first_call = forks.lock()
        self._is_warm = False

    def __call__(self, params: Any, shard: Sequence[Any]) -> Part:
        if not self._is_warm:
            with self._first_call:
                part, self._is_warm = self._evaluate(params, shard), True
                return part
        return self._evaluate(params, shard)

    def _evaluate(self, params: Any, shard: Sequence[Any]) -> Part:
        shard = list(map(_read_only, shard))
        with diverted_warnings() as warnings:
            traces = self._compiled.stats().traces
            value, gradient = self._compiled(params, *shard)
            if (
                self._compiled.stats().traces != traces
                and self._compiled._replays_without_effects()
            ):
                # A traced call rounds differently from a replay. Replay it, so that the result does
                # not depend on whether this worker is new.
                value, gradient = self._compiled(params, *shard)
        return Part(as_plain(value), list(map(as_plain, flatten(gradient)[0])), warnings)


def _read_only(x: Any) -> Any:
    """Return a shard's array as read-only, since a write would be lost along with its worker."""
    return np.broadcast_to(x, x.shape) if type(x) is np.ndarray else x


class _OfLeaves(Wrapper):
    """A loss as a function of the leaves of its parameters."""

    def __init__(self, loss: Callable[..., Any], tree: Tree | None) -> None:
        super().__init__(loss)
        self._tree = tree

    def __call__(self, leaves: list[Any], *shard: Any) -> Any:
        return call(self._f, unflatten(self._tree, leaves), *shard)

    def _reachable(self) -> tuple[Any, ...]:
        return self._f, self._tree


class Resident:
    """An object that stays on a worker and keeps the compiled loss from one step to the next."""

    def __init__(self, loss: bytes) -> None:
        self._loss, self._lock = loss, forks.lock()
        self._latest: tuple[bytes, Any] = b"", None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self._loss,)

    def evaluate(self, shard: Sequence[Any], structure: bytes, arguments: bytes) -> Part:
        with self._lock:
            if structure != self._latest[0]:
                loss = _OfLeaves(pickle.loads(self._loss), pickle.loads(structure))
                self._latest = structure, Evaluator(loss)
            evaluator = self._latest[1]
        leaves, args = pickle.loads(arguments)
        return evaluator(leaves, (*shard, *args))

"""``data_parallel``: its arguments, local threads, and the sum of the shards' parts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import beside
from npgrad.compiler.native.pool import CORES
from npgrad.core.context import context
from npgrad.core.pytree import flatten, unflatten
from npgrad.distributed._evaluator import Evaluator, Part
from npgrad.errors import NonDifferentiableError, warn
from npgrad.transforms.linearize import deliver_like, form_of


def _is_lazy(x: Any) -> bool:
    return hasattr(x, "__dask_graph__")


def _chunks_of_rows(arrays: tuple[Any, ...]) -> list[Any]:
    """Dask arrays as one lazy tuple of ndarrays for each chunk of the first one's rows."""
    import dask

    rows = arrays[0].chunks[0]
    # Chunks of unknown length cannot be cut again, so their numbers have to agree as they are.
    known = not np.isnan(sum(rows))
    lengths = [x.shape[0] if known else x.numblocks[0] for x in arrays]
    if len(set(lengths)) > 1:
        raise ValueError(f"the Dask arrays need the same rows, but have {lengths}")
    whole = [
        x.rechunk({**dict.fromkeys(range(1, x.ndim), -1), **({0: rows} if known else {})})
        for x in arrays
    ]
    columns = [x.to_delayed().ravel() for x in whole]
    return [dask.delayed(tuple)(list(chunk)) for chunk in zip(*columns, strict=True)]


def _as_shards(shards: Any) -> list[Any]:
    if isinstance(shards, tuple) and shards and all(map(_is_lazy, shards)):
        return _chunks_of_rows(shards)
    shards = list(shards)
    if not shards or not all(isinstance(shard, tuple | list) for shard in shards):
        raise TypeError(
            "shards has to be a list with a tuple of arrays for each shard, such as "
            "list(zip(np.array_split(x, 4), np.array_split(y, 4))), or one tuple of Dask arrays"
        )
    return [tuple(shard) for shard in shards]


class _Threads:
    def __init__(self, loss: Callable[..., Any], shards: list[Any]) -> None:
        self._evaluator = Evaluator(loss)
        self._shards = [shard.compute() if _is_lazy(shard) else shard for shard in shards]

    def __call__(self, params: Any, args: tuple[Any, ...]) -> list[Part]:
        with ThreadPoolExecutor(min(CORES, len(self._shards))) as pool:
            futures = [  # Each in a copy of the context, which holds np.errstate.
                pool.submit(copy_context().run, self._evaluator, params, (*shard, *args))
                for shard in self._shards
            ]
            return [future.result() for future in futures]


class _DataParallel:
    def __init__(self, run: Callable[[Any, Any], list[Part]]) -> None:
        self._run = run

    def __call__(self, params: Any, *args: Any) -> tuple[Any, Any]:
        if context.transforms:
            raise NonDifferentiableError("the gradient from data_parallel cannot be differentiated")
        leaves, tree = flatten(params)
        if context.trace is not None:
            context.trace.abandon("it calls data_parallel, which compiles the loss by itself")
        if context.capture is not None:  # Other threads and processes would not find the shadows.
            leaves = list(map(context.capture.resolve, leaves))
            params = unflatten(tree, leaves)
        parts = self._run(params, args)
        for warning in dict.fromkeys(warning for part in parts for warning in part.warnings):
            warn(*warning)
        gradients = zip(*[part.gradients for part in parts], strict=True)
        totals = [
            None if each[0] is None else deliver_like(beside(_total(each), x), x, form_of(x))
            for x, each in zip(leaves, gradients, strict=True)
        ]
        return _total([part.value for part in parts]), unflatten(tree, totals)

    def _reachable(self) -> tuple[Any, ...]:
        return ()


def _total(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def data_parallel(loss: Callable[..., Any], shards: Any, client: Any = None) -> Any:
    """The function from ``params`` to the value and the gradient of the sum over all shards.

    That is ``sum(loss(params, *shard) for shard in shards)``, added in this order. The loss is
    compiled with ``jit``, once in each process. Further arguments reach it after the shard's.

    Args:
        shards: A list of tuples of arrays, or one tuple of Dask arrays chunked by rows. Leave them
            unchanged: they are sent once, and again only if their worker is lost.
        client: A ``dask.distributed.Client``. Without one, local threads do the work.
    """
    if not callable(loss):
        raise TypeError(f"npgrad needs a function here, not a {type(loss).__name__}")
    if client is None:
        return _DataParallel(_Threads(loss, _as_shards(shards)))
    from npgrad.distributed._cluster import Cluster  # Imports Dask.

    return _DataParallel(Cluster(loss, _as_shards(shards), client))

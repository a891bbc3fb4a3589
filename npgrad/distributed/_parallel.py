"""``data_parallel``, which checks the shards, evaluates them and adds up their results."""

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
    """Split Dask arrays into lazy tuples of ndarrays, along the row chunks of the first array."""
    import dask

    rows = arrays[0].chunks[0]
    # Chunks of unknown length cannot be rechunked, so the numbers of chunks have to agree already.
    known = not np.isnan(sum(rows))
    lengths = [x.shape[0] if known else x.numblocks[0] for x in arrays]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the Dask arrays need the same rows, but they have {lengths} "
            + ("rows" if known else "chunks of rows")
        )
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
            futures = [  # Each runs in a copy of the context variables, which hold np.errstate.
                pool.submit(copy_context().run, self._evaluator, params, (*shard, *args))
                for shard in self._shards
            ]
            return [future.result() for future in futures]


class _DataParallel:
    def __init__(self, run: Callable[[Any, Any], list[Part]]) -> None:
        self._run = run

    def __call__(self, params: Any, *args: Any) -> tuple[Any, Any]:
        if context.transforms:
            raise NonDifferentiableError(
                "the gradient from data_parallel cannot be differentiated. To differentiate "
                "further, add up the losses of the shards in an ordinary loop."
            )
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
    """Return a function that computes a loss and its gradient over shards of data, in parallel.

    A shard is one part of the data. The total loss is
    ``sum(loss(params, *shard) for shard in shards)``, added in that order. The shards are
    evaluated in local threads, or on the workers of a Dask cluster.

    Parameters
    ----------
    loss : callable
        ``loss(params, *shard, *args)``, which returns a real scalar. It is compiled with
        `npgrad.jit` once in each process, and should have no side effects.
    shards : list of tuples of arrays, or tuple of Dask arrays
        A tuple of arrays for each shard, or one tuple of Dask arrays whose chunks of rows are the
        shards. Do not change the arrays afterwards: they are sent to the workers once, and again
        only if a worker is lost.
    client : dask.distributed.Client, optional
        The client of the cluster to use. By default, local threads do the work.

    Returns
    -------
    callable
        ``f(params, *args)``, which returns the total loss and its gradient with respect to
        ``params``. The parameters may be an array, nested tuples, lists and dicts of arrays, or a
        module, and the gradient has the same structure. ``f`` cannot itself be differentiated.

    Raises
    ------
    RuntimeError
        If the cluster has no worker and does not ask for one within 20 seconds.

    See Also
    --------
    npgrad.value_and_grad : Compute a value and a gradient in one call, without shards.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> from npgrad.distributed import data_parallel
    >>> def loss(w, x, y):
    ...     return np.sum((w * x - y) ** 2)
    >>> x = np.arange(8.0)
    >>> shards = list(zip(np.array_split(x, 2), np.array_split(3 * x, 2)))
    >>> value, gradient = data_parallel(loss, shards)(2.0)
    >>> print(value, gradient)
    140.0 -280.0
    """
    if not callable(loss):
        raise TypeError(f"data_parallel needs a function as its loss, not {type(loss).__name__}")
    if client is None:
        return _DataParallel(_Threads(loss, _as_shards(shards)))
    from npgrad.distributed._cluster import Cluster  # Imports Dask.

    return _DataParallel(Cluster(loss, _as_shards(shards), client))

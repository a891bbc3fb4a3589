"""Runs ``np.vectorize`` on elements that may be tracked."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import may_be_tracked, resolve
from npgrad.core.operands import as_array
from npgrad.core.values import raw


def call_vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy loop over positions in place of tracked arrays, and collect the tracked results.

    Broadcasting, ``excluded``, ``signature``, output types and errors are then NumPy's own.
    """
    given = {**dict(enumerate(resolve(args))), **resolve(kwargs)}
    tracked = {
        k: as_array(x) for k, x in given.items() if k not in self.excluded and may_be_tracked(x)
    }
    results: list[Any] = []

    def element(key: Any, position: Any) -> Any:
        item = tracked[key].reshape(-1)[position]
        # Without a signature NumPy passes Python numbers.
        return item if self.signature else call(complex if item.dtype.kind == "c" else float, item)

    def record(*args: Any, **kwargs: Any) -> Any:
        items: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        items.update({key: element(key, items[key]) for key in tracked})
        result = resolve(call(self.pyfunc, *[items.pop(i) for i in range(len(args))], **items))
        results.append(result)
        return tuple(map(_untracked, result)) if isinstance(result, tuple) else _untracked(result)

    looper = copy.copy(self)
    looper.pyfunc, looper._ufunc = record, {}
    given.update({key: np.arange(x.size).reshape(x.shape) for key, x in tracked.items()})
    plain = looper(*[given.pop(i) for i in range(len(args))], **given)
    if not may_be_tracked(results):
        return plain
    if isinstance(plain, tuple):
        return tuple(_gathered([r[i] for r in results], part) for i, part in enumerate(plain))
    return _gathered(results, plain)


def _untracked(result: Any) -> Any:
    return raw(as_array(result) if type(result) is list and may_be_tracked(result) else result)


def _gathered(results: list[Any], plain: Any) -> Any:
    """Return the results as an array like ``plain``, without any trial call that NumPy made."""
    count = plain.size // max(1, np.size(_untracked(results[-1])))
    gathered = as_array(results[len(results) - count :]).reshape(plain.shape)
    return gathered if plain.dtype == object else gathered.astype(plain.dtype, copy=False)

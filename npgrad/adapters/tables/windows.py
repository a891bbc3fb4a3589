"""``rolling``, ``expanding`` and ``ewm`` for stand-ins. pandas itself places the windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables.contents import labelled_as, numbers_in, unsupported, where_missing
from npgrad.adapters.tables.statistics import REDUCTIONS, reduced
from npgrad.adapters.tables.tags import Tags
from npgrad.capture.call_hooks import call
from npgrad.core.values import Value, raw


class _Windows:
    def __init__(self, table: Any, kind: str, args: Any, options: dict[str, Any]) -> None:
        self._table, self._kind, self._args, self._options = table, kind, args, options

    def _of(self, real: Any) -> Any:
        """Return the same windows over a real table."""
        return getattr(real, self._kind)(*self._args, **self._options)

    def __getitem__(self, key: Any) -> Any:
        return type(self)(self._table[key], self._kind, self._args, self._options)

    def aggregate(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(func, str):
            raise unsupported(f".{self._kind}(...).agg with anything but one name")
        return getattr(self, func)(*args, **kwargs)

    agg = aggregate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in getattr(self._table._labels, "columns", ()):
            return self[name]
        raise unsupported(f".{self._kind}(...).{name}")


class Rolling(_Windows):
    """Stands in for ``rolling`` and ``expanding``."""

    def __getattr__(self, name: str) -> Any:
        if name in REDUCTIONS and name != "sem":
            return lambda *args, **options: self._reduce(name, *args, **options)
        return super().__getattr__(name)

    def count(self) -> Any:
        return self._on_tags("count")

    def apply(self, *args: Any, **options: Any) -> Any:
        return self._on_tags("apply", *args, **options)

    def _on_tags(self, name: str, *args: Any, **options: Any) -> Any:
        tags = Tags()
        return tags.run(getattr(self._of(tags.encode(self._table)), name), *args, **options)

    def _reduce(self, name: str, *args: Any, **options: Any) -> Any:
        labels, x = self._table._labels, numbers_in(self._table)
        if any(self._options.get(key) is not None for key in ("win_type", "on", "step")):
            raise unsupported(".rolling with win_type=, on= or step=")
        is_missing = where_missing(x)
        # Run pandas on dummy numbers, to learn which windows have enough values.
        others = np.where(is_missing, np.nan, np.cos(np.arange(x.size)).reshape(x.shape))
        has_result = (
            getattr(self._of(labelled_as(labels, others)), name)(*args, **options)
            .notna()
            .to_numpy()
        )
        first, last = self._ends()
        if name in ("sum", "mean") and not first.any():  # The windows of expanding are long.
            totals = np.cumsum(np.where(is_missing, 0.0, x), axis=0)[last]
            counts = np.maximum(np.cumsum(~is_missing, axis=0)[last], 1)
            result = totals if name == "sum" else totals / counts
        else:
            places = first[:, None] + np.arange((last - first).max(initial=0) + 1)
            is_outside = (places > last[:, None]).reshape(places.shape + (1,) * (x.ndim - 1))
            windows = np.where(is_outside, np.nan, x[np.minimum(places, len(x) - 1)])
            # Windows without a result get harmless numbers, so that no derivative is NaN.
            harmless = np.arange(1.0, 1 + places.shape[1]).reshape(is_outside.shape[1:])
            windows = np.where(has_result[:, None], windows, harmless)
            result = reduced(name, windows, 1, *args, **options)
        return labelled_as(self._table, np.where(has_result, result, np.nan))

    def _ends(self) -> tuple[Any, Any]:
        """Return the first and the last position of each window. An empty one ends at -1."""
        index = self._table._labels.index
        windows = self._of(pd.Series(np.arange(len(index), dtype=float), index))
        windows.min_periods = 1
        return windows.min().fillna(0).to_numpy(int), windows.max().fillna(-1).to_numpy(int)


def _decayed_sums(terms: Any, factors: Any) -> Any:
    """Solve ``y[i] = factors[i] * y[i - 1] + terms[i]``, by doubling the reach at each step."""
    reach = 1
    while reach < len(terms):
        terms = np.concatenate([terms[:reach], terms[reach:] + factors[reach:] * terms[:-reach]])
        factors = np.concatenate([factors[:reach], factors[reach:] * factors[:-reach]])
        reach *= 2
    return terms


_ALPHA_FROM: dict[str, Callable[[Any], Any]] = {
    "com": lambda com: 1 / (1 + com),
    "span": lambda span: 2 / (span + 1),
    "halflife": lambda halflife: -np.expm1(-np.log(2) / halflife),
    "alpha": lambda alpha: alpha,
}


class Exponential(_Windows):
    """Stands in for ``ewm``, whose rate of decay may be tracked too."""

    def __init__(self, table: Any, kind: str, args: Any, options: dict[str, Any]) -> None:
        super().__init__(table, kind, (), {**dict(zip(_ALPHA_FROM, args, strict=False)), **options})

    def _weighted_sums(self) -> tuple[Any, Any, Callable[..., Any]]:
        """Return the numbers, a mask of where pandas has a result, and a weighted-sum function."""
        options, x = self._options, numbers_in(self._table)
        if options.get("times") is not None:
            raise unsupported(".ewm with times=")
        is_present = ~where_missing(x)
        plain = {key: raw(value) for key, value in options.items()}
        zeros = labelled_as(self._table._labels, np.where(is_present, 0.0, np.nan))
        has_result = zeros.ewm(**plain).mean().notna().to_numpy()
        [alpha] = [
            to(options[key]) for key, to in _ALPHA_FROM.items() if options.get(key) is not None
        ]
        decays = np.where(is_present | (not options.get("ignore_na")), 1 - alpha, 1.0)
        weights: Any = is_present * 1.0
        if not options.get("adjust", True):
            has_begun = np.cumsum(is_present, axis=0) > 0
            if (has_begun & ~is_present).any() and not options.get("ignore_na"):
                raise unsupported(".ewm(adjust=False) over missing values")
            weights = np.where(np.cumsum(is_present, axis=0) > 1, alpha, 1.0) * is_present

        def add_up(terms: Any, power: int = 1) -> Any:
            return _decayed_sums(weights**power * terms, decays**power)

        return np.where(is_present, x, 0.0), has_result, add_up

    def _result(self, has_result: Any, values: Any) -> Any:
        return labelled_as(self._table, np.where(has_result, values, np.nan))

    def sum(self) -> Any:
        x, has_result, add_up = self._weighted_sums()
        return self._result(has_result, add_up(x))

    def mean(self) -> Any:
        x, has_result, add_up = self._weighted_sums()
        return self._result(has_result, add_up(x) / np.where(has_result, add_up(1.0), 1.0))

    def _variance(self, bias: bool) -> tuple[Any, Any]:
        x, has_result, add_up = self._weighted_sums()
        is_present = ~where_missing(numbers_in(self._table))
        has_result = has_result & (np.cumsum(is_present, axis=0) > (not bias))
        x = x - np.sum(x, 0) / np.maximum(is_present.sum(0), 1)  # So that the squares cancel less.
        total = np.where(has_result, add_up(1.0), 1.0)
        variance = add_up(x * x) / total - (add_up(x) / total) ** 2
        if not bias:
            variance = variance / np.where(has_result, 1 - add_up(1.0, 2) / total**2, 1.0)
        return has_result, np.maximum(np.where(has_result, variance, 1.0), 0.0)

    def var(self, bias: bool = False) -> Any:
        return self._result(*self._variance(bias))

    def std(self, bias: bool = False) -> Any:
        has_result, variance = self._variance(bias)
        return self._result(has_result, np.sqrt(variance))


def windowing(kind: str) -> Callable[..., Any]:
    def make(this: Any, *args: Any, **options: Any) -> Any:
        if kind == "ewm":
            return Exponential(this, kind, args, options)
        sizes = [call(int, x) if isinstance(x, Value) else x for x in args]
        return Rolling(this, kind, sizes, options)

    return make

"""Built-in and library functions, written as plain Python for the translator to read.

These functions are never run, and many are looked up by name. Where the original would raise, or
where the version here does not apply, they raise. That stops the native code, and Python then calls
the original.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from npgrad.capture.python_loops import NOTHING, list_


def instance_of(cls: type) -> Any:
    """Create an uninitialised instance. The translator implements this call itself."""
    return object.__new__(cls)


def undifferentiated(x: Any) -> Any:
    """Return ``x``. The native code stops here if a derivative with respect to ``x`` is needed."""
    return x


def within_support(holds: Any) -> None:
    """Stop the native code unless ``holds``. After repeated stops, the loop calls SciPy instead."""
    assert holds


def call_frozen(method: Any, parameters: Any, named: Any, x: Any, /) -> Any:
    return method(x, *parameters, **named)


def construct(cls: Any, /, *args: Any, **keywords: Any) -> Any:
    obj = instance_of(cls)
    cls.__init__(obj, *args, **keywords)
    return obj


def extend(target: Any, items: Any, /) -> None:
    for item in items:
        target.append(item)


def insert(items: Any, index: int, item: Any, /) -> None:
    last = len(items)
    index = min(index, last) if index >= 0 else max(index + last, 0)
    items.append(item)
    _shift_in(items, index, item)


def append_left(items: Any, item: Any, /) -> None:
    if items.maxlen is None or len(items) < items.maxlen:
        items.append(item)
    _shift_in(items, 0, item)


def _shift_in(items: Any, index: int, item: Any) -> None:
    """Insert an item by shifting the later items up by one, which overwrites the last of them."""
    for i in range(len(items) - 1, index, -1):
        items[i] = items[i - 1]
    items[index] = item


def replace(obj: Any, /, **changes: Any) -> Any:
    return type(obj)(**{**fields_of(obj), **changes})


def fields_of(obj: Any) -> dict[str, Any]:
    """Return the fields of a dataclass. The translator implements this call itself."""
    return vars(obj)


def consume(consumer: Any, item: Any) -> None:
    """Hand an item to the consumer from ``capture/loop_hooks.py``, in place of a ``yield``."""
    if isinstance(consumer, list):
        consumer.append(item)
    else:
        consumer["total"] = consumer["total"] + item


def tuple_(items: Any, /) -> tuple[Any, ...]:
    return (*list_(items),)


def joined(first: Any, second: Any) -> list[Any]:
    found = list_(first)
    extend(found, second)
    return found


def repeated(items: Any, count: int) -> list[Any]:
    found = []
    for _ in range(count):
        for item in items:
            found.append(item)
    return found


def items_at(items: Any, positions: range) -> list[Any]:
    return [items[i] for i in positions]


def itself(x: Any) -> Any:
    return x


def dict_of(pairs: Any, more: dict[str, Any]) -> dict[Any, Any]:
    return {**{key: value for key, value in pairs}, **more}


def setdefault(mapping: Any, key: Any, default: Any) -> Any:
    if key not in mapping:
        mapping[key] = default
    return mapping[key]


def python_numbers(array: Any) -> list[Any]:
    return [x.item() for x in array]


def contains(items: Any, wanted: Any) -> bool:
    for item in items:
        if item == wanted:
            return True
    return False


def fsum(items: Any, /) -> float:
    total = error = 0.0
    for item in items:
        term = float(item)
        new = total + term
        rounded = new - total
        error += (total - (new - rounded)) + (term - rounded)
        total = new
    if not math.isfinite(total):
        raise OverflowError
    return total + error


def prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def dist(p: Any, q: Any, /) -> float:
    total = 0.0
    for a, b in zip(p, q, strict=True):
        total = math.hypot(total, a - b)
    return total


def isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return bool(a == b or abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol) < math.inf)


def extremum(is_max: bool, items: Any, key: Any = None, default: Any = NOTHING) -> Any:
    rest = iter(items)
    best: Any = next(rest, NOTHING)
    if best is NOTHING:
        if default is NOTHING:
            raise ValueError
        return default
    if key is None:
        for item in rest:
            best = max(best, item) if is_max else min(best, item)
        return best
    score = key(best)
    for item in rest:
        other = key(item)
        if other > score if is_max else other < score:
            best, score = item, other
    return best


def divmod_(x: Any, y: Any, /) -> tuple[Any, Any]:
    return x // y, x % y


def round_(number: Any, ndigits: Any) -> Any:
    """Round to decimals. Near a half, leave it to Python, which rounds the exact decimal value."""
    if not isinstance(number, float) or not isinstance(ndigits, int) or not 0 <= ndigits <= 15:
        raise ValueError
    scaled = number * 10.0**ndigits
    if not (abs(scaled) < 1e12 and abs(scaled - np.rint(scaled)) < 0.499):
        raise ValueError
    rounded = np.rint(scaled) / 10.0**ndigits
    return rounded if isinstance(number, np.floating) else float(rounded)


def fromiter(items: Any, dtype: Any) -> Any:
    return np.array(list_(items), dtype)


def _snapshot(items: Any) -> Any:
    return items if isinstance(items, (range, tuple)) else list(items)


def product(*factors: Any, repeat: int = 1) -> Iterator[Any]:
    pools = [_snapshot(factor) for factor in factors] * repeat
    if len(pools) == 2:
        return ((p, q) for p in pools[0] for q in pools[1])
    first, second, third = pools
    return ((p, q, r) for p in first for q in second for r in third)


def combinations(items: Any, r: int) -> Iterator[Any]:
    if r != 2:
        raise ValueError
    items = _snapshot(items)
    return ((items[i], items[j]) for i in range(len(items)) for j in range(i + 1, len(items)))


def ndindex(*shape: Any) -> Iterator[Any]:
    lengths = shape[0] if isinstance(shape[0], tuple) else shape
    return product(*[range(n) for n in lengths])


def bisect_right(items: Any, x: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if x < items[middle]:
            high = middle
        else:
            low = middle + 1
    return low


def bisect_left(items: Any, x: Any) -> int:
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if items[middle] < x:
            low = middle + 1
        else:
            high = middle
    return low


def precedes(first: Any, second: Any) -> Any:
    for p, q in zip(first, second, strict=False):
        if p != q:
            return p < q
    return len(first) < len(second)


def _sift_down(heap: list[Any], position: int, item: Any) -> None:
    while position > 0 and item < heap[(position - 1) >> 1]:
        heap[position] = heap[(position - 1) >> 1]
        position = (position - 1) >> 1
    heap[position] = item


def heappush(heap: list[Any], item: Any, /) -> None:
    heap.append(item)
    _sift_down(heap, len(heap) - 1, item)


def heappop(heap: list[Any], /) -> Any:
    last = heap.pop()
    if not heap:
        return last
    least, position = heap[0], 0
    while (child := 2 * position + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[position] = heap[child]
        position = child
    _sift_down(heap, position, last)
    return least


def sorted_(items: Any, /) -> list[Any]:
    """Sort by insertion, which suits only a short list of numbers that are not NaN."""
    found = list_(items)
    if len(found) > 64:
        raise ValueError
    for i in range(len(found)):
        item, position = found[i], i
        if math.isnan(item):
            raise ValueError
        while position > 0 and item < found[position - 1]:
            found[position] = found[position - 1]
            position -= 1
        found[position] = item
    return found


def normal(rng: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    if np.any(scale < 0):
        raise ValueError
    return _like_a_draw(
        loc + scale * rng.standard_normal(_size(size, loc, scale)), size, loc, scale
    )


def lognormal(rng: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _like_a_draw(np.exp(normal(rng, mean, sigma, size)), size, mean, sigma)


def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    if np.any(high < low):
        raise ValueError
    return _like_a_draw(low + (high - low) * rng.random(_size(size, low, high)), size, low, high)


def exponential(rng: Any, scale: Any = 1.0, size: Any = None) -> Any:
    if np.any(scale < 0):
        raise ValueError
    return _like_a_draw(scale * rng.standard_exponential(_size(size, scale, 0)), size, scale, 0)


def _size(size: Any, first: Any, second: Any) -> Any:
    return np.shape(first + second) or None if size is None else size


def _like_a_draw(x: Any, size: Any, first: Any, second: Any) -> Any:
    """Return a single draw as a Python float, as NumPy's generators do."""
    return float(x) if size is None and not np.shape(first + second) else x


def gauss(rng: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + rng.gauss() * sigma


def expovariate(rng: Any, lambd: Any = 1.0) -> Any:
    return -math.log(1.0 - rng.random()) / lambd


def plain_uniform(rng: Any, a: Any, b: Any) -> Any:
    return a + (b - a) * rng.random()

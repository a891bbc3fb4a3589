"""The loops of ``itertools`` and of some built-ins, written in Python so that they can compile.

Capture runs them with hooks in place of the originals, on long inputs. The loop compiler reads
them wherever a loop calls an original.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

ENDLESS = 1 << 61  # The end of a range that stands for an endless count.


class NOTHING:
    """Stands for an argument or an item that is not there."""


def list_(items: Any = (), /) -> list[Any]:
    found = []
    for item in items:
        found.append(item)
    return found


def sum_(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def any_(items: Any, /) -> bool:
    for item in items:
        if item:
            return True
    return False


def all_(items: Any, /) -> bool:
    for item in items:
        if not item:
            return False
    return True


def reduce(function: Callable[[Any, Any], Any], items: Any, total: Any = NOTHING, /) -> Any:
    rest = iter(items)
    if total is NOTHING and (total := next(rest, NOTHING)) is NOTHING:
        raise TypeError("reduce() of empty iterable with no initial value")
    for item in rest:
        total = function(total, item)
    return total


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    rest = iter(iterable)
    total = next(rest, NOTHING) if initial is None else initial
    if total is not NOTHING:
        yield total
        for item in rest:
            total = total + item if func is None else func(total, item)
            yield total


def filter_(test: Any, items: Any, /) -> Iterator[Any]:
    for item in items:
        if item if test is None else test(item):
            yield item


def takewhile(test: Any, items: Any, /) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


def starmap(function: Any, items: Any, /) -> Iterator[Any]:
    for item in items:
        yield function(*item)


def chain(*iterables: Any) -> Iterator[Any]:
    for items in iterables:
        for item in items:  # noqa: UP028 - the compiler does not read yield from.
            yield item


def islice(items: Any, first: Any, stop: Any = NOTHING, step: Any = None, /) -> Iterator[Any]:
    start, stop = (0, first) if stop is NOTHING else (first or 0, stop)
    stop, step = ENDLESS if stop is None else stop, 1 if step is None else step
    if min(start, stop, step - 1) < 0:
        raise ValueError
    if not start and step == 1:
        for _, item in zip(range(stop), items, strict=False):
            yield item
    else:
        for i, item in zip(range(max(start, stop)), items, strict=False):
            if i >= start and not (i - start) % step:
                yield item


def enumerate_(iterable: Any, start: int = 0) -> Iterator[Any]:
    for item in iterable:
        yield start, item
        start += 1


def pairwise(items: Any, /) -> Iterator[Any]:
    rest = iter(items)
    previous = next(rest, NOTHING)
    for item in rest:
        yield previous, item
        previous = item


def count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start = start + step


def repeat(object: Any, times: int = ENDLESS) -> Iterator[Any]:  # noqa: A002
    for _ in range(times):
        yield object


def cycle(items: Any, /) -> Iterator[Any]:
    seen = []
    for item in items:
        seen.append(item)
        yield item
    for i in range(ENDLESS if seen else 0):
        yield seen[i % len(seen)]

"""Replaces C iterators, whose state is hidden, by ones that a compiled loop can take over."""

from __future__ import annotations

import functools
import itertools
import sys
from types import GeneratorType, MethodType
from typing import Any

import numpy as np

from npgrad.capture import pandas_items, python_loops
from npgrad.capture.call_hooks import CHOOSERS, callee, choose_for
from npgrad.capture.context import context
from npgrad.capture.entered_functions import with_hooks_for_caller
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.iterator_state import runs_code
from npgrad.capture.loop_hooks import is_long_input

# These iterators read nothing after they are created, so their items can be listed in advance.
_COMBINATIONS = (
    itertools.product,
    itertools.combinations,
    itertools.permutations,
    itertools.combinations_with_replacement,
    np.ndindex,
)
_MAX_LISTED = 1 << 18
_NONE, _FIRST, _SECOND, _ALL = slice(0), slice(1), slice(1, 2), slice(None)
# By the id of each original: the same loop in Python, and which arguments are iterables.
_LOOPS = {
    id(enumerate): (python_loops.enumerate_, _FIRST),
    id(filter): (python_loops.filter_, _SECOND),
    id(itertools.accumulate): (python_loops.accumulate, _FIRST),
    id(itertools.chain): (python_loops.chain, _ALL),
    id(itertools.count): (python_loops.count, _NONE),
    id(itertools.cycle): (python_loops.cycle, _NONE),
    id(itertools.islice): (python_loops.islice, _FIRST),
    id(itertools.pairwise): (python_loops.pairwise, _FIRST),
    id(itertools.repeat): (python_loops.repeat, _NONE),
    id(itertools.starmap): (python_loops.starmap, _SECOND),
    id(itertools.takewhile): (python_loops.takewhile, _SECOND),
}
# These are also replaced in calls like ``list(islice(...))``.
WORTH_CONSUMING = frozenset({"accumulate", "islice", "starmap"})


def loop_iterable(obj: Any) -> Any:
    """Prepare the iterable of a ``for``."""
    return pandas_items.steppable(iterable(obj))


def loop_iterable_from_call(obj: Any) -> Any:
    """Prepare the iterable of a ``for`` that comes from a call, and so may have no other user."""
    if (
        type(obj) not in _COMBINATIONS
        or sys.getrefcount(obj) > _UNSHARED_REFERENCES
        or not context.compiles_loops
    ):
        return loop_iterable(obj)
    first = list(itertools.islice(obj, _MAX_LISTED))
    return first if len(first) < _MAX_LISTED else itertools.chain(first, obj)


def _references(obj: Any) -> int:
    return sys.getrefcount(obj)


_UNSHARED_REFERENCES = _references(object())


def callee_in_iterable(f: Any, *args: Any) -> Any:
    """Return what to call in place of ``f`` in the expression that a ``for`` iterates over."""
    chosen = callee(f, *args)
    if type(f) is MethodType:
        return pandas_items.choose(f) if chosen is f else chosen
    if (f is zip or f is enumerate) and any(map(pandas_items.is_steppable, args)):
        return lambda *args, **kwargs: chosen(*map(pandas_items.steppable, args), **kwargs)
    if id(f) not in _LOOPS or (f is enumerate and not any(map(runs_code, args))):
        return chosen
    if f is itertools.cycle and not any(type(x) in (list, tuple, np.ndarray) for x in args):
        return chosen
    return _in_python(f, args, chosen)


def callee_in_argument(f: Any, consumer: Any, *args: Any) -> Any:
    """Return what to call in place of ``f``, whose result is the only argument of ``consumer``.

    The C implementation is kept unless it would spend its time in the user's Python code.
    """
    chosen = callee(f, *args)
    if id(f) in _LOOPS and any(consumer is x for x in (list, tuple, sum, sorted, min, max)):
        if any(callable(x) or type(x) is GeneratorType for x in args):
            return _in_python(f, args, chosen)
    return chosen


def _in_python(f: Any, args: tuple[Any, ...], chosen: Any) -> Any:
    loop, iterables = _LOOPS[id(f)]

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        original = chosen(*args, **kwargs)  # This raises for bad arguments, and consumes no item.
        counts = (*args[1:], *kwargs.values()) if f in (enumerate, itertools.islice) else ()
        if any(type(x) is not int and x is not None for x in counts):
            return original
        given = list(args)
        if f is not itertools.chain:
            given[iterables] = [iter(iterable(x)) for x in args[iterables]]
        return with_hooks_for_caller(loop)(*given, **kwargs)

    is_long = context.compiles_loops if iterables is _NONE else is_long_input(args[iterables])
    return stand_in if is_long else chosen


_reduce_in_c = CHOOSERS[id(functools.reduce)]


@choose_for(functools.reduce)
def _reduce(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        chosen = _reduce_in_c(f, args) if kwargs else with_hooks_for_caller(python_loops.reduce)
        return chosen(*args, **kwargs)

    return stand_in if len(args) in (2, 3) and is_long_input(args[1:2]) else _reduce_in_c(f, args)

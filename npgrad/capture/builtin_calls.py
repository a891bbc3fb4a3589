"""Replacements for functions that inspect a value, look at their caller or call user code."""

from __future__ import annotations
import __future__

import builtins
import functools
import operator
import sys
import threading
import warnings
from collections import deque
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from npgrad.capture import (
    attribute_hooks,
    dict_keys,
    nan_backstop,
    numpy_calls,
    subclass_methods,
)
from npgrad.capture.array_likes import as_number, as_numbers, is_subclass_instance, plain_type
from npgrad.capture.call_hooks import call, choose_compiled, choose_for, entered_from_any_thread
from npgrad.capture.comparisons import is_true
from npgrad.capture.context import context
from npgrad.capture.entered_functions import (
    entered_method,
    is_called_by_a_library,
    is_entered,
    rewritten,
    special_method,
    with_hooks,
)
from npgrad.capture.hook_support import BUILT_IN, hand_over
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.known_callees import is_users_iterable
from npgrad.capture.numpy_calls import as_text, call_with_shadows
from npgrad.capture.object_contents import MISSING
from npgrad.capture.shadow_buffers import (
    INERT,
    SHADOWED,
    any_may_be_tracked,
    guard_inputs,
    may_be_tracked,
    refused,
    resolve,
)
from npgrad.capture.vectorize import call_vectorized
from npgrad.core.adapters import StandIn
from npgrad.core.operands import as_array
from npgrad.core.storage import Link, link_of
from npgrad.core.values import (
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Value,
    plain_example,
    raw,
    wrap,
)
from npgrad.errors import LIBRARY_FOLDERS
from npgrad.numpy_api.protocols import call_function


@choose_for(id, operator.is_, operator.is_not)
def _by_identity(f: Any, args: tuple[Any, ...]) -> Any:
    if context.trace is not None:
        for x in args:
            context.trace.note_identity(x)
    return f


@choose_for(super, locals, vars, dir, callable, functools.partial)
def _unchanged(f: Any, args: tuple[Any, ...]) -> Any:
    return f


@choose_for(hasattr)
def _hasattr(f: Any, args: tuple[Any, ...]) -> Any:
    if args and isinstance(args[0], Value) and type(args[0]._raw) in PYTHON_NUMBERS:
        return lambda x, name: hasattr(x._raw, name)
    if len(args) == 2 and type(args[0]) is not np.ndarray:
        return lambda obj, name: call(getattr, obj, name, MISSING) is not MISSING
    return f


@choose_for(range, slice)
def _of_integers(f: Any, args: tuple[Any, ...]) -> Any:
    guard_inputs(args)
    return f


@choose_for(dict)
def _dict(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        guard_inputs(args)  # Its rows are read. Keyword arguments are only stored.
        return f(*args, **kwargs)

    if args and entered_method(args[0], "__getitem__") and hasattr(args[0], "keys"):
        return lambda mapping, /, **kwargs: f(with_hooks(_items)(mapping), **kwargs)
    if args and (
        len(args) == 1
        and type(args[0]) in (list, tuple, zip, GeneratorType)
        or is_users_iterable(args[0])
    ):
        return lambda *given, **kwargs: f(*map(dict_keys.pairs, given), **kwargs)
    return stand_in if args and isinstance(args[0], np.ndarray) else f


def _items(mapping: Any) -> list[tuple[Any, Any]]:
    if isinstance(mapping, dict) and type(mapping).__iter__ is dict.__iter__:
        return list(dict.items(mapping))  # Python bypasses the methods of such a subclass.
    items = []
    for key in mapping.keys():
        items.append((key, mapping[key]))
    return items


@choose_for(len)
def _len(f: Any, args: tuple[Any, ...]) -> Any:
    if (trace := context.trace) and len(args) == 1 and isinstance(args[0], Value):
        if getattr(raw(args[0]), "ndim", 0):
            return lambda x: trace.read_shape(x, sys._getframe(1).f_code)[0]
    if (SHADOWED or context.trace) and len(args) == 1 and type(args[0]) not in BUILT_IN:
        if method := entered_method(args[0], "__len__"):
            return lambda x: operator.index(call(method, x))
    return f


@choose_for(memoryview)
def _memoryview(f: Any, args: tuple[Any, ...]) -> Any:
    return choose_compiled(f, args)


@choose_for(isinstance)
def _isinstance(f: Any, args: tuple[Any, ...]) -> Any:
    if context.trace is not None and len(args) == 2:
        context.trace.observer.tests_class(type(args[0]), args[1])
    if args and isinstance(args[0], Value):
        return lambda x, kinds: isinstance(plain_example(x), kinds) or isinstance(x, kinds)
    if args and isinstance(args[0], StandIn):
        return lambda x, kinds: isinstance(x._example(), kinds)
    return f


@choose_for(issubclass)
def _issubclass(f: Any, args: tuple[Any, ...]) -> Any:
    if context.trace is not None and len(args) == 2 and isinstance(args[0], type):
        context.trace.observer.tests_class(*args)
    return f


@choose_for(type)
def _type(f: Any, args: tuple[Any, ...]) -> Any:
    return plain_type if len(args) == 1 and isinstance(args[0], Value | StandIn) else f


@choose_for(getattr)
def _getattr(f: Any, args: tuple[Any, ...]) -> Any:
    def get(obj: Any, name: str, *default: Any) -> Any:
        try:
            return getattr(attribute_hooks.load_attribute(obj, name), name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    return get if len(args) in (2, 3) and type(args[1]) is str else f


@choose_for(delattr)
def _delattr(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 2 and type(args[1]) is str:
        attribute_hooks.delete_attribute(*args)
    return f


@choose_for(setattr)
def _setattr(f: Any, args: tuple[Any, ...]) -> Any:
    def set_(obj: Any, name: str, value: Any) -> None:
        obj, value = attribute_hooks.store_attribute(value, obj, name)
        setattr(obj, name, value)

    return set_ if len(args) == 3 and type(args[1]) is str else f


@choose_for(print, str, repr, format)
def _text(f: Any, args: tuple[Any, ...]) -> Any:
    if f is print:
        return (lambda *a, **k: f(*as_text(a), **k)) if any_may_be_tracked(args) else f
    is_plain = all(type(arg) in INERT for arg in args)
    return f if is_plain else functools.partial(numpy_calls.formatted, f)


@choose_for(globals)
def _globals(f: Any, args: tuple[Any, ...]) -> Any:
    if context.trace is not None and not is_called_by_a_library():
        context.trace.observer.reads_globals(_caller()[0].f_globals)
    return f


_CONVERSIONS = {
    abs: "__abs__", round: "__round__", float: "__float__", complex: "__complex__", int: "__int__",
    bool: "__bool__",
}  # fmt: skip


@choose_for(*_CONVERSIONS)
def _conversion(f: Any, args: tuple[Any, ...]) -> Any:
    if not args or (type(args[0]) in SCALAR_TYPES and f is not complex):
        return f
    method = special_method(type(args[0]), _CONVERSIONS[f])
    if is_entered(method) and f is round:
        return functools.partial(_round, method)
    if is_entered(method) and len(args) == 1:
        return with_hooks(method) if f is abs else functools.partial(_convert, f, method)
    if f is bool and len(args) == 1:
        return is_true
    if not any_may_be_tracked(args):
        return f
    if f is abs and is_subclass_instance(args[0]):
        return functools.partial(subclass_methods.call_method, "__abs__")
    if is_subclass_instance(args[0]):
        return lambda x, *rest: call(f, as_numbers(x), *rest)
    if f in (float, complex):
        return lambda *a, **k: call_function(f, tuple(map(as_number, a)), resolve(k))
    return functools.partial(call_with_shadows, f)


def _round(method: Any, /, number: Any, ndigits: Any = None) -> Any:
    return call(method, number) if ndigits is None else call(method, number, ndigits)


def _convert(f: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return f(*args, **kwargs)
    result = call(method, *args)
    if type(result) is f or isinstance(result, Value):
        return result
    # Python itself converts or refuses a result of another type.
    return f(type(type(args[0]).__name__, (), {_CONVERSIONS[f]: lambda self: result})())


def _caller(level: int = 1) -> tuple[FrameType, int]:
    """Return the frame ``level`` calls up, not counting npgrad's, and its real distance."""
    frame, depth = sys._getframe(1), 0
    while level and frame.f_back is not None:
        frame, depth = frame.f_back, depth + 1
        level -= not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0])
    return frame, depth + level


@choose_for(warnings.warn)
def _warn(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(message: Any, category: Any = None, stacklevel: int = 1, *a: Any, **k: Any) -> Any:
        return f(as_text(message), category, _caller(max(stacklevel, 1))[1] + 1, *a, **k)

    return stand_in


@choose_for(sys._getframe)
def _getframe(f: Any, args: tuple[Any, ...]) -> Any:
    return (lambda depth: f(_caller(max(depth, 0) + 1)[1])) if len(args) == 1 else f


@choose_for(eval, exec)
def _evaluate(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(source: Any, /, globals: Any = None, locals: Any = None, **kwargs: Any) -> Any:
        caller = _caller()[0]
        if isinstance(source, str | bytes):
            text = source.lstrip() if f is eval else source
            flags = caller.f_code.co_flags & __future__.annotations.compiler_flag
            source = compile(text, "<string>", f.__name__, flags, dont_inherit=True)
        if globals is None:
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        # Any other namespace was made by the function itself, or is watched already.
        if context.trace is not None and type(source) is CodeType and globals is caller.f_globals:
            context.trace.observer.evaluates(source, globals)
        return f(
            rewritten(source) if type(source) is CodeType else source, globals, locals, **kwargs
        )

    return stand_in


@choose_for(builtins.__build_class__)
def _build_class(f: Any, args: tuple[Any, ...]) -> Any:
    if not args or type(args[0]) is not FunctionType:
        return f
    # Only a body that closes over values is likely to meet tracked ones.
    needs_hooks = args[0].__closure__ or context.trace is not None
    return (lambda body, /, *a, **k: f(with_hooks(body), *a, **k)) if needs_hooks else f


@choose_for(threading.Thread.start)
def _start(f: Any, args: tuple[Any, ...]) -> Any:
    if context.capture is not None:
        context.capture.borrowed.stop()
    return f


@choose_for(ThreadPoolExecutor.submit, Executor.map)
def _in_a_thread(f: Any, args: tuple[Any, ...]) -> Any:
    """Run the work that is handed to a thread pool as part of the same captured call."""
    if not isinstance(args[0], ThreadPoolExecutor):
        hand_over(*args)
        nan_backstop.refuse_hidden_buffers(f, args[1:])
        return f

    def stand_in(pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = map(iterable, args) if f is Executor.map else args
        return f(pool, entered_from_any_thread(fn), *arguments, **kwargs)

    return stand_in


@choose_for(np.vectorize.__call__)
def _vectorize(f: Any, args: tuple[Any, ...]) -> Any:
    return call_vectorized if callable(getattr(args[0], "pyfunc", None)) else f


@choose_for(as_strided)
def _as_strided(f: Any, args: tuple[Any, ...]) -> Any:
    """Give the view of an ``Array`` a handle. A plain buffer's view is found by its address."""

    def stand_in(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = as_array(x)
        view = f(x._raw, *args, **kwargs)
        if not view.size:
            return view
        link = link_of(x)
        root = link.storage.data
        (low, high), (first, last) = byte_bounds(root), byte_bounds(view)
        dense = high - low == root.nbytes
        if not dense or first < low or last > high or any(n % root.itemsize for n in view.strides):
            raise refused(
                "as_strided was given an array that is being differentiated, but the view does not "
                "consist of whole elements of one contiguous array. Make the array contiguous, use "
                "strides that are multiples of its itemsize and stay inside it, or use "
                "np.lib.stride_tricks.sliding_window_view."
            )
        handle = wrap(view)
        handle._link = Link(link.storage, link.detached)
        handle._link.version = -1  # It gets its nodes when it is first read.
        return handle

    return stand_in if args and isinstance(args[0], Value) else f


# The position and the name of the argument that is a callback or a list of callbacks.
_CALLBACKS = {
    np.apply_along_axis: (0, "func1d"), np.apply_over_axes: (0, "func"),
    np.piecewise: (2, "funclist"), np.pad: (2, "mode"), np.fromfunction: (0, "function"),
}  # fmt: skip
# NumPy's own code for these puts what the callback returns into a plain array.
_STORE_RESULTS = (np.apply_along_axis, np.piecewise)


class _Tracked(Exception):
    """A callback has given a tracked result to NumPy's own code, which would lose it."""


@choose_for(*_CALLBACKS)
def _calls_back(f: Any, args: tuple[Any, ...]) -> Any:
    """Use NumPy's own code until a value is tracked, since the rules handle only numeric arrays."""
    if not any(map(_is_callback, args)):
        return numpy_calls.choose_function(f, args)
    by_rule = f is not np.fromfunction and any_may_be_tracked(args)
    results: deque[Any] = deque()

    def record(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _resolved(function, *args, **kwargs)
        if may_be_tracked(result):
            results.append(result)
            raise _Tracked
        # The callback may reuse its buffer.
        results.append(result.copy() if type(result) in (np.ndarray, list) else result)
        return result

    def replay(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return results.popleft() if results else _resolved(function, *args, **kwargs)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        def run(function: Any, through: Any) -> Any:
            position, name = _CALLBACKS[f]
            given = [_callback(x, through) if i == position else x for i, x in enumerate(args)]
            named = {key: _callback(x, through) if key == name else x for key, x in kwargs.items()}
            return function(*given, **named)

        if not by_rule:
            with suppress(_Tracked):
                return run(f, record if f in _STORE_RESULTS else _resolved)
        # The rule calls back in the same order, so no call has to be made twice.
        return run(functools.partial(numpy_calls.call_function, f), replay)

    return stand_in


def _is_callback(arg: Any) -> bool:
    return callable(arg) or (type(arg) in (list, tuple) and any(map(callable, arg)))


def _resolved(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return resolve(call(function, *args, **kwargs))


def _callback(arg: Any, through: Any) -> Any:
    if type(arg) in (list, tuple):
        return [_callback(item, through) for item in arg]
    return functools.partial(through, arg) if callable(arg) else arg

"""The hook on calls, which decides what to call in place of each callee.

A *chooser* makes that decision for one callee or one type of callee. It gets the callee and the
values of all its arguments, keywords included, and returns what to call with those arguments.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from npgrad.capture import (
    cache_keys,
    known_callees,
    nan_backstop,
    numba_calls,
    numpy_calls,
    overrides,
    stamps,
    subclass_methods,
)
from npgrad.capture.array_likes import is_subclass_instance, other_arrays
from npgrad.capture.context import context
from npgrad.capture.entered_functions import (
    bound,
    calling_frame,
    is_entered,
    is_installed,
    owner,
    owner_of_module,
    special_method,
    with_hooks,
)
from npgrad.capture.opaque_calls import call_compiled, copy_borrowed
from npgrad.capture.shadow_buffers import (
    INERT,
    SHADOWED,
    any_may_be_tracked,
    guard_inputs,
    may_be_tracked,
    resolve,
)
from npgrad.core import registry
from npgrad.core.adapters import StandIn, container_adapter, has_adapter, settings_of_constants
from npgrad.core.values import Value, is_array, is_differentiated, raw, wrap

ndarray = np.ndarray
Chooser = Callable[[Any, tuple[Any, ...]], Any]

CHOOSERS: dict[int, Chooser] = {}  # For particular callees, by id.
COMPARING_METHODS: dict[str, Chooser] = {}  # For methods of sequences; ``comparisons`` fills it.
KEYED_METHODS: dict[str, Chooser] = {}  # For methods of dicts and sets; ``dict_keys`` fills it.
REPLACED: set[int] = set()  # The ids of the functions that a registered primitive replaces.
_kept_alive: list[Any] = []
# Packages of the standard library, by what they do with their arguments.
_TEXT = {"logging", "json", "pprint", "warnings", "_warnings", "csv", "_csv"}
_CALLS_BACK = {"threading", "itertools", "re", "_contextvars"}
_SERIALISE = {"pickle", "_pickle", "marshal"}
_READ_MEMORY = {"_struct", "binascii"}
_READ_BYTES = {"builtins", "_io", "io", "posix", "nt", "array", "_socket", "mmap", *_READ_MEMORY}
_ONLY_STORE = {"dataclasses", "typing"}
_ANY_NUMBER = {"builtins", "_operator", *_ONLY_STORE}


def choose_for(*callees: Any) -> Callable[[Chooser], Chooser]:
    """Register a chooser for these callees."""

    def decorate(chooser: Chooser) -> Chooser:
        _kept_alive.extend(callees)
        CHOOSERS.update({id(f): chooser for f in callees})
        return chooser

    return decorate


def replace_callee(f: Any, replacement: Any) -> None:
    """Have captured code call ``replacement`` in place of ``f``, if an argument may be tracked."""

    def chosen(args: tuple[Any, ...]) -> Any:
        if isinstance(f, np.ufunc | overrides.DISPATCHED) and other_arrays(args):
            return choose_by_type(f, args)  # The operands' own methods come first.
        return replacement if any_may_be_tracked(args) else choose_compiled(f, args)

    REPLACED.add(id(getattr(f, "__func__", f)))
    if type(f) is not MethodType:
        choose_for(f)(lambda f, args: chosen(args))
        return
    # Each lookup makes a new bound method, so recognise it by its function and its object.
    others = CHOOSERS.get(id(f.__func__)) or choose_by_type

    @choose_for(f.__func__)
    def choose(function: Any, args: tuple[Any, ...]) -> Any:
        if args and args[0] is f.__self__ and any_may_be_tracked(args[1:]):
            return lambda this, /, *args, **kwargs: replacement(*args, **kwargs)
        return others(function, args)


def callee(f: Any, *args: Any) -> Any:
    """Return what to call in place of ``f``. ``args`` includes the values of keyword arguments."""
    if context.trace is not None:
        if (stamp := stamps.stamped(f)) is not None:
            return stamp
        context.trace.observer.calls(f, args)
        if f is np.empty or f is np.empty_like:
            return functools.partial(_cleared, choose_by_type(f, args))
    return (CHOOSERS.get(id(f)) or BY_TYPE.get(type(f), _other))(f, args)


def _cleared(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Create an array and zero it, since arbitrary contents would make two traces differ."""
    made = make(*args, **kwargs)
    if type(raw(made)) is ndarray and made.dtype.kind in "fibcu":
        raw(made).fill(0)
    return made


def choose_by_type(f: Any, args: tuple[Any, ...]) -> Any:
    """Return what to call in place of ``f``, ignoring any chooser registered for ``f`` itself."""
    return BY_TYPE.get(type(f), _other)(f, args)


def callee_of_star(f: Any, args: Any, kwargs: Any = None) -> Any:
    """Return what to call in place of ``f`` in a call with ``*args`` or ``**kwargs``."""
    if type(args) is not tuple:
        return f  # Python is about to raise, since it cannot unpack the argument.
    return callee(f, *args, *kwargs.values()) if kwargs else callee(f, *args)


def call(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``f`` as captured code would."""
    return callee(f, *args, *kwargs.values())(*args, **kwargs)


def entered(f: Any) -> Any:
    """Wrap a callback so that it runs under capture, whoever calls it."""
    return functools.partial(call, f) if callable(f) else f


def entered_from_any_thread(f: Any) -> Any:
    """Wrap a callback so that it runs in the current captured call, even on another thread.

    Its result is resolved, since code without hooks may compare it.
    """
    callers = context.save()

    def callback(*args: Any, **kwargs: Any) -> Any:
        before = context.save()
        try:
            context.restore(callers)
            return resolve(call(f, *args, **kwargs), depth=0)
        finally:
            context.restore(before)

    return callback


def _needs_hooks(args: tuple[Any, ...]) -> bool:
    """Return whether an argument is a callback that could read NaN from a shadowed buffer."""
    return bool(SHADOWED) and context.capture is not None and any(map(_is_users_function, args))


def _is_users_function(arg: Any) -> bool:
    function = arg.__func__ if type(arg) is MethodType else arg
    return type(function) is FunctionType and owner(function) == "entered"


def _with_entered_callbacks(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    def enter(arg: Any) -> Any:
        return entered_from_any_thread(arg) if _is_users_function(arg) else arg

    return call(f, *map(enter, args), **{name: enter(arg) for name, arg in kwargs.items()})


def _by_rule(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a function that has a rule but that NumPy's protocols do not dispatch."""
    if registry.entries[f].calls_back or (f in registry.hiding and registry.hiding[f](args)):
        return registry.handlers[f]
    if args and f in registry.attributes:
        attributes = tuple(call(getattr, args[0], name) for name in registry.attributes[f])
        if any_may_be_tracked((*args, *attributes)):
            return functools.partial(numpy_calls.call_function, f, attributes=attributes)
    elif any_may_be_tracked(args):
        return functools.partial(numpy_calls.call_function, f)
    copy_borrowed(args)
    if SHADOWED and type(f) is FunctionType and nan_backstop.hides_buffer(args):
        return with_hooks(f)
    return f


def _sees_only_plain_data(f: Any, args: tuple[Any, ...]) -> bool:
    # A closure reads more than its arguments, and a comprehension's iterator is not among them.
    if f.__closure__ or f.__code__.co_name.startswith("<"):
        return False
    if context.trace is not None and known_callees.may_draw(f):
        return False
    return all(
        type(arg) in INERT or (type(arg) is ndarray and not may_be_tracked(arg)) for arg in args
    )


def _closes_over_data(f: Any) -> bool:
    return bool(f.__closure__) and f.__code__.co_freevars != ("__class__",)


def _function(f: Any, args: tuple[Any, ...]) -> Any:
    whose = owner(f)
    if whose == "entered" and f not in registry.handlers:
        settings = settings_of_constants(args, INERT)
        if settings is None or _closes_over_data(f) or not is_installed(f.__code__):
            return with_hooks(f)
        if context.trace is not None:
            context.trace.observer.depends_on(f"the settings of {f.__module__}", settings)
        return f
    if whose == "numerical":
        # ``owner`` loads nothing for a decorator's code that it has met before.
        registry.load_for(f.__module__)
    if f in registry.handlers and (f not in registry.conditions or registry.conditions[f](args)):
        return _by_rule(f, args)
    if whose == "numerical":
        if context.capture is not None and f.__module__ == "numpy.ctypeslib":
            context.capture.borrowed.stop()  # Writes through a pointer cannot be seen.
        if _sees_only_plain_data(f, args):
            copy_borrowed(args)
            return f
        return with_hooks(f)
    if whose == "core":
        plain_array = ndarray in map(type, args)  # It may be shadowed, or be passed as out=.
        return functools.partial(numpy_calls.call_with_shadows, f) if SHADOWED or plain_array else f
    module = f.__globals__.get("__name__")
    return _standard(f, args, module) if whose == "standard" else choose_compiled(f, args)


def _is_called_by_an_adapted_package() -> bool:
    return has_adapter(str(calling_frame().f_globals.get("__name__")).partition(".")[0])


def _method(f: Any, args: tuple[Any, ...]) -> Any:
    this = f.__self__
    if isinstance(this, Value | StandIn):
        if f.__name__ == "__array__":
            return functools.partial(numpy_calls.array_method, this)
        if isinstance(this, StandIn):
            return f
        if f.__name__ == "__array_namespace__" and _is_called_by_an_adapted_package():
            return lambda **options: np  # The package passes keywords that only NumPy accepts.
        if f.__name__ == "tobytes" and context.capture is not None:
            return functools.partial(context.capture.cache_keys.to_bytes, this)
        if other_arrays(args) and hasattr(ndarray, name := f.__name__):
            return functools.partial(subclass_methods.call_method, name, this)
    chosen = callee(f.__func__, f.__self__, *args)
    return f if chosen is f.__func__ else MethodType(chosen, f.__self__)


def _standard(f: Any, args: tuple[Any, ...], module: Any) -> Any:
    """Choose for a callee in the standard library.

    Most of them can take an ``Array`` like any other object, since it guards its own contents.
    """
    package = module.partition(".")[0]
    if (chosen := cache_keys.check_hashes_and_seeds(call, f, args, package)) is not None:
        return chosen
    if package == "zlib" and any_may_be_tracked(args):  # It compresses the raw bytes.
        return functools.partial(call_compiled, f)
    if package == "ctypes" and any(is_array(raw(x)) and may_be_tracked(x) for x in args):
        if not isinstance(f, type | FunctionType):  # A C function, which takes only real ndarrays.
            return functools.partial(call_compiled, f)
    if package in _READ_BYTES and f is not len:
        cache_keys.refuse_key_bytes(args)
    if context.trace is not None and package not in _ANY_NUMBER and any(map(is_traced_int, args)):
        return functools.partial(with_plain_ints, f)
    if package in _SERIALISE:
        nan_backstop.refuse_hidden_buffers(f, args)
        if any_may_be_tracked(args):
            return functools.partial(call_compiled, f)
    if SHADOWED and not known_callees.is_pure_module(module):
        nan_backstop.note_hookless_code()
        if package == "multiprocessing":  # Its threads and processes have no hooks.
            nan_backstop.refuse_hidden_buffers(f, args, directly=True)
    if package == "logging" and any_may_be_tracked(args):
        logger, level = known_callees.log_call(f, args)
        if logger is not None and not logger.isEnabledFor(level):
            return f  # The logger is off, so it will not look at its arguments.
    if _needs_hooks(args) and package in _CALLS_BACK:
        return functools.partial(_with_entered_callbacks, f)
    if package in _TEXT and any_may_be_tracked(args):
        return functools.partial(_with_plain_values, f)
    copy_borrowed(args, deep=False)
    if package in _READ_MEMORY or f in (bytes, bytearray):
        if context.trace is not None and any(
            type(arg) is ndarray and may_be_tracked(arg) for arg in args
        ):
            return functools.partial(call_compiled, f)
    if package not in _ONLY_STORE:
        guard_inputs([arg for arg in args if type(arg) is not ndarray])
    if SHADOWED and any(type(arg) is ndarray and may_be_tracked(arg) for arg in args):
        return functools.partial(numpy_calls.call_with_shadows, f)
    return f


def is_traced_int(x: Any) -> bool:
    return isinstance(x, Value) and type(x._raw) is int and not is_differentiated(x)


def with_plain_ints(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call code that may insist on a real ``int``. The trace is then guarded by those values."""

    def plain(x: Any) -> Any:
        return operator.index(x) if is_traced_int(x) else x

    return call(f, *map(plain, args), **{name: plain(x) for name, x in kwargs.items()})


def _with_plain_values(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that makes text with plain values, since a number in text is a constant."""
    return f(*numpy_calls.as_text(args), **numpy_calls.as_text(kwargs))


def choose_compiled(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a callee that capture cannot enter."""
    package = known_callees.module_of(f).partition(".")[0]
    if (chosen := cache_keys.check_hashes_and_seeds(call, f, args, package)) is not None:
        return chosen
    adapter = container_adapter(package)
    if adapter is not None and (chosen := adapter.choose(f, args)) is not None:
        return chosen
    if package != "numpy":
        nan_backstop.note_hookless_code()
        if package != "scipy" and context.capture is not None and context.capture.borrowed.by_owner:
            context.capture.borrowed.settle(copy=True)  # It may write to arrays that it has kept.
        if SHADOWED and adapter is None and package != "functools":  # Those two only store objects.
            nan_backstop.refuse_hidden_buffers(f, [x for x in args if not callable(x)])
    if _needs_hooks(args):
        return functools.partial(_with_entered_callbacks, f)
    if any_may_be_tracked(args):
        if _is_hashable(f) and registry.lookup(f) is not None:
            return functools.partial(numpy_calls.call_function, f)
        return functools.partial(call_compiled, f)
    copy_borrowed(args)
    return f


def _is_hashable(f: Any) -> bool:
    """Return whether a callee can be hashed without running the user's code."""
    return type(f).__hash__ is not None and not is_entered(type(f).__hash__)


def _builtin(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a function or a bound method that is written in C."""
    this = f.__self__
    if isinstance(this, known_callees.CONTAINER_TYPES):
        return _container_method(f, this, args)
    if isinstance(this, ndarray | np.generic):
        may_tie = f.__name__ in ("all", "any") or (f.__name__ == "nonzero" and may_be_tracked(this))
        if may_tie and type(this) is ndarray and not args:
            return functools.partial(call, getattr(np, f.__name__), this)
        return numpy_calls.choose_method(f, this, args)
    if type(this) is np.ufunc:
        return numpy_calls.choose_ufunc(f, args)
    if type(this) is bytes and f.__name__ == "join" and any_may_be_tracked(args):
        return functools.partial(cache_keys.join, this)
    if type(this) is str:
        return functools.partial(numpy_calls.formatted, f) if any_may_be_tracked(args) else f
    if isinstance(this, type) and issubclass(this, dict) and f.__name__ in KEYED_METHODS:
        return KEYED_METHODS[f.__name__](f, args)
    if this is itertools.chain:  # This is from_iterable, a new object at each lookup.
        return lambda iterables: f(map(entered(iter), call(iter, iterables)))
    module = f.__module__ or (this if isinstance(this, type) else type(this)).__module__
    registry.load_for(module)
    if f in registry.handlers:
        return _by_rule(f, args)
    if not isinstance(this, type) and (unbound := special_method(type(this), f.__name__)):
        if id(unbound) in CHOOSERS or unbound in registry.handlers:
            return MethodType(callee(unbound, this, *args), this)
    return (
        _standard(f, args, module)
        if owner_of_module(module) == "standard"
        else choose_compiled(f, args)
    )


def _container_method(f: Any, container: Any, args: tuple[Any, ...]) -> Any:
    name = f.__name__
    if context.trace is not None:
        context.trace.observer.changes(container)
        if isinstance(container, set):
            guard_inputs((container, args))
    if name in COMPARING_METHODS and not isinstance(container, set):
        return COMPARING_METHODS[name](f, args)
    if name in ("append", "extend", "insert", "appendleft", "update", "setdefault"):
        if context.capture is not None and not isinstance(container, set):
            start = len(container) if type(container) is list and name != "insert" else 0
            if name == "extend" or any_may_be_tracked(args):
                context.capture.leftovers.note_container(container, start)
        if name == "extend" and len(args) == 1:
            return lambda items: f(call(iter, items))
    if name in KEYED_METHODS and isinstance(container, dict | set):
        return KEYED_METHODS[name](f, args)
    return f


def _unbound_method(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for an unbound compiled method, such as ``np.ndarray.sum``."""
    if (
        args
        and issubclass(f.__objclass__, ndarray | np.generic | float)
        and any_may_be_tracked(args)
    ):
        if is_subclass_instance(args[0]):
            return lambda this, /, *args, **kwargs: call(f.__get__(this), *args, **kwargs)
        if f.__objclass__ is float and type(args[0]) is float:  # float's methods reject an Array.
            return lambda this, *args: getattr(wrap(this), f.__name__)(*args)
        return lambda this, *args, **kwargs: call(getattr(this, f.__name__), *args, **kwargs)
    if f in registry.handlers:
        return _by_rule(f, args)
    if args and f.__objclass__ is ndarray:
        copy_borrowed(args)
    return _set_attribute if f is object.__setattr__ and len(args) == 3 else f


def _set_attribute(obj: Any, name: str, value: Any) -> None:
    """Do what ``object.__setattr__`` does, but run a setter with hooks."""
    found = special_method(type(obj), name)
    if type(found) is property and is_entered(found.fset):
        call(found.fset, obj, value)
    elif is_entered(setter := special_method(type(found), "__set__")):
        call(setter, found, obj, value)
    else:
        if context.capture is not None and may_be_tracked(value):
            context.capture.leftovers.note_attribute(obj, name)
        object.__setattr__(obj, name, value)


def _bound_slot(f: Any, args: tuple[Any, ...]) -> Any:
    if f.__name__ == "__call__" and not isinstance(f.__self__, type):
        return callee(f.__self__, *args)
    if f.__name__ == "__setattr__" and f.__objclass__ is object and len(args) == 2:
        return functools.partial(_set_attribute, f.__self__)
    return numpy_calls.choose_method(f, f.__self__, args) if isinstance(f.__self__, ndarray) else f


def _class(cls: Any, args: tuple[Any, ...]) -> Any:
    new, init = cls.__new__, special_method(cls, "__init__")
    registry.load_for(type.__getattribute__(cls, "__module__"))
    if _is_hashable(cls) and cls in registry.handlers and any_may_be_tracked(args):
        return _by_rule(cls, args)
    if is_entered(init) or is_entered(new):
        return functools.partial(_construct, cls)
    if issubclass(cls, Counter):
        guard_inputs(args)
    if (
        issubclass(cls, (*known_callees.CONTAINER_TYPES, BaseException))
        or cls.__module__ == "types"
    ):
        return cls
    whose = owner_of_module(cls.__module__)
    return (
        _standard(cls, args, cls.__module__) if whose == "standard" else choose_compiled(cls, args)
    )


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what ``type.__call__`` does, but run ``__new__`` and ``__init__`` with hooks."""
    new = cls.__new__
    obj = new(cls) if new is object.__new__ else call(new, cls, *args, **kwargs)
    if cls in type(obj).__mro__ and type(obj).__init__ is not object.__init__:
        if (result := call(bound(obj, "__init__"), *args, **kwargs)) is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return obj


def _partial(f: Any, args: tuple[Any, ...]) -> Any:
    chosen = callee(f.func, *f.args, *args, *f.keywords.values())
    return f if chosen is f.func else functools.partial(chosen, *f.args, **f.keywords)


def _attribute_getter(f: Any, args: tuple[Any, ...]) -> Any:
    names = f.__reduce__()[1]

    def get(obj: Any) -> Any:
        found = [functools.reduce(entered(getattr), name.split("."), obj) for name in names]
        return tuple(found) if len(found) > 1 else found[0]

    return get if len(args) == 1 else f


def _method_caller(f: Any, args: tuple[Any, ...]) -> Any:
    make, given = f.__reduce__()
    name, *rest = make.args if isinstance(make, functools.partial) else given
    return lambda obj: call(call(getattr, obj, name), *rest, **getattr(make, "keywords", {}))


def _other(f: Any, args: tuple[Any, ...]) -> Any:
    kind = type(f)
    method = special_method(kind, "__call__")
    if method is None:
        return f
    if isinstance(f, type) and type(method) is not FunctionType:
        return _class(f, args)
    registry.load_for(kind.__module__)
    if kind.__module__.startswith("numba") and any_may_be_tracked(args):
        if hasattr(f, "py_func"):
            return functools.partial(numba_calls.call_as_python, f)
        if kind.__name__ == "DUFunc" and len(args) == f.nin:
            return functools.partial(numba_calls.call_ufunc_as_python, call, f)
    if type(method) is FunctionType and not (_is_hashable(f) and f in registry.handlers):
        chosen = callee(method, f, *args)
        return f if chosen is method else MethodType(chosen, f)
    if isinstance(f, functools.partial):
        return _partial(f, args)
    if isinstance(f, BuiltinFunctionType):
        return _builtin(f, args)
    module = getattr(f, "__module__", None) or kind.__module__
    if module == "builtins":  # A C type that names no module, such as f2py's, reports this.
        return choose_compiled(f, args)
    return (
        _standard(f, args, module)
        if owner_of_module(module) == "standard"
        else choose_compiled(f, args)
    )


BY_TYPE: dict[type, Chooser] = {
    FunctionType: _function,
    MethodType: _method,
    BuiltinFunctionType: _builtin,
    type(np.ndarray.sum): _unbound_method,
    type(object.__setattr__): _unbound_method,
    type(object().__setattr__): _bound_slot,
    type: _class,
    functools.partial: _partial,
    staticmethod: lambda f, args: callee(f.__func__, *args),
    operator.attrgetter: _attribute_getter,
    operator.methodcaller: _method_caller,
    np.ufunc: numpy_calls.choose_ufunc,
    type(np.sum): numpy_calls.choose_function,
}

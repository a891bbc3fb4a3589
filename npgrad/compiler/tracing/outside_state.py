"""Records what a function reads besides its arguments, so that a change can be detected.

A trace treats all such values as constants, apart from the arrays that it takes as inputs, so a
replay is valid only while they stay unchanged. An *outside* object is one that existed before the
call, and was read from a global or from another outside object. Its attributes are watched one by
one, as they are read. Containers and the objects of libraries are watched whole, since compiled
code reads them without hooks.
"""

from __future__ import annotations

import array
import builtins
import ctypes
import random
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from contextvars import ContextVar
from functools import partial
from operator import attrgetter, eq, is_
from typing import Any

import numpy as np

from npgrad.capture.entered_functions import (
    global_names,
    is_library_function,
    owner_of_module,
)
from npgrad.capture.hook_support import GENERATORS
from npgrad.capture.known_callees import is_compiled_class, is_pure_module, is_python_class
from npgrad.capture.object_contents import (
    DICT_VIEWS,
    MISSING,
    WRAPPED,
    attributes_of,
    cell_value,
    for_each_class,
    module_name,
    slot_value,
    slots_of,
)
from npgrad.capture.stamps import Stamp
from npgrad.compiler.ir.guards import same_bits
from npgrad.compiler.tracing.bookkeeping import is_namespace_of_a_package, is_same_value
from npgrad.compiler.tracing.watch import Reader, Subject, Watch
from npgrad.core.adapters import ContainerAdapter, adapter_of, needs_stand_in
from npgrad.core.interfaces import is_transparent
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, Leaf, node_on
from npgrad.core.values import SCALAR_TYPES, Value, duplicate, is_array, raw

MAX_OBJECTS = 50_000
ATOMS = frozenset({*SCALAR_TYPES, str, bytes, type(None), range, type(...), types.CodeType})
_BUILT_INS = vars(builtins)  # ``eval`` adds them to any namespace.
_CONTENTS, _LAYOUT = attrgetter("cell_contents"), attrgetter("shape", "dtype", "strides")
# SciPy adds these to a sparse matrix at its first use. They follow from its indices.
_SPARSE_FLAGS = {"_has_canonical_format", "_has_sorted_indices"}
# These classes have no state that matters, apart from their instances' attributes.
_PLAIN_BASES = {
    "builtins.object", "types.SimpleNamespace", "abc.ABC", "typing.Generic", "typing.Protocol",
    "_thread._local", "argparse.Namespace", "argparse._AttributeHolder",
    "npgrad.core.pytree.Holder",
}  # fmt: skip
_CONSTANT_PACKAGES = {"logging", "sympy", "typing", "pathlib"}
# The compiled classes of these standard packages are immutable, or are watched whole.
_WATCHABLE_PACKAGES = {
    "builtins", "collections", "array", "re", "datetime", "decimal", "operator", "functools",
    "types", "struct", "weakref", "contextvars", "random", "abc", "zoneinfo",
}  # fmt: skip


def is_atom(obj: Any) -> bool:
    """Return whether an object holds nothing that has to be watched."""
    return type(obj) in ATOMS or type(obj) is types.GenericAlias or obj is _BUILT_INS


@for_each_class
def is_plain_base(cls: type) -> bool:
    """Return whether a base class gives its subclasses no code or state from a library."""
    return f"{module_name(cls)}.{cls.__name__}" in _PLAIN_BASES or is_python_class(cls)


def has_hidden_state(obj: Any) -> bool:
    """Return whether an object has state besides its attributes, as a file or a lock has."""
    kind = type(obj)
    if kind in weakref.ProxyTypes or isinstance(obj, random.SystemRandom):
        return True
    return not _is_constant(kind) and any(map(_hides_state, kind.__mro__))


@for_each_class
def _is_constant(kind: type) -> bool:
    packages = {
        module_name(base).partition(".")[0] for base in kind.__mro__ if not is_plain_base(base)
    }
    return issubclass(kind, Executor) or bool(packages & _CONSTANT_PACKAGES)


@for_each_class
def _hides_state(cls: type) -> bool:
    if is_plain_base(cls) or issubclass(cls, tuple) or cls.__name__ == "_Environ":
        return False
    if "__next__" in vars(cls) or module_name(cls).startswith(("numba.typed", "numba.exp")):
        return True
    if owner_of_module(module_name(cls)) == "standard" and is_compiled_class(cls):
        return module_name(cls).lstrip("_") not in _WATCHABLE_PACKAGES
    return not is_pure_module(module_name(cls))


def _cached_names(obj: Any) -> set[str]:
    return _SPARSE_FLAGS if hasattr(type(obj), "has_sorted_indices") else set()


def _size_without(names: set[str], attributes: Any) -> int:
    return len(attributes) - sum(map(attributes.__contains__, names))


def _random_state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    bits = getattr(generator, "bit_generator", generator)
    spawned = getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)
    with np.printoptions(threshold=sys.maxsize):
        return repr((bits.get_state() if hasattr(bits, "get_state") else bits.state, spawned))


def global_random_state() -> list[bytes]:
    """Return the state of ``np.random``'s global generator, which any library may draw from."""
    return [np.asarray(part).tobytes() for part in list(np.random.get_state())[1:]]


def _referent_attributes(ref: Any) -> Any:
    return attributes_of(ref()) or None


class OutsideState:
    """The outside objects that a call has met so far, and what was read from them."""

    def __init__(self, limit: int | None = None) -> None:
        self.obstacle: str | None = None
        self.watch = Watch()
        # The classes and namespaces of installed packages, and the dicts in them, by id.
        self.of_packages: dict[int, Any] = {}
        self._first_items: dict[int, tuple[Any, ...]] = {}  # The first contents of those dicts.
        self._limit = limit or MAX_OBJECTS
        self._known: dict[int, tuple[str, Any]] = {}
        self._in_libraries: set[int] = set()
        self._weakly_referenced: set[int] = set()
        self._generators: list[int] = []
        self._queue: deque[tuple[str, Any, bool]] = deque()
        self._lock = threading.RLock()

    def __contains__(self, obj: Any) -> bool:
        return id(obj) in self._known

    def name_of(self, obj: Any) -> str:
        """Return the name by which the function reached an outside object, for messages."""
        return self._known[id(obj)][0]

    def take_array(self, name: str, obj: Any, in_library: bool) -> None:
        """Make sure that no replay uses stale contents of an outside ndarray or ``Array``.

        With ``in_library``, the array belongs to an object whose code reads it without hooks.
        """
        self.watch_contents(name, raw(obj), duplicate(raw(obj)))

    def watch_contents(self, name: str, array: Any, contents: Any) -> None:
        """Guard that an array still equals ``contents``."""
        subject = Subject(name, id(array), "contents", array)
        if type(array) is np.ndarray and array.nbytes < 1 << 16:
            self.watch.equal(subject, array.tobytes, contents.tobytes())
        else:
            self.watch.equal(subject, partial(same_bits, array, contents), True)

    def finish(self, used: Iterable[int]) -> Watch:
        """Return the guards, without those of random generators whose ids are not in ``used``.

        The caller may draw from such a generator between calls without causing a new trace.
        """
        unused = set(self._generators).difference(used)
        self.watch.drop(lambda subject: subject.holder in unused)
        self.of_packages.clear()
        self._known.clear()
        return self.watch

    def reach(self, name: str, *objects: Any, in_library: bool = False) -> None:
        """Register objects that the function has reached as outside, and start watching them."""
        with self._lock:  # The function may use a pool of threads.
            is_nested = bool(self._queue)
            self._queue += [(name, obj, in_library) for obj in objects if not is_atom(obj)]
            while self._queue and not is_nested:
                self._add(*self._queue[0])  # It stays queued, so that nested calls only enqueue.
                self._queue.popleft()

    def _add(self, name: str, obj: Any, in_library: bool) -> None:
        is_new = id(obj) not in (self._in_libraries if in_library else self._known)
        if not is_new or obj is MISSING or self.obstacle:
            return
        self._known.setdefault(id(obj), (name, obj))
        if in_library:
            self._in_libraries.add(id(obj))
        try:
            self._visit(name, obj, in_library)
        except Exception as error:  # noqa: BLE001 - the function itself may have no trouble with it.
            self.obstacle = f"it reads {name}, which npgrad cannot check for changes ({error!r})"
        if len(self._known) > self._limit:
            self.obstacle = (
                f"it reads over {self._limit} objects, too many to check for changes on each "
                "call; keep large data in arrays, and not in lists or dicts"
            )

    def follow(
        self, name: str, holder: Any, part: Hashable, read: Reader, in_library: bool = False
    ) -> None:
        """Watch one part of ``holder``, which ``read`` returns, and register its value too."""
        if (id(holder), part) not in self.watch or in_library:
            value = read()
            if (id(holder), part) not in self.watch:
                is_empty = value is None or value is MISSING
                self.watch.identical(Subject(name, id(holder), part, None, is_empty), read, value)
            if is_namespace_of_a_package(holder):
                self.of_packages |= {
                    id(x): x for x in (holder, value) if isinstance(x, dict | type)
                }
            self.reach(name, value, in_library=in_library)

    def has_only_grown(self, cache: dict[Any, Any]) -> bool:
        """Return whether a package's dict still has all the entries that it had at first."""
        items = self._first_items[id(cache)]
        pairs = zip(items, items[len(items) // 2 :], strict=False)
        return all(dict.get(cache, key, MISSING) is value for key, value in pairs)

    def read_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Watch the globals that some code names, before it runs in the namespace ``scope``."""
        for name in global_names(code):
            if (id(scope), name) not in self.watch:
                self.follow(name, scope, name, partial(scope.get, name, MISSING))

    def read_function(self, f: types.FunctionType) -> None:
        """Watch the globals, closure, code and defaults of a function that is about to run."""
        if not is_library_function(f):
            self.read_globals(f.__code__, f.__globals__)
        if f in self:
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
                read = cell_value if cell_value(cell) is MISSING else _CONTENTS
                self.follow(name, cell, None, partial(read, cell))
            for part in () if is_library_function(f) else _PARTS_OF_A_FUNCTION:
                self.follow(f.__name__, f, part, partial(getattr, f, part))

    def read_attribute(self, obj: Any, name: str) -> None:
        """Watch an attribute that is about to be read, set or deleted."""
        if isinstance(obj, types.ModuleType):
            self._read_module_attribute(obj, name)
            return
        self._read_class_attribute(type(obj), name)
        if isinstance(obj, type):
            self._read_class_attribute(obj, name)
        elif obj in self:
            if name == "__dict__":
                self.read_all_attributes(obj)
            elif type(obj) is types.FunctionType and name in _PARTS_OF_A_FUNCTION + (
                "__closure__",
            ):
                self.read_function(obj)
            elif type(obj) is types.FunctionType and name == "__globals__":
                self.reach("a global", obj.__globals__)
            elif name not in _cached_names(obj) and not _is_compared_whole(obj):
                self._read_own_attribute(obj, name)

    def read_all_attributes(self, obj: Any, in_library: bool = False) -> None:
        """Watch all the attributes of an outside object."""
        self.count_attributes(obj)
        for key in (*(attributes_of(obj).keys() - _cached_names(obj)), *slots_of(type(obj))):
            self._read_own_attribute(obj, key, in_library)

    def count_attributes(self, obj: Any) -> None:
        """Guard that an outside object keeps its number of attributes."""
        if (id(obj), len) not in self.watch and type(obj).__dictoffset__:
            attributes, cached = attributes_of(obj), _cached_names(obj)
            size = (
                partial(_size_without, cached, attributes) if cached else partial(len, attributes)
            )
            subject = Subject(f"the attributes of {self.name_of(obj)}", id(obj), len, None, True)
            self.watch.equal(subject, size)

    def _read_own_attribute(self, obj: Any, key: str, in_library: bool = False) -> None:
        name = self.name_of(obj)
        read: Reader
        if (slot := slots_of(type(obj)).get(key)) is not None:
            read = partial(slot_value, slot, obj)
        elif isinstance(obj, threading.local):
            read = partial(_get_attribute, obj, key)
        elif type(obj).__dictoffset__:
            attributes = attributes_of(obj)
            read = partial(attributes.get, key, MISSING)
            if (id(obj), vars) not in self.watch and id(obj) not in self._weakly_referenced:
                whole = partial(object.__getattribute__, obj, "__dict__")
                self.watch.identical(Subject(name, id(obj), vars), whole, attributes)
        else:
            return
        self.follow(f"{name}.{key}", obj, key, read, in_library)

    def _read_class_attribute(self, cls: type, name: str) -> None:
        if cls in self:
            for base in cls.__mro__:
                if base in self and name not in _KEPT_BY_PYTHON:
                    read = partial(vars(base).get, name, MISSING)
                    self.follow(f"{base.__name__}.{name}", base, name, read)
                if name in vars(base):
                    return

    def _read_module_attribute(self, module: Any, name: str) -> None:
        value, whose = vars(module).get(name, MISSING), owner_of_module(module.__name__)
        if whose == "entered" and name == "__dict__":
            self.reach(module.__name__, vars(module))
        if whose in ("numerical", "core") or value is sys.modules or name in _OF_ANY_MODULE:
            return
        if whose == "entered" or not (callable(value) or isinstance(value, types.ModuleType)):
            read = partial(vars(module).get, name, MISSING)
            self.follow(f"{module.__name__}.{name}", vars(module), name, read)
        elif isinstance(getattr(value, "__self__", None), GENERATORS):
            self.reach(f"of {module.__name__}", value.__self__)

    def _visit(self, name: str, obj: Any, in_library: bool) -> None:
        kind = type(obj)
        if kind in weakref.ProxyTypes or isinstance(
            obj, types.FunctionType | types.ModuleType | Stamp
        ):
            return
        if isinstance(obj, Value):
            self._visit_value(name, obj)
        elif is_array(obj):
            self._visit_array(name, obj, in_library)
        elif isinstance(obj, type):
            self._visit_class(obj)
        elif isinstance(obj, memoryview):
            self.reach(name, obj.obj, in_library=True)
        elif isinstance(obj, GENERATORS):
            if not has_hidden_state(obj):
                subject = Subject(f"the random generator {name}", id(obj))
                self.watch.equal(subject, partial(_random_state, obj))
                self._generators.append(id(obj))
        elif isinstance(obj, weakref.ref):
            self._visit_weak_reference(name, obj)
        elif kind is ContextVar:
            self.follow(name, obj, None, partial(obj.get, MISSING))
            self.reach(name, _default_of(obj))
        elif kind in WRAPPED:
            self.reach(name, *[getattr(obj, part) for part in WRAPPED[kind]], in_library=in_library)
        elif isinstance(adapter := adapter_of(obj), ContainerAdapter):
            self.watch.equal(Subject(name, id(obj)), adapter.watch(obj), True)
        elif module_name(kind).startswith("sympy") and kind.__hash__ is None:
            self.watch.equal(Subject(name, id(obj)), partial(eq, obj, obj.copy()), True)
        elif isinstance(obj, np.void):
            self.reach(name, obj.base, in_library=True)
        elif isinstance(obj, DICT_VIEWS):
            self.reach(name, obj.mapping, in_library=in_library)
        else:
            self._visit_object(name, obj, in_library)

    def _visit_value(self, name: str, obj: Value) -> None:
        node = node_on(AMBIENT, obj)
        if node is not None and type(node) is not Leaf:
            self.obstacle = (
                f"it reads {name}, an Array that was computed from one with requires_grad=True; "
                "compute it inside the function, or detach() it"
            )
            return
        subject = Subject(name, id(obj))
        self.watch.identical(subject, partial(node_on, AMBIENT, obj), node)
        self.watch.identical(subject, partial(getattr, obj, "_raw"), obj._raw)
        if is_array(obj._raw):
            self.watch.identical(subject, lambda: link_of(obj).storage, link_of(obj).storage)
            self.take_array(name, obj, False)

    def _visit_array(self, name: str, obj: Any, in_library: bool) -> None:
        if obj.dtype.hasobject:
            self._follow_items(name, obj, lambda: obj.flat, True)
        elif isinstance(obj, np.ndarray) and type(obj) is not np.ndarray:
            self.reach(name, np.asarray(obj), type(obj), in_library=True)
            self.read_all_attributes(obj, in_library=True)
        else:
            if (id(obj), None) not in self.watch:
                self.watch.equal(Subject(name, id(obj)), partial(_LAYOUT, obj))
            self.take_array(name, obj, in_library)

    def _visit_class(self, cls: type) -> None:
        """Watch a class and all its special methods, since no hook sees Python look those up."""
        self.reach(cls.__name__, *filter(is_python_class, (*cls.__mro__[1:], type(cls))))
        if not is_python_class(cls):
            del self._known[id(cls)]
            return
        if (id(cls), len) not in self.watch:
            size = partial(_size_without, _KEPT_BY_PYTHON, vars(cls))
            self.watch.equal(Subject(f"the class {cls.__name__}", id(cls), len, None, True), size)
        for key, value in vars(cls).items():
            if key.startswith("__") and (callable(value) or type(value) in WRAPPED):
                self._read_class_attribute(cls, key)

    def _visit_weak_reference(self, name: str, ref: Any) -> None:
        obj = ref()
        if obj in self or not all(map(is_plain_base, type(obj).__mro__)) or not attributes_of(obj):
            self.follow(name, ref, None, ref)
        else:  # The guards refer only to its attributes, so that it can still be freed.
            read = partial(_referent_attributes, ref)
            self.watch.identical(Subject(name, id(ref)), read, read())
            self._weakly_referenced.add(id(obj))
            self.reach(name, obj)

    def _visit_object(self, name: str, obj: Any, in_library: bool) -> None:
        kind = type(obj)
        if isinstance(obj, tuple | frozenset):
            self.reach(name, *obj, in_library=in_library)
        elif isinstance(obj, dict | types.MappingProxyType):
            # Use the built-in base's methods, since a subclass may have overridden them.
            base: Any = next(b for b in kind.__mro__ if not is_python_class(b))
            items = partial(_keys_and_values, base.keys(obj), base.values(obj))
            self._follow_items(name, obj, items, in_library)
        elif isinstance(obj, list | set | deque | bytearray | array.array):
            base = next(b for b in kind.__mro__ if not is_python_class(b))
            self._follow_items(name, obj, partial(base.__iter__, obj), in_library)
        if isinstance(obj, defaultdict):
            self.follow(name, obj, "default_factory", partial(getattr, obj, "default_factory"))
        self.reach(name, kind)
        package = module_name(kind).partition(".")[0]
        if is_transparent(obj):
            self.reach(name, *obj._reachable())
        elif package == "numba":
            self.reach(name, python_function_of(obj))
        elif isinstance(obj, property):
            self.reach(name, obj.fget, obj.fset, obj.fdel)
        elif not _is_constant(kind) and not all(map(is_plain_base, kind.__mro__)):
            if not has_hidden_state(obj):
                is_numerical = any(_is_numerical(base) for base in kind.__mro__)
                self.read_all_attributes(obj, in_library or is_numerical)

    def _follow_items(
        self, name: str, holder: Any, read: Callable[[], Iterable[Any]], in_library: bool
    ) -> None:
        items = tuple(read())
        addresses = _addresses(items) if len(items) > _FEW_ITEMS else None

        def unchanged() -> bool:
            now = tuple(holder if type(holder) is list else read())
            if len(now) != len(items):
                return False
            is_kept = _addresses(now) == addresses if addresses else all(map(is_, now, items))
            return is_kept or all(map(is_same_value, now, items))

        if id(holder) in self.of_packages:
            self._first_items.setdefault(id(holder), items)
        if (id(holder), iter) not in self.watch:
            subject = Subject(name, id(holder), iter, None, isinstance(holder, dict))
            self.watch.equal(subject, unchanged, True)
        self.reach(name, *items, in_library=in_library)


_FEW_ITEMS = 32  # Up to this many items, ``is`` on each is faster than comparing their addresses.
_OF_ANY_MODULE = {"__dict__", "__spec__", "__loader__", "__path__"}
_PARTS_OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__")
# Python itself adds these to a class, when an instance is copied or the annotations are read.
_KEPT_BY_PYTHON = {"__slotnames__", "__annotations_cache__", "__annotations__", "__dict__"}


def python_function_of(kernel: Any) -> Any:
    """Return the Python function that numba compiled to make ``kernel``, or ``None``."""
    return getattr(getattr(kernel, "_dispatcher", kernel), "py_func", None)


def _is_compared_whole(obj: Any) -> bool:
    """Return whether an object is guarded by its contents, and not by its attributes.

    The attributes of such an object may be mere caches.
    """
    return is_array(obj) or needs_stand_in(obj) or _is_constant(type(obj))


def _is_numerical(cls: type) -> bool:
    return owner_of_module(module_name(cls)) in ("numerical", "opaque")


def _addresses(items: tuple[Any, ...]) -> bytes:
    """Return a tuple's item pointers as bytes, which compare much faster than ``is`` on each."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _keys_and_values(keys: Any, values: Any) -> tuple[Any, ...]:
    return (*keys, *values)


def _get_attribute(obj: Any, name: str) -> Any:
    return attributes_of(obj).get(name, MISSING)


def _default_of(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None

"""What a function can reach besides its arguments, and whether that has changed.

A trace holds all such values as constants, apart from the arrays that it lifts into inputs, so a
replay is valid only while they stay as they were. This walks the globals that the code names,
closure cells, defaults, attributes and containers.
"""

from __future__ import annotations

import array
import gc
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np

from npgrad.capture.entering import ENTERED_MODULES
from npgrad.capture.operands import GENERATORS
from npgrad.compiler.steps import same_bits
from npgrad.compiler.watch import Subject, Watch, same
from npgrad.tape import AMBIENT, Leaf, node_on
from npgrad.values import SCALAR_TYPES, Value, is_array, link_of

MAX_OBJECTS = 50_000
# Their functions are taken to have no state of their own.
_NUMERICAL = {"npgrad", "numpy", "scipy", "numba", "pandas", "sklearn", "cupy", "cupyx"}
_LIBRARIES = {*_NUMERICAL, *sys.stdlib_module_names}
_ATOMS = frozenset({*SCALAR_TYPES, str, bytes, type(None), range, types.CodeType})
_MISSING = object()
_HEAP_TYPE = 1 << 9
_CONTENTS, _LAYOUT = attrgetter("cell_contents"), attrgetter("shape", "dtype", "strides")
# Python itself adds these to a class, when an instance is copied or the annotations are read.
_ADDED_LATER = {"__slotnames__", "__annotations_cache__"}
# And SciPy adds these to a sparse matrix at its first use. They follow from its indices.
_SPARSE_FLAGS = {"_has_canonical_format", "_has_sorted_indices"}
_OF_NO_EFFECT = _ADDED_LATER | {
    "__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__annotate_func__",
    "__dataclass_fields__", "__dataclass_params__", "__match_args__", "__repr__",
}  # fmt: skip
_CALLED_FROM_C = {
    "__array__", "__array_ufunc__", "__array_function__", "__float__", "__complex__", "__index__",
    "__eq__", "__lt__", "__hash__", "__missing__",
}  # fmt: skip


def _in_library(module: Any) -> bool:
    name = module if isinstance(module, str) else ""
    if name.partition(".")[0] not in _LIBRARIES:
        return False
    # A user's own code.py or signal.py is no part of the standard library.
    file = getattr(sys.modules.get(name), "__file__", None)
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return not standard or file is None or file.startswith(_STANDARD_FOLDER)


_STANDARD_FOLDER = random.__file__.removesuffix("random.py")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant  # For getattr(module, "name") and globals()["name"].


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _size_without(names: set[str], attributes: Any) -> int:
    return len(attributes) - sum(map(attributes.__contains__, names))


def _random_state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    bits = getattr(generator, "bit_generator", generator)
    with np.printoptions(threshold=sys.maxsize):
        return repr(bits.get_state() if hasattr(bits, "get_state") else bits.state)


def global_random_state() -> Any:
    """Two things that change whenever ``np.random.*``, and whenever ``random.*``, draws."""
    _, *numpy_state = np.random.get_state()
    return [np.asarray(part).tobytes() for part in numpy_state], random.getstate()


class Outside:
    """A snapshot of everything reachable from some objects."""

    def __init__(self, roots: Iterable[Any], limit: int | None = None) -> None:
        limit = limit or MAX_OBJECTS
        self.arrays: list[Any] = []  # Their contents are watched only on request.
        self.values: list[Value] = []  # The same for the ``Array`` objects.
        self.in_library_objects: set[int] = set()  # The ids of those that unseen code may read.
        self.runs_unseen = False  # Whether C code may call the user's, without hooks.
        self.names: dict[int, str] = {}
        self.obstacle: str | None = None
        self._watch = Watch()
        self.changes = self._watch.changes
        self._queue = deque(("an argument", root, False) for root in roots)
        self._modules: dict[types.ModuleType, set[str]] = {}
        self._used_names: set[str] = set()
        self._globals: set[tuple[int, str]] = set()
        self._generators: list[Any] = []
        self._hidden = False
        seen: dict[tuple[int, bool], Any] = {}
        while self._queue and not self.obstacle:
            name, obj, self._hidden = self._queue.popleft()
            if type(obj) not in _ATOMS and (id(obj), self._hidden) not in seen:
                seen[id(obj), self._hidden] = obj
                self._visit(name, obj)
            if len(seen) > limit:
                self.obstacle = f"it can reach over {limit} objects, too many to watch"
            if not self._queue:
                self._visit_modules()
        for module, watched in self._modules.items():
            absent = partial(vars(module).keys().isdisjoint, self._used_names - watched)
            self._watch.equal(Subject(module.__name__, module), absent)

    def watch_contents(self, array: Any, contents: Any) -> None:
        """Expect an array to go on holding ``contents``."""
        subject = Subject(self.names[id(array)], array)
        if type(array) is np.ndarray and array.nbytes < 4096:
            self._watch.equal(subject, array.tobytes, contents.tobytes())
        else:
            self._watch.equal(subject, partial(same_bits, array, contents), True)

    def ignore_generators_but(self, used: Container[int]) -> None:
        """The caller may draw between calls from those that the function has not looked at."""
        for generator in self._generators:
            if id(generator) not in used:
                self._watch.drop(generator)

    def _reach(self, name: str, *objects: Any) -> None:
        self._queue.extend((name, obj, self._hidden) for obj in objects)

    def _follow(self, name: str, holder: Any, read: Callable[[], Any]) -> None:
        self._reach(name, self._watch.identical(Subject(name, holder), read))

    def _follow_items(self, name: str, holder: Any, read: Callable[[], Iterable[Any]]) -> None:
        items = list(read())

        def unchanged() -> bool:
            now = list(read())
            return len(now) == len(items) and (
                all(map(is_, now, items)) or all(map(same, now, items))
            )

        self._watch.equal(Subject(name, holder), unchanged, True)
        self._reach(name, *(item for item in items if type(item) not in _ATOMS))

    def _follow_attributes(self, name: str, obj: Any) -> None:
        attributes = vars(obj)
        self._watch.identical(Subject(name, obj), partial(vars, obj))
        cached = _SPARSE_FLAGS if hasattr(type(obj), "has_sorted_indices") else set()
        size = partial(_size_without, cached, attributes) if cached else partial(len, attributes)
        self._watch.equal(Subject(f"the attributes of {name}", obj), size)
        for key in attributes:
            if key not in cached:
                self._follow(f"{name}.{key}", obj, partial(getitem, attributes, key))

    def _visit(self, name: str, obj: Any) -> None:
        if isinstance(obj, Value):
            node = self._watch.identical(Subject(name, obj), partial(node_on, AMBIENT, obj))
            if node is not None and type(node) is not Leaf:
                self.obstacle = f"it reads {name}, an Array that backward() has yet to go through"
            self._watch.identical(Subject(name, obj), partial(getattr, obj, "_raw"))
            if is_array(obj._raw):
                self._watch.identical(Subject(name, obj), lambda: link_of(obj).storage)
                self.values.append(obj)
        elif is_array(obj):
            self._visit_array(name, obj)
        elif isinstance(obj, types.FunctionType):
            self._hidden = False
            self._visit_function(obj)
        elif isinstance(obj, np.ufunc):
            # np.frompyfunc shows its function no other way.
            if obj.__name__.endswith("(vectorized)"):
                self.runs_unseen = True
                self._reach(name, *filter(callable, gc.get_referents(obj)))
        elif isinstance(obj, memoryview):
            self._hidden = True
            self._reach(name, obj.obj)
        elif isinstance(obj, types.ModuleType):
            if not _in_library(obj.__name__):
                self._modules.setdefault(obj, set())
        elif isinstance(obj, type):
            self._visit_class(obj)
        elif isinstance(obj, GENERATORS):
            if not isinstance(obj, random.SystemRandom):
                subject = Subject(f"the random generator {name}", obj)
                self._watch.equal(subject, partial(_random_state, obj))
                self._generators.append(obj)
        elif hasattr(type(obj), "__next__") and not hasattr(obj, "write"):
            self.obstacle = f"it can reach {name}, an iterator whose state cannot be watched"
        elif hasattr(type(obj), "__pandas_priority__"):
            self._watch.equal(Subject(name, obj), partial(obj.equals, obj.copy(deep=True)), True)
        else:
            self._visit_object(name, obj)

    def _visit_array(self, name: str, obj: Any) -> None:
        if obj.dtype.hasobject:
            self._hidden = True
            self._follow_items(name, obj, lambda: obj.flat)
        elif isinstance(obj, np.ndarray) and type(obj) is not np.ndarray:
            self._hidden = True
            self._reach(name, np.asarray(obj), getattr(obj, "_mask", None))
        else:
            if id(obj) not in self.names:
                self.arrays.append(obj)
                self.names[id(obj)] = name
                self._watch.equal(Subject(name), partial(_LAYOUT, obj))
            if self._hidden:
                self.in_library_objects.add(id(obj))

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            # A class that exec defined claims to be from builtins.
            unnamed = base.__module__ == "builtins" and base.__flags__ & _HEAP_TYPE
            if unnamed or not _in_library(base.__module__):
                attributes = vars(base)
                subject = Subject(f"the class {base.__name__}", base)
                self._watch.equal(subject, partial(_size_without, _ADDED_LATER, attributes))
                for key in attributes.keys() & _CALLED_FROM_C:
                    code = getattr(attributes[key], "__code__", None)
                    # Those that a dataclass generates only compare its fields.
                    if code and not code.co_qualname.startswith("__create_fn__"):
                        self.runs_unseen = True
                for key in attributes.keys() - _OF_NO_EFFECT:
                    self._follow(f"{base.__name__}.{key}", base, partial(getitem, attributes, key))

    def _visit_function(self, f: types.FunctionType) -> None:
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            read = _cell if _cell(cell) is _MISSING else _CONTENTS
            self._follow(name, cell, partial(read, cell))
        if _in_library(f.__globals__.get("__name__")):
            return
        names = dict.fromkeys(_names(f.__code__))
        self._used_names.update(names)
        for name in names:
            key = id(f.__globals__), name
            if key not in self._globals and (name in f.__globals__ or name in f.__code__.co_names):
                self._globals.add(key)
                self._follow(name, f.__globals__, partial(f.__globals__.get, name, _MISSING))
            if name in sys.modules:  # It may be imported inside the function.
                self._reach(name, sys.modules[name])
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            self._follow(f.__name__, f, partial(getattr, f, attribute))
        self._watch.equal(Subject(f"the attributes of {f.__name__}", f), partial(len, vars(f)))
        for attribute in vars(f):
            self._follow(f"{f.__name__}.{attribute}", f, partial(getitem, vars(f), attribute))

    def _visit_modules(self) -> None:
        """Watch those attributes of the user's modules that any of the code names."""
        self._hidden = False
        for module, watched in self._modules.items():
            for name in (self._used_names & vars(module).keys()) - watched:
                watched.add(name)
                self._follow(f"{module.__name__}.{name}", module, partial(vars(module).get, name))

    def _visit_object(self, name: str, obj: Any) -> None:
        if isinstance(obj, tuple | frozenset):
            self._reach(name, *obj)
        elif isinstance(obj, dict | types.MappingProxyType):
            self._follow_items(name, obj, lambda: (*obj, *obj.values()))
        elif isinstance(obj, list | set | deque | bytearray | array.array):
            self._follow_items(name, obj, obj.__iter__)
        kind = type(obj)
        if isinstance(obj, defaultdict):
            self.runs_unseen |= isinstance(obj.default_factory, types.FunctionType)
            self._follow(name, obj, partial(getattr, obj, "default_factory"))
        self._reach(name, kind, *(getattr(obj, part) for part in _WRAPPED.get(kind, ())))
        if hasattr(kind, "_reachable"):
            self._reach(name, *obj._reachable())
        elif kind.__module__.partition(".")[0] == "numba":
            # Capture enters its Python function, which reads the globals afresh.
            self._reach(name, getattr(getattr(obj, "_dispatcher", obj), "py_func", None))
        elif kind.__module__ != "logging":
            numerical = kind.__module__.partition(".")[0] in _NUMERICAL
            numerical &= not kind.__module__.startswith(ENTERED_MODULES)
            self._hidden = self._hidden or numerical or hasattr(kind, "__array__")
            if type(getattr(obj, "__dict__", None)) is dict:
                self._follow_attributes(name, obj)
            for base in kind.__mro__:
                for slot in vars(base).values() if "__slots__" in vars(base) else ():
                    if isinstance(slot, types.MemberDescriptorType):
                        read = partial(getattr, obj, slot.__name__, _MISSING)
                        self._follow(f"{name}.{slot.__name__}", obj, read)


_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

"""What a function can reach besides its arguments, and whether that has changed.

A trace holds all such values as constants, so a replay is valid only while they stay as they were.
This walks the globals that the code names, closure cells, defaults, attributes and containers.
"""

from __future__ import annotations

import array
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from npgrad.compiler.steps import same_bits
from npgrad.compiler.trace import Constants
from npgrad.tape import AMBIENT, node_on
from npgrad.values import SCALAR_TYPES, Value, is_array, link_of

MAX_OBJECTS = 50_000
# Their functions are taken to have no state of their own.
_LIBRARIES = {"npgrad", "numpy", "scipy", "numba", "pandas", "sklearn", *sys.stdlib_module_names}
_ATOMS = frozenset({*SCALAR_TYPES, str, bytes, type(None), range, np.ufunc, types.CodeType})
_MISSING = object()
_HEAP_TYPE = 1 << 9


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


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in SCALAR_TYPES and same_bits(a, b))


def _attributes(obj: Any) -> list[Any]:
    """The names and values. Python itself adds ``__slotnames__`` when an instance is copied."""
    return [x for item in vars(obj).items() if item[0] != "__slotnames__" for x in item]


def _cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _random_state(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    bits = getattr(generator, "bit_generator", generator)
    with np.printoptions(threshold=sys.maxsize):
        return repr(bits.get_state() if hasattr(bits, "get_state") else bits.state)


def global_random_state() -> Any:
    """Changes whenever ``np.random.*`` or ``random.*`` draws."""
    _, *numpy_state = np.random.get_state()
    return random.getstate(), [np.asarray(part).tobytes() for part in numpy_state]


class Outside:
    """A snapshot of everything reachable from some objects."""

    def __init__(self, roots: Iterable[Any], constants: Constants) -> None:
        self.arrays: list[Any] = []
        self.obstacle: str | None = None
        self._constants = constants
        self._checks: list[tuple[str, Callable[[], bool]]] = []
        self._queue = deque(("an argument", root) for root in roots)
        self._modules: dict[types.ModuleType, set[str]] = {}
        self._used_names: set[str] = set()
        seen: dict[int, Any] = {}
        while self._queue and not self.obstacle:
            name, obj = self._queue.popleft()
            if type(obj) not in _ATOMS and id(obj) not in seen:
                seen[id(obj)] = obj
                self._visit(name, obj)
            if len(seen) > MAX_OBJECTS:
                self.obstacle = f"it can reach over {MAX_OBJECTS} objects, too many to watch"
            if not self._queue:
                self._visit_modules()
        for module, watched in self._modules.items():
            still_absent = functools.partial(
                vars(module).keys().isdisjoint, self._used_names - watched
            )
            self._checks.append((module.__name__, still_absent))
        del self._constants

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, unchanged in self._checks:
            if not unchanged():
                return name
        return None

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self._checks.append((name, lambda: _same(read(), value)))
        self._queue.append((name, value))

    def _watch_all(self, name: str, read: Callable[[], Iterable[Any]]) -> None:
        items = list(read())

        def unchanged() -> bool:
            now = list(read())
            return len(now) == len(items) and all(map(_same, now, items))

        self._checks.append((name, unchanged))
        self._queue.extend((name, item) for item in items if type(item) not in _ATOMS)

    def _visit(self, name: str, obj: Any) -> None:
        if isinstance(obj, Value):
            if node_on(AMBIENT, obj):
                self.obstacle = f"it reads {name}, an Array that requires a gradient"
            self._watch(name, lambda: obj._data)
            # A write may leave the contents as they were, on this call only.
            self._watch(name, lambda: link_of(obj).storage.version)
        elif is_array(obj):
            self._visit_array(name, obj)
        elif isinstance(obj, types.FunctionType):
            self._visit_function(obj)
        elif isinstance(obj, types.ModuleType):
            if not _in_library(obj.__name__):
                self._modules.setdefault(obj, set())
        elif isinstance(obj, type):
            for base in obj.__mro__:
                # A class that exec defined claims to be from builtins.
                unnamed = base.__module__ == "builtins" and base.__flags__ & _HEAP_TYPE
                if unnamed or not _in_library(base.__module__):
                    read = functools.partial(_attributes, base)
                    self._watch_all(f"the class {base.__name__}", read)
        elif isinstance(obj, random.Random) or _is_numpy_generator(obj):
            if not isinstance(obj, random.SystemRandom):
                before = _random_state(obj)
                self._checks.append((name, lambda: _random_state(obj) == before))
        elif hasattr(type(obj), "__next__") and not hasattr(obj, "write"):
            self.obstacle = f"it can reach {name}, an iterator whose state cannot be watched"
        elif hasattr(type(obj), "__pandas_priority__"):
            before = obj.copy(deep=True)
            self._checks.append((name, lambda: obj.equals(before)))
        else:
            self._visit_object(name, obj)

    def _visit_array(self, name: str, obj: Any) -> None:
        self.arrays.append(obj)
        if obj.dtype.hasobject:
            self._watch_all(name, lambda: obj.flat)
        elif isinstance(obj, np.ndarray) and type(obj) is not np.ndarray:
            self._queue.extend([(name, np.asarray(obj)), (name, vars(obj).get("_mask"))])
        else:
            # The graph's own copy, if it has one: then the comparison warms the cache for it.
            before = self._constants.step(obj).value if obj.dtype.kind in "fibcu" else obj.copy()
            self._checks.append((name, lambda: same_bits(obj, before)))

    def _visit_function(self, f: types.FunctionType) -> None:
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            self._watch(name, functools.partial(_cell, cell))
        if _in_library(f.__globals__.get("__name__")):
            return
        names = dict.fromkeys(_names(f.__code__))
        self._used_names.update(names)
        for name in names:
            if name in f.__globals__ or name in f.__code__.co_names:
                self._watch(name, functools.partial(f.__globals__.get, name, _MISSING))
            if name in sys.modules:  # It may be imported inside the function.
                self._queue.append((name, sys.modules[name]))
        self._watch_all(f.__name__, lambda: (f.__code__, f.__defaults__, f.__kwdefaults__))
        self._watch_all(f"an attribute of {f.__name__}", functools.partial(_attributes, f))

    def _visit_modules(self) -> None:
        """Watch those attributes of the user's modules that any of the code names."""
        for module, watched in self._modules.items():
            for name in (self._used_names & vars(module).keys()) - watched:
                watched.add(name)
                self._watch(f"{module.__name__}.{name}", functools.partial(vars(module).get, name))

    def _visit_object(self, name: str, obj: Any) -> None:
        if isinstance(obj, tuple | frozenset):
            self._queue.extend((name, item) for item in obj)
        elif isinstance(obj, dict | types.MappingProxyType):
            self._watch_all(name, lambda: (*obj, *obj.values()))
        elif isinstance(obj, list | set | deque | bytearray | array.array):
            self._watch_all(name, obj.__iter__)
        for attribute in _WRAPPED.get(type(obj), ()):
            self._queue.append((name, getattr(obj, attribute)))
        kind = type(obj)
        self._queue.append((name, kind))
        if hasattr(kind, "_reachable"):
            self._queue.extend((name, part) for part in obj._reachable())
        elif hasattr(obj, "py_func") and _in_library(kind.__module__):
            pass  # numba froze the globals of this function itself.
        elif kind.__module__ != "logging":
            if hasattr(obj, "__dict__"):
                self._watch_all(f"an attribute of {name}", functools.partial(_attributes, obj))
            for base in kind.__mro__:
                for slot in vars(base).values() if "__slots__" in vars(base) else ():
                    if isinstance(slot, types.MemberDescriptorType):
                        read = functools.partial(getattr, obj, slot.__name__, _MISSING)
                        self._watch(f"{name}.{slot.__name__}", read)


_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _is_numpy_generator(obj: Any) -> bool:
    return isinstance(obj, np.random.Generator | np.random.RandomState | np.random.BitGenerator)

"""Finds what code without hooks may read, by walking the objects that the code is given.

Compiled code may read any attribute of an argument, and call its special methods. Those methods
run without hooks too, so the walk goes on through the globals and attributes that they name.
"""

from __future__ import annotations

import builtins
import gc
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from npgrad.capture import known_callees
from npgrad.capture.entered_functions import (
    global_names,
    is_installed,
    is_installed_module,
    is_library_function,
    owner_of_module,
)
from npgrad.capture.hook_support import GENERATORS
from npgrad.capture.object_contents import (
    MISSING,
    WRAPPED,
    attributes_of,
    cell_value,
    items_of,
    module_name,
    parts_of,
    slot_value,
    slots_of,
)
from npgrad.capture.stamps import Stamp
from npgrad.compiler.tracing.outside_state import (
    MAX_OBJECTS,
    OutsideState,
    has_hidden_state,
    is_atom,
    is_plain_base,
    python_function_of,
)
from npgrad.core.adapters import StandIn, needs_stand_in
from npgrad.core.interfaces import is_transparent
from npgrad.core.pytree import Holder
from npgrad.core.values import Value, is_array

_NOT_CALLED_ON_ARGUMENTS = {
    "__new__", "__init__", "__post_init__", "__init_subclass__", "__del__", "__enter__", "__exit__",
    "__setattr__", "__delattr__", "__class_getitem__", "__annotate__", "__annotate_func__",
}  # fmt: skip
# NumPy and the standard library call these on any object that has them.
_CALLED_BY_NAME = {*dir(np.ndarray), *dir(dict), "sqrt", "exp", "log", "sin", "cos", "write"}
_COMPUTED_NAMES = {"getattr", "vars", "__dict__", "attrgetter", "__getattribute__"}


class _Way(IntEnum):
    """How the walk came to an object."""

    DATA = 0  # It is only taken apart. No code of its own runs.
    # It is an attribute of an argument, which may be read but is not called or iterated.
    ATTRIBUTE = 1
    ARGUMENT = 2
    CODE = 3  # A function that runs without hooks names it.


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant  # For getattr(module, "name").


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _all_code(constant)


class Walk:
    """A search through objects that collects the arrays, and has ``outside`` watch the rest."""

    def __init__(self, outside: OutsideState, limit: int = MAX_OBJECTS) -> None:
        self._limit = limit
        self.arrays: list[Any] = []  # The arrays that code without hooks may read or write.
        self.generators: list[Any] = []
        self.runs_code = False  # Whether any function of the user's may run.
        self.obstacle: str | None = None
        self._only_pytrees = self._any_attribute = False
        self._outside = outside
        self._queue: deque[tuple[Any, _Way]] = deque()
        self._seen: dict[tuple[int, _Way], Any] = {}
        self._names: set[str] = set()
        self._holders: list[tuple[Any, set[str]]] = []  # Each with its attributes not yet followed.

    def from_arguments(self, arguments: Iterable[Any]) -> Walk:
        """Walk from the arguments of compiled code."""
        return self._run(arguments, _Way.ARGUMENT)

    def from_attributes(self, objects: Iterable[Any]) -> Walk:
        """Walk from objects whose attributes and properties may all be looked up by name."""
        self._any_attribute = True
        return self._run(objects, _Way.ARGUMENT)

    def from_pytrees(self, objects: Iterable[Any]) -> Walk:
        """Walk through the containers, dataclasses and modules that npgrad takes apart."""
        self._only_pytrees = True
        return self._run(objects, _Way.DATA)

    def from_code(self, objects: Iterable[Any]) -> Walk:
        """Walk from functions that are about to run without hooks."""
        return self._run(objects, _Way.CODE)

    def _run(self, objects: Iterable[Any], way: _Way) -> Walk:
        self._queue_up(objects, way)
        while self._queue and len(self._seen) < self._limit:
            obj, way = self._queue.popleft()
            if (id(obj), way) not in self._seen:
                self._seen[id(obj), way] = obj
                self._visit(obj, way)
            if not self._queue:
                self._look_up_names()
        if self._queue:
            self._stop(
                f"it calls code that npgrad cannot record and that can reach over {self._limit} "
                "objects, too many to check for changes on each call"
            )
        self._stop(self._outside.obstacle)
        return self

    def _stop(self, obstacle: str | None) -> None:
        self.obstacle = self.obstacle or obstacle

    def _queue_up(self, objects: Iterable[Any], way: _Way) -> None:
        self._queue += [(x, way) for x in objects if not is_atom(x) and x is not MISSING]

    def _visit(self, obj: Any, way: _Way) -> None:
        kind = type(obj)
        if kind not in weakref.ProxyTypes:
            if isinstance(obj, Value | Stamp):
                if isinstance(obj, Stamp) and way is not _Way.ATTRIBUTE:
                    self._stop(obj.obstacle)
                return
            if (items := items_of(obj)) is not None:
                self._queue_up(items, way)
                if isinstance(obj, defaultdict) and way:
                    self._queue_up([obj.default_factory], _Way.CODE)
                if not known_callees.is_python_class(kind):
                    return
            elif is_array(obj):
                self.arrays += [obj] * bool(way)
                return
        if way is _Way.DATA:
            self._visit_data(obj)
        elif kind in weakref.ProxyTypes or (has_hidden_state(obj) and obj in self._outside):
            if way is not _Way.ATTRIBUTE:
                self._stop(describe_hidden_state(self._outside, obj))
        elif isinstance(obj, GENERATORS):
            self.generators.append(obj)
        elif isinstance(obj, types.ModuleType | type):
            if way is _Way.CODE:
                self._visit_namespace(obj)
        elif kind in WRAPPED or isinstance(obj, types.FunctionType | np.ufunc):
            if way is not _Way.ATTRIBUTE:
                self._visit_callable(obj)
        elif isinstance(obj, weakref.ref):
            self._queue_up([obj()], way)
        elif module_name(kind).startswith("numba") and callable(obj):
            self._queue_up([python_function_of(obj)], _Way.CODE)
        elif is_transparent(obj):
            self._queue_up(obj._reachable(), way)
        elif not (needs_stand_in(obj) or isinstance(obj, StandIn)):
            self._visit_instance(obj, way)

    def _visit_data(self, obj: Any) -> None:
        if self._only_pytrees and not isinstance(obj, Holder):
            if hasattr(type(obj), "__dataclass_fields__"):
                self._queue_up(self._attributes(obj), _Way.DATA)
            return
        self._only_pytrees = False  # A module finds its parameters in any object that it holds.
        if type(obj) is types.FunctionType and obj in self._outside:
            self._outside.read_function(obj)
        if type(obj) is types.FunctionType or type(obj) in WRAPPED:
            self._queue_up(parts_of(obj), _Way.DATA)
        elif known_callees.is_python_class(type(obj)) or type(obj) is types.SimpleNamespace:
            self._queue_up(self._attributes(obj), _Way.DATA)

    def _attributes(self, obj: Any) -> list[Any]:
        if obj in self._outside:
            self._outside.read_all_attributes(obj)
        return list(parts_of(obj))

    def _visit_instance(self, obj: Any, way: _Way) -> None:
        kind = type(obj)
        is_users = known_callees.is_python_class(kind) or kind is types.SimpleNamespace
        if not is_users and callable(obj) and way is not _Way.ATTRIBUTE:
            self._visit_callable(obj)
        if not (is_users or known_callees.is_pure_module(module_name(kind))):
            return
        if module_name(kind).startswith("sympy"):
            return
        if way is not _Way.CODE or not is_users or hasattr(kind, "__get__"):
            # A library's object may call a function that it was given, as a LinearOperator does.
            for x in self._attributes(obj):
                is_callback = (not is_users or way is _Way.CODE) and type(x) in (
                    types.FunctionType,
                    types.MethodType,
                )
                self._queue_up([x], way if is_callback else _Way.ATTRIBUTE)
        if isinstance(obj, property) and way is _Way.CODE:
            self._queue_up([obj.fget, obj.fset, obj.fdel], way)
        if is_users and way is _Way.ARGUMENT and _is_data_of_a_package(obj):
            # The walk through all its methods would be long, and end at the package's globals.
            self._queue_up(filter(_is_users_own, self._attributes(obj)), _Way.CODE)
        elif is_users and way is not _Way.ATTRIBUTE:
            self._add_holder(obj)
            names = {name for base in _users_classes(obj) for name in vars(base)}
            # A library that the class derives from may call any method that it overrides.
            if not self._any_attribute and not any(map(_calls_any_method, kind.__mro__)):
                names = {name for name in names if name[:2] == "__" or name in _CALLED_BY_NAME}
            for name in names - _NOT_CALLED_ON_ARGUMENTS:
                self._queue_up(filter(_is_code, self._look_up(kind, name)), _Way.CODE)

    def _visit_namespace(self, obj: Any) -> None:
        if isinstance(obj, type) and not known_callees.is_python_class(obj):
            self._visit_callable(obj)
            return
        self._add_holder(obj)
        if isinstance(obj, type):  # The code may make an instance, and call any special method.
            self._names.update(name for base in obj.__mro__[:-1] for name in _special_methods(base))

    def _visit_callable(self, f: Any) -> None:
        if known_callees.module_of(f).startswith(("numpy.random", "random", "_random")):
            self._stop("it calls code that may draw random numbers; pass them in as arguments")
        elif (
            callable(f)
            and not known_callees.delegates(f)
            and (effect := known_callees.side_effect(f))
        ):
            self._stop(f"it passes a function or a method to compiled code, and there {effect}")
        self._queue_up([getattr(f, part) for part in WRAPPED.get(type(f), ())], _Way.CODE)
        if isinstance(f, np.ufunc) and f.__name__.endswith("(vectorized)"):
            # Only the garbage collector can reach the function inside an np.frompyfunc ufunc.
            self._queue_up(filter(callable, gc.get_referents(f)), _Way.CODE)
        if type(f) is not types.FunctionType:
            return
        self._outside.read_function(f)
        cells = list(map(cell_value, f.__closure__ or ()))
        if is_library_function(f):  # It may be a decorator's wrapper.
            self._queue_up(filter(_is_code, cells), _Way.CODE)
            return
        self.runs_code = True
        if is_installed(f.__code__):
            data = [x for x in cells if not (callable(x) or has_hidden_state(x))]
            self._queue_up(data, _Way.ATTRIBUTE)
            cells = [x for x in cells if not any(x is other for other in data)]
        self._queue_up([*cells, f.__defaults__, f.__kwdefaults__], _Way.CODE)
        if is_installed(f.__code__):
            # Its globals lead to a whole package, and are taken to stay as they are.
            self._names.update(set(_names(f.__code__)) - _COMPUTED_NAMES)
            return
        self._names.update(_names(f.__code__))
        self._add_holder(f)
        for code in _all_code(f.__code__):
            self._outside.read_globals(code, f.__globals__)
            for name in global_names(code):  # A name that is in no scope may be an imported module.
                scopes = (f.__globals__, vars(builtins), sys.modules)
                self._queue_up([scope[name] for scope in scopes if name in scope][:1], _Way.CODE)

    def _look_up_names(self) -> None:
        """Queue the attributes of modules, classes and objects that the visited code names."""
        takes_any = bool(self._names & _COMPUTED_NAMES)
        for holder, left in self._holders:
            is_library = isinstance(holder, types.ModuleType) and not _is_users_module(holder)
            names = left & self._names
            if takes_any and not is_library:
                names |= {name for name in left if not name.startswith("__")}
            left -= names
            for name in names:
                self._queue_up(self._look_up(holder, name), _Way.CODE)

    def _add_holder(self, obj: Any) -> None:
        """Register an object whose attributes are followed as soon as visited code names them."""
        names = {name for cls in _users_classes(obj) for name in vars(cls)}
        self._holders.append((obj, names | attributes_of(obj).keys()))
        if obj in self._outside and not isinstance(obj, types.ModuleType | type):
            self._outside.count_attributes(obj)

    def _look_up(self, holder: Any, name: str) -> list[Any]:
        """Return every value that an attribute may have, in the object or in its classes."""
        self._outside.read_attribute(holder, name)
        found = [vars(cls).get(name) for cls in _users_classes(holder)]
        if isinstance(holder, type):
            return found
        slot = slots_of(type(holder)).get(name)
        return [*found, attributes_of(holder).get(name), slot and slot_value(slot, holder)]


def _is_data_of_a_package(obj: Any) -> bool:
    is_stepped = callable(obj) or hasattr(type(obj), "__next__")
    return not is_stepped and all(is_installed_module(module_name(c)) for c in _users_classes(obj))


def _is_users_own(obj: Any) -> bool:
    """Return whether a function, or an object's class, is the user's and not a package's."""
    if type(obj) is types.FunctionType:
        return not is_installed(obj.__code__)
    is_of_users_class = known_callees.is_python_class(type(obj))
    return type(obj) in WRAPPED or (is_of_users_class and not _is_data_of_a_package(obj))


def _calls_any_method(base: type) -> bool:
    is_container = module_name(base) in ("builtins", "collections", "collections.abc")
    return not (is_container or is_plain_base(base))


def _users_classes(obj: Any) -> list[type]:
    return list(
        filter(known_callees.is_python_class, (obj if isinstance(obj, type) else type(obj)).__mro__)
    )


def describe_hidden_state(outside: OutsideState, obj: Any) -> str:
    """Return the reason why a function that uses an object with hidden state is not compiled."""
    name = outside.name_of(obj) if obj in outside else "an object"
    kind = "an iterator" if hasattr(type(obj), "__next__") else f"a {type(obj).__name__}"
    if hasattr(type(obj), "write"):
        kind = "a file"
    elif type(obj) in weakref.ProxyTypes:
        kind = "a weak proxy"
    return f"it uses {name}, {kind} whose state npgrad cannot check for changes"


def _is_code(obj: Any) -> bool:
    is_descriptor = hasattr(type(obj), "__get__") and known_callees.is_python_class(type(obj))
    return type(obj) is types.FunctionType or type(obj) in WRAPPED or is_descriptor


def _special_methods(cls: type) -> list[str]:
    return [name for name, x in vars(cls).items() if name.startswith("__") and _is_code(x)]


def _is_users_module(module: Any) -> bool:
    return owner_of_module(module.__name__) == "entered"

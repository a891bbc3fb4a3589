"""Receives from capture's hooks everything that a traced function reads, writes and calls.

A replay skips the Python code, so it is right only if each of these is guarded. Anything that
cannot be guarded ends the trace.
"""

from __future__ import annotations

import logging
import sys
from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from npgrad.capture import known_callees
from npgrad.capture.call_hooks import REPLACED
from npgrad.capture.entered_functions import is_called_by_a_library, owner_of_module, special_method
from npgrad.capture.hook_support import GENERATORS, NUMERIC
from npgrad.capture.known_callees import Access
from npgrad.capture.object_contents import MISSING, items_of, module_name
from npgrad.capture.shadow_buffers import SHADOWED, any_may_be_tracked, has_array_protocol, owner_of
from npgrad.capture.stamps import Stamp
from npgrad.compiler.tracing.outside_state import (
    ATOMS,
    OutsideState,
    has_hidden_state,
    python_function_of,
)
from npgrad.compiler.tracing.unseen_reads import Walk, describe_hidden_state
from npgrad.compiler.tracing.watch import Subject
from npgrad.core.context import context
from npgrad.core.values import is_differentiated
from npgrad.errors import Site, user_site

if TYPE_CHECKING:
    from npgrad.compiler.tracing.trace import Trace

_GLOBAL_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined]
_find_module = sys.modules.get
_TAKE_A_NAME = {"__getattribute__", "__setattr__", "__delattr__"}
# The number of objects to search from a primitive. Whatever it shares with the traced function is
# found close to its own code.
_NEAR_A_PRIMITIVE = 300
_JUDGED_BY_ARGUMENTS = {
    *_TAKE_A_NAME,
    *known_callees.SEEDED,
    *known_callees.CONVERSIONS,
    *known_callees.CLOCKS,
    "vars",
    "dir",
    "dict",
}
_DATA = ATOMS | NUMERIC  # Values of these types hold no objects that a callee could find.
_DATA_OR_LISTS = _DATA | {list, dict}
_TAKE_TEXT = {*_TAKE_A_NAME, "getattr", "setattr", "hasattr", "eval", "exec", "import_module"}
_MAKE_TEXT = {"str", "repr", "format"}
_KEEP_TEXT = {"str", "join"}  # The results of these functions contain the text they were given.


def _is_plain_array(obj: Any) -> bool:
    return type(obj) is np.ndarray and not obj.dtype.hasobject


def _is_data(obj: Any, depth: int = 4) -> bool:
    """Return whether an object is only numbers and strings, in lists, tuples and slices."""
    if type(obj) is slice:
        return _DATA.issuperset((type(obj.start), type(obj.stop), type(obj.step)))
    if type(obj) not in (list, tuple) or not depth:
        return type(obj) in _DATA
    return _DATA.issuperset(map(type, obj)) or all(_is_data(item, depth - 1) for item in obj)


def _objects_in(items: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """Yield the items, and look inside lists and tuples as NumPy does. Skip those of numbers."""
    for item in items:
        if type(item) not in (list, tuple) or not depth:
            yield item
        elif not _is_data(item):
            yield from _objects_in(item, depth - 1)


def _ask_cache(cached: Any, before: Any, args: Any, kwargs: Any) -> Any:
    """Return the cached result for some arguments, or ``MISSING`` if it may have been evicted."""
    now = cached.cache_info()
    may_have_evicted = now.currsize == now.maxsize and now.misses != before.misses
    return (
        MISSING if now.currsize < before.currsize or may_have_evicted else cached(*args, **kwargs)
    )


class UnwatchedState(OutsideState):
    """Watches nothing, for a trace that takes all outside objects to be constant."""

    def reach(self, name: str, *objects: Any, in_library: bool = False) -> None:
        pass


class Observer:
    """The part of a trace that follows the Python around the operations.

    It implements capture's ``CodeObserver``.
    """

    def __init__(self, trace: Trace, outside: OutsideState | None) -> None:
        self._trace, self._is_guarded = trace, outside is not None
        self.outside = outside or UnwatchedState()
        self.touched: dict[int, Site] = {}  # By id: where an object may last have been changed.
        self.is_formatting = False  # Whether text is being made that may never be used.
        self.has_formatted = False  # Whether a traced value went into that text.
        self._texts: set[str] = set()
        self._error_handling = np.geterr()
        # The callees found to have no side effect, with how deeply they read their arguments. This
        # cache helps long loops, which call the same functions again and again.
        self._harmless: dict[Hashable, tuple[Access, Any]] = {}
        # Cached walks from outside objects, which stay valid.
        self._walks: dict[Hashable, Walk] = {}
        self._read: set[tuple[int, str]] = set()  # Attributes of outside objects.
        self._settings: dict[Hashable, tuple[str, Callable[[], Any]]] = {}
        self._primitives: set[int] = set()
        self._changed_by_primitives: list[Subject] = []

    def is_outside(self, obj: Any) -> bool:
        return obj in self.outside

    def enters(self, f: FunctionType) -> None:
        """Watch the globals and closure of a Python function that is about to run with hooks."""
        if self._trace.active:
            self.outside.read_function(f)
            self._stop_at(self.outside.obstacle)

    def evaluates(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Watch the globals of code that ``eval`` or ``exec`` is about to run with hooks."""
        if self._trace.active:
            self.outside.read_globals(code, scope)

    def reads_attribute(self, obj: Any, name: str) -> None:
        """Watch an attribute that is about to be read."""
        if not self._trace.active or (id(obj), name) in self._read:
            return
        if name == "f_globals" and type(obj) is FrameType and not is_called_by_a_library():
            self.reads_globals(obj.f_globals)
        if isinstance(obj, Stamp):
            self._stop_at(obj.obstacle)
        if type(obj) is ModuleType and is_called_by_a_library():
            return
        self.outside.read_attribute(obj, name)
        if obj in self.outside:
            self._read.add((id(obj), name))
        if obj in self.outside and not isinstance(obj, type):
            found = special_method(type(obj), name)
            is_method = callable(found) and type(found) is not MemberDescriptorType
            if not is_method and has_hidden_state(obj):
                self._stop_at(describe_hidden_state(self.outside, obj))
        self._stop_at(self.outside.obstacle)

    def writes_attribute(self, obj: Any, name: str) -> None:
        """Watch an attribute that is about to be set or deleted."""
        self.reads_attribute(obj, name)
        self.changes(obj)

    def changes(self, obj: Any) -> None:
        """Remember the current line as one that may change an object, for the warning."""
        self.touched[id(obj)] = user_site()

    def uses(self, obj: Any) -> None:
        """Check an object that is about to be iterated, indexed or passed to ``len``.

        Its items are not read here.
        """
        kind = type(obj)
        if kind is str:
            self.reads_text([obj])
        elif isinstance(obj, Stamp):
            self._stop_at(obj.obstacle)
        elif kind not in _DATA_OR_LISTS and self._trace.active:
            if obj in self.outside and not callable(obj) and has_hidden_state(obj):
                self._stop_at(describe_hidden_state(self.outside, obj))

    def hands_over(self, *objects: Any) -> None:
        """Watch all that code without hooks may read from the objects that it is given."""
        if self._texts:
            self.reads_text(objects)
        if not _DATA.issuperset(map(type, objects)):
            self._walk(Walk.from_arguments, objects)

    def hands_over_attributes(self, *objects: Any) -> None:
        """Watch objects in which code without hooks is about to look up attributes by name."""
        self._walk(Walk.from_attributes, objects)

    def hands_to_npgrad(self, *objects: Any) -> None:
        """Watch the pytrees that npgrad's own code is about to take apart."""
        self._walk(Walk.from_pytrees, objects)

    def runs_without_hooks(self, *functions: Any) -> None:
        """Watch all that the user's functions may read, before they run without hooks."""
        self._walk(Walk.from_code, functions)

    def calls(self, f: Any, args: tuple[Any, ...]) -> None:
        """Check a call for side effects before it is made, and watch what the callee may read."""
        if type(f) is MethodType or (id(f) in REPLACED and any_may_be_tracked(args)):
            return  # A method's function is reported next, and a primitive runs on each replay.
        this = known_callees.receiver(f)
        key: Any = id(f) if this is None else (type(this), f.__name__)
        if key in self._harmless and not self._texts:
            access, _ = self._harmless[key]
            unread = _DATA_OR_LISTS if access is Access.ITEMS else _DATA
            if access is Access.NONE or unread.issuperset(map(type, (this, *args))):
                return
        name = known_callees.name_of(f)
        if module_name(type(f)).startswith("numba"):
            if not any_may_be_tracked(args):
                self.runs_without_hooks(python_function_of(f) or f)
                self.hands_over(*args)
            return
        if self._is_logging(f, args):
            return
        if name in _MAKE_TEXT or type(this) is str:
            args = tuple(arg for arg in args if not isinstance(arg, Stamp))
        if known_callees.is_query(f, args):
            self.reads_text(args)
            self._asks(f"the result of {name}", f, *args)
            return
        if name == "__subclasses__":
            self.outside.reach("a subclass", *self._asks("a list of subclasses", f, *args) or ())
            return
        if not known_callees.delegates(f):
            effect = known_callees.side_effect(f, args)
            self._stop_at(effect if self._is_guarded or f is print else None)
        operands = args if this is None else (this, *args)
        if name in _TAKE_A_NAME and type(f) is not FunctionType and not known_callees.delegates(f):
            if len(operands) > 1 and type(operands[1]) is str:
                self.writes_attribute(*operands[:2])
        elif (f is vars or f is dir) and args:
            self._reads_namespace(args[0])
        access = known_callees.access(f, args)
        if name not in _JUDGED_BY_ARGUMENTS and not name.endswith("(vectorized)"):
            if this is not None or type(f) is not FunctionType or not f.__closure__:
                self._harmless[key] = access, f
        if access is Access.NONE:
            if name in _TAKE_TEXT and type(f) is not FunctionType:
                self.reads_text(arg for arg in args if type(arg) is str)
        elif access is Access.BY_NAME:
            self.hands_over_attributes(*args)
        elif access is Access.PYTREES:
            self.reads_text(operands)
            self.hands_to_npgrad(*operands)
        elif access is Access.ATTRIBUTES:
            for operand in filter(self.outside.__contains__, operands):
                self._reads_all_of(operand)
        elif access is Access.ITEMS:
            self.reads_text(() if name == "extend" else args)
            for operand in operands:
                self.uses(operand)
        elif access is Access.ANY:
            self.reads_text(() if name in _KEEP_TEXT else operands)
            for operand in operands:
                if isinstance(operand, GENERATORS):
                    self._draws_from(operand)
            if type(f) is np.ufunc and name.endswith("(vectorized)"):
                self.runs_without_hooks(f)
            if known_callees.module_of(f).startswith(("numpy", "scipy")):
                operands = tuple(_objects_in(operands))  # The hooks handle arrays in lists too.
            # The hooks also handle array protocols.
            if known_callees.module_of(f).startswith("numpy"):
                operands = tuple(x for x in operands if not has_array_protocol(type(x)))
            self._walk(Walk.from_arguments, operands)

    def depends_on(self, name: str, read: Callable[[], Any]) -> None:
        """Guard a setting that ``read`` returns.

        It is read when the call has ended, since the function may change it temporarily.
        """
        self._settings.setdefault(read(), (name, read))

    def imports(self, module: ModuleType) -> None:
        """Guard that an import statement keeps finding the same module."""
        if owner_of_module(name := vars(module).get("__name__")) == "entered":
            self._asks(f"the module {name}", _find_module, name)

    def tests_class(self, cls: type, bases: Any) -> None:
        """Guard a subclass test against an ABC, which may have more classes registered later."""
        for base in bases if type(bases) is tuple else [bases]:
            if type(base) is ABCMeta and base in self.outside and base not in cls.__mro__:
                self._asks(f"the subclasses of {base.__name__}", issubclass, cls, base)

    def _asks(self, name: str, f: Any, *args: Any) -> Any:
        """Guard the result of a call without side effects. Return it, unless already guarded."""
        if not self._trace.active or (id(f), args) in self.outside.watch:
            return None
        self.outside.watch.equal(Subject(name, id(f), args), partial(f, *args), answer := f(*args))
        return answer

    def reads_globals(self, scope: dict[str, Any]) -> None:
        """Watch all the globals of a function that has asked for its whole namespace."""
        self.outside.reach("a global", scope)

    def _reads_all_of(self, obj: Any) -> None:
        if type(obj) is FunctionType:
            self.outside.read_function(obj)
        elif known_callees.is_python_class(type(obj)) or type(obj) is SimpleNamespace:
            self.outside.read_all_attributes(obj)

    def _reads_namespace(self, obj: Any) -> None:
        if isinstance(obj, ModuleType | type):
            if isinstance(obj, ModuleType) or obj in self.outside:
                self.outside.reach(obj.__name__, vars(obj))
        else:
            self.reads_attribute(obj, "__dict__")

    def _draws_from(self, generator: Any) -> None:
        if generator is _GLOBAL_GENERATOR:
            self.outside.reach("of np.random", generator)
        self.changes(generator)

    def _is_logging(self, f: Any, args: tuple[Any, ...]) -> bool:
        """Return whether a call goes to a logger, and if so guard the logger's level.

        A message below that level has no effect, so it does not end the trace.
        """
        logger, level = known_callees.log_call(f, args)
        if logger is not None and self._trace.active:
            is_enabled = partial(logger.isEnabledFor, level)
            if (id(logger), level) not in self.outside.watch:
                subject = Subject(f"the level of the logger {logger.name}", id(logger), level)
                self.outside.watch.identical(subject, is_enabled, is_enabled())
            if is_enabled() and f is not logging.Logger.isEnabledFor and self._is_guarded:
                self._stop_at("it writes to a log; raise the logger's level, or log outside it")
        return logger is not None

    def asked_cache(self, cached: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        """Guard the result of a ``functools.cache`` function, by calling it before replays."""
        if cached not in self.outside or not self._trace.active:
            return
        name = f"the result of {cached.__name__}"
        ask = partial(_ask_cache, cached, cached.cache_info(), args, kwargs)
        key: Hashable = args, tuple(kwargs.items())
        if any(map(self._is_known_by_identity, (*args, *kwargs.values()))):
            self._stop_at(
                f"it passes a new object to {cached.__name__}, which stores it in its cache"
            )
        elif cached.cache_parameters()["maxsize"] == 0:
            self._stop_at(f"it calls {cached.__name__}, whose cache has maxsize=0")
        elif (id(cached), key) not in self.outside.watch:
            self.outside.watch.identical(Subject(name, id(cached), key, None, True), ask, result)
            self.outside.reach(name, result)

    def _is_known_by_identity(self, arg: Any) -> bool:
        is_instance = known_callees.is_python_class(type(arg)) and type(arg).__eq__ is object.__eq__
        return is_instance and arg not in self.outside

    def make_text(self, make: Callable[[], Any]) -> Any:
        """Call ``make``, which formats values. The trace ends only if traced text is used."""
        before = self.is_formatting, self.has_formatted
        self.is_formatting, self.has_formatted = True, False
        try:
            text = make()
            if self.has_formatted:
                self._texts.add(text)
            return text
        finally:
            self.is_formatting, self.has_formatted = before

    def reads_text(self, objects: Iterable[Any]) -> None:
        """End the trace if a string in these objects or containers came from a traced value."""
        stack, seen = list(objects) if self._texts else [], set()
        while stack and self._trace.active:
            obj = stack.pop()
            if isinstance(obj, str):
                if any(text in obj for text in self._texts):
                    self._stop_at("it uses text that was made from a value that can change")
            elif type(obj) not in ATOMS and id(obj) not in seen:
                seen.add(id(obj))
                stack += items_of(obj) or ()

    def run_primitive(self, fn: Any, run: Callable[[], Any]) -> Any:
        """Call ``run``, which runs the user's primitive ``fn``, and note what that changes.

        A primitive runs on each replay, so only the state that it shares with the traced function
        matters. Its first call shows what it changes. Before every call, the shadowed buffers that
        it may read get their true values back.
        """
        is_first = id(fn) not in self._primitives and self._is_guarded and self._trace.active
        self._primitives.add(id(fn))
        reachable = OutsideState() if is_first else UnwatchedState()
        if is_first or any(a.may_hold_nan for a in list(SHADOWED.values())):
            reachable.reach("its function", fn)
            self._restore(Walk(reachable, _NEAR_A_PRIMITIVE).from_code([fn]).arrays)
        result = run()
        self._changed_by_primitives += reachable.watch.changes()
        return result

    def finish(self) -> None:
        """Add the last guards and check for side effects, after the function has returned."""
        for name, read in self._settings.values():
            self._asks(name, read)
        if np.geterr() != self._error_handling and self._is_guarded:
            self._stop_at(
                "it changes how NumPy handles errors, which compiled code would not do; use "
                "np.errstate in place of np.seterr"
            )
        self._stop_at(self.outside.obstacle)
        for change in self._changed_by_primitives:
            is_read = (change.holder, change.part) in self.outside.watch
            if is_read or (change.array is not None and change.array in self.outside):
                self._stop_at(f"it reads {change.name}, which an npgrad.primitive changes")

    def _walk(self, start: Callable[[Walk, Any], Walk], objects: Iterable[Any]) -> None:
        # The hooks themselves handle an array that is an operand.
        objects = [x for x in objects if not (_is_data(x) or _is_plain_array(x))]
        if len(objects) > 1 and not any(map(callable, objects)):
            for obj in objects:  # One by one, so that the walk from each outside one is cached.
                self._walk(start, [obj])
        elif objects and (self._trace.active or SHADOWED):
            key = start, *map(id, objects)
            walk = self._walks.get(key)
            if walk is None:
                walk = start(
                    Walk(self.outside if self._trace.active else UnwatchedState()), objects
                )
                if all(obj in self.outside for obj in objects):
                    self._walks[key] = walk
            for generator in walk.generators:
                self.changes(generator)
            if walk.runs_code:
                self._restore(walk.arrays)
            for array in walk.arrays:
                self._trace.guard_contents(array, release=walk.runs_code)
            self._stop_at(walk.obstacle if self._is_guarded else None)

    def _restore(self, arrays: list[Any]) -> None:
        """Put the true values into shadowed buffers, where code without hooks would read NaN."""
        owners = {id(owner_of(array)[0]) for array in arrays}
        for key in owners & SHADOWED.keys():
            shadowed = SHADOWED[key]
            if shadowed.session is context.capture and shadowed.may_hold_nan:
                if not is_differentiated(shadowed.root):
                    self._trace.abandon(
                        "it writes to an array that is also read by code that npgrad cannot record"
                    )
                    shadowed.restore()

    def _stop_at(self, obstacle: str | None) -> None:
        if obstacle and self._trace.active:
            self._trace.abandon(obstacle)

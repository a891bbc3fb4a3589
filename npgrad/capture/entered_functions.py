"""Decides which Python functions capture enters, and makes their hooked copies.

To *enter* a function is to run a copy of it that has hooks in its bytecode.
"""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal

from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.context import context
from npgrad.core import adapters, registry
from npgrad.errors import LIBRARY_FOLDERS, is_installed_file, user_site

SUPPORTED = (3, 11) <= sys.version_info[:2] <= (3, 14) and sys.implementation.name == "cpython"

# Who a function belongs to. "entered" code always gets hooks, and "numerical" code (NumPy's and
# SciPy's) gets them unless all its arguments are plain. npgrad's "core" and the "standard" library
# handle an Array as it is. "opaque" packages cannot take a tracked value.
Owner = Literal["entered", "numerical", "core", "standard", "opaque"]

# These wrap or copy the user's code and data, or compute in pure Python.
_ENTERED_STANDARD = {"functools", "contextlib", "copy", "statistics", "timeit"}
# These call the user's methods, so their Python is entered unless all its arguments are plain.
_CALLS_BACK_STANDARD = {"dataclasses", "collections", "heapq", "queue", "sched", "graphlib"}
_CALLS_BACK_STANDARD |= {"collections.abc", "_collections_abc", "configparser"}
# These keep arrays in compiled containers, which cannot hold a tracked one.
_OPAQUE = {"pandas", "matplotlib", "numba", "llvmlite", "torch", "jax", "sympy", "h5py"}
_OPAQUE |= {"cupy", "cupyx"}
# These modules of npgrad are NumPy programs like the user's, and they call the user's code.
ENTERED_MODULES = ("npgrad.nn", "npgrad.optim.training")
_STANDARD_FOLDER = sysconfig.get_path("stdlib")

_rewrite: Callable[[CodeType], CodeType]
_hooked_copies: dict[int, CodeType | None] = {}  # None for hooked or unreadable code.
_originals: dict[int, weakref.ref[CodeType]] = {}  # By the id of the hooked copy.
_copies: dict[int, dict[tuple[FunctionType, int], CodeType]] = {}  # By the id of the calling code.
_unreadable: dict[int, bool] = {}
# The global and the nonlocal names that each hooked copy assigns to.
_assigns_outside: dict[int, tuple[set[str], set[str]]] = {}
_owners: dict[int, Owner] = {}
_global_names: dict[int, tuple[str, ...]] = {}


def rewrites_with(rewrite: Callable[[CodeType], CodeType]) -> None:
    """Register the function that inserts the hooks. Importing it here would form a cycle."""
    global _rewrite
    _rewrite = rewrite


def owner_of_module(module: Any) -> Owner:
    """Return who the module of this name belongs to."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package == "npgrad":
        return "entered" if module.startswith(ENTERED_MODULES) else "core"
    if package in ("numpy", "scipy"):
        return "numerical"
    if package in sys.stdlib_module_names and package not in _ENTERED_STANDARD:
        # A user's own signal.py or code.py is not part of the standard library.
        file = getattr(sys.modules.get(package), "__file__", None)
        return "standard" if file is None or file.startswith(_STANDARD_FOLDER) else "entered"
    return "opaque" if package in _OPAQUE else "entered"


def remember(table: dict[int, Any], code: CodeType, value: Any) -> Any:
    """Keep ``value`` in the table for as long as the code object lives."""
    # By id: code objects hash slowly, and those from different files can be equal.
    table[id(code)] = value
    weakref.finalize(code, table.pop, id(code), None).atexit = False
    return value


def owner(f: FunctionType) -> Owner:
    """Return who a Python function belongs to."""
    found = _owners.get(id(f.__code__))
    if found is None:
        name = f.__globals__.get("__name__")
        registry.load_waiting(package="numpy")
        registry.load_for(name)
        adapters.load(str(name).partition(".")[0])
        found = owner_of_module(name)
        if found == "standard" and name in _CALLS_BACK_STANDARD:
            found = "numerical"
        # Generated code, such as lambdify's, may run in a copy of a module's namespace.
        if (
            found != "core"
            and getattr(sys.modules.get(name or ""), "__dict__", 0) is not f.__globals__
        ):
            found = "entered"
        remember(_owners, f.__code__, found)
    return found


def is_installed(code: CodeType) -> bool:
    """Return whether some code belongs to an installed package, and not to the user."""
    return is_installed_file(code.co_filename)


@functools.cache
def is_installed_module(name: str) -> bool:
    return is_installed_file(str(getattr(sys.modules.get(name), "__file__", "")))


def is_library_function(f: FunctionType) -> bool:
    """Return whether a function's globals are those of NumPy, SciPy, Python itself or npgrad."""
    module = f.__globals__.get("__name__")
    if owner(f) != "entered" or f.__code__.co_filename.startswith(LIBRARY_FOLDERS):
        return True
    return module in _ENTERED_STANDARD or module in _CALLS_BACK_STANDARD


def calling_frame() -> FrameType:
    """Return the innermost frame that is not npgrad's."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0]) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def is_called_by_a_library() -> bool:
    """Return whether the running hook was reached from the code of NumPy, SciPy or Python."""
    frame = calling_frame()
    module = frame.f_globals.get("__name__")
    is_its_own = getattr(sys.modules.get(module or ""), "__dict__", None) is frame.f_globals
    return is_its_own and owner_of_module(module) != "entered"


def global_names(code: CodeType) -> tuple[str, ...]:
    """Return the globals that some code reads or assigns, ignoring its nested functions."""
    if id(code) not in _global_names:
        instructions = dis.get_instructions(code)
        names = {i.argval for i in instructions if "GLOBAL" in i.opname or "_NAME" in i.opname}
        remember(_global_names, code, tuple(names & {*code.co_names}))
    return _global_names[id(code)]


def rewritten(code: CodeType) -> CodeType:
    """Return ``code`` with hooks, or unchanged if its bytecode is not understood."""
    if id(code) not in _hooked_copies:
        hooked = None
        if SUPPORTED:
            try:
                hooked = _rewrite(code)
            except (RecursionError, ImportError):
                raise  # The stack is full or the installation is broken; the code may be fine.
            except Exception:  # noqa: BLE001 - made by another tool, or too much for ``bytecode``.
                remember(_unreadable, code, True)
        if hooked is not None:
            remember(_hooked_copies, hooked, None)
            remember(_originals, hooked, weakref.ref(code))
            stores = [(i.opname, i.argval) for i in dis.get_instructions(code)]
            names = {name for op, name in stores if op == "STORE_GLOBAL"}
            cells = {name for op, name in stores if op == "STORE_DEREF"} & {*code.co_freevars}
            if names or cells:
                remember(_assigns_outside, hooked, (names, cells))
        remember(_hooked_copies, code, hooked)
    if id(code) in _unreadable and context.capture is not None:
        context.capture.runs_without_hooks(code.co_qualname)
    return _hooked_copies[id(code)] or code


def has_hooks(code: CodeType) -> bool:
    """Return whether a code object is a hooked copy."""
    return (
        id(code) in _hooked_copies
        and _hooked_copies[id(code)] is None
        and id(code) not in _unreadable
    )


def original_of(code: CodeType) -> CodeType | None:
    """Return the code that a hooked copy was made from, or ``None`` for other code."""
    return _originals[id(code)]() if id(code) in _originals else None


def with_hooks(f: Any) -> FunctionType:
    """Return a copy of a function that has hooks."""
    code = _hooked_copies.get(id(f.__code__)) or rewritten(f.__code__)
    if context.trace is not None:
        context.trace.observer.enters(f)
    result = FunctionType(code, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
    result.__qualname__ = f.__qualname__
    if id(code) in _assigns_outside and context.capture is not None:
        context.capture.leftovers.note_names(f, *_assigns_outside[id(code)])
    if f.__kwdefaults__:
        result.__kwdefaults__ = f.__kwdefaults__
    return result


def with_hooks_for_caller(f: Any) -> FunctionType:
    """Return a hooked copy for the calling line, so that its loops are compiled separately."""
    caller, offset = user_site()
    copies = _copies[id(caller)] if id(caller) in _copies else remember(_copies, caller, {})
    if (f, offset) not in copies:
        copies[f, offset] = f.__code__.replace()
    result = FunctionType(rewritten(copies[f, offset]), f.__globals__, None, f.__defaults__)
    result.__kwdefaults__ = f.__kwdefaults__
    return result


def special_method(kind: type, name: str) -> Any:
    """Look up an attribute on a class as Python does for operators and descriptors."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def is_entered(method: Any) -> bool:
    """Return whether an object is a Python function that capture enters."""
    return type(method) is FunctionType and owner(method) in ("entered", "numerical")


def entered_method(obj: Any, name: str) -> Any:
    """Return an object's special method if capture enters it, and otherwise ``None``."""
    method = special_method(type(obj), name)
    if type(method) is property and is_entered(method.fget):  # The property returns a bound method.
        return functools.partial(_through_property, method.fget)
    return method if is_entered(method) else None


def _through_property(getter: Any, obj: Any, /, *args: Any) -> Any:
    return call(call(getter, obj), *args)


def bound(obj: Any, name: str) -> Any:
    """Return an object's special method, bound as Python would bind it."""
    method = special_method(type(obj), name)
    if type(method) is property and method.fget and is_entered(method.fget):
        return call(method.fget, obj)
    getter = special_method(type(method), "__get__")
    return method if getter is None else getter(method, obj, type(obj))

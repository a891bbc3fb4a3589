"""Describes what callees do with their arguments, and what else they read or change.

A callee that capture does not enter is assumed to be pure only if a table here says so.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
from collections import deque
from enum import Enum, auto
from pathlib import Path
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from npgrad.capture.entered_functions import is_entered, owner, owner_of_module, special_method
from npgrad.capture.object_contents import CACHE, for_each_class, module_name
from npgrad.core import registry
from npgrad.errors import function_name

_UNBOUND = (MethodDescriptorType, WrapperDescriptorType)
_BOUND = (BuiltinFunctionType, MethodWrapperType)
CONTAINER_TYPES = (list, dict, deque, set, tuple)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Access(Enum):
    """How far a callee looks into its arguments without hooks."""

    NONE = auto()  # Capture enters it, or it only stores them or looks at their types.
    ITEMS = auto()  # It iterates over them or asks for their size, with hooks on the user's code.
    PYTREES = auto()  # It is npgrad's own code, which takes pytrees apart.
    ATTRIBUTES = auto()  # It copies or lists the attributes, and looks no further.
    ANY = auto()  # It may read attributes and call special methods.
    BY_NAME = auto()  # It may also read any property, as a format string can.


# Packages of the standard library, without a leading underscore.
_STORING_PACKAGES = _words("abc typing types weakref functools importlib")
_STORING = _words(
    "id hash isinstance issubclass callable type super getattr setattr hasattr delattr vars dir "
    "locals globals property staticmethod classmethod __build_class__ eval exec __new__ "
    "__setattr__ __getattribute__ __init__ __init_subclass__ __get__"
)
_STORING_METHODS = _words(
    "append appendleft insert copy clear reverse rotate keys values items popleft popitem"
)
_ITERATING = _words(
    "len iter next list tuple deque enumerate zip map filter sum min max sorted reduce extend sort "
    "heappush heappop heapify heappushpop heapreplace bisect_left bisect_right insort_left "
    "insort_right index count remove accumulate batched chain from_iterable combinations compress "
    "combinations_with_replacement cycle dropwhile filterfalse groupby islice pairwise "
    "permutations product repeat starmap takewhile tee zip_longest reversed set frozenset fromkeys"
)
# Capture runs these functions of ``operator`` through the hooks on the operators.
_THROUGH_HOOKS = _words("add sub mul truediv floordiv mod pow matmul getitem setitem")
CONVERSIONS = _words("abs round float complex int bool")

_PURE_PACKAGES = _STORING_PACKAGES | _words(
    "configparser contextvars inspect platform "
    "annotationlib array ast base64 binascii bisect blake2 builtins calendar cmath codecs "
    "collections collections_abc colorsys contextlib copy copyreg csv dataclasses datetime decimal "
    "difflib enum fnmatch fractions graphlib hashlib heapq itertools json keyword math md5 numbers "
    "operator pickle pprint py_warnings queue random re reprlib sha1 sha2 sha256 sha3 sha512 sre "
    "statistics string struct textwrap token tokenize traceback unicodedata warnings weakrefset "
    "uuid zlib"
)
_PURE_FUNCTIONS = {
    "sys": _words("_getframe exc_info exception getrecursionlimit getrefcount getsizeof intern"),
    "thread": _words("allocate_lock lock RLock _local get_ident"),
    "threading": _words("Lock RLock Condition __enter__ __exit__ notify Thread start join"),
    "concurrent": _words("ThreadPoolExecutor __enter__ __exit__ submit map result shutdown wait"),
    "posix": _words("cpu_count fspath sched_getaffinity"),
    "posixpath": _words("join basename dirname split splitext normpath"),
    "ntpath": _words("join basename dirname split splitext normpath"),
    "pathlib": _words("Path PurePath __truediv__ joinpath __fspath__ __str__"),
    "io": _words("StringIO BytesIO"),
    "logging": _words("getLogger"),
}
_PURE_LIBRARIES = _words("npgrad numpy scipy pandas sympy cupy cupyx numba xxhash")
# The impure exceptions in pure packages and libraries, by name and by module.
_IMPURE_FUNCTIONS = _words(
    "cache_clear pprint pp print_exc print_exception print_stack print_tb getmembers getsource "
    "print input open breakpoint now today utcnow reload uuid1 uuid4 uuid6 uuid7 uuid8 getnode "
    "set_printoptions loadtxt genfromtxt fromregex "
    "fromfile tofile save savez savez_compressed savetxt memmap open_memmap load_library load_npz "
    "save_npz to_csv to_excel to_feather to_hdf to_json to_parquet to_pickle to_sql"
)
_IMPURE_IN_ONE_PACKAGE = {
    ("numpy", "load"), ("numpy", "dump"), ("random", "SystemRandom"), ("pandas", "info"),
    ("pandas", "query"), ("pandas", "eval"), ("pandas", "get_option"),
}  # fmt: skip
CLOCKS = _words("datetime64 Timestamp to_datetime")  # These read a clock if they are given "now".
_IMPURE_MODULES = (
    "numpy.lib.npyio", "numpy.lib._npyio_impl", "numpy.lib.format", "numpy.lib._format_impl",
    "scipy.io", "scipy.datasets", "pandas.io", "cupy.random", "cupy._io", "importlib.resources",
)  # fmt: skip
SEEDED = _words("default_rng RandomState SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64 Random")
_SEEDS = SEEDED | _words("rng seed random_state")


# These read the environment and change nothing, so a guard can call them again.
_QUERIES = {
    id(f): f
    for f in (
        os.getenv, os.path.exists, os.path.isdir, os.path.isfile, Path.exists, Path.is_dir,
        Path.is_file, threading.Event.is_set,
    )
}  # fmt: skip


def is_query(f: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a guard can repeat this call, to check that its result is unchanged."""
    if id(f) not in _QUERIES or len(args) > 1 + (f is os.getenv):
        return False
    return all(isinstance(arg, str | float | int | Path | threading.Event | None) for arg in args)


def module_of(f: Any) -> str:
    """Return the name of the module that defines a callee."""
    if type(f) is FunctionType:
        return str(f.__globals__.get("__name__"))
    if isinstance(f, (*_UNBOUND, MethodWrapperType)):
        return f.__objclass__.__module__
    this = receiver(f)
    if isinstance(f, BuiltinFunctionType) and not f.__module__:
        cls = f.__self__ if isinstance(f.__self__, type) else type(this)
        return module_name(next(filter(is_compiled_class, cls.__mro__)))
    return _with_package(module_name(f if getattr(f, "__module__", None) else type(f)))


def _with_package(module: str) -> str:
    """Return a module's full name, since some of SciPy's Cython modules omit their package."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec.name if spec is not None and spec.name.endswith(f".{module}") else module


def name_of(f: Any) -> str:
    """Return a callee's own name, without running any of the user's code."""
    is_instance = is_python_class(type(f)) and not isinstance(f, type)
    return "" if is_instance else str(getattr(f, "__name__", ""))


def log_call(f: Any, args: tuple[Any, ...]) -> tuple[Any, int]:
    """Return the logger and the level of a call that logs or tests a level, or ``(None, 0)``."""
    if type(f) is not FunctionType or f.__module__ != "logging":
        return None, 0
    logger, rest = logging.root, args
    if args and isinstance(args[0], logging.Logger | logging.LoggerAdapter):
        logger, rest = args[0], args[1:]  # type: ignore[assignment]
    if f.__name__ in ("log", "isEnabledFor") and rest and type(rest[0]) is int:
        return logger, rest[0]
    level = logging.getLevelNamesMapping().get(f.__name__.upper().replace("EXCEPTION", "ERROR"))
    return (None, 0) if level is None else (logger, level)


def receiver(f: Any) -> Any:
    """Return the object that a compiled method is bound to, or ``None`` for other callees."""
    this = f.__self__ if isinstance(f, _BOUND) else None
    return None if isinstance(this, (ModuleType, type)) else this


def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")


def delegates(f: Any) -> bool:
    """Return whether capture unwraps this callee, and so sees the call of the function inside."""
    if type(f) in (MethodType, staticmethod, CACHE) or isinstance(f, functools.partial):
        return True
    if type(special_method(type(f), "__call__")) is FunctionType:
        return f not in registry.handlers if type(f).__hash__ is object.__hash__ else True
    if not isinstance(f, type) or (type(f) is type and f in registry.handlers):
        return False
    return is_entered(special_method(f, "__init__")) or is_entered(f.__new__)


def access(f: Any, args: tuple[Any, ...]) -> Access:
    """Return how far a call looks into its arguments and into the object that it is bound to."""
    if type(f) is FunctionType:
        if owner(f) == "core":
            return Access.PYTREES
        if is_entered(f) and f not in registry.handlers:
            return Access.NONE
    elif delegates(f):
        return Access.NONE
    name, module = name_of(f), module_of(f)
    if isinstance(f, type) and issubclass(f, BaseException):
        return Access.NONE
    if isinstance(f, type) and f is not tuple and issubclass(f, tuple):
        return Access.NONE
    if name in ("__reduce_ex__", "__reduce__", "__getstate__"):
        return Access.ATTRIBUTES
    is_unbound = isinstance(f, _UNBOUND) and f.__objclass__ in CONTAINER_TYPES and args
    if isinstance(this := args[0] if is_unbound else receiver(f), CONTAINER_TYPES):
        if name in _STORING_METHODS or (name == "pop" and not isinstance(this, dict)):
            return Access.NONE
        is_keyed = isinstance(this, dict) or name in ("add", "discard")
        return Access.ITEMS if name in _ITERATING or is_keyed else Access.ANY
    if module.startswith("concurrent.futures"):
        return Access.ITEMS  # The work that they are given runs with hooks.
    if type(this) is str and name.startswith("format"):
        return Access.BY_NAME
    if name in _STORING and (this is not None or module == "builtins"):
        return Access.NONE
    if owner_of_module(module) == "core":
        return Access.PYTREES
    if type(this).__name__ == "ContextVar":
        return Access.NONE
    if module.lstrip("_") not in sys.stdlib_module_names:
        return Access.ANY
    if name in _ITERATING and type(this) is not str:
        return Access.ITEMS
    if module == "inspect":
        return Access.ATTRIBUTES
    if f is dict and args and is_entered(special_method(type(args[0]), "__getitem__")):
        return Access.NONE if hasattr(type(args[0]), "keys") else Access.ANY
    if f is dict and all(type(arg) is dict or is_users_iterable(arg) for arg in args):
        return Access.ITEMS
    if module == "_operator" and name in _THROUGH_HOOKS:
        return Access.NONE
    if name in CONVERSIONS and args and is_entered(special_method(type(args[0]), f"__{name}__")):
        return Access.NONE
    return Access.NONE if _package(module) in _STORING_PACKAGES else Access.ANY


def is_users_iterable(obj: Any) -> bool:
    """Return whether ``dict`` would iterate over an object for pairs, which it does with hooks."""
    return is_python_class(type(obj)) and not hasattr(type(obj), "keys")


def may_draw(f: FunctionType) -> bool:
    """Return whether a library's function may create a random generator of its own."""
    return not _SEEDS.isdisjoint((*f.__code__.co_varnames, *f.__code__.co_names))


def is_pure_module(module: str) -> bool:
    """Return whether the objects of a library's module have no hidden state."""
    if module.startswith(_IMPURE_MODULES):
        return False
    package = _package(module)
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return package in (_PURE_PACKAGES if is_standard else _PURE_LIBRARIES)


def side_effect(f: Any, args: tuple[Any, ...] | None = None) -> str | None:
    """Describe what a call may do that a replay would not, as in "it prints", or return ``None``.

    The object that a method is bound to is judged separately, like any other argument.
    """
    module, name = module_of(f), name_of(f)
    if type(f) is FunctionType and owner(f) == "entered":
        return None
    if name in SEEDED and _package(module) in ("numpy", "random"):
        if args is None or all(arg is None for arg in args):
            return "it seeds a random generator from the operating system"
    if f is print:
        return "it prints"
    known = is_pure_module(module) or name in _PURE_FUNCTIONS.get(_package(module), ())
    is_clock = any(type(arg) is str and arg in ("now", "today") for arg in args or ())
    if name in _IMPURE_FUNCTIONS or (_package(module), name) in _IMPURE_IN_ONE_PACKAGE:
        known = False
    elif is_clock and name in CLOCKS:
        known = False
    elif receiver(f) is not None or isinstance(f, _UNBOUND) or is_python_class(f):
        known = known or not module.startswith(_IMPURE_MODULES)
    elif type(f).__name__ == "ufunc":
        known = True
    elif module == "builtins" and type(f).__name__ == "fortran":  # f2py names no module.
        known = _is_scipys(f)
    elif module == "builtins" and not isinstance(f, BuiltinFunctionType | type):
        known = False
    if known:
        return None
    shown = function_name(f)
    if "." not in shown and module != "builtins":
        shown = f"{_package(module)}.{shown}"
    return f"it calls {shown}, which may read or change something that compiled code would miss"


def _is_scipys(f: Any) -> bool:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("scipy.")]
    return any(vars(module).get(function_name(f)) is f for module in modules if module)


@for_each_class
def is_compiled_class(cls: type) -> bool:
    """Return whether a class is written in C, or made by a tool such as Cython or pybind11."""
    if cls.__flags__ & _IMMUTABLE or not cls.__flags__ & _HEAP:
        return True
    return any(isinstance(x, _UNBOUND) and x.__objclass__ is cls for x in vars(cls).values())


def is_python_class(cls: Any) -> bool:
    """Return whether ``cls`` is a Python class of the user's or of a package that is entered."""
    if not isinstance(cls, type) or is_compiled_class(cls):
        return False
    # A class that exec defined claims to be from builtins.
    module = module_name(cls)
    return module == "builtins" or owner_of_module(module) == "entered"


_IMMUTABLE, _HEAP = 1 << 8, 1 << 9  # Bits of ``type.__flags__``.

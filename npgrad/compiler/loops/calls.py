"""Translates calls of anything but a Python function: built-ins, classes, methods, libraries."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import heapq
import inspect
import itertools
import math
import numbers
from collections import deque
from collections.abc import Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from npgrad.capture import known_callees, python_loops
from npgrad.capture.call_hooks import REPLACED
from npgrad.capture.entered_functions import special_method
from npgrad.capture.hook_support import GENERATORS
from npgrad.compiler.loops import (
    arrays,
    attributes,
    builtin_handlers,  # noqa: F401 - importing it registers its handlers
    draws,
    inputs,
    library_calls,
    mappings,
    operators,
    records,
    scalars,
    sequences,
    stand_ins,
    wording,
)
from npgrad.compiler.loops.container_calls import DICT_METHODS, LIST_METHODS
from npgrad.compiler.loops.float_errors import ErrorState
from npgrad.compiler.loops.handlers import HANDLERS, Keywords, attempt, handles
from npgrad.compiler.loops.numpy_handlers import ARRAY_METHODS
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    UNBOUND,
    Array,
    Constant,
    Function,
    Invoke,
    Method,
    Number,
    Object,
    Result,
    Symbol,
    Tuple,
    Unsupported,
)
from npgrad.compiler.native.program import FLOAT64, INT64
from npgrad.core import forks, registry

STAND_INS: dict[Any, Any] = {
    sum: python_loops.sum_, any: python_loops.any_, all: python_loops.all_,
    filter: python_loops.filter_, functools.reduce: python_loops.reduce,
    divmod: stand_ins.divmod_, sorted: stand_ins.sorted_, round: stand_ins.round_,
}  # fmt: skip
for _module, _home, _names in [
    (itertools, python_loops, "accumulate chain count cycle islice"),
    (itertools, python_loops, "pairwise repeat starmap takewhile"),
    (itertools, stand_ins, "product combinations"),
    (math, stand_ins, "fsum prod dist isclose"),
    (np, stand_ins, "ndindex fromiter"),
    (bisect, stand_ins, "bisect_left bisect_right"),
    (heapq, stand_ins, "heappush heappop"),
    (dataclasses, stand_ins, "replace"),
]:
    STAND_INS |= {getattr(_module, name): getattr(_home, name) for name in _names.split()}
OUTSIDE_THE_SUPPORT = "an argument of a scipy.stats distribution is extreme or outside the support"
_READ_AS_WRITTEN = (stand_ins.__name__, python_loops.__name__, f"{__package__}.distributions")


def call(t: Translation, f: Symbol, args: Sequence[Symbol], keywords: Keywords) -> Result:
    if isinstance(f, Method):
        if isinstance(f.function, Constant) and type(f.function.value) is str:
            return _method(t, f.this, f.function.value, args, keywords)
        return Invoke(f.function, [f.this, *args], keywords)
    if isinstance(f, Tuple) and f.kind is functools.partial:
        function, given, named = f.items
        return Invoke(
            function,
            [*sequences.all_items(t, given), *args],
            mappings.items(t, named) | dict(keywords),
        )
    if method := attributes.special(t, f, "__call__"):
        return Invoke(method, [f, *args], keywords)
    # ``__enter__`` or ``__exit__`` of ``np.errstate``.
    if isinstance(f, Constant) and type(f.value) is ErrorState:
        return NONE
    if not isinstance(f, Constant) or not callable(f.value):
        raise Unsupported(f"it calls {wording.name_of_callee(f)}")
    function = f.value
    if function in (int, float) and not args and not keywords:
        return t.literal(function())
    if (
        function in HANDLERS
        and (result := attempt(HANDLERS[function], t, args, keywords)) is not None
    ):
        return result
    if function in STAND_INS:
        return Invoke(Constant(STAND_INS[function]), args, keywords)
    if type(function) is FunctionType and function.__module__ in _READ_AS_WRITTEN:
        defaults = mappings.as_symbol(t, function.__defaults__ or ())
        named = t.new(
            dict,
            {name: mappings.as_symbol(t, x) for name, x in (function.__kwdefaults__ or {}).items()},
        )
        return Invoke(
            Function(function.__code__, Constant(function.__globals__), (), defaults, named),
            args,
            keywords,
        )
    if known_callees.is_python_class(function) or function is SimpleNamespace:
        return _construct(t, function, args, keywords)
    is_of_pandas = known_callees.module_of(function).startswith("pandas.")
    if is_of_pandas and function.__name__ in ("isna", "notna") and len(args) == 1 and not keywords:
        return records.is_missing(t, args[0], inverts=function.__name__ == "notna")
    if inputs.is_distribution(function) and hasattr(function, "freeze"):
        named = t.new(dict, dict(keywords))
        return t.new(
            attributes.FROZEN,
            {"dist": f, "args": Tuple(tuple(map(arrays.stored, args))), "kwds": named},
        )
    if not _is_pure(function):
        raise Unsupported(f"it calls {wording.name_of_function(function)}")
    return _by_formula(t, function, args, keywords) or _library(t, function, args, keywords)


def _by_formula(
    t: Translation, f: Any, args: Sequence[Symbol], keywords: Keywords
) -> Invoke | None:
    """Return a call of the formula for a method of a SciPy distribution, if there is one."""
    if type(f) is not MethodType or not f.__module__.startswith("scipy.stats"):
        return None
    if (OUTSIDE_THE_SUPPORT, t.b.site) in t.hints:
        return None
    with forks.importing:  # SciPy is optional.
        from npgrad.compiler.loops.distributions import formula_for
    formula, given = formula_for(f.__self__, f.__name__), (*args, *keywords.values())
    if formula and all(
        isinstance(x, Number | Array) and x.dtype in (FLOAT64, INT64) for x in given
    ):
        return Invoke(Constant(formula[0]), [*map(Constant, formula[1:]), *args], keywords)
    return None


def _is_pure(f: Any) -> bool:
    if id(getattr(f, "__func__", f)) in REPLACED:
        return False
    if isinstance(f, np.ufunc) or isinstance(getattr(f, "__self__", None), np.ufunc):
        return not getattr(f, "__self__", f).__name__.endswith("(vectorized)")
    module = known_callees.module_of(f.__func__ if type(f) is MethodType else f)
    if (
        known_callees.side_effect(f.__func__ if type(f) is MethodType else f) is not None
        or "random" in module
    ):
        return False
    if (
        registry.lookup(f) is not None
        or module in ("math", "cmath")
        or f in (np.finfo, np.iinfo, np.dtype)
    ):
        return True
    function = getattr(f, "__func__", f)
    may_draw = type(function) is FunctionType and known_callees.may_draw(function)
    is_numerical = module.startswith(
        (
            "scipy.special",
            "scipy.stats",
            "scipy.linalg",
            "numpy.lib",
            "numpy.polynomial",
            "numpy._core.numeric",
            "numpy._core.shape_base",
        )
    )
    return (is_numerical and not may_draw and not f.__name__.startswith("set")) or (
        isinstance(f, type) and issubclass(f, np.generic)
    )


def _library(t: Translation, f: Any, args: Sequence[Symbol], keywords: Keywords) -> Result:
    keywords = dict(keywords)
    if type(f) is np.ufunc and f.nout == 1 and len(args) == f.nin + 1:
        *args, keywords["out"] = args
    out = keywords.get("out", NONE)
    if "where" not in keywords and isinstance(out, Array):
        del keywords["out"]
        return operators.write_into(t, out, _library(t, f, args, keywords))  # type: ignore[arg-type]
    if type(f) is np.ufunc and len(args) == f.nin and not keywords:
        return operators.elementwise(t, f, [sequences.as_numeric(t, x) for x in args])
    return library_calls.call(t, f, args, keywords)


def _construct(t: Translation, cls: Any, args: Sequence[Symbol], keywords: Keywords) -> Result:
    if cls is SimpleNamespace and not args:
        return t.new(cls, {name: arrays.stored(x) for name, x in keywords.items()})
    if (
        issubclass(cls, tuple)
        and hasattr(cls, "_fields")
        and special_method(cls, "__new__").__func__.__code__.co_name == "<lambda>"
    ):
        given = {
            name: mappings.as_symbol(t, x)
            for name, x in cls._field_defaults.items()
            if isinstance(x, numbers.Number | str | None)
        }
        positional = dict(zip(cls._fields, args, strict=False))
        given |= positional | dict(keywords)
        if (
            given.keys() == set(cls._fields)
            and len(args) <= len(cls._fields)
            and positional.keys().isdisjoint(keywords)
        ):
            return Tuple(tuple(arrays.stored(given[name]) for name in cls._fields), cls)
    is_plain = cls.__new__ is object.__new__ and type(cls).__call__ is type.__call__
    if (
        is_plain
        and attributes.is_instance(Object(cls))
        and not hasattr(cls, "__del__")
        and not inspect.isabstract(cls)
    ):
        return t.stand_in("construct", Constant(cls), *args, **keywords)
    raise Unsupported(f"it creates an instance of {cls.__name__}")


@handles(stand_ins.instance_of)
def _instance_of(t: Translation, cls: Constant) -> Result:
    return t.new(cls.value, {})


@handles(stand_ins.within_support)
def _within_support(t: Translation, holds: Number) -> Result:
    t.guard(scalars.truth(t, holds.x), OUTSIDE_THE_SUPPORT, (OUTSIDE_THE_SUPPORT, t.b.site))
    return NONE


@handles(stand_ins.undifferentiated)
def _undifferentiated(t: Translation, x: Number | Array) -> Result:
    library_calls.assume_constant_here(t, x := arrays.stored(x))
    return x


@handles(stand_ins.fields_of)
def _fields_of(t: Translation, obj: Symbol) -> Result:
    if isinstance(obj, Object) and hasattr(obj.kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(obj.kind) if field.init]
        found = {name: inputs.field(t, obj, name) for name in obj.kind.__dataclass_fields__}
        has_property = any(isinstance(special_method(obj.kind, x), property) for x in names)
        if list(found) == names and UNBOUND not in found.values() and not has_property:
            return t.new(dict, found)
    raise Unsupported("it calls dataclasses.replace on something other than a plain dataclass")


@handles(object.__init__)
def _object_init(t: Translation, this: Symbol) -> Result:
    return NONE


def _method(
    t: Translation, this: Symbol, name: str, args: Sequence[Symbol], keywords: Keywords
) -> Result:
    if isinstance(this, Number | Array):
        handler = ARRAY_METHODS.get(name) if isinstance(this, Array) else None
        result = handler and attempt(handler, t, [this, *args], keywords)
        if result is None and name in ("resize", "setflags", "tofile", "dump", "view", "byteswap"):
            raise Unsupported(f"it calls .{name}() of an array")
        return result or library_calls.call(t, name, [this, *args], keywords)
    if isinstance(this, Object) and issubclass(this.kind, GENERATORS):
        return draws.draw(t, this, name, args, keywords)
    if records.is_date(this) and not args and not keywords:
        return records.part_of_date(t, this, name)
    if isinstance(this, Object) and name == "to_numpy" and not args and not keywords:
        return records.values(t, this)
    table = (
        DICT_METHODS
        if mappings.is_mapping(this)
        else LIST_METHODS
        if isinstance(this, Object) and this.kind in (list, deque)
        else {}
    )
    if name == "_replace" and isinstance(this, Tuple) and not args:
        fields = dict(zip(this.kind._fields, this.items, strict=True))  # type: ignore[attr-defined]
        return _construct(t, this.kind, [], fields | dict(keywords))
    if name in table and (result := attempt(table[name], t, [this, *args], keywords)) is not None:
        return result
    raise Unsupported(f"it calls .{name}() of {wording.describe(this)}")

"""Loads outside objects as symbols: decides what becomes an input, and what is required of it.

Floats and the contents of arrays are inputs of the program. Ints and the lengths of arrays are
constants at first, and become inputs once they have been seen to change.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import REPLACED
from npgrad.capture.entered_functions import owner
from npgrad.capture.hook_support import GENERATORS, use
from npgrad.capture.object_contents import MISSING
from npgrad.capture.shadow_buffers import SHADOWED, resolve
from npgrad.compiler.loops import arrays, local_classes
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.translation import Requirement, Translation
from npgrad.compiler.loops.values import (
    IS_FLOAT,
    REALS,
    UNBOUND,
    Array,
    Constant,
    Function,
    Kinds,
    Method,
    Number,
    Object,
    Symbol,
    Tuple,
    Unsupported,
    dtype_of,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import Instruction
from npgrad.core import registry
from npgrad.core.values import HOST_CLASSES, SCALAR_TYPES, Value, is_differentiated
from npgrad.memory.view_geometry import is_writeable

MAX_ITEMS = 16  # A longer list or tuple is stored as columns.
ANY_FLOAT: Kinds = frozenset({int, float, np.float64})
_ATOMS = (str, bytes, type(None), type(...), np.dtype)
_CONSTANTS = (
    type,
    np.ufunc,
    type(np.sum),
    Enum,
    np.finfo,
    np.iinfo,
    property,
    staticmethod,
    classmethod,
)
_BOUND_TO_DATA = (list, dict, deque, np.ndarray, *GENERATORS)


def load(t: Translation, source: Source) -> Symbol:
    if source not in t.loaded:
        t.loaded[source] = symbol = _load(t, source, t.surroundings[source])
        t.origins.setdefault(symbol, source)
    return t.loaded[source]


def _data(x: Any) -> Any:
    return x._raw if type(x) in HOST_CLASSES else x


def is_numeric(x: Any) -> bool:
    """Return whether ``x`` is a number, an array, or a short plain tuple or list of those."""
    if type(x) in (tuple, list):
        return len(x) <= MAX_ITEMS and all(map(is_numeric, x))
    return type(_data(x)) in SCALAR_TYPES or type(_data(x)) is np.ndarray


def _load(t: Translation, source: Source, x: Any) -> Symbol:
    kind = type(_data(x))
    if kind in SCALAR_TYPES and elements.is_supported(np.dtype(kind)):
        return _number(t, source, x)
    if kind is np.ndarray and elements.is_supported(x.dtype):
        return _array(t, source, x)
    if isinstance(x, _ATOMS):
        t.require(source, partial(_is_same_atom, x))
        return Constant(x)
    if x is MISSING or is_constant(x):
        t.require(source, lambda y: y is x or (type(y) is kind is BuiltinFunctionType and y == x))
        t.classes_in_use.update(x.__mro__ if isinstance(x, type) else ())
        return UNBOUND if x is MISSING else Constant(x)
    if local_classes.is_local(kind):
        local_classes.require_instance(t, source, kind)
    else:
        t.require(source, lambda y: type(y) is kind)
    if kind is FunctionType:
        return _function(t, source, x)
    if kind is MethodType and not isinstance(x.__self__, GENERATORS):
        return Method(*(load(t, source.then("getattr", name)) for name in ("__func__", "__self__")))
    if isinstance(getattr(x, "__self__", None) if _is_bound(x) else None, _BOUND_TO_DATA):
        name = x.__name__
        t.require(source, lambda y: y.__name__ == name)
        return Method(Constant(name), load(t, source.then("getattr", "__self__")))
    if kind in (slice, range):
        parts = (source.then("getattr", name) for name in ("start", "stop", "step"))
        return Tuple(tuple(load(t, part) for part in parts), kind)
    if issubclass(kind, tuple) and len(x) <= MAX_ITEMS and ("long", source) not in t.hints:
        return Tuple(items(t, source), kind)
    if kind is partial:
        return Tuple(
            tuple(load(t, source.then("getattr", x)) for x in ("func", "args", "keywords")), kind
        )
    return _object(t, source, x)


def _is_same_atom(x: Any, found: Any) -> bool:
    use(found)  # Under jit, a string may have been formatted from a traced number.
    return type(found) is type(x) and bool(found == x)


def _is_bound(x: Any) -> bool:
    return (
        type(x) in (MethodType, BuiltinFunctionType)
        or type(x).__name__ == "cython_function_or_method"
    )


def is_constant(x: Any) -> bool:
    """Return whether an object is a constant of the translation, compared by identity alone."""
    if type(x) is FunctionType:
        return owner(x) != "entered" or x in registry.handlers or id(x) in REPLACED
    if type(x) is BuiltinFunctionType:
        return not isinstance(x.__self__, _BOUND_TO_DATA)
    if type(x).__module__.startswith("uarray"):  # The functions of scipy.fft.
        return True
    is_descriptor = type(x).__name__.endswith("_descriptor") or type(x).__name__ == "_tuplegetter"
    is_index_trick = x is np.r_ or x is np.c_
    return isinstance(x, _CONSTANTS) or is_descriptor or is_index_trick or is_distribution(x)


def is_distribution(x: Any) -> bool:
    """Return whether ``x`` is a distribution of ``scipy.stats`` that is not frozen."""
    is_generic = any(base.__name__.endswith("rv_generic") for base in type(x).__mro__)
    return is_generic and type(x).__module__.startswith("scipy.")


def items(t: Translation, source: Source) -> tuple[Symbol, ...]:
    """Load the items of a short sequence."""
    length = len(t.surroundings[source])
    t.require(source, lambda y: len(y) == length, ("long", source))
    return tuple(load(t, source.then("field", i)) for i in range(length))


def _number(t: Translation, source: Source, x: Any) -> Number:
    value = _data(x)
    kind = type(value)
    kinds: Kinds = t.hints.get(("kinds", source), frozenset()) & family(kind) | {kind}
    if kinds == {int} and is_differentiated(x):
        kinds = ANY_FLOAT
    if not kinds.isdisjoint({float, np.float64}) and ("varies", source) in t.hints:
        kinds |= ANY_FLOAT
    dtype = dtype_of(kinds)
    is_exact = dtype.kind in "biu"
    if is_exact and ("varies", source) not in t.hints and not isinstance(x, Value):
        t.require(source, lambda y: type(y) is kind and y == value, ("varies", source))
        return t.literal(value)
    limit = 2**63 if is_exact else 2**53

    def fits(y: Any) -> bool:
        data = _data(y)
        if type(data) not in kinds:
            return False
        is_whole = type(data) in (int, np.int64, np.uint64)
        return not is_whole or (abs(int(data)) < limit and not (is_exact and is_differentiated(y)))

    t.require(source, fits, ("varies", source))
    if not fits(x):
        raise Unsupported(f"the integer {source.name} is too large for compiled code")
    element = elements.load(t.b, t.input(dtype, 1, lambda s: s[source]), 0)
    if len(kinds) == 1:
        return t.number(element, kind)
    return Number(element, kinds, t.integer_input(lambda s: tag_of(type(_data(s[source])))))


def carried_kinds(kinds: Kinds) -> Kinds:
    """Return the types that a variable may have on entry, whichever iteration comes first."""
    has_floats = kinds <= REALS and any(tag_of(kind) & IS_FLOAT for kind in kinds)
    return kinds | ANY_FLOAT if has_floats else kinds


def lengths(
    t: Translation, source: Source, get: Callable[[Any], tuple[int, ...]]
) -> list[Instruction]:
    """Load the shape that ``get`` finds in an object, as constants or as inputs."""
    found = []
    for axis, length in enumerate(get(t.surroundings[source])):
        varies = ("length", source, axis) in t.hints and length != 1
        t.require(
            source,
            partial(_has_length, get, axis, None if varies else length),
            ("length", source, axis),
        )
        read = partial(lambda i, s: get(s[source])[i], axis)
        found.append(t.integer_input(read) if varies else t.b.constant(length))
    return found


def _has_length(get: Callable[[Any], tuple[int, ...]], axis: int, n: int | None, x: Any) -> bool:
    """Test one length. A varying length must not be 1, since only a constant 1 is broadcast."""
    return get(x)[axis] == n if n is not None else get(x)[axis] != 1


def is_plain_array(x: Any) -> bool:
    """Return whether ``x`` is an array on the CPU with no state other than its elements."""
    if type(x) is np.ndarray and SHADOWED:
        x = resolve(x, depth=0)
    return type(_data(x)) is np.ndarray and id(x) not in registry.annotated


def _array(t: Translation, source: Source, x: Any) -> Array:
    data = _data(x)
    dtype, ndim = data.dtype, data.ndim
    if not is_plain_array(x):
        raise Unsupported(
            f"{source.name} is on a GPU, or holds the trimmed coefficients of a polynomial"
        )
    t.require(source, lambda y: is_plain_array(y) and y.dtype == dtype and y.ndim == ndim)
    if ("overlaps", source) in t.hints and data.size and _owns(t.surroundings, source):
        return _part_of_owner(t, source, data)
    if (known := t.loaded.get(id(data))) is not None:
        first = t.interface.arrays[known.buffer]
        t.interface.requirements.append(Requirement(lambda s: _data(s[source]) is _data(s[first])))
        return known
    shape = lengths(t, source, lambda y: y.shape)
    size = None if None in [n.value for n in shape] else data.size
    buffer = t.input(dtype, size, lambda s: s.operand(source), is_array=True)
    t.interface.arrays[buffer] = source
    array = t.loaded[id(data)] = arrays.whole(t, buffer, shape, t.input_identity(source))
    return array


def _owns(s: Surroundings, source: Source) -> bool:
    """Return whether the array that owns this array's memory can be the input in its place."""
    part, whole = _data(s[source]), _data(s[source.then("owner")])
    offsets = (*part.strides, part.ctypes.data - whole.ctypes.data)
    is_aligned = not any(n % part.itemsize for n in offsets)
    return bool(
        type(whole) is np.ndarray
        and whole.flags.c_contiguous
        and whole.dtype == part.dtype
        and is_aligned
    )


def _part_of_owner(t: Translation, source: Source, data: Any) -> Array:
    owner_source, size = source.then("owner"), data.itemsize // (1 + (data.dtype.kind == "c"))
    t.interface.requirements.append(Requirement(lambda s: _owns(s, source)))
    whole = load(t, owner_source)
    assert isinstance(whole, Array)
    strides, is_writable = data.strides, is_writeable(data)
    t.require(source, lambda y: y.strides == strides and is_writeable(_data(y)) == is_writable)
    if data is _data(t.surroundings[owner_source]):
        t.interface.requirements.append(
            Requirement(lambda s: _data(s[source]) is _data(s[owner_source]))
        )
        return whole
    offset = t.integer_input(
        lambda s: (_data(s[source]).ctypes.data - _data(s[owner_source]).ctypes.data) // size
    )
    shape = lengths(t, source, lambda y: y.shape)
    part = arrays.view(whole, offset, shape, [t.b.constant(n // size) for n in strides])
    return replace(part, identity=t.b.constant(t.input_identity(source)), is_writable=is_writable)


def _function(t: Translation, source: Source, f: FunctionType) -> Function:
    code, cells = f.__code__, source.then("getattr", "__closure__")
    t.require(source, lambda y: y.__code__ is code)
    scope = load(t, source.then("scope"))
    closure = tuple(load(t, cells.then("field", i)) for i in range(len(code.co_freevars)))
    return Function(code, scope, closure, source=source)


def _object(t: Translation, source: Source, x: Any) -> Object:
    known = t.interface.objects.get(id(x))
    if known is None:
        known = t.interface.objects[id(x)] = Object(type(x), source)
    elif (first := known.source) is not None:
        t.interface.requirements.append(Requirement(lambda s: s[source] is s[first]))
    return known


def field(t: Translation, obj: Object, key: Any) -> Symbol:
    """Return a dict's item, an attribute, a cell's contents or a short list's items, as of now."""
    found = t.state.heap.get(obj, {}).get(key)
    return found if found is not None else initial(t, obj, key)


def initial(t: Translation, obj: Object, key: Any) -> Symbol:
    """Return the value that a field has before the loop."""
    source = obj.source
    if source is None:
        return UNBOUND
    if obj.kind is CellType:
        return load(t, source.then("contents"))
    if obj.kind in (list, deque):
        if (obj, key) not in t.loaded:  # For a table, ``start`` and ``stop`` are loaded already.
            t.loaded[obj, key] = Tuple(items(t, source))
        return t.loaded[obj, key]
    return load(t, source.then("field" if issubclass(obj.kind, dict) else "attribute", key))


def module_scope(t: Translation, module: Object, name: str) -> Object:
    assert module.source is not None and issubclass(module.kind, ModuleType)
    scope = load(t, module.source.then("module scope", name))
    assert isinstance(scope, Object)
    return scope

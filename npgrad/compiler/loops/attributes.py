"""Reads and sets attributes, following Python's rules for instances, classes and modules."""

from __future__ import annotations

import sys
from collections import deque
from functools import cached_property, partial
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from npgrad.capture.entered_functions import special_method
from npgrad.capture.hook_support import GENERATORS
from npgrad.capture.known_callees import is_python_class
from npgrad.compiler.loops import (
    arrays,
    columns,
    inputs,
    library_calls,
    local_classes,
    lowering,
    records,
    scalars,
    sequences,
    stand_ins,
    wording,
)
from npgrad.compiler.loops.sources import fixed
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    UNBOUND,
    Array,
    Constant,
    Function,
    Method,
    Number,
    Object,
    Result,
    Row,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)
from npgrad.core.values import SCALAR_TYPES

FROZEN = "frozen distribution"  # The kind of a frozen distribution that the loop creates.
_BASES = (object, SimpleNamespace)


def is_instance(x: Symbol) -> bool:
    """Return whether ``x`` is an object with only attributes for state and only Python methods."""
    if not isinstance(x, Object | Row) or not isinstance(x.kind, type):
        return False
    known = ("ABC", "Generic", "Protocol", "Namespace", "_AttributeHolder", "Holder")
    return (
        all(
            base in _BASES or is_python_class(base) or base.__name__ in known
            for base in x.kind.__mro__
        )
        and x.kind is not object
    )


def of_class(t: Translation, cls: type, name: str) -> Symbol:
    return inputs.load(t, local_classes.source_of(t, cls).then("class attribute", name))


def special(t: Translation, x: Symbol, name: str) -> Symbol | None:
    """Return the special method ``name`` if the user's class defines it in Python, or ``None``."""
    if not isinstance(x, Object | Row | Tuple) or not is_python_class(x.kind):
        return None
    if not isinstance(special_method(x.kind, name), type(special)):
        source = local_classes.source_of(t, x.kind).then("class attribute", name)
        if ("lacks", source) not in t.loaded:
            t.loaded["lacks", source] = True
            t.require(source, lambda found: not isinstance(found, type(special)))
        return None
    return of_class(t, x.kind, name)


def get(t: Translation, x: Symbol, name: str, default: Symbol | None = None) -> Result:
    def checked(found: Symbol, saved: Any) -> Result:
        if found is not UNBOUND:
            return found
        if (fallback := special(t, saved[0], "__getattr__")) and default is None:
            return t.invoke(fallback, saved[0], Constant(name))
        if default is None or fallback:
            raise Unsupported(f"{wording.describe(saved[0])} has no attribute {name}")
        return saved[1]

    return Then(lambda: _get(t, x, name), checked, [x, default or NONE])


def _get(t: Translation, x: Symbol, name: str) -> Result:
    if isinstance(x, Number | Array):
        return _of_numeric(t, x, name)
    if isinstance(x, Constant):
        return _of_constant(t, x.value, name)
    if isinstance(x, Function | Method):
        raise Unsupported(f"it uses .{name} of a function")
    if isinstance(x, Object) and records.is_record(x):
        return records.attribute(t, x, name)
    if records.is_date(x):
        return records.attribute_of_date(t, x, name)
    if isinstance(x, Object) and (x.kind is FROZEN or _is_frozen(x.kind)):
        return _of_frozen(t, x, name)
    if x.kind is super and isinstance(x, Tuple):
        return _of_super(t, x, name)
    if isinstance(x, Tuple) and x.kind in (slice, range) and name in ("start", "stop", "step"):
        return x.items[("start", "stop", "step").index(name)]
    if not isinstance(x.kind, type):
        raise Unsupported(f"it uses .{name} of an iterator")
    if isinstance(x, Object) and issubclass(x.kind, ModuleType):
        found = inputs.field(t, inputs.module_scope(t, x, name), name)
        if found is UNBOUND:
            raise Unsupported(f"it uses .{name} of a module that has not loaded that name yet")
        return found
    names: tuple[str, ...] = getattr(x.kind, "_fields", ())
    if name in names and issubclass(x.kind, tuple):
        return sequences.item(t, x, t.b.constant(names.index(name)))
    if name == "__class__":
        t.classes_in_use.add(x.kind)
        return Constant(x.kind)
    if is_instance(x) or (issubclass(x.kind, tuple) and is_python_class(x.kind)):
        return _of_instance(t, x, name)
    if name == "maxlen" and isinstance(x, Object) and x.kind is deque:
        limit = sequences.limit_of(t, x)
        return NONE if limit is None else t.literal(limit)
    if (
        issubclass(x.kind, (list, dict, deque, tuple, *GENERATORS))
        and callable(getattr(x.kind, name, None))
        and not is_python_class(x.kind)
    ):
        return Method(Constant(name), x)
    raise Unsupported(f"it uses .{name} of {wording.describe(x)}")


def _is_frozen(kind: Any) -> bool:
    return getattr(kind, "__name__", "") in ("rv_continuous_frozen", "rv_discrete_frozen")


def _unfrozen(frozen: Any) -> Any:
    """Return the distribution of ``scipy.stats`` from which ``frozen`` was made, or ``None``."""
    copy = frozen.dist
    found: Any = getattr(sys.modules["scipy.stats"], copy.name, None)
    return found if type(found) is type(copy) and (found.a, found.b) == (copy.a, copy.b) else None


def _of_frozen(t: Translation, x: Object, name: str) -> Symbol:
    """Return a frozen distribution's method, as the unfrozen one with its parameters bound."""
    if x.source is None:
        distribution = t.state.heap[x]["dist"].value
    else:
        distribution = _unfrozen(t.surroundings[x.source])
        t.require(x.source, lambda found: _unfrozen(found) is distribution)
    if name.removeprefix("log") not in ("pdf", "pmf", "cdf", "sf") or not hasattr(
        distribution, name
    ):
        raise Unsupported(f"it uses .{name} of a frozen scipy.stats distribution")
    given = (
        Constant(getattr(distribution, name)),
        *(inputs.field(t, x, k) for k in ("args", "kwds")),
    )
    return Tuple((Constant(stand_ins.call_frozen), Tuple(given), t.new(dict, {})), partial)


def _of_numeric(t: Translation, x: Number | Array, name: str) -> Symbol:
    if isinstance(x, Number):
        having = frozenset(kind for kind in x.kinds if hasattr(kind, name))
        if not having:
            return UNBOUND
        x = scalars.narrowed(t, x, having, f"a Python number has no attribute {name}")
    elif not hasattr(np.ndarray, name):
        return UNBOUND
    shape = x.shape if isinstance(x, Array) else ()
    match name:
        case "shape":
            return Tuple(tuple(map(t.integer, shape)))
        case "ndim":
            return t.integer(len(shape))
        case "size":
            return t.integer(t.b.product(shape))
        case "dtype":
            return Constant((x if isinstance(x, Array) else scalars.settled(t, x)).dtype)
        case "real" | "imag" if x.dtype.kind == "c":
            return (
                lowering.part_of(t, x, name)
                if isinstance(x, Array)
                else scalars.operate(t, f"np.{name}", x)
            )
        case "real":
            return x
        case "T":
            return arrays.transpose(x, range(x.ndim)[::-1]) if isinstance(x, Array) else x
        case "mT" | "imag":
            return library_calls.call(t, name, [x])
    if not callable(getattr(np.ndarray if isinstance(x, Array) else next(iter(x.kinds)), name)):
        raise Unsupported(f"it uses .{name} of an array")
    return Method(Constant(name), x)


def _of_constant(t: Translation, obj: Any, name: str) -> Result:
    if is_python_class(obj) and special_method(obj, name) is not None:
        return _bound(t, of_class(t, obj, name), None, obj)
    if is_python_class(type(obj)) and not isinstance(obj, type):  # A member of an enumeration.
        return inputs.load(t, fixed(obj).then("getattr", name))
    found = getattr(obj, name, UNBOUND)
    if found is UNBOUND:
        return UNBOUND
    return t.literal(found) if type(found) in SCALAR_TYPES else Constant(found)


def _bound(t: Translation, found: Symbol, this: Symbol | None, cls: type) -> Result:
    """Apply the descriptor protocol to a class attribute, for ``this`` or for the class itself."""
    value = found.value if isinstance(found, Constant) else None
    if isinstance(value, staticmethod | classmethod):
        t.classes_in_use.add(cls)
        function = inputs.load(t, fixed(value).then("getattr", "__func__"))
        return function if isinstance(value, staticmethod) else Method(function, Constant(cls))
    if this is None:
        return found
    if type(value) is property:
        return t.invoke(inputs.load(t, fixed(value).then("getattr", "fget")), this)
    if isinstance(found, Function) or hasattr(type(value), "__get__") and callable(value):
        return Method(found, this)
    kind = getattr(found, "kind", type(value))
    if hasattr(kind, "__get__"):
        raise Unsupported(f"it reads an attribute through a descriptor of class {kind.__name__}")
    return found


def _of_instance(t: Translation, x: Object | Row | Tuple, name: str) -> Result:
    cls = x.kind
    if special(t, x, "__getattribute__") or name == "__dict__":
        raise Unsupported(
            f"it reads .{name} of {wording.describe(x)} through __getattribute__ or __dict__"
        )
    descriptor = special_method(cls, name)
    is_slot = type(descriptor) is MemberDescriptorType
    if (
        isinstance(x, Tuple)
        or issubclass(cls, tuple)
        or (hasattr(type(descriptor), "__set__") and not is_slot)
    ):
        return _bound(t, of_class(t, cls, name), x, cls)

    def or_of_class(own: Symbol, saved: Any) -> Result:
        if own is not UNBOUND or is_slot:
            return own
        if isinstance(descriptor, cached_property):
            raise Unsupported(f"it reads the cached property .{name} for the first time")
        return _bound(t, of_class(t, cls, name), saved[0], cls)

    if isinstance(x, Row):
        return Then(
            lambda: columns.item(t, x.source.then("attributes", name), x.index), or_of_class, [x]
        )
    return or_of_class(inputs.field(t, x, name), [x])


def _of_super(t: Translation, proxy: Tuple, name: str) -> Result:
    cls, this = proxy.items
    if not isinstance(cls, Constant) or not is_instance(this):
        raise Unsupported("it calls super() outside a method of an instance")
    order = this.kind.__mro__  # type: ignore[union-attr]
    base = next((base for base in order[order.index(cls.value) + 1 :] if name in vars(base)), None)
    return UNBOUND if base is None else _bound(t, of_class(t, base, name), this, order[0])


def set_(t: Translation, x: Symbol, name: str, value: Symbol, directly: bool = False) -> Result:
    """Set an attribute. With ``directly``, skip ``__setattr__``, as ``object.__setattr__`` does."""
    if isinstance(x, Array) and name in ("real", "imag") and x.dtype.kind == "c":
        arrays.assign(t, lowering.part_of(t, x, name), sequences.as_numeric(t, value))
        return NONE
    if isinstance(x, Object) and isinstance(x.kind, type) and issubclass(x.kind, ModuleType):
        t.set(inputs.module_scope(t, x, name), name, arrays.stored(value))
        return NONE
    if not isinstance(x, Object | Row) or not is_instance(x):
        raise Unsupported(f"it assigns to .{name} of {wording.describe(x)}")
    if not directly and (setter := special(t, x, "__setattr__")):
        return t.invoke(setter, x, Constant(name), value)
    descriptor = special_method(x.kind, name)
    is_slot = type(descriptor) is MemberDescriptorType
    if type(descriptor) is property and descriptor.fset:
        of_class(t, x.kind, name)
        return t.invoke(inputs.load(t, fixed(descriptor).then("getattr", "fset")), x, value)
    if not is_slot and (hasattr(type(descriptor), "__set__") or not x.kind.__dictoffset__):
        raise Unsupported(
            f"it assigns to .{name} of {wording.describe(x)}, which is not an ordinary attribute"
        )
    if isinstance(x, Row):
        columns.write(t, x.source.then("attributes", name), x.index, value)
    else:
        t.set(x, name, arrays.stored(value))
    return NONE

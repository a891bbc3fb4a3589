"""Translates operators, subscripts, truth tests and iteration, for any kind of symbol."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.loops import (
    arrays,
    attributes,
    computed_keys,
    indexing,
    iterators,
    library_calls,
    mappings,
    records,
    reductions,
    scalars,
    sequences,
    wording,
)
from npgrad.compiler.loops.arrays import Numeric
from npgrad.compiler.loops.translation import Requirement, Translation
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
from npgrad.compiler.native.elements import NoNativeCode
from npgrad.core import registry
from npgrad.core.primitive import Primitive
from npgrad.core.values import raw

MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def elementwise(t: Translation, function: Any, xs: Sequence[Numeric]) -> Symbol:
    """Apply an operator or a ufunc to numbers and arrays."""
    primitive = registry.lookup(function)
    try:
        if (
            function in (operator.matmul, np.matmul)
            and isinstance(xs[0], Array)
            and isinstance(xs[1], Array)
        ):
            product = reductions.matmul(t, xs[0], xs[1], np.result_type(xs[0].dtype, xs[1].dtype))
            return product if product.ndim else arrays.scalar(t, product)
        if isinstance(primitive, Primitive) and primitive.ufunc is not None:
            return arrays.elementwise(t, primitive, xs)
    except NoNativeCode:
        pass
    return library_calls.call(t, function, xs)


def write_into(t: Translation, target: Symbol, result: Symbol) -> Symbol:
    """Write a result into an array, as ``out=`` and the in-place operators do."""
    if not isinstance(target, Array) or not isinstance(result, Number | Array):
        raise Unsupported("out= is given something other than an array")
    if (
        not np.can_cast(result.dtype, target.dtype, "same_kind")
        or getattr(result, "ndim", 0) > target.ndim
    ):
        raise Unsupported(
            "a result does not fit the shape or dtype of the array that it is written to"
        )
    arrays.assign(t, target, result)
    return arrays.stored(target)


def binary(t: Translation, name: str, a: Symbol, b: Symbol, in_place: bool = False) -> Result:
    reflected = f"__{MIRRORED.get(name, 'r' + name)}__"
    attempts = [(f"__i{name}__", 0)] * in_place + [(f"__{name}__", 0), (reflected, 1)]
    methods = [
        (found, side)
        for method, side in attempts
        if (found := attributes.special(t, (a, b)[side], method))
    ]
    if methods:
        if isinstance(a, Array) or (
            isinstance(b, Object | Row | Tuple) and getattr(a, "kind", None) in b.kind.__mro__[1:]
        ):
            raise Unsupported(
                f"it applies {wording.operator_sign(name)} to {wording.describe(a)} and "
                f"{wording.describe(b)}, whose classes may both define it"
            )
        return _first_that_works(t, methods, a, b)
    is_numeric = isinstance(a, Number), isinstance(b, Number)
    if isinstance(a, Array) or isinstance(b, Array) or all(is_numeric):
        if in_place and not isinstance(a, Number | Array):
            raise Unsupported(
                f"it applies {wording.operator_sign(name)}= to {wording.describe(a)} and an array"
            )
        if name in ("eq", "ne") and (isinstance(a, Constant) or isinstance(b, Constant)):
            raise Unsupported("it compares an array with something other than numbers")
        xs = [sequences.as_numeric(t, a), sequences.as_numeric(t, b)]
        result = elementwise(t, getattr(operator, f"__{name}__"), xs)
        return write_into(t, a, result) if in_place and isinstance(a, Array) else result
    if name in ("eq", "ne"):
        return _equal(t, a, b, name == "eq")
    return _on_sequences(t, name, a, b, in_place)


def _first_that_works(t: Translation, methods: Sequence[Any], a: Symbol, b: Symbol) -> Result:
    def checked(result: Symbol, saved: Sequence[Symbol]) -> Result:
        if not (isinstance(result, Constant) and result.value is NotImplemented):
            return result
        if len(methods) == 1:
            raise Unsupported("the method for an operator returns NotImplemented")
        return _first_that_works(t, methods[1:], *saved)

    method, side = methods[0]
    return Then(lambda: t.invoke(method, *((b, a) if side else (a, b))), checked, [a, b])


def _equal(t: Translation, a: Symbol, b: Symbol, is_equality: bool) -> Symbol:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return t.boolean(bool(a.value == b.value) == is_equality)
    if computed_keys.is_text(a) and computed_keys.is_text(b):
        holds = t.b.op("eq", computed_keys.code_of_text(t, a), computed_keys.code_of_text(t, b))
        return t.boolean(holds if is_equality else t.b.op("not", holds))
    if records.is_record(a) or records.is_record(b):
        raise Unsupported("it applies == or != to a pandas object or a structured array")
    if any(isinstance(x, Constant) and isinstance(x.value, str | None) for x in (a, b)):
        if not any(
            isinstance(x, Object | Row)
            and not sequences.is_sequence(x)
            and not attributes.is_instance(x)
            for x in (a, b)
        ):
            return t.boolean(not is_equality)
    if isinstance(a, Tuple) and isinstance(b, Tuple) and a.kind is b.kind is tuple:
        pairs = list(zip(a.items, b.items, strict=False))
        if all(isinstance(x, Number) and x.dtype.kind in "biu" for pair in pairs for x in pair):
            same = [scalars.operate(t, "operator.eq", *pair).x for pair in pairs]  # type: ignore[arg-type]
            holds = t.all_of([len(a.items) == len(b.items), *same])  # type: ignore[list-item]
            return t.boolean(holds if is_equality else t.b.op("not", holds))
    if (
        attributes.is_instance(a)
        and attributes.is_instance(b)
        and not attributes.special(t, a, "__eq__")
    ):
        is_same: Any = identical(t, a, b).x
        return t.boolean(is_same if is_equality else t.b.op("not", is_same))
    raise Unsupported(f"it compares {wording.describe(a)} with {wording.describe(b)}")


def _on_sequences(t: Translation, name: str, a: Symbol, b: Symbol, in_place: bool) -> Result:
    kinds = getattr(a, "kind", None), getattr(b, "kind", None)
    if name == "add" and all(isinstance(x, Constant) and type(x.value) is str for x in (a, b)):
        return Constant(a.value + b.value)  # type: ignore[union-attr]
    if name in ("lt", "gt") and kinds == (tuple, tuple):
        return t.stand_in("precedes", *((a, b) if name == "lt" else (b, a)))
    if name == "add" and in_place and kinds[0] is list:
        return Then(lambda: t.stand_in("extend", a, b), lambda _, saved: saved[0], [a])
    if name == "add" and kinds == (list, list):
        first, second = sequences.known_items(t, a), sequences.known_items(t, b)
        if first is None or second is None:
            return t.stand_in("joined", a, b)
        return sequences.new_list(t, [*first, *second])
    if name == "add" and kinds == (tuple, tuple):
        return Tuple((*sequences.all_items(t, a), *sequences.all_items(t, b)))
    items, count = (b, a) if isinstance(a, Number) else (a, b)
    kind = getattr(items, "kind", None)
    if (
        name == "mul"
        and isinstance(count, Number)
        and kind in (list, tuple)
        and not in_place
        and count.kinds == {int}
    ):
        known = sequences.known_items(t, items)
        if known is not None and count.value is not None and count.value * len(known) <= 16:
            return (
                Tuple(known * count.value)
                if kind is tuple
                else sequences.new_list(t, known * count.value)
            )
        if kind is list:
            return t.stand_in("repeated", items, count)
    if (
        isinstance(count, Number)
        and kind in (list, tuple)
        and all(issubclass(k, np.floating) for k in count.kinds)
        and name != "mul"
    ):
        return binary(t, name, sequences.as_numeric(t, a), sequences.as_numeric(t, b))
    raise Unsupported(
        f"it applies {wording.operator_sign(name)} to {wording.describe(a)} and "
        f"{wording.describe(b)}"
    )


def unary(t: Translation, name: str, x: Symbol) -> Result:
    if method := attributes.special(t, x, f"__{name}__"):
        return t.invoke(method, x)
    if not isinstance(x, Number | Array):
        raise Unsupported(f"it applies {wording.operator_sign(name)} to {wording.describe(x)}")
    return elementwise(t, getattr(operator, name), [x])


def identical(t: Translation, a: Symbol, b: Symbol) -> Number:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return t.boolean(a.value is b.value)
    if isinstance(a, Array) and isinstance(b, Array):
        t.guard(
            t.all_of([t.b.op("not", t.b.op("eq", x.identity, 0)) for x in (a, b)]),
            "it compares two arrays with 'is', and one was taken from a list",
        )
        sources = t.interface.identities
        t.interface.requirements.append(
            Requirement(lambda s: len({id(raw(s[x])) for x in sources}) == len(sources))
        )
        return t.boolean(t.b.op("eq", a.identity, b.identity))
    if isinstance(a, Row) and isinstance(b, Row) and a.source == b.source:
        t.require(a.source, lambda items: len(set(map(id, items))) == len(items))
        return t.boolean(t.b.op("eq", a.index, b.index))
    if (
        isinstance(a, Number)
        and isinstance(b, Number)
        and bool in a.kinds | b.kinds
        and len(a.kinds) == len(b.kinds) == 1
    ):
        return scalars.operate(t, "operator.eq", a, b) if a.kinds == b.kinds else t.boolean(False)
    if isinstance(a, Object) and isinstance(b, Object):
        if a is not b and not t.state.shared.isdisjoint({a, b}):
            raise Unsupported("it compares an item of a growing list with 'is'")
        if a is not b and (first := a.source) and (second := b.source):
            t.require_both(first, second, operator.is_not)
        return t.boolean(a is b)
    may_be_one = {Object, Row} == {type(a), type(b)} or {Function, Method} >= {type(a), type(b)}
    if type(a) is type(b) or may_be_one:
        raise Unsupported(f"it compares {wording.describe(a)} and {wording.describe(b)} with 'is'")
    return t.boolean(False)


def truth(t: Translation, x: Symbol) -> Result:
    """Return ``bool(x)``, as a ``Number``."""
    if isinstance(x, Number | Array):
        return t.boolean(scalars.truth(t, arrays.scalar(t, x).x))
    if isinstance(x, Constant):
        return t.boolean(bool(x.value))
    if method := attributes.special(t, x, "__bool__") or attributes.special(t, x, "__len__"):
        return Then(lambda: t.invoke(method, x), lambda result, _: truth(t, result))
    if (sequences.is_sequence(x) and not records.is_record(x)) or mappings.is_mapping(x):
        return t.boolean(t.b.op("lt", 0, length(t, x).x))  # type: ignore[union-attr, arg-type]
    if isinstance(x, Function | Method) or attributes.is_instance(x):
        return t.boolean(True)
    raise Unsupported(f"it uses {wording.describe(x)} as a condition")


def length(t: Translation, x: Symbol) -> Result:
    if method := attributes.special(t, x, "__len__"):
        return t.invoke(method, x)
    if isinstance(x, Object | Row) and mappings.is_mapping(x):
        return t.integer(mappings.length(t, x))
    if isinstance(x, Object) and records.is_record(x):
        return t.integer(records.length(t, x))
    if not sequences.is_sequence(x):
        raise Unsupported(f"it calls len on {wording.describe(x)}")
    return t.integer(sequences.length(t, x))


def contains(t: Translation, container: Symbol, x: Symbol) -> Result:
    if method := attributes.special(t, container, "__contains__"):
        return Then(lambda: t.invoke(method, container, x), lambda result, _: truth(t, result))
    if isinstance(container, Object | Row) and mappings.is_mapping(container):
        return Then(
            lambda: mappings.look_up(t, container, x),
            lambda found, _: t.boolean(found is not UNBOUND),
        )
    if isinstance(container, Object) and container.kind in (set, frozenset) and container.source:
        return t.boolean(t.b.op("le", 0, computed_keys.position(t, container.source, x)))
    if records.is_record(container):
        raise Unsupported(f"it uses 'in' on {wording.describe(container)}")
    if (
        isinstance(container, Constant)
        and isinstance(x, Constant)
        and type(x.value) is type(container.value) is str
    ):
        return t.boolean(x.value in container.value)
    is_flat = sequences.is_sequence(container) and getattr(container, "ndim", 1) == 1
    if (
        not is_flat
        or isinstance(container, Constant)
        or not (isinstance(x, Number | Constant | Tuple) or computed_keys.is_text(x))
    ):
        raise Unsupported(f"it uses 'in' on {wording.describe(container)}")
    return t.stand_in("contains", container, x)


def index_items(t: Translation, index: Symbol) -> list[Symbol]:
    items = index.items if isinstance(index, Tuple) and issubclass(index.kind, tuple) else [index]
    return [
        x
        if isinstance(x, Constant | Number) or getattr(x, "kind", None) is slice
        else sequences.as_numeric(t, x)
        for x in items
    ]


def subscript(t: Translation, x: Symbol, index: Symbol) -> Result:
    if isinstance(x, Array):
        return indexing.read(t, arrays.stored(x), index_items(t, index))
    if method := attributes.special(t, x, "__getitem__"):
        return t.invoke(method, x, index)
    if isinstance(x, Object | Row) and mappings.is_mapping(x):
        return mappings.subscript(t, x, index)
    if isinstance(x, Object) and records.is_record(x):
        return records.subscript(t, x, index)
    if sequences.is_sequence(x):
        return sequences.subscript(t, x, index)
    if isinstance(x, Constant) and (x.value is np.r_ or x.value is np.c_):
        return library_calls.call(t, type(x.value).__getitem__, [x, index])
    raise Unsupported(f"it indexes {wording.describe(x)}")


def store_subscript(t: Translation, x: Symbol, index: Symbol, value: Symbol) -> Result:
    if isinstance(x, Array):
        indexing.write(t, arrays.stored(x), index_items(t, index), sequences.as_numeric(t, value))
    elif method := attributes.special(t, x, "__setitem__"):
        return t.invoke(method, x, index, value)
    elif isinstance(x, Object | Row) and mappings.is_mapping(x):
        return mappings.store(t, x, index, value)
    elif isinstance(x, Object | Row) and x.kind in (list, deque):
        sequences.set_item(t, x, index, value)
    else:
        raise Unsupported(f"it assigns to an item of {wording.describe(x)}")
    return NONE


def iterate(t: Translation, x: Symbol) -> Result:
    if iterators.is_iterator(x):
        return x
    if method := attributes.special(t, x, "__iter__"):
        return t.invoke(method, x)
    if isinstance(x, Object | Row) and mappings.is_mapping(x):
        x = mappings.view(t, x)
        if (known := mappings.viewed(t, x)) is not None:
            x = Tuple(known)
    return iterators.over(t, arrays.stored(x))

"""The hooks on operators and truth tests, through which the ``operator`` module also runs."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from npgrad.capture import comparisons, dict_keys, subclass_methods, tie_detection
from npgrad.capture.array_likes import as_numbers, is_other_array, is_subclass_instance, plain_type
from npgrad.capture.cache_keys import is_tracked_key
from npgrad.capture.call_hooks import call, choose_for, is_traced_int, with_plain_ints
from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import bound, entered_method, special_method, with_hooks
from npgrad.capture.hook_support import (
    BUILT_IN,
    CONTAINERS,
    NUMERIC,
    SYMBOLS,
    Done,
    before_write,
    hand_over,
    use,
)
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.numpy_calls import formatted
from npgrad.capture.object_arrays import ARITHMETIC, for_each, holds_objects
from npgrad.capture.shadow_buffers import (
    INERT,
    SHADOWED,
    are_resolved,
    guard_inputs,
    is_tracked,
    may_be_tracked,
    resolve,
    shadow_for_write,
)
from npgrad.capture.stamps import Stamp, stays_a_stamp
from npgrad.core.adapters import stand_in
from npgrad.core.operands import as_operand, holds_duck
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES, Value, raw

ndarray = np.ndarray
_ARRAYS = NUMERIC | {ndarray}
_COMPARED_BY_ITEM = (list, tuple, dict)
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@cache
def binary(name: str, in_place: bool) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Return the hook for one binary operator or comparison."""
    is_arithmetic = getattr(operator, f"__{name}__") in ARITHMETIC.values()

    def hook(a: Any, b: Any) -> tuple[Any, Any]:
        if type(a) in NUMERIC and type(b) in NUMERIC:
            return b, a
        if not in_place and type(a) in _ARRAYS and type(b) in _ARRAYS:
            has_objects = (type(a) is ndarray and a.dtype.hasobject) or (
                type(b) is ndarray and b.dtype.hasobject
            )
            if has_objects and is_arithmetic and (holds_objects(a) or holds_objects(b)):
                return None, Done(for_each(getattr(operator, f"__{name}__"), a, b))
            if not SHADOWED or (context.trace is None and are_resolved((a, b))):
                return b, a
        return _operands(a, b, name, in_place)

    def comparison(a: Any, b: Any) -> tuple[Any, Any]:
        if type(a) in SCALAR_TYPES and type(b) in SCALAR_TYPES:
            return b, a
        if isinstance(a, _COMPARED_BY_ITEM) and _compare_as_containers(a, b, name):
            return None, Done(comparisons.compare_containers(name, a, b))
        b, a = hook(a, b)
        if isinstance(a, Value) or isinstance(b, Value):
            if (result := tie_detection.compare(name, a, b)) is not None:
                return None, Done(result)
        return b, a

    return comparison if name in _MIRRORED else hook


def _compare_as_containers(a: Any, b: Any, name: str) -> bool:
    if type(a) is not type(b) or entered_method(a, f"__{name}__"):
        return False
    if isinstance(a, dict) and (type(a) is not dict or name not in ("eq", "ne")):
        return False
    return comparisons.needs_hooks(a) or comparisons.needs_hooks(b)


def _is_known_by_identity(kind: Any) -> bool:
    return kind is BuiltinFunctionType or (
        kind.__eq__ is object.__eq__ and kind.__ne__ is object.__ne__
    )


def _operands(a: Any, b: Any, name: str, in_place: bool) -> tuple[Any, Any]:
    left, right = type(a), type(b)
    if stays_a_stamp(name, a, b):
        return b, a
    if isinstance(a, Stamp) or (isinstance(b, Stamp) and left is not str):
        hand_over(a, b)
    if left is str and name == "mod":
        return None, Done(formatted(operator.mod, a, b))
    if name in ("eq", "ne") and _is_known_by_identity(left) and _is_known_by_identity(right):
        return b, a
    if name in _MIRRORED and left in BUILT_IN and right in BUILT_IN:
        hand_over(a, b)
    if left in CONTAINERS and right is not ndarray and right in BUILT_IN:
        if name in _MIRRORED:
            guard_inputs((a, b))
        if in_place and left is list:
            use(b)
        if in_place and left is list and context.capture is not None and may_be_tracked(b):
            context.capture.leftovers.note_container(a, len(a))
        return b, a
    if not (left is ndarray or left in BUILT_IN) or not (right is ndarray or right in BUILT_IN):
        if (is_other_array(a) or is_other_array(b)) and (may_be_tracked(a) or may_be_tracked(b)):
            return None, _by_methods(stand_in(a, in_place), stand_in(b), name, in_place, True)
        if (done := _by_methods(a, b, name, in_place)) is not None:
            return None, done
    if in_place and left is list:
        return iterable(b) if name == "add" else b, a
    hand_over(a, b)
    b = _as_operand(b, a)
    if in_place and isinstance(a, ndarray):
        before_write(a)
        target = shadow_for_write(a, b) if is_tracked(b) else resolve(a, depth=0)
        if target is not a:
            getattr(operator, f"__i{name}__")(target, b)
            return None, Done(a)
        return b, a
    return b, _as_operand(a, b)


def _as_operand(x: Any, other: Any) -> Any:
    if isinstance(x, ndarray):
        return resolve(x, depth=isinstance(other, Value)) if SHADOWED or x.dtype.hasobject else x
    if type(x) in (list, tuple) and isinstance(other, ndarray | np.floating | Value):
        x = as_numbers(x)
        return as_operand(x) if holds_duck(x) and not isinstance(other, Value) else x
    return x


def _by_methods(a: Any, b: Any, name: str, in_place: bool, always: bool = False) -> Done | None:
    """Apply an operator by Python's rules for special methods.

    Unless ``always`` is set, return ``None`` if none of the methods is one that capture enters.
    """
    reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"
    attempts = [(a, f"__{name}__", b)]
    left, right = (plain_type(x) if always else type(x) for x in (a, b))
    if left is not right or name in _MIRRORED:
        overrides = name in _MIRRORED or (
            special_method(right, reflected) is not special_method(left, reflected)
        )
        subclass = left is not right and left in right.__mro__ and overrides
        attempts.insert(0 if subclass or left in CONTAINERS else 1, (b, reflected, a))
    if in_place:
        attempts.insert(0, (a, f"__i{name}__", b))
    if not (always or any(entered_method(this, method) for this, method, _ in attempts)):
        return None
    for this, method_name, other in attempts:
        if any(method_name in vars(base) for base in type(this).__mro__):
            if always and type(raw(this)) in PYTHON_NUMBERS:
                continue  # Python's own numbers know no array types.
            if always and isinstance(this, Value | np.generic):
                result = subclass_methods.call_method(method_name, this, other)
            else:
                result = call(
                    getattr(None, method_name) if this is None else bound(this, method_name), other
                )
            if result is not NotImplemented:
                return Done(result)
    if name in ("eq", "ne"):
        return Done((a is b) == (name == "eq"))
    symbol = SYMBOLS[name] + ("=" if in_place else " or pow()" if name == "pow" else "")
    kinds = f"{left.__name__!r} and {right.__name__!r}"
    if name in _MIRRORED:
        raise TypeError(f"{symbol!r} not supported between instances of {kinds}")
    raise TypeError(f"unsupported operand type(s) for {symbol}: {kinds}")


def unary(x: Any, name: str) -> Any:
    if type(x) in BUILT_IN:
        return x
    method = entered_method(x, name)
    if method is None:
        if is_subclass_instance(x) and may_be_tracked(x):
            return Done(subclass_methods.call_method(name, x))
        hand_over(x)
    return Done(call(method, x)) if method else resolve(x, depth=0)


def identity(a: Any, b: Any) -> tuple[Any, Any]:
    """Make ``is`` true under ``jit`` for a traced argument and the array that was passed for it."""
    if context.trace is not None:
        for handle, array in (a, b), (b, a):
            if isinstance(array, Value | ndarray | float | int) and type(array) is not bool:
                context.trace.note_identity(handle)
            if type(array) is ndarray and context.trace.is_argument(handle, array):
                return array, array
    return b, a


def _as_numbers_if_array(x: Any) -> Any:
    return (
        as_numbers(x)
        if isinstance(x, ndarray) and may_be_tracked(x) and not x.dtype.hasobject
        else x
    )


def truth(x: Any) -> Any:
    if type(x) in BUILT_IN:
        if isinstance(x, Value):
            tie_detection.note_zeros(x)
        return x
    method = entered_method(x, "__bool__")
    if method is None:
        by_length = entered_method(x, "__len__") and not hasattr(type(x), "__bool__")
        if by_length:
            return call(len, x) > 0
        if hasattr(type(x), "__bool__") or hasattr(type(x), "__len__"):
            use(x)
        tie_detection.note_zeros(x := _as_numbers_if_array(x))
        return x
    if type(raw(result := call(method, x))) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(raw(result)).__name__}")
    return result


def contains(item: Any, container: Any) -> tuple[Any, Any]:
    if method := type(container) not in BUILT_IN and entered_method(container, "__contains__"):
        return Done(call(method, container, item)), item
    if isinstance(container, dict | set | frozenset):
        if isinstance(container, dict) and type(item) not in INERT and is_tracked_key(item):
            return container, running_session().cache_keys.look_up(container, item)
        if SHADOWED or context.trace is not None:
            dict_keys.as_key(item)
        return container, item
    if type(container) in (list, tuple, deque):
        found = comparisons.is_in(item, container)
        return container if found is None else Done(found), item
    hand_over(item, container)
    return _as_numbers_if_array(container), _as_numbers_if_array(item)


@choose_for(operator.truth, operator.not_)
def _truth(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda x: f(comparisons.is_true(x))


def _set_item(container: Any, index: Any, value: Any) -> None:
    container[index] = value


@cache
def _operator(source: str) -> FunctionType:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(f"def apply(a, b=None):\n    {source}", __file__, "exec"), scope)
    return scope["apply"]


_OPERATORS: dict[Any, Any] = {operator.getitem: "return a[b]", operator.neg: "return -a"}
_OPERATORS |= {operator.pos: "return +a", operator.abs: "return abs(a)"}
for _name, _symbol in SYMBOLS.items():
    _OPERATORS[getattr(operator, f"__{_name}__")] = f"return a {_symbol} b"
    if hasattr(operator, f"i{_name}"):
        _OPERATORS[getattr(operator, f"i{_name}")] = f"a {_symbol}= b; return a"


@choose_for(*_OPERATORS, operator.setitem, pow)
def _as_bytecode(f: Any, args: tuple[Any, ...]) -> Any:
    """Run a function of the ``operator`` module through the hook on the operator itself."""
    as_is = SCALAR_TYPES if f.__name__ in _MIRRORED else NUMERIC  # A comparison may be a tie.
    if f is pow and len(args) == 3 and any(map(is_traced_int, args)):
        return functools.partial(with_plain_ints, f)
    if as_is.issuperset(map(type, args)) or (f is pow and len(args) != 2):
        return f
    if f is operator.setitem:
        return with_hooks(_set_item)
    return with_hooks(_operator(_OPERATORS[operator.pow if f is pow else f]))

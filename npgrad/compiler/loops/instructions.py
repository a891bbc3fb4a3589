"""What each bytecode instruction of CPython 3.11 to 3.14 does to a frame of the translator.

A handler returns ``None``, a result to push, or ``JUMP``. A path that reaches an instruction
without a handler is left to Python.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CellType, CodeType
from typing import Any

from bytecode import BinaryOp

from npgrad.compiler.loops import (
    arrays,
    attributes,
    indexing,
    inputs,
    iterators,
    mappings,
    operators,
    sequences,
)
from npgrad.compiler.loops.float_errors import ErrorState
from npgrad.compiler.loops.sources import Source
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    NONE,
    NULL,
    UNBOUND,
    Constant,
    Fork,
    Function,
    Invoke,
    Number,
    Object,
    Result,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)

VERSION = sys.version_info[:2]
# Results that push nothing: continue with the next instruction, or take the jump.
NOTHING, JUMP = Constant(object()), Constant(object())
Handler = Callable[[Translation, Any], Result | None]
HANDLERS: dict[str, Handler] = {}
_OPERATORS = {
    "ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv",
    "FLOOR_DIVIDE": "floordiv", "REMAINDER": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul",
    "AND": "and", "OR": "or", "XOR": "xor", "LSHIFT": "lshift", "RSHIFT": "rshift",
}  # fmt: skip
# The reason to report for an instruction without a handler, by a word in its name.
PURPOSES = {
    "RAISE": "it raises an exception", "ASSERTION": "an assertion fails",
    "FORMAT": "it formats a string",
    "COMMON_CONSTANT": "an assertion fails", "IMPORT": "it has an import statement",
    "MATCH": "it has a match statement",
    "SET": "it builds a set", "DELETE": "it has a del statement", "CLASS": "it defines a class",
    "CONVERT": "it formats a string",
}  # fmt: skip


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _pop(t: Translation, count: int) -> list[Any]:
    stack = t.frame.stack
    taken = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return taken


def _discarded(result: Callable[[], Result]) -> Result:
    return Then(result, lambda x, saved: NOTHING)


def _drop(t: Translation, count: int) -> Symbol:
    _pop(t, count)
    return NOTHING


handles(*"NOP RESUME PRECALL NOT_TAKEN COPY_FREE_VARS EXTENDED_ARG".split())(lambda t, arg: None)
handles("POP_TOP", "POP_ITER")(lambda t, arg: _drop(t, 1))
handles("END_FOR")(lambda t, arg: _drop(t, 2 if VERSION == (3, 12) else 1))
handles("PUSH_NULL")(lambda t, arg: NULL)
handles("LOAD_CONST", "LOAD_SMALL_INT")(mappings.as_symbol)
handles("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")(lambda t, arg: JUMP)


@handles("COPY")
def _copy(t: Translation, depth: int) -> Result:
    stack = t.frame.stack
    stack[-depth] = arrays.stored(stack[-depth])
    return stack[-depth]


@handles("SWAP")
def _swap(t: Translation, depth: int) -> None:
    stack = t.frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def _bound(x: Symbol, name: str) -> Symbol:
    if x is UNBOUND:
        raise Unsupported(f"it reads the variable {name}, which has no value yet")
    return x


def _variable(t: Translation, name: str) -> Symbol:
    if len(t.state.frames) == 1:
        return inputs.field(t, t.variables, name)
    return t.frame.variables.get(name, UNBOUND)


def _set_variable(t: Translation, name: str, x: Symbol) -> None:
    if len(t.state.frames) == 1:
        t.set(t.variables, name, arrays.stored(x))
    else:
        t.frame.variables[name] = arrays.stored(x)


def _cell(t: Translation, name: str) -> Object:
    cell = t.frame.cells.get(name)
    if not isinstance(cell, Object):
        raise Unsupported(f"a nested function uses {name}, which is a variable of a comprehension")
    return cell


@handles("LOAD_FAST", "LOAD_CLOSURE")
def _load_fast(t: Translation, name: str) -> Result:
    return t.frame.cells[name] if name in t.frame.cells else _bound(_variable(t, name), name)


@handles("LOAD_FAST_AND_CLEAR")
def _save_variable(t: Translation, name: str) -> Result:
    frame = t.frame
    if name in frame.cells:
        return frame.cells.pop(name)
    return _variable(t, name) if name in frame.flow.live[frame.position] else UNBOUND


@handles("STORE_FAST")
def _store_fast(t: Translation, name: str) -> None:
    x, cells = t.frame.stack.pop(), t.frame.cells
    cells.pop(name, None)  # An inlined comprehension restores the variable that it saved.
    if isinstance(x, Object) and x.kind is CellType:
        cells[name] = x
    else:
        _set_variable(t, name, x)


@handles("DELETE_FAST")
def _delete_fast(t: Translation, name: str) -> None:
    _bound(_variable(t, name), name)
    _set_variable(t, name, UNBOUND)


@handles("MAKE_CELL")
def _make_cell(t: Translation, name: str) -> None:
    t.frame.cells[name] = t.new(CellType, {None: t.frame.variables.pop(name, UNBOUND)})


handles("LOAD_DEREF")(lambda t, name: _bound(inputs.field(t, _cell(t, name), None), name))
handles("STORE_DEREF")(
    lambda t, name: t.set(_cell(t, name), None, arrays.stored(t.frame.stack.pop()))
)


def _as_callee(t: Translation, x: Symbol) -> Symbol:
    """Push the first of a callee and its NULL, in this Python's order, and return the other."""
    t.frame.stack.append(NULL if VERSION < (3, 13) else x)
    return x if VERSION < (3, 13) else NULL


@handles("LOAD_GLOBAL")
def _load_global(t: Translation, arg: tuple[bool, str]) -> Result:
    (is_callee, name), scope = arg, t.frame.scope
    found: Symbol
    if isinstance(scope, Constant):
        found = Constant(scope.value[name]) if name in scope.value else UNBOUND
    else:
        found = inputs.field(t, scope, name)  # type: ignore[arg-type]
    if found is UNBOUND:
        found = _bound(inputs.load(t, Source("builtin", None, name)), name)
    return _as_callee(t, found) if is_callee else found


@handles("STORE_GLOBAL")
def _store_global(t: Translation, name: str) -> None:
    t.set(t.frame.scope, name, arrays.stored(t.frame.stack.pop()))  # type: ignore[arg-type]


def _attribute(t: Translation, x: Symbol, name: str, is_callee: bool) -> Result:
    t.operations += 0.2
    return Then(
        lambda: attributes.get(t, x, name),
        lambda found, _: _as_callee(t, found) if is_callee else found,
    )


@handles("LOAD_ATTR")
def _load_attribute(t: Translation, arg: Any) -> Result:
    is_callee, name = arg if isinstance(arg, tuple) else (False, arg)
    return _attribute(t, t.frame.stack.pop(), name, is_callee)


handles("LOAD_METHOD")(lambda t, name: _attribute(t, t.frame.stack.pop(), name, True))


@handles("LOAD_SUPER_ATTR")
def _load_super_attribute(t: Translation, arg: tuple[bool, bool, str]) -> Result:
    function, cls, this = _pop(t, 3)
    t.guard(
        getattr(function, "value", None) is super,
        "the name super does not refer to Python's built-in",
    )
    return _attribute(t, Tuple((cls, this), super), arg[2], arg[0])


@handles("STORE_ATTR")
def _store_attribute(t: Translation, name: str) -> Result:
    value, x = _pop(t, 2)
    return _discarded(lambda: attributes.set_(t, x, name, value))


@handles("BINARY_OP")
def _binary(t: Translation, arg: Any) -> Result:
    (a, b), name = _pop(t, 2), BinaryOp(arg).name
    t.operations += 1
    if name == "SUBSCR":
        return operators.subscript(t, a, b)
    return operators.binary(
        t, _OPERATORS[name.removeprefix("INPLACE_")], a, b, name.startswith("INPLACE_")
    )


@handles("COMPARE_OP")
def _compare(t: Translation, arg: Any) -> Result:
    a, b = _pop(t, 2)
    t.operations += 1
    if not arg.name.endswith("_CAST"):
        return operators.binary(t, arg.name[:2].lower(), a, b)
    return Then(
        lambda: operators.binary(t, arg.name[:2].lower(), a, b), lambda x, _: operators.truth(t, x)
    )


def _negated_if(t: Translation, inverts: Any, result: Callable[[], Result]) -> Result:
    return Then(result, lambda x, _: t.boolean(t.b.op("not", x.x)) if inverts else x)  # type: ignore[union-attr, arg-type]


@handles("IS_OP")
def _is(t: Translation, inverts: Any) -> Result:
    a, b = _pop(t, 2)
    return _negated_if(t, inverts, lambda: operators.identical(t, a, b))


@handles("CONTAINS_OP")
def _contains(t: Translation, inverts: Any) -> Result:
    x, container = _pop(t, 2)
    return _negated_if(t, inverts, lambda: operators.contains(t, container, x))


@handles("UNARY_NOT")
def _not(t: Translation, arg: Any) -> Result:
    x = t.frame.stack.pop()
    return _negated_if(t, True, lambda: operators.truth(t, x))


handles("TO_BOOL")(lambda t, arg: operators.truth(t, t.frame.stack.pop()))
handles("UNARY_NEGATIVE")(lambda t, arg: operators.unary(t, "neg", t.frame.stack.pop()))
handles("UNARY_POSITIVE")(lambda t, arg: operators.unary(t, "pos", t.frame.stack.pop()))
handles("UNARY_INVERT")(lambda t, arg: operators.unary(t, "invert", t.frame.stack.pop()))
handles("LIST_TO_TUPLE")(lambda t, arg: Tuple(tuple(sequences.all_items(t, t.frame.stack.pop()))))


@handles("CALL_INTRINSIC_1")
def _intrinsic(t: Translation, which: Any) -> Result | None:
    handler = HANDLERS.get(which.name.removeprefix("INTRINSIC_"))
    if handler is None:
        raise Unsupported("it has a statement that npgrad cannot compile")
    return handler(t, None)


@handles("BINARY_SUBSCR")
def _subscript(t: Translation, arg: Any) -> Result:
    t.operations += 1
    return operators.subscript(t, *_pop(t, 2))


@handles("STORE_SUBSCR")
def _store_subscript(t: Translation, arg: Any) -> Result:
    value, x, index = _pop(t, 3)
    t.operations += 2
    return _discarded(lambda: operators.store_subscript(t, x, index, value))


@handles("DELETE_SUBSCR")
def _delete_item(t: Translation, arg: Any) -> None:
    x, index = _pop(t, 2)
    if not isinstance(x, Object) or x.kind not in (list, deque) or not isinstance(index, Number):
        raise Unsupported("it uses del on something other than a single item of a list")
    sequences.pop(t, x, indexing.as_integer(t, index))


def _text_of(x: Symbol) -> str:
    value = x.value if isinstance(x, Constant | Number) else None
    if type(value) not in (str, int):
        raise Unsupported("it formats a string")
    return str(value)


@handles("FORMAT_VALUE", "FORMAT_SIMPLE")
def _format(t: Translation, flags: Any) -> Result:
    """Format a constant, so that names such as ``f"rate{i}"`` work in an unrolled loop."""
    t.guard(VERSION >= (3, 13) or not flags, "it formats a string")
    return Constant(_text_of(t.frame.stack.pop()))


handles("BUILD_STRING")(lambda t, count: Constant("".join(map(_text_of, _pop(t, count)))))


def _with_slice(handler: Handler) -> Handler:
    return lambda t, arg: t.frame.stack.append(Tuple((*_pop(t, 2), NONE), slice)) or handler(t, arg)  # type: ignore[func-returns-value]


handles("BINARY_SLICE")(_with_slice(_subscript))
handles("STORE_SLICE")(_with_slice(_store_subscript))
handles("BUILD_SLICE")(lambda t, count: Tuple((*_pop(t, count), NONE)[:3], slice))
handles("BUILD_TUPLE")(lambda t, count: Tuple(tuple(map(arrays.stored, _pop(t, count)))))
handles("BUILD_LIST")(lambda t, count: sequences.new_list(t, _pop(t, count)))


def _new_dict(t: Translation, keys: Sequence[Symbol], values: Sequence[Symbol]) -> Symbol:
    return t.new(
        dict, {mappings.key_of(key): arrays.stored(x) for key, x in zip(keys, values, strict=True)}
    )


@handles("BUILD_MAP")
def _build_map(t: Translation, count: int) -> Result:
    items = _pop(t, 2 * count)
    return _new_dict(t, items[::2], items[1::2])


@handles("BUILD_CONST_KEY_MAP")
def _build_const_key_map(t: Translation, count: int) -> Result:
    *values, keys = _pop(t, count + 1)
    return _new_dict(t, keys.items, values)


@handles("LIST_APPEND")
def _list_append(t: Translation, depth: int) -> None:
    x = t.frame.stack.pop()
    sequences.append(t, t.frame.stack[-depth], x)  # type: ignore[arg-type]


@handles("LIST_EXTEND")
def _list_extend(t: Translation, depth: int) -> Result | None:
    items, target = t.frame.stack.pop(), t.frame.stack[-depth]
    if (known := sequences.known_items(t, items)) is None:
        return _discarded(lambda: t.stand_in("extend", target, items))
    for x in known:
        sequences.append(t, target, x)  # type: ignore[arg-type]
    return None


@handles("MAP_ADD")
def _map_add(t: Translation, depth: int) -> Result:
    key, value = _pop(t, 2)
    target: Any = t.frame.stack[-depth]
    return _discarded(lambda: mappings.store(t, target, key, value))


def _define_update(name: str, allows_repeats: bool) -> None:
    @handles(name)
    def update(t: Translation, depth: int) -> None:
        items, target = mappings.items(t, t.frame.stack.pop()), t.frame.stack[-depth]
        t.guard(
            allows_repeats or items.keys().isdisjoint(mappings.items(t, target)),
            "a call gets the same keyword argument twice",
        )
        for key, value in items.items():
            mappings.set_(t, target, key, value)  # type: ignore[arg-type]


_define_update("DICT_UPDATE", allows_repeats=True)
_define_update("DICT_MERGE", allows_repeats=False)


def _as_sequence(t: Translation, x: Symbol, use: Callable[[Symbol], Result]) -> Result:
    if sequences.is_sequence(x):
        return use(arrays.stored(x))
    return Then(lambda: t.stand_in("list_", x), lambda items, _: use(items))


@handles("UNPACK_SEQUENCE")
def _unpack(t: Translation, count: int) -> Result:
    def push(x: Symbol, left: int) -> Result:
        """Push the items from last to first, one call for each, since a path may fork at each."""
        if left == count:
            t.guard(
                t.b.op("eq", sequences.length(t, x), count), "it unpacks the wrong number of items"
            )
        if not left:
            return NOTHING

        def push_rest(item: Symbol, saved: Sequence[Symbol]) -> Result:
            t.frame.stack.append(item)
            return push(saved[0], left - 1)

        return Then(lambda: sequences.item(t, x, t.b.constant(left - 1)), push_rest, [x])

    t.operations += count / 2
    return _as_sequence(t, t.frame.stack.pop(), lambda x: push(x, count))


@handles("UNPACK_EX")
def _unpack_with_rest(t: Translation, arg: int) -> Result:
    def push(x: Symbol) -> Result:
        items, before = sequences.all_items(t, x), arg & 0xFF
        end = len(items) - (arg >> 8)
        t.guard(before <= end, "it unpacks too few items")
        t.frame.stack += [*items[:before], sequences.new_list(t, items[before:end]), *items[end:]][
            ::-1
        ]
        return NOTHING

    return _as_sequence(t, t.frame.stack.pop(), push)


handles("GET_ITER")(lambda t, arg: operators.iterate(t, t.frame.stack.pop()))


@handles("FOR_ITER")
def _for_iter(t: Translation, target: int) -> Result:
    def go_on(x: Symbol, saved: Any) -> Symbol:
        if x is UNBOUND:
            t.frame.stack.pop() if VERSION == (3, 11) else t.frame.stack.append(NONE)
        return JUMP if x is UNBOUND else x

    t.operations += 0.2
    return Then(lambda: iterators.advance(t, t.frame.stack[-1]), go_on)


def _branch(
    t: Translation, x: Symbol, on: bool, then: Callable[[], Symbol] = lambda: NOTHING
) -> Result:
    def fork(holds: Symbol, saved: Any) -> Result:
        assert isinstance(holds, Number)
        jumps: Any = holds.x if on else t.b.op("not", holds.x)  # type: ignore[arg-type]
        return Fork([(jumps, lambda: JUMP), (t.b.constant(True), then)])

    return Then(lambda: operators.truth(t, x), fork)


def _define_jumps(word: str, on: bool) -> None:
    prefixes = [f"POP_JUMP_{direction}IF_" for direction in ("", "FORWARD_", "BACKWARD_")]
    handles(*[prefix + word for prefix in prefixes])(
        lambda t, arg: _branch(t, t.frame.stack.pop(), on)
    )
    handles(f"JUMP_IF_{word}_OR_POP")(
        lambda t, arg: _branch(t, t.frame.stack[-1], on, lambda: _drop(t, 1))
    )

    @handles(*[prefix + ("NONE" if on else "NOT_NONE") for prefix in prefixes])
    def if_none(t: Translation, target: int) -> Result:
        x = t.frame.stack.pop()
        return JUMP if (isinstance(x, Constant) and x.value is None) == on else NOTHING


_define_jumps("TRUE", True)
_define_jumps("FALSE", False)


def _invoke(t: Translation, args: Sequence[Symbol], keywords: dict[str, Symbol]) -> Result:
    callee, *this = [x for x in _pop(t, 2) if x is not NULL]
    t.operations += 1
    return Invoke(callee, [*this, *args], keywords)


@handles("CALL", "CALL_KW")
def _call(t: Translation, count: int) -> Result:
    steps, position = t.frame.flow.steps, t.frame.position
    before = steps[position - 1 - (VERSION == (3, 11))]
    names = before.arg if before.name == "KW_NAMES" else ()
    if steps[position].name == "CALL_KW":
        names = [x.value for x in _pop(t, 1)[0].items]
    args = _pop(t, count)
    return _invoke(
        t, args[: count - len(names)], dict(zip(names, args[count - len(names) :], strict=True))
    )


handles("KW_NAMES")(lambda t, names: None)


@handles("CALL_FUNCTION_EX")
def _call_with_stars(t: Translation, flags: Any) -> Result:
    named = t.frame.stack.pop() if VERSION >= (3, 14) or flags & 1 else NULL
    args = t.frame.stack.pop()
    t.frame.stack.append(named)

    def invoke(items: Symbol) -> Result:
        named = t.frame.stack.pop()
        return _invoke(
            t, sequences.all_items(t, items), {} if named is NULL else mappings.items(t, named)
        )

    return _as_sequence(t, args, invoke)


_FUNCTION_PARTS = {8: "cells", 4: None, 16: None, 2: "keyword_defaults", 1: "defaults"}


def _with_part(function: Function, flag: int, x: Any) -> Function:
    part = _FUNCTION_PARTS[flag]
    return replace(function, **{part: x.items if part == "cells" else x}) if part else function


@handles("MAKE_FUNCTION")
def _make_function(t: Translation, flags: Any) -> Result:
    code = _pop(t, 1)[0].value
    assert isinstance(code, CodeType)
    function = Function(code, t.frame.scope)
    for flag in _FUNCTION_PARTS if VERSION < (3, 13) else ():
        function = _with_part(function, flag, t.frame.stack.pop()) if flags & flag else function
    return function


@handles("SET_FUNCTION_ATTRIBUTE")
def _set_function_attribute(t: Translation, flag: Any) -> Result:
    x, function = _pop(t, 2)
    return _with_part(function, int(flag), x)


def _error_state(x: Symbol) -> Symbol:
    if not isinstance(x, Constant) or type(x.value) is not ErrorState:
        raise Unsupported("it has a with statement other than np.errstate(...='ignore')")
    return x


@handles("BEFORE_WITH")
def _before_with(t: Translation, arg: Any) -> Result:
    """Enter ``np.errstate``. Its settings stay on the stack in place of its ``__exit__``."""
    _error_state(t.frame.stack[-1])
    return NONE


@handles("LOAD_SPECIAL")
def _load_special(t: Translation, arg: Any) -> Result:
    return _as_callee(t, _error_state(t.frame.stack.pop()))

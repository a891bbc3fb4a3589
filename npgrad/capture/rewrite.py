"""Rewrites bytecode so that operands pass through a hook just before they are used.

A hook returns what to use in their place, and the original instruction then runs in the user's own
frame. So tracebacks, warnings, ``super()`` and ``locals()`` see no difference.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, CellVar, Compare, FreeVar, Instr, Label, TryBegin

from npgrad.capture import (
    attribute_hooks,
    call_hooks,
    dict_keys,
    item_hooks,
    iteration_hooks,
    loop_iterables,
    operator_hooks,
    tie_detection,
)
from npgrad.capture.control_flow import Flow
from npgrad.capture.loop_hooks import EXHAUSTED, LoopSite, may_compile

VERSION = sys.version_info[:2]
_NULL_BELOW_CALLEE = VERSION < (3, 13)
_OPERATORS = {
    "ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv",
    "FLOOR_DIVIDE": "floordiv", "REMAINDER": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul",
    "AND": "and", "OR": "or", "XOR": "xor", "LSHIFT": "lshift", "RSHIFT": "rshift",
}  # fmt: skip
_UNARY = {"UNARY_NEGATIVE": "__neg__", "UNARY_POSITIVE": "__pos__", "UNARY_INVERT": "__invert__"}
_ITERATES = {"GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "SET_UPDATE"}
_ENDS_AN_EXPRESSION = ("STORE", "POP", "RETURN", "JUMP", "YIELD")
_EMPTY = iter(range(0))

# An instruction as its name and, if it has one, its argument.
Instruction = tuple[Any, ...]


def _call(count: int) -> list[Instruction]:
    """Call the hook that lies under ``count`` values. The first goes in the slot for ``self``."""
    return [("PRECALL", count - 1)] * (VERSION == (3, 11)) + [("CALL", count - 1)]


def _through(hook: Any, count: int = 1, *extra: Any) -> list[Instruction]:
    """Replace the top ``count`` values by the result of ``hook``, which lists them in reverse."""
    ops: list[Instruction] = [("LOAD_CONST", hook), *[("SWAP", n) for n in range(count + 1, 1, -1)]]
    ops += [("LOAD_CONST", value) for value in extra] + _call(count + len(extra))
    return ops + [("UNPACK_SEQUENCE", count)] * (count > 1)


def _replace_slot(hook: Any, depth: int, seen: list[int]) -> list[Instruction]:
    """Replace the value at ``depth`` by ``hook(value, *values at the depths in seen)``."""
    copies = [("COPY", d + 1 + i) for i, d in enumerate([depth, *seen])]
    return [("LOAD_CONST", hook), *copies, *_call(len(copies)), ("SWAP", depth + 1), ("POP_TOP",)]


def _as_callee() -> list[Instruction]:
    """Make the bound method on top of the stack an ordinary callee."""
    return [("PUSH_NULL",)] + [("SWAP", 2)] * _NULL_BELOW_CALLEE


def _pushes_null(instr: Instr) -> bool:
    """Return whether the lowest slot pushed is NULL, once methods are loaded as attributes."""
    if instr.name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR"):
        return isinstance(instr.arg, tuple) and bool(instr.arg[0])
    return instr.name in ("PUSH_NULL", "LOAD_METHOD")


def _ordinary_calls(items: list[Any]) -> set[int]:
    """Return the positions of the calls that have NULL under their callee, before Python 3.13.

    In the others (decorators, comprehensions, ``with``) that slot holds the callee itself.
    """
    labels: dict[Any, int] = {item: i for i, item in enumerate(items) if isinstance(item, Label)}
    found: set[int] = set()
    seen: dict[int, int] = {}
    todo: list[tuple[int, int, frozenset[int]]] = [(0, 0, frozenset())]
    while todo:
        i, depth, nulls = todo.pop()
        while i < len(items):
            if i in seen:
                if seen[i] != depth:  # A wrong guess at a call would crash the interpreter.
                    raise ValueError("two paths reach an instruction with different stacks")
                break
            seen[i] = depth
            item = items[i]
            if isinstance(item, TryBegin):
                # An await or an async for leaves by its handler, and a call may be under way.
                kept: Any = item.stack_depth
                below = frozenset(slot for slot in nulls if slot <= kept)
                todo.append((labels[item.target], kept + 1 + item.push_lasti, below))
            elif isinstance(item, Instr):
                if item.has_jump():
                    todo.append((labels[item.arg], depth + item.stack_effect(jump=True), nulls))
                if item.is_final():
                    break
                if item.name == "RETURN_GENERATOR":
                    depth += 1  # The first value that is sent to the generator.
                elif item.name != "PRECALL":
                    depth += -items[i].arg - 1 if item.name == "CALL" else item.stack_effect(False)
                if item.name in ("CALL", "CALL_FUNCTION_EX"):
                    if depth in nulls:
                        found.add(i)
                    nulls = frozenset(slot for slot in nulls if slot < depth)
                elif _pushes_null(item):
                    nulls |= {depth if item.name == "PUSH_NULL" else depth - 1}
            i += 1
    return found


def _in_iterables(items: list[Any]) -> set[int]:
    """Return the positions of the instructions that compute the iterable of a ``for``."""
    found, is_inside = set(), False
    for i in reversed(range(len(items))):
        name = getattr(items[i], "name", "")
        is_inside = name == "GET_ITER" or (is_inside and not name.startswith(_ENDS_AN_EXPRESSION))
        found |= {i} if is_inside else set()
    return found


def _only_arguments(code: CodeType, items: list[Any], ordinary: set[int]) -> set[int]:
    """Return the positions of calls whose result is the only argument of the next call.

    An example is the inner call of ``list(islice(...))``. Code that names no function worth
    replacing there is not searched.
    """
    if loop_iterables.WORTH_CONSUMING.isdisjoint(code.co_names):
        return set()
    steps = [(i, x) for i, x in enumerate(items) if getattr(x, "name", "") != "PRECALL"]
    return {
        i
        for (i, inner), (k, outer) in itertools.pairwise(steps)
        if getattr(inner, "name", "") in ("CALL", "CALL_KW")
        and (getattr(outer, "name", ""), getattr(outer, "arg", 0)) == ("CALL", 1)
        and (not _NULL_BELOW_CALLEE or {i, k} <= ordinary)
    }


def _before_call(instr: Any, hook: Any, null_below: bool, keywords: bool) -> list[Instruction]:
    if instr.name == "CALL_FUNCTION_EX":
        # From Python 3.14 the slot for keywords is always there, and may be NULL.
        keywords = keywords if VERSION >= (3, 14) else bool(instr.arg & 1)
        above = 2 if VERSION >= (3, 14) or keywords else 1
        depth = above + (1 if _NULL_BELOW_CALLEE else 2)
        ops = _replace_slot(iteration_hooks.star_arguments, above, [])
        return ops + _replace_slot(call_hooks.callee_of_star, depth, [above] + [1] * keywords)
    names = instr.name == "CALL_KW"
    arguments = list(range(instr.arg + names, names, -1))
    depth = instr.arg + names + (1 if null_below else 2)
    outer_callee = [depth + 2] * (hook is loop_iterables.callee_in_argument)
    return _replace_slot(hook, depth, outer_callee + arguments)


def _hooked(instr: Any, previous: Any) -> tuple[list[Instruction], bool]:
    """Return what to run before an instruction, and whether the instruction itself is kept."""
    name, arg = instr.name, instr.arg
    subscript = ("BINARY_OP", BinaryOp["SUBSCR"]) if VERSION >= (3, 14) else ("BINARY_SUBSCR",)
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and BinaryOp(arg).name == "SUBSCR"):
        return _through(item_hooks.load_item, 2), True
    if name == "BINARY_SLICE":
        return [("BUILD_SLICE", 2), *_through(item_hooks.load_item, 2), subscript], False
    if name == "STORE_SUBSCR":
        return _through(item_hooks.store_item, 3), True
    if name == "DELETE_SUBSCR":
        return _through(item_hooks.delete_item, 2), True
    if name == "BEFORE_WITH":
        return _through(item_hooks.context_manager), True
    # The stack has two copies of the manager, one of them for __enter__.
    if name == "LOAD_SPECIAL" and arg.name == "EXIT":
        return [("POP_TOP",), *_through(item_hooks.context_manager), ("COPY", 1)], True
    if name == "STORE_SLICE":
        return [("BUILD_SLICE", 2), *_through(item_hooks.store_item, 3), ("STORE_SUBSCR",)], False
    if name == "BINARY_OP":
        operation = BinaryOp(arg).name
        plain = operation.removeprefix("INPLACE_")
        return _through(
            operator_hooks.binary(_OPERATORS[plain], in_place=plain != operation), 2
        ), True
    if name == "COMPARE_OP":
        return _through(
            operator_hooks.binary(Compare(arg).name[:2].lower(), in_place=False), 2
        ), True
    if name == "CONTAINS_OP":
        return _through(operator_hooks.contains, 2), True
    if name in _UNARY:
        return _through(operator_hooks.unary, 1, _UNARY[name]), True
    if name == "CALL_INTRINSIC_1" and arg.name == "INTRINSIC_UNARY_POSITIVE":
        return _through(operator_hooks.unary, 1, "__pos__"), True
    if name == "GET_ITER" and getattr(previous, "name", "").startswith("CALL"):
        return _through(loop_iterables.loop_iterable_from_call), True
    if name == "GET_ITER":
        return _through(loop_iterables.loop_iterable), True
    if name in _ITERATES:
        return _through(iteration_hooks.iterable), True
    if name == "STORE_ATTR":
        return _through(attribute_hooks.store_attribute, 2, arg), True
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        attribute = arg[1] if isinstance(arg, tuple) else arg
        load = ("LOAD_ATTR", (False, attribute) if isinstance(arg, tuple) else attribute)
        ops = [*_through(attribute_hooks.load_attribute, 1, attribute), load]
        return ops + _as_callee() * _pushes_null(instr), False
    if name == "LOAD_SUPER_ATTR":  # The stack holds super, the class and self.
        ops = _through(attribute_hooks.load_super, 3, arg[1], arg[2])[:-1]  # It returns one value.
        ops.append(("LOAD_ATTR", (False, arg[2])))
        return ops + _as_callee() * arg[0], False
    if name == "DELETE_ATTR":
        return _through(attribute_hooks.delete_attribute, 1, arg), True
    if name == "IMPORT_FROM":
        return _through(attribute_hooks.import_from, 1, arg), True
    if name == "IMPORT_NAME":
        return [(name, arg), *_through(attribute_hooks.imported)], False
    if name in ("SET_ADD", "MAP_ADD", "BUILD_SET", "BUILD_MAP"):
        width, count = 1 + ("MAP" in name), arg if name.startswith("BUILD") else 1
        depths = range(width * count, 0, -width)
        return [op for depth in depths for op in _replace_slot(dict_keys.as_key, depth, [])], True
    if name in ("DICT_MERGE", "DICT_UPDATE"):
        return _through(item_hooks.mapping), True
    if name == "IS_OP" and getattr(previous, "name", "") != "LOAD_CONST":
        return _through(operator_hooks.identity, 2), True
    if name == "MATCH_CLASS":
        return _through(item_hooks.match_class, 3, arg), True
    if name in ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE"):
        has_spec = name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and arg & 4)
        if not has_spec:
            return _replace_slot(item_hooks.shown, 1, []), True
        converts = name == "FORMAT_VALUE" and arg & 3
        hook = item_hooks.shown_converted_in_part if converts else item_hooks.shown_in_part
        return _replace_slot(hook, 2, []), True
    if name in ("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"):
        jump = f"POP_JUMP_FORWARD_IF_{name.split('_')[2]}", arg
        return [("COPY", 1), *_through(operator_hooks.truth), jump, ("POP_TOP",)], False
    tests = name == "TO_BOOL"
    if VERSION < (3, 13):
        tests = name == "UNARY_NOT" or (
            name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))
        )
    if tests and getattr(previous, "name", "") not in ("IS_OP", "CONTAINS_OP", "CHECK_EXC_MATCH"):
        return _through(operator_hooks.truth), True
    return [], True


def _jump(condition: str, target: Label) -> Instruction:
    return f"POP_JUMP_{'FORWARD_' * (VERSION == (3, 11))}IF_{condition}", target


def _loop_head(site: LoopSite, code: CodeType, exits: list[Label]) -> list[Any]:
    """Return code that counts an iteration, and jumps to the exit that a native run has taken."""
    go_on, top = Label(), [("COPY", 2)] if site.is_for else [("LOAD_CONST", None)]
    is_off = (False, "is_off") if VERSION >= (3, 12) else "is_off"
    ops: list[Any] = [("LOAD_CONST", site), ("LOAD_ATTR", is_off), _jump("TRUE", go_on)]
    ops += [("LOAD_CONST", site.tick), *top, *_call(1), _jump("FALSE", go_on)]
    ops += [("LOAD_CONST", site.enter), ("LOAD_CONST", sys.getrefcount)]
    ops += [("COPY", 3) if site.is_for else ("LOAD_CONST", None), *_call(1)]
    ops += [("COPY", site.depth + 2)] * site.depth + [("BUILD_TUPLE", site.depth)]
    for name in site.cells:
        cell = FreeVar(name) if name in code.co_freevars else CellVar(name)
        ops.append(("LOAD_CLOSURE" if VERSION < (3, 13) else "LOAD_FAST", cell))
    ops += [("BUILD_TUPLE", len(site.cells)), *_call(3)]
    for number, (target, label) in enumerate(zip(site.exits, exits, strict=True)):
        other = Label()
        jump = "JUMP_FORWARD" if target > site.loop.head else "JUMP_BACKWARD"
        ops += [("COPY", 1), ("LOAD_CONST", number), ("IS_OP", 0), _jump("FALSE", other)]
        ops += [("POP_TOP",), (jump, label), other]
    if site.is_for:  # An empty iterator takes the place of one that has ended.
        other = Label()
        ops += [("COPY", 1), ("LOAD_CONST", EXHAUSTED), ("IS_OP", 0), _jump("FALSE", other)]
        ops += [("LOAD_CONST", _EMPTY), ("SWAP", 3), ("POP_TOP",), other]
    return [*ops, ("POP_TOP",), go_on]


def _loop_hooks(code: CodeType, items: list[Any]) -> dict[int, list[Any]]:
    """Return the instructions to insert for loops, by the position that they go before."""
    names = {getattr(item, "name", "") for item in items}
    is_function = code.co_flags & inspect.CO_OPTIMIZED and "SEND" not in names
    if not is_function or not may_compile(code) or not any("BACKWARD" in name for name in names):
        return {}
    flow, sites = Flow(code, items), dict[Any, LoopSite]()
    labels: dict[int, Label] = {}
    heads: dict[int, list[Any]] = {}
    for loop in flow.loops.values():
        site = sites[loop] = LoopSite(flow, loop, code, sites.get(loop.parent))
        exits = [labels.setdefault(flow.steps[at].item, Label()) for at in site.exits]
        heads[flow.steps[loop.head].item] = _loop_head(site, code, exits)
    return {
        i: [labels[i], *heads.get(i, [])] if i in labels else heads[i] for i in {*labels, *heads}
    }


def flow_of(code: CodeType) -> Flow:
    return Flow(code, list(Bytecode.from_code(code)))


def rewrite(code: CodeType) -> CodeType:
    """Return a copy of ``code`` with hooks. Nested functions are rewritten when they are called."""
    program = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    items: list[Any] = list(program)
    ordinary = _ordinary_calls(items) if _NULL_BELOW_CALLEE else set()
    compares = any(getattr(item, "name", "") == "COMPARE_OP" for item in items)
    loop_hooks, in_iterables = _loop_hooks(code, items), _in_iterables(items)
    arguments = _only_arguments(code, items, ordinary)
    result: list[Any] = []
    for i, item in enumerate(items):
        if not isinstance(item, Instr):
            result.append(item)
            continue
        for op in loop_hooks.get(i, ()):
            result.append(op if isinstance(op, Label) else Instr(*op, location=item.location))
        previous = items[i - 1] if i else None
        held: list[Any] = []
        if item.name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            while getattr(result[-1], "name", "") in ("PRECALL", "KW_NAMES"):
                held.insert(0, result.pop())
            has_keywords = getattr(previous, "name", "") != "PUSH_NULL"
            hook: Any = loop_iterables.callee_in_argument if i in arguments else call_hooks.callee
            hook = loop_iterables.callee_in_iterable if i in in_iterables else hook
            ops, stays = _before_call(item, hook, i in ordinary, has_keywords), True
        elif item.name == "RETURN_VALUE":
            is_literal = getattr(previous, "name", "") in ("LOAD_CONST", "LOAD_SMALL_INT")
            ops, stays = _through(tie_detection.returning) * (compares and not is_literal), True
        else:
            ops, stays = _hooked(item, previous)
        result += [Instr(*op, location=item.location) for op in ops] + held + [item] * stays
    program[:] = result
    return program.to_code(compute_exception_stack_depths=False)

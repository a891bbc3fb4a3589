"""An interpreter for long programs of small operations, written once and cached on disk.

It runs an array of instructions over one flat float64 memory, in which bools are 0 and 1. An
instruction is four uint32: ``opcode + 256 * length``, then the addresses ``out``, ``a`` and ``b``.
Those that need more have in ``b`` a position in an int64 table: numbers first, then addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import kernel_cache
from npgrad.compiler.backends.cpu.expressions import EXACT, TEMPLATES
from npgrad.compiler.backends.formulas import LIBM

# An instruction's name, for a function together with the form of its operands.
Opcode = str | tuple[str, str]

# With a scalar on either side too; the others get it repeated first.
MIXED = ("add", "subtract", "multiply", "divide")
# NumPy has no loop for these functions.
_ONLY_IN_LIBM = sorted(name for name in LIBM if not hasattr(np, name))
ON_VECTORS = {name: TEMPLATES[name] for name in (*EXACT, *_ONLY_IN_LIBM)}
# On one element, libm beats a call of NumPy's vector loop.
ON_SCALARS = ON_VECTORS | {name: TEMPLATES[name] for name in ("exp", "log", "sin", "cos", "pow")}


def _get(address: str) -> str:
    return f"load(np.float64, memory, {address}, 0)"


def _set(address: str, value: str) -> str:
    return f"store(np.float64({value}), memory, {address}, 0)"


def _each(value: str) -> str:
    return f"for j in range(n): {_set('out + j', value)}"


def _fold_rows(start: str, combine: str) -> str:
    return f"""width = table[b]
for j in range(n):
    total = {start}
    for k in range(width):
        term = {_get("a + j * width + k")}
        total = {combine}
    {_set("out + j", "total")}"""


# Elimination with partial pivoting. Its result is X, then det(A), then scratch for A. Without
# right-hand sides a singular matrix is no failure.
_SOLVE = f"""size, m = table[b], table[b + 1]
lu = out + size * m + 1
for j in range(size * m): {_set("out + j", _get("table[b + 2] + j"))}
for j in range(size * size): {_set("lu + j", _get("a + j"))}
det = 1.0
for k in range(size):
    p = k
    for r in range(k + 1, size):
        if abs({_get("lu + r * size + k")}) > abs({_get("lu + p * size + k")}): p = r
    pivot = {_get("lu + p * size + k")}
    det *= pivot if p == k else -pivot
    if pivot == 0:
        if m: return False
        break
    for first, width in ((lu, size), (out, m)):
        for j in range(width):
            above = {_get("first + k * width + j")}
            {_set("first + k * width + j", _get("first + p * width + j"))}
            {_set("first + p * width + j", "above")}
    for r in range(k + 1, size):
        factor = {_get("lu + r * size + k")} / pivot
        for first, width in ((lu, size), (out, m)):
            for j in range(width):
                term = factor * {_get("first + k * width + j")}
                {_set("first + r * width + j", _get("first + r * width + j") + " - term")}
{_set("lu - 1", "det")}
for k in range(size - 1, -1, -1):
    for j in range(m):
        total = {_get("out + k * m + j")}
        for r in range(k + 1, size):
            total -= {_get("lu + k * size + r")} * {_get("out + r * m + j")}
        {_set("out + k * m + j", "total / " + _get("lu + k * size + k"))}"""


def _bodies() -> dict[Opcode, str]:
    """The code of each instruction."""
    bodies: dict[Opcode, str] = {}
    for name, template in {**ON_SCALARS, "round": "np.float32({0})"}.items():
        bodies[name, "scalar"] = _set("out", template.format(_get("a"), _get("b")))
        if name in ON_VECTORS or name == "round":
            bodies[name, "vector"] = _each(template.format(_get("a + j"), _get("b + j")))
        if name in MIXED:
            bodies[name, "left"] = f"x = {_get('a')}\n" + _each(template.format("x", _get("b + j")))
            bodies[name, "right"] = f"y = {_get('b')}\n" + _each(
                template.format(_get("a + j"), "y")
            )
    row = "(memory + 8 * a, memory + 8 * table[b + {}], memory + 8 * out)"
    steps = "".join(f"table[b + {i}], " for i in range(6, 15))
    return bodies | {
        "fill": f"x = {_get('a')}\n" + _each("x"),
        "gather": _each(_get("table[np.uint64(b + j)]")),
        "select": "x = table[b]\ny = table[b + 1]\n"
        + _each(f"select({_get('a + j')} != 0, {_get('x + j')}, {_get('y + j')})"),
        "sum": _fold_rows("0.0", "accumulate(total, term)"),
        "max": _fold_rows("-np.inf", EXACT["maximum"].format("total", "term")),
        "min": _fold_rows("np.inf", EXACT["minimum"].format("total", "term")),
        "sum_columns": f"""{_each(_get("a + j"))}
for k in range(1, table[b]):
    {_each(_get("out + j") + " + " + _get("a + k * n + j"))}""",
        "sum_segments": f"""for j in range(n):
    total = 0.0
    for k in range(table[b + j], table[b + j + 1]):
        total += {_get("table[b + n + 1 + k]")}
    {_set("out + j", "total")}""",
        "loop1": "call_loop(table[b], table[b + 1], n, (memory + 8 * a, memory + 8 * out), "
        "(np.int64(8), np.int64(8)))",
        "loop2": f"call_loop(table[b], table[b + 1], n, {row.format(4)}, "
        "(table[b + 2], table[b + 3], np.int64(8)))",
        "matmul": "call_loop(table[b], table[b + 1], "
        f"(table[b + 2], table[b + 3], table[b + 4], table[b + 5]), {row.format(15)}, ({steps}))",
        "solve": _SOLVE,
        "expect": f"for j in range(n):\n    if {_get('a + j')} != {_get('b + j')}: return False",
        "expect_finite": f"if not abs({_get('a')}) < np.inf: return False",
    }


_BODIES = _bodies()
OPCODES = {name: opcode for opcode, name in enumerate(_BODIES)}


@cache
def machine() -> Callable[..., Any]:
    """``run(code, table, memory)``: ``memory`` is an address, and False means a guard failed."""
    lines = [
        "def kernel(code, table, memory):",
        "    for i in range(len(code)):",
        "        opcode, n = code[i, 0] & 255, np.int64(code[i, 0] >> 8)",
        "        out, a, b = np.int64(code[i, 1]), np.int64(code[i, 2]), np.int64(code[i, 3])",
    ]
    for opcode, body in enumerate(_BODIES.values()):
        lines.append(f"        {'elif' if opcode else 'if'} opcode == {opcode}:")
        lines += [f"            {line}" for line in body.splitlines()]
    source = "\n".join([*lines, "    return True"])
    return kernel_cache.compiled(source, "boolean(uint32[:, ::1], int64[::1], int64)")

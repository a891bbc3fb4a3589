"""Writes the kernels and loops for reductions, matrix products, cumulative sums and searches."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.loops import arrays, indexing, scalars
from npgrad.compiler.loops.arrays import Indices, Numeric, Reader
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Array
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import static_size
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.program import BOOL, FLOAT64, INT64, SMALL, Buffer, Instruction
from npgrad.core.primitive import PRIMITIVES

MAX_NATIVE_PRODUCT = 1 << 20  # Multiplications. A larger matrix product is left to BLAS.
_WIDE = {"f": FLOAT64, "c": np.dtype(complex), "i": INT64, "u": INT64, "b": BOOL}
_NO_OVERFLOW = 2.0**62


def arithmetic(t: Translation, name: str, dtype: np.dtype[Any], *xs: Element) -> Element:
    return elements.compute(t.b, PRIMITIVES[f"np.{name}"], {}, xs, [dtype] * len(xs), dtype)


def _fold(
    t: Translation,
    op: str,
    dtype: np.dtype[Any],
    space: Sequence[Instruction],
    kept: Sequence[int],
    term: Callable[[Indices], Element],
    start: Any,
) -> Array:
    """Accumulate a term for each point of an index space, along all axes but the ``kept`` ones."""
    total = arrays.stored(arrays.filled(t, dtype, [space[axis] for axis in kept], start))
    with t.b.kernel(space) as indices:
        at = arrays.address(t, total, [indices[axis] for axis in kept])
        elements.store(t.b, total.buffer, at, elements.convert(t.b, term(indices), dtype), op)
    return total


def add_up(
    t: Translation,
    dtype: np.dtype[Any],
    space: Sequence[Instruction],
    kept: Sequence[int],
    term: Callable[[Indices], Element],
) -> Array:
    b, wide, terms = t.b, _WIDE[dtype.kind], list[Element]()

    def noted(indices: Indices) -> Element:
        terms.append(x := term(indices))
        if wide is INT64 and elements.parts(x)[0].type == "i":
            size = b.apply("np.multiply", b.op("to_float", x), b.op("to_float", b.product(space)))  # type: ignore[arg-type]
            t.guard(
                b.test("np.less", b.apply("np.absolute", size), _NO_OVERFLOW),
                "a sum of integers may overflow",
            )
        return x

    # The compiler drops an addition to -0.0.
    zero = -0.0 if wide is FLOAT64 and static_size(space) else 0
    total = _fold(t, "add_to", wide, space, kept, noted, zero)
    if not kept and wide is FLOAT64 and isinstance(terms[0], Instruction):
        if scalars.is_magnitude(t, terms[0], of_several=False):
            t.sums_of_squares.add(b.load(total.buffer))
    return total if wide == dtype else arrays.copy(t, total, dtype)


def kept_axes(a: Array, axis: Any) -> list[int]:
    axes = range(a.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return [i for i in range(a.ndim) if i not in [each % max(a.ndim, 1) for each in axes]]


def reduce(t: Translation, name: str, a: Array, axis: Any, dtype: np.dtype[Any]) -> Array:
    """Apply one of NumPy's reductions. The result lacks the reduced axes."""
    b, kept, read = t.b, kept_axes(a, axis), Reader(t, a)
    if name == "np.sum":
        return add_up(t, dtype, a.shape, kept, read)
    if name in ("np.any", "np.all"):
        op = "max_to" if name == "np.any" else "min_to"
        return _fold(
            t, op, BOOL, a.shape, kept, lambda at: scalars.truth(t, read(at)), op == "min_to"
        )
    if name == "np.linalg.norm":
        return _norm(t, a, kept, dtype)
    if name == "np.prod":
        return _last_of_scan(t, a, kept, dtype)
    if a.dtype.kind == "c":
        raise NoNativeCode
    reduced = [n for axis, n in enumerate(a.shape) if axis not in kept]
    t.guard(b.op("lt", 0, b.product(reduced)), "it takes the minimum or maximum of an empty array")
    read, is_max, wide = Reader(t, arrays.stored(a)), name.endswith("max"), _WIDE[a.dtype.kind]
    start = {"f": -math.inf, "i": -(2**63 - 1), "b": False}[wide.kind]
    start = start if is_max else not start if wide is BOOL else -start
    best = _fold(t, "max_to" if is_max else "min_to", wide, a.shape, kept, read, start)
    if name in ("np.max", "np.min") and wide is not FLOAT64:
        return arrays.copy(t, best, dtype)

    def wins(at: Indices) -> Instruction:
        x, top = read(at), Reader(t, best)([at[axis] for axis in kept])
        same: Any = elements.compute(b, PRIMITIVES["np.equal"], {}, [x, top], [wide] * 2, BOOL)
        return b.op("or", same, b.test("np.isnan", x)) if wide is FLOAT64 else same  # type: ignore[arg-type]

    if name in ("np.max", "np.min"):
        return _shared_evenly(t, a.shape, kept, read, best, wins, dtype)
    steps = arrays.dense_strides(t, reduced, 1)

    def place(at: Indices) -> Instruction:
        own = [index for axis, index in enumerate(at) if axis not in kept]
        flat = b.sum([b.op("mul", i, step) for i, step in zip(own, steps, strict=True)])
        return b.op("select", wins(at), flat, 2**63 - 1)

    return _fold(t, "min_to", INT64, a.shape, kept, place, 2**63 - 1)


def _shared_evenly(
    t: Translation, space: Any, kept: Any, read: Reader, best: Array, wins: Any, dtype: Any
) -> Array:
    """Return an extremum whose derivative is shared evenly among the elements that attain it."""
    b = t.b
    counts = _fold(t, "add_to", FLOAT64, space, kept, wins, -0.0)

    def if_winner(at: Sequence[Instruction]) -> Instruction:
        return b.op("select", wins(at), read(at), -0.0)  # type: ignore[arg-type]

    sums = _fold(t, "add_to", FLOAT64, space, kept, if_winner, -0.0)

    def element(at: Indices) -> Element:
        value, count, total = (elements.parts(Reader(t, x)(at))[0] for x in (best, counts, sums))
        mean = b.apply(
            "at_kink", b.apply("np.divide", total, count), b.apply("np.subtract", count, 1.0)
        )
        return elements.convert(b, b.op("graft", value, mean), dtype)

    return arrays.stored(arrays.generate(t, dtype, best.shape, element))


def _norm(t: Translation, a: Array, kept: list[int], dtype: np.dtype[Any]) -> Array:
    b, read = t.b, Reader(t, a)

    def square(at: Indices) -> Element:
        parts = elements.parts(
            elements.convert(b, read(at), _WIDE["c" if a.dtype.kind == "c" else "f"])
        )
        squares = [b.apply("np.square", part) for part in parts]
        return squares[0] if len(squares) == 1 else b.apply("np.add", *squares)

    total = Reader(t, add_up(t, FLOAT64, a.shape, kept, square))

    def element(at: Indices) -> Element:
        """Take the square root, with a derivative of 0 at 0, as ``np.hypot`` has."""
        s = elements.parts(total(at))[0]
        is_zero = b.test("np.equal", s, 0.0)
        root = b.apply("np.sqrt", b.op("select", is_zero, 1.0, s))
        flat = b.apply("at_kink", s, b.op("select", is_zero, 1.0, 0.0))
        return elements.convert(b, b.op("select", is_zero, flat, root), dtype)

    return arrays.stored(arrays.generate(t, dtype, [a.shape[axis] for axis in kept], element))


def scan(t: Translation, name: str, a: Array, axis: int, dtype: np.dtype[Any]) -> Array:
    """Return the cumulative sums or products along an axis."""
    b, result = t.b, arrays.stored(arrays.copy(t, a, dtype))
    moved = arrays.transpose(result, [axis, *(i for i in range(a.ndim) if i != axis)])

    def step(i: Any) -> None:
        before, here = arrays.row(t, moved, i), arrays.row(t, moved, b.op("add", i, 1))
        with b.kernel(here.shape) as at:
            value = arithmetic(t, name, dtype, Reader(t, before)(at), Reader(t, here)(at))
            elements.store(b, result.buffer, arrays.address(t, here, at), value)

    if a.size is not None and a.size <= SMALL:
        for i in range(a.shape[axis].data - 1):
            step(i)
    else:
        with t.counted(b.op("sub", a.shape[axis], 1)) as index:
            step(index)
    return result


def _last_of_scan(t: Translation, a: Array, kept: list[int], dtype: np.dtype[Any]) -> Array:
    reduced = [axis for axis in range(a.ndim) if axis not in kept]
    shape = [t.b.product([a.shape[axis] for axis in reduced]), *(a.shape[axis] for axis in kept)]
    rows = arrays.reshape(
        t, arrays.stored(arrays.copy(t, arrays.transpose(a, reduced + kept))), shape
    )
    ones = arrays.filled(t, dtype, [1, *shape[1:]], 1)
    products = scan(t, "multiply", arrays.concatenate(t, [ones, rows], 0, dtype), 0, dtype)
    return arrays.copy(t, arrays.row(t, products, shape[0]))


def contract(
    t: Translation,
    operands: Sequence[tuple[Array, Sequence[Hashable]]],
    result: Sequence[Hashable],
    dtype: np.dtype[Any],
) -> Array:
    """Compute ``np.einsum`` of two operands, each given with a label for each of its axes."""
    lengths: dict[Hashable, Instruction] = {}
    for a, labels in operands:
        for label, n in zip(labels, a.shape, strict=True):
            known = lengths.setdefault(label, n)
            is_spread = label in result and 1 in (known.value, n.value)
            lengths[label] = (
                (n if known.value == 1 else known) if is_spread else arrays.same_length(t, known, n)
            )
    if dtype.kind == "b":
        raise NoNativeCode
    size = static_size(list(lengths.values()))
    is_matrix_product = sum(n.value is None or n.value > 8 for n in lengths.values()) > 2
    if is_matrix_product and (size is None or size > MAX_NATIVE_PRODUCT):
        raise NoNativeCode

    def cost(label: Hashable) -> int:
        """Rank an axis, so that the innermost loop steps through memory one element at a time."""
        steps = [
            step.value
            for a, labels in operands
            for name, step in zip(labels, a.strides, strict=True)
            if name == label
        ]
        jumps = sum(step is None or abs(step) > 2 for step in steps)
        return 2 * (jumps + (label in result[:-1])) + 4 * (lengths[label].value in (1, 2, 3))

    order = sorted(lengths, key=cost, reverse=True)
    space, wide = [lengths[label] for label in order], _WIDE[dtype.kind]
    readers = [
        (Reader(t, a, a.shape if a.ndim == len(order) else [*space, *space]), labels)
        for a, labels in operands
    ]

    def term(at: Indices) -> Element:
        factors = [read([at[order.index(label)] for label in labels]) for read, labels in readers]
        return arithmetic(t, "multiply", wide, *factors)

    return add_up(t, dtype, space, [order.index(label) for label in result], term)


def matmul(t: Translation, a: Array, b: Array, dtype: np.dtype[Any]) -> Array:
    t.guard(bool(a.ndim and b.ndim), "a scalar is used in a matrix product")
    stacks = [list(range(2 - x.ndim, 0)) for x in (a, b)]
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    operands = (a, [*stacks[0], *rows, "inner"]), (b, [*stacks[1], "inner", *columns])
    return contract(t, operands, [*max(stacks, key=len), *rows, *columns], dtype)


def count_before(t: Translation, knots: Array, x: Element, strictly: bool) -> Instruction:
    """Compute ``np.searchsorted`` for one number, by bisection."""
    b, ends, wide = t.b, Buffer(INT64, 2), np.result_type(knots.dtype, FLOAT64)
    is_whole = knots.dtype == INT64 and getattr(x, "type", None) == "i"  # Floats would round.
    wide = INT64 if is_whole else wide
    value: Any = elements.convert(b, x, wide)
    t.guard(
        is_whole or b.op("not", b.test("np.isnan", value)),
        "np.searchsorted or np.interp is given NaN",
    )
    b.store(ends, 0, 0)
    b.store(ends, 1, knots.shape[0])
    with t.repeat() as go_on_if:
        low, high = b.load(ends, 0), b.load(ends, 1)
        go_on_if(b.op("lt", low, high))
        middle = b.op("shr", b.op("add", low, high), 1)
        knot: Any = elements.convert(b, Reader(t, knots)([middle]), wide)
        if is_whole:
            is_before = b.op("lt" if strictly else "le", knot, value)
        else:
            is_before = b.test("np.less" if strictly else "np.less_equal", knot, value)
        b.store(ends, 0, b.op("select", is_before, b.op("add", middle, 1), low))
        b.store(ends, 1, b.op("select", is_before, high, middle))
    return b.load(ends, 0)


def search(t: Translation, knots: Array, x: Numeric, strictly: bool) -> Numeric:
    knots = arrays.stored(knots)
    if not isinstance(x, Array) or not x.ndim:
        return t.number(count_before(t, knots, arrays.scalar(t, x).x, strictly), np.int64)
    result = arrays.allocate(t, INT64, x.shape)
    with t.counted(t.b.product(x.shape)) as flat:
        value = Reader(t, arrays.stored(x))(indexing.unravel(t, flat, x.shape))
        t.b.store(result.buffer, flat, count_before(t, knots, value, strictly))
    return result

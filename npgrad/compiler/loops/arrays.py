"""Writes the kernels that create arrays, compute them element by element, and assign to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npgrad.compiler.loops import scalars
from npgrad.compiler.loops.float_errors import check_floats
from npgrad.compiler.loops.translation import OTHER_ORDERS, Translation
from npgrad.compiler.loops.values import Array, Formula, Number, Unsupported
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder, Operand, difference, static_size
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.program import SMALL, Buffer, Function, Instruction, Level
from npgrad.compiler.native.slopes import has_native_derivative
from npgrad.core.primitive import Primitive

Shape = tuple[Instruction, ...]
Indices = Sequence[Instruction]
Numeric = Number | Array
MISMATCH = "the shapes of two arrays do not match"
_MAX_FUSED = 24  # Operations in one formula.
# The identity of a view until ``named`` gives it one.
_UNNAMED = Instruction("constant", "i", (), 0, Level.RUN)
_MAX_ELEMENTS = 2**40


def dense_strides(t: Translation, shape: Sequence[Operand], width: int) -> Shape:
    return tuple(t.b.product([width, *shape[axis + 1 :]]) for axis in range(len(shape)))


def whole(t: Translation, buffer: Buffer, shape: Sequence[Operand], identity: Operand) -> Array:
    b = t.b
    lengths, strides = tuple(map(b.constant, shape)), dense_strides(t, shape, buffer.width)
    return Array(buffer, buffer.dtype, b.constant(0), lengths, strides, b.constant(identity), True)


def allocate(t: Translation, dtype: np.dtype[Any], shape: Sequence[Operand]) -> Array:
    """Return a new, uninitialised array. Its buffer is reused each time that this code runs."""
    if not elements.is_supported(dtype):
        raise Unsupported(f"it creates an array of dtype {dtype}")
    buffer = Buffer(dtype, static_size(list(map(t.b.constant, shape))))
    if buffer.size is None:
        t.b.reserve(buffer, t.b.product(shape))
    return whole(t, buffer, shape, t.new_identity())


def checked_shape(t: Translation, shape: Sequence[Instruction]) -> Shape:
    """Guard that a shape which the user's code has computed is valid, and return it."""
    total = t.b.constant(1)
    for n in shape:
        t.guard(t.b.op("le", 0, n), "the shape of an array has a negative length")
        total = elements.checked(t.b, "mul", total, n)
    t.guard(t.b.op("lt", total, _MAX_ELEMENTS), "an array is too large")
    return tuple(shape)


def from_data(t: Translation, data: Any) -> Array:
    """Return a constant array with these elements. It must not be written to."""
    if not elements.is_supported(data.dtype):
        raise Unsupported(f"it reads an array of dtype {data.dtype}")
    contents = np.ascontiguousarray(data).ravel() if data.size else np.zeros(1, data.dtype)
    return whole(t, Buffer(data.dtype, data.size, "state", contents), data.shape, 0)


def view(a: Array, offset: Instruction, shape: Sequence[Instruction], strides: Indices) -> Array:
    return replace(
        a,
        offset=offset,
        shape=tuple(shape),
        strides=tuple(strides),
        identity=_UNNAMED,
        is_whole=False,
        formula=None,
    )


def named(t: Translation, x: Any) -> Any:
    """Give a new view its own identity, since the user's code is about to receive it."""
    is_new = isinstance(x, Array) and x.identity is _UNNAMED
    return replace(x, identity=t.new_identity()) if is_new else x


def stored(x: Any) -> Any:
    """Drop an array's formula, so that several uses load its elements and do not recompute them."""
    return replace(x, formula=None) if isinstance(x, Array) and x.formula else x


def address(t: Translation, a: Array, indices: Indices) -> Instruction:
    return t.b.sum(
        [a.offset, *[t.b.op("mul", i, n) for i, n in zip(indices, a.strides, strict=True)]]
    )


def _formula(t: Translation, x: Numeric) -> Formula | None:
    formula = x.formula if isinstance(x, Array) else None
    return (
        formula if formula and formula.writes == t.b.writes and formula.depth < _MAX_FUSED else None
    )


class Reader:
    """Reads the elements of an operand at the indices of a shape to which it broadcasts."""

    def __init__(
        self, t: Translation, x: Numeric, shape: Sequence[Instruction] | None = None
    ) -> None:
        self._t, self._x = t, x
        self.reads: Sequence[Array] = []
        self.depth, self._formula = 0, None
        if isinstance(x, Array):
            shape = x.shape if shape is None else shape
            ones = [n.value == 1 for n in x.shape]
            is_spread = len(shape) > x.ndim or any(
                n.value != 1 for n, one in zip(shape[::-1], ones[::-1], strict=False) if one
            )
            self._formula = None if is_spread else _formula(t, x)
            self.reads = self._formula.reads if self._formula else [x]
            self.depth = self._formula.depth if self._formula else 0

    def __call__(self, indices: Indices) -> Element:
        t, x = self._t, self._x
        if isinstance(x, Number):
            return x.x
        pairs = zip(indices[len(indices) - x.ndim :], x.shape, strict=True)
        own = [t.b.constant(0) if n.value == 1 else i for i, n in pairs]
        return self._formula.element(own) if self._formula else load(t, x, address(t, x, own))


def load(t: Translation, a: Array, at: Instruction) -> Element:
    if a.buffer.width == 2 and a.dtype.kind != "c":  # A view of real or imaginary parts.
        return t.b.load(a.buffer, at)
    return elements.load(t.b, a.buffer, at)


def generate(
    t: Translation,
    dtype: np.dtype[Any],
    shape: Sequence[Operand],
    element: Callable[[Indices], Element],
    readers: Sequence[Reader] = (),
) -> Array:
    """Return a new array of these elements. If its only use fuses them, the kernel is dropped."""
    result = allocate(t, dtype, shape)
    with t.b.kernel(result.shape) as indices:
        elements.store(t.b, result.buffer, address(t, result, indices), element(indices))
    if result.size is not None and result.size <= SMALL:
        return result
    reads = [array for reader in readers for array in reader.reads]
    depth = 1 + sum(reader.depth for reader in readers)
    return replace(result, formula=Formula(element, reads, t.b.writes, depth))


def filled(t: Translation, dtype: np.dtype[Any], shape: Sequence[Operand], value: Any) -> Array:
    x = elements.convert(t.b, elements.constant(t.b, value), dtype)
    return generate(t, dtype, shape, lambda indices: x)


def copy(t: Translation, x: Numeric, dtype: np.dtype[Any] | None = None) -> Array:
    read, to = Reader(t, x), dtype or x.dtype
    shape = x.shape if isinstance(x, Array) else ()
    return generate(t, to, shape, lambda indices: elements.convert(t.b, read(indices), to), [read])


def scalar(t: Translation, x: Numeric, kind: type | None = None) -> Number:
    """Return a number, or the only element of an array that is guarded to have just one."""
    if isinstance(x, Number):
        return x
    t.guard(
        t.all_of([t.b.op("eq", n, 1) for n in x.shape]),
        "an array whose size is not 1 is used as a scalar",
    )
    return t.number(Reader(t, x)([t.b.constant(0)] * x.ndim), kind or x.dtype.type)


def same_length(t: Translation, a: Instruction, b: Instruction) -> Instruction:
    t.guard(t.b.op("eq", a, b), MISMATCH)
    return b if a.value is None else a


def broadcast_shape(t: Translation, xs: Sequence[Numeric]) -> Shape:
    """Return the broadcast shape. Only a constant 1 is stretched; other lengths must be equal."""
    shapes = [x.shape[::-1] for x in xs if isinstance(x, Array)]
    result = []
    for axis in range(max(map(len, shapes), default=0)):
        lengths = [shape[axis] for shape in shapes if axis < len(shape) and shape[axis].value != 1]
        length = lengths[0] if lengths else t.b.constant(1)
        for other in lengths[1:]:
            length = same_length(t, length, other)
        result.append(length)
    return tuple(result[::-1])


def elementwise(
    t: Translation, primitive: Primitive, xs: Sequence[Numeric], options: Mapping[str, Any] = {}
) -> Numeric:
    """Apply a ufunc, which gives a scalar for 0-d operands. May raise ``NoNativeCode``."""
    if not any(isinstance(x, Array) and x.ndim for x in xs):
        return scalars.compute(t, primitive, [scalar(t, x) for x in xs], options)

    def described() -> tuple[scalars.Operand, ...]:
        return tuple(
            scalars.Operand(x.kinds)
            if isinstance(x, Number)
            else scalars.Operand(frozenset(), x.dtype)
            for x in xs
        )

    kinds = scalars.result_kinds(primitive, tuple(options.items()), described())
    if len(kinds) > 1 or any(x.is_narrow for x in described()):
        xs = [scalars.settled(t, x, weak=True) if isinstance(x, Number) else x for x in xs]
        kinds = scalars.result_kinds(primitive, tuple(options.items()), described())
    [dtype] = map(np.dtype, kinds)
    dtypes, shape = scalars.loop_dtypes(primitive, described(), dtype), broadcast_shape(t, xs)
    _require_native(primitive, options, dtypes, dtype)
    note_order(t, xs)
    readers, site = [Reader(t, x, shape) for x in xs], t.b.site

    def element(indices: Indices) -> Element:
        operands, outer = [read(indices) for read in readers], t.b.site
        t.b.site = site
        y = elements.compute(t.b, primitive, options, operands, dtypes, dtype)
        t.b.site = outer
        return y

    def checked_element(indices: Indices) -> Element:
        y, operands = element(indices), [read(indices) for read in readers]
        if primitive.ufunc not in (np.less, np.less_equal, np.greater, np.greater_equal):
            scalars.note_ties(t, primitive, operands)
        check_floats(t, primitive, y, operands)
        return y

    result = generate(t, dtype, shape, checked_element, readers)
    return replace(result, formula=result.formula and result.formula._replace(element=element))


def note_order(t: Translation, xs: Sequence[Numeric]) -> None:
    """Note if NumPy may give the result another order than C's, which native code always uses."""

    def is_turned(x: Array) -> bool:
        source = t.interface.arrays.get(x.buffer)
        steps = [step.value for n, step in zip(x.shape, x.strides, strict=True) if n.value != 1]
        if source is not None and not t.surroundings[source].flags.c_contiguous:
            return True
        return any(
            p and (q is None or abs(p) < abs(q)) for p, q in zip(steps, steps[1:], strict=False)
        )

    matrices = [x for x in xs if isinstance(x, Array) and sum(n.value != 1 for n in x.shape) > 1]
    t.has_other_orders |= bool(matrices) and all(map(is_turned, matrices))


def _require_native(
    primitive: Primitive, options: Mapping[str, Any], dtypes: Any, result: Any
) -> None:
    """Compile one element on a scratch builder first, since a kernel cannot be undone."""
    b = Builder()
    xs = [elements.load(b, Buffer(dtype), 0) for dtype in dtypes]
    elements.compute(b, primitive, options, xs, dtypes, result)
    for each in (x for x in b.entry.instructions if x.op == "apply" and x.type == "f"):
        f: Function = each.data
        if not all(has_native_derivative(f, len(each.args), i) for i in range(len(each.args))):
            raise NoNativeCode


def is_same_view(a: Array, b: Array) -> bool:
    if a.buffer is not b.buffer or a.ndim != b.ndim or a.dtype != b.dtype:
        return False
    pairs = zip((a.offset, *a.shape, *a.strides), (b.offset, *b.shape, *b.strides), strict=True)
    return all(difference(p, q) == 0 for p, q in pairs)


def assignable(t: Translation, value: Numeric, shape: Shape) -> Numeric:
    """Guard that a value broadcasts to ``shape``, and return it without extra leading axes."""
    if isinstance(value, Number):
        return value
    extra = max(value.ndim - len(shape), 0)
    for n in value.shape[:extra]:
        same_length(t, n, t.b.constant(1))
    if extra:
        value = view(value, value.offset, value.shape[extra:], value.strides[extra:])
    for n, length in zip(value.shape[::-1], shape[::-1], strict=False):
        if n.value != 1:
            same_length(t, n, length)
    return value


def separate_from(
    t: Translation, value: Numeric, shape: Shape, target: Array, same: bool
) -> Reader:
    """Return a reader of ``value`` that writes to ``target`` do not disturb, copying if needed.

    With ``same``, the reader may read exactly the view ``target``, as in ``a[...] = a + 1``.
    """

    def conflicts(read: Reader) -> bool:
        return any(
            x.buffer is target.buffer and not (same and is_same_view(x, target)) for x in read.reads
        )

    read = Reader(t, value, shape)
    if conflicts(read):
        read = Reader(t, stored(value), shape)
    return Reader(t, stored(copy(t, value)), shape) if conflicts(read) else read


def assign(t: Translation, target: Array, value: Numeric) -> None:
    """Translate ``target[...] = value``."""
    if isinstance(value, Array) and is_same_view(target, value) and target.is_writable:
        return
    value = assignable(t, value, target.shape)
    read = separate_from(t, value, target.shape, target, same=True)
    t.before_write(target)
    with t.b.kernel(target.shape) as indices:
        x = elements.convert(t.b, read(indices), target.dtype)
        elements.store(t.b, target.buffer, address(t, target, indices), x)


def is_dense(t: Translation, a: Array) -> bool:
    """Return whether the elements of an array are known to be contiguous in C order."""
    expected = dense_strides(t, a.shape, a.buffer.width)
    triples = zip(a.shape, a.strides, expected, strict=True)
    return all(n.value == 1 or difference(step, wanted) == 0 for n, step, wanted in triples)


def reshape(t: Translation, a: Array, shape: Sequence[Instruction]) -> Array:
    """Reshape an array. One of the lengths may be the constant -1."""
    b, size = t.b, t.b.product(a.shape)
    known = [n for n in shape if n.value != -1]
    rest = b.product(checked_shape(t, known))
    if len(known) < len(shape):
        t.guard(len(known) + 1 == len(shape), MISMATCH)
        t.guard(elements.truth(b, rest), MISMATCH)
        shape = [b.op("floordiv", size, rest) if n.value == -1 else n for n in shape]
    t.guard(b.op("eq", b.product(shape), size), MISMATCH)
    old = [(n, step) for n, step in zip(a.shape, a.strides, strict=True) if n.value != 1]
    new = [n for n in shape if n.value != 1]
    if len(old) == len(new) and (len(new) == 1 or [n for n, _ in old] == new):
        steps = iter(step for _, step in old)
        return view(
            a, a.offset, shape, [b.constant(0) if n.value == 1 else next(steps) for n in shape]
        )
    a = a if is_in_c_order(t, a) else unchanging_copy(t, a)
    return view(a, a.offset, shape, dense_strides(t, shape, a.buffer.width))


def is_in_c_order(t: Translation, a: Array) -> bool:
    """Return whether the array that NumPy would have in place of ``a`` is surely C-contiguous."""
    source = t.interface.arrays.get(a.buffer)
    is_as_given = source is None or t.surroundings[source].flags.c_contiguous
    if source is not None and is_as_given:
        t.require(source, lambda x: x.flags.c_contiguous)
    t.assumes_c_order = True
    return is_as_given and OTHER_ORDERS not in t.hints and is_dense(t, a)


def unchanging_copy(t: Translation, a: Array) -> Array:
    """Copy an array where NumPy may return a view or a copy, and forbid writes to both."""
    t.share(a.buffer)
    return replace(copy(t, a), is_writable=False, is_whole=False)


def transpose(a: Array, axes: Sequence[int]) -> Array:
    return view(a, a.offset, [a.shape[i] for i in axes], [a.strides[i] for i in axes])


def broadcast_to(t: Translation, x: Numeric, shape: Shape) -> Array:
    a = assignable(t, x if isinstance(x, Array) else copy(t, x), shape)
    assert isinstance(a, Array)
    zero = t.b.constant(0)
    strides = [zero if n.value == 1 else step for n, step in zip(a.shape, a.strides, strict=True)]
    return replace(
        view(a, a.offset, shape, [zero] * (len(shape) - a.ndim) + strides), is_writable=False
    )


def part_along(t: Translation, a: Array, axis: int, start: Operand, length: Instruction) -> Array:
    offset = t.b.op("add", a.offset, t.b.op("mul", a.strides[axis], start))
    return view(a, offset, (*a.shape[:axis], length, *a.shape[axis + 1 :]), a.strides)


def row(t: Translation, a: Array, index: Operand) -> Array:
    return view(
        a, t.b.op("add", a.offset, t.b.op("mul", a.strides[0], index)), a.shape[1:], a.strides[1:]
    )


def initialize(t: Translation, target: Array, value: Numeric) -> None:
    """Fill part of a new array that nothing has read yet."""
    read = Reader(t, value, target.shape)
    with t.b.kernel(target.shape) as indices:
        x = elements.convert(t.b, read(indices), target.dtype)
        elements.store(t.b, target.buffer, address(t, target, indices), x)


def stack(t: Translation, xs: Sequence[Numeric], dtype: np.dtype[Any]) -> Array:
    shapes = [x.shape if isinstance(x, Array) else () for x in xs]
    shape = shapes[0] if shapes else ()
    for other in shapes[1:]:
        t.guard(len(other) == len(shape), MISMATCH)
        shape = tuple(same_length(t, n, m) for n, m in zip(shape, other, strict=True))
    result = allocate(t, dtype, (len(xs), *shape))
    for i, x in enumerate(xs):
        initialize(t, row(t, result, i), x)
    return result


def concatenate(t: Translation, xs: Sequence[Array], axis: int, dtype: np.dtype[Any]) -> Array:
    shape = list(xs[0].shape)
    for x in xs[1:]:
        shape = [n if i == axis else same_length(t, n, x.shape[i]) for i, n in enumerate(shape)]
    shape[axis] = t.b.sum([x.shape[axis] for x in xs])
    result, start = allocate(t, dtype, shape), t.b.constant(0)
    for x in xs:
        initialize(t, part_along(t, result, axis, start, x.shape[axis]), x)
        start = t.b.op("add", start, x.shape[axis])
    return result

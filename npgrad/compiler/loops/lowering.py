"""Turns the equations of a traced NumPy call into kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npgrad.compiler.loops import arrays, indexing, reductions, scalars
from npgrad.compiler.loops.arrays import Indices, Numeric, Reader
from npgrad.compiler.loops.linear_algebra import SquareArray
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Array, Constant, Number, Symbol, Tuple
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element, NoNativeCode
from npgrad.compiler.native.program import BOOL, FLOAT64, Buffer, Instruction, Reason
from npgrad.core.primitive import PRIMITIVES, Primitive
from npgrad.core.region import SLOT, Region
from npgrad.core.structures import Elementwise, Reduction

Options = Mapping[str, Any]  # A length that varies appears here as an ``Instruction``.
DType = np.dtype[Any]


def lower(
    t: Translation, op: Primitive, xs: Sequence[Numeric], options: Options, dtype: DType
) -> Sequence[Numeric]:
    """Return the results of one equation. Raise ``NoNativeCode`` if only NumPy can compute it."""
    if op.name in _BY_NAME:
        result = _BY_NAME[op.name](t, xs, options, dtype)
    elif isinstance(op.structure, Reduction):
        result = _reduction(t, op.name, _array(t, xs[0]), options, dtype)
    elif isinstance(op.structure, Elementwise) and not op.multiple:
        result = arrays.elementwise(t, op, xs, options)
    else:
        raise NoNativeCode
    return result if isinstance(result, list) else [result]


def _array(t: Translation, x: Numeric) -> Array:
    return x if isinstance(x, Array) else arrays.copy(t, x)


def _lengths(t: Translation, shape: Sequence[Any]) -> tuple[Instruction, ...]:
    return tuple(map(t.b.constant, shape))


def _reduction(t: Translation, name: str, a: Array, options: Options, dtype: DType) -> Array:
    axis = options.get("axis", options.get("axes"))
    result = reductions.reduce(t, name, a, axis, dtype)
    if not options.get("keepdims"):
        return result
    kept = reductions.kept_axes(a, axis)
    return arrays.reshape(
        t, result, [n if i in kept else t.b.constant(1) for i, n in enumerate(a.shape)]
    )


def _index(t: Translation, region: Region, given: Sequence[Numeric]) -> list[Symbol]:
    rest = iter(given)

    def symbol(x: Any) -> Symbol:
        if type(x) is slice:
            return Tuple(tuple(map(symbol, (x.start, x.stop, x.step))), slice)
        return next(rest) if x is SLOT else Constant(x) if x is None or x is ... else t.integer(x)

    return list(map(symbol, region.index))


def _frame(t: Translation, x: Numeric, region: Region) -> Array:
    a, window = _array(t, x), region.window
    if window is not None:
        if window.order != tuple(range(a.ndim)) or a.size is None or not arrays.is_dense(t, a):
            raise NoNativeCode
        size = window.itemsize // a.buffer.width
        offset = t.b.op("add", a.offset, window.offset // size)
        a = arrays.view(
            a, offset, _lengths(t, window.shape), _lengths(t, [n // size for n in window.strides])
        )
    return a if region.part is None else part_of(t, a, region.part)


def part_of(t: Translation, a: Array, part: str) -> Array:
    """Return a view of the real or the imaginary parts of a complex array."""
    view = arrays.view(a, t.b.op("add", a.offset, int(part == "imag")), a.shape, a.strides)
    return replace(view, dtype=np.finfo(a.dtype).dtype)


def _take(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
    region = options["region"]
    return indexing.read(t, _frame(t, xs[0], region), _index(t, region, xs[1:]))


def _write(op: str) -> Callable[..., Array]:
    def write(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
        region, target = options["region"], arrays.stored(arrays.copy(t, xs[0]))
        indexing.write(t, _frame(t, target, region), _index(t, region, xs[2:]), xs[1], op)
        return target

    return write


def _part(name: str) -> Callable[..., Numeric]:
    def part(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
        [x] = xs
        return part_of(t, x, name) if isinstance(x, Array) else scalars.operate(t, f"np.{name}", x)

    return part


def _diagonal(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
    a, b, offset = _array(t, xs[0]), t.b, options["offset"]
    rows, columns = (
        b.op("sub", a.shape[-2], max(-offset, 0)),
        b.op("sub", a.shape[-1], max(offset, 0)),
    )
    start = b.op("add", a.offset, b.op("mul", a.strides[-1 if offset > 0 else -2], abs(offset)))
    shape = [*a.shape[:-2], b.op("max", b.op("min", rows, columns), 0)]
    return replace(
        arrays.view(a, start, shape, [*a.strides[:-2], b.op("add", *a.strides[-2:])]),
        is_writable=False,
    )


def _convolve(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
    b, (x, y) = t.b, (arrays.stored(_array(t, each)) for each in xs)
    n, m = x.shape[0].value, y.shape[0].value
    if x.ndim != 1 or not n or not m or min(n, m) > 32:
        raise NoNativeCode
    (x, n), (y, m) = sorted([(x, n), (y, m)], key=lambda pair: -pair[1])
    start, length = {
        "full": (0, n + m - 1),
        "same": ((m - 1) // 2, n),
        "valid": (m - 1, n - m + 1),
    }[options["mode"]]
    zeros = arrays.filled(t, x.dtype, [m - 1], 0)
    padded = arrays.concatenate(t, [zeros, x, zeros], 0, x.dtype)
    step = padded.strides[0]
    first = b.op("mul", step, start + m - 1)
    windows = arrays.view(padded, first, _lengths(t, (length, m)), (step, b.op("sub", 0, step)))
    return reductions.contract(t, [(windows, "ik"), (y, "k")], "i", dtype)


def _interpolate(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
    b = t.b
    x, knots, values = (arrays.stored(_array(t, each)) for each in xs[:3])
    if dtype != FLOAT64:
        raise NoNativeCode
    t.guard(b.op("lt", 1, knots.shape[0]), "np.interp is given fewer than two points in xp")
    _require_sorted(t, knots)
    counts = Reader(t, _array(t, reductions.search(t, knots, x, strictly=False)))
    left, right = (arrays.scalar(t, each).x for each in xs[3:])

    def element(at: Indices) -> Element:
        count: Any = counts(at)
        i = b.op("min", b.op("max", b.op("sub", count, 1), 0), b.op("sub", knots.shape[0], 2))
        parts: Any = [Reader(t, a)([j]) for a in (knots, values) for j in (i, b.op("add", i, 1))]
        (x0, x1, y0, y1), point = parts, elements.parts(Reader(t, x)(at))[0]
        is_off_knots = b.op(
            "and", b.test("np.not_equal", point, x0), b.test("np.not_equal", point, x1)
        )
        for moving in (point, x0):  # At a knot, the derivatives on both sides matter.
            b.effect(
                "derivative_guard",
                [is_off_knots, moving],
                Reason("np.interp is differentiated exactly at a point of xp"),
            )
        t.guard(b.test("np.less", x0, x1), "two points of xp in np.interp are equal")
        slope = b.apply("np.divide", b.apply("np.subtract", y1, y0), b.apply("np.subtract", x1, x0))
        inside = b.apply(
            "np.add", b.apply("np.multiply", slope, b.apply("np.subtract", point, x0)), y0
        )
        inside = b.op("select", b.test("np.equal", point, x1), y1, inside)
        beyond = elements.select(b, b.test("np.greater", point, x1), right, inside)
        return elements.select(b, b.op("eq", count, 0), left, beyond)

    return arrays.stored(arrays.generate(t, dtype, x.shape, element))


def _require_sorted(t: Translation, knots: Array) -> None:
    """Guard that ``knots`` is sorted. An outside array is checked only once in each run."""
    b, is_checked, read = t.b, Buffer(BOOL, 1, "state"), Reader(t, knots)
    with b.when(b.op("not", b.load(is_checked))):
        with b.kernel([b.op("sub", knots.shape[0], 1)]) as [i]:
            pair: Any = read([i]), read([b.op("add", i, 1)])
            t.guard(b.test("np.less_equal", *pair), "xp in np.interp is not increasing")
        b.store(is_checked, 0, knots.buffer.role == "input" and knots.is_whole)


def _largest(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
    shape = arrays.broadcast_shape(t, xs)
    stacked = arrays.stack(t, [arrays.broadcast_to(t, x, shape) for x in xs], dtype)
    return reductions.reduce(t, "np.max", stacked, 0, dtype)


def _root(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
    """Take the root in a norm or a standard deviation. A derivative at 0 is left to Python."""
    read = Reader(t, arrays.stored(total := _array(t, xs[0])))
    with t.b.kernel(total.shape) as at:
        x = elements.parts(read(at))[0]
        t.b.effect(
            "derivative_guard",
            [t.b.test("np.greater", x, 0.0), x],
            Reason("it differentiates a norm or a standard deviation that is 0"),
        )
    order = options.get("order", 2)
    if order == 2:
        return arrays.elementwise(t, PRIMITIVES["np.sqrt"], [total])
    return arrays.elementwise(t, PRIMITIVES["np.power"], [total, t.literal(1 / order)])


def _round(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
    if xs[0].dtype != FLOAT64 or not 0 <= options["decimals"] < 16:
        raise NoNativeCode
    scale = t.literal(10.0 ** options["decimals"])
    rounded = arrays.elementwise(
        t, PRIMITIVES["np.rint"], [arrays.elementwise(t, PRIMITIVES["np.multiply"], [xs[0], scale])]
    )
    return arrays.elementwise(t, PRIMITIVES["np.divide"], [rounded, scale])


def _exponential_sum(name: str) -> Callable[..., Numeric]:
    """Return the lowering of ``logsumexp``, ``softmax`` or ``log_softmax``.

    The shift by the maximum cancels in the result, so it is not differentiated.
    """

    def lowered(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
        a, along = arrays.stored(_array(t, xs[0])), {"axis": options["axis"], "keepdims": True}
        if a.dtype != FLOAT64 or not a.ndim:
            raise NoNativeCode

        def op(name: str, *operands: Numeric) -> Numeric:
            return arrays.elementwise(t, PRIMITIVES[name], operands)

        top = arrays.stored(op("stop_gradient", _reduction(t, "np.max", a, along, dtype)))
        with t.b.kernel(top.shape) as at:
            t.guard(
                t.b.test("np.isfinite", *elements.parts(Reader(t, top)(at))),
                f"scipy.special.{name} is given inf or NaN",
            )
        shifted = arrays.stored(op("np.subtract", a, top))
        terms = arrays.stored(op("np.exp", shifted))
        total = _reduction(t, "np.sum", terms, along, dtype)
        if name == "softmax":
            return op("np.divide", terms, total)
        log = op("np.log", total)
        return op("np.add", log, top) if name == "logsumexp" else op("np.subtract", shifted, log)

    return lowered


def _matmul(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Array:
    return reductions.matmul(t, _array(t, xs[0]), _array(t, xs[1]), dtype)


def _matrix(t: Translation, xs: Sequence[Numeric], dtype: DType) -> SquareArray:
    return SquareArray(t, _array(t, xs[0]), dtype)


def _scan(name: str) -> Callable[..., Array]:
    return lambda t, xs, o, dtype: reductions.scan(
        t, name, _array(t, xs[0]), o["axis"] % xs[0].ndim, dtype
    )


def _convert(t: Translation, xs: Sequence[Numeric], options: Options, dtype: DType) -> Numeric:
    [x] = xs
    if isinstance(x, Number):
        return t.number(elements.convert(t.b, x.x, dtype), dtype.type)
    return arrays.copy(t, x, dtype)


_BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("astype", "astype_exact", "np.copy", "from_number"), _convert),
    **{f"scipy.special.{x}": _exponential_sum(x) for x in ("logsumexp", "softmax", "log_softmax")},
    "take": _take,
    "put": _write("store"),
    "add_at": _write("add_to"),
    "np.real": _part("real"),
    "np.imag": _part("imag"),
    "np.reshape": lambda t, xs, o, dtype: arrays.reshape(
        t, _array(t, xs[0]), _lengths(t, o["shape"])
    ),
    "np.transpose": lambda t, xs, o, dtype: arrays.transpose(_array(t, xs[0]), o["axes"]),
    "np.broadcast_to": lambda t, xs, o, dtype: arrays.broadcast_to(
        t, xs[0], _lengths(t, o["shape"])
    ),
    "np.concatenate": lambda t, xs, o, dtype: arrays.concatenate(t, xs, o["axis"], dtype),
    "pack": lambda t, xs, o, dtype: arrays.stack(t, xs, dtype),
    "np.diagonal": _diagonal,
    "np.matmul": _matmul,
    "np.dot": _matmul,
    "einsum_pair": lambda t, xs, o, dtype: reductions.contract(
        t, [(_array(t, xs[0]), o["left"]), (_array(t, xs[1]), o["right"])], o["result"], dtype
    ),
    "np.convolve": _convolve,
    "np.interp": _interpolate,
    "np.cumsum": _scan("add"),
    "np.cumprod": _scan("multiply"),
    "np.round": _round,
    "largest_of": _largest,
    "norm_root": _root,
    "std_root": _root,
    "np.linalg.solve": lambda t, xs, o, dtype: _matrix(t, xs, dtype).solve(xs[1]),
    "np.linalg.inv": lambda t, xs, o, dtype: _matrix(t, xs, dtype).inverse(),
    "np.linalg.det": lambda t, xs, o, dtype: _matrix(t, xs, dtype).determinant(),
    "np.linalg.slogdet": lambda t, xs, o, dtype: _matrix(t, xs, dtype).signed_log_determinant(),
    "np.linalg.cholesky": lambda t, xs, o, dtype: _matrix(t, xs, dtype).cholesky(),
}

"""Translates calls of NumPy, SciPy and ``math`` by tracing them on example arguments.

The trace goes through the function's ordinary rule. If all the primitives in it have native code,
they become kernels. Otherwise the program calls back into Python for the function. How the result
depends on varying lengths is found by tracing twice, with different lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import assume_constant, equality_test, expect_real, same_bits
from npgrad.compiler.loops import arrays, lowering, scalars, sequences
from npgrad.compiler.loops.arrays import Numeric
from npgrad.compiler.loops.examples import Call, Container, Example, Outcome, Slot, literal, try_on
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    Array,
    Constant,
    Number,
    Object,
    Symbol,
    Tuple,
    Unsupported,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.callbacks import LinearCall, NumPyCall, Result, View
from npgrad.compiler.native.elements import NoNativeCode
from npgrad.compiler.native.program import INT64, Buffer, Instruction, Reason
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.region import Region
from npgrad.core.values import Value, raw

_LENGTHS = (37, 41, 43, 47, 53, 59, 61, 67), (71, 73, 79, 83, 89, 97, 101, 103)


def describe(
    t: Translation, function: Any, args: Sequence[Symbol], keywords: Mapping[str, Symbol]
) -> tuple[Call, list[Numeric]]:
    """Return a ``Call``, and the arrays and numbers in its arguments that are not constants."""
    leaves: list[Numeric] = []

    def form(x: Symbol) -> Any:
        if isinstance(x, Constant) or (isinstance(x, Number) and x.value is not None):
            return literal(x.value)
        if isinstance(x, Tuple) and x.kind is slice:
            return Container(slice, tuple(map(form, x.items)))
        if (items := sequences.known_items(t, x)) is not None:
            return Container(list if isinstance(x, Object) else tuple, tuple(map(form, items)))
        leaves.append(sequences.as_numeric(t, x))
        return Slot(len(leaves) - 1)

    named = (
        Container(tuple, tuple(map(form, args))),
        tuple((name, form(x)) for name, x in keywords.items()),
    )
    return Call(function, *named), leaves


def _examples(
    leaves: Sequence[Numeric], lengths: Mapping[Instruction, int], whole: int, weak: bool = False
) -> tuple[Example, ...]:
    return tuple(
        Example(np.ndarray, x.dtype, tuple(lengths.get(n, n.value) for n in x.shape))
        if isinstance(x, Array)
        else Example(
            kind := (min if weak else max)(x.kinds, key=lambda k: (tag_of(k) & 1, tag_of(k))),
            np.dtype(kind),
            (),
            whole,
        )
        for x in leaves
    )


def _guesses(
    leaves: Sequence[Numeric],
) -> Iterator[tuple[dict[Instruction, int], dict[Instruction, int]]]:
    """Yield pairs of example values for the varying lengths.

    The lengths are first all different, then all equal, then equal to each constant length.
    """
    shapes = [n for x in leaves if isinstance(x, Array) for n in x.shape]
    varying = list(dict.fromkeys(n for n in shapes if n.value is None))
    if len(varying) <= len(_LENGTHS[0]):
        yield (
            dict(zip(varying, _LENGTHS[0], strict=False)),
            dict(zip(varying, _LENGTHS[1], strict=False)),
        )
    if len(varying) > 1:
        yield dict.fromkeys(varying, _LENGTHS[0][0]), dict.fromkeys(varying, _LENGTHS[1][0])
    for length in dict.fromkeys(n.value for n in shapes if varying and n.value):
        yield dict.fromkeys(varying, length), dict.fromkeys(varying, length)


def call(
    t: Translation, function: Any, args: Sequence[Symbol], keywords: Mapping[str, Symbol] = {}
) -> Symbol:
    described, leaves = describe(t, function, args, keywords)
    leaves = _with_known_layouts(t, described, leaves, [*args, *keywords.values()])
    _leave_empty_averages_to_python(t, described, leaves, keywords)
    has_ints = any(isinstance(x, Number) and x.dtype.kind in "iu" for x in leaves)
    for first, second in _guesses(leaves):
        one = try_on(described, _examples(leaves, first, 2))
        other = (
            try_on(described, _examples(leaves, second, 3)) if first != second or has_ints else one
        )
        if not isinstance(one, str) and not isinstance(other, str) and one.form == other.form:
            break
    else:
        raise Unsupported(
            f"{described.name} raises {error} on the example arguments that npgrad compiles it with"
            if (error := next((x for x in (one, other) if isinstance(x, str)), None))
            else f"the result of {described.name} depends on the sizes or values of its arguments"
        )
    symbols: dict[int, Instruction] = {}
    for n, example in first.items():
        arrays.same_length(
            t, n, symbols.setdefault(example, n) if second[n] != example else t.b.constant(example)
        )
    given = list(leaves)
    if any(isinstance(x, Number) and len(x.kinds) > 1 for x in leaves):
        weakest = try_on(described, _examples(leaves, first, 2, weak=True))
        if isinstance(weakest, str) or weakest.types != one.types:
            is_narrow = any(x.dtype.char in "fF" for x in leaves)
            given = [
                scalars.settled(t, x, is_narrow, floats_only=not is_narrow)
                if isinstance(x, Number)
                else x
                for x in leaves
            ]
            if is_narrow and _examples(given, first, 2) != _examples(leaves, first, 2):
                return call(t, function, *_replaced(args, keywords, leaves, given))
    pairs = [(n, example, second[n]) for n, example in first.items() if example != second[n]]
    try:
        results = _lowered(t, one, other, given, pairs)
    except NoNativeCode:
        results = _called(t, described, one, other, given, pairs)
    for i, new in zip(one.changed, results[len(one.types) :], strict=True):
        target = given[i]
        if not isinstance(target, Array) or not _is_given(target, (*args, *keywords.values())):
            raise Unsupported(f"{described.name} changes a list in place")
        arrays.assign(t, target, new)
    return _rebuilt(t, one.form, results)


def _with_known_layouts(
    t: Translation, described: Call, leaves: list[Numeric], args: Sequence[Symbol]
) -> list[Numeric]:
    """Prepare the operands of a call whose result depends on their memory layout.

    The examples are C-contiguous, and the real arguments may not be.
    """
    name = described.name.rpartition(".")[2]
    orders = {x.value for x in args if isinstance(x, Constant) and type(x.value) is str}
    shows_layout = name == "as_strided" or (
        name in ("ravel", "flatten", "reshape") and not orders.isdisjoint("KAka")
    )
    may_copy = name in ("ravel", "ascontiguousarray", "asfortranarray", "require") or (
        name in ("asarray", "asanyarray") and not orders.isdisjoint("CFcf")
    )
    if not shows_layout and not may_copy:
        return leaves
    unknown = [x for x in leaves if isinstance(x, Array) and not arrays.is_in_c_order(t, x)]
    if unknown and shows_layout:
        raise Unsupported(f"{described.name} depends on the memory layout of an array")
    return [
        arrays.unchanging_copy(t, x) if isinstance(x, Array) and x in unknown else x for x in leaves
    ]


def _leave_empty_averages_to_python(
    t: Translation, described: Call, leaves: Sequence[Numeric], keywords: Mapping[str, Symbol]
) -> None:
    """Guard against a mean or a variance of too few elements, for which NumPy has to warn."""
    if described.name.rpartition(".")[2] in ("mean", "std", "var") and leaves:
        least, x = 1 + ("ddof" in keywords), leaves[0]
        if isinstance(x, Array):
            t.guard(
                t.b.op("le", least, t.b.product(x.shape)),
                "it takes the mean, std or var of too few elements",
            )


def _is_given(x: Symbol, args: Sequence[Symbol]) -> bool:
    return any(x is arg or (isinstance(arg, Tuple) and _is_given(x, arg.items)) for arg in args)


def _replaced(
    args: Sequence[Symbol],
    keywords: Mapping[str, Symbol],
    old: Sequence[Symbol],
    new: Sequence[Symbol],
) -> tuple[list[Symbol], dict[str, Symbol]]:
    changes = {x: y for x, y in zip(old, new, strict=True) if x is not y}
    if not changes.keys() <= {*args, *keywords.values()}:
        raise Unsupported("a number in a list changes its type between iterations")
    return [changes.get(x, x) for x in args], {
        name: changes.get(x, x) for name, x in keywords.items()
    }


def _rebuilt(t: Translation, form: Any, results: Sequence[Numeric]) -> Symbol:
    if type(form) is not Container:
        return results[form.position] if type(form) is Slot else Constant(form.value)
    parts = tuple(_rebuilt(t, part, results) for part in form.parts)
    return sequences.new_list(t, parts) if form.kind is list else Tuple(parts, form.kind)


Pairs = Sequence[tuple[Instruction, int, int]]  # Each varying length and its two examples.


def _general(t: Translation, one: Any, other: Any, pairs: Pairs) -> Any:
    """Generalise an option or a constant from two traces to a function of the varying lengths."""
    if isinstance(one, int | float | np.number) and one != other and one == one:
        for n, p, q in pairs:
            factor = (other - one) / (q - p)
            if factor == int(factor) and one == int(one):
                return t.b.op("add", t.b.op("mul", n, int(factor)), int(one) - int(factor) * p)
        if one == np.prod([p for _, p, _ in pairs]) and other == np.prod([q for *_, q in pairs]):
            return t.b.product([n for n, *_ in pairs])
        raise NoNativeCode
    if type(one) is Region:
        if one.window != other.window:
            raise NoNativeCode
        return one._replace(index=_general(t, one.index, other.index, pairs))
    if type(one) is slice and type(other) is slice:
        return slice(
            *_general(
                t, (one.start, one.stop, one.step), (other.start, other.stop, other.step), pairs
            )
        )
    if type(one) is tuple and type(other) is tuple and len(one) == len(other):
        return tuple(_general(t, p, q, pairs) for p, q in zip(one, other, strict=True))
    if one is other or (
        same_bits(one, other) if isinstance(one, np.ndarray | float) else one == other
    ):
        return one
    raise NoNativeCode


def _constant(t: Translation, one: Any, other: Any, pairs: Pairs) -> Numeric:
    if type(one) is not np.ndarray:
        found = _general(t, one, other, pairs)
        if not isinstance(found, Instruction):
            return t.literal(one)
        return t.number(elements.convert(t.b, found, np.dtype(type(one))), type(one))
    if one.size and not any(one.strides) and not any(other.strides):
        shape = _general(t, one.shape, other.shape, pairs)
        value = _constant(t, one.flat[0], other.flat[0], pairs)
        return arrays.generate(t, one.dtype, shape, lambda at: value.x)  # type: ignore[union-attr]
    return arrays.from_data(t, _general(t, one, other, pairs))


def _typed(t: Translation, x: Numeric, kind: type) -> Numeric:
    """Convert a result to the type that the trace found: an array, or a scalar of ``kind``."""
    if kind is np.ndarray:
        return x if isinstance(x, Array) else arrays.copy(t, x)
    if isinstance(x, Number) and (len(x.kinds) > 1 or kind in x.kinds):
        return x
    return t.number(elements.convert(t.b, arrays.scalar(t, x).x, np.dtype(kind)), kind)


def _lowered(
    t: Translation, one: Outcome, other: Outcome, leaves: Sequence[Numeric], pairs: Pairs
) -> list[Numeric]:
    if one.equations is None or other.equations is None:
        raise NoNativeCode
    if [x.op for x in one.equations] != [x.op for x in other.equations]:
        raise NoNativeCode
    values: dict[Var, Numeric] = dict(zip(one.inputs, leaves, strict=True))

    def read(var: Var, counterpart: Var) -> Numeric:
        return (
            values[var] if var.value is None else _constant(t, var.value, counterpart.value, pairs)
        )

    for equation, counterpart in zip(one.equations, other.equations, strict=True):
        op, xs = equation.op, list(map(read, equation.inputs, counterpart.inputs))
        if op is assume_constant:
            if not equation.options["only_for_backward"]:
                assume_constant_here(t, xs[0])
        elif op is equality_test:
            if equation.options["whole"]:
                raise NoNativeCode
            arrays.elementwise(t, PRIMITIVES["np.equal"], xs)
        else:
            options = (
                {
                    name: _general(t, x, counterpart.options[name], pairs)
                    for name, x in equation.options.items()
                    if name != "bounds"
                }
                if one is not other
                else equation.options
            )
            try:
                dtype = equation.out.dtype
                results = xs if op is expect_real else lowering.lower(t, op, xs, options, dtype)
            except NoNativeCode:
                if pairs or not _is_linear(equation):
                    raise
                results = [_linear_call(t, equation, xs[0])]
            values.update(
                {
                    var: _typed(t, y, var.kind)
                    for var, y in zip(equation.outputs, results, strict=True)
                }
            )
    results = list(map(read, one.outputs, other.outputs))
    kinds = [*(y.kind for y in one.types), *[np.ndarray] * len(one.changed)]
    results = [
        arrays.copy(t, y) if isinstance(y, Array) and y.buffer.contents is not None else y
        for y in results
    ]
    return [
        _as_fresh(t, _typed(t, y, kind), leaves, results)
        for y, kind in zip(results, kinds, strict=True)
    ]


def _is_linear(equation: Equation) -> bool:
    """Return whether an equation is a transform from an ``fft`` module, in double precision."""
    op, operands = equation.op, [*equation.inputs, *equation.outputs]
    if "fft." not in op.name or len(operands) != 2 or op.joint or op.pull or op.multiple:
        return False
    needs = op.needs([True])
    return not (needs.operands or needs.out) and all(x.dtype.char in "dD" for x in operands)


def _linear_call(t: Translation, equation: Equation, x: Numeric) -> Array:
    op: Any = equation.op
    [given], out, options = equation.inputs, equation.out, equation.options
    facts = op.needs([True]).gather_facts([np.empty(given.shape, given.dtype)])
    (place, get), (views, words) = expect_result(t, out.dtype, out.shape), pass_arguments(t, [x])
    call = LinearCall(
        lambda x: [op(x, **options)],
        views,
        [place],
        site=t.b.site,
        primitive=op,
        options=options,
        node=SimpleNamespace(options={**options, **facts}),
    )
    t.b.call(call, words)
    t.callbacks.setdefault(op.name, t.b.site)
    return get()


def _as_fresh(
    t: Translation, y: Numeric, leaves: Sequence[Numeric], results: Sequence[Numeric]
) -> Numeric:
    """Treat a view as a new array if it covers a whole buffer that nothing else refers to."""
    if isinstance(y, Array) and not y.is_whole and y.is_writable and y.offset.value == 0:
        others = [x for x in (*leaves, *results) if isinstance(x, Array) and x.buffer is y.buffer]
        if (
            others == [y]
            and y.size is not None
            and y.size == y.buffer.size
            and y.dtype == y.buffer.dtype
            and arrays.is_dense(t, y)
        ):
            return arrays.whole(t, y.buffer, y.shape, t.new_identity())
    return y


def assume_constant_here(t: Translation, x: Numeric) -> None:
    """Stop the native code here if a derivative with respect to ``x`` is needed."""
    first = x.x if isinstance(x, Number) else t.b.load(x.buffer, 0) if x.size else t.b.constant(0.0)
    for part in elements.parts(first):
        t.b.effect(
            "derivative_guard",
            [False, part],
            Reason(
                "it needs a derivative with respect to an argument that compiled code treats as "
                "a constant"
            ),
        )


def pass_arguments(
    t: Translation, leaves: Sequence[Numeric]
) -> tuple[list[View], list[Instruction]]:
    """Put arrays and numbers in buffers for a callback. Return their views and their layouts."""
    views, words = [], list[Instruction]()
    for x in leaves:
        kind: type = np.ndarray
        if isinstance(x, Number):
            x = scalars.settled(t, x, floats_only=True)
            kind = max(x.kinds, key=tag_of)
        if isinstance(x, Number) or x.dtype != x.buffer.dtype:
            x = arrays.copy(t, x)
        views.append(View(x.buffer, x.ndim, kind))
        words += [x.offset, *x.shape, *x.strides]
    return views, words


def expect_result(
    t: Translation, dtype: np.dtype[Any], shape: Sequence[Instruction | int | None]
) -> tuple[Result, Callable[[], Array]]:
    """Return the place for a callback's result, and a function that gives the array afterwards."""
    if not elements.is_supported(dtype):
        raise Unsupported(f"a library function returns an array of dtype {dtype}")
    fixed = tuple(n if isinstance(n, int) else None for n in shape)
    if None not in fixed:
        array = arrays.allocate(t, dtype, shape)  # type: ignore[arg-type]
        return Result(array.buffer, fixed), lambda: array
    result = Result(Buffer(dtype, None), fixed, lengths := Buffer(INT64, len(shape), "state"))

    def get() -> Array:
        found: list[Any] = [
            n if isinstance(n, int) else t.b.load(lengths, i) for i, n in enumerate(shape)
        ]
        for axis, n in enumerate(shape):
            if isinstance(n, Instruction):
                arrays.same_length(t, found[axis], n)
                found[axis] = n
        return arrays.whole(t, result.buffer, found, t.new_identity())

    return result, get


def _called(
    t: Translation,
    described: Call,
    one: Outcome,
    other: Outcome,
    leaves: Sequence[Numeric],
    pairs: Pairs,
) -> list[Numeric]:
    if one.gives_view:
        raise Unsupported(f"{described.name} returns a view that compiled code cannot represent")
    varies = ("the shape of a result varies", t.origin)
    is_dynamic = (
        varies in t.hints
        or (one.is_dynamic and one is not other)
        or described.name in _DATA_DEPENDENT
    )

    def length(p: int, q: int) -> Instruction | int | None:
        same = next((n for n, *examples in pairs if examples == [p, q]), None)
        return (
            None
            if varies in t.hints or described.name in _DATA_DEPENDENT
            else p
            if p == q
            else None
            if is_dynamic
            else same
        )

    types = [
        (y.dtype, list(map(length, y.shape, z.shape)))
        for y, z in zip(one.types, other.types, strict=True)
    ]
    types += [
        (x.dtype, [n if n.value is None else n.value for n in x.shape])
        for i, x in enumerate(leaves)
        if i in one.changed and isinstance(x, Array)
    ]
    places = [expect_result(t, *each) for each in types]
    views, words = pass_arguments(t, leaves)
    fn = partial(_with_changes, described, one.changed) if one.changed else described.results
    reason = Reason(
        f"{described.name} raises, or returns another shape or dtype than before", varies
    )
    t.b.call(
        NumPyCall(fn, views, [result for result, _ in places], site=t.b.site, reason=reason), words
    )
    t.callbacks.setdefault(described.name, t.b.site)
    kinds = [*(y.kind for y in one.types), *[np.ndarray] * len(one.changed)]
    return [_typed(t, get(), kind) for (_, get), kind in zip(places, kinds, strict=True)]


_DATA_DEPENDENT = {"np.unique", "np.flatnonzero", "np.argwhere", "np.compress", "np.extract"}


def _with_changes(described: Call, changed: Sequence[int], *leaves: Any) -> list[Any]:
    xs = [x.copy() if i in changed else x for i, x in enumerate(leaves)]
    tracked: Any = next((x for x in xs if isinstance(x, Value)), None)
    if tracked is not None:
        xs = [
            np.array(x, like=tracked) if i in changed and raw(x) is x else x
            for i, x in enumerate(xs)
        ]
    return [*described.results(*xs), *(xs[i] for i in changed)]

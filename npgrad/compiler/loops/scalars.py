"""Arithmetic on single numbers, with the types, the errors and the ties of Python and NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.ties import Kind
from npgrad.compiler.loops.float_errors import check_floats
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    IS_FLOAT,
    IS_NUMPY,
    Kinds,
    Number,
    Unsupported,
    dtype_of,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element
from npgrad.compiler.native.program import FLOAT64, INT64, Buffer, Instruction, Reason
from npgrad.core.primitive import PRIMITIVES, Primitive
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES

_EXACT = 2.0**53  # Below this, a float represents every int exactly.
_DEFAULT_DTYPES = {np.dtype(kind) for kind in PYTHON_NUMBERS}
_DIVISIONS = ("operator.truediv", "operator.floordiv", "operator.mod")
_NEVER_RAISE = {"math.tanh", "math.atan", "math.atan2", "math.fabs", "math.erf", "math.erfc"}
_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_MAX_TOLERANCE = 1e-6
_GOLDEN = 0.6180339887498949


class Operand(NamedTuple):
    """The properties of an operand that decide the type of a result."""

    kinds: Kinds
    dtype: np.dtype[Any] | None = None  # Set for an array.
    value: Any = None  # Set for a constant exponent.

    def examples(self) -> list[Any]:
        if self.dtype is not None:
            return [np.ones(1, self.dtype)]
        return [kind(1) for kind in self.kinds] if self.value is None else [self.value]

    @property
    def is_narrow(self) -> bool:
        return (self.dtype or dtype_of(self.kinds)) not in _DEFAULT_DTYPES


@lru_cache(maxsize=4096)
def result_kinds(primitive: Primitive, options: Any, operands: tuple[Operand, ...]) -> Kinds:
    """Return the possible scalar types of the result, over all the types of the operands."""
    found = set()
    for examples in itertools.product(*[x.examples() for x in operands]):
        if primitive.name.startswith(("math.", "cmath.")):  # The examples may be out of range.
            is_test = primitive.constant
            found.add(bool if is_test else complex if primitive.name[0] == "c" else float)
            if primitive.name[0] == "m" and any(map(np.iscomplexobj, examples)):
                raise Unsupported(f"{primitive.label} is given a complex number")
            continue
        try:
            with np.errstate(all="ignore"):
                result = primitive.fn(*examples, **dict(options))
        except Exception as error:  # noqa: BLE001 - Python will raise it too.
            raise Unsupported(f"{primitive.label} raises {type(error).__name__}") from None
        found.add(result.dtype.type if isinstance(result, np.ndarray) else type(result))
    if not found <= SCALAR_TYPES:
        raise Unsupported(f"{primitive.label} does not return a number")
    return frozenset(found)


def loop_dtypes(primitive: Primitive, operands: Sequence[Operand], result: np.dtype[Any]) -> Any:
    """Return the dtypes to which an operation converts its operands."""
    is_narrow = any(x.is_narrow for x in operands)
    given: list[Any] = []
    for x in operands:
        dtype = x.dtype or dtype_of(x.kinds)
        is_python = x.dtype is None and x.kinds <= PYTHON_NUMBERS
        if dtype.kind == "b" and x.dtype is None and result.kind != "b" and not is_narrow:
            dtype = INT64  # Python counts its bools as ints.
        is_weak = is_narrow and is_python and dtype.kind != "b"
        given.append(type(dtype.type(0).item()) if is_weak else dtype)
    if (
        result.kind in "fc"
        and not is_narrow
        and primitive.name.startswith(("operator.", "math.", "cmath."))
    ):
        given = [np.result_type(x, result if primitive.name[0] == "c" else FLOAT64) for x in given]
    return elements.operand_dtypes(primitive, given, result)


def has_bit(t: Translation, x: Number, bit: int) -> Instruction:
    return elements.truth(t.b, t.b.op("and", x.tag, bit))


def narrowed(t: Translation, x: Number, kinds: Kinds, why: str) -> Number:
    """Guard that a number has one of the types ``kinds``, and return it with only those types."""
    b, kinds = t.b, x.kinds & kinds
    if kinds == x.kinds:
        return x
    if not kinds:
        raise Unsupported(why)
    t.guard(b.op("not", t.all_of([b.op("not", b.op("eq", x.tag, tag_of(k))) for k in kinds])), why)
    tag = x.tag if len(kinds) > 1 else b.constant(tag_of(*kinds))
    return Number(elements.convert(b, x.x, dtype_of(kinds)), kinds, tag)


def settled(t: Translation, x: Number, weak: bool = False, floats_only: bool = False) -> Number:
    """Narrow a number to types that all promote alike with arrays.

    Floats are preferred to ints. Unless ``floats_only`` is true, NumPy's types are then preferred,
    or Python's if ``weak`` is true.
    """
    floats = frozenset(kind for kind in x.kinds if tag_of(kind) & IS_FLOAT) or x.kinds
    chosen = frozenset(kind for kind in floats if (kind in PYTHON_NUMBERS) == weak) or floats
    return narrowed(
        t, x, floats if floats_only else chosen, "a number changes its type between iterations"
    )


def widened(t: Translation, x: Number, kinds: Kinds) -> Element:
    """Return the value of a number in the dtype of the wider set of types ``kinds``."""
    b, to = t.b, dtype_of(kinds)
    if x.dtype == to:
        return x.x
    converted = elements.convert(b, x.x, to)
    assert isinstance(converted, Instruction)
    t.guard(
        b.test("np.less", b.apply("np.absolute", converted), _EXACT),
        "an integer is too large for compiled code",
    )
    return converted


def compute(
    t: Translation,
    primitive: Primitive,
    xs: Sequence[Number],
    options: Mapping[str, Any] = {},
    notes_ties: bool = True,
) -> Number:
    """Apply an elementwise primitive to numbers. May raise ``NoNativeCode``."""
    b, is_power = t.b, primitive.ufunc is np.power

    def described() -> tuple[Operand, ...]:
        exponent = xs[1].value if is_power and xs[1].dtype.kind == "i" else None
        return tuple(Operand(x.kinds, None, exponent if i else None) for i, x in enumerate(xs))

    kinds = result_kinds(primitive, tuple(options.items()), described())
    if len({family(kind) for kind in kinds}) > 1 or any(x.is_narrow for x in described()):
        xs = [settled(t, x, weak=True) for x in xs]
        kinds = result_kinds(primitive, tuple(options.items()), described())
    dtype = dtype_of(kinds)
    dtypes = loop_dtypes(primitive, described(), dtype)
    is_numpy = b.constant(False)
    for x in xs:
        is_numpy = b.op("or", is_numpy, has_bit(t, x, IS_NUMPY))
    may_be_python = not kinds.isdisjoint(PYTHON_NUMBERS)
    if may_be_python and primitive.name in _DIVISIONS:
        t.guard(b.op("or", is_numpy, elements.truth(b, xs[1].x)), "it divides by zero")
    if notes_ties:
        note_ties(t, primitive, [x.x for x in xs])
    y = elements.compute(b, primitive, options, [x.x for x in xs], dtypes, dtype)
    is_math = primitive.name.startswith(("math.", "cmath.")) and primitive.name not in _NEVER_RAISE
    if dtype.kind in "fc" and (is_math or (is_power and may_be_python)):
        is_finite = t.all_of([b.test("np.isfinite", part) for part in elements.parts(y)])
        t.guard(is_finite if is_math else b.op("or", is_numpy, is_finite), _out_of_range(primitive))
    if not kinds <= PYTHON_NUMBERS:
        check_floats(
            t, primitive, y, [x.x for x in xs], is_numpy if may_be_python else None, on_scalars=True
        )
    result = Number(y, kinds, _tag(t, kinds, xs))
    if dtype.kind == "f" and any(not tag_of(kind) & IS_FLOAT for kind in kinds):
        assert isinstance(y, Instruction)
        is_exact = b.test("np.less", b.apply("np.absolute", y), _EXACT)
        if is_power:
            is_exact = b.op("and", is_exact, b.test("np.less_equal", 0.0, _as_float(t, xs[1])))
        t.guard(
            b.op("or", has_bit(t, result, IS_FLOAT), is_exact),
            "an integer is too large for compiled code",
        )
    return result


def _as_float(t: Translation, x: Number) -> Any:
    return elements.convert(t.b, x.x, FLOAT64)


def _out_of_range(primitive: Primitive) -> str:
    return f"the result of {primitive.label} is not finite"


def _tag(t: Translation, kinds: Kinds, xs: Sequence[Number]) -> Instruction:
    """Return the tag of a result. A bit on which ``kinds`` differ is set if any operand has it."""
    b, tags = t.b, list(map(tag_of, kinds))
    always, ever = tags[0], 0
    for tag in tags:
        always, ever = always & tag, ever | tag
    result = b.constant(always)
    for x in xs if ever != always else ():
        result = b.op("or", result, b.op("and", x.tag, ever & ~always))
    return result


def operate(t: Translation, name: str, *xs: Number) -> Number:
    return compute(t, PRIMITIVES[name], xs)


def select(t: Translation, condition: Instruction, x: Number, y: Number) -> Number:
    """Return ``x`` if the condition holds and otherwise ``y``. Both must be of one ``family``."""
    if condition.op == "constant":
        return x if condition.data else y
    kinds = x.kinds | y.kinds
    value = elements.select(t.b, condition, widened(t, x, kinds), widened(t, y, kinds))
    return Number(value, kinds, t.b.op("select", condition, x.tag, y.tag))


def as_index(t: Translation, x: Any) -> Instruction:
    """Convert a number to an int, as ``operator.index`` does."""
    why = "an index, a length or a count is not an integer"
    if not isinstance(x, Number):
        raise Unsupported(why)
    whole = frozenset(kind for kind in x.kinds if kind is bool or np.dtype(kind).kind in "iu")
    converted = elements.convert(t.b, narrowed(t, x, whole, why).x, INT64)
    assert isinstance(converted, Instruction)
    return converted


def truth(t: Translation, x: Element) -> Instruction:
    """Return the condition that a number is nonzero."""
    note_ties(t, PRIMITIVES["np.not_equal"], [x, t.b.constant(0.0)])
    return elements.truth(t.b, x)


def note_ties(t: Translation, primitive: Primitive, xs: Sequence[Element]) -> None:
    """Detect ties in a test of tracked values, wherever capture would detect them in Python."""
    b, ufunc = t.b, primitive.ufunc or np.add
    floats = [
        part for x in xs for part in elements.parts(x) if part.type == "f" and part.value is None
    ]
    if not floats or not primitive.constant:
        return
    if ufunc in (np.equal, np.not_equal):
        dtype = np.dtype(complex if any(isinstance(x, tuple) for x in xs) else float)
        left, right = (elements.parts(elements.convert(b, x, dtype)) for x in xs)
        if left != right and np.inf not in [abs(x.value or 0) for x in (*left, *right)]:
            is_equal = t.all_of(
                [b.test("np.equal", *pair) for pair in zip(left, right, strict=True)]
            )
            other = right[0].value if left[0].value is None else left[0].value
            kind = Kind.ZERO if other == 0 else Kind.ONE if other == 1 else Kind.EQUAL
            _tie(t, kind, is_equal, left, right)
    elif ufunc in (np.isnan, np.isinf, np.isfinite):
        for x in floats:
            reason = Reason(
                "isnan, isinf or isfinite finds inf or NaN in a value that is being differentiated"
            )
            b.effect("derivative_guard", [b.test("np.isfinite", x), x], reason)
    elif ufunc in _ORDERINGS:
        for is_first, (compared, bound) in zip((True, False), (xs, xs[::-1]), strict=True):
            limit = getattr(bound, "value", None)
            if compared in floats and limit is not None and isinstance(compared, Instruction):
                x = compared
                is_kink = limit == 0 and is_first == (ufunc in (np.greater, np.less_equal))
                is_tolerance = 0 < limit <= _MAX_TOLERANCE and not _ends_a_loop(t)
                if (is_kink or is_tolerance) and is_magnitude(t, x, of_several=is_tolerance):
                    kind = Kind.LEAST if is_kink else Kind.TOLERANCE
                    _tie(t, kind, b.test("np.equal", x, 0.0), [x], [b.constant(0.0)])


def _ends_a_loop(t: Translation) -> bool:
    """Return whether the test that is being translated decides whether to leave a loop."""
    flow, position = t.frame.flow, t.frame.position
    loop = flow.innermost.get(position)
    jump = next(
        (step for step in flow.steps[position : position + 3] if len(step.successors) > 1), None
    )
    return bool(loop and jump and not loop.body.issuperset(jump.successors))


def is_magnitude(t: Translation, x: Instruction, of_several: bool) -> bool:
    """Return whether a value is a square or a norm, as far as its last few operations show."""
    if x.op in ("select", "graft", "to_single"):
        return any(is_magnitude(t, arg, of_several) for arg in x.args if arg.type == "f")
    if x.op != "apply":
        return x in t.sums_of_squares
    name = x.data.primitive.name
    if name in ("np.add", "at_kink"):
        return all(is_magnitude(t, arg, False) for arg in x.args[: 1 + (name == "np.add")])
    if name in ("np.sqrt", "np.hypot"):
        return True
    is_square = name == "np.multiply" and x.args[0] is x.args[1]
    is_square |= name == "np.power" and x.args[1].value == 2
    return not of_several and (is_square or name in ("np.square", "np.absolute"))


def _tie(
    t: Translation,
    kind: Kind,
    holds: Instruction,
    left: Sequence[Instruction],
    right: Sequence[Instruction],
) -> None:
    """Handle a tie. Python runs the first few ties of a line, and any further ones are summed.

    A gap is the difference between the two sides of a tie. The sum of the gaps is 0, but its
    derivative is nonzero if that of any gap is. So the sum can be checked as a single tie.
    """
    b, site = t.b, t.b.site
    assumption = "rare ties", kind, site
    gaps = [b.apply("np.subtract", p, q) for p, q in zip(left, right, strict=True)]
    if assumption not in t.hints or site is None:
        reason = Reason(
            "it compares a value that is being differentiated with an exactly equal one", assumption
        )
        for gap in gaps:
            b.effect("derivative_guard", [b.op("not", holds), gap], reason)
        return
    sums = t.interface.ties.setdefault((kind, site), Buffer(FLOAT64, 2, "state"))
    for i, gap in enumerate(gaps):
        # Irregular weights, so that the derivatives of different gaps do not cancel.
        turns = b.apply("np.multiply", b.op("to_float", b.load(t.control, 0)), _GOLDEN)
        weight = b.apply(
            "np.add", b.apply("np.subtract", turns, b.apply("np.floor", turns)), 1.0 + i
        )
        b.accumulate(
            "add_to", sums, 0, b.op("select", holds, b.apply("np.multiply", gap, weight), -0.0)
        )
    b.accumulate("add_to", sums, 1, b.op("select", holds, 1.0, -0.0))

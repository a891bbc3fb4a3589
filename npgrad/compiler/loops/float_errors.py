"""NumPy's warnings and errors for overflow, division by zero and invalid operations.

A program runs without tests, and the processor's flags tell afterwards whether any of these may
have happened. Only then is it compiled again, with a test after each operation.
"""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Constant
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element, Reason
from npgrad.compiler.native.program import INT64, Buffer, Control, Instruction, Program
from npgrad.compiler.native.rewriter import Rewriter
from npgrad.core.primitive import Primitive
from npgrad.errors import Site, describe_site

_BITS = {"divide": 1, "over": 2, "invalid": 4}
_TEXTS = {1: "divide by zero", 2: "overflow", 4: "invalid value"}
_ALL = 7
_HAVE_POLES = {"divide", "reciprocal", "power", "log", "log2", "log10", "log1p", "arctanh"}
_QUIET = {"negative", "positive", "absolute", "fabs", "maximum", "minimum", "conjugate", "sign"}


class ErrorState(NamedTuple):
    """An ``np.errstate`` that the loop itself enters."""

    settings: tuple[tuple[str, str], ...]


class _Check(NamedTuple):
    ufunc: str
    results: int  # How many of the arguments are parts of the result.
    ignored: int


def check_floats(
    t: Translation,
    primitive: Primitive,
    y: Element,
    xs: Sequence[Element],
    is_numpy: Instruction | None = None,
) -> None:
    """Mark the place of a test. Python's own floats, for which ``is_numpy`` is false, never warn."""
    ufunc, results = elements.as_ufunc(primitive).ufunc, elements.parts(y)
    if ufunc is None or results[0].type != "f" or ufunc.__name__ in _QUIET:
        return
    if getattr(np, ufunc.__name__, None) is not ufunc:
        return
    ignored = 0
    for x in (x for frame in t.state.frames for x in frame.stack if isinstance(x, Constant)):
        for name, handling in x.value.settings if type(x.value) is ErrorState else ():
            bits = _BITS.get(name, _ALL * (name == "all"))
            ignored = ignored | bits if handling == "ignore" else ignored & ~bits
    operands = [part for x in xs for part in elements.parts(x) if part.type == "f"]
    check = _Check(ufunc.__name__, len(results), ignored)
    t.b.effect("float_check", [is_numpy or True, *results, *operands], check)


class Tested(Rewriter):
    """Makes the program with tests. Each notes in ``flags`` what has happened at its place."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        places = [(x.site, x.data.ufunc) for x in program.walk() if x.op == "float_check"]
        self.places = {place: i for i, place in enumerate(dict.fromkeys(places))}
        self.flags = Buffer(INT64, max(3 * len(self.places), 1), "state")

    def run(self) -> Program:
        program = super().run()
        program.outputs = [*program.outputs, self.flags]
        return program

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        if old.op != "float_check":
            return super().instruction(old, args)
        b, check = self.builder, old.data
        ys, xs = args[1 : 1 + check.results], args[1 + check.results :]

        def any_of(name: str, values: list[Instruction], *more: float) -> Instruction:
            found = b.constant(False)
            for value in values:
                found = b.op("or", found, b.test(name, value, *more))
            return found

        had_nan = any_of("np.isnan", xs)
        was_finite = b.op("not", b.op("or", had_nan, any_of("np.isinf", xs)))
        is_inf = b.op("and", was_finite, any_of("np.isinf", ys))
        is_pole = b.constant(check.ufunc in _HAVE_POLES)
        if check.ufunc in ("divide", "reciprocal", "power"):
            is_pole = any_of("np.equal", xs, 0.0) if len(xs) > 1 else is_pole
        happened = (
            b.op("and", is_inf, is_pole),
            b.op("and", is_inf, b.op("not", is_pole)),
            b.op("and", b.op("not", had_nan), any_of("np.isnan", ys)),
        )
        strict = b.load(self.program.control, int(Control.STRICT))
        for i, condition in enumerate(happened):
            if not check.ignored >> i & 1:
                condition = b.op("and", condition, args[0])
                stops = b.op("and", condition, elements.truth(b, b.op("and", strict, 1 << i)))
                b.guard(b.op("not", stops), Reason(f"{_TEXTS[1 << i]} is set to raise"))
                position = 3 * self.places[old.site, check.ufunc] + i
                b.accumulate("max_to", self.flags, position, b.op("widen", condition))
        return None


@cache
def _harmless_flags() -> int:
    """The processor's flags for rounding and underflow, whose bits differ between machines."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    tiny = sys.float_info.min
    library.feclearexcept(-1)
    tiny = tiny / 3 * tiny
    return int(library.fetestexcept(-1))


def may_have_happened(flags: int) -> bool:
    return bool(flags & ~_harmless_flags())


def handling() -> tuple[int, int] | None:
    """The errors that warn and those that Python has to handle. ``None`` if underflow is one."""
    settings = dict(np.geterr())
    if settings.pop("under") != "ignore":
        return None
    filters = (entry for entry in warnings.filters if issubclass(RuntimeWarning, entry[2]))
    raises = any(
        action == "error" and (text is None or any(map(text.match, _EXAMPLES)))
        for action, text, *_ in filters
    )
    warns = sum(_BITS[name] for name, how in settings.items() if how == "warn" and not raises)
    return warns, sum(_BITS[name] for name, how in settings.items() if how != "ignore") - warns


_EXAMPLES = [
    f"{text} encountered in {name}"
    for text in _TEXTS.values()
    for name in (*_HAVE_POLES, "exp", "sqrt")
]


def warn(places: Sequence[tuple[Site | None, str]], flags: Sequence[int], warns: int) -> None:
    """Issue each warning once for a whole run."""
    for position in np.flatnonzero(flags):
        (site, ufunc), bit = places[position // 3], 1 << position % 3
        if warns & bit and site is not None:
            file, _, line = describe_site(site).rpartition(":")
            message = f"{_TEXTS[bit]} encountered in {ufunc}"
            warnings.warn_explicit(
                message, RuntimeWarning, file, int(line), registry=_shown.setdefault(file, {})
            )


_shown: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}

"""NumPy's warnings and errors for overflow, division by zero and invalid operations.

A program first runs without tests, and the processor's flags tell afterwards whether any of these
errors may have happened. Only then is it compiled again, with a test after each operation.
"""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Constant
from npgrad.compiler.native import elements
from npgrad.compiler.native.elements import Element
from npgrad.compiler.native.machine import Machine
from npgrad.compiler.native.program import Control, Instruction, Reason
from npgrad.compiler.native.rewriter import Rewriter
from npgrad.core.primitive import Primitive
from npgrad.errors import Site, line_of

_BITS = {"divide": 1, "over": 2, "invalid": 4}
_TEXTS = {1: "divide by zero", 2: "overflow", 4: "invalid value"}
_ALL = 7
_HAVE_POLES = {"divide", "reciprocal", "power", "log", "log2", "log10", "log1p", "arctanh"}
_POLES_AT_ZERO = {"divide", "reciprocal", "power"}  # These can also overflow.
_QUIET = {"negative", "positive", "absolute", "fabs", "maximum", "minimum", "conjugate", "sign"}


class ErrorState(NamedTuple):
    """An ``np.errstate`` that the loop itself enters."""

    settings: tuple[tuple[str, str], ...]


class _Check(NamedTuple):
    """The callback for a result that is inf or NaN although its operands do not explain that."""

    ufunc: str
    prefix: str  # Goes before the ufunc's name in the warning, as in "scalar divide".
    results: int  # How many of the callback's float arguments are parts of the result.
    ignored: int
    site: Site | None
    reason: Reason = Reason(
        "a floating-point error occurs, and np.errstate or a warning filter makes it raise"
    )

    def run(self, machine: Machine, words: list[int]) -> bool:
        values = np.array(words).view(np.float64)
        is_pole = self.ufunc in _HAVE_POLES and (
            self.ufunc not in _POLES_AT_ZERO or 0 in values[2:]
        )
        bit = _BITS["invalid" if np.isnan(values[:2]).any() else "divide" if is_pole else "over"]
        if not bit & self.ignored:
            machine.float_errors[self.site, self.prefix + self.ufunc, bit] = None
        return not bit & ~self.ignored & machine.control[Control.STRICT]


def check_floats(
    t: Translation,
    primitive: Primitive,
    y: Element,
    xs: Sequence[Element],
    is_numpy: Instruction | None = None,
    on_scalars: bool = False,
) -> None:
    """Mark where to test ``y`` for errors. Python floats (``is_numpy`` is false) never warn."""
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
    prefix = "scalar " if on_scalars and primitive.name.startswith("operator.") else ""
    check = _Check(
        getattr(ufunc, "__name__", primitive.name), prefix, len(results), ignored, t.b.site
    )
    t.b.effect("float_check", [is_numpy or True, *results, *operands], check)


class WithTests(Rewriter):
    """Rewrites a program so that it tests each marked result."""

    def instruction(self, old: Instruction, args: list[Instruction]) -> Instruction | None:
        if old.op != "float_check":
            return super().instruction(old, args)
        self.builder.effect("call_if_not_finite", args, old.data)
        return None


@cache
def _harmless_flags() -> int:
    """Return the processor's flags for rounding and underflow, whose bits vary between machines."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    tiny = sys.float_info.min
    library.feclearexcept(-1)
    tiny = tiny / 3 * tiny
    return int(library.fetestexcept(-1))


def may_have_happened(flags: int) -> bool:
    return bool(flags & ~_harmless_flags())


def handling() -> tuple[int, int] | None:
    """Return bit masks of the errors that only warn, and of those that Python has to handle.

    Return ``None`` if underflow is not ignored, since native code does not report it.
    """
    filters: Any = tuple(warnings.filters)
    return _handling(tuple(np.geterr().items()), filters)


@lru_cache(maxsize=16)
def _handling(errors: tuple[Any, ...], all_filters: tuple[Any, ...]) -> tuple[int, int] | None:
    settings = dict(errors)
    if settings.pop("under") != "ignore":
        return None
    filters = (entry for entry in all_filters if issubclass(RuntimeWarning, entry[2]))
    raises = any(
        action == "error" and (text is None or any(map(text.match, _EXAMPLES)))
        for action, text, *_ in filters
    )
    warns = sum(_BITS[name] for name, how in settings.items() if how == "warn" and not raises)
    return warns, sum(_BITS[name] for name, how in settings.items() if how != "ignore") - warns


_EXAMPLES = [
    f"{text} encountered in {prefix}{name}"
    for text in _TEXTS.values()
    for prefix in ("", "scalar ")
    for name in (*_HAVE_POLES, "exp", "sqrt")
]


def warn(errors: Iterable[tuple[Site | None, str, int]], warns: int) -> None:
    """Issue each warning once for a whole run."""
    for site, ufunc, bit in errors:
        if warns & bit and site is not None:
            file, line = site[0].co_filename, line_of(site)
            message, shown = f"{_TEXTS[bit]} encountered in {ufunc}", _shown.setdefault(file, {})
            warnings.warn_explicit(message, RuntimeWarning, file, line, registry=shown)


_shown: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}

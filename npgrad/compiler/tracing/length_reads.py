"""Records which array shapes Python code has read during a trace.

A graph is valid for other lengths only if no Python code has depended on the traced ones. Once a
length that the user's code reads has been seen to vary, that code gets it as a traced int, whose
uses are recorded.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from types import CodeType
from typing import Any

from npgrad.capture.entered_functions import has_hooks
from npgrad.compiler.ir.graph import Equation
from npgrad.compiler.ir.lengths import length_of
from npgrad.core.values import raw
from npgrad.dispatch import apply
from npgrad.errors import LIBRARY_FOLDERS

Place = tuple[CodeType | None, int]  # A function, and how many shapes it had read before.
# npgrad's own code that records equivalent operations for all lengths of 2 or more. Code that loops
# over a length or rounds it must not be listed: it may record the same operations for two lengths,
# but not for a third.
_GENERIC_FILES = tuple(
    LIBRARY_FOLDERS[0] + name.replace("/", os.sep)
    for name in (
        "dispatch.py core/ memory/ numpy_api/protocols autodiff/ transforms/ compiler/tracing/ "
        "vjp_rules/arithmetic vjp_rules/basics vjp_rules/creation vjp_rules/einsum "
        "vjp_rules/elementwise vjp_rules/linalg/norms vjp_rules/matmul vjp_rules/moments "
        "vjp_rules/reductions vjp_rules/slopes vjp_rules/scipy/special/logsumexp "
        "solver_support/opaque"
    ).split()
)
_GENERIC_FUNCTIONS = {
    (os.path.join(LIBRARY_FOLDERS[0], "vjp_rules", file), name)
    for file, names in {
        "shapes.py": "outline _reshaped broadcast_arrays",
        "cumulative.py": "_cumsum_vjp",
        "calculus.py": "along",
        "histograms.py": "bincount",
        "nan_reductions.py": "_present",
    }.items()
    for name in names.split()
}


def _is_generic(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(_GENERIC_FILES) or (file, code.co_name) in _GENERIC_FUNCTIONS


def _has_a_step(equation: Equation) -> bool:
    index = equation.options["region"].index if equation.op.indexed else ()
    return any(type(item) is slice and abs(item.step or 1) > 1 for item in index)


class LengthReads:
    """The shapes that Python read during one trace.

    Attributes
    ----------
    results : list of tuple
        The shapes of all recorded results, even unused ones, since Python may depend on those too.
    earlier : LengthReads or None
        The reads of the last trace of a similar call.
    fixed : dict
        The shapes that Python got, with ``None`` for each length that it got as a traced int.
    """

    def __init__(self) -> None:
        self.results: list[tuple[int, ...]] = []
        self._strided: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
        self.earlier: LengthReads | None = None
        self.fixed: dict[Place, tuple[int | None, ...]] = {}
        self._shapes: dict[Place, tuple[int, ...]] = {}
        self._counts: Counter[CodeType | None] = Counter()

    def note_results(self, equations: Sequence[Equation]) -> None:
        self.results = [y.shape for e in equations for y in e.outputs]
        self._strided = [(e.inputs[0].shape, e.out.shape) for e in equations if _has_a_step(e)]

    def agree_with(self, other: LengthReads) -> bool:
        """Return whether two traces read the same fixed lengths, and so may be merged.

        A strided slice may have the same length in both by chance, although its operand does not.
        That length would wrongly look fixed, so such traces do not agree.
        """
        ranks = [list(map(len, reads.results)) for reads in (self, other)]
        pairs = zip(self._strided, other._strided, strict=False)
        is_clear = all(ours[0] == theirs[0] or ours[1] != theirs[1] for ours, theirs in pairs)
        return ranks[0] == ranks[1] and self.fixed == other.fixed and is_clear

    def changed_lengths(self, earlier: LengthReads) -> set[tuple[int, int]]:
        """Return ``(old, new)`` for each length that differs between two traces that agree."""
        pairs = zip(chain(*earlier.results), chain(*self.results), strict=True)
        return {(old, new) for old, new in pairs if old != new}

    def read(self, x: Any, reader: CodeType | None, can_be_traced: bool) -> tuple[Any, ...]:
        shape = getattr(raw(x), "shape", ())
        if not shape or (reader is not None and _is_generic(reader)):
            return shape
        if reader is not None:
            can_be_traced &= has_hooks(reader) and not reader.co_filename.startswith(
                LIBRARY_FOLDERS
            )
        place = reader, self._counts[reader]
        self._counts[reader] += 1
        self._shapes[place] = self.fixed[place] = shape
        earlier = self.earlier
        if not (earlier and can_be_traced) or len(earlier._shapes.get(place, ())) != len(shape):
            return shape
        pairs = zip(
            shape, earlier._shapes.get(place, ()), earlier.fixed.get(place, ()), strict=True
        )
        self.fixed[place] = tuple(
            [None if given is None or n != old else n for n, old, given in pairs]
        )
        return tuple(
            [
                apply(length_of, (x,), {"axis": i}) if n is None else n
                for i, n in enumerate(self.fixed[place])
            ]
        )

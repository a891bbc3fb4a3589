"""The CPU back end, which runs a group of equations as one call of native code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np

from npgrad.compiler.backends import dispatcher
from npgrad.compiler.backends.cpu_table import Table, TooManyKernels
from npgrad.compiler.fusion import capacity
from npgrad.compiler.fusion.expressions import Load, Shape
from npgrad.compiler.fusion.indexing import has_whole_strides
from npgrad.compiler.fusion.lowering import Lowered, lower
from npgrad.compiler.fusion.merging import merge_nests, widen_sums
from npgrad.compiler.fusion.periods import Periods, find_periods
from npgrad.compiler.ir.graph import Var
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.ir.lengths import lengths_in
from npgrad.compiler.ir.schedule import Group
from npgrad.compiler.native import pool
from npgrad.core.large_arrays import CACHE_LINE
from npgrad.core.values import PYTHON_NUMBERS

# Fusion takes time, so it has two limits: on the equations with each repeated loop body counted
# once, and on all equations.
MAX_DISTINCT, MAX_FUSED = 1500, 10_000
_MIN_PERIODIC = 150  # A group with fewer equations is not searched for repeated loop bodies.
_MAX_LAYOUTS = 4


class Declined(Exception):
    """Native code cannot give NumPy's result or error for these operands, so NumPy has to run."""


class _Code:
    """The compiled code of a group, for inputs with particular strides."""

    def __init__(
        self,
        group: Group,
        strides: dict[Var, Shape],
        donated: Collection[Var],
        capacities: Sequence[int],
    ) -> None:
        lowered, table = _compile(group, strides, donated, capacities)
        inputs = [x for x in group.inputs if x.value is None]
        expected = [
            dispatcher.expectation(
                _passed_as(x), x.dtype, [*map(table.word_for, x.shape)], strides[x]
            )
            for x in inputs
        ]
        self._makers: list[Callable[[], Any]] = []
        self._results: list[int] = []  # The positions of the results among the objects of a call.
        for a in lowered.outputs:
            assert type(a.element) is Load
            if a.element.tensor in lowered.inputs:
                self._results.append(lowered.inputs.index(a.element.tensor))
                continue
            self._results.append(len(expected))
            steps = [step * a.dtype.itemsize for step in a.element.at.strides]
            self._makers.append(_maker(a.shape, a.dtype, steps))
            expected.append(dispatcher.expectation(np.ndarray, a.dtype, a.shape, steps))
        checks = [word for words in expected for word in words]
        start = dispatcher.HEADER + len(checks)
        self._words = np.array(
            [start + len(table.words), start, table.is_long, *checks, *table.words], np.int64
        )
        self._address, self._run = ctypes.c_void_p(self._words.ctypes.data), dispatcher.dispatcher()
        self._size, self._objects = table.size, len(expected) + len(capacities)
        self._lengths = list(table.lengths.values())
        self._constants, self._kernels = table.constants, table.kernels
        self._pool = pool.shared() if table.is_shared else None
        # Arenas that are not in use. Each concurrent call takes its own.
        self._idle: list[Any] = []

    def _new_memory(self) -> Any:
        memory = np.empty(self._size + CACHE_LINE, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % CACHE_LINE
        bases = np.array(
            [0, start, *[0] * self._objects, *[x.ctypes.data for x in self._constants]], np.int64
        )
        return ctypes.c_void_p(bases.ctypes.data), bases, memory

    def __call__(self, inputs: Sequence[Any], lengths: Sequence[int]) -> list[Any] | None:
        """Return the outputs, or ``None`` if the inputs have other types or strides."""
        objects = (*inputs, *map(call, self._makers))
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self._new_memory()
        if self._pool is not None:
            self._pool.start_workers()  # A forked child has none.
        if lengths:
            memory[1][self._lengths] = lengths
        status = self._run(self._address, memory[0], objects)  # type: ignore[arg-type]
        self._idle.append(memory)
        if not status:
            return [objects[i] for i in self._results]
        if status != dispatcher.OTHER_OBJECTS:
            raise GuardFailed if status & dispatcher.OTHER_BRANCH else Declined
        return None


def _compile(
    group: Group, strides: dict[Var, Shape], donated: Collection[Var], capacities: Sequence[int]
) -> tuple[Lowered, Table]:
    count = len(group.members)
    periods = Periods(set(), count)
    if _MIN_PERIODIC <= count <= MAX_FUSED:
        periods = find_periods([equation.op.name for equation in group.members])
    for fuses in (True, False) if periods.distinct <= MAX_DISTINCT else (False,):
        lowered = lower(group, strides, donated, periods.starts if fuses else (), fuses)
        nests = lowered.nests
        if fuses:
            nests = merge_nests(nests if capacities else widen_sums(nests), one_reduction=False)
        results = [a.whole_tensor for a in lowered.outputs]
        objects = [*lowered.inputs, *(x for x in results if x and x not in lowered.inputs)]
        try:
            return lowered, Table(nests, objects, capacities, is_generic=not fuses)
        except TooManyKernels:
            continue
    raise Declined


def _maker(shape: Shape, dtype: Any, strides: Sequence[int]) -> Callable[[], Any]:
    dtype, steps = np.dtype(dtype.type), [step for step in strides if step]
    if steps == sorted(steps, reverse=True):
        return partial(np.empty, shape, dtype)
    steps = [step or dtype.itemsize for step in strides]
    return lambda: np.ndarray(shape, dtype, strides=steps)


def _passed_as(var: Var) -> type:
    """Return the type in which an input is passed.

    A Python int or bool becomes a NumPy scalar, which stores its value as C does.


    Python's ints and bools have no C value inside.
    """
    return var.dtype.type if var.kind in (int, bool) else var.kind


class CpuGroup:
    """A callable that maps the non-constant inputs of a group to its outputs, on the CPU.

    It may overwrite the ``donated`` inputs. It raises ``Declined`` if compiling would take too
    long.
    """

    def __init__(self, group: Group, donated: Collection[Var]) -> None:
        self._group, self._inputs = group, [x for x in group.inputs if x.value is None]
        self._scalars = [
            (i, y.kind in PYTHON_NUMBERS) for i, y in enumerate(group.outputs) if not y.is_array
        ]
        traced = capacity.traced_lengths(group)
        self._places = capacity.places_of_lengths(self._inputs, traced)
        self._layouts = _Layouts(group, donated, {var: traced[var] for var in self._places})

    def __call__(self, *inputs: Any) -> list[Any]:
        layouts = self._layouts
        if not self._places:
            outputs = layouts.run(inputs, ())
        else:
            lengths = {
                var: inputs[i] if axis is None else inputs[i].shape[axis]
                for var, (i, axis) in self._places.items()
            }
            if any(n > layouts.capacities[var] for var, n in lengths.items()):
                least = {var: max(n, layouts.least[var]) for var, n in lengths.items()}
                self._layouts = layouts = _Layouts(self._group, (), least)
            outputs = layouts.run(inputs, list(lengths.values()))
            for i, y in enumerate(self._group.outputs):
                if lengths_in(y.shape):
                    outputs[i] = outputs[i][
                        tuple([slice(lengths.get(getattr(n, "var", y))) for n in y.shape])
                    ]
        for i, is_python_number in self._scalars:
            outputs[i] = outputs[i].item() if is_python_number else outputs[i][()]
        return outputs


class _Layouts:
    """The code of a group for each memory layout of its inputs.

    The capacities of the varying lengths are somewhat larger than ``least``.
    """

    def __init__(self, group: Group, donated: Collection[Var], least: dict[Var, int]) -> None:
        self.least, self.capacities = (
            least,
            capacity.choose_capacities(group, least) if least else {},
        )
        self._group = capacity.at_capacity(group, self.capacities) if least else group
        self._inputs, self._donated = [x for x in self._group.inputs if x.value is None], donated
        self._converts = any(x.kind in (int, bool) for x in self._inputs)
        self._codes: dict[tuple[Shape, ...], _Code] = {}
        self._latest = self._code(tuple(map(_usable_strides, self._inputs)))

    def _code(self, strides: tuple[Shape, ...]) -> _Code:
        if strides not in self._codes:
            if len(self._codes) >= _MAX_LAYOUTS:
                raise Declined
            by_input = dict(zip(self._inputs, strides, strict=True))
            self._codes[strides] = _Code(
                self._group, by_input, self._donated, list(self.capacities.values())
            )
        return self._codes[strides]

    def run(self, inputs: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
        outputs = None if self._converts else self._latest(inputs, lengths)
        if outputs is None:
            plain = list(map(_plain, self._inputs, inputs))
            outputs = self._latest(plain, lengths)
            if outputs is None:
                self._latest = code = self._code(tuple([getattr(x, "strides", ()) for x in plain]))
                outputs = code(plain, lengths)
                assert outputs is not None, "an operand has another shape than it was traced with"
        return outputs


def _usable_strides(var: Var) -> Shape:
    """Return the strides with which an input was traced, or those of its copy if it needs one."""
    if not any(step % var.dtype.itemsize for step in var.strides):
        return var.strides
    return np.empty(var.shape, var.dtype).strides


def _plain(var: Var, x: Any) -> Any:
    """Convert an input to the type and the alignment that the dispatcher expects."""
    if not var.is_array:
        try:
            return _passed_as(var)(x)
        except OverflowError:
            raise Declined from None
    x = np.asarray(x, var.dtype).view(np.dtype(var.dtype.type))
    return x if has_whole_strides(x) else x.copy()

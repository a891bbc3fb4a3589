"""The calls by which a program runs operations that have no native code, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import MaskedSweep, Sweep
from npgrad.autodiff.masked_pass import Masked
from npgrad.compiler.native.marks import UNUSED, conjugated, is_used, marked
from npgrad.compiler.native.program import Buffer, Reason
from npgrad.core.registry import annotated
from npgrad.core.tape import Node, Tape, node_on
from npgrad.core.values import is_array, nodes_of, raw, wrap
from npgrad.errors import Site
from npgrad.transforms.gradients import jvp

if TYPE_CHECKING:
    from npgrad.compiler.native.machine import Machine

_BYTES_PER_NODE = 400


class Mode(NamedTuple):
    """The kind of a backward pass. ``autodiff/ties.py`` explains the probes."""

    masked: bool = False
    probes: bool = False
    nudges: bool = False
    bounds: bool = False  # Each term counts by its absolute value.


class View(NamedTuple):
    """An argument. The program passes its offset, its shape and its strides."""

    buffer: Buffer
    ndim: int
    kind: type = np.ndarray

    def of(self, memory: Any, words: Sequence[int]) -> Any:
        size = memory.itemsize // self.buffer.width
        shape, strides = words[1 : 1 + self.ndim], [size * n for n in words[1 + self.ndim :]]
        if 0 in shape:
            return np.empty(shape, memory.dtype)
        return np.ndarray(shape, memory.dtype, memory, size * words[0], strides)


class Result(NamedTuple):
    """Where a result goes. If its ``shape`` holds ``None``, the lengths go to a buffer too."""

    buffer: Buffer
    shape: tuple[int | None, ...]
    lengths: Buffer | None = None

    def put(self, machine: Machine, data: Any) -> bool:
        """False if the data is not of the expected type."""
        data = np.asarray(data)
        if data.shape != self.shape:
            pairs = zip(self.shape, data.shape, strict=False)
            if data.ndim != len(self.shape) or any(n not in (None, m) for n, m in pairs):
                return False
            if self.lengths is not None:
                machine.array(self.lengths)[:] = data.shape
            machine.reserve(self.buffer, data.size)
        if data.dtype != self.buffer.dtype and self.buffer.like is None:
            return False
        machine.array(self.buffer)[: data.size].reshape(data.shape)[...] = data
        return True


@dataclass(frozen=True, eq=False)
class NumPyCall:
    """A function of arrays and numbers, which gives a list of them. It works on tracked values.

    Attributes:
        tracked: For each argument, whether to record its derivative for a backward pass.
    """

    fn: Callable[..., Sequence[Any]]
    views: Sequence[View]
    results: Sequence[Result]
    tracked: Sequence[bool] | None = None
    site: Site | None = None
    reason: Reason = Reason("a call raises")

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.views]

    @property
    def writes(self) -> list[Buffer]:
        return [x for result in self.results for x in (result.buffer, result.lengths) if x]

    def split(self, words: Sequence[Any]) -> list[Sequence[Any]]:
        """The words of each argument."""
        start, found = 0, []
        for view in self.views:
            found.append(words[start : (start := start + 1 + 2 * view.ndim)])
        return found

    def arguments(self, machine: Machine, places: list[Sequence[int]]) -> list[Any]:
        arrays = [
            x.of(machine.array(x.buffer), at) for x, at in zip(self.views, places, strict=True)
        ]
        pairs = zip(self.views, arrays, strict=True)
        return [x if view.kind is np.ndarray else view.kind(x[()]) for view, x in pairs]

    def run(self, machine: Machine, words: list[int]) -> bool:
        places = self.split(words)
        arguments = self.arguments(machine, places)
        try:
            if self.tracked is not None:
                outputs = self._record(machine, arguments, places)
            else:
                outputs = self.fn(*arguments)
        except Exception:  # noqa: BLE001 - Python repeats the iteration, and raises it there.
            return False
        if len(outputs) != len(self.results) or not annotated.keys().isdisjoint(map(id, outputs)):
            return False
        return all(to.put(machine, raw(y)) for to, y in zip(self.results, outputs, strict=True))

    def _record(self, machine: Machine, arguments: list[Any], places: list[Any]) -> Sequence[Any]:
        tape, sources = Tape(), list[Node | None]()
        for i, (x, tracked) in enumerate(zip(arguments, self.tracked or (), strict=True)):
            sources.append(tape.input(x) if tracked else None)
            if tracked:
                arguments[i] = wrap(x.copy() if is_array(x) else x, (sources[i],))  # type: ignore[arg-type]
        outputs = self.fn(*arguments)
        nodes, tape.nodes, tape.active = tape.nodes or [], None, False
        for node in nodes:
            node.site = self.site
        size = sum(_BYTES_PER_NODE + 16 * math.prod(node.shape) for node in nodes)
        sinks = [node_on(tape, y) for y in outputs]
        machine.push(_Record(sources, places, sinks, [np.size(raw(y)) for y in outputs]), size)
        return outputs

    def with_tangents(self, tangents: dict[Buffer, Buffer]) -> NumPyCall:
        """The call that also pushes tangents. Its words are those of this one, then theirs."""
        moving = [i for i, view in enumerate(self.views) if view.buffer in tangents]
        inexact = [i for i, result in enumerate(self.results) if result.buffer in tangents]

        def fn(*arguments: Any) -> list[Any]:
            def of_moving(*xs: Any) -> list[Any]:
                given = dict(zip(moving, xs, strict=True))
                return list(self.fn(*[given.get(i, x) for i, x in enumerate(primals)]))

            primals, directions = arguments[: len(self.views)], arguments[len(self.views) :]
            points = [
                primals[i] if nodes_of(primals[i]) else np.asarray(primals[i]) for i in moving
            ]
            if not moving:
                outputs = of_moving()
                return [*outputs, *(np.full(np.shape(outputs[i]), UNUSED) for i in inexact)]
            outputs, changes = jvp(of_moving, tuple(points), directions)
            return [*outputs, *(changes[i] + 0.0 for i in inexact)]

        views = [View(tangents[self.views[i].buffer], self.views[i].ndim) for i in moving]
        results = [Result(tangents[self.results[i].buffer], self.results[i].shape) for i in inexact]
        return NumPyCall(fn, [*self.views, *views], [*self.results, *results], site=self.site)


@dataclass(frozen=True, eq=False)
class LinearCall(NumPyCall):
    """One primitive of one array, such as an FFT, whose rule reads no values. It needs no tape."""

    primitive: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    node: Any = None  # What the rule reads its options from.

    def run(self, machine: Machine, words: list[int]) -> bool:
        [view], [result] = self.views, self.results
        try:
            y = self.primitive.fn(view.of(machine.array(view.buffer), words), **self.options)
        except Exception:  # noqa: BLE001 - Python repeats the iteration, and raises it there.
            return False
        if self.tracked is not None:
            machine.push(words, _BYTES_PER_NODE)
        return result.put(machine, y)

    def record_again(self, machine: Machine) -> None:
        """Replace the latest record by one with a tape, for the rarer kinds of backward pass."""
        [view], words = self.views, machine.pop()
        zeros = np.zeros(words[1 : 1 + view.ndim], view.buffer.dtype)
        replace(self, tracked=[True])._record(machine, [zeros], [words])

    def pull(self, machine: Machine, of_view: Buffer, of_result: Buffer) -> None:
        [view], [result], words = self.views, self.results, machine.pop()
        memory = machine.array(of_result)[: math.prod(result.shape)]  # type: ignore[arg-type]
        g = np.conjugate(memory).reshape(result.shape)
        memory.view(np.float64).fill(of_result.fill)
        g = self.primitive.rule(0).call(g, self.node, 0)
        _add(view, machine.array(of_view), words, np.conjugate(g) if of_view.width == 2 else g.real)


class _Record(NamedTuple):
    sources: list[Node | None]
    places: list[Sequence[int]]
    sinks: list[Node | None]
    sizes: list[int]


@dataclass(frozen=True, eq=False)
class ReverseCall:
    """The backward step of the latest recorded call that has not had one."""

    forward: NumPyCall
    of_views: Sequence[Buffer | None]  # The adjoint buffers.
    of_results: Sequence[Buffer | None]
    mode: Mode

    @property
    def reads(self) -> list[Buffer]:
        return [x for x in (*self.of_views, *self.of_results) if x]

    writes = reads

    def run(self, machine: Machine, words: list[int]) -> bool:
        if isinstance(self.forward, LinearCall):
            [of_view], [of_result] = self.of_views, self.of_results
            if of_view and of_result and not any(self.mode):
                self.forward.pull(machine, of_view, of_result)
                return True
            self.forward.record_again(machine)
        record: _Record = machine.pop()
        masked = MaskedSweep() if self.mode.masked else None
        sweep = masked or Sweep()
        for sink, size, buffer in zip(record.sinks, record.sizes, self.of_results, strict=True):
            if buffer is None:
                continue
            memory = machine.array(buffer)[:size]
            if sink is not None:
                g = conjugated(memory).reshape(sink.shape)[()]
                if masked is None:
                    sweep.send(sink, g)
                elif np.any(used := is_used(g)):
                    sweep.send(sink, Masked(g, used, masked.caveats))
            memory.view(np.float64)[:] = buffer.fill
        reached = sweep.run()
        arguments = zip(self.forward.views, record.places, self.of_views, strict=True)
        for source, (view, place, buffer) in zip(record.sources, arguments, strict=True):
            if source in reached and buffer is not None:
                g = reached[source]
                g = conjugated(marked(g.value, g.used) if masked else g)
                g = np.nan_to_num(abs(g), posinf=0) if self.mode.bounds else g
                _add(view, machine.array(buffer), place, g)
        if masked is not None:
            machine.findings.take_from(masked)
        return True


def _add(view: View, memory: Any, place: Sequence[int], g: Any) -> None:
    target = view.of(memory, place)
    steps = sorted((abs(step), n) for step, n in zip(target.strides, target.shape, strict=True))
    reach = 0
    for step, length in steps:
        if length > 1 and step <= reach:  # Elements of the view may share an address.
            positions = place[0] + sum(
                n * i for n, i in zip(place[1 + view.ndim :], np.indices(target.shape), strict=True)
            )
            np.add.at(memory, positions // view.buffer.width, g)
            return
        reach += step * (length - 1)
    target += g


@dataclass(frozen=True, eq=False)
class EffectCall:
    """A call that must not be made twice, such as a random draw. A repeated run reads its log.

    Its function takes the objects of the run, and then its arguments.
    """

    call: NumPyCall
    reason = Reason("a random draw raises, or gives a result of another shape")

    @property
    def reads(self) -> list[Buffer]:
        return self.call.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.call.writes

    def run(self, machine: Machine, words: list[int]) -> bool:
        arguments = self.call.arguments(machine, self.call.split(words)) if words else []
        try:
            result = machine.log.next(self, arguments)
        except Exception:  # noqa: BLE001 - Python repeats the iteration, and raises it there.
            return False
        return self.call.results[0].put(machine, result)


@dataclass
class Log:
    """The calls with effects that a run has made. Without ``objects``, it can only repeat them."""

    objects: Sequence[Any] | None = None
    entries: list[tuple[EffectCall, list[Any], Any]] = field(default_factory=list)
    position: int = 0
    samplers: Sequence[Callable[[], float]] = ()
    draws: Any = field(default_factory=lambda: np.zeros(1))  # The contents of ``DRAWS``.
    drawn: int = 0

    def repeated(self, position: int = 0) -> Log:
        return Log(None, self.entries, position, (), self.draws, self.drawn)

    def next(self, effect: EffectCall, arguments: list[Any]) -> Any:
        """The result of the next call. Raises ``LookupError`` if it is not the logged one."""
        if self.position == len(self.entries) and self.objects is not None:
            arguments = [x.copy() if is_array(x) else x for x in arguments]
            self.entries.append((effect, arguments, effect.call.fn(self.objects, *arguments)))
            self.position += 1
            return self.entries[-1][2]
        logged, given, result = self.entries[self.position]
        if logged is not effect or not all(map(np.array_equal, given, arguments)):
            raise LookupError
        self.position += 1
        return result

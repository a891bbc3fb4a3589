"""Calls into Python for the operations that have no native code, and their derivatives."""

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
    """The kind of a backward pass. The default is an ordinary pass.

    Attributes
    ----------
    masked
        Whether it is a masked pass.
    probes
        Whether it only asks if a derivative is nonzero, as ``Probe`` in ``autodiff/ties.py`` does.
    nudges
        Whether a probe moves operands that are all 0 to 1, away from a minimum.
    """

    masked: bool = False
    probes: bool = False
    nudges: bool = False
    bounds: bool = False  # Whether a probe sums absolute values, so that terms cannot cancel.


class View(NamedTuple):
    """An argument of a call, as a view of a buffer.

    The program passes the view's offset, shape and strides as words.
    """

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
    """The buffer that receives one result of a call.

    If ``shape`` contains ``None``, the result's actual shape is written to the buffer ``lengths``.
    """

    buffer: Buffer
    shape: tuple[int | None, ...]
    lengths: Buffer | None = None

    def put(self, machine: Machine, data: Any) -> bool:
        """Store a result. Return False if it does not have the expected shape or dtype."""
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
    """A call of ``fn``, which maps arrays and numbers, tracked or not, to a list of results.

    Attributes
    ----------
    tracked
        For each argument, whether to record the call for a backward pass with respect to it.
    """

    fn: Callable[..., Sequence[Any]]
    views: Sequence[View]
    results: Sequence[Result]
    tracked: Sequence[bool] | None = None
    site: Site | None = None
    reason: Reason = Reason("a function that it calls raises an exception")

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.views]

    @property
    def writes(self) -> list[Buffer]:
        return [x for result in self.results for x in (result.buffer, result.lengths) if x]

    def split(self, words: Sequence[Any]) -> list[Sequence[Any]]:
        """Split the words of a call into the offset, shape and strides of each argument."""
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
        """Return a call that also propagates tangents.

        Its words are those of this call, followed by those of the tangents.
        """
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
    """A call of a linear primitive of one array, such as an FFT.

    Its derivative rule reads no values, so the call needs no tape.
    """

    primitive: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    node: Any = None  # The object from which the rule reads its options.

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
        """Replace the latest record by one that has a tape, which masked passes and probes need."""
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
    """The backward step of the latest recorded call that has not yet been reversed."""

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
    """Add ``g`` to the view of ``memory`` whose offset, shape and strides are in ``place``."""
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
    """A call with a side effect, such as a random draw, which must not be made twice.

    A repeated run reads the result from the ``Log`` instead. The function takes the log's
    ``objects``, followed by its own arguments.
    """

    call: NumPyCall
    reason = Reason("a random draw raises an exception, or gives a result of another shape")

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
    """The calls with side effects that a run has made, and their results.

    A log without ``objects`` cannot make new calls, and only repeats the logged results.
    """

    objects: Sequence[Any] | None = None
    entries: list[tuple[EffectCall, list[Any], Any]] = field(default_factory=list)
    position: int = 0
    samplers: Sequence[Callable[[], float]] = ()
    draws: Any = field(default_factory=lambda: np.zeros(1))  # The contents of ``DRAWS``.
    drawn: int = 0

    def repeated(self, position: int = 0) -> Log:
        return Log(None, self.entries, position, (), self.draws, self.drawn)

    def next(self, effect: EffectCall, arguments: list[Any]) -> Any:
        """Return the result of the next call, or raise ``LookupError`` if the log has another."""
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

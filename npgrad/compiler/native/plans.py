"""Describes a routine's run or backward pass by a plan, and executes such plans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.native.batches import MIN_SHARED_WORK, for_each_run
from npgrad.compiler.native.callbacks import Log, Mode
from npgrad.compiler.native.machine import Findings, allocate
from npgrad.compiler.native.marks import conjugated
from npgrad.compiler.native.program import Buffer, Control
from npgrad.compiler.native.routine import Routine, Run, Slots
from npgrad.core.primitive import Unlisted

PLAIN = Mode()


class Output(NamedTuple):
    """One result of a run: the first elements of a buffer, as an array or a scalar of ``kind``."""

    buffer: Buffer
    shape: tuple[int, ...]
    kind: type = np.ndarray

    def of(self, run: Run) -> Any:
        memory = run.memory.get(self.buffer)
        if memory is None:  # The program never touches it.
            memory = allocate(self.buffer, math.prod(self.shape))
        if self.kind is not np.ndarray:
            return self.kind(memory[0])
        size = math.prod(self.shape)
        is_whole = len(memory) == size and self.buffer not in run.borrowed
        return (memory if is_whole else memory[:size].copy()).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a run that does not depend on the values of its inputs.

    Attributes
    ----------
    taped
        The positions of the inputs for which the run prepares a backward pass.
    effects
        The log of the run's random draws.
    holds
        A test of whether another run ended in the same way as the first, as a replay has to.
    stack
        The shape of a batch of runs. The leading axes of each operand broadcast to it.
    """

    routine: Routine
    limit: int
    outputs: Sequence[Output]
    taped: Slots
    effects: Log
    holds: Callable[[Run], bool] | None = None
    stack: tuple[int, ...] = ()

    def run(self, inputs: Sequence[Any], mode: Mode = PLAIN) -> Run:
        derivative = self.routine.derivative(self.taped, mode) if self.taped else None
        log = self.effects.repeated()
        run = self.routine.run(inputs, derivative, log, self.limit, repeating=self.holds is None)
        draws_less = log.position < len(log.entries) or run.control[Control.DRAWN] < log.drawn
        if run.failure or draws_less or (self.holds and not self.holds(run)):
            raise GuardFailed
        return run

    def results(self, run: Run) -> list[Any]:
        """Return the outputs, then the run itself in an object array that a graph can pass on."""
        results = [output.of(run) for output in self.outputs]
        run.release_memory()
        return [*results, boxed(run)]


def boxed(obj: object) -> Any:
    box = np.empty((), object)
    box[()] = obj
    return box


def run_plan(*inputs: Any, plan: Unlisted[Plan]) -> list[Any]:
    job = plan.value
    if not job.stack:
        return job.results(job.run(inputs))
    return for_each_run(lambda *xs: job.results(job.run(xs)), job.stack, inputs, job.routine)


@dataclass(frozen=True, eq=False)
class Pullback:
    """Everything about a backward pass that does not depend on the values of its operands."""

    plan: Plan
    mode: Mode
    seeded: Sequence[int]  # The outputs that have a cotangent.
    wanted: Sequence[int]  # The inputs that get a cotangent.
    # The shape of a batch of passes. A batch of cotangents adds an axis to the stack of the plan.
    stack: tuple[int, ...]


def run_pullback(box: Any, *operands: Any, pullback: Unlisted[Pullback]) -> list[Any]:
    """Return the cotangents of a run's inputs, followed by the ``Findings`` of the pass.

    ``box`` holds the run. ``operands`` are its inputs and then the cotangents of its outputs.
    """
    job = pullback.value
    if not job.stack:
        return _pull_one(job, box[()], *operands)
    if (results := _pull_directions(job, box, operands)) is not None:
        return results
    operands = np.broadcast_to(box, job.stack), *operands
    return for_each_run(partial(_pull_one, job), job.stack, operands, job.plan.routine)


def _pull_directions(job: Pullback, box: Any, operands: Sequence[Any]) -> list[Any] | None:
    """Pull many real cotangents back through one short run, with little Python overhead for each.

    Return ``None`` if this fast path does not apply.
    """
    routine, count = job.plan.routine, len(job.plan.routine.program.inputs)
    run, buffers = box.flat[0], [job.plan.outputs[i].buffer for i in job.seeded]
    if len(job.stack) > 1 or box.size > 1 or any(len(x) > 1 for x in operands[:count]):
        return None
    known, is_real = run and run.derivative, all(x.dtype.kind != "c" for x in operands)
    if not (known and known.mode == job.mode and known.slots.issuperset(job.wanted) and is_real):
        return None
    if routine.last_work >= MIN_SHARED_WORK or len(set(buffers)) < len(buffers) or not buffers:
        return None
    gs = [
        np.broadcast_to(g, job.stack + g.shape[1:]).reshape(*job.stack, -1)
        for g in operands[count:]
    ]
    inputs = [x[0] for x in operands[:count]]
    found = routine.pull_each(inputs, run, dict(zip(buffers, gs, strict=True)), job.wanted)
    if found is None:
        return None
    shapes = [np.shape(inputs[slot]) for slot in job.wanted]
    pairs = zip(found, shapes, strict=True)
    results = [g[:, : math.prod(shape)].reshape(*job.stack, *shape) + 0.0 for g, shape in pairs]
    return [*results, np.full(job.stack, Findings(), object)]


def _pull_one(job: Pullback, run: Any, *operands: Any) -> list[Any]:
    plan, count = job.plan, len(job.plan.routine.program.inputs)
    inputs, known = operands[:count], run and run.derivative
    if not known or known.mode != job.mode or not known.slots.issuperset(job.wanted):
        run = replace(plan, taped=frozenset(job.wanted), holds=None).run(inputs, job.mode)
        run.release_memory()
    seeds: dict[Buffer, Any] = {}
    for position, g in zip(job.seeded, operands[count:], strict=True):
        buffer = plan.outputs[position].buffer
        g = np.array(g, np.complex128 if buffer.width == 2 else np.float64, order="C").ravel()
        g = conjugated(g) if buffer.width == 2 else g
        if buffer in seeds:  # Two outputs may be prefixes of the same buffer.
            shorter, g = sorted((seeds[buffer], g), key=len)
            g[: len(shorter)] += shorter
        seeds[buffer] = g
    adjoints, findings = plan.routine.pull(inputs, run, seeds, job.wanted)
    results = []
    for slot, g in zip(job.wanted, adjoints, strict=True):
        shape = getattr(inputs[slot], "shape", ())
        if not shape and g.dtype.kind == "f" and not job.mode.masked:
            results.append(g[0] + 0.0)
            continue
        g = g if g.shape == shape else g[: math.prod(shape)].reshape(shape)
        g = conjugated(g) if g.dtype.kind == "c" else g
        results.append(g[()] if job.mode.masked else g + 0.0)  # The sum turns -0.0 into 0.0.
    return [*results, boxed(findings)]

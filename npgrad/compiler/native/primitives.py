"""A run of a routine as one primitive, and its backward pass as another.

The derivatives of the second are a run and a backward pass of the tangent routine, so the two
primitives serve every order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import MaskedSweep
from npgrad.autodiff.masked_pass import Masked
from npgrad.autodiff.ties import Probe
from npgrad.batching.calls import BatchCall
from npgrad.batching.directions import stack_of
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.native.batches import for_each_run
from npgrad.compiler.native.callbacks import Log, Mode
from npgrad.compiler.native.machine import allocate
from npgrad.compiler.native.marks import conjugated, is_used, marked
from npgrad.compiler.native.program import Buffer, Control
from npgrad.compiler.native.routine import Routine, Run, Slots
from npgrad.core.interfaces import BackwardPass
from npgrad.core.operands import as_array
from npgrad.core.primitive import Unlisted
from npgrad.core.tape import Node
from npgrad.core.values import Duck, is_differentiated, raw, wrap
from npgrad.dispatch import Op, apply

PLAIN = Mode()


class Output(NamedTuple):
    """A result: the first elements of a buffer, as an array or as a scalar of some type."""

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
    """All that is fixed about a run.

    Attributes:
        taped: The inputs for which it prepares a backward pass.
        effects: The log of its draws.
        holds: Whether another run has ended as the first one did, which a replay has to.
        stack: The shape of a batch of runs. The first axes of each operand broadcast to it.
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
        """The outputs, and then the run itself, in an array so that a graph can pass it on."""
        results = [output.of(run) for output in self.outputs]
        run.release_memory()
        return [*results, _boxed(run)]


def _boxed(obj: object) -> Any:
    box = np.empty((), object)
    box[()] = obj
    return box


def _run(*inputs: Any, plan: Unlisted[Plan]) -> list[Any]:
    job = plan.value
    if not job.stack:
        return job.results(job.run(inputs))
    return for_each_run(lambda *xs: job.results(job.run(xs)), job.stack, inputs, job.routine)


@dataclass(frozen=True, eq=False)
class _Pullback:
    plan: Plan
    mode: Mode
    seeded: Sequence[int]  # The outputs that have a cotangent.
    wanted: Sequence[int]  # The inputs that get one.
    stack: tuple[int, ...]  # As in a plan. The directions of a pass add an axis to that of its run.


def _pull(box: Any, *operands: Any, pullback: Unlisted[_Pullback]) -> list[Any]:
    """From the run, its inputs and the cotangents of its outputs, to those of its inputs."""
    job = pullback.value
    if not job.stack:
        return _pull_one(job, box[()], *operands)
    operands = np.broadcast_to(box, job.stack), *operands
    return for_each_run(partial(_pull_one, job), job.stack, operands, job.plan.routine)


def _pull_one(job: _Pullback, run: Any, *operands: Any) -> list[Any]:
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
        if buffer in seeds:  # Two outputs may each be the start of one buffer.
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
    return [*results, _boxed(findings)]


def _mode_of(sweep: BackwardPass) -> Mode:
    if isinstance(sweep, Probe):
        return Mode(probes=True, nudges=sweep.nudges, bounds=not sweep.cancels)
    return Mode(masked=True) if isinstance(sweep, MaskedSweep) else PLAIN


def _unmasked(g: Any) -> Any:
    return marked(g.value, g.used) if isinstance(g, Masked) else g


def _send(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    if isinstance(sweep, MaskedSweep):
        sweep.send(node, Masked(g + 0.0, is_used(g), sweep.doubts))
    else:
        sweep.send(node, g, owned and type(g) is np.ndarray)


def _pull_back(
    sweep: BackwardPass, job: _Pullback, box: Any, operands: Sequence[Any], to: Sequence[Any]
) -> None:
    """Run a backward pass, and send its results to nodes."""
    if any([isinstance(x, Duck) for x in (box, *operands)]):
        box = box if isinstance(box, Duck) else wrap(box)
        *gs, findings = apply(loop_gradient, (box, *operands), {"pullback": Unlisted(job)})
    else:
        *gs, findings = _pull(box, *operands, pullback=Unlisted(job))
    if isinstance(sweep, MaskedSweep):
        for found in raw(stack_of(findings)).flat:
            sweep.culprit = sweep.culprit or found.culprit
            sweep.warnings |= found.warnings
    for slot, g in zip(job.wanted, gs, strict=True):
        _send(sweep, to[slot], g, owned=True)


def _backward_of_run(sweep: BackwardPass, node: Node, gs: list[Any], owned: bool) -> None:
    plan: Plan = node.options["plan"].value
    wanted = [i for i, parent in enumerate(node.parents) if parent is not None]
    active = plan.routine.active_buffers(frozenset(wanted))
    seeded = [i for i, y in enumerate(plan.outputs) if gs[i] is not None and y.buffer in active]
    if seeded:
        job = _Pullback(plan, _mode_of(sweep), seeded, wanted, plan.stack)
        operands = [*node.saved[: len(node.parents)], *[_unmasked(gs[i]) for i in seeded]]
        _pull_back(sweep, job, node.saved[-1], operands, node.parents)


def _with_tangents(
    plan: Plan,
    inputs: Sequence[Any],
    moved: dict[int, Any],
    outputs: Sequence[int],
    stack: tuple[int, ...],
) -> tuple[Plan, list[Any], list[int]]:
    """The run that gives the tangents of some outputs, its inputs, and which of those have one."""
    routine, tangents = plan.routine.tangent(frozenset(moved))
    chosen = {k: plan.outputs[i] for k, i in enumerate(outputs)}
    chosen = {
        k: Output(tangents[y.buffer], y.shape) for k, y in chosen.items() if y.buffer in tangents
    }
    directions = [_unmasked(u) if type(u) is Masked else marked(u, True) for u in moved.values()]
    inputs = [*inputs, *directions]
    taped = frozenset(i for i, x in enumerate(inputs) if is_differentiated(stack_of(x)))
    pushed = Plan(routine, plan.limit, [*chosen.values()], taped, plan.effects, stack=stack)
    return pushed, inputs, list(chosen)


def _forward_of_run(node: Node, tangents: Sequence[Any]) -> list[Any]:
    plan: Plan = node.options["plan"].value
    moved = {slot: t for slot, t in enumerate(tangents) if t is not None}
    results: list[Any] = [None] * len(plan.outputs)
    pushed, inputs, positions = _with_tangents(
        plan, node.saved[: len(tangents)], moved, range(len(results)), plan.stack
    )
    like = next(iter(moved.values()))
    changes = apply(loop, inputs, {"plan": Unlisted(pushed)}) if positions else ()
    for i, change in zip(positions, changes, strict=False):
        t = change + 0.0
        results[i] = Masked(t, is_used(change), like.doubts) if type(like) is Masked else t
    return results


def _with_stack(call: BatchCall, name: str, first: int) -> Any:
    """The batch as one more axis of the stack, which the operands from the ``first`` on get."""
    job = call.options[name].value
    operands = [
        x if call.mapped[i] or i < first else as_array(x)[None] for i, x in enumerate(call.operands)
    ]
    if first:  # It holds the runs.
        box = call.padded(0, len(job.stack))
        operands[0] = box if isinstance(box, Duck) else wrap(box)
    return call.run(*operands, **{name: Unlisted(replace(job, stack=(call.size, *job.stack)))})


def _backward_of_pullback(sweep: BackwardPass, node: Node, us: list[Any], owned: bool) -> None:
    """The pullback is ``J(x).T @ g``. ``g`` gets ``J @ u``, and ``x`` gets the gradient of that."""
    job: _Pullback = node.options["pullback"].value
    plan, count = job.plan, len(job.plan.routine.program.inputs)
    operands, parents = node.saved[1 : len(node.parents)], node.parents[1:]
    moved = {slot: u for slot, u in zip(job.wanted, us, strict=False) if u is not None}
    pushed, inputs, positions = _with_tangents(plan, operands[:count], moved, job.seeded, job.stack)
    seeds = [count + k for k in positions]  # The cotangents whose outputs have a tangent.
    if not seeds:
        return
    wanted = [i for i in range(count) if parents[i] is not None]
    if wanted and _mode_of(sweep) == PLAIN or pushed.taped:
        pushed = replace(pushed, taped=frozenset(wanted))
    box = _boxed(None)
    if any(parents[at] is not None for at in seeds):
        *changes, box = apply(loop, inputs, {"plan": Unlisted(pushed)})
        for at, change in zip(seeds, changes, strict=True):
            if parents[at] is not None:
                _send(sweep, parents[at], change[()], owned=False)  # type: ignore[arg-type]
    if wanted:
        gs = [operands[at] if job.mode.masked else marked(operands[at], True) for at in seeds]
        second = _Pullback(pushed, _mode_of(sweep), range(len(seeds)), wanted, job.stack)
        _pull_back(sweep, second, box, [*inputs, *gs], parents)


def _saves_all(g: Any, inputs: Any, out: Any) -> Any:
    """Declares what the backward step of a run needs saved."""


def _saves_operands(g: Any, operands: Any) -> Any:
    """The same for a backward pass."""


loop = Op(
    "loop",
    _run,
    joint=_saves_all,
    pull=_backward_of_run,
    push=_forward_of_run,
    batch=partial(_with_stack, name="plan", first=0),
    multiple=True,
    fresh=True,
)
loop_gradient = Op(
    "loop_gradient",
    _pull,
    joint=_saves_operands,
    pull=_backward_of_pullback,
    batch=partial(_with_stack, name="pullback", first=1),
    label="the gradient of a loop",
    multiple=True,
    fresh=True,
)

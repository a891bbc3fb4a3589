"""Runs a compiled loop once, and records that run as one operation on every tape and trace."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.tangent_level import TangentLevel
from npgrad.autodiff.ties import Tie
from npgrad.capture.context import context, running_session
from npgrad.capture.loop_hooks import EXHAUSTED
from npgrad.compiler.ir.guards import same_bits
from npgrad.compiler.loops import draws, float_errors
from npgrad.compiler.loops.compiled_loop import CompiledLoop
from npgrad.compiler.loops.delivery import Delivery, Exit, set_variables
from npgrad.compiler.loops.sources import Surroundings
from npgrad.compiler.native.plans import PLAIN, Output, Plan
from npgrad.compiler.native.primitives import loop
from npgrad.compiler.native.program import Buffer, Control, Instruction, Reason
from npgrad.compiler.native.routine import NO_LIMIT, Routine, Run
from npgrad.core.primitive import Unlisted
from npgrad.core.values import Value, is_differentiated, live_nodes, nodes_of, raw
from npgrad.dispatch import record

# What it costs to move one item of a list, measured in elements of an array.
_GATHER, _GATHER_TRACKED, _PUT_BACK, _WRITE_BACK = 12, 300, 60, 2000


class Report(NamedTuple):
    """The outcome of one entry into a compiled loop."""

    iterations: int
    work: int  # Native instructions, roughly.
    elements: int  # Of the inputs that had to be copied or gathered.
    is_tracked: bool  # Whether Python would have recorded operations.
    target: int | None = None
    failure: Instruction | None = None  # The guard that has left the next iteration to Python.

    @property
    def reason(self) -> Reason | None:
        if self.failure is None:
            return None
        reason: Reason = getattr(self.failure.data, "reason", self.failure.data)
        return reason


def enter(compiled: CompiledLoop, surroundings: Surroundings, handling: tuple[int, int]) -> Report:
    """Run as many iterations as possible, and leave every object as Python would have."""
    operands = [get(surroundings) for get in compiled.interface.inputs.values()]
    snapshots = _snapshots(compiled, operands)
    taped = frozenset([i for i, x in enumerate(operands) if is_differentiated(x)])
    generators = [surroundings[source] for source in compiled.interface.generators]
    inputs, states = list(map(raw, operands)), draws.save(generators)
    levels = {node.level for i in taped for node in live_nodes(operands[i])}
    only_forward = all(isinstance(level, TangentLevel) for level in levels)
    warns, strict = handling
    compiled.needs_tests |= bool(strict)  # LLVM may drop an operation, and its error flag with it.

    def run_for(limit: int) -> tuple[Routine, Run]:
        while True:
            routine = compiled.tested if compiled.needs_tests else compiled.routine
            derivative = routine.derivative(taped, PLAIN) if taped else None
            log = draws.rewind(generators, states, compiled.interface.samplers)
            run = routine.run(
                inputs,
                derivative,
                log,
                limit,
                (strict, strict | warns),
                keeps_tape=not only_forward,
            )
            if compiled.needs_tests or not (
                warns | strict and float_errors.may_have_happened(run.float_flags)
            ):
                return routine, run
            compiled.needs_tests = True

    routine, run = run_for(limit := NO_LIMIT)
    failure, work = run.failure, run.work
    if failure is not None and (limit := int(run.control[Control.ITERATION]) - 1) > 0:
        del run
        routine, run = run_for(limit)
    elements, is_tracked = (
        _cost_of_inputs(compiled, operands),
        bool(taped) or any(map(live_nodes, operands)),
    )
    if run.failure is not None:
        draws.rewind(generators, states, ())
        return Report(0, work, elements, is_tracked, None, failure)
    way_out = compiled.exits[run.control[Control.EXIT]]
    count = int(run.control[Control.ITERATION]) - way_out.is_exhausted
    float_errors.warn(run.float_errors, warns)
    _deliver(compiled, routine, run, way_out, surroundings, operands, taped, limit, snapshots)
    target = EXHAUSTED if way_out.is_exhausted else way_out.target
    return Report(count, work, elements, is_tracked, target, failure)


def _snapshots(compiled: CompiledLoop, operands: list[Any]) -> dict[Buffer, np.ndarray]:
    """Replace the plain arrays that the loop writes by copies, if other threads may write too.

    Only the elements that the loop has changed are then written back.
    """
    found = {}
    if threading.active_count() > 1 and context.trace is None:
        for i, buffer in enumerate(compiled.interface.inputs):
            if buffer in compiled.written_inputs and type(operands[i]) is np.ndarray:
                found[buffer] = operands[i] = operands[i].copy()
    return found


def _size(x: Any) -> int:
    return getattr(raw(x), "size", 1)


def _cost_of_inputs(compiled: CompiledLoop, operands: Sequence[Any]) -> int:
    """Return the cost of passing the inputs, measured in elements of an array.

    The items of a list cost more than elements, since they are gathered and put back one by one.
    """
    interface, total = compiled.interface, 0
    changed = {column.values for column in interface.changed_columns.values()}
    for buffer, x in zip(interface.inputs, operands, strict=True):
        if buffer in interface.arrays:
            total += _size(x)
        elif buffer in interface.rows:
            total += _size(x) + len(x) * (
                _WRITE_BACK if buffer in compiled.written_inputs else _GATHER_TRACKED
            )
        elif buffer.size != 1:
            each = _GATHER_TRACKED if isinstance(x, Value) else _GATHER
            total += _size(x) * (each + _PUT_BACK * (buffer in changed))
    return total


def _deliver(
    compiled: CompiledLoop,
    routine: Routine,
    run: Run,
    way_out: Exit,
    surroundings: Surroundings,
    operands: Sequence[Any],
    taped: frozenset[int],
    limit: int,
    snapshots: dict[Buffer, np.ndarray],
) -> None:
    facts, inputs = way_out.facts_of(run), list(map(raw, operands))
    outputs = [describe(facts, inputs) for describe in way_out.outputs]
    aliases = way_out.aliases(run, facts) if way_out.identity_columns else []
    active = routine.active_buffers(taped)
    ties = {}
    for key, buffer in compiled.interface.ties.items():
        ties[key] = len(outputs)
        outputs.append(Output(buffer, (2,)))
    trace, holds = context.trace, None
    compared: dict[int, Any] = {}
    if trace and trace.active and any(map(trace.node_of, operands)):
        traced = frozenset(i for i, x in enumerate(operands) if trace.node_of(x))
        # An output that is not a smooth function of the trace's inputs stays a plain, guarded
        # value, until a replay shows that it changes.
        follows = routine.active_buffers(traced)
        compared = {
            i: y.of(run)
            for i, y in enumerate(outputs)
            if y.buffer not in follows and y.kind is not np.ndarray and i not in way_out.varying
        }
        # If Python resumes the loop, a replay must also stop at the same iteration.
        counts = way_out.target is None and not way_out.is_exhausted
        holds = partial(
            _ends_alike, way_out, _ending(run, way_out, counts), counts, outputs, compared
        )
        trace.observer.hands_over(*[surroundings[x] for x in compiled.interface.generators])
    plan = Plan(routine, limit, outputs, taped, run.log.repeated(), holds)
    results = plan.results(run)
    if taped or any(map(live_nodes, operands)):
        results = record(loop, operands, {"plan": Unlisted(plan)}, results)
        for i, (y, output) in enumerate(zip(results, outputs, strict=False)):
            if output.buffer not in active:
                _stop_derivatives(y)
                results[i] = y if y._nodes and i not in compared else raw(y)
    for (kind, site), position in ties.items():
        gaps, count = results[position][0], results[position][1]
        if is_differentiated(gaps) and count > 0:
            running_session().ties.append(
                Tie(kind, nodes_of(gaps), (), np.True_, site, site, None, True, [])
            )
    delivery = Delivery(surroundings, facts, results, aliases, snapshots)
    for action in way_out.actions:
        action(delivery)
    set_variables(surroundings.visit.frame, delivery.variables)


def _stop_derivatives(y: Value) -> None:
    y._nodes = tuple(node for node in y._nodes if not node.level.differentiates)
    if y._link is not None:
        y._link.storage.nodes = y._nodes
        if not y._nodes:
            y._link.storage.allow_plain_alias()


def _ending(run: Run, way_out: Exit, counts: bool) -> Any:
    control = run.control
    return control[Control.EXIT], counts and control[Control.ITERATION], way_out.signature(run)


def _ends_alike(
    way_out: Exit,
    ending: Any,
    counts: bool,
    outputs: list[Output],
    compared: dict[int, Any],
    run: Run,
) -> bool:
    """Return whether a replay ended like the traced run, with the same guarded outputs."""
    if run.control[Control.EXIT] != ending[0] or _ending(run, way_out, counts) != ending:
        return False
    changed = {i for i, value in compared.items() if not same_bits(outputs[i].of(run), value)}
    way_out.varying |= changed
    return not changed

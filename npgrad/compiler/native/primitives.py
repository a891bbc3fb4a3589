"""The primitives ``loop``, a run of a routine, and ``loop_gradient``, its backward pass.

The derivatives of ``loop_gradient`` are a run and a backward pass of the tangent routine, so these
two primitives cover derivatives of every order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from npgrad.autodiff.backward import MaskedSweep
from npgrad.autodiff.masked_pass import AT_A_KINK, Masked
from npgrad.autodiff.ties import Probe
from npgrad.batching.calls import BatchCall
from npgrad.batching.directions import stack_of
from npgrad.compiler.native.callbacks import Mode
from npgrad.compiler.native.marks import is_used, marked
from npgrad.compiler.native.plans import (
    PLAIN,
    Output,
    Plan,
    Pullback,
    boxed,
    run_plan,
    run_pullback,
)
from npgrad.core.interfaces import BackwardPass
from npgrad.core.operands import as_array
from npgrad.core.primitive import Unlisted
from npgrad.core.tape import Node
from npgrad.core.values import Duck, is_differentiated, raw, wrap
from npgrad.dispatch import Op, apply


def _mode_of(sweep: BackwardPass) -> Mode:
    if isinstance(sweep, Probe):
        return Mode(probes=True, nudges=sweep.nudges, bounds=not sweep.cancels)
    return Mode(masked=True) if isinstance(sweep, MaskedSweep) else PLAIN


def _unmasked(g: Any) -> Any:
    return marked(g.value, g.used) if isinstance(g, Masked) else g


def _send(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    if isinstance(sweep, MaskedSweep):
        sweep.send(node, Masked(g + 0.0, is_used(g), sweep.caveats))
    else:
        sweep.send(node, g, owned and type(g) is np.ndarray)


def _gradients(job: Pullback, box: Any, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """Run a backward pass. Return its results, and the ``Findings`` of each of its runs."""
    if any([isinstance(x, Duck) for x in (box, *operands)]):
        box = box if isinstance(box, Duck) else wrap(box)
        *gs, findings = apply(loop_gradient, (box, *operands), {"pullback": Unlisted(job)})
    else:
        *gs, findings = run_pullback(box, *operands, pullback=Unlisted(job))
    return gs, raw(stack_of(findings)).flat


def _pull_back(
    sweep: BackwardPass, job: Pullback, box: Any, operands: Sequence[Any], to: Sequence[Any]
) -> None:
    """Run a backward pass, and send its results to nodes."""
    gs, findings = _gradients(job, box, operands)
    if isinstance(sweep, MaskedSweep):
        for found in findings:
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
        job = Pullback(plan, _mode_of(sweep), seeded, wanted, plan.stack)
        operands = [*node.saved[: len(node.parents)], *[_unmasked(gs[i]) for i in seeded]]
        _pull_back(sweep, job, node.saved[-1], operands, node.parents)


def _with_tangents(
    plan: Plan,
    inputs: Sequence[Any],
    moved: dict[int, Any],
    outputs: Sequence[int],
    stack: tuple[int, ...],
) -> tuple[Plan, list[Any], list[int]]:
    """Return the plan of the tangent run, its inputs, and which ``outputs`` have a tangent."""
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
        results[i] = _as_tangent(change, like)
    return results


def _as_tangent(t: Any, like: Any) -> Any:
    """Remove a tangent's marks, which become a mask if the other tangents have one."""
    return Masked(t + 0.0, is_used(t), like.caveats) if type(like) is Masked else t + 0.0


def _forward_of_pullback(node: Node, tangents: Sequence[Any]) -> list[Any]:
    """Return the tangents of the results of a backward pass.

    The pass is linear in the cotangents. Its derivative with respect to the run's inputs is a
    Hessian, which is symmetric, so another backward pass computes that term.
    """
    job: Pullback = node.options["pullback"].value
    count, like = len(job.plan.routine.program.inputs), next(t for t in tangents if t is not None)
    box, *operands = node.saved[: len(tangents)]
    mode, given = Mode(masked=type(like) is Masked), tangents[1:]
    passes = []
    if changed := {i: t for i, t in zip(job.seeded, given[count:], strict=True) if t is not None}:
        linear = replace(job, mode=mode, seeded=list(changed))
        passes.append(
            _gradients(linear, box, [*operands[:count], *map(_unmasked, changed.values())])
        )
    if moved := {slot: t for slot, t in enumerate(given[:count]) if t is not None}:
        second = _with_tangents(job.plan, operands[:count], moved, job.seeded, job.stack)
        pushed, inputs, positions = second
        if positions:
            curved = Pullback(pushed, mode, range(len(positions)), job.wanted, job.stack)
            gs = [_marked(operands[count + k], job) for k in positions]
            passes.append(_gradients(curved, boxed(None), [*inputs, *gs]))
    if mode.masked and any(found.warnings for _, findings in passes for found in findings):
        like.caveats.append(AT_A_KINK)
    terms = zip(*[gs for gs, _ in passes], strict=True)
    return [_as_tangent(reduce(np.add, parts), like) for parts in terms] or [None] * len(job.wanted)


def _marked(g: Any, job: Pullback) -> Any:
    """Mark a cotangent as used, unless it comes from a masked pass and already has marks."""
    return g if job.mode.masked else marked(g, True)


def _with_stack(call: BatchCall, name: str, first: int) -> Any:
    """Run a loop on a batch, by adding an axis to its stack and its operands from ``first`` on."""
    job = call.options[name].value
    operands = [
        x if call.mapped[i] or i < first else as_array(x)[None] for i, x in enumerate(call.operands)
    ]
    if first:  # The first operand of a backward pass holds the runs.
        box = call.padded(0, len(job.stack))
        operands[0] = box if isinstance(box, Duck) else wrap(box)
    return call.run(*operands, **{name: Unlisted(replace(job, stack=(call.size, *job.stack)))})


def _backward_of_pullback(sweep: BackwardPass, node: Node, us: list[Any], owned: bool) -> None:
    """Send the cotangents ``us`` back through a backward pass, which computed ``J(x).T @ g``.

    The cotangent of ``g`` is ``J @ u``, and that of ``x`` is the gradient of ``g @ J(x) @ u``.
    """
    job: Pullback = node.options["pullback"].value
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
    box = boxed(None)
    if any(parents[at] is not None for at in seeds):
        *changes, box = apply(loop, inputs, {"plan": Unlisted(pushed)})
        for at, change in zip(seeds, changes, strict=True):
            if parents[at] is not None:
                _send(sweep, parents[at], change[()], owned=False)  # type: ignore[arg-type]
    if wanted:
        gs = [_marked(operands[at], job) for at in seeds]
        second = Pullback(pushed, _mode_of(sweep), range(len(seeds)), wanted, job.stack)
        _pull_back(sweep, second, box, [*inputs, *gs], parents)


def _saves_all(g: Any, inputs: Any, out: Any) -> Any:
    """Declare, by the names of the parameters, what reversing ``loop`` needs saved."""


def _saves_operands(g: Any, box: Any, operands: Any) -> Any:
    """Declare, by the names of the parameters, what reversing ``loop_gradient`` needs saved."""


loop = Op(
    "loop",
    run_plan,
    joint=_saves_all,
    pull=_backward_of_run,
    push=_forward_of_run,
    batch=partial(_with_stack, name="plan", first=0),
    multiple=True,
    fresh=True,
)
loop_gradient = Op(
    "loop_gradient",
    run_pullback,
    joint=_saves_operands,
    pull=_backward_of_pullback,
    push=_forward_of_pullback,
    batch=partial(_with_stack, name="pullback", first=1),
    label="the gradient of a loop",
    multiple=True,
    fresh=True,
)

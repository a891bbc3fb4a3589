"""Writes a schedule as straight-line Python that calls kernels, the interpreter and NumPy.

All names in the source are generated, and every value is passed beside it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import gather_scatter
from npgrad.compiler.backends.cpu.expressions import FLOATS
from npgrad.compiler.backends.cpu.launch import Launcher
from npgrad.compiler.backends.cpu.source import is_sum
from npgrad.compiler.backends.cuda.launch import CudaLauncher
from npgrad.compiler.backends.interpreter import machine, translate
from npgrad.compiler.ir.buffer_plan import Workspace, plan_memory, reads
from npgrad.compiler.ir.graph import GUARDS, Group, GuardFailed, Step, Unit, is_view
from npgrad.compiler.passes import fusion
from npgrad.compiler.runtime.faults import CompilerFault, raises_uncompiled
from npgrad.core.registry import handlers
from npgrad.core.values import duplicate
from npgrad.device.registry import named
from npgrad.dispatch import private
from npgrad.memory import regions

_INFIX: dict[Any, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.neg: "-{}",
}


def _own(x: Any) -> Any:
    """A copy that can be written to. Of a broadcast array, ``"K"`` would give a strange layout."""
    return duplicate(x, "C" if 0 in x.strides else "K")


def _private(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, tuple | list):
        return [private(part, operands) for part in result]
    return private(result, operands)


def _is_large(step: Step) -> bool:
    return step.kind is np.ndarray and math.prod(step.shape) >= fusion.MIN_ELEMENTS


class Replays:
    """A graph as a function from its inputs to the list of its outputs.

    It raises ``GuardFailed`` where the steps as they were traced, ``in_order``, would fail a guard
    or raise. Any other failure is a ``CompilerFault``.
    """

    def __init__(
        self,
        inputs: list[Step],
        steps: list[Step],
        outputs: list[Step],
        compiles: bool,
        in_order: list[Step] | None = None,
    ) -> None:
        self._inputs, self._in_order = inputs, in_order or steps
        try:
            units = fusion.schedule(steps, outputs) if compiles else steps
            self._arguments = inputs, units, outputs, compiles
            # Each has its own buffers, so more are written if threads call at the same time.
            self._idle = [self._write()]
        except Exception as error:
            raise CompilerFault(error) from error

    def _write(self) -> Callable[..., list[Any]]:
        writer = _Writer(*self._arguments)
        exec(compile("\n".join(writer.lines), "<npgrad.jit>", "exec"), writer.scope)
        replay: Any = writer.scope.pop("replay")
        # NumPy calls would warn of elements that the gradient never uses.
        return np.errstate(all="ignore")(replay) if writer.calls_numpy else replay

    def __call__(self, *inputs: Any) -> list[Any]:
        try:
            replay = self._idle.pop()
        except IndexError:
            replay = self._write()
        try:
            outputs = replay(*inputs)
        except Exception as error:  # After Ctrl-C a thread may still be writing to its buffers.
            self._idle.append(replay)
            if isinstance(error, GuardFailed | CompilerFault):
                raise
            if raises_uncompiled(self._inputs, self._in_order, inputs):
                raise GuardFailed from error
            raise CompilerFault(error) from error
        self._idle.append(replay)
        return outputs


class _Writer:
    def __init__(
        self, inputs: list[Step], units: Sequence[Unit], outputs: list[Step], compiles: bool
    ) -> None:
        self.scope = {"own": _own, "private": _private, "empty": np.empty, "Failed": GuardFailed}
        self.calls_numpy = False
        self._compiles = compiles
        self._constant_names: dict[int, str] = {}
        self._names = {step: f"x{i}" for i, step in enumerate(inputs)}
        self._fixed: dict[Step, Any] = {}  # The values whose memory is known now.
        self._plan = plan = plan_memory(units, outputs)
        self._workspace = Workspace(plan, outputs)
        self._free: list[str] = []
        self.lines = [f"def replay({', '.join(self._names.values())}):"]
        for position, unit in enumerate(units):
            if isinstance(unit, Group):
                (self._interpret if unit.shape is None else self._launch)(unit)
            elif unit.op is None:
                self._fix(unit, unit.value)
            elif not (self._hoist_view(unit) or self._write_region(unit) or self._fill(unit)):
                self._assign(unit, self._call(unit))
            self._workspace.passed(position)
            for step in dict.fromkeys(reads(unit)):
                if plan.last_use[step] == position and step.op and step not in self._fixed:
                    self._free.append(self._names[step])
                    if step.kind is tuple or _is_large(step) or step.device != "cpu":
                        self._line(f"del {self._names[step]}")
        pairs = zip(outputs, plan.copied_outputs, strict=True)
        returned = [f"own({self._names[s]})" if copied else self._names[s] for s, copied in pairs]
        self._line(f"return [{', '.join(returned)}]")

    def _line(self, text: str) -> None:
        self.lines.append(f" {text}")

    def _constant(self, value: Any) -> str:
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.scope[name] = value
        return name

    def _fix(self, step: Step, value: Any) -> None:
        self._fixed[step], self._names[step] = value, self._constant(value)

    def _variable(self, step: Step) -> str:
        name = self._names[step] = self._free.pop() if self._free else f"v{len(self._names)}"
        return name

    def _assign(self, step: Step, expression: str) -> None:
        self._line(f"{self._variable(step) if step in self._plan.last_use else '_'} = {expression}")

    def _allocate(self, step: Step, order: Sequence[int] | None = None) -> None:
        """Give a step its memory: from the workspace, or fresh if the caller gets it."""
        buffer = self._workspace.allocate(step, order)
        if buffer is not None:
            self._fix(step, buffer)
        else:
            shape, dtype = self._constant(step.shape), self._constant(step.dtype)
            self._line(f"{self._variable(step)} = empty({shape}, {dtype})")

    def _hoist_view(self, step: Step) -> bool:
        """A view of fixed memory is taken once, now."""
        source = self._fixed.get(step.parents[0])
        if type(source) is not np.ndarray or not is_view(step) or step in self._plan.copied_views:
            return False
        view = step.op.fn(source, **step.options)
        if not np.may_share_memory(view, source):
            return False
        self._fix(step, view)
        return True

    def _fill(self, step: Step) -> bool:
        """A large NumPy call that can write into the workspace."""
        if not (self._compiles and _is_large(step)):
            return False
        fn = (
            gather_scatter.gather if gather_scatter.is_gather(step) else step.op.ufunc or step.op.fn
        )
        if fn is np.power or not (isinstance(fn, np.ufunc) or fn is gather_scatter.gather):
            return False
        buffer = self._workspace.allocate(step, step.axis_order())
        if buffer is None:
            return False
        self._fix(step, buffer)
        self.calls_numpy = True
        self._line(
            f"{self._constant(fn)}({', '.join(self._operands(step))}, out={self._names[step]})"
        )
        return True

    def _write_region(self, step: Step) -> bool:
        """A write to a large array, in the workspace, and by a kernel if it adds floats."""
        if not (step.op.mutates and self._compiles and _is_large(step)):
            return False
        target, value, *indices = step.parents
        region = step.options["region"]
        if step in self._plan.copied_targets:
            self._allocate(step, region.window.order if region.window else None)
            uniform = target.value is not None and not any(target.strides)
            source = self._constant(target.value.flat[0]) if uniform else self._names[target]
            self._line(f"{self._names[step]}[...] = {source}")
        elif target in self._fixed:
            self._fix(step, self._fixed[target])
        else:
            self._line(f"{self._variable(step)} = {self._names[target]}")
        name, buffer = self._names[step], self._fixed.get(step)
        if self._add_by_kernel(step):
            return True
        operands = ", ".join([name, *(self._names[parent] for parent in step.parents[1:])])
        fn = gather_scatter.function_for(step)
        call = f"{self._constant(fn)}({operands}, **{self._constant(step.options)})"
        self.calls_numpy = True
        if buffer is not None and region.arrange(buffer) is buffer:
            self._line(call)
        else:
            self._fixed.pop(step, None)
            self._line(f"{name if buffer is None else self._variable(step)} = {call}")
        return True

    def _add_by_kernel(self, step: Step) -> bool:
        _, value, *indices = step.parents
        region, buffer, allocator = (
            step.options["region"],
            self._fixed.get(step),
            self._plan.allocator,
        )
        if step.op is not regions.add or indices or region.part or not _is_large(value):
            return False
        overlaps = allocator.get(value, value) is allocator.get(step, step)
        if overlaps or value.dtype != step.dtype or step.dtype not in FLOATS:
            return False
        if region.window and (buffer is None or region.arrange(buffer) is not buffer):
            return False
        view = region.frame(np.empty(step.shape, step.dtype) if buffer is None else buffer)[
            region.index
        ]
        if view.shape != value.shape:
            return False
        before = Step(None, (), {}, view)
        after = before.derive(handlers[np.add], (before, value), {})
        for part in (before, after):
            if buffer is None:
                self._names[part] = f"{self._names[step]}[{self._constant(region.index)}]"
            else:
                self._fix(part, view)
        self._run_kernel(Group(view.shape, [after], [before, value], [after]))
        return True

    def _launch(self, group: Group) -> None:
        if group.members[0].device != "cpu":
            inputs = ", ".join(self._names[step] for step in group.inputs)
            outputs = "".join(f"{self._variable(step)}, " for step in group.outputs)
            self._line(f"{outputs} = {self._constant(CudaLauncher(group))}({inputs})")
            return
        for step in group.outputs:
            if not is_sum(step):
                self._allocate(step, group.axis_order())
        self._run_kernel(group)

    def _run_kernel(self, group: Group) -> None:
        steps = [*group.inputs, *(step for step in group.outputs if not is_sum(step))]
        # A 0-d operand is passed by value, so a view that is fixed in memory is not enough.
        fixed = [self._fixed.get(step) if step.shape else step.value for step in steps]
        launcher = Launcher(group, fixed)
        if call := launcher.as_plain_call():
            kernel, *arguments = map(self._constant, call)
            self._constant(launcher)  # It keeps the arrays alive.
            self._line(f"{kernel}({', '.join(arguments)})")
            return
        passed = ", ".join(
            self._names[s] for s, value in zip(steps, fixed, strict=True) if value is None
        )
        sums = "".join(f"{self._variable(step)}, " for step in group.outputs if is_sum(step))
        self._line(f"{sums or '_'} = {self._constant(launcher)}({passed})")

    def _interpret(self, group: Group) -> None:
        code, table, memory, places = translate.translate(
            group.inputs, group.members, group.outputs
        )
        steps = [*(step for step in group.inputs if step.value is None), *group.outputs]
        cells = [
            f"{self._constant(memory[at : at + math.prod(s.shape)].reshape(s.shape))}[...]"
            if s.is_array
            else f"{self._constant(memory)}[{at}]"
            for s, at in zip(steps, places, strict=True)
        ]
        count = len(steps) - len(group.outputs)
        for step, cell in zip(steps[:count], cells, strict=False):
            self._line(f"{cell} = {self._names[step]}")
        run, *arguments = map(self._constant, (machine.machine(), code, table))
        self._constant(memory)
        self._line(f"if not {run}({', '.join(arguments)}, {memory.ctypes.data}): raise Failed")
        for step, cell in zip(group.outputs, cells[count:], strict=True):
            if step.is_array:
                cell = f"{cell.removesuffix('[...]')}.astype({self._constant(step.dtype)})"
            elif step.kind is not np.float64:
                cell = f"{self._constant(step.kind)}({cell})"
            self._assign(step, cell)

    def _operands(self, step: Step) -> list[str]:
        operands = [self._names[parent] for parent in step.parents]
        if step.op.product:  # BLAS cannot take the broadcast form in which constants are stored.
            for i, parent in enumerate(step.parents):
                if type(parent.value) is np.ndarray and 0 in parent.strides:
                    operands[i] = self._constant(parent.value.copy())
        return operands

    def _call(self, step: Step) -> str:
        op, operands = step.op, self._operands(step)
        self.calls_numpy = True
        if step in self._plan.copied_targets:
            operands[0] = f"own({operands[0]})"
        device = next((p.device for p in step.parents if p.device != "cpu"), None)
        region: Any = step.options.get("region")
        if device is not None and op not in GUARDS:
            run, options = self._constant(named(device).run), self._constant(step.options)
            call = f"{run}({self._constant(op)}, [{', '.join(operands)}], {options})"
        elif op.fn in _INFIX:
            call = _INFIX[op.fn].format(*operands)
        elif op is regions.take and len(operands) == 1 and region == regions.Region(region.index):
            call = f"{operands[0]}[{self._constant(region.index)}]"
        else:
            options = f", **{self._constant(step.options)}" if step.options else ""
            call = f"{self._constant(op.fn)}({', '.join(operands)}{options})"
        if step in self._plan.copied_views:
            return f"own({call})"
        if (step.is_array or op.multiple) and not (op.view or op.mutates or op.ufunc):
            return f"private({call}, [{', '.join(operands)}])"
        return call

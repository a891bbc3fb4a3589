"""Writes a schedule as straight-line Python that calls kernels, the interpreter and NumPy.

All names in the source are generated, and every value is passed beside it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import gather_scatter
from npgrad.compiler.backends.cpu.launch import Launcher
from npgrad.compiler.backends.cuda.launch import CudaLauncher
from npgrad.compiler.backends.formulas import FLOATS
from npgrad.compiler.backends.interpreter.machine import machine
from npgrad.compiler.backends.interpreter.translate import translate
from npgrad.compiler.ir.buffer_plan import plan_memory, writable_copy
from npgrad.compiler.ir.evaluate import device_that_runs, for_each_direction, stack_directions
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.ir.schedule import Group, Schedule
from npgrad.compiler.passes import fusion
from npgrad.compiler.runtime.workspace import Workspace
from npgrad.core.primitive import PRIMITIVES
from npgrad.device.registry import named
from npgrad.dispatch import private

Function = Callable[..., list[Any]]
_INFIX = {
    "operator.add": "{} + {}",
    "operator.sub": "{} - {}",
    "operator.mul": "{} * {}",
    "operator.truediv": "{} / {}",
    "operator.neg": "-{}",
}


def emit(
    schedule: Schedule, native: bool, compile_subgraph: Callable[[Graph], Function]
) -> Function:
    """A function from the inputs to the outputs, with buffers of its own."""
    emitter = _Emitter(schedule, native, compile_subgraph)
    exec(compile("\n".join(emitter.lines), "<npgrad.jit>", "exec"), emitter.scope)
    replay: Function = emitter.scope.pop("replay")
    # NumPy calls would warn of elements that the gradient never uses.
    return np.errstate(all="ignore")(replay) if emitter.calls_numpy else replay


def _private(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, tuple | list):
        return [private(part, operands) for part in result]
    return private(result, operands)


def _is_large(var: Var) -> bool:
    return var.kind is np.ndarray and math.prod(var.shape) >= fusion.MIN_ELEMENTS


class _Emitter:
    def __init__(
        self, schedule: Schedule, native: bool, compile_subgraph: Callable[[Graph], Function]
    ) -> None:
        self.scope: dict[str, Any] = {"own": writable_copy, "private": _private}
        self.scope |= {"empty": np.empty, "Failed": GuardFailed}
        self.calls_numpy = False
        self._native, self._compile_subgraph = native, compile_subgraph
        self._constant_names: dict[int, str] = {}
        self._names = {var: f"x{i}" for i, var in enumerate(schedule.inputs)}
        self._fixed: dict[Var, Any] = {}  # The values whose memory is known now.
        self._plan = plan = plan_memory(schedule.units, schedule.outputs)
        self._workspace = Workspace(plan, schedule.outputs)
        self._free: list[str] = []
        self.lines = [f"def replay({', '.join(self._names.values())}):"]
        arguments = set(schedule.inputs)
        for var in plan.last_use:
            if var.value is not None:
                self._fix(var, var.value)
        for position, unit in enumerate(schedule.units):
            if isinstance(unit, Group):
                (self._interpret if unit.shape is None else self._launch)(unit)
            elif not (self._hoist_view(unit) or self._write_region(unit) or self._fill(unit)):
                self._assign(unit.outputs, self._call(unit), unit.op.multiple)
            self._workspace.passed(position)
            for var in dict.fromkeys(unit.inputs):
                if plan.last_use[var] == position and not (var in arguments or var in self._fixed):
                    self._free.append(self._names[var])
                    if _is_large(var) or var.device != "cpu":
                        self._line(f"del {self._names[var]}")
        pairs = zip(schedule.outputs, plan.copied_outputs, strict=True)
        returned = [f"own({self._names[y]})" if copied else self._names[y] for y, copied in pairs]
        self._line(f"return [{', '.join(returned)}]")

    def _line(self, text: str) -> None:
        self.lines.append(f" {text}")

    def _constant(self, value: Any) -> str:
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.scope[name] = value
        return name

    def _fix(self, var: Var, value: Any) -> None:
        self._fixed[var], self._names[var] = value, self._constant(value)

    def _variable(self, var: Var) -> str:
        name = self._names[var] = self._free.pop() if self._free else f"v{len(self._names)}"
        return name

    def _assign(self, results: Sequence[Var], expression: str, unpacks: bool = False) -> None:
        names = [self._variable(y) if y in self._plan.last_use else "_" for y in results]
        self._line(f"{', '.join(names)}{',' * unpacks} = {expression}" if names else expression)

    def _allocate(self, var: Var, order: Sequence[int] | None = None) -> None:
        """Give a variable its memory: from the workspace, or fresh if the caller gets it."""
        buffer = self._workspace.allocate(var, order)
        if buffer is not None:
            self._fix(var, buffer)
        else:
            shape, dtype = self._constant(var.shape), self._constant(var.dtype)
            self._line(f"{self._variable(var)} = empty({shape}, {dtype})")

    def _hoist_view(self, equation: Equation) -> bool:
        """A view of fixed memory is taken once, now."""
        source = self._fixed.get(equation.inputs[0])
        if type(source) is not np.ndarray or not equation.is_view:
            return False
        if equation.out in self._plan.copied_views or len(equation.inputs) > 1:
            return False
        view = equation.op.fn(source, **equation.options)
        if not np.may_share_memory(view, source):
            return False
        self._fix(equation.out, view)
        return True

    def _fill(self, equation: Equation) -> bool:
        """A large NumPy call that can write into the workspace."""
        op = equation.op
        if not self._native or op.multiple or not any(map(_is_large, equation.outputs)):
            return False
        fn = gather_scatter.gather if gather_scatter.is_gather(equation) else op.ufunc or op.fn
        if fn is np.power or not (isinstance(fn, np.ufunc) or fn is gather_scatter.gather):
            return False
        out = equation.out
        buffer = self._workspace.allocate(out, out.axis_order())
        if buffer is None:
            return False
        self._fix(out, buffer)
        self.calls_numpy = True
        operands = ", ".join(self._operands(equation))
        self._line(f"{self._constant(fn)}({operands}, out={self._names[out]})")
        return True

    def _write_region(self, equation: Equation) -> bool:
        """A write to a large array, in the workspace, and by a kernel if it adds floats."""
        if not (equation.op.mutates and self._native and _is_large(equation.out)):
            return False
        target, out, region = equation.inputs[0], equation.out, equation.options["region"]
        if equation in self._plan.copied_targets:
            self._allocate(out, region.window.order if region.window else None)
            uniform = target.value is not None and not any(target.strides)
            source = self._constant(target.value.flat[0]) if uniform else self._names[target]
            self._line(f"{self._names[out]}[...] = {source}")
        elif target in self._fixed:
            self._fix(out, self._fixed[target])
        else:
            self._line(f"{self._variable(out)} = {self._names[target]}")
        name, buffer = self._names[out], self._fixed.get(out)
        if self._add_by_kernel(equation):
            return True
        operands = ", ".join([name, *(self._names[var] for var in equation.inputs[1:])])
        fn = gather_scatter.function_for(equation, fusion.MIN_ELEMENTS)
        call = f"{self._constant(fn)}({operands}, **{self._constant(equation.options)})"
        self.calls_numpy = True
        if buffer is not None and region.arrange(buffer) is buffer:
            self._line(call)
        else:
            self._fixed.pop(out, None)
            self._line(f"{name if buffer is None else self._variable(out)} = {call}")
        return True

    def _add_by_kernel(self, equation: Equation) -> bool:
        value, out, region = equation.inputs[1], equation.out, equation.options["region"]
        buffer, allocator = self._fixed.get(out), self._plan.allocator
        if equation.op.name != "add_at" or equation.indices or region.part or not _is_large(value):
            return False
        overlaps = allocator.get(value, value) is allocator.get(out, out)
        if overlaps or value.dtype != out.dtype or out.dtype not in FLOATS:
            return False
        if region.window and (buffer is None or region.arrange(buffer) is not buffer):
            return False
        whole = np.empty(out.shape, out.dtype) if buffer is None else buffer
        view = region.frame(whole)[region.index]
        if view.shape != value.shape:
            return False
        before, after = Var.like(view), Var.like(view)
        for part in (before, after):
            if buffer is None:
                self._names[part] = f"{self._names[out]}[{self._constant(region.index)}]"
            else:
                self._fix(part, view)
        addition = Equation(PRIMITIVES["np.add"], (before, value), {}, (after,))
        self._run_kernel(Group(view.shape, [addition], [before, value], [after]))
        return True

    def _launch(self, group: Group) -> None:
        if group.device != "cpu":
            inputs = ", ".join(self._names[var] for var in group.inputs)
            self._assign(group.outputs, f"{self._constant(CudaLauncher(group))}({inputs})", True)
            return
        for var in group.outputs:
            if var not in group.reductions:
                self._allocate(var, group.axis_order())
        self._run_kernel(group)

    def _run_kernel(self, group: Group) -> None:
        operands = [*group.inputs, *(y for y in group.outputs if y not in group.reductions)]
        # A 0-d operand is passed by value, so a view that is fixed in memory is not enough.
        fixed = [self._fixed.get(var) if var.shape else var.value for var in operands]
        launcher = Launcher(group, fixed)
        if call := launcher.as_plain_call():
            kernel, *arguments = map(self._constant, call)
            self._constant(launcher)  # It keeps the arrays alive.
            self._line(f"{kernel}({', '.join(arguments)})")
            return
        pairs = zip(operands, fixed, strict=True)
        passed = ", ".join(self._names[var] for var, value in pairs if value is None)
        sums = [y for y in group.outputs if y in group.reductions]
        self._assign(sums, f"{self._constant(launcher)}({passed})", True)

    def _interpret(self, group: Group) -> None:
        code, table, memory, places = translate(group)
        inputs = [var for var in group.inputs if var.value is None]
        cells = [
            f"{self._constant(memory[at : at + math.prod(var.shape)].reshape(var.shape))}[...]"
            if var.is_array
            else f"{self._constant(memory)}[{at}]"
            for var, at in zip(inputs + group.outputs, places, strict=True)
        ]
        for var, cell in zip(inputs, cells, strict=False):
            self._line(f"{cell} = {self._names[var]}")
        run, *arguments = map(self._constant, (machine(), code, table))
        self._constant(memory)
        self._line(f"if not {run}({', '.join(arguments)}, {memory.ctypes.data}): raise Failed")
        for var, cell in zip(group.outputs, cells[len(inputs) :], strict=True):
            if var.is_array:
                cell = f"{cell.removesuffix('[...]')}.astype({self._constant(var.dtype)})"
            elif var.kind is not np.float64:
                cell = f"{self._constant(var.kind)}({cell})"
            self._assign([var], cell)

    def _operands(self, equation: Equation) -> list[str]:
        operands = [self._names[var] for var in equation.inputs]
        if equation.op.is_contraction:  # BLAS cannot take constants in their broadcast form.
            for i, var in enumerate(equation.inputs):
                if type(var.value) is np.ndarray and 0 in var.strides:
                    operands[i] = self._constant(var.value.copy())
        return operands

    def _call(self, equation: Equation) -> str:
        op, options, operands = equation.op, equation.options, self._operands(equation)
        self.calls_numpy = True
        if equation in self._plan.copied_targets:
            operands[0] = f"own({operands[0]})"
        listed, device = ", ".join(operands), device_that_runs(equation)
        if op is for_each_direction:
            body = self._compile_subgraph(options["body"])
            return f"{self._constant(partial(stack_directions, body, options['basis']))}({listed})"
        if device != "cpu":
            run = self._constant(named(device).run)
            call = f"{run}({self._constant(op)}, [{listed}], {self._constant(options)})"
        elif op.name in _INFIX:
            call = _INFIX[op.name].format(*operands)
        elif op.name == "take" and len(operands) == 1 and options["region"].is_plain_index:
            call = f"{listed}[{self._constant(options['region'].index)}]"
        else:
            keywords = f", **{self._constant(options)}" if options else ""
            call = f"{self._constant(op.fn)}({listed}{keywords})"
        if not self._plan.copied_views.isdisjoint(equation.outputs):
            return f"own({call})"
        may_alias = not (op.view or op.mutates or op.ufunc)
        if may_alias and any(y.is_array for y in equation.outputs):
            return f"private({call}, [{listed}])"
        return call

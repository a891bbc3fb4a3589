"""Writes a schedule as straight-line Python that calls native code and NumPy.

All names in the source are generated, and every value is passed beside it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.backends.cpu import CpuGroup
from npgrad.compiler.backends.cuda import CudaGroup
from npgrad.compiler.ir.buffer_plan import plan_memory, writable_copy
from npgrad.compiler.ir.evaluate import device_that_runs, for_each_direction
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import expect_real
from npgrad.compiler.ir.schedule import Group, Schedule
from npgrad.device.registry import named
from npgrad.dispatch import private

Function = Callable[..., list[Any]]
_MIN_FREED = 4096  # An array with fewer elements is not freed until its name is reused.
_INFIX = {
    "operator.add": "{} + {}",
    "operator.sub": "{} - {}",
    "operator.mul": "{} * {}",
    "operator.truediv": "{} / {}",
    "operator.pow": "{} ** {}",
    "operator.neg": "-{}",
}


def emit(schedule: Schedule, compile_subgraph: Callable[[Graph], Function]) -> Function:
    """Return a Python function that maps the inputs of a schedule to its outputs."""
    emitter = _Emitter(schedule, compile_subgraph)
    exec(compile("\n".join(emitter.lines), "<npgrad.jit>", "exec"), emitter.scope)
    replay: Function = emitter.scope.pop("replay")
    # NumPy calls would warn of elements that the gradient never uses.
    return np.errstate(all="ignore")(replay) if emitter.may_warn else replay


def _private(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, tuple | list):
        return [private(part, operands) for part in result]
    return private(result, operands)


class _Emitter:
    def __init__(self, schedule: Schedule, compile_subgraph: Callable[[Graph], Function]) -> None:
        self.scope: dict[str, Any] = {"own": writable_copy, "private": _private}
        self.may_warn, self._compile_subgraph = False, compile_subgraph
        self._constant_names: dict[int, str] = {}
        self._names = {var: f"x{i}" for i, var in enumerate(schedule.inputs)}
        self._plan = plan = plan_memory(schedule.units, schedule.outputs)
        self._free: list[str] = []
        self.lines = [f"def replay({', '.join(self._names.values())}):"]
        arguments = set(schedule.inputs)
        for position, unit in enumerate(schedule.units):
            if isinstance(unit, Group):
                self._assign(unit.outputs, self._launch(unit), True)
            else:
                self._assign(unit.outputs, self._call(unit), unit.op.multiple)
            for var in dict.fromkeys(unit.inputs):
                if plan.last_use[var] == position and var not in arguments and var.value is None:
                    self._free.append(self._names[var])
                    if math.prod(var.shape) >= _MIN_FREED or var.device != "cpu":
                        self._line(f"del {self._names[var]}")
        pairs = zip(map(self._name, schedule.outputs), plan.copied_outputs, strict=True)
        self._line(f"return [{', '.join(f'own({y})' if copied else y for y, copied in pairs)}]")

    def _line(self, text: str) -> None:
        self.lines.append(f" {text}")

    def _constant(self, value: Any) -> str:
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.scope[name] = value
        return name

    def _name(self, var: Var) -> str:
        return self._names[var] if var.value is None else self._constant(var.value)

    def _variable(self, var: Var) -> str:
        name = self._names[var] = self._free.pop() if self._free else f"v{len(self._names)}"
        return name

    def _assign(self, results: Sequence[Var], expression: str, unpacks: bool) -> None:
        names = [self._variable(y) if y in self._plan.last_use else "_" for y in results]
        self._line(f"{', '.join(names)}{',' * unpacks} = {expression}" if names else expression)

    def _launch(self, group: Group) -> str:
        run = (CpuGroup if group.device == "cpu" else CudaGroup)(group, self._plan.donated[group])
        arguments = ", ".join(self._names[x] for x in group.inputs if x.value is None)
        return f"{self._constant(run)}({arguments})"

    def _operands(self, equation: Equation) -> list[str]:
        operands = list(map(self._name, equation.inputs))
        if equation.op.is_contraction:  # BLAS cannot take constants in their broadcast form.
            for i, var in enumerate(equation.inputs):
                if type(var.value) is np.ndarray and 0 in var.strides:
                    operands[i] = self._constant(var.value.copy())
        return operands

    def _call(self, equation: Equation) -> str:
        op, options, operands = equation.op, equation.options, self._operands(equation)
        self.may_warn |= not op.view
        if equation in self._plan.copied_targets:
            operands[0] = f"own({operands[0]})"
        listed, device = ", ".join(operands), device_that_runs(equation)
        if op is for_each_direction:
            body = self._compile_subgraph(options["body"])
            return f"{self._constant(partial(options['chunks'].joined, body))}({listed})"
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
            if op is expect_real:  # Calling the guard would take longer than the power before it.
                call = f"{listed} if type({listed}) is float else {call}"
        if not self._plan.copied_views.isdisjoint(equation.outputs):
            return f"own({call})"
        may_alias = not (op.view or op.mutates or op.ufunc or op.fresh)
        if may_alias and any(y.is_array for y in equation.outputs):
            return f"private({call}, [{listed}])"
        return call

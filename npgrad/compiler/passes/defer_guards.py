"""Folds the guards on a GPU's values into one flag, which the host reads after the last launch.

The equations after a failed guard then compute wrong values. That is harmless, since the GPU wraps
indices around, and no input is changed.
"""

from __future__ import annotations

from typing import Any

from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import expect_value
from npgrad.compiler.ir.inference import inferred
from npgrad.compiler.ir.verify import verified
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.values import on_host


@verified
def defer_guards(graph: Graph, written: dict[int, Var]) -> Graph:
    """Return the graph with the flag as a last output, or unchanged if no guard is deferred.

    ``written`` maps the position of each output that overwrites an input to that input. If such an
    output is on the flag's device, it takes the input's old value when a guard has failed.
    """
    on_gpu = [e for e in graph.equations if e.op is expect_value and e.inputs[0].device != "cpu"]
    # A user's primitive must not be called with the wrong values that follow a failed guard.
    if not on_gpu or any(equation.op.impure for equation in graph.walk()):
        return graph
    device = on_gpu[0].inputs[0].device
    guards = [e for e in on_gpu if e.inputs[0].device == device]
    guards = [e for e in guards if e.inputs[0].dtype.kind in "biu"]  # Floats compare by bits.
    if not guards:
        return graph
    deferred = set(guards)
    equations = [equation for equation in graph.equations if equation not in deferred]

    def add(name: str, *inputs: Var, **options: Any) -> Var:
        equations.append(inferred(PRIMITIVES[name], *inputs, **options))
        return equations[-1].out

    flag = None
    for guard in guards:
        holds, expected = guard.inputs[0], guard.options["value"]
        if holds.shape or holds.dtype != bool or not on_host(expected):
            holds = add("np.equal", holds, Var.constant(expected))
        if holds.shape:
            holds = add("np.all", holds, axis=tuple(range(len(holds.shape))), keepdims=False)
        flag = holds if flag is None else add("np.logical_and", flag, holds)
    assert flag is not None
    outputs = list(graph.outputs)
    for i, y in enumerate(graph.outputs):
        if i in written and y.device == device:
            outputs[i], choice = y.fresh(), (flag, y, written[i])
            equations.append(Equation(PRIMITIVES["np.where"], choice, {}, (outputs[i],)))
    return Graph(graph.inputs, equations, [*outputs, flag])

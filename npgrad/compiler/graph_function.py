"""``Graph``: what a function computes, as a list of primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.compiler.ir.drawing import Node, as_dot, as_svg
from npgrad.compiler.ir.graph import GuardFailed, Step
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.program import Program, signature
from npgrad.compiler.tracing.arguments import flatten_arguments
from npgrad.compiler.tracing.trace import Trace, is_input
from npgrad.core import gc_pause
from npgrad.core.forks import cached_property
from npgrad.core.pytree import unflatten
from npgrad.core.tape import state
from npgrad.core.values import Value, duplicate, is_array, is_differentiated, raw, wrap

MAX_DRAWN = 300  # Operations; a notebook shows a larger graph as text.


class Graph:
    """The primitives that one call of a function ran. Get one from ``npgrad.graph``.

    ``len`` counts its operations and ``str`` lists them. Calling it replays them on arguments of
    the traced shapes and dtypes; whatever the function read from outside is a constant.
    """

    def __init__(self, trace: Trace, steps: list[Step], outputs: list[Step], key: Any) -> None:
        self._trace, self._steps, self._outputs, self._key = trace, steps, outputs, key

    def __len__(self) -> int:
        return sum(step.op is not None for step in self._steps)

    @gc_pause.paused
    def simplify(self) -> Graph:
        """An equivalent graph without repeated, constant, unused or trivial operations."""
        return Graph(self._trace, *simplify(self._steps, self._outputs), self._key)

    @cached_property
    def _program(self) -> Program:
        return Program(self._trace, self._steps, self._outputs, fuse=False)

    def __call__(self, *args: Any) -> Any:
        leaves, tree = flatten_arguments((args, {}))
        if any(map(is_differentiated, leaves)):
            raise TypeError("a Graph replays plain values; differentiate the function instead")
        if signature(leaves, tree, layout=False) != self._key:
            raise TypeError(
                "a Graph needs arguments with the structure, shapes, dtypes and non-float values "
                f"that it was traced with: {self._header(self._names())}"
            )
        try:
            inputs = list(filter(is_input, leaves))
            if self._program.writes_to_alias(inputs):
                raise GuardFailed
            return self._program.run(inputs)
        except GuardFailed as failure:
            if failure.__cause__ is not None:  # An operation has raised, as it would uncompiled.
                raise failure.__cause__ from None
            raise ValueError(
                "these arguments take another branch, or select other elements, than those that "
                "the graph was traced with; npgrad.jit would trace again"
            ) from None

    def _names(self) -> dict[Step, str]:
        names = {step: f"x{i}" for i, step in enumerate(self._trace.inputs)}
        for step in self._steps:
            scalar = step.op is None and not is_array(step.value)
            names[step] = str(step.value) if scalar else f"{'v' if step.op else 'c'}{len(names)}"
        return names

    @cached_property
    def _uses_a_gpu(self) -> bool:
        return any(step.device != "cpu" for step in (*self._trace.inputs, *self._steps))

    def _type(self, step: Step) -> str:
        if step.dtype is None:
            return step.kind.__name__
        return f"{step.dtype}{list(step.shape)}" + f" on {step.device}" * self._uses_a_gpu

    def _header(self, names: dict[Step, str]) -> str:
        return f"graph({', '.join(f'{names[x]}: {self._type(x)}' for x in self._trace.inputs)})"

    def __str__(self) -> str:
        names = self._names()
        lines = [f"{self._header(names)}:"]
        for step in self._steps:
            if step.op is not None:
                arguments = [*(names[parent] for parent in step.parents), *_options(step)]
                target = (
                    f"{names[step]}: {self._type(step)} = " if step.kind is not type(None) else ""
                )
                lines.append(f"  {target}{step.op.name}({', '.join(arguments)})")
            elif is_array(step.value):
                lines.append(f"  {names[step]}: {self._type(step)} = constant")
        lines.append(f"  return {', '.join(names[step] for step in self._outputs)}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} operations>"

    def _nodes(self) -> list[Node]:
        names = self._names()
        positions = {step: i for i, step in enumerate(names)}
        return [
            Node(
                step.op.name if step.op else name,
                self._type(step),
                [positions[parent] for parent in step.parents],
                step in self._outputs,
            )
            for step, name in names.items()
        ]

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return as_dot(self._nodes())

    def to_svg(self) -> str:
        """A drawing of the graph, which is also how a notebook shows a small one."""
        return as_svg(self._nodes())

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if len(self) <= MAX_DRAWN else None


def _options(step: Step) -> list[str]:
    with np.printoptions(threshold=6):
        shown = {name: " ".join(str(value).split()) for name, value in step.options.items()}
    return [f"{name}={text[:60]}" for name, text in shown.items() if text]


def _private(x: Any) -> Any:
    if not is_array(raw(x)):
        return x
    return wrap(duplicate(raw(x))) if isinstance(x, Value) else duplicate(x)


def graph(f: Callable[..., Any], *args: Any) -> Graph:
    """Call ``f`` on copies of ``args``, and return the ``Graph`` of what it computed."""
    if state.trace is not None or state.transforms:
        raise RuntimeError("npgrad.graph cannot be called inside jit, graph or a transform")
    leaves, tree = flatten_arguments(args)
    args = unflatten(tree, map(_private, leaves))
    key = signature(*flatten_arguments((args, {})), layout=False)
    trace = Trace()
    gc_pause.paused(trace.run)(f, args, {})
    if trace.obstacle:
        raise RuntimeError(f"the function cannot be recorded as a graph: {trace.obstacle}")
    return Graph(trace, trace.steps, trace.outputs, key)

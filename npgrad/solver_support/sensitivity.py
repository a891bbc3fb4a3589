"""Differentiating a solver's callback on the tape, in its argument and in its parameters.

Parameters reach a callback through ``args``, a closure or an object, so they are found on the tape:
they are the nodes from before the solve that the callback's result was computed from.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.autodiff.backward import MaskedSweep, Seed, Sweep
from npgrad.autodiff.masked_pass import Masked
from npgrad.core.interfaces import BackwardPass
from npgrad.core.primitive import Primitive, tape_only
from npgrad.core.tape import Node, Tape, next_order, node_on
from npgrad.core.values import live_nodes, on_host, raw, wrap
from npgrad.device.base import Device
from npgrad.device.registry import device_of
from npgrad.dispatch import to_host
from npgrad.errors import NonDifferentiableError, user_site
from npgrad.memory.region_primitives import put
from npgrad.numpy_api.rule_support import as_constant
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.matrix_free import real_vector
from npgrad.solver_support.switches import tapes_of, watching
from npgrad.transforms.gradients import grad


def _refuse_trial_point(sweep: BackwardPass, node: Node, g: Any, owned: bool) -> None:
    if np.any(np.abs(raw(g)) > 0):
        raise NonDifferentiableError(
            "the result depends on a value that your function stored while a SciPy solver was "
            "calling it. That value belongs to a trial point of the solver, and has no meaningful "
            "derivative. Compute it again from the solution that the solver returns."
        )


# The primitive of a callback's argument at a trial point, which has no derivative in the
# parameters. In forward mode its tangent is NaN, so that a result that depends on it gets checked.
_trial_point = Primitive(
    "trial_point",
    tape_only,
    label="a SciPy solver",
    pull=_refuse_trial_point,
    push=lambda node, tangents: np.float64("nan"),
)


def _variable(x: Any, tape: Tape) -> Any:
    """Return a private copy of ``x`` that is a new source on ``tape``."""
    x = x.copy() if isinstance(raw(x), np.ndarray) else x
    node = Node(tape, _trial_point, (), {}, raw(x))
    node.site = user_site()
    return wrap(raw(x), (*live_nodes(x), node))


def gradient_of(f: Callable[[Any], Any], x: Any) -> Any:
    """Return the gradient of a scalar callback, as a value that can be differentiated again."""
    return grad(lambda x: f(x).reshape(()))(x)


def generic_direction(shape: tuple[int, ...]) -> Any:
    """Return a fixed, irregular array, for a direction in which nothing cancels by accident."""
    return 2 + np.cos(np.arange(1.0, 1 + math.prod(shape))).reshape(shape)


class _Bounded(Sweep):
    """A backward sweep that stops at the nodes from before the solve."""

    is_plain = False
    solve_start = call_start = 0

    def step(self, node: Node, g: Any, owned: bool) -> None:
        if node.order > self.solve_start or node.op is _trial_point:
            self.reached[node] = g
        elif not (node.op is put and node.order > self.call_start and _is_zero(g)):
            # Stop at an overwrite from an earlier call whose cotangent is 0. A work array that each
            # call overwrites would otherwise lead the sweep through all earlier calls.
            super().step(node, g, owned)


class _MaskedBounded(_Bounded, MaskedSweep):
    pass


def _is_zero(g: Any) -> bool:
    g = g.value if isinstance(g, Masked) else g
    return as_constant(g) is raw(g) and not np.any(on_host(g))


class Parameters:
    """The nodes from before the solve that a callback has been seen to read, as one real vector."""

    def __init__(self, solve: Solve, tape: Tape) -> None:
        self.solve, self.tape = solve, tape
        self.nodes: dict[Node, Device] = {}
        self.size = 0

    def include(self, reached: dict[Node, Any]) -> None:
        for node, g in reached.items():
            if node.order > self.solve.start and node not in self.nodes:
                self.nodes[node] = device_of(raw(g))
                self.size += math.prod(node.shape) * (2 if node.dtype.kind == "c" else 1)

    def flatten(self, reached: dict[Node, Any]) -> Any:
        """Join the cotangents of the parameter nodes into one gradient vector."""
        parts: list[Any] = []
        for node in self.nodes:
            g = reached.get(node)
            g = np.zeros(node.shape, node.dtype) if g is None else as_constant(to_host(g))
            parts += [g.real, -g.imag] if node.dtype.kind == "c" else [g]
        return real_vector(parts)

    def change(self) -> Any:
        """Return a vector of zeros that has the derivatives of the parameters."""
        parts = []
        for node, device in self.nodes.items():
            x = to_host(wrap(device.upload(np.zeros(node.shape, node.dtype)), (node,)))
            parts.append(x)
        return real_vector(parts)


class Local:
    """One call of a callback, linearised in the parameters and in its argument, if it has one."""

    def __init__(self, parameters: Parameters, f: Callable[..., Any], *x: Any) -> None:
        self.parameters, tape = parameters, parameters.tape
        self._start = next_order()
        arguments = [_variable(each, tape) for each in x]
        self._source = node_on(tape, arguments[0]) if x else None
        nodes, tape.nodes = tape.nodes, None
        try:
            with watching() as self.deciding:
                result = f(*arguments)
            result = result if np.ndim(raw(result)) == 1 else np.ravel(result)
        finally:
            tape.nodes = nodes
        parameters.solve.tapes.update(tapes_of(result))
        self._sink = node_on(tape, result)
        self.value = as_constant(result)

    def _sweep(self, g: Any, sparse: bool) -> dict[Node, Any]:
        reached: dict[Node, Any] = {}
        for sweep in (_Bounded(), _MaskedBounded()) if self._sink else ():
            assert self._sink is not None
            sweep.solve_start, sweep.call_start = self.parameters.solve.start, self._start
            with np.errstate(all="ignore"):
                if isinstance(sweep, MaskedSweep):
                    sweep.seed(Seed(self._sink, g, sparse))
                    reached = {node: part.value for node, part in sweep.run().items()}
                else:
                    sweep.send(self._sink, g)
                    reached = sweep.run()
                    # This check adds no guard to a trace, since a replay that is not finite is run
                    # again.
                    if all(np.isfinite(on_host(part)).all() for part in reached.values()):
                        break
        self.parameters.include(reached)
        return reached

    def in_argument(self, reached: dict[Node, Any]) -> Any:
        assert self._source is not None
        g = reached.get(self._source)
        if g is None:
            return np.zeros(math.prod(self._source.shape))
        return as_constant(g) if len(self._source.shape) == 1 else np.ravel(as_constant(g))

    def pull(self, g: Any) -> Any:
        """Return ``g`` times the Jacobian in the argument."""
        return self.in_argument(self._sweep(g, sparse=False))

    def rows(self) -> list[dict[Node, Any]]:
        """Return the cotangents of the argument and the parameters, for each output entry."""
        return [self._sweep(g, sparse=True) for g in np.eye(len(self.value))]

    def jacobians(self, in_parameters: bool = True) -> tuple[Any, Any]:
        """Return the Jacobians in the argument and in the parameters, computed row by row."""
        rows = self.rows()
        return (
            np.stack([self.in_argument(row) for row in rows]) if self._source else None,
            np.stack([self.parameters.flatten(row) for row in rows]) if in_parameters else None,
        )

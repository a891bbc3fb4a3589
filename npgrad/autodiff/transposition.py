"""Forward mode from a reverse-mode rule.

A pullback is a linear function of the cotangent. Differentiating it in reverse mode therefore
transposes it, which gives the pushforward of a tangent.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.backward import MaskedSweep, Seed, Sweep, backpropagate
from npgrad.core.context import context
from npgrad.core.tape import Node, Tape, node_on
from npgrad.core.values import live_nodes, raw, wrap
from npgrad.errors import GradientLostError, NonDifferentiableError


class Transposed:
    """A pullback, recorded once on some ``dummies`` in place of the cotangents.

    ``pull`` takes those, and gives the cotangent of each source under a key of its choice.
    """

    def __init__(self, pull: Callable[[list[Any]], dict[Any, Any]], dummies: Sequence[Any]) -> None:
        tape = Tape()
        tape.nodes = None  # No value of this level reaches the user.
        self._results = [tape.input(raw(g)) for g in dummies]
        pairs = zip(dummies, self._results, strict=True)
        context.transforms += 1
        try:
            reached = pull([wrap(raw(g), (*live_nodes(g), node)) for g, node in pairs])
        except GradientLostError as error:
            raise NonDifferentiableError(
                "forward mode needs every derivative rule to be NumPy calls on g, but one "
                "handed g to other code. Use vjp, grad or jacobian, or rewrite that rule."
            ) from error
        finally:
            context.transforms -= 1
            tape.active = False
        self._starts = {key: node_on(tape, g) for key, g in reached.items()}

    def seeds(self, tangents: dict[Any, Any], sparse: bool = False) -> list[Seed]:
        """Turn the sources' tangents into the seeds of a backward pass through the record."""
        pairs = [(self._starts.get(key), t) for key, t in tangents.items()]
        return [Seed(node, t, sparse) for node, t in pairs if node is not None and t is not None]

    def push(self, seeds: Sequence[Seed], symbolic: bool = False) -> list[Any]:
        """Return the tangent for each dummy, or ``None`` for zero. See ``backpropagate``."""
        reached = backpropagate(seeds, symbolic=symbolic)
        return list(map(reached.get, self._results))


class _OneStep(Sweep):
    """A backward pass that ends at the operands of one operation."""

    start = 0  # The order of the operation's node.

    def step(self, node: Node, g: Any, owned: bool) -> None:
        if node.order > self.start:
            self.reached[node] = g
        else:
            super().step(node, g, owned)


class _OneMaskedStep(_OneStep, MaskedSweep):
    pass


class TransposedRule(Transposed):
    """The transposed rule of one node, from its operands to some of its ``results``.

    ``like`` is any value on the device of the results. With ``masked``, it records what the masked
    pass does, for tangents that have masks.
    """

    def __init__(self, node: Node, results: Sequence[Node], like: Any, masked: bool) -> None:
        self._masked, self.warnings = masked, list[str]()

        def pull(dummies: list[Any]) -> dict[Node, Any]:
            sweep = _OneMaskedStep() if masked else _OneStep()
            sweep.start = node.order
            for result, g in zip(results, dummies, strict=True):
                sweep.send(result, g)
            reached = sweep.run()
            if not isinstance(sweep, MaskedSweep):
                return reached
            self.warnings += sweep.warnings
            return {parent: g.value for parent, g in reached.items()}

        super().__init__(pull, [filled(np.zeros_like, like, result) for result in results])

    def __call__(self, parents: Sequence[Node | None], tangents: Sequence[Any]) -> list[Any]:
        """Push the operands' tangents by one sweep, whose results may be inf or NaN."""
        sweep = MaskedSweep() if self._masked else Sweep()
        for seed in self.seeds(dict(zip(parents, tangents, strict=True))):
            sweep.send(seed.node, seed.g)
        return list(map(sweep.run().get, self._results))


def filled(make: Callable[..., Any], like: Any, node: Node, shape: Any = None) -> Any:
    """Call ``np.zeros_like`` or ``np.ones_like`` with a node's dtype, on ``like``'s device."""
    shape = node.shape if shape is None else shape
    if isinstance(raw(like), np.ndarray | np.generic):
        return make(0.0, node.dtype, shape=shape)[()]
    return make(like, node.dtype, "C", shape=shape)

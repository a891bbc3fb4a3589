"""Forward mode: directions of the arguments, pushed through a recorded call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npgrad.autodiff.backward import Seed, backpropagate
from npgrad.autodiff.cotangents import zeros_for
from npgrad.core.context import context
from npgrad.core.tape import Tape, node_on
from npgrad.errors import GradientLostError, NonDifferentiableError
from npgrad.transforms.linearize import Linearization, track


class Pushforward:
    """Forward mode: the pullback, recorded once on a dummy cotangent, then transposed."""

    def __init__(self, forward: Linearization) -> None:
        tape = Tape()
        tape.nodes = None  # No value of this level reaches the user.
        pairs = zip(forward.outputs, forward.sinks, strict=True)
        dummies = [node and track(zeros_for(y)[()], tape) for y, node in pairs]
        self.sources = [node_on(tape, dummy) for dummy in dummies]
        context.transforms += 1
        try:
            self.sinks = [node_on(tape, g) for g in forward.pull(dummies, symbolic=True)]
        except GradientLostError as error:
            raise NonDifferentiableError(
                "forward mode needs every derivative rule to be NumPy calls on g, but one "
                f"handed g to other code ({str(error).splitlines()[0]}) Use vjp, grad or jacobian."
            ) from error
        finally:
            context.transforms -= 1
            tape.active = False

    def push(self, tangents: Sequence[Any], *, sparse: bool = False) -> list[Any]:
        """From one tangent for each input to one for each output; ``None`` stands for zero."""
        pairs = zip(self.sinks, tangents, strict=True)
        seeds = [Seed(node, t, sparse) for node, t in pairs if node is not None and t is not None]
        reached = backpropagate(seeds)
        return [None if node is None else reached.get(node) for node in self.sources]

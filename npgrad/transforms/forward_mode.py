"""Forward mode: directions of the arguments, pushed through a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.backward import sum_is_finite
from npgrad.autodiff.cotangents import beside, zeros_for
from npgrad.autodiff.forward import ForwardPass
from npgrad.autodiff.tangent_level import TangentLevel
from npgrad.autodiff.transposition import Transposed
from npgrad.core import gc_pause
from npgrad.core.context import context
from npgrad.transforms.linearize import Linearization


class Pushforward:
    """Pushes tangents through a finished call whose operations are all still on its tape."""

    def __init__(self, call: Linearization) -> None:
        self._call, self._pass = call, ForwardPass(call.sinks)
        self._transposed: Transposed | None = None

    @gc_pause.paused
    def push(
        self, tangents: Sequence[Any], *, sparse: bool = False, symbolic: bool = False
    ) -> list[Any]:
        """Turn one tangent for each input into one for each output. ``None`` stands for zero."""
        call = self._call
        seeds = dict(zip(call.sources, tangents, strict=True))
        with np.errstate(all="ignore"):
            pushed = self._pass.run(seeds)
            if sum_is_finite([t for t in pushed if t is not None]):
                return pushed
        # Only a backward pass knows which elements the results leave unused.
        context.counts.masked_passes += 1
        moving = [i for i, sink in enumerate(call.sinks) if sink is not None]
        if self._transposed is None:

            def pull(dummies: list[Any]) -> dict[Any, Any]:
                gs = map(dict(zip(moving, dummies, strict=True)).get, range(len(pushed)))
                return dict(zip(call.sources, call.pull(list(gs), symbolic=True), strict=True))

            # The dummies are irregular and not 0, so that a rule which refuses a use can see one.
            rng, zeros = np.random.default_rng(0), [zeros_for(call.outputs[i]) for i in moving]
            dummies = [z + beside(rng.uniform(1, 2, z.shape).astype(z.dtype), z) for z in zeros]
            self._transposed = Transposed(pull, dummies)
        found = self._transposed.push(self._transposed.seeds(seeds, sparse), symbolic)
        return list(map(dict(zip(moving, found, strict=True)).get, range(len(pushed))))


class ForwardCall(Linearization):
    """A call along one direction, which keeps no tape of its operations.

    ``directions`` takes the call before it starts, and gives a tangent for each of its inputs.
    """

    tape: TangentLevel

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        directions: Callable[[Linearization], list[Any]],
    ) -> None:
        self._directions, chosen = directions, range(len(args))
        names = [f"argument {i}" for i in chosen]
        super().__init__(f, tuple(args), {}, chosen, names, tape=TangentLevel())

    def _prepare(self) -> None:
        # Copies, since the function may overwrite the caller's arrays.
        self._seeds = [t if t is None else t.copy() for t in self._directions(self)]
        for source, t in zip(self.sources, self._seeds, strict=True):
            if source is not None:
                self.tape.seed(source, t)

    def tangents(self) -> list[Any]:
        """Return the tangent of each output of the finished call, or ``None`` for zero."""
        if self.tape.has_forgotten:
            return self.tape.tangents_of(self.sinks)
        return Pushforward(self).push(self._seeds)

"""What the transforms ask of a trace, and the thread's context with that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, cast

from npgrad.autodiff.cotangents import Basis
from npgrad.capture.context import ObservingTracer
from npgrad.core.context import Context
from npgrad.core.context import context as _context
from npgrad.core.interfaces import Capture


class TransformTracer(ObservingTracer, Protocol):
    """A trace that can record a loop over directions, and the calls of users' primitives."""

    def map_directions(
        self, run: Callable[[Any], list[Any]], basis: Basis, unrolled: Callable[[], list[Any]]
    ) -> list[Any]:
        """What ``unrolled`` gives, which stacks each result of ``run`` over the directions."""

    def with_one_traced(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        """Equal arguments with which a call is recorded, so that its result is not frozen."""


context = cast("Context[TransformTracer, Capture]", _context)

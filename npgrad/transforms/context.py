"""What the transforms ask of a trace, and the thread's context with that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, cast

from npgrad.autodiff.cotangents import Chunks
from npgrad.capture.context import ObservingTracer
from npgrad.core.context import Context
from npgrad.core.context import context as _context
from npgrad.core.interfaces import Capture

# Gives a pass that maps the numbers of some directions to a list of stacks.
PassMaker = Callable[[], Callable[[Any], list[Any]]]


class TransformTracer(ObservingTracer, Protocol):
    """A trace that can record a loop over directions, and the calls of users' primitives."""

    def map_directions(
        self, make: PassMaker, chunks: Chunks, unrolled: Callable[[], list[Any]]
    ) -> list[Any]:
        """Record a pass over the chunks as one loop. The result is that of ``unrolled``."""

    def with_one_traced(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        """Equal arguments with which a call is recorded, so that its result is not frozen."""


context = cast("Context[TransformTracer, Capture]", _context)

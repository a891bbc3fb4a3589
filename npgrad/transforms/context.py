"""What the transforms ask of a trace, and the thread's context with that type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, cast

from npgrad.autodiff.cotangents import Chunks
from npgrad.capture.context import ObservingTracer
from npgrad.core.context import Context
from npgrad.core.context import context as _context
from npgrad.core.interfaces import Capture

# Returns a pass, which maps the indices of some directions to a list of stacked results.
PassMaker = Callable[[], Callable[[Any], list[Any]]]


class TransformTracer(ObservingTracer, Protocol):
    """A trace that can record a loop over directions, and the calls of users' primitives."""

    def map_directions(
        self, make: PassMaker, chunks: Chunks, unrolled: Callable[[], list[Any]]
    ) -> list[Any]:
        """Record a pass over the chunks as one loop. The result is that of ``unrolled``."""

    def with_one_traced(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        """Return equal arguments of which one is traced, so that a replay makes the call too."""


context = cast("Context[TransformTracer, Capture]", _context)

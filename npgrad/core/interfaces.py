"""What the core asks of the packages above it. It knows them only by these protocols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

if TYPE_CHECKING:
    from npgrad.core.levels import TraceNode
    from npgrad.core.primitive import Primitive
    from npgrad.core.region import Region
    from npgrad.core.tape import Node, Tape
    from npgrad.core.values import Value


class Tracer(Protocol):
    """A level that records a graph, as ``jit`` does."""

    active: bool
    keeps_derivatives: bool  # Whether the graph may be differentiated later.

    def node_of(self, x: Any) -> TraceNode | None:
        """Return the node for a value, if the trace tracks it."""

    def constant(self, x: Any) -> TraceNode:
        """Return a node that holds the present contents of an untracked value."""

    def before_write(self, target: Any, sources: Sequence[Any]) -> None:
        """Note that an array is about to be changed in place, by a value and some indices."""

    def guard_contents(self, array: Any) -> None:
        """Make the trace depend on the contents of a plain array that unrecorded code reads."""

    def note_identity(self, x: Any) -> None:
        """Note that the code is about to ask which object ``x`` is, and not only what it holds."""

    def assume_constant(self, x: Any, only_for_backward: bool = False) -> None:
        """Note that what follows has the right derivatives only if ``x`` is not differentiated.

        With ``only_for_backward`` a transform may differentiate it, but ``backward()`` may not.
        """

    def read_shape(
        self, x: Any, reader: CodeType | None, as_it_is: bool = False
    ) -> tuple[Any, ...]:
        """Return the shape of an array for Python code. A length that varies may be a traced int.

        A ``reader`` of ``None`` is a rule that computes with the lengths, and takes traced ones.
        """

    def as_seed(self, g: Any) -> Any:
        """Return the cotangent that a backward pass should start from.

        Where lengths depend on data it is traced, so that no cotangent is a constant of one length.
        """

    def abandon(self, reason: str) -> None:
        """Stop recording, since the function does something that a replay would not."""

    def discard(self) -> None:
        """Do not replay this call. The trace of a later call may be fine."""


class Capture(Protocol):
    """A call that runs with hooks in its bytecode."""

    refusal: Exception | None  # Raised again at the end, in case the user's code catches it.
    mixes_devices: bool  # Whether values have left a GPU without being asked to.

    def call(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function with the hooks."""

    def resolve(self, obj: Any) -> Any:
        """Return ``obj`` with shadows in place of the buffers that hold tracked values."""

    def view_as(self, x: Value, cls: type) -> Any:
        """Return an instance of an ndarray subclass that shares an array's memory and tracking."""

    def borrow(self, array: Any, node: Node, slot: int) -> bool:
        """Return whether ``node.saved[slot]`` may be a plain array itself, and not a copy."""

    def note_attribute(self, obj: Any, name: str) -> None:
        """Make the tracked values in an attribute plain when the call ends."""

    def note_container(self, container: Any) -> None:
        """Make the tracked values in a list or a dict plain when the call ends."""

    def count_ties(self) -> int:
        """Return how many branches have been decided by exactly equal values."""

    def dismiss_ties(self, start: int) -> None:
        """Forget all ties but the first ``start``."""

    def warn_of_ties(self, tape: Tape, results: Sequence[Any]) -> None:
        """Warn of the ties that may make the gradient of the results on a tape wrong."""


class Listener(Protocol):
    """Observes the operations on differentiated values, to find where a function is not smooth."""

    def hears_of(self, op: Primitive, operands: Sequence[Any], options: dict[str, Any]) -> None:
        """Note that a tape is about to record an operation."""

    def hears_of_step(self, operands: Sequence[Value], results: Sequence[Any]) -> None:
        """Note that an operation with derivative 0, such as a comparison, has run."""


class Mirror(Protocol):
    """A plain buffer that has to follow the writes to a storage."""

    is_original: bool  # Whether the buffer is the program's own, and the storage only its shadow.

    def follow(self, region: Region, indices: list[Any], is_constant: bool) -> None:
        """Repeat a write that has just been made."""

    def real(self, handle: Value) -> Any:
        """Return the view of the buffer that a handle on the storage stands for."""


class BackwardPass(Protocol):
    """The receiver of the cotangents that a primitive's ``pull`` computes."""

    is_plain: bool  # False if it has to visit each elementary operation, as a masked pass does.

    def send(self, node: Node, g: Any, owned: bool = False) -> None:
        """Add to a node's cotangent. If ``g`` is ``owned``, the pass may overwrite it."""

    def send_to_region(self, node: Node, g: Any, indices: Sequence[Any], region: Region) -> None:
        """Add to part of a node's cotangent."""

    def send_part(self, node: Node, index: int, count: int, g: Any) -> None:
        """Supply the cotangent of one result of an operation that has several."""


class Transparent(Protocol):
    """An object of npgrad's own that says which of the user's objects a call of it may read."""

    def _reachable(self) -> tuple[Any, ...]: ...


def is_transparent(obj: object) -> TypeGuard[Transparent]:
    return hasattr(type(obj), "_reachable")

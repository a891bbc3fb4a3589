"""What capture tells a trace, and the thread's context with the types that capture knows."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol, cast

from npgrad.core.context import Context
from npgrad.core.context import context as _context
from npgrad.core.interfaces import Tracer

if TYPE_CHECKING:
    from npgrad.capture.session import Session


class CodeObserver(Protocol):
    """Hears from the hooks what the Python code reads, writes and calls, just before it does."""

    def is_outside(self, obj: Any) -> bool:
        """Whether an object existed before the call, and was reached through a watched name."""

    def enters(self, f: FunctionType) -> None:
        """A function runs with hooks."""

    def evaluates(self, code: CodeType, scope: dict[str, Any]) -> None:
        """``eval`` or ``exec`` runs code with hooks."""

    def runs_unseen(self, *functions: Any) -> None:
        """The user's functions run without hooks."""

    def calls(self, f: Any, args: tuple[Any, ...]) -> None:
        """Any callee is called."""

    def run_primitive(self, fn: Any, run: Callable[[], Any]) -> Any:
        """Call ``run``, which runs ``fn`` as a user's primitive."""

    def asked_cache(self, cached: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        """A function with ``functools.cache`` has answered."""

    def depends_on(self, name: str, read: Callable[[], Any]) -> None:
        """Code without hooks runs, whose result holds while a reading stays equal."""

    def imports(self, module: ModuleType) -> None:
        """An import statement has given a module."""

    def tests_class(self, cls: type, bases: Any) -> None:
        """``isinstance`` or ``issubclass`` is called."""

    def reads_globals(self, scope: dict[str, Any]) -> None:
        """The function asks for all its globals."""

    def reads_attribute(self, obj: Any, name: str) -> None:
        """An attribute is read."""

    def writes_attribute(self, obj: Any, name: str) -> None:
        """An attribute is set or deleted."""

    def changes(self, obj: Any) -> None:
        """An object may be changed."""

    def uses(self, obj: Any) -> None:
        """An object is stepped, indexed or measured, but its items are not read."""

    def hands_over(self, *objects: Any) -> None:
        """Code without hooks reads these objects."""

    def hands_over_attributes(self, *objects: Any) -> None:
        """Code without hooks looks up attributes of these objects by their names."""

    def hands_to_npgrad(self, *objects: Any) -> None:
        """npgrad's own code takes these containers apart."""

    def make_text(self, make: Callable[[], Any]) -> Any:
        """Call ``make``, which turns values into text."""


class ObservingTracer(Tracer, Protocol):
    """A trace that also follows the Python code around the operations."""

    @property
    def observer(self) -> CodeObserver: ...

    def note_write(self, buffer: Any) -> None:
        """A plain buffer is about to take its first tracked value."""

    def note_equality_test(self, a: Any, b: Any, whole: bool) -> None:
        """The user's code tests values for equality that are not being differentiated now.

        If ``whole``, it matters only whether all their elements are equal.
        """

    def is_argument(self, handle: Any, array: Any) -> bool:
        """``handle is array``, as the untraced call would find it."""


context = cast("Context[ObservingTracer, Session]", _context)


def call_with_hooks(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``call_hooks.call``, for the modules that it imports."""
    return running_session().call(f, *args, **kwargs)


def running_session() -> Session:
    """The session, for code that only runs under capture."""
    assert context.capture is not None
    return context.capture

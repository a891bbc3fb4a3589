"""The protocols by which capture reports to a trace, and the context typed for capture."""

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
    """Is told by the hooks what the Python code reads, writes and calls, just before it does."""

    def is_outside(self, obj: Any) -> bool:
        """Return whether an object existed before the call and was reached by a watched name."""

    def enters(self, f: FunctionType) -> None:
        """Record that a function runs with hooks."""

    def evaluates(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Record that ``eval`` or ``exec`` runs code with hooks."""

    def runs_without_hooks(self, *functions: Any) -> None:
        """Record that these functions of the user's run without hooks."""

    def calls(self, f: Any, args: tuple[Any, ...]) -> None:
        """Record a call, whatever kind of object the callee is."""

    def run_primitive(self, fn: Any, run: Callable[[], Any]) -> Any:
        """Call ``run``, which runs ``fn`` as a user's primitive."""

    def asked_cache(self, cached: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        """Record the result that a function with ``functools.cache`` has returned."""

    def depends_on(self, name: str, read: Callable[[], Any]) -> None:
        """Record that code without hooks has a result that is valid while ``read()`` is equal."""

    def imports(self, module: ModuleType) -> None:
        """Record that an import statement has produced a module."""

    def tests_class(self, cls: type, bases: Any) -> None:
        """Record a call of ``isinstance`` or ``issubclass``."""

    def reads_globals(self, scope: dict[str, Any]) -> None:
        """Record that the function asks for all its globals."""

    def reads_attribute(self, obj: Any, name: str) -> None:
        """Record that an attribute is read."""

    def writes_attribute(self, obj: Any, name: str) -> None:
        """Record that an attribute is set or deleted."""

    def changes(self, obj: Any) -> None:
        """Record that an object may be changed."""

    def uses(self, obj: Any) -> None:
        """Record that an object is iterated, indexed or sized, without reading its items."""

    def hands_over(self, *objects: Any) -> None:
        """Record that code without hooks reads these objects."""

    def hands_over_attributes(self, *objects: Any) -> None:
        """Record that code without hooks looks up attributes of these objects by name."""

    def hands_to_npgrad(self, *objects: Any) -> None:
        """Record that npgrad's own code takes these containers apart."""

    def make_text(self, make: Callable[[], Any]) -> Any:
        """Call ``make``, which turns values into text."""


class ObservingTracer(Tracer, Protocol):
    """A trace that also follows the Python code around the operations."""

    @property
    def observer(self) -> CodeObserver: ...

    def note_write(self, buffer: Any) -> None:
        """Record that a plain buffer is about to take its first tracked value."""

    def note_equality_test(self, a: Any, b: Any, whole: bool) -> None:
        """Record a test for equality between values that are not being differentiated now.

        If ``whole``, it matters only whether all their elements are equal.
        """

    def is_argument(self, handle: Any, array: Any) -> bool:
        """Return ``handle is array`` as it would be in the untraced call."""


context = cast("Context[ObservingTracer, Session]", _context)


def call_with_hooks(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``f`` like ``call_hooks.call``, from a module that ``call_hooks`` itself imports."""
    return running_session().call(f, *args, **kwargs)


def running_session() -> Session:
    """Return the current session. Only code that always runs under capture may ask."""
    assert context.capture is not None
    return context.capture

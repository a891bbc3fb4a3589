"""One call under capture, and putting everything back when it ends."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Sequence
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from npgrad.autodiff.ties import Tie, warn_of_ties
from npgrad.capture import (  # noqa: F401 - they register
    builtin_calls,
    cached_functions,
    entered_functions,
    nan_backstop,
    numpy_helpers,
    operator_hooks,
)
from npgrad.capture.array_likes import as_numbers, is_subclass_instance
from npgrad.capture.borrowed_arrays import MIN_BYTES, BorrowedArrays
from npgrad.capture.cache_keys import CacheKeys
from npgrad.capture.call_hooks import call
from npgrad.capture.cleanup import Leftovers
from npgrad.capture.context import context
from npgrad.capture.entered_functions import SUPPORTED
from npgrad.capture.shadow_buffers import SHADOWED, may_be_tracked, refused, resolve
from npgrad.capture.subclass_instances import instance
from npgrad.core import forks
from npgrad.core.adapters import StandIn
from npgrad.core.parts import joined, split
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import flatten, unflatten
from npgrad.core.tape import AMBIENT, Node, Tape, node_on
from npgrad.core.values import Value, duplicate, nodes_of, wrap
from npgrad.core.wrapper import Wrapper
from npgrad.errors import LIBRARY_FOLDERS, GradientLostError, NonDifferentiableError

P = ParamSpec("P")
R = TypeVar("R")
_REFUSALS = (GradientLostError, NonDifferentiableError)


@entered_functions.rewrites_with
def _rewrite(code: CodeType) -> CodeType:
    with forks.importing:  # Not before it is needed, since ``bytecode`` is slow to load.
        from npgrad.capture.rewrite import rewrite

    return rewrite(code)


class Session:
    """What capture has to undo or check when the outermost captured call in a thread ends.

    It implements the core's ``Capture`` protocol.
    """

    def __init__(self) -> None:
        self.refusal: Exception | None = None
        self.mixes_devices = False  # Whether values have left a GPU without being asked to.
        self.has_poisoned = False  # Whether a buffer has held NaN in place of tracked values.
        self.may_have_read_poison = False  # Whether unknown code has run since.
        self.ties: list[Tie] = []
        self.awaited: dict[FrameType, list[Any]] = {}  # For the results of functions with a tie.
        self.kernel_checks: dict[Any, int] = {}  # When each numba function was last checked.
        self.keys: dict[int, list[Any]] = {}  # By hash: keys of dicts and sets that hold a buffer.
        self.consumers: dict[FrameType, Any] = {}  # What takes the items of these generators.
        self.borrowed = BorrowedArrays()
        self.cache_keys = CacheKeys()
        self.leftovers = Leftovers()
        self.caches: dict[Any, Any] = {}  # Stand in for the user's, for tracked arguments.
        self.solver_callbacks: dict[Any, Any] = {}  # Their traces, which later solves reuse.
        self.deferred_solves: dict[Any, Any] = {}  # Those that wait to be differentiated.

    def borrow(self, array: Any, node: Node, slot: int) -> bool:
        return array.nbytes >= MIN_BYTES and SUPPORTED and self.borrowed.borrow(array, node, slot)

    def call(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(f, *args, **kwargs)

    def resolve(self, obj: Any) -> Any:
        return resolve(obj)

    def view_as(self, x: Value, cls: type) -> Any:
        return instance(x, cls)

    def note_attribute(self, obj: Any, name: str) -> None:
        self.leftovers.note_attribute(obj, name)

    def note_container(self, container: Any) -> None:
        self.leftovers.note_container(container)

    def count_ties(self) -> int:
        return len(self.ties)

    def dismiss_ties(self, start: int) -> None:
        del self.ties[start:]

    def warn_of_ties(self, tape: Tape, results: Sequence[Any]) -> None:
        warn_of_ties(self.ties, 0, tape, results)

    def before_write(self, array: Any) -> None:
        if self.borrowed.by_owner:
            self.borrowed.before_write(array)

    def runs_unseen(self, name: str) -> None:
        """A function is about to run without hooks, so it would read NaN from an adopted buffer."""
        self.borrowed.stop()
        if context.trace is not None:
            context.trace.abandon(f"npgrad cannot read the bytecode of {name}")
        if any(shadowed.session is self for shadowed in list(SHADOWED.values())):
            raise refused(
                f"npgrad cannot read the bytecode of {name}, and plain buffers hold values that "
                "are being differentiated. Create them with np.zeros(shape, like=x)."
            )

    def close(self) -> bool:
        """Give buffers and objects their true values. False if a buffer was written unseen."""
        intact = [each.restore() for each in list(SHADOWED.values()) if each.session is self]
        self.cache_keys.close()
        self.leftovers.make_plain()
        self.solver_callbacks.clear()
        self.deferred_solves.clear()
        return all(intact)


def _result(leaf: Any) -> Any:
    """A leaf of the result as a handle that no longer depends on a plain buffer."""
    if SHADOWED and not context.transforms and type(getattr(leaf, "__dict__", None)) is dict:
        for name, value in vars(leaf).items():
            if type(value) is np.ndarray and node_on(AMBIENT, resolve(value)):
                vars(leaf)[name] = _result(value)
    if isinstance(leaf, StandIn):
        return leaf._with_arrays(lambda x: x)  # It may be about to turn into a real object again.
    resolved = resolve(leaf, depth=1)
    if resolved is leaf or not isinstance(resolved, Value):
        return leaf
    return wrap(duplicate(resolved._raw), nodes_of(resolved))


def _refuse_subclasses(leaves: list[Any]) -> None:
    """An instance of an ndarray subclass holds plain numbers once the outermost call has ended."""
    for leaf in filter(is_subclass_instance, leaves):
        if node_on(AMBIENT, as_numbers(leaf)):
            raise refused(
                f"the function returns a {type(leaf).__name__}, which cannot carry a gradient to "
                "backward(). Return np.asarray of it."
            )


def run(
    f: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    tape_outlives: bool = True,
    tape: Tape | None = None,
    counters: Container[Node] = (),
    on_parts: bool = False,
) -> Any:
    """Call ``f`` under capture. Adopted buffers in its result come back as tracked arrays.

    It warns of ties on ``tape``, apart from those that only its inputs in ``counters`` decide.
    With ``on_parts``, other array types come and go as ``Parts``, which ``f`` does not see.
    """
    outer = context.capture
    session = outer or Session()
    intact, first_tie = True, len(session.ties)
    try:
        context.capture = session
        if on_parts:
            result = split(call(f, *map(joined, args), **joined(kwargs)), may_be_tracked)
        else:
            result = call(f, *args, **kwargs)
        if context.trace is not None:
            context.trace.observer.hands_to_npgrad(result)
        leaves, tree = flatten(result)
        leaves = list(map(_result, leaves))
        if outer is None and SHADOWED:
            _refuse_subclasses(leaves)
        if any([isinstance(leaf, Value | StandIn) for leaf in leaves]):
            result = unflatten(tree, leaves)  # New containers, which closing leaves alone.
        if outer is None:
            session.cache_keys.check()
        if session.refusal is not None:
            raise session.refusal
        if session.has_poisoned:
            nan_backstop.check_result(
                as_numbers(y) if is_subclass_instance(y) else y for y in leaves
            )
        if session.ties and tape is not None:
            warn_of_ties(session.ties, first_tie, tape, leaves, counters)
        if session.ties and outer is None and context.trace is None:
            warn_of_ties(session.ties, 0, AMBIENT, leaves)
        if tape_outlives or outer is None:
            session.borrowed.settle(copy=tape_outlives)
    except Exception as error:
        if not SUPPORTED and isinstance(error, GradientLostError):
            error.add_note(
                "npgrad cannot follow plain buffers or math.* on this version of Python."
            )
        is_explained = isinstance(error, _REFUSALS) or _is_raised_by_the_engine(error)
        error.__traceback__ = _users_frames(error.__traceback__)
        if outer is None:
            session.cache_keys.check()
            if session.refusal is not None and not is_explained:
                raise session.refusal from error  # A package has swallowed the cause.
        raise
    finally:
        context.capture = outer
        if outer is None:
            try:
                intact = session.close()
            except KeyboardInterrupt:  # Buffers must not be left holding NaN.
                session.close()
                raise
    if outer is None:
        session.cache_keys.check_kept()
    if not intact:
        raise GradientLostError(
            "code that npgrad cannot see wrote to a buffer while it held values that were being "
            "differentiated. Give that code a buffer of its own."
        )
    return result


def _is_raised_by_the_engine(error: Exception) -> bool:
    """Whether npgrad itself has raised this, and not a hook in the place of Python or NumPy."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("npgrad.") and not module.startswith(f"{__package__}.")


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without npgrad's frames, so that it ends at the user's line."""
    kept = []
    entry = traceback
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0]):
            kept.append(entry)
        entry = entry.tb_next
    if not kept or os.environ.get("NPGRAD_FULL_TRACEBACK"):
        return traceback
    for entry, following in zip(kept, [*kept[1:], None], strict=True):
        entry.tb_next = following
    return kept[0]


@permanent("_Differentiable")
class _Differentiable(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run(self._f, args, kwargs)


def differentiable(f: Callable[P, R]) -> Callable[P, R]:
    """``f``, run under capture as the transforms always do, for the ``backward()`` style.

    Gradients then flow through plain buffers, ``np.array`` of tracked values, ``math`` and the
    rest. A plain buffer that ``f`` returns comes back as a tracked ``Array``.
    """
    return _Differentiable(f)

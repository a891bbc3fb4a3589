"""Runs one call under capture, and restores buffers and objects when the call ends."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Sequence
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from npgrad.autodiff.ties import Tie, warn_of_ties
from npgrad.capture import (  # noqa: F401 - importing them registers their hooks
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
from npgrad.capture.shadow_buffers import SHADOWED, ShadowedBuffer, may_be_tracked, refused, resolve
from npgrad.capture.subclass_instances import instance
from npgrad.core import forks
from npgrad.core.adapters import StandIn
from npgrad.core.parts import joined, split
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import flatten, unflatten
from npgrad.core.tape import AMBIENT, Node, Tape, node_on
from npgrad.core.values import Value, duplicate, nodes_of, wrap
from npgrad.core.wrapper import Wrapper
from npgrad.errors import (
    LIBRARY_FOLDERS,
    GradientLostError,
    NonDifferentiableError,
    Site,
    describe_site,
    runs_models,
    user_site,
)

P = ParamSpec("P")
R = TypeVar("R")
_REFUSALS = (GradientLostError, NonDifferentiableError)


@entered_functions.rewrites_with
def _rewrite(code: CodeType) -> CodeType:
    with forks.importing:  # Imported late, since the ``bytecode`` package is slow to load.
        from npgrad.capture.rewrite import rewrite

    return rewrite(code)


class Session:
    """The state of the outermost captured call in a thread, which is checked and undone at its end.

    It implements the core's ``Capture`` protocol.
    """

    def __init__(self) -> None:
        # The first error about a lost gradient. It is raised again if the code catches it.
        self.refusal: Exception | None = None
        self.mixes_devices = False  # Whether values have left a GPU without being asked to.
        self.nan_site: Site | None = None  # Where the NaN backstop first hid a tracked value.
        self.hookless_site: Site | None = None  # Where code without hooks first ran after that.
        self.ties: list[Tie] = []
        # The lists that receive the results of running functions in which a tie was found.
        self.pending_returns: dict[FrameType, list[Any]] = {}
        self.kernel_checks: dict[Any, int] = {}  # When each numba function was last checked.
        self.keys: dict[int, list[Any]] = {}  # Dict and set keys that contain a buffer, by hash.
        self.consumers: dict[FrameType, Any] = {}  # What takes the items of each generator.
        self.borrowed = BorrowedArrays()
        self.cache_keys = CacheKeys()
        self.leftovers = Leftovers()
        self.caches: dict[Any, Any] = {}  # The results of cached functions for tracked arguments.
        self.solver_callbacks: dict[Any, Any] = {}  # Traces of callbacks, which later solves reuse.
        self.deferred_solves: dict[Any, Any] = {}  # Solves that wait to be differentiated.

    def note_nan(self) -> None:
        """Record that the NaN backstop has put NaN in place of a tracked value."""
        self.nan_site = self.nan_site or user_site()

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

    def runs_without_hooks(self, name: str) -> None:
        """Prepare for a function that cannot be rewritten. Raise if it could read NaN."""
        self.borrowed.stop()
        if context.trace is not None:
            context.trace.abandon(f"npgrad cannot read the bytecode of {name}")
        if any(shadowed.session is self for shadowed in list(SHADOWED.values())):
            raise refused(
                f"npgrad cannot read the bytecode of {name}, so that function cannot run while "
                "plain arrays hold values that are being differentiated. Create those arrays with "
                "np.zeros(shape, like=x), where x is such a value."
            )

    def close(self) -> list[ShadowedBuffer]:
        """Give buffers and objects their true values.

        Return the buffers that code without hooks has overwritten.
        """
        buffers = [each for each in list(SHADOWED.values()) if each.session is self]
        overwritten = [each for each in buffers if not each.restore()]
        self.cache_keys.close()
        self.leftovers.make_plain()
        self.solver_callbacks.clear()
        self.deferred_solves.clear()
        return overwritten


def _result(leaf: Any) -> Any:
    """Return a leaf of the result, with a tracked copy in place of a shadowed buffer."""
    if SHADOWED and not context.transforms and type(getattr(leaf, "__dict__", None)) is dict:
        for name, value in vars(leaf).items():
            if type(value) is np.ndarray and node_on(AMBIENT, resolve(value)):
                vars(leaf)[name] = _result(value)
    if isinstance(leaf, StandIn):
        return leaf._with_arrays(lambda x: x)  # A copy, since closing may make the original real.
    resolved = resolve(leaf, depth=1)
    if resolved is leaf or not isinstance(resolved, Value):
        return leaf
    return wrap(duplicate(resolved._raw), nodes_of(resolved))


def _refuse_subclasses(leaves: list[Any]) -> None:
    """Raise for tracked instances of ndarray subclasses, which turn plain when the call ends."""
    for leaf in filter(is_subclass_instance, leaves):
        if node_on(AMBIENT, as_numbers(leaf)):
            raise refused(
                f"the function returns a {type(leaf).__name__}, which cannot carry a gradient to "
                "backward(). Return np.asarray(result) instead."
            )


@runs_models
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
    """Call ``f`` under capture. Shadowed buffers in its result come back as tracked arrays.

    ``tape_outlives`` says that the backward pass may come later, so that borrowed arrays have to be
    copied. Ties on ``tape`` give a warning, unless only the inputs in ``counters`` decide them.
    With ``on_parts``, the caller passes and receives other array types as ``Parts``, while ``f``
    sees the whole objects.
    """
    outer = context.capture
    session = outer or Session()
    first_tie = len(session.ties)
    overwritten: list[ShadowedBuffer] = []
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
            result = unflatten(tree, leaves)  # New containers, so closing won't make them plain.
        if outer is None:
            session.cache_keys.check()
        if session.refusal is not None:
            raise session.refusal
        if session.nan_site is not None:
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
                "On this version of Python, npgrad cannot differentiate through math.* or through "
                "writes to plain arrays. Use np.* and np.zeros(shape, like=x), or CPython 3.11 to "
                "3.14."
            )
        is_explained = isinstance(error, _REFUSALS) or _is_raised_by_the_engine(error)
        error.__traceback__ = _users_frames(error.__traceback__)
        if outer is None:
            session.cache_keys.check()
            if session.refusal is not None and not is_explained:
                raise session.refusal from error  # Other code has caught the real cause.
        raise
    finally:
        context.capture = outer
        if outer is None:
            try:
                overwritten = session.close()
            except KeyboardInterrupt:  # Buffers must not be left holding NaN.
                session.close()
                raise
    if outer is None:
        session.cache_keys.check_kept()
    if overwritten:
        raise GradientLostError(
            "code that npgrad cannot see, such as compiled code or another thread, wrote to an "
            "array while it held values that were being differentiated. The array first took such "
            f"values at {describe_site(overwritten[0].site)}. Give that code an array of its own."
        )
    return result


def _is_raised_by_the_engine(error: Exception) -> bool:
    """Return whether npgrad raised an error of its own, and not a hook that imitates Python's."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("npgrad.") and not module.startswith(f"{__package__}.")


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Return a traceback without npgrad's frames, so that it ends at the user's line."""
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
    """Let ``backward()`` differentiate through all of a function's NumPy and Python code.

    `npgrad.grad` and the other transforms follow gradients through writes to plain arrays,
    ``np.array([x[0], 1.0])``, ``float(x)`` and the ``math`` module. Code that computes with
    ``requires_grad=True`` arrays outside a transform cannot, and raises
    `npgrad.GradientLostError` there. This decorator lifts that limit for one function and for
    the functions that it calls.

    Parameters
    ----------
    f : callable
        The function to wrap. It may take any arguments.

    Returns
    -------
    callable
        A function with the signature and the results of `f`. If `f` fills a plain array with
        values that are being differentiated and returns it, the caller gets an `npgrad.Array`.

    Raises
    ------
    GradientLostError
        From the returned function, if a value that is being differentiated reaches compiled code
        that has no derivative rule, or is returned in a subclass of ``np.ndarray``.

    See Also
    --------
    asarray : Create an array with ``requires_grad=True``.
    grad : Differentiate a function, with no need for this decorator.

    Examples
    --------
    >>> import math
    >>> import numpy as np
    >>> import npgrad
    >>> @npgrad.differentiable
    ... def model(x):
    ...     out = np.zeros(2)
    ...     out[0] = math.sin(x[0])
    ...     out[1] = x[1] ** 2
    ...     return out
    >>> x = npgrad.asarray([0.0, 3.0], requires_grad=True)
    >>> model(x).sum().backward()
    >>> print(x.grad.numpy())
    [1. 6.]
    """
    return _Differentiable(f)

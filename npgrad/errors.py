"""The exceptions and warnings that npgrad raises, and where in the user's code they point."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep)
_NOT_THE_USERS = (*LIBRARY_FOLDERS, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")

# A place in the code: a code object and a bytecode offset, which cost far less than a line number.
Site = tuple[CodeType, int]


class NonDifferentiableError(TypeError):
    """Raised when npgrad has no derivative for an operation, an argument or a result.

    The message names what could not be differentiated and says what to write instead.

    See Also
    --------
    npgrad.primitive : Give a function a derivative of your own.
    npgrad.stop_gradient : Treat a value as a constant.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.grad(np.sin)(np.ones(3))
    Traceback (most recent call last):
        ...
    npgrad.errors.NonDifferentiableError: grad needs a function that returns a scalar, ...
    """


class GradientLostError(TypeError):
    """Raised when a value that is being differentiated reaches code that npgrad cannot follow.

    Such code, for example a C extension or `pickle`, would use the number without its derivative,
    so the gradient would be wrong. If the value is meant to be a constant there, pass
    ``npgrad.stop_gradient(x)``. Otherwise wrap the call with `npgrad.primitive`.

    Examples
    --------
    >>> import pickle
    >>> import npgrad
    >>> npgrad.grad(lambda x: pickle.loads(pickle.dumps(x)))(1.0)
    Traceback (most recent call last):
        ...
    npgrad.errors.GradientLostError: ...
    """


class GradientWarning(RuntimeWarning):
    """Issued when a derivative is inf or NaN, or cannot be trusted at this point.

    The derivative is still returned. The message names the operation and the line of your code
    that caused it. ``warnings.simplefilter("error", npgrad.GradientWarning)`` makes it an error.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np
    >>> import npgrad
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     print(npgrad.grad(np.sqrt)(0.0))
    inf
    >>> print(caught[0].message)
    the derivative is inf or NaN; it first became so in np.sqrt at ...
    """


class _DetailedSite(tuple[CodeType, int]):
    """A site that knows more than its place. It unpacks and compares as a plain site does."""

    caller: Site | None = None  # For a place in an installed package: the user's line above it.
    operation: str | None = None  # For work done by a derivative rule: the user's operation.


# These hold the ids of code objects, which are slow to hash.
_rule_runners: set[int] = set()
_model_runners: set[int] = set()


def runs_models(f: F) -> F:
    """Mark a function that calls the user's function for a transform."""
    _model_runners.add(id(f.__code__))
    return f


def runs_rules(f: F) -> F:
    """Mark a function that runs the derivative rules of the node in its variable ``node``."""
    _rule_runners.add(id(f.__code__))
    return f


def site_of_derivative(site: Site, label: str) -> Site:
    """Return the site for the work that differentiates the operation ``label`` at ``site``."""
    if getattr(site, "operation", None):
        return site
    detailed = _DetailedSite(site)
    detailed.caller, detailed.operation = getattr(site, "caller", None), label
    return detailed


@lru_cache(maxsize=4096)
def is_installed_file(path: str) -> bool:
    """Return whether a file belongs to an installed package, and not to the user."""
    return bool(_INSTALLED.match(path))


def user_site(skip: int = 1) -> Site:
    """Return the innermost place on the stack that is outside npgrad and NumPy.

    While a derivative rule runs, return the place of the operation that it differentiates, so that
    a warning about a second derivative names that line, and not the one that called the transform.
    """
    frame = sys._getframe(skip)
    while (code := frame.f_code).co_filename.startswith(LIBRARY_FOLDERS) and frame.f_back:
        if id(code) in _rule_runners and (node := frame.f_locals["node"]).site:
            return site_of_derivative(node.site, node.op.label)
        frame = frame.f_back
    return site_in(frame) if is_installed_file(code.co_filename) else (code, frame.f_lasti)


def site_in(frame: FrameType) -> Site:
    """Return the place of a frame. In an installed package, add the user's line that led there.

    The search ends at the transform, since a model that is itself installed has no such line.
    """
    site = frame.f_code, frame.f_lasti
    caller: FrameType | None = frame
    while caller is not None and not _is_users_file((code := caller.f_code).co_filename):
        caller = None if id(code) in _model_runners else caller.f_back
    if caller is None or caller is frame:
        return site
    detailed = _DetailedSite(site)
    detailed.caller = caller.f_code, caller.f_lasti
    return detailed


@lru_cache(maxsize=4096)
def _is_users_file(path: str) -> bool:
    return not (is_installed_file(path) or path.startswith(_NOT_THE_USERS))


def line_of(site: Site) -> int:
    """Return the line number of a site."""
    code, offset = site
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return line or code.co_firstlineno


def describe_site(site: Site) -> str:
    """Format a site as ``file:line``. Inside an installed package, the user's line comes first."""
    place = f"{site[0].co_filename}:{line_of(site)}"
    if caller := getattr(site, "caller", None):
        return f"{describe_site(caller)} (inside {_INSTALLED.sub('', place)})"
    return place


def describe_operation(label: str, site: Site | None) -> str:
    """Name an operation with its line, and quote the user's expression if the source is at hand."""
    if site is None:
        return label
    expression = _expression_at(getattr(site, "caller", None) or site)
    described = f"{getattr(site, 'operation', None) or label} at {describe_site(site)}"
    return f"{described}, in `{expression}`" if expression else described


def _expression_at(site: Site) -> str:
    code, offset = site
    line, last, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None))
    if line is None or line != last:
        return ""
    source = linecache.getline(code.co_filename, line).encode()  # The columns count bytes.
    return source[start:end].decode(errors="replace").strip()


_diverted: ContextVar[list[Any] | None] = ContextVar("diverted", default=None)


@contextmanager
def diverted_warnings() -> Iterator[list[Any]]:
    """Collect the arguments of this thread's calls of ``warn``, to issue them somewhere else."""
    found: list[Any] = []
    token = _diverted.set(found)
    try:
        yield found
    finally:
        _diverted.reset(token)


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning at the user's line, even if it is a solver of SciPy's that called npgrad."""
    if (diverted := _diverted.get()) is not None:
        diverted.append((message, category))
        return
    frame, depth = sys._getframe(), 1
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(LIBRARY_FOLDERS)
        or str(frame.f_globals.get("__name__")).startswith("scipy.")
    ):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)


def describe_type(data: object) -> str:
    """Format an array's type as ``float64[2, 3]``."""
    dtype = getattr(data, "dtype", None) or np.result_type(data)  # type: ignore[arg-type]
    return f"{dtype}{list(getattr(data, 'shape', ()))}"


def function_name(func: object) -> str:
    """Return the name by which a user knows a function, such as ``np.linalg.inv``."""
    name = getattr(func, "__name__", None) or type(func).__name__
    module = getattr(func, "__module__", None) or ""
    if module.partition(".")[0] == "numpy":
        return f"np{module.removeprefix('numpy')}.{name}"
    if isinstance(func, np.ufunc) and getattr(sys.modules.get("scipy.special"), name, 0) is func:
        return f"scipy.special.{name}"
    return str(name).removeprefix("function ")  # f2py names its routines "function <name>".

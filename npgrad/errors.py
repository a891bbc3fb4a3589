"""The exceptions and warnings that npgrad raises, and where in the user's code they point."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

import numpy as np

LIBRARY_FOLDERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep)

# A code object and a bytecode offset: far cheaper to take than a line number.
Site = tuple[CodeType, int]


class NonDifferentiableError(TypeError):
    """There is no derivative rule for this operation or argument."""


class GradientLostError(TypeError):
    """A value that is being differentiated was about to leave the tape."""


class GradientWarning(RuntimeWarning):
    """The derivative is not finite, or cannot be trusted at this point."""


def user_site(skip: int = 1) -> Site:
    """The innermost place on the stack outside npgrad and NumPy."""
    frame = sys._getframe(skip)
    while (code := frame.f_code).co_filename.startswith(LIBRARY_FOLDERS) and frame.f_back:
        frame = frame.f_back
    return code, frame.f_lasti


def describe_site(site: Site) -> str:
    """Format a site as ``file:line``."""
    code, offset = site
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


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
    """Issue a warning that is attributed to the user's call."""
    if (diverted := _diverted.get()) is not None:
        diverted.append((message, category))
        return
    frame, depth = sys._getframe(), 1
    while frame.f_code.co_filename.startswith(LIBRARY_FOLDERS) and frame.f_back is not None:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)


def describe_type(data: object) -> str:
    """Format an array's type as ``float64[2, 3]``."""
    dtype = getattr(data, "dtype", None) or np.result_type(data)  # type: ignore[arg-type]
    return f"{dtype}{list(getattr(data, 'shape', ()))}"


def function_name(func: object) -> str:
    """The name by which a user knows a function, such as ``np.linalg.inv``."""
    name = getattr(func, "__name__", None) or type(func).__name__
    module = getattr(func, "__module__", None) or ""
    if module.partition(".")[0] == "numpy":
        return f"np{module.removeprefix('numpy')}.{name}"
    if isinstance(func, np.ufunc) and getattr(sys.modules.get("scipy.special"), name, 0) is func:
        return f"scipy.special.{name}"
    return str(name).removeprefix("function ")  # As f2py names its routines.

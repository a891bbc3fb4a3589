"""Words the advice, with a line of code to run, for giving a function a derivative rule."""

from __future__ import annotations

import inspect
import operator
import sys
from contextlib import suppress
from typing import Any

from npgrad.errors import LIBRARY_FOLDERS


def _finds(module: str, name: str, f: Any) -> bool:
    with suppress(AttributeError):
        found = operator.attrgetter(name)(sys.modules.get(module))
        return getattr(found, "__func__", found) is f
    return False


def _place_of(f: Any) -> tuple[str, str] | None:
    """Return a module that has this function, and the dotted name that it has there."""
    if inspect.isbuiltin(f) and not isinstance(f.__self__, type(sys) | type | None):
        f = getattr(type(f.__self__), f.__name__, f)  # A method, for all objects of its class.
    module = getattr(getattr(f, "__objclass__", f), "__module__", None)
    name = getattr(f, "__qualname__", None)
    if isinstance(module, str) and isinstance(name, str) and _finds(module, name, f):
        return module, name
    # Ufuncs, f2py's routines and ctypes' functions do not say where they are.
    places = [
        (module, name)
        for module, namespace in list(sys.modules.items())
        for name, value in list(getattr(namespace, "__dict__", {}).items())
        if value is f and name.isidentifier() and all(map(str.isidentifier, module.split(".")))
    ]
    return min(
        places, key=lambda place: ("._" in f".{place[0]}.{place[1]}", len(place[0])), default=None
    )


def _place_of_caller() -> tuple[str, str] | None:
    """Return where the innermost function outside npgrad is, of those that a module names."""
    frame: Any = sys._getframe()
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_qualname
        if not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS) and name.isidentifier():
            if inspect.isfunction(frame.f_globals.get(name)) and module in sys.modules:
                return module, name
        frame = frame.f_back
    return None


def how_to_give_a_rule(f: Any = None) -> str:
    """Return the advice for ``f``. For a class or ``None``, advise on the calling function."""
    place = None if f is None or isinstance(f, type) else _place_of(f)
    subject = "it" if place else "the function around it"
    place = place or _place_of_caller()
    if place is None:
        return "Call it from a function of numbers, and wrap that with npgrad.primitive."
    module, name = place
    line = f"import {module}; npgrad.primitive({module}.{name}).defvjp_numeric().register()"
    return (
        f"To differentiate {subject} by finite differences, run this line first:\n    {line}\n"
        "For exact derivatives, write .defvjp(...) in place of .defvjp_numeric()."
    )

"""The registry of the built-in and NumPy functions that the translator implements itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    Result,
    Symbol,
)

Keywords = Mapping[str, Symbol]
Handler = Callable[..., Result | None]  # Returns ``None`` to decline a call.
HANDLERS: dict[Any, Handler] = {}


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    """Register a handler, which takes the translation and then the arguments of the call."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def attempt(
    handler: Handler, t: Translation, args: Sequence[Any], keywords: Keywords
) -> Result | None:
    """Call a handler, or return ``None`` if the arguments do not fit its signature."""
    try:
        _signature(handler).bind(t, *args, **keywords)
    except TypeError:
        return None
    return handler(t, *args, **keywords)


_signature = functools.cache(inspect.signature)

"""The guards on every way in which the contents of an ``Array`` can reach other code."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.storage import link_of
from npgrad.core.tape import in_transform
from npgrad.core.values import Value, as_plain, is_array, is_differentiated, live_nodes, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import GradientLostError, describe_type

TEXT = "was turned into text"


def observe(x: Any, how: str) -> Any:
    """Return the plain data of ``x``, for a use without a derivative, such as a branch or text."""
    _tell_levels(x, how)
    return as_plain(x)


def _tell_levels(x: Any, how: str) -> None:
    for node in live_nodes(x):
        node.level.escape(x, how)


def guard_exit(x: Any, how: str, remedy: str = "") -> Any:
    """Return the raw data of ``x`` for a use that would drop a gradient, or raise if it has one.

    ``how`` completes the sentence "a value that is being differentiated ...".
    """
    if not is_differentiated(x):
        _tell_levels(x, how)
        return raw(x)
    way_off = "npgrad.stop_gradient(x)" if in_transform(x) else "x.item(), x.numpy() or x.detach()"
    error = GradientLostError(
        f"a {describe_type(raw(x))} value that is being differentiated {how}, which drops its "
        f"gradient.\n{remedy + ' ' if remedy else ''}If the value is a constant, use {way_off}."
    )
    raise remember(error)


def refuse_loss(x: Any, how: str, remedy: str = "") -> Any:
    """Return the plain data of ``x`` on the CPU, or raise if it has a gradient to lose."""
    guard_exit(x, how, remedy)
    return as_plain(x)


def remember(error: Exception) -> Exception:
    """Have the running call raise an error again at its end, in case the user's code catches it."""
    if context.capture is not None and context.capture.refusal is None:
        context.capture.refusal = error
    return error


def share_memory(x: Value, how: str, remedy: str = "") -> Any:
    """Return the memory of ``x`` for code that may keep it and write to it, with a guard."""
    data = guard_exit(x, how, remedy)
    if is_array(data):
        storage = link_of(x).storage
        storage.allow_plain_alias()
        storage.is_exported = True
    return data


def share_on_host(x: Value, how: str, remedy: str = "") -> Any:
    """Share the memory of ``x`` as an ndarray.

    From a GPU it is a copy, which is read-only because a write to it would be lost.
    """
    if device_of(x._raw) is CPU:
        return share_memory(x, how, remedy)
    copy = np.asarray(refuse_loss(x, how, remedy))
    copy.flags.writeable = False
    return copy

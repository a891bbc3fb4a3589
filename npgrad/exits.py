"""The guards on every way in which the contents of an ``Array`` can reach other code."""

from __future__ import annotations

from typing import Any

from npgrad.device import CPU, device_of
from npgrad.errors import GradientLostError, describe_type
from npgrad.tape import in_transform, state
from npgrad.values import Value, is_array, is_differentiated, link_of, live_nodes, raw

TEXT = "was turned into text"


def observe(x: Any, how: str) -> Any:
    """The data of ``x``, for a use that has no derivative: a branch, a size, some text."""
    for node in live_nodes(x):
        node.level.escape(x, node, how)
    return raw(x)


def refuse_loss(x: Any, how: str, remedy: str = "") -> Any:
    """The data of ``x``, for a use that would drop its gradient if it had one."""
    if not is_differentiated(x):
        return observe(x, how)
    way_off = "npgrad.stop_gradient(x)" if in_transform(x) else "x.item(), x.numpy() or x.detach()"
    error = GradientLostError(
        f"a {describe_type(raw(x))} value that is being differentiated {how}, which drops its "
        f"gradient.\n{remedy + ' ' if remedy else ''}If the value is a constant, use {way_off}."
    )
    raise remember(error)


def remember(error: Exception) -> Exception:
    """Have the running call raise a refusal again at its end, if the user's code swallows it."""
    if state.capture is not None and state.capture.refusal is None:
        state.capture.refusal = error
    return error


def lend(x: Value, how: str, remedy: str = "") -> Any:
    """The host memory of ``x``, for code that may keep it and write to it."""
    data = refuse_loss(x, how, remedy)
    if device_of(data) is not CPU:
        raise TypeError(
            f"an array on {device_of(data).name!r} {how}. Bring it to the host with .to('cpu')."
        )
    if is_array(data):
        storage = link_of(x).storage
        storage.expose()
        storage.lent = True
    return data

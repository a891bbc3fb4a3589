"""The ``backward()`` style: arrays that require a gradient, and how it reaches them."""

from __future__ import annotations

import threading
from contextlib import ContextDecorator
from typing import Any

import numpy as np

from npgrad.autodiff.backward import Seed, backpropagate
from npgrad.autodiff.cotangents import as_cotangent, conjugate
from npgrad.core.context import context, mark_as_array
from npgrad.core.operands import as_array
from npgrad.core.storage import Role, link_of
from npgrad.core.tape import AMBIENT, Leaf, Node, in_transform, node_on, recording
from npgrad.core.values import Value, is_array, nodes_of, wrap
from npgrad.errors import NonDifferentiableError, describe_type
from npgrad.memory.indexing import detached_view, is_view


def as_value(
    obj: Any,
    dtype: Any = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Any:
    """What ``npgrad.asarray`` does."""
    fresh = isinstance(obj, list | tuple | int | float | complex | np.generic)
    source = x = as_array(obj)
    if not isinstance(x, Value):
        source = x = wrap(x)
        if not fresh:
            link_of(x).storage.has_plain_alias = True
    if not is_array(x._raw):
        x = np.copy(x)
    if dtype is None and requires_grad and x.dtype.kind not in "fc":
        dtype = np.float64
    x = x.to(device, dtype)
    if copy is False and (x is not source or fresh):
        raise ValueError("asarray(copy=False) was asked for an array that needs a copy")
    if copy and x is source:
        x = x.copy("K")
    if not isinstance(x, Value):  # Inside a transform, a conversion to integers is plain.
        x = wrap(x)
    if requires_grad and not node_on(AMBIENT, x) and not in_transform(x):
        if x is obj:
            x = _share_memory(x)
        set_requires_grad(x, True)
    mark_as_array(x, True)
    return x


def _share_memory(x: Value) -> Value:
    """A new root on the memory of ``x``. Each of the two must expect writes by the other."""
    link_of(x).storage.allow_plain_alias()
    twin: Value = wrap(x._raw, nodes_of(x))
    link_of(twin).storage.has_plain_alias = True
    return twin


class _NoGrad(ContextDecorator, threading.local):
    """It can be entered again, and by several threads."""

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(context.recording)
        context.recording = False

    def __exit__(self, *exception: object) -> None:
        context.recording = self._before.pop()


def no_grad() -> _NoGrad:
    """Stop recording for ``backward()`` in this thread. Transforms ignore it."""
    return _NoGrad()


def _leaf(x: Value) -> Leaf | None:
    node = node_on(AMBIENT, x)
    return node if isinstance(node, Leaf) else None


def is_leaf(x: Any) -> bool:
    """Whether ``backward()`` fills the ``.grad`` of this object."""
    return isinstance(x, Value) and _leaf(x) is not None


def role_of(x: Any) -> Role | None:
    """``"parameter"`` if it is a leaf or has been one; ``"proxy"`` if it stands for one."""
    return x._link.role if isinstance(x, Value) and x._link is not None else None


def is_frozen(x: Any) -> bool:
    return role_of(x) == "parameter" and not is_leaf(x)


def in_place_of_parameter(x: Any) -> Any:
    """A tracked value, a gradient or plain data, as what a module takes for a parameter."""
    if role_of(x) is None:
        x = as_value(x)
        link_of(x).role = "proxy"
    return x


def relocate(x: Any, device: str | None, dtype: Any) -> None:
    """``x.to(device, dtype)`` in place, with its gradient. Its old views are left behind."""
    leaf, role = _leaf(x), role_of(x)
    old: Any = detached_view(x)
    new = old.to(device, dtype)
    if new is not old:
        x.__class__, x._raw, x._nodes, x._link = type(new), new._raw, (), None
        link_of(x).role = role
        if leaf is not None:
            set_requires_grad(x, True)
            set_grad(x, leaf.grad)


def requires_grad(x: Value) -> bool:
    """Whether ``backward()`` follows this array."""
    return node_on(AMBIENT, x) is not None


def set_requires_grad(x: Any, wanted: bool) -> None:
    if wanted == requires_grad(x):
        return
    if wanted and x.dtype.kind not in "fc":
        raise NonDifferentiableError(f"an array of dtype {x.dtype} cannot require a gradient")
    if not wanted and _leaf(x) is None:
        raise RuntimeError("only an input can stop requiring a gradient; use x.detach()")
    if is_view(x) or (x._link is not None and x._link.detached):
        x._link = _share_memory(x)._link
    others = [node for node in nodes_of(x) if node.level is not AMBIENT]
    x._nodes = tuple(sorted(others + [Leaf(x._raw)] * wanted, key=lambda node: node.level.rank))
    if x._link is not None:
        x._link.storage.nodes = x._nodes
        x._link.storage.version += 1
    link_of(x).role = "parameter"


def get_grad(x: Value) -> Any:
    """The gradient that ``backward()`` has accumulated; ``None`` except on inputs."""
    leaf = _leaf(x)
    return None if leaf is None else leaf.grad


def set_grad(x: Any, grad: Any) -> None:
    leaf = _leaf(x)
    if leaf is not None:
        if grad is not None and np.shape(grad) != x.shape:
            raise ValueError(f"a gradient of shape {np.shape(grad)} does not fit shape {x.shape}")
        leaf.grad = grad if grad is None else as_value(grad, x.dtype, device=x.device).detach()
    elif grad is not None:
        raise RuntimeError("only an array made with requires_grad=True has a .grad to set")


def deep_copy(x: Any) -> Any:
    """A copy of an input is an input of its own; any other copy stays on the tape."""
    if _leaf(x) is not None:
        return as_value(detached_view(x), copy=True, requires_grad=True)
    twin = x.copy("K")
    if role_of(x):
        link_of(twin).role = role_of(x)
    return twin


def backward(y: Any, gradient: Any, retain_graph: bool) -> None:
    node = node_on(AMBIENT, y)
    if node is None:
        raise RuntimeError(
            "backward() was called on a value that depends on no array with requires_grad=True, "
            "or that was computed under no_grad()"
        )
    if gradient is None:
        if y.size != 1 or y.dtype.kind == "c":
            raise ValueError(
                f"backward() needs a real scalar, but this is {describe_type(y)}. Reduce it first, "
                "as in y.sum().backward(), or pass the gradient of your loss in it."
            )
        gradient = np.ones(y.shape)
    visited: list[Node] = []
    context.counts.backward_calls += 1
    with recording(False):
        if context.capture is not None:
            context.capture.warn_of_ties(AMBIENT, [y])
        seed = conjugate(as_cotangent(gradient, y, "the gradient given to backward()"))
        for leaf, g in backpropagate([Seed(node, seed)], visited=visited).items():
            assert isinstance(leaf, Leaf)
            g = conjugate(g)
            g = g if leaf.grad is None else leaf.grad + g
            total: Any = g if isinstance(g, Value) else wrap(g)
            leaf.grad = total if is_array(total._raw) else np.copy(total)
    if not retain_graph:
        for node in visited:
            node.release()

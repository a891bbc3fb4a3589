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
    """Carry out ``npgrad.asarray``."""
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
    """Return a new ``Array`` on the memory of ``x``. Each expects writes by the other."""
    link_of(x).storage.allow_plain_alias()
    clone: Value = wrap(x._raw, nodes_of(x))
    link_of(clone).storage.has_plain_alias = True
    return clone


class _NoGrad(ContextDecorator, threading.local):
    """The context manager of ``no_grad``. It is reentrant, and several threads can share it."""

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(context.recording)
        context.recording = False

    def __exit__(self, *exception: object) -> None:
        context.recording = self._before.pop()


def no_grad() -> _NoGrad:
    """Return a context manager in which operations are not recorded for ``backward()``.

    Use it to update parameters in place, or to evaluate a model without the cost of recording. It
    applies to the current thread, and also works as a decorator. Transforms such as `npgrad.grad`
    ignore it.

    Returns
    -------
    context manager
        Results that are computed inside it do not require a gradient.

    See Also
    --------
    npgrad.stop_gradient : Treat one value as a constant, also inside a transform.

    Examples
    --------
    >>> import npgrad
    >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
    >>> (w**2).sum().backward()
    >>> with npgrad.no_grad():
    ...     w -= 0.25 * w.grad
    >>> w
    Array([0.5, 1. ], requires_grad=True)
    """
    return _NoGrad()


def _leaf(x: Value) -> Leaf | None:
    node = node_on(AMBIENT, x)
    return node if isinstance(node, Leaf) else None


def is_leaf(x: Any) -> bool:
    """Return whether ``backward()`` fills the ``.grad`` of this object."""
    return isinstance(x, Value) and _leaf(x) is not None


def role_of(x: Any) -> Role | None:
    """Return the role of a value in a module (see ``Role``), or ``None`` if it has none."""
    return x._link.role if isinstance(x, Value) and x._link is not None else None


def is_frozen(x: Any) -> bool:
    return role_of(x) == "parameter" and not is_leaf(x)


def in_place_of_parameter(x: Any) -> Any:
    """Return a tracked value, a gradient or plain data as an ``Array`` that a module accepts."""
    if role_of(x) is None:
        x = as_value(x)
        link_of(x).role = "proxy"
    return x


def relocate(x: Any, device: str | None, dtype: Any) -> None:
    """Move or cast ``x`` and its gradient in place. Existing views keep the old memory."""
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
    """Whether ``backward()`` computes gradients for this array or through it.

    Set it to freeze or unfreeze a parameter. Values inside a transform lack this attribute.

    Examples
    --------
    >>> import npgrad
    >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
    >>> (2 * w).requires_grad
    True
    >>> w.requires_grad = False
    >>> (2 * w).requires_grad
    False
    """
    return node_on(AMBIENT, x) is not None


def set_requires_grad(x: Any, wanted: bool) -> None:
    if wanted == requires_grad(x):
        return
    if wanted and x.dtype.kind not in "fc":
        raise NonDifferentiableError(
            f"an array of dtype {x.dtype} cannot require a gradient. Use .astype(float) first."
        )
    if not wanted and _leaf(x) is None:
        raise RuntimeError(
            "only an input can stop requiring a gradient, but this array was computed from one. "
            "Use x.detach() for an array without a gradient."
        )
    if is_view(x) or (x._link is not None and x._link.detached):
        x._link = _share_memory(x)._link
    others = [node for node in nodes_of(x) if node.level is not AMBIENT]
    x._nodes = tuple(sorted(others + [Leaf(x._raw)] * wanted, key=lambda node: node.level.rank))
    if x._link is not None:
        x._link.storage.nodes = x._nodes
        x._link.storage.version += 1
    link_of(x).role = "parameter"


def get_grad(x: Value) -> Any:
    """The gradient that calls of ``backward()`` have added up for this array, or ``None``.

    Only arrays that were made with ``requires_grad=True`` get one. Set it to ``None`` to start a
    new sum. Values inside a transform lack this attribute.

    Examples
    --------
    >>> import npgrad
    >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
    >>> (w**2).sum().backward()
    >>> w.grad
    Array([2., 4.])
    """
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
    """Copy an ``Array``. The copy of a parameter is a new parameter. Any other stays tracked."""
    if _leaf(x) is not None:
        return as_value(detached_view(x), copy=True, requires_grad=True)
    clone = x.copy("K")
    if role_of(x):
        link_of(clone).role = role_of(x)
    return clone


def backward(y: Any, gradient: Any, retain_graph: bool) -> None:
    node = node_on(AMBIENT, y)
    if node is None:
        raise RuntimeError(
            "backward() was called on a value that depends on no array with requires_grad=True, "
            "or that was computed under no_grad(). Make the parameters with "
            "npgrad.asarray(..., requires_grad=True) before computing the loss."
        )
    if gradient is None:
        if y.size != 1 or y.dtype.kind == "c":
            raise ValueError(
                f"backward() needs a real scalar, but this is {describe_type(y)}. Reduce it first, "
                "as in y.sum().backward(), or pass the gradient of your loss with respect to it."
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

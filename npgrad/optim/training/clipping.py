"""Limits on the size of gradients, applied in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.backward_style import is_leaf, no_grad, role_of
from npgrad.core.pytree import flatten
from npgrad.dispatch import to_host
from npgrad.optim.training.optimizer import as_nest, at_least_zero, like, require


def _gradients(parameters: Any) -> list[Any]:
    """The ``.grad`` of parameters, or else the arrays themselves."""
    leaves = list({id(x): x for x in flatten(as_nest(parameters))[0] if x is not None}.values())
    if "parameter" in map(role_of, leaves):
        return [x.grad for x in leaves if is_leaf(x) and x.grad is not None]
    for x in leaves:
        if not hasattr(x, "shape") or not hasattr(x, "__setitem__"):
            raise TypeError(f"gradients are clipped in place, but one is a {type(x).__name__}")
    return leaves


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Any:
    """Scale gradients so that their joint norm is at most ``max_norm``. Returns what it was.

    Args:
        parameters: Arrays whose ``.grad`` is meant, or a nest of gradients.
    """
    at_least_zero(max_norm=max_norm)
    require(norm_type > 0, "norm_type", norm_type, "above 0")
    gradients = [g for g in _gradients(parameters) if g.size]
    with no_grad():
        norms = [np.linalg.norm(g.ravel(), norm_type) for g in gradients]
        if len({g.device for g in gradients}) > 1:
            norms = list(map(to_host, norms))
        total = np.linalg.norm(np.stack(norms), norm_type) if norms else np.float64(0)
        scale = np.minimum(max_norm / (total + 1e-6), 1.0)
        for g in gradients:
            g *= like(g, scale)
    return total


def clip_grad_value_(parameters: Any, clip_value: float) -> None:
    """Limit each element of the gradients to ``±clip_value``. See ``clip_grad_norm_``."""
    at_least_zero(clip_value=clip_value)
    with no_grad():
        for g in _gradients(parameters):
            for part in (g.real, g.imag) if g.dtype.kind == "c" else (g,):
                part[...] = np.clip(part, -clip_value, clip_value)

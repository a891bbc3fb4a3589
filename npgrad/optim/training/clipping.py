"""Gradient clipping, which limits the size of gradients in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.backward_style import is_leaf, no_grad, role_of
from npgrad.core.pytree import flatten
from npgrad.dispatch import to_host
from npgrad.optim.training.optimizer import as_pytree, at_least_zero, cast_like, require


def _gradients(parameters: Any) -> list[Any]:
    """Return the ``.grad`` of each parameter, or the arrays themselves if they are gradients."""
    leaves = list({id(x): x for x in flatten(as_pytree(parameters))[0] if x is not None}.values())
    if "parameter" in map(role_of, leaves):
        return [x.grad for x in leaves if is_leaf(x) and x.grad is not None]
    for x in leaves:
        if not hasattr(x, "shape") or not hasattr(x, "__setitem__"):
            raise TypeError(
                f"gradients are clipped in place, but one is a {type(x).__name__}. Make it an "
                "array, as with np.array(1.0)."
            )
    return leaves


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Any:
    """Scale gradients in place so that their joint norm is at most `max_norm`.

    The norm is that of all the gradients, taken as one vector. They are all multiplied by
    ``min(1, max_norm / (norm + 1e-6))``, which keeps their direction. Call this before an
    optimiser's step, so that one very large gradient cannot throw the parameters far off.

    Parameters
    ----------
    parameters : array, nested containers of arrays, or npgrad.nn.Module
        Either parameters, such as ``model.parameters()``, whose ``.grad`` is clipped, or the
        gradients themselves, as `npgrad.grad` returns them. An entry that is None is skipped.
    max_norm : float
        The largest norm to allow.
    norm_type : float, default 2.0
        The order of the norm, which is above 0. ``np.inf`` takes the largest absolute value.

    Returns
    -------
    scalar
        The joint norm before clipping.

    See Also
    --------
    clip_grad_value_ : Limit each element separately.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> grads = {"a": np.array([3.0]), "b": np.array([4.0])}
    >>> print(npgrad.optim.clip_grad_norm_(grads, max_norm=1.0))
    5.0
    >>> print(grads["a"].round(3), grads["b"].round(3))
    [0.6] [0.8]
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
            g *= cast_like(g, scale)
    return total


def clip_grad_value_(parameters: Any, clip_value: float) -> None:
    """Limit each element of the gradients to ``[-clip_value, clip_value]``, in place.

    The real and the imaginary part of a complex gradient are limited separately.

    Parameters
    ----------
    parameters : array, nested containers of arrays, or npgrad.nn.Module
        Either parameters, such as ``model.parameters()``, whose ``.grad`` is clipped, or the
        gradients themselves, as `npgrad.grad` returns them. An entry that is None is skipped.
    clip_value : float
        The largest absolute value to allow.

    See Also
    --------
    clip_grad_norm_ : Limit the joint norm, which keeps the direction.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> grads = [np.array([-3.0, 0.5, 2.0])]
    >>> npgrad.optim.clip_grad_value_(grads, 1.0)
    >>> print(grads[0])
    [-1.   0.5  1. ]
    """
    at_least_zero(clip_value=clip_value)
    with no_grad():
        for g in _gradients(parameters):
            for part in (g.real, g.imag) if g.dtype.kind == "c" else (g,):
                part[...] = np.clip(part, -clip_value, clip_value)

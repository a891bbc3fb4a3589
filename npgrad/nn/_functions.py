"""Activations and losses, written to avoid overflow and to stay accurate in the tails."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.structures import ALONG_AXIS
from npgrad.dispatch import Op
from npgrad.memory.index_checks import lies_within
from npgrad.transforms.gradients import stop_gradient


def as_floats(x: Any) -> Any:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def sigmoid(x: Any) -> Any:
    """Compute the logistic function, ``1 / (1 + exp(-x))``, without overflow.

    Parameters
    ----------
    x : array_like
        The input.

    Returns
    -------
    array
        Values between 0 and 1, with the shape of `x`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.nn.sigmoid(np.array([-1000.0, 0.0, 2.0])).round(3))
    [0.    0.5   0.881]
    """
    x = as_floats(x)
    positive = x >= 0
    small = np.exp(np.where(positive, -x, x))  # Not -abs(x), whose derivative at 0 is 0.
    return np.where(positive, 1, small) / (1 + small)


def softplus(x: Any) -> Any:
    """Compute ``log(1 + exp(x))``, a smooth version of ``maximum(x, 0)``, without overflow.

    Parameters
    ----------
    x : array_like
        The input.

    Returns
    -------
    array
        Values of at least 0, with the shape of `x`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.nn.softplus(np.array([-1000.0, 0.0, 2.0])).round(3))
    [0.    0.693 2.127]
    """
    return np.logaddexp(0, as_floats(x))


def _balance(g: Any, out: Any, axis: int) -> Any:
    """Recompute the cotangent of the largest logit as minus the sum of the others.

    The cotangents of a softmax's logits add up to 0. Computed directly, that of a dominant logit is
    lost to cancellation.
    """
    top = out == 0
    dominant = top & (top.astype(g.dtype).sum(axis=axis, keepdims=True) == 1)
    return np.where(dominant, -np.where(dominant, 0, g).sum(axis=axis, keepdims=True), g)


_balanced = Op(
    "balanced_logits",
    lambda x, *, axis: x,
    _balance,
    label="a softmax",
    structure=ALONG_AXIS,
    converts=True,
)


def _shifted(x: Any, axis: int) -> Any:
    x = as_floats(x)
    return _balanced(x - stop_gradient(x.max(axis=axis, keepdims=True)), axis=axis)


def softmax(x: Any, axis: int = -1) -> Any:
    """Turn scores into probabilities: compute ``exp(x) / sum(exp(x))`` without overflow.

    Parameters
    ----------
    x : array_like
        The scores, also called logits.
    axis : int, default -1
        The axis along which the probabilities sum to 1.

    Returns
    -------
    array
        The probabilities, with the shape of `x`.

    See Also
    --------
    log_softmax : The logarithm of these probabilities.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.nn.softmax(np.array([1.0, 2.0, 3.0])).round(3))
    [0.09  0.245 0.665]
    """
    weights = np.exp(_shifted(x, axis))
    return weights / weights.sum(axis=axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """Compute ``log(softmax(x))``, accurately even where a probability underflows to 0.

    Parameters
    ----------
    x : array_like
        The scores, also called logits.
    axis : int, default -1
        The axis along which the probabilities sum to 1.

    Returns
    -------
    array
        The logarithms of the probabilities, with the shape of `x`.

    See Also
    --------
    softmax : The probabilities themselves.
    cross_entropy : The loss that is built on this function.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.nn.log_softmax(np.array([0.0, 1000.0])))
    [-1000.     0.]
    """
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def _class_axis(logits: tuple[int, ...], target: tuple[int, ...]) -> int:
    """Infer the class axis from the shapes: images have it second, and sequences have it last."""
    second, last = target == logits[:1] + logits[2:], target == logits[:-1]
    if len(logits) > 2 and (target == logits or (second and last)):
        raise ValueError(
            f"cross_entropy cannot tell which axis of logits of shape {logits} holds the classes. "
            "Pass it as axis=."
        )
    return 1 if len(logits) > 2 and second else -1


def cross_entropy(
    logits: Any, target: Any, *, axis: int | None = None, reduction: str = "mean"
) -> Any:
    """Compute the cross-entropy loss of a classifier from its scores.

    The loss of one example is the negative log-likelihood of its target under
    ``softmax(logits)``.

    Parameters
    ----------
    logits : array_like
        The unnormalised score of each class, typically with shape ``(examples, classes)``.
    target : array_like
        Either integer labels from 0 to ``classes - 1``, with the shape of `logits` without the
        class axis, or the probability of each class, with the shape of `logits`.
    axis : int, optional
        The axis of `logits` that holds the classes. By default it is the second or the last,
        whichever fits the shape of the labels. With more than two dimensions, it has to be given
        if both fit or if the target holds probabilities.
    reduction : {'mean', 'sum', 'none'}, default 'mean'
        Whether to return the mean loss, the total loss, or the loss of each example.

    Returns
    -------
    scalar or array
        The loss. With ``reduction='none'`` it has the shape of `logits` without the class axis.

    Raises
    ------
    IndexError
        If a label is out of range.
    ValueError
        If the target does not fit the logits, or the class axis is ambiguous.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> logits = np.array([[2.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
    >>> print(npgrad.nn.cross_entropy(logits, [0, 2], reduction="none").round(3))
    [0.24  1.099]
    >>> print(npgrad.nn.cross_entropy(logits, [0, 2]).round(3))
    0.669
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction has to be 'mean', 'sum' or 'none', not {reduction!r}")
    logits, target = as_floats(logits), as_array(target)
    axis = _class_axis(logits.shape, target.shape) if axis is None else axis
    logs = np.moveaxis(log_softmax(logits, axis), axis, -1)
    classes = logs.shape[-1]
    if target.shape == np.shape(logits):
        target = np.moveaxis(target, axis, -1).astype(logs.dtype, copy=False)
        terms = target * np.where((target == 0) & np.isinf(logs), 0, logs)
    elif target.shape != logs.shape[:-1] or target.dtype.kind not in "iu":
        raise ValueError(
            f"the target has to be integer labels of shape {logs.shape[:-1]} or probabilities of "
            f"shape {np.shape(logits)}, not {target.dtype} of shape {target.shape}"
        )
    elif lies_within(target, 0, classes):
        terms = np.where(target[..., None] == np.arange(classes), logs, 0)
    else:
        raise IndexError(f"with {classes} classes, labels have to be from 0 to {classes - 1}")
    losses = -terms.sum(axis=-1)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def generator(rng: Any) -> Any:
    """Return the generator for an ``rng`` argument. ``None`` means NumPy's global generator."""
    return (
        np.random if rng is None else rng if hasattr(rng, "uniform") else np.random.default_rng(rng)
    )


def dropout(
    x: Any, p: float = 0.5, training: bool = True, *, rng: Any = None, mask: Any = None
) -> Any:
    """Set each element to 0 with probability `p`, and scale the others by ``1 / (1 - p)``.

    Dropout reduces overfitting during training. The scaling keeps the expected value of each
    element unchanged.

    Parameters
    ----------
    x : array_like
        The input.
    p : float, default 0.5
        The probability of dropping an element, from 0 to 1.
    training : bool, default True
        If False, nothing is dropped or scaled. In a module, pass ``self.training``.
    rng : numpy.random.Generator or int, optional
        The generator or the seed for the random choice. The default is NumPy's global generator,
        which ``np.random.seed`` seeds.
    mask : array_like of bool, optional
        The elements to keep, such as ``rng.random(x.shape) >= p``, in place of a random choice.
        Under `npgrad.jit`, pass the mask in as an argument, since compiled code cannot draw
        random numbers.

    Returns
    -------
    array
        The result, with the shape of `x`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> print(npgrad.nn.dropout(np.ones(4), 0.5, mask=[True, False, False, True]))
    [2. 0. 0. 2.]
    >>> print(npgrad.nn.dropout(np.ones(4), 0.5, training=False))
    [1. 1. 1. 1.]
    """
    if not 0 <= p <= 1:
        raise ValueError(f"p has to be between 0 and 1, not {p}")
    x = as_floats(x)
    if not training or p == 0:
        return x
    keep = generator(rng).random(x.shape) >= p if mask is None else as_array(mask)
    return np.where(np.broadcast_to(keep, x.shape), x * float(1 / (1 - p) if p < 1 else 0), 0)

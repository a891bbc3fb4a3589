"""Activations and losses that neither overflow nor lose their tails. They take any array."""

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
    """``1 / (1 + exp(-x))``."""
    x = as_floats(x)
    positive = x >= 0
    small = np.exp(np.where(positive, -x, x))  # Not abs, whose slope at 0 is 0.
    return np.where(positive, 1, small) / (1 + small)


def softplus(x: Any) -> Any:
    """``log(1 + exp(x))``."""
    return np.logaddexp(0, as_floats(x))


def _balance(g: Any, out: Any, axis: int) -> Any:
    """The slope in a dominant logit cancels. But the slopes add up to 0, so the others give it."""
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
    """``exp(x)``, scaled so that it sums to 1 along an axis."""
    weights = np.exp(_shifted(x, axis))
    return weights / weights.sum(axis=axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """``log(softmax(x))``."""
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def _class_axis(logits: tuple[int, ...], target: tuple[int, ...]) -> int:
    """Images have their classes second, and sequences last."""
    second, last = target == logits[:1] + logits[2:], target == logits[:-1]
    if len(logits) > 2 and (target == logits or (second and last)):
        raise ValueError(f"say with axis= where the classes are in logits of shape {logits}")
    return 1 if len(logits) > 2 and second else -1


def cross_entropy(
    logits: Any, target: Any, *, axis: int | None = None, reduction: str = "mean"
) -> Any:
    """The negative log-likelihood of the target under ``softmax(logits)``.

    Args:
        target: Integer labels, shaped as ``logits`` without ``axis``; or probabilities, with it.
        axis: That of the classes. By default the second or the last, whichever fits the labels.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for the loss of each example.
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
    """By default NumPy's global generator, which ``np.random.seed`` seeds."""
    return (
        np.random if rng is None else rng if hasattr(rng, "uniform") else np.random.default_rng(rng)
    )


def dropout(
    x: Any, p: float = 0.5, training: bool = True, *, rng: Any = None, mask: Any = None
) -> Any:
    """Zero each element with probability ``p``, and scale the others by ``1 / (1 - p)``.

    Args:
        rng: A generator or a seed; by default NumPy's global generator.
        mask: Which elements to keep, such as ``rng.random(x.shape) >= p``. ``jit`` needs it.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"p has to be between 0 and 1, not {p}")
    x = as_floats(x)
    if not training or p == 0:
        return x
    keep = generator(rng).random(x.shape) >= p if mask is None else as_array(mask)
    return np.where(np.broadcast_to(keep, x.shape), x * float(1 / (1 - p) if p < 1 else 0), 0)

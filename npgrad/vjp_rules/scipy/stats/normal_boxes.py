"""The probability that a centred normal vector lies in a box, and its derivatives.

The derivative in a limit is the density on that face of the box, times the conditional probability
of the face. The derivative in a covariance is the second derivative in the two limits, so it is a
sum over edges of the box.

``limits`` holds the upper limits and perhaps the lower ones. Reversed limits flip the sign.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import share, warn_if_used
from npgrad.dispatch import Op
from npgrad.vjp_rules.scipy.stats.normal_quadrature import probability


def _conditioned(cov: Any, limits: Sequence[Any], count: int) -> tuple[Any, Any]:
    """Compute density times conditional probability, with ``count`` variables at their limits.

    The result is the index sets of those variables, and an array whose first axis is for the choice
    of limits and whose last axis is for the sets.
    """
    size = cov.shape[-1]
    fixed = np.array(list(itertools.combinations(range(size), count)))
    free = np.array([np.setdiff1d(range(size), each) for each in fixed])

    def block(rows: Any, columns: Any) -> Any:
        return cov[..., rows[:, :, None], columns[:, None, :]]

    choices = itertools.product(limits, repeat=count)
    point = np.stack(
        [np.stack([x[..., fixed[:, i]] for i, x in enumerate(each)], -1) for each in choices]
    )
    is_finite = ~np.any(np.isinf(point), axis=-1)
    point = np.where(is_finite[..., None], point, 0.0)[..., None]
    inner = block(fixed, fixed)
    precision = np.linalg.inv(inner)
    scaled = precision @ point
    weight = np.exp(-np.sum(point * scaled, axis=(-2, -1)) / 2)
    weight = weight / np.sqrt((2 * np.pi) ** count * np.linalg.det(inner))
    if size > count:
        cross = block(free, fixed)
        mean, rest = (cross @ scaled)[..., 0], block(free, free) - cross @ precision @ cross.mT
        # An empty box costs no quadrature.
        moved = [np.where(is_finite[..., None], x[..., free] - mean, -np.inf) for x in limits]
        weight = weight * box(rest, *moved)
    return fixed, np.where(is_finite, weight, 0.0)


def box_derivatives(g: Any, cov: Any, limits: Sequence[Any], wants_cov: bool) -> list[Any]:
    """Return the cotangents of the symmetric ``cov`` and of the limits, which have one shape."""
    size, signs = cov.shape[-1], (1.0, -1.0)[: len(limits)]
    faces = _conditioned(cov, limits, 1)[1]
    derivatives = [sign * faces[i] for i, sign in enumerate(signs)]
    in_limits = [
        share(_times(g[..., None], derivative), ~np.isinf(x))
        for derivative, x in zip(derivatives, limits, strict=True)
    ]
    if not wants_cov:
        return [None, *in_limits]
    # Scaling a variable and its limits together changes nothing, which gives the derivative in its
    # variance.
    stretch = sum(
        np.where(np.isinf(x), 0.0, x) * s for x, s in zip(limits, derivatives, strict=True)
    )
    mixed: Any = 0.0
    if size > 1:
        pairs, edges = _conditioned(cov, limits, 2)
        edges = np.tensordot(np.outer(signs, signs).ravel(), edges, 1)
        place = np.zeros((size, size), np.intp)
        place[tuple(pairs.T)] = place[tuple(pairs.T[::-1])] = range(len(pairs))
        mixed = np.where(np.eye(size, dtype=bool), 0.0, edges[..., place])
    own = -(stretch + np.sum(cov * mixed, axis=-1)) / np.diagonal(cov, axis1=-2, axis2=-1)
    return [_times(g[..., None, None], (mixed + own[..., None] * np.eye(size)) / 2), *in_limits]


def _times(g: Any, derivative: Any) -> Any:
    reason = (
        "could not be computed to 3 digits: cov is close to singular, or an argument is NaN. Check "
        "the arguments, or add a small multiple of the identity to cov."
    )
    return warn_if_used(g * np.ones_like(derivative), np.isnan(derivative), reason) * derivative


box: Op = Op(
    "normal_box",
    probability,
    label="scipy.stats.multivariate_normal.cdf",
    joint=lambda g, cov, limits, wanted: box_derivatives(g, cov, limits, wanted[0]),
    host_only=True,
)

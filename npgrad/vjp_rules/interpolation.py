"""The rule for ``np.interp``, with respect to its points, its knots and its values."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink, share, warn_if_used
from npgrad.core.operands import as_array
from npgrad.dispatch import Op
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import composite

_UNSORTED = (
    "cannot be trusted, because xp is not increasing. Sort xp and fp first, with np.argsort(xp)."
)


class _Pieces:
    """The linear segment that each point lies on. On a knot, ``side`` chooses the segment."""

    def __init__(self, x: Any, xp: Any, side: Any) -> None:
        self.shape = xp.shape
        self.index = np.clip(np.searchsorted(xp, x, side) - 1, 0, xp.shape[0] - 2)
        start, end = read(xp, self.index), read(xp, self.index + 1)
        self.on_knot = (x == start) | (x == end)
        self.width = np.where(start == end, 1, end - start)
        self.fraction = np.where(x == end, 1, (x - start) / self.width)

    def slope(self, fp: Any) -> Any:
        return (read(fp, self.index + 1) - read(fp, self.index)) / self.width

    def spread(self, g: Any, fraction: Any) -> Any:
        """Divide each point's ``g`` between the two knots of its piece."""
        to_start = scatter_add(share(g, 1 - fraction), self.index, self.shape)
        return to_start + scatter_add(share(g, fraction), self.index + 1, self.shape)


def _interp_vjp(
    g: Any, x: Any, xp: Any, fp: Any, left: Any, right: Any, wanted: tuple[bool, ...]
) -> tuple[Any, ...]:
    above = x > xp[-1]
    below = (x < xp[0]) & ~above
    inside = ~(above | below)
    ends = [np.where(at, g, 0) if wanted[i] else None for i, at in ((3, below), (4, above))]
    g = np.where(inside, g, 0)
    if xp.shape[0] == 1:
        return None, None, np.sum(g) if wanted[2] else None, *ends
    unsorted = ~np.all(xp[1:] >= xp[:-1])
    g = warn_if_used(g, inside & unsorted, _UNSORTED)
    x = np.where(inside, x, xp[0])
    ahead = _Pieces(x, xp, "right")
    at_kink = inside & ahead.on_knot

    to_x = to_xp = to_fp = None
    if wanted[2]:
        to_fp = ahead.spread(g, kink(ahead.fraction, lambda: at_kink, x, xp))
    if wanted[0] or wanted[1]:
        # On a knot, the derivative is the mean of the two sides. At an end knot the outer side is
        # constant, or, if ``left`` or ``right`` makes a jump there, it does not count.
        first, last = x == xp[0], x == xp[-1]
        half = np.where((first & (left != fp[0])) | (last & (right != fp[-1])), 1.0, 0.5)
        sides = (
            (ahead, np.where(last | ~inside, 0, np.where(at_kink, half, 1))),
            (_Pieces(x, xp, "left"), np.where(at_kink & ~first, half, 0)),
        )
        moves = []
        for pieces, weight in sides:
            slope = kink(np.where(weight == 0, 0, pieces.slope(fp)), lambda: at_kink, x, xp, fp)
            moves.append((pieces, share(g, weight) * slope))
        if wanted[0]:
            to_x = moves[0][1] + moves[1][1]
        if wanted[1]:
            one, other = (pieces.spread(move, pieces.fraction) for pieces, move in moves)
            to_xp = -(one + other)
    return to_x, to_xp, to_fp, *ends


def _interpolate(x: Any, xp: Any, fp: Any, left: Any, right: Any) -> Any:
    # NumPy accepts a 0-d array for a real left or right, but not for a complex one.
    if fp.dtype.kind == "c":
        left, right = complex(left), complex(right)
    return np.interp(x, xp, fp, left, right)


_interp = Op("np.interp", _interpolate, joint=_interp_vjp)


def _widened(x: Any, dtype: Any) -> Any:
    return as_array(x).astype(dtype, casting="safe", copy=False)


@composite(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    fp = as_array(fp)
    fp = _widened(fp, np.complex128 if fp.dtype.kind == "c" else np.float64)
    x, xp = _widened(x, np.float64), _widened(xp, np.float64)
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    if xp.size != fp.size:
        raise ValueError("fp and xp are not of the same length")
    if not xp.size:
        if x.size:
            raise ValueError("array of sample points is empty")
        return x.astype(fp.dtype)
    if period is not None:
        if period == 0:
            raise ValueError("period must be a non-zero value")
        period = abs(period)
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = read(xp, order), read(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
        left = right = None
    left = fp[0] if left is None else _widened(left, fp.dtype).reshape(())
    right = fp[-1] if right is None else _widened(right, fp.dtype).reshape(())
    if x.ndim == 1:
        return _interp(x, xp, fp, left, right)
    values = _interp(x.ravel(), xp, fp, left, right)
    return values.reshape(x.shape) if x.ndim else values[0]

"""Error tolerances for a state and its sensitivities, each in proportion to its own size.

The user's ``atol`` has the units of the state. A sensitivity has those units divided by a
parameter's, so only the ratio of ``atol`` to the state carries over. The first axis of each array
holds the state and then the columns of the sensitivities.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

# The largest absolute tolerance, relative to an entry's size. It matches the default atol of
# solve_ivp for a state near 1.
LOOSEST = 1e-6
TAIL = 1e-4  # The relative accuracy of an entry that is negligible beside the rest of its column.
ROUNDING = 1e-13
_TINY = 1e-300


def padded(rows: Any, count: int) -> Any:
    """Append rows of zeros, for columns that have been added since."""
    missing = count - len(rows)
    return np.vstack([rows, np.zeros((missing, rows.shape[1]))]) if missing else rows


def norms(x: Any, allowed: Any) -> Any:
    """Return for each step the root mean square of ``x / allowed``, in its worst column."""
    ratios = x / allowed
    return np.sqrt(np.einsum("...i,...i", ratios, ratios).max(axis=0) / x.shape[-1])


class Tolerances(NamedTuple):
    """The user's tolerances, and what is known so far about each entry.

    Attributes
    ----------
    sizes
        The largest absolute value that each entry has had.
    noise
        The rounding error of each entry. An entry that cancels to 0 consists of nothing else.
    """

    rtol: float
    atol: Any
    sizes: Any
    noise: Any

    def seeing(self, sizes: Any) -> Tolerances:
        """Return tolerances that also cover ``sizes``, which may have more columns."""
        count = max(len(sizes), len(self.sizes))
        sizes = np.fmax(padded(sizes, count), padded(self.sizes, count))
        return Tolerances(self.rtol, self.atol, sizes, padded(self.noise, count))

    def units(self) -> Any:
        """Return a typical size of each state, which is never 0."""
        sizes = self.sizes[0]
        least = np.minimum(self.atol, LOOSEST * sizes.max())
        units = np.maximum(sizes, least)
        return np.where(units > 0, units, units.max() or 1.0)

    def allowed(self, sizes: Any, is_forced: Any) -> Any:
        """Return the tolerances for some steps, given ``sizes`` with axes (column, step, entry).

        A sensitivity that is small only for the moment need not be more accurate than its state,
        relative to their largest sizes.
        """
        following = self.sizes[:, None] * np.minimum(sizes[0] / self.units(), 1)
        return self.rtol * np.maximum(sizes, following) + self._absolute(is_forced)[:, None]

    def _absolute(self, is_forced: Any) -> Any:
        """Return the absolute tolerances. ``is_forced`` marks entries that a parameter drives."""
        sizes, units, rtol = self.sizes, self.units(), self.rtol
        loosest = np.minimum(np.maximum(self.atol, rtol), LOOSEST)
        shares = np.maximum(np.minimum(self.atol / units, loosest), max(1e-6 * rtol, ROUNDING))
        columns = (sizes / units).max(axis=1, keepdims=True) * units
        # The linear solver leaves rounding errors in entries that should be exactly 0.
        floor = np.where(is_forced, 1e-30, ROUNDING) * columns + 10 * self.noise + _TINY
        return np.maximum(shares * sizes, np.minimum(TAIL * sizes, shares * columns)) + floor

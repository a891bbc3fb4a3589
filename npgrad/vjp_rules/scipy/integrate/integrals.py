"""Integrating the derivatives of an integrand with QUADPACK, one entry at a time.

This is used for ``quad``'s weight functions, and for singularities that need QUADPACK's
extrapolation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.vjp_rules.scipy.integrate.integrands import Integrand

MAX_ROUNDS = 5
NOT_CONVERGED = (
    "is unreliable, since the integral of the integrand's derivative did not converge. Check that "
    "this integral exists, and list any singularities in points= or remove them with a change of "
    "variable"
)


class Integrals:
    """The integrals of all derivatives up to an order, each with a tolerance for its own size.

    Parameters
    ----------
    l1_tolerance
        The tolerance, relative to the integral of the absolute value.
    place
        The change of variable. It maps the integration variable to the integrand's argument, and
        also returns the derivative of that map.
    options
        Keywords for ``quad``.
    """

    def __init__(
        self,
        integrand: Integrand,
        order: int,
        limits: tuple[float, float],
        l1_tolerance: float,
        place: Callable[[float], tuple[float, float]] = lambda x: (x, 1.0),
        **options: Any,
    ) -> None:
        self._integrand, self._order, self._limits, self._l1_tolerance = (
            integrand,
            order,
            limits,
            l1_tolerance,
        )
        self._place, self._options = place, options
        self._found: dict[float, list[Any]] = {}
        self._count = 0  # The number of parameters so far. A new branch may read more.
        self.caveat = ""

    @property
    def visited(self) -> Any:
        return np.array(sorted(self._found))

    def change(self) -> Any:
        """Return a Taylor polynomial in the parameters that has the derivatives of the integral."""
        parts, count = 1 + self._integrand.is_complex, -1
        integrals: dict[Any, Any] = {}
        self._integral((1, 0, 0), {})
        while count < self._count:
            count = self._count
            for order in range(1, self._order + 1):
                for part, *index in np.ndindex(parts, *[count] * order):
                    self._integral((order, part, *sorted(index)), integrals)
        vector = self._integrand.vector()
        change = self._integrand.solve.attach(np.zeros(len(vector)), vector)[:count]
        total: Any = 0.0
        for order in range(1, self._order + 1):
            shape = parts, *[count] * order
            term = np.reshape(
                [integrals[order, i[0], *sorted(i[1:])] for i in np.ndindex(shape)], shape
            )
            for _ in range(order):
                term = term @ change
            total = total + term / math.factorial(order)
        return total

    def _entry(self, key: tuple[int, ...], z: float) -> float:
        if z not in self._found:
            x, derivative = self._place(z)
            found = self._integrand.at(np.array([x])).derivatives(self._order)
            self._found[z], self._count = (
                [derivative * y for y in found],
                max(self._count, found[0].shape[1]),
            )
        tensor = self._found[z][key[0] - 1]
        entry = float(tensor[key[1:]]) if key[-1] < tensor.shape[1] else 0.0
        return 0.0 if math.isnan(entry) and self._has_died_out(z) else entry

    def _has_died_out(self, z: float) -> bool:
        """Return whether the interval is infinite and the integrand is 0 at ``z``.

        A NaN derivative there comes from the overflow of an intermediate result.
        """
        values = self._integrand.at(np.array(self._place(z)[:1])).values()
        return bool(np.isinf(self._limits).any() and not values.any())

    def _integral(self, key: tuple[int, ...], integrals: dict[Any, float]) -> None:
        if key in integrals:
            return
        size, options = None, self._options | {"limit": 4 * self._options.get("limit", 50)}
        for _ in range(MAX_ROUNDS):
            seen: dict[float, float] = {}

            def entry(z: float, seen: dict[float, float] = seen) -> float:
                seen[z] = y = self._entry(key, z)
                return y

            # The first round has a huge tolerance, and only measures the size of the integral.
            allowed = 1e300 if size is None else max(self._l1_tolerance * size, 1e-300)
            value, error, _, *complaint = integrate.quad(
                entry, *self._limits, full_output=1, epsabs=allowed, **options
            )
            integrals[key], size = value, self._size(seen)
            allowed = 10 * max(self._l1_tolerance * size, options["epsrel"] * abs(value))
            if (not complaint and error <= allowed) or self._is_rounding(key, seen):
                return
            if complaint:
                break
        self.caveat = NOT_CONVERGED

    def _size(self, seen: dict[float, float]) -> float:
        """Estimate the integral of the absolute value, including the weight function."""
        x = np.array(sorted(seen))
        y = np.nan_to_num(np.abs([seen[each] for each in x]), posinf=0)
        size = np.diff(x) @ (np.sqrt(y[1:]) * np.sqrt(y[:-1])) or y.max() * np.diff(x).min()
        length = self._limits[1] - self._limits[0]
        weight, wvar = self._options.get("weight"), self._options.get("wvar", 0)
        if weight == "cauchy":
            return float(size / length)
        if weight in ("sin", "cos"):
            return float(min(size, y.max() / abs(wvar)) if wvar else size)
        return float(size * length ** np.sum(wvar) if weight else size)

    def _is_rounding(self, key: tuple[int, ...], seen: dict[float, float]) -> bool:
        """Return whether an entry is only rounding noise, which a tiny change in x upsets."""
        largest = sorted(seen, key=lambda x: abs(seen[x]))[-3:]
        before, (low, high) = np.array([seen[x] for x in largest]), self._limits
        # Move toward the middle, by far less than the distance to an end that may be singular.
        middle = np.median(list(seen))
        gaps = [min(abs(x - low), abs(x - high), abs(x) + 1e-300) for x in largest]
        moved = [x + np.sign(middle - x) * 1e-9 * gap for x, gap in zip(largest, gaps, strict=True)]
        after = np.array([self._entry(key, x) for x in moved])
        return bool(np.abs(after - before).sum() > 0.1 * np.abs(before).sum())

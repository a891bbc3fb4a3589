"""Analytic continuation of a hypergeometric function, by Taylor steps of its differential equation.

It is slower than a series, but has no special cases where parameters differ by integers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.special.hypergeometric.series import EPS, Estimate
from npgrad.vjp_rules.scipy.special.jets import Jet

_MAX_STEPS, _MAX_TERMS = 1000, 100
_REACH = 0.35  # The longest step, as a fraction of the distance to the nearest singular point.
_GROWTH = 4.0  # The logarithm of the largest factor by which any solution changes in a step.
_SAFETY = 30  # A factor on the error estimate, since two runs may agree by chance.


class Equation(NamedTuple):
    """The equation ``z (1 - bend z) y'' + (c - drift z) y' = product y``, with ``bend`` 0 or 1."""

    bend: int
    c: Jet
    drift: Jet
    product: Jet

    def part(self, index: Any) -> Equation:
        return Equation(self.bend, self.c[index], self.drift[index], self.product[index])


def _longest_step(equation: Equation, z: Any) -> Any:
    bend, c, drift, product = equation
    lead = z * (1 - bend * z)
    rate = np.abs((c.value - drift.value * z) / lead) + np.sqrt(np.abs(product.value / lead))
    room = np.minimum(np.abs(z), np.abs(1 - z)) if bend else np.abs(z)
    return np.minimum(_REACH * room, _GROWTH / rate)


def _advanced(equation: Equation, z: Any, step: Any, y: Jet, dy: Jet) -> tuple[Jet, Jet]:
    bend, c, drift, product = equation
    unit = step / (z * (1 - bend * z))
    first, tilt = (c - drift * z) * unit, (1 - 2 * bend * z) * unit
    second, change = product * (unit * step), drift * (unit * step)
    before, term = y, dy * step
    y, dy = before + term, term
    for n in range(_MAX_TERMS):
        ahead = second * before / (n + 1) - (first + n * tilt) * term
        before, term = term, ahead / (n + 2)
        y, dy = y + term, dy + ahead
        second = second + change + 2 * n * bend * unit * step
        if n % 4 == 3:
            rest, size = abs(ahead) + abs(before), abs(y) + abs(dy)
            if not np.any(rest.parts > EPS / 4 * size.parts):
                break
    return y, dy / step


def continued(
    equation: Equation,
    solution: Callable[[Any], Sequence[Estimate]],
    path: Sequence[Any],
    away: int,
) -> Estimate:
    """Return the solution at the end of a path of straight lines.

    ``solution`` gives the solution and its derivative near the first point of the path.

    The error estimate is the difference between two runs with different steps and starting points.
    The second starts at ``path[0] * 0.8**away``, which must be away from the rest of the path.
    """
    count, starts = len(path[0]), (path[0], path[0] * 0.8**away)
    begun = [solution(start) for start in starts]
    scale = np.concatenate([value.scale + np.zeros(count) for value, _ in begun])
    y = np.hstack([value.jet.parts for value, _ in begun])
    dy = np.hstack([(d.jet * np.exp(d.scale - value.scale)).parts for value, d in begun])
    y, dy = y.astype(path[0].dtype), dy.astype(path[0].dtype)
    z, pace = np.concatenate(starts), np.repeat([1.0, 0.87], count)
    equation, steps = equation.part(np.tile(np.arange(count), 2)), 0
    for corner in path[1:]:
        goal = np.tile(corner, 2)
        while steps < _MAX_STEPS and np.any(going := (z != goal) & np.isfinite(y[0])):
            here, rest, own = z[going], (goal - z)[going], equation.part(going)
            share = pace[going] * _longest_step(own, here) / np.abs(rest)
            z[going] = np.where(share < 1, here + share * rest, goal[going])
            state = _advanced(own, here, z[going] - here, Jet(y[:, going]), Jet(dy[:, going]))
            size = np.abs(state[0].parts).max(axis=0)
            y[:, going], dy[:, going] = ((x / size).parts for x in state)
            scale[going] += np.log(size)
            steps += 1
        y[:, z != goal] = np.nan
    one, other = Jet(y[:, :count]), Jet(y[:, count:] * np.exp(scale[count:] - scale[:count]))
    return Estimate(one, abs(one - other) * (_SAFETY / EPS) + abs(one) * steps, scale[:count])

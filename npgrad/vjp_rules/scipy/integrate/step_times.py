"""Differentiating the times of ``solve_ivp``'s own steps in the parameters.

The steps crowd around each jump of the right-hand side, wherever that is. So the largest returned
state may lie on a jump, and then has the right derivative only if the times move with the jump.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.solver_support.switches import tapes_of
from npgrad.vjp_rules.scipy.integrate.fields import Field
from npgrad.vjp_rules.scipy.integrate.steppers import Jump

# The keys are times multiplied by ``Field.sign``. ``None`` stands for a jump that does not move.
Jumps = dict[float, Jump | None]


def following_jumps(field: Field, jumps: Jumps, times: Any, changes: Any) -> Any:
    """Track the times of the steps, which keep their relative positions between jumps and ends.

    Parameters
    ----------
    times
        The times of the steps. Only the first and the last keep the derivatives that they have.
    changes
        An array that has the first derivatives of the states, with the times held fixed.
    """
    solve, plain = field.solve, field.sign * raw(times)
    places = [time for time in sorted(jumps) if plain[0] < time < plain[-1]]
    if not (places and (tapes_of(times) or any(jumps.values()))):
        return times
    by_state = np.zeros((len(places), field.size))
    by_params = np.zeros((len(places), field.params.size))
    for i, time in enumerate(places):
        if jump := jumps[time]:
            by_state[i], by_params[i, : len(jump.by_params)] = jump.by_state, jump.by_params
    before = changes[np.searchsorted(plain, places) - 1]
    delays = np.sum(by_state * before, axis=1) + by_params @ field.params.vector()
    shifts = np.concatenate([times[:1], field.sign * delays, times[-1:]])
    shifts = solve.attach(np.zeros(len(places) + 2), shifts)
    return solve.attach(raw(times), np.interp(plain, [plain[0], *places, plain[-1]], shifts))


def beside_moving_jumps(field: Field, jumps: Jumps, times: Any) -> Any:
    """Mark the two times around each moving jump, except for the first and the last time."""
    plain = field.sign * raw(times)
    after = np.searchsorted(plain, [time for time, jump in jumps.items() if jump])
    return np.isin(np.arange(len(plain)), np.clip([after - 1, after], 1, None)) & (
        plain < plain[-1]
    )

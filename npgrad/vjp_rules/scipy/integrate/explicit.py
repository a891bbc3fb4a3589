"""A stepper that uses the explicit Dormand-Prince methods, and never forms the Jacobian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from npgrad.core.attempts import attempted
from npgrad.vjp_rules.scipy.integrate.fields import Points
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme, radau
from npgrad.vjp_rules.scipy.integrate.steppers import (
    Jump,
    Solution,
    Stepper,
    Steps,
    TransposedSteps,
)


class Tableau(NamedTuple):
    """The Butcher tableau of one of SciPy's methods, including the stages of its dense output.

    Attributes
    ----------
    places
        The position of each stage in the step, from 0 to 1.
    stages, nodes, errors
        The weights of the stage derivatives in each stage, in each node of the scheme after the
        first, and in the error estimates.
    end
        The index of the stage that is evaluated at the end point of the step.
    """

    scheme: Scheme
    places: Any
    stages: Any
    nodes: Any
    errors: Any
    end: int


@cache
def order_five() -> Tableau:
    """Return the tableau of ``RK45``, whose stage positions also serve as the nodes."""
    method, stages = integrate.RK45, np.zeros((7, 7))
    stages[:6, :5], stages[6, :6] = method.A, method.B
    nodes = method.C[1:, None] ** np.arange(1, 5) @ method.P.T
    return Tableau(
        Scheme(np.array(method.C, float)), np.append(method.C, 1), stages, nodes, method.E[None], 6
    )


@cache
def order_eight() -> Tableau:
    """Return the tableau of ``DOP853``."""
    method, stages, scheme = integrate.DOP853, np.zeros((16, 16)), radau(7)
    stages[:12, :12], stages[12, :12], stages[13:] = method.A, method.B, method.A_EXTRA
    first, last, change = np.eye(16)[0], np.eye(16)[12], stages[12]
    x, nodes = scheme.nodes[1:, None], 0.0
    # The dense output of DOP853 is a nested product, whose factors are x and 1 - x in turn.
    for i, term in reversed(
        list(enumerate([change, first - change, 2 * change - first - last, *method.D]))
    ):
        nodes = (nodes + term) * (1 - x if i % 2 else x)
    errors = np.pad([method.E5, method.E3], ((0, 0), (0, 3)))
    return Tableau(
        scheme, np.concatenate([method.C, [1], method.C_EXTRA]), stages, nodes, errors, 12
    )


class Explicit(Stepper):
    """An explicit Runge-Kutta stepper. It interpolates the path and the forcing at its stages."""

    def __init__(self, tableau: Tableau, path: Path, jumps: Sequence[Jump], points: Points) -> None:
        super().__init__(path, jumps)
        self._tableau, self._after_breaks = tableau, set(path.steps_after_breaks().tolist())
        self._weights = path.scheme.weights(tableau.places)
        self._weights[tableau.places == 1] = np.eye(path.scheme.degree + 1)[-1]
        times, states = self._weights @ path.times()[..., None], self._weights @ path.states
        # A whole step lies on one branch of the callback, which is that of its last node.
        nodes = np.repeat(
            (path.scheme.degree + 1) * np.arange(1, len(path) + 1) - 1, len(self._weights)
        )
        self._products = partial(
            points.products, nodes, times.ravel(), states.reshape(len(nodes), -1)
        )
        self._uses_masks, self.nbytes = False, states.nbytes

    def solve(self, start: Any, forcing: Any, delays: Any = None, impulses: Any = None) -> Solution:
        return self._finite(partial(super().solve, start, forcing, delays, impulses))

    def pull(self, g: Any, at_end: Any) -> tuple[Any, Any, Any, Any]:
        return self._finite(partial(super().pull, g, at_end))

    def _finite(self, sweep: Callable[[], Any]) -> Any:
        """Run ``sweep``. If it is not finite, run it again with unused derivatives masked out."""
        found = None if self._uses_masks else attempted(sweep)
        if found is None or not np.isfinite(found[0].sum()):
            self._uses_masks = True
            return sweep()
        return found

    def _steps(self, forcing: Any) -> Steps:
        (count, steps, _, size), tableau = forcing.shape, self._tableau
        product, stages = self._products(count, False, self._uses_masks), len(tableau.places)
        # ``terms`` holds the initial value of each step, and then its stage derivatives.
        terms = np.empty((steps, 1 + stages, count * size))
        by_steps = forcing.transpose(1, 2, 0, 3).reshape(steps, -1, count * size)
        np.matmul(self._weights, by_steps, out=terms[:, 1:])
        weights = np.ones((steps, stages, 1 + stages))
        weights[:, :, 1:] = self.lengths[:, None, None] * tableau.stages
        # The end point of the previous step and its Jacobian product, which the next step can
        # reuse.
        last: list[Any] = [None, None]

        def step(k: int, x: Any) -> Any:
            flat, rows, first = terms[k], weights[k], stages * k
            own = flat.reshape(-1, count, size)
            own[0] = x
            own[1] += last[1] if x is last[0] and k not in self._after_breaks else product(first, x)
            for i in range(1, stages):
                z = rows[i, : i + 1].dot(flat[: i + 1]).reshape(count, size)
                own[i + 1] += (derivative := product(first + i, z))
                if i == tableau.end:
                    last[:] = z, derivative
            return last[0]

        def finish() -> tuple[Any, Any]:
            lengths = self.lengths[:, None, None]
            nodes = terms[:, :1] + (lengths * tableau.nodes) @ terms[:, 1:]
            errors = (lengths * tableau.errors) @ terms[:, 1:]
            error = errors[:, 0]
            # DOP853 combines two error estimates of lower order into one of order 8.
            if len(tableau.errors) > 1:
                error = error * np.abs(error) / (np.hypot(error, 0.1 * errors[:, 1]) + 1e-300)
            nodes = nodes.reshape(steps, -1, count, size).transpose(2, 0, 1, 3)
            return nodes, error.reshape(steps, count, size).swapaxes(0, 1)

        return step, finish

    def _transposed_steps(self, g: Any) -> TransposedSteps:
        (count, steps, _, size), tableau = g.shape, self._tableau
        product, stages = self._products(count, True, self._uses_masks), len(tableau.places)
        given = g.transpose(1, 2, 0, 3).reshape(steps, -1, count * size)
        derivatives = (self.lengths[:, None, None] * tableau.nodes.T) @ given
        totals, is_read = given.sum(axis=1), given[:, :-1].any(axis=(1, 2))

        def step(k: int, x: Any) -> Any:
            own, weights = derivatives[k], self.lengths[k] * tableau.stages.T
            pulled = np.zeros((stages, count * size))
            pulled[tableau.end] = x.ravel()
            # The last stages serve only the nodes inside the step.
            for i in reversed(range(stages if is_read[k] else tableau.end)):
                own[i] += weights[i].dot(pulled)
                pulled[i] += product(stages * k + i, own[i].reshape(count, size)).ravel()
            return (totals[k] + pulled.sum(axis=0)).reshape(count, size)

        def finish() -> Any:
            return (
                (self._weights.T @ derivatives)
                .reshape(steps, -1, count, size)
                .transpose(2, 0, 1, 3)
            )

        return step, finish

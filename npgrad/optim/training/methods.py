"""The update rules, with PyTorch's argument names, defaults and results."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.optim.training.optimizer import Optimizer, Rate, State, at_least_zero, like, require


def _average(mean: Any, x: Any, decay: float) -> Any:
    """Move a running mean towards ``x``, in place."""
    mean *= decay
    mean += (1 - decay) * x
    return mean


def _if(wanted: Any) -> float | None:
    return 0.0 if wanted else None


class SGD(Optimizer):
    """Gradient descent, with momentum if asked.

    Args:
        params: ``model.parameters()``, a ``Module``, or any nest of float arrays.
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        nesterov: Look ahead along the momentum.
        maximize: Go uphill.
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        at_least_zero(momentum=momentum)
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum, and no dampening")
        self._momentum, self._dampening, self._nesterov = (
            float(momentum),
            float(dampening),
            nesterov,
        )
        super().__init__(params, lr, weight_decay, maximize, momentum_buffer=_if(momentum))

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        if self._momentum:
            velocity = state["momentum_buffer"]
            velocity *= self._momentum
            if self._dampening:  # It spares the first gradient.
                velocity += like(g, 1 - self._dampening * (state["step"] > 1)) * g
            else:
                velocity += g
            g = g + self._momentum * velocity if self._nesterov else velocity
        return like(g, lr) * g


class Adagrad(Optimizer):
    """Steps that shrink with the root of the sum of all squared gradients. See ``SGD``."""

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        at_least_zero(
            lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps
        )
        self._lr_decay, self._eps = float(lr_decay), float(eps)
        super().__init__(params, lr, weight_decay, maximize, sum=initial_accumulator_value)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        state["sum"] += g * g
        rate = like(g, lr / (1 + (state["step"] - 1) * self._lr_decay))
        return rate * g / (np.sqrt(state["sum"]) + self._eps)


class RMSprop(Optimizer):
    """Steps scaled by the root of a running mean of squared gradients. See ``SGD``.

    Args:
        alpha: The decay of that mean.
        centered: Use the variance of the gradient in its place.
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        at_least_zero(eps=eps, momentum=momentum)
        require(0 <= alpha <= 1, "alpha", alpha, "between 0 and 1")
        self._alpha, self._eps, self._momentum = float(alpha), float(eps), float(momentum)
        extra = {"momentum_buffer": _if(momentum), "grad_avg": _if(centered)}
        super().__init__(params, lr, weight_decay, maximize, square_avg=0, **extra)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        square = _average(state["square_avg"], g * g, self._alpha)
        if "grad_avg" in state:
            square = square - _average(state["grad_avg"], g, self._alpha) ** 2
        direction = g / (np.sqrt(square) + self._eps)
        if self._momentum:
            state["momentum_buffer"] *= self._momentum
            state["momentum_buffer"] += direction
            direction = state["momentum_buffer"]
        return like(g, lr) * direction


class Adadelta(Optimizer):
    """Steps scaled by the ratio of recent steps to recent gradients. See ``SGD``."""

    def __init__(
        self,
        params: Any,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        at_least_zero(eps=eps)
        require(0 <= rho <= 1, "rho", rho, "between 0 and 1")
        self._rho, self._eps = float(rho), float(eps)
        super().__init__(params, lr, weight_decay, maximize, square_avg=0, acc_delta=0)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        square = _average(state["square_avg"], g * g, self._rho)
        delta = np.sqrt(state["acc_delta"] + self._eps) / np.sqrt(square + self._eps) * g
        _average(state["acc_delta"], delta * delta, self._rho)
        return like(g, lr) * delta


class Adam(Optimizer):
    """A running mean of the gradient, over the root of one of its square. See ``SGD``.

    Args:
        betas: The decays of the two means.
        amsgrad: Divide by the largest second mean so far.
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        at_least_zero(eps=eps)
        fits = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
        require(fits, "betas", betas, "two numbers from 0 to below 1")
        self._betas, self._eps = tuple(map(float, betas)), float(eps)
        means = {"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": _if(amsgrad)}
        super().__init__(params, lr, weight_decay, maximize, **means)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        (first, second), step = self._betas, state["step"][()]
        mean = _average(state["exp_avg"], g, first)
        square = _average(state["exp_avg_sq"], g * g, second)
        if "max_exp_avg_sq" in state:
            square = state["max_exp_avg_sq"][...] = np.maximum(state["max_exp_avg_sq"], square)
        rate, correction = like(g, lr / (1 - first**step)), like(g, 1 / np.sqrt(1 - second**step))
        return rate * mean / (np.sqrt(square) * correction + self._eps)


class AdamW(Adam):
    """``Adam``, with a weight decay that shrinks the parameters directly."""

    _decays_directly = True

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

"""The update rules of the optimisers, with PyTorch's argument names, defaults and results."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.optim.training.optimizer import (
    Optimizer,
    Rate,
    State,
    at_least_zero,
    cast_like,
    require,
)


def _average(mean: Any, x: Any, decay: float) -> Any:
    """Move a running mean towards ``x``, in place."""
    mean *= decay
    mean += (1 - decay) * x
    return mean


def _zero_if(wanted: Any) -> float | None:
    """Return the initial value of an optional state array, or ``None`` to leave the array out."""
    return 0.0 if wanted else None


class SGD(Optimizer):
    """Minimise a loss by stochastic gradient descent, optionally with momentum.

    Each step moves the parameters against the gradient, by the learning rate times its size.
    Momentum adds up recent gradients, which speeds up progress along a narrow valley and smooths
    the noise of small batches of data.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 0.001
        The learning rate, or a function that computes it from the number of steps taken so far.
    momentum : float, default 0
        The fraction of the previous velocity that each step keeps. 0.9 is a common choice.
    dampening : float, default 0
        The fraction of each gradient, except the first, that is left out of the velocity. It has
        no effect without `momentum`.
    weight_decay : float, default 0
        The strength of an L2 penalty: ``weight_decay * p`` is added to the gradient.
    nesterov : bool, default False
        Whether to use Nesterov's momentum, which looks ahead along the velocity. It needs a
        `momentum` above 0 and no `dampening`.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        g = g + weight_decay * p
        if momentum:
            v = g if t == 1 else momentum * v + (1 - dampening) * g
            g = g + momentum * v if nesterov else v
        p = p - lr * g

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.SGD(w, lr=0.1, momentum=0.5)
    >>> for _ in range(100):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [1. 2.]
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
            raise ValueError("nesterov=True needs a momentum above 0, and dampening=0")
        self._momentum, self._dampening, self._nesterov = (
            float(momentum),
            float(dampening),
            nesterov,
        )
        super().__init__(params, lr, weight_decay, maximize, momentum_buffer=_zero_if(momentum))

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        if self._momentum:
            velocity = state["momentum_buffer"]
            velocity *= self._momentum
            if self._dampening:  # As in PyTorch, the first gradient is not dampened.
                velocity += cast_like(g, 1 - self._dampening * (state["step"] > 1)) * g
            else:
                velocity += g
            g = g + self._momentum * velocity if self._nesterov else velocity
        return cast_like(g, lr) * g


class Adagrad(Optimizer):
    """Minimise a loss by Adagrad, which shrinks each element's step as its gradients add up.

    Each element's step is divided by the square root of the sum of all its squared gradients so
    far. Elements that rarely have a gradient therefore keep taking large steps, which suits
    sparse features and embeddings.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 0.01
        The learning rate, or a function that computes it from the number of steps taken so far.
    lr_decay : float, default 0
        How quickly the learning rate falls with the number of steps. 0 keeps it constant.
    weight_decay : float, default 0
        The strength of an L2 penalty: ``weight_decay * p`` is added to the gradient.
    initial_accumulator_value : float, default 0
        The value at which the sum of squared gradients starts.
    eps : float, default 1e-10
        A small number that is added to the denominator, to avoid dividing by 0.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        g = g + weight_decay * p
        s = s + g**2  # s starts at initial_accumulator_value.
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.Adagrad(w, lr=0.5)
    >>> for _ in range(100):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [1. 2.]
    """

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
        rate = cast_like(g, lr / (1 + (state["step"] - 1) * self._lr_decay))
        return rate * g / (np.sqrt(state["sum"]) + self._eps)


class RMSprop(Optimizer):
    """Minimise a loss by RMSprop, which divides each gradient by its recent root mean square.

    Every element then moves by roughly the learning rate, whatever the scale of its gradient. Old
    gradients are forgotten, so the steps do not keep shrinking during a long run.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 0.01
        The learning rate, or a function that computes it from the number of steps taken so far.
    alpha : float, default 0.99
        The decay rate of the running means, from 0 to 1. A value closer to 1 averages over more
        steps.
    eps : float, default 1e-8
        A small number that is added to the denominator, to avoid dividing by 0.
    weight_decay : float, default 0
        The strength of an L2 penalty: ``weight_decay * p`` is added to the gradient.
    momentum : float, default 0
        The fraction of the previous velocity that each step keeps.
    centered : bool, default False
        Whether to divide by the gradient's standard deviation in place of its root mean square.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        g = g + weight_decay * p
        v = alpha * v + (1 - alpha) * g**2  # v, m and b start at 0.
        m = alpha * m + (1 - alpha) * g
        b = momentum * b + g / (sqrt(v - m**2 if centered else v) + eps)
        p = p - lr * b

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.RMSprop(w, lr=0.05)
    >>> for _ in range(100):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [1. 2.]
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
        extra = {"momentum_buffer": _zero_if(momentum), "grad_avg": _zero_if(centered)}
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
        return cast_like(g, lr) * direction


class Adadelta(Optimizer):
    """Minimise a loss by Adadelta, which scales each gradient by the size of recent steps.

    Each element's gradient is multiplied by the root mean square of its recent steps, and divided
    by that of its recent gradients. The step size thus adapts by itself, and the learning rate is
    usually left at 1.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 1.0
        The learning rate, or a function that computes it from the number of steps taken so far.
    rho : float, default 0.9
        The decay rate of the running means, from 0 to 1. A value closer to 1 averages over more
        steps.
    eps : float, default 1e-6
        A small number that is added under both square roots. It sets the size of the first steps.
    weight_decay : float, default 0
        The strength of an L2 penalty: ``weight_decay * p`` is added to the gradient.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        g = g + weight_decay * p
        v = rho * v + (1 - rho) * g**2  # v and u start at 0.
        delta = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * delta**2
        p = p - lr * delta

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.Adadelta(w, eps=1e-3)
    >>> for _ in range(100):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [1. 2.]
    """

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
        return cast_like(g, lr) * delta


class Adam(Optimizer):
    """Minimise a loss by Adam, a gradient descent with momentum and adaptive step sizes.

    Adam keeps running means of each element's gradient and of its square, and divides the first
    by the square root of the second. Every element then moves by up to roughly the learning rate,
    whatever the scale of its gradient. It is the usual first choice for training a neural network.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 0.001
        The learning rate, or a function that computes it from the number of steps taken so far.
    betas : tuple of two floats, default (0.9, 0.999)
        The decay rates ``beta1`` and ``beta2`` of the running means of the gradient and of its
        square. Each is at least 0 and below 1. A value closer to 1 averages over more steps.
    eps : float, default 1e-8
        A small number that is added to the denominator, to avoid dividing by 0.
    weight_decay : float, default 0
        The strength of an L2 penalty: ``weight_decay * p`` is added to the gradient.
    amsgrad : bool, default False
        Whether to use the AMSGrad variant, which keeps the largest mean square seen so far.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    See Also
    --------
    AdamW : A variant whose weight decay shrinks the parameters directly.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        g = g + weight_decay * p
        m = beta1 * m + (1 - beta1) * g  # m and v start at 0.
        v = beta2 * v + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)  # This corrects the bias towards 0.
        v_hat = v / (1 - beta2**t)  # With amsgrad, the largest v so far is used here.
        p = p - lr * m_hat / (sqrt(v_hat) + eps)

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.Adam(w, lr=0.1)
    >>> for _ in range(200):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [1. 2.]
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
        require(fits, "betas", betas, "two numbers that are at least 0 and below 1")
        self._betas, self._eps = tuple(map(float, betas)), float(eps)
        means = {"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": _zero_if(amsgrad)}
        super().__init__(params, lr, weight_decay, maximize, **means)

    def _descent(self, g: Any, state: State, lr: Any) -> Any:
        (first, second), step = self._betas, state["step"][()]
        mean = _average(state["exp_avg"], g, first)
        square = _average(state["exp_avg_sq"], g * g, second)
        if "max_exp_avg_sq" in state:
            square = state["max_exp_avg_sq"][...] = np.maximum(state["max_exp_avg_sq"], square)
        rate, correction = (
            cast_like(g, lr / (1 - first**step)),
            cast_like(g, 1 / np.sqrt(1 - second**step)),
        )
        return rate * mean / (np.sqrt(square) * correction + self._eps)


class AdamW(Adam):
    """Minimise a loss by AdamW, which is Adam with decoupled weight decay.

    AdamW keeps running means of each element's gradient and of its square, and divides the first
    by the square root of the second. Its weight decay shrinks the parameters directly and does not
    enter those means, so all elements decay at the same rate.

    Parameters
    ----------
    params : array, nested containers of arrays, or npgrad.nn.Module
        The parameters, which `step` updates in place. They may be ``model.parameters()``, a
        module, or writeable float or complex arrays in nested tuples, lists and dicts.
    lr : float or callable, default 0.001
        The learning rate, or a function that computes it from the number of steps taken so far.
    betas : tuple of two floats, default (0.9, 0.999)
        The decay rates ``beta1`` and ``beta2`` of the running means of the gradient and of its
        square. Each is at least 0 and below 1. A value closer to 1 averages over more steps.
    eps : float, default 1e-8
        A small number that is added to the denominator, to avoid dividing by 0.
    weight_decay : float, default 0.01
        The rate of decay: each step multiplies the parameters by ``1 - lr * weight_decay``.
    amsgrad : bool, default False
        Whether to use the AMSGrad variant, which keeps the largest mean square seen so far.
    maximize : bool, default False
        Whether to maximise the objective, by negating each gradient first.

    See Also
    --------
    Adam : The variant whose weight decay is added to the gradient.

    Notes
    -----
    Step ``t = 1, 2, ...`` updates each parameter ``p`` from its gradient ``g``, element by
    element, as PyTorch's optimiser of the same name does::

        p = p * (1 - lr * weight_decay)
        m = beta1 * m + (1 - beta1) * g  # m and v start at 0.
        v = beta2 * v + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)  # This corrects the bias towards 0.
        v_hat = v / (1 - beta2**t)  # With amsgrad, the largest v so far is used here.
        p = p - lr * m_hat / (sqrt(v_hat) + eps)

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(w):
    ...     return np.sum((w - [1.0, 2.0]) ** 2)
    >>> w = np.zeros(2)
    >>> opt = npgrad.optim.AdamW(w, lr=0.1, weight_decay=0.1)
    >>> for _ in range(200):
    ...     opt.step(npgrad.grad(loss)(w))
    >>> print(w.round(2))
    [0.99 1.93]
    """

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

"""``check_grads``, which compares derivatives with central differences."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import beside
from npgrad.capture import session
from npgrad.core.operands import as_array
from npgrad.core.parts import numbers_of, split
from npgrad.core.pytree import flatten, paths, unflatten
from npgrad.core.values import Value, is_array, on_host
from npgrad.transforms.gradients import grad
from npgrad.transforms.linearize import is_numeric

_EVERY_ENTRY_UP_TO = 200
_STEPS = (1e-5, 1e-7, 1e-3, 1e-9)
_TOLERANCE = 1e-5


def check_grads(f: Callable[..., Any], *args: Any, order: int = 2) -> None:
    """Check npgrad's derivatives of `f` against finite differences.

    Use it to test a rule of your own, or to find code whose derivative is not the one you mean,
    such as a bisection. It returns nothing if the derivatives agree.

    Parameters
    ----------
    f : callable
        A function that returns a number, an array, or nested containers of those.
    *args : array_like or containers of them
        The point at which to check. All numeric arguments are varied, in float64.
    order : int, default 2
        The highest order of derivative to check.

    Raises
    ------
    AssertionError
        If a derivative is wrong. The message names the order, the argument and the entry.

    Notes
    -----
    The results of `f` are summed with fixed random weights, so an output that is over 1e5 times
    smaller than the others needs a check of its own. Arguments of up to 200 entries are checked
    entry by entry. Larger ones are checked along random directions, and a mismatch is narrowed
    down to one entry.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.check_grads(np.linalg.norm, np.array([3.0, 4.0]))
    >>> wrong = npgrad.primitive(np.square).defvjp(lambda g, out, x: g * x)
    >>> npgrad.check_grads(wrong, 1.0)
    Traceback (most recent call last):
        ...
    AssertionError: the derivative of order 1 is wrong in argument 0: ...
    """
    if order < 1:
        raise ValueError(f"order has to be at least 1, not {order}")
    leaves, tree = flatten(split(args))
    assert tree is not None
    names = [path for i, t in enumerate(tree.children) for path in paths(t, f"argument {i}")]
    varied = [i for i, leaf in enumerate(leaves) if _is_varied(leaf, names[i])]
    if not varied:
        raise ValueError("check_grads got no argument that can be differentiated")
    point = [_widened(leaves[i]) for i in varied]

    def flat(xs: list[Any]) -> Any:
        given = dict(zip(varied, xs, strict=True))
        arguments = unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return numbers_of(session.run(f, arguments, {}, tape_outlives=False, on_parts=True))

    def placed(xs: list[Any]) -> list[Any]:
        pairs = zip(xs, varied, strict=True)
        return [beside(x.copy(), leaves[i]) if np.ndim(x) else x[()] for x, i in pairs]

    function, sizes = flat, [_size(flat(placed(point)))]
    reach = max(np.max(np.abs(x), initial=1.0) for x in point)
    for current in range(1, order + 1):
        loss = _weighted_sum(function, seed=current)
        function = grad(loss)
        gradients = function(placed(point))
        sizes.append(_size(gradients))
        magnitude = _size_of_terms(sizes, reach)
        for k, gradient in enumerate(gradients):

            def along(x: Any, k: int = k, loss: Any = loss) -> float:
                return float(on_host(loss(placed([*point[:k], x, *point[k + 1 :]]))))

            _compare(along, point[k], on_host(gradient), magnitude, current, names[varied[k]])


def _is_varied(leaf: Any, name: str) -> bool:
    if not is_numeric(leaf) or callable(leaf):
        return False
    if type(leaf) is int and not name.split()[-1].isdigit():
        return False  # Inside a container it may be a size or an index.
    return bool(as_array(leaf).dtype != bool)


def _widened(leaf: Any) -> Any:
    x = on_host(as_array(leaf))
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _numbers(result: Any) -> list[Any]:
    kinds = Value | int | float | complex | np.number
    found = [y for y in flatten(result)[0] if isinstance(y, kinds) or is_array(y)]
    if not found:
        raise ValueError("the function given to check_grads returns no number or array")
    return found


def _size(result: Any) -> float:
    return float(sum(np.sum(np.abs(on_host(y))) for y in _numbers(result)))


def _size_of_terms(sizes: list[float], reach: float) -> float:
    """Estimate the size of the terms that make up the last but one of these derivatives.

    A derivative that cancels to 0 still has the rounding error of its terms. From one order to the
    next, terms shrink by the length over which the function changes, which the last two derivatives
    tell.
    """
    *lower, last = sizes
    length = max(1.0, lower[-1] / last) if last * reach > lower[-1] else reach
    return max(size * float(length) ** -k for k, size in enumerate(reversed(lower)))


def _weighted_sum(f: Callable[[Any], Any], seed: int) -> Callable[[Any], Any]:
    def loss(xs: Any) -> Any:
        rng, total = np.random.default_rng(seed), np.float64(0)
        for y in _numbers(f(xs)):
            weights: Any = rng.uniform(0.5, 1.5, np.shape(y)) * rng.choice([-1, 1], np.shape(y))
            if np.iscomplexobj(y):
                weights = weights * np.exp(2j * np.pi * rng.random(np.shape(y)))
            total = total + np.sum(np.real(weights * y))
        return total

    return loss


def _compare(
    loss: Callable[[Any], float], x: Any, gradient: Any, magnitude: float, order: int, name: str
) -> None:
    size = np.where(x == 0, 1.0, np.abs(x))
    centre, rounding = loss(x), 4 * np.finfo(np.float64).eps * magnitude
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.size)

    @np.errstate(all="ignore")
    def mismatch(start: int, stop: int, unit: complex) -> tuple[float, float] | None:
        """Return the derivative and the best finite difference along some entries, if unequal."""
        direction = np.zeros(x.size, x.dtype)
        direction[start:stop] = unit * (signs[start:stop] if stop - start > 1 else 1)
        direction = direction.reshape(x.shape)
        trials = []
        for step, scale in itertools.product(_STEPS, (size, np.maximum(size, 1.0))):
            norm = np.max(np.abs(direction * scale))
            move, h = step * scale * direction, step * norm
            terms = np.real(np.conj(gradient) * move / h)[direction != 0]
            claimed, allowed = terms.sum(), _TOLERANCE * np.hypot.reduce(np.abs(terms))
            up, down = loss(x + move), loss(x - move)
            measured = (up - down) / (2 * h)
            gap = abs(measured - claimed) if np.isfinite(claimed) else np.nan
            # Agreement counts only if rounding cannot explain it: a tiny step measures 0.
            if gap + rounding / h <= allowed or (gap == 0 and h >= _STEPS[0]):
                return None
            shorter = (loss(x + 0.6 * move) - loss(x - 0.6 * move)) / (1.2 * h)
            error = abs(measured - shorter) + rounding / h
            # The second term is large if the step crosses a kink.
            uncertainty = error + abs(up + down - 2 * centre) / h
            agrees = gap <= allowed + 10 * error
            trials.append((np.nan_to_num(uncertainty, nan=np.inf), agrees, claimed, measured))
        _, agrees, claimed, measured = min(trials, key=lambda trial: trial[0])
        return None if agrees else (claimed, measured)

    def check(start: int, stop: int, unit: complex) -> None:
        found = mismatch(start, stop, unit)
        if found is None:
            return
        if stop - start > 1:
            middle = (start + stop) // 2
            check(start, middle, unit)
            check(middle, stop, unit)
            return
        entry = f", entry {list(map(int, np.unravel_index(start, x.shape)))}" if x.ndim else ""
        part = " (imaginary part)" if unit == 1j else ""
        raise AssertionError(
            f"the derivative of order {order} is wrong in {name}{entry}{part}: "
            f"npgrad gives {found[0]:.9g}, and finite differences give {found[1]:.9g}"
        )

    width = 1 if x.size <= _EVERY_ENTRY_UP_TO else -(-x.size // 8)
    for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
        for start in range(0, x.size, width):
            check(start, min(start + width, x.size), unit)

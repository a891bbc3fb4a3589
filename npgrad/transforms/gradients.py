"""Gradients and directional derivatives of functions."""

from __future__ import annotations

import inspect
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import as_cotangent, beside, conjugate, dtype_of, zeros_for
from npgrad.capture.shadow_buffers import may_be_tracked
from npgrad.core.adapters import StandIn, adapter_of
from npgrad.core.context import context
from npgrad.core.parts import Metadata, holds_parts, joined, numbers_of, split
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import Tree, flatten, flatten_like, map_leaves, paths, unflatten
from npgrad.core.tape import in_transform
from npgrad.core.values import SCALAR_TYPES, Value, is_differentiated, raw
from npgrad.core.wrapper import Wrapper
from npgrad.errors import NonDifferentiableError, describe_type
from npgrad.numpy_api.rule_support import stop_gradient_op
from npgrad.transforms.forward_mode import ForwardCall
from npgrad.transforms.linearize import (
    Form,
    Linearization,
    deliver_like,
    form_of,
    hand_back,
    is_numeric,
)

Argnums = int | Sequence[int]


class Transformed(Wrapper):
    """A function that differentiates another in some of its arguments."""

    def __init__(self, f: Callable[..., Any], argnums: Argnums = 0) -> None:
        super().__init__(f)
        self._single = not isinstance(argnums, Sequence)
        self._argnums: tuple[Any, ...] = (
            tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
        )
        if not all(isinstance(i, int | np.integer) for i in self._argnums):
            raise TypeError(
                "argnums has to be the position of an argument, or a tuple of positions. "
                "The arguments themselves go into the next call, as in grad(f)(x)."
            )

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Linearization:
        """Call the function, tracking the chosen arguments."""
        count = len(args)
        chosen = [i % count for i in self._argnums if -count <= i < count]
        if len(chosen) < len(self._argnums):
            raise TypeError(
                f"argnums is {self._argnums[0] if self._single else self._argnums}, but the call "
                f"has {len(args)} positional arguments; keyword arguments are not differentiated. "
                "Pass the argument by position."
            )
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"argnums {self._argnums} names an argument twice")
        names = [f"argument {i}" for i in chosen]
        return Linearization(self._f, args, kwargs, chosen, names)

    def _select(self, per_argument: tuple[Any, ...]) -> Any:
        return per_argument[0] if self._single else per_argument


@permanent("_Gradient")
class _Gradient(Transformed):
    def __init__(self, f: Callable[..., Any], argnums: Argnums, aux: bool, value: bool) -> None:
        super().__init__(f, argnums)
        self._has_aux, self._with_value = aux, value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._record(args, kwargs) as call:
            loss, aux = call.result, None
            if self._has_aux:
                if not isinstance(loss, tuple | list) or len(loss) != 2:
                    raise TypeError("with has_aux=True the function has to return (loss, aux)")
                loss, aux = loss
            value = call.finish(loss)
            _check_loss(call, loss)
            [loss] = call.outputs
            if self._has_aux:
                aux = joined(call.untracked(aux))
            cotangents = call.pull([beside(dtype_of(loss).type(1), loss)])
            gradient = self._select(call.gradients(cotangents, of_result=True))
        if self._with_value:
            value = joined(value)
            return ((value, aux) if self._has_aux else value), gradient
        return (gradient, aux) if self._has_aux else gradient


def _check_loss(call: Linearization, loss: Any) -> None:
    if call.out_tree is not None:
        raise NonDifferentiableError(
            f"grad needs a function that returns one real number, but it returned a "
            f"{type(loss).__name__}. To return (loss, other values), pass has_aux=True."
        )
    [loss] = call.outputs
    if type(raw(loss)) not in SCALAR_TYPES and np.ndim(loss):
        raise NonDifferentiableError(
            f"grad needs a function that returns a scalar, but it returned {describe_type(loss)}. "
            "Reduce it, as with np.sum, or use npgrad.jacobian or npgrad.vjp."
        )
    if dtype_of(loss).kind == "c":
        raise NonDifferentiableError(
            "grad needs a real loss, but the function returned a complex number. "
            "Return its .real, its .imag or its abs()."
        )


def grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that computes the gradient of `f`.

    The gradient is exact up to rounding, and its cost does not grow with the number of parameters
    as that of finite differences does. Each call runs `f` once, and then applies the chain rule
    backwards through the operations that ran (reverse-mode automatic differentiation).

    Parameters
    ----------
    f : callable
        A function that returns one real number. It is ordinary NumPy code, and may have loops,
        branches, writes to arrays, and calls to `math` and SciPy.
    argnums : int or tuple of int, default 0
        The position of the argument to differentiate with respect to. A tuple of positions gives a
        tuple of gradients.
    has_aux : bool, default False
        If true, `f` returns a pair ``(loss, aux)``. Only the loss is differentiated, and ``aux``
        is passed through.

    Returns
    -------
    callable
        A function that takes the arguments of `f` and returns the gradient, or with `has_aux`
        ``(gradient, aux)``. The argument may be a number, an array, or nested tuples, lists, dicts
        and dataclasses of those, and the gradient has the same structure and shapes.

    Raises
    ------
    NonDifferentiableError
        When it is called, if `f` does not return a real scalar, or uses an operation that has no
        derivative.
    GradientLostError
        When it is called, if `f` passes a value to compiled code that npgrad cannot follow.

    Warns
    -----
    GradientWarning
        If the gradient is inf or NaN, or cannot be trusted at this point.

    See Also
    --------
    value_and_grad : Return the value of the function as well.
    jacobian : Differentiate a function that returns an array.
    jit : Make repeated calls faster.

    Notes
    -----
    Keyword arguments are passed on to `f`, and are not differentiated. Integers are differentiated
    as floats. For a complex argument ``z`` the gradient is ``dL/dRe(z) + 1j * dL/dIm(z)``.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(x):
    ...     return np.sum(x**2) + x[0] * x[1]
    >>> npgrad.grad(loss)(np.array([1.0, 2.0]))
    array([4., 5.])

    The parameters can be a dict, and further arguments are constants.

    >>> def misfit(p, t, y):
    ...     return np.sum((p["slope"] * t + p["offset"] - y) ** 2)
    >>> t, y = np.array([0.0, 1.0]), np.array([1.0, 3.0])
    >>> gradient = npgrad.grad(misfit)({"slope": 1.0, "offset": 0.0}, t, y)
    >>> print(gradient["slope"], gradient["offset"])
    -4.0 -6.0
    """
    return _Gradient(f, argnums, has_aux, value=False)


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that computes both the value and the gradient of `f`.

    One run of `f` gives both. This is the form that `scipy.optimize.minimize` takes with
    ``jac=True``.

    Parameters
    ----------
    f : callable
        A function that returns one real number. It is ordinary NumPy code, and may have loops,
        branches, writes to arrays, and calls to `math` and SciPy.
    argnums : int or tuple of int, default 0
        The position of the argument to differentiate with respect to. A tuple of positions gives a
        tuple of gradients.
    has_aux : bool, default False
        If true, `f` returns a pair ``(loss, aux)``. Only the loss is differentiated, and ``aux``
        is passed through.

    Returns
    -------
    callable
        A function that takes the arguments of `f` and returns ``(value, gradient)``, or with
        `has_aux` ``((value, aux), gradient)``. The gradient has the structure of the argument.

    See Also
    --------
    grad : Return the gradient alone. Its errors and warnings apply here too.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def rosenbrock(x):
    ...     return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> value, gradient = npgrad.value_and_grad(rosenbrock)(np.array([0.0, 1.0]))
    >>> print(value, gradient)
    101.0 [ -2. 200.]

    >>> from scipy.optimize import minimize
    >>> minimize(npgrad.value_and_grad(rosenbrock), [0.0, 1.0], jac=True).x.round(3)
    array([1., 1.])
    """
    return _Gradient(f, argnums, has_aux, value=True)


def _directions(
    given: Any, described: Tree | None, values: Sequence[Any], what: str, join: Any = Metadata.join
) -> list[Any]:
    """Convert the user's cotangents or tangents, and check them against their values.

    ``join`` gives a value the unit or the labels in which its direction is to be taken.
    """
    tree = described
    if holds_parts(described):
        blanks = unflatten(described, [zeros_for(x) if is_numeric(x) else x for x in values])
        examples, outer = flatten(joined(blanks, join))
        pairs = zip(flatten_like(outer, given, what), examples, strict=True)
        given = unflatten(outer, [_in_terms_of(example, g) for g, example in pairs])
        tree = flatten(numbers_of(blanks))[1]
    parts = zip(flatten_like(tree, numbers_of(given), what), values, paths(tree, what), strict=True)
    return [
        as_cotangent(g, x, path) if is_numeric(x) and g is not None else None
        for g, x, path in parts
    ]


def _in_terms_of(example: Any, direction: Any) -> Any:
    adapter = adapter_of(direction)
    if adapter is None or adapter is not adapter_of(example):
        return direction
    return (context.capture.call if context.capture else operator.call)(
        adapter.as_direction, direction, example
    )


def vjp(f: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Call `f`, and return a function that multiplies a vector by its Jacobian from the left.

    The vector-Jacobian product ``g @ J`` is what reverse mode computes, without forming ``J``. Use
    it when other code supplies ``g``, the gradient of a loss with respect to the result of `f`.

    Parameters
    ----------
    f : callable
        A function that returns a number, an array, or nested containers of those.
    *args : array_like or containers of them
        The point at which to call `f`. All of the arguments are differentiated.

    Returns
    -------
    value : object
        The result of ``f(*args)``.
    pullback : callable
        ``pullback(g)`` takes ``g`` with the shape and structure of `value`, and returns a tuple
        with one product for each argument. It can be called any number of times, and does not call
        `f` again.

    See Also
    --------
    jvp : Multiply the Jacobian by a vector from the right.
    jacobian : Compute the whole matrix.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> value, pullback = npgrad.vjp(np.cumprod, np.array([2.0, 3.0, 4.0]))
    >>> value
    array([ 2.,  6., 24.])
    >>> pullback(np.array([0.0, 0.0, 1.0]))
    (array([12.,  8.,  6.]),)
    """
    chosen = range(len(args))
    call = Linearization(f, args, {}, chosen, [f"argument {i}" for i in chosen], outlives=True)
    value = joined(call.finish(call.result))

    def pullback(g: Any) -> tuple[Any, ...]:
        gs = _directions(
            g, call.described_out_tree, call.outputs, "the cotangent", Metadata.join_gradient
        )
        return call.gradients(call.pull([g if g is None else conjugate(g) for g in gs]))

    return value, pullback


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Call `f`, and compute the derivative of its result in one direction.

    The Jacobian-vector product ``J @ v`` tells how every result changes when the arguments move
    along ``v``. It is computed beside the value, without forming ``J`` (forward-mode automatic
    differentiation). It keeps no record of the operations, so a long simulation takes constant
    memory.

    Parameters
    ----------
    f : callable
        A function that returns a number, an array, or nested containers of those.
    primals : tuple
        The arguments of `f`.
    tangents : tuple
        The direction. It has one entry for each argument, with that argument's shape and structure.

    Returns
    -------
    value : object
        The result of ``f(*primals)``.
    tangent : object
        The directional derivative, with the shape and structure of `value`.

    See Also
    --------
    vjp : Multiply a vector by the Jacobian from the left.
    jacobian : Compute the whole matrix.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def decay(rate):
    ...     return np.exp(-rate * np.array([1.0, 2.0, 3.0]))
    >>> value, tangent = npgrad.jvp(decay, (0.5,), (1.0,))
    >>> tangent.round(3)
    array([-0.607, -0.736, -0.669])
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples, with one entry for each argument: jvp(f, (x,), (v,))")

    def directions(call: Linearization) -> list[Any]:
        return _directions(tangents, call.described_tree, call.inputs, "tangents")

    with ForwardCall(f, primals, directions) as call:
        value = call.finish(call.result)
        pushed = call.tangents()
        leaves = [
            call.as_result(deliver_like(zeros_for(y) if t is None else t.copy("K"), y, Form.TRACED))
            if is_numeric(y)
            else None
            for y, t in zip(call.outputs, pushed, strict=True)
        ]
    return joined(value), joined(unflatten(call.described_out_tree, leaves))


@permanent("_HessianProduct")
class _HessianProduct(Transformed):
    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__call__)

    def __call__(self, x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        with self._record((x, *args), kwargs) as call:
            call.finish(call.result)
            assert call.described_tree is not None
            vs = _directions(v, call.described_tree.children[0], call.outputs, "v")
            # The Hessian is symmetric, so the gradient's pullback is the product.
            products = call.gradient_leaves(
                call.pull([v if v is None else conjugate(v) for v in vs])
            )
            return joined(unflatten(call.described_out_tree, products))


def hvp(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that multiplies the Hessian of `f` by a vector, without forming the matrix.

    Parameters
    ----------
    f : callable
        A function that takes an array, and any further arguments, and returns a real number.

    Returns
    -------
    callable
        ``product(x, v, *args)``, which returns the Hessian of `f` at ``x`` times ``v``.
        `scipy.optimize.minimize` accepts it as ``hessp``.

    See Also
    --------
    hessian : Compute the whole matrix.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> product = npgrad.hvp(lambda x: np.sum(x**3))
    >>> product(np.array([1.0, 2.0]), np.array([1.0, 0.0]))
    array([6., 0.])
    """
    return _HessianProduct(grad(f))


def stop_gradient(x: Any) -> Any:
    """Return a copy of `x` that counts as a constant, so that its derivative is 0.

    Inside a transform such as `grad` the copy is plain NumPy data, which any code accepts. Use it
    to log or plot a value, or to pass it to compiled code on which the gradient does not depend.

    Parameters
    ----------
    x : array_like or containers of them
        A number, an array, or nested tuples, lists, dicts and dataclasses of those.

    Returns
    -------
    object
        A copy with the same values and the same structure.

    Examples
    --------
    >>> import npgrad
    >>> print(npgrad.grad(lambda x: x * x)(3.0))
    6.0
    >>> print(npgrad.grad(lambda x: x * npgrad.stop_gradient(x))(3.0))
    3.0
    """

    def stop(leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return leaf._with_arrays(stop)
        if adapter_of(leaf) and may_be_tracked(leaf):
            return joined(map_leaves(stop, split(leaf)))
        if not isinstance(leaf, Value):
            contained = leaf if isinstance(leaf, deque) else getattr(leaf, "__dict__", {}).values()
            if any(map(is_differentiated, flatten(list(contained))[0])):
                raise TypeError(
                    f"stop_gradient cannot reach the values inside a {type(leaf).__name__}; "
                    "call it on each of them"
                )
            return leaf
        inside = context.transforms or in_transform(leaf)
        on_host = leaf.device == "cpu"  # type: ignore[attr-defined]
        return hand_back(
            stop_gradient_op(leaf), Form.PLAIN if inside and on_host else form_of(leaf)
        )

    return map_leaves(stop, x)

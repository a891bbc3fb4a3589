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
                f"has {len(args)} positional arguments; keyword arguments are not differentiated"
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
            f"{type(loss).__name__}. To return more beside the loss, pass has_aux=True."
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
    """The function that computes the gradient of a real scalar function.

    Args:
        argnums: Which positional argument to differentiate; a tuple gives a tuple of gradients.
        has_aux: ``f`` returns ``(loss, aux)``, and the result is ``(gradient, aux)``.
    """
    return _Gradient(f, argnums, has_aux, value=False)


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As ``grad``, giving ``(value, gradient)``, or ``((value, aux), gradient)``."""
    return _Gradient(f, argnums, has_aux, value=True)


def _directions(
    given: Any, described: Tree | None, values: Sequence[Any], what: str, join: Any = Metadata.join
) -> list[Any]:
    """The user's cotangents or tangents, checked against the values that they belong to.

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
    """Call ``f``, and return its value and its pullback.

    ``pullback(g)`` takes the gradient of a loss in the value, and gives a tuple with the gradient
    in each argument. It can be called any number of times.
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
    """The value of ``f(*primals)``, and its derivative in the direction ``tangents``.

    This is forward mode. It keeps no tape, so a long simulation takes constant memory.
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
    """The function ``(x, v, *args)`` that multiplies the Hessian of ``f`` at ``x`` by ``v``."""
    return _HessianProduct(grad(f))


def stop_gradient(x: Any) -> Any:
    """A copy of ``x``, or of a nest of values, that counts as a constant.

    Inside a transform it is plain NumPy data, which any code accepts.
    """

    def stop(leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return leaf._with_arrays(stop)
        if adapter_of(leaf) and may_be_tracked(leaf):
            return joined(map_leaves(stop, split(leaf)))
        if not isinstance(leaf, Value):
            held = leaf if isinstance(leaf, deque) else getattr(leaf, "__dict__", {}).values()
            if any(map(is_differentiated, flatten(list(held))[0])):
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

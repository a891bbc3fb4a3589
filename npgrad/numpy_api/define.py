"""Functions that register a NumPy function as a primitive, a composite, constant or refused."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from npgrad.core.advice import how_to_give_a_rule
from npgrad.core.context import context, count_of
from npgrad.core.escape_guards import observe, remember
from npgrad.core.primitive import Unlisted
from npgrad.core.registry import register
from npgrad.core.rule_binding import Rule, parameters
from npgrad.core.storage import link_of
from npgrad.core.structures import Elementwise
from npgrad.core.values import Duck, Value, is_array, is_differentiated, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import Op, apply, move
from npgrad.errors import NonDifferentiableError, function_name
from npgrad.memory.indexing import deliver

F = TypeVar("F", bound=Callable[..., Any])


def elementwise(
    ufunc: np.ufunc,
    *rules: Rule | None,
    formula: str | None = None,
    kinds: str = "f",
    linear: bool = False,
) -> Op:
    """Register a ufunc with one rule for each of its operands, which are named x, y and z.

    Given a ``formula``, every back end can generate code for the ufunc. ``kinds`` lists the dtype
    kinds for which the formula is valid.
    """
    structure = Elementwise(ufunc, formula, kinds)
    op = Op(function_name(ufunc), ufunc, *rules, structure=structure, linear=linear)
    register(ufunc, "primitive" if rules else "constant", op)
    return op


def composite(*funcs: Any) -> Callable[[F], F]:
    """Register a function that has NumPy's signature and is made of other NumPy calls.

    If the function has an ``out`` parameter, a wrapper writes the result there, and the function
    itself always receives ``out=None``.
    """

    def decorate(fn: F) -> F:
        positional, _, keywords = parameters(fn)
        handler = _with_out(fn, positional) if "out" in positional + keywords else fn
        for func in funcs:
            register(func, "composite", handler)
        return fn

    return decorate


def _with_out(fn: Callable[..., Any], positional: tuple[str, ...]) -> Callable[..., Any]:
    position = positional.index("out") if "out" in positional else None

    @functools.wraps(fn)
    def handler(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if position is not None and len(args) > position:
            out, args = args[position], (*args[:position], None, *args[position + 1 :])
        result = fn(*args, **kwargs)
        return result if out is None else deliver(result, out, kwargs.get("casting", "same_kind"))

    return handler


class _Hole(NamedTuple):
    """A placeholder in the arguments of a call, for the operand at ``position``."""

    position: int


def replace_arrays(obj: Any, replace: Callable[[Any], Any]) -> Any:
    """Return nested tuples, lists and dicts with ``replace`` applied to each array in them."""
    if isinstance(obj, Duck | _Hole) or is_array(obj):
        return replace(obj)
    if type(obj) in (tuple, list):
        return type(obj)([replace_arrays(item, replace) for item in obj])
    if type(obj) is dict:
        return {key: replace_arrays(item, replace) for key, item in obj.items()}
    return obj


def arrays_in(obj: Any) -> list[Any]:
    """Return the arrays in nested tuples, lists and dicts."""
    found: list[Any] = []
    replace_arrays(obj, found.append)
    return found


def with_arrays(arguments: Any, arrays: Sequence[Any]) -> Any:
    """Return the arguments of a constant call, with ``arrays`` in place of the placeholders."""
    return replace_arrays(arguments, lambda hole: arrays[hole.position])


def _run_constant(*arrays: Any, function: Unlisted[Callable[..., Any]], arguments: Any) -> Any:
    args, kwargs = with_arrays(arguments, arrays)
    device = next((device for device in map(device_of, arrays) if device is not CPU), CPU)
    return device.counterpart(function.value)(*args, **kwargs)


_CONSTANT_CALLS = (
    Op("constant_call", _run_constant, dynamic=True),
    Op("constant_call_with_results", _run_constant, dynamic=True, multiple=True),
)


def constant_call(
    func: Callable[..., Any], *, multiple: Any = False, label: str | None = None
) -> Callable[..., Any]:
    """Wrap ``func`` as an operation whose derivative is 0, and which ``jit`` can still trace.

    ``multiple`` says whether ``func`` returns a tuple, and may be a function of the call's
    arguments. ``label`` is what messages call the operation, by default the name of ``func``.
    """

    ops = [op.labelled(label or function_name(func)) for op in _CONSTANT_CALLS]
    function = Unlisted(func)

    def call(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None)
        arrays: list[Any] = []

        def take_out(array: Any) -> _Hole:
            arrays.append(array)
            return _Hole(len(arrays) - 1)

        arguments = replace_arrays((args, kwargs), take_out)
        several = multiple(*args, **kwargs) if callable(multiple) else multiple
        options = {"function": function, "arguments": arguments}
        return deliver(apply(ops[bool(several)], arrays, options), out)

    return call


def constant(*funcs: Any, multiple: Any = False) -> None:
    """Register functions whose results do not depend smoothly on any argument."""
    for func in funcs:
        register(func, "constant", constant_call(func, multiple=multiple))


def inspector(*funcs: Any) -> None:
    """Register functions that look at shapes, dtypes or addresses, and never at values."""
    for func in funcs:
        register(func, "constant", functools.partial(_inspect, func))


def _inspect(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if context.trace is not None and func in (np.shape, np.size):
        if len(args) == 1 and not kwargs and isinstance(args[0], Value):
            shape = context.trace.read_shape(args[0], _caller())
            return shape if func is np.shape else count_of(shape)
        for x in arrays_in((args, kwargs)):
            context.trace.read_shape(x, _caller(), as_it_is=True)
    if context.trace is not None and func in (np.shares_memory, np.may_share_memory):
        for x in arrays_in((args, kwargs)):
            context.trace.note_identity(x)
    args, kwargs = replace_arrays((args, kwargs), raw)
    return func(*args, **kwargs)


def _caller() -> CodeType:
    """Return the code object that called the NumPy function, skipping hooks and protocols."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") in (__package__, "npgrad.capture"):
        frame = frame.f_back
    return frame.f_code


def refuse(*funcs: Any, reason: str) -> None:
    """Register functions that cannot be differentiated. They still work on untracked arrays."""
    for func in funcs:
        register(func, "refused", functools.partial(call_untracked, func, reason), reason)


def refusal(message: str) -> Rule:
    """Return a rule that raises, for an operand whose derivative is neither known nor zero."""

    def rule(g: Any) -> NoReturn:
        raise NonDifferentiableError(message)

    return rule


def call_untracked(func: Callable[..., Any], reason: str, /, *args: Any, **kwargs: Any) -> Any:
    """Let NumPy run a function that has no rule, unless that would lose a gradient."""
    name = function_name(func)
    arrays = arrays_in((args, kwargs))
    if any(is_differentiated(x) or not isinstance(x, Value) for x in arrays if isinstance(x, Duck)):
        error = NonDifferentiableError(
            f"{name} cannot be differentiated: {reason}.\n{how_to_give_a_rule(func)} If its "
            "arguments are constants, pass them through npgrad.stop_gradient."
        )
        raise remember(error)

    def hand_over(x: Any) -> Any:
        data = observe(x, f"was passed to {name}")
        if device_of(raw(x)) is not CPU and is_array(data):
            data.flags.writeable = False  # It is a copy, so a write would be lost.
        if isinstance(x, Value) and type(x._raw) is np.ndarray:
            link_of(x).storage.allow_plain_alias()
        return data

    args, kwargs = replace_arrays((args, kwargs), hand_over)
    result = func(*args, **kwargs)
    gpu = next((device_of(raw(x)) for x in arrays if device_of(raw(x)) is not CPU), None)
    if gpu is None:
        return result
    return replace_arrays(result, lambda y: move(y, gpu.name) if y.dtype.kind in "fibcu" else y)


def reject_keywords(name: str, **given: Any) -> None:
    """Raise ``NonDifferentiableError`` for the first keyword whose value is not ``None``."""
    for keyword, value in given.items():
        if value is not None:
            message = f"npgrad does not support {keyword}= in {name}. Leave that keyword out."
            raise remember(NonDifferentiableError(message))

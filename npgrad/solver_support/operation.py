"""Recording the call of a solver as one operation of a ``jit`` trace.

The callbacks are traced, and every value that they read becomes an operand. A replay runs the
solver's rule again, with the recorded callbacks in place of the user's. If a callback then takes a
new branch, that counts as a failed guard.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from npgrad.capture.shadow_buffers import resolve
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.tracing.trace import Trace
from npgrad.core.adapters import StandIn
from npgrad.core.context import context, refusal_undoer, untraced
from npgrad.core.values import SCALAR_TYPES, Value, is_differentiated, live_nodes, raw, snapshot
from npgrad.dispatch import record
from npgrad.numpy_api.rule_support import as_constant
from npgrad.solver_support.arguments import MadeCall, WithArguments
from npgrad.solver_support.opaque import Function, opaque_call
from npgrad.solver_support.recorded import UNTRACEABLE, Recorded, Untraceable

Arguments = dict[str, Any]
_WITHOUT_EXTRA_ARGUMENTS = {"loss", "constraints"}
_FIXED = (str, bytes, type(None), type, range, np.dtype)


class _Placeholder:
    """Marks the place from which an array or a number was taken out of a pytree."""


class _Unsupported(Exception):
    """The call has an argument or a result that a graph cannot hold."""


@contextmanager
def _inside(is_replay: bool) -> Iterator[None]:
    before, context.replays_solver = context.replays_solver, is_replay
    try:
        yield
    finally:
        context.replays_solver = before


def cannot_be_replayed(reason: str) -> None:
    """Raise if this solve is being traced or replayed as one operation, which it cannot be.

    ``reason`` completes jit's message "it calls <solver>, which ...".
    """
    if context.replays_solver is not None:
        raise GuardFailed if context.replays_solver else _Unsupported(reason)


def _is_scipys_object(obj: Any) -> bool:
    return type(obj).__module__.startswith("scipy.") and hasattr(obj, "__dict__")


def _mapped(obj: Any, f: Callable[[Any], Any]) -> Any:
    """Copy nested containers and SciPy objects, applying ``f`` to each leaf."""
    if isinstance(obj, list | tuple):
        return getattr(obj, "_make", type(obj))([_mapped(x, f) for x in obj])
    if isinstance(obj, dict):
        result = copy.copy(obj)
        result.update({key: _mapped(x, f) for key, x in obj.items()})
        return result
    if _is_scipys_object(obj):
        result = copy.copy(obj)
        vars(result).update(_mapped(vars(obj), f))
        return result
    return f(obj)


def _key(obj: Any) -> Any:
    """Return a key for a pytree whose arrays have been replaced by placeholders."""
    if isinstance(obj, list | tuple):
        return type(obj), *map(_key, obj)
    if isinstance(obj, dict):
        return type(obj), *[(name, _key(x)) for name, x in obj.items()]
    if isinstance(obj, Recorded):
        return obj.key()
    if _is_scipys_object(obj):
        return type(obj), _key(vars(obj))
    return (type(obj), repr(obj)) if type(obj) in SCALAR_TYPES else obj


def _is_array(x: Any) -> bool:
    return isinstance(x, Value) or (type(x) is np.ndarray and x.dtype.kind in "fibcu")


def _without_data(result: Any) -> tuple[Any, list[Any]]:
    """Return a result with placeholders for its arrays and numbers, and a list of those.

    A bool stays in place, since the caller may test it with ``is``.
    """
    leaves: list[Any] = []

    def take(y: Any) -> Any:
        if _is_array(y) or type(y) in SCALAR_TYPES - {bool, np.bool_}:
            leaves.append(y)
            return _Placeholder
        if not isinstance(y, (*_FIXED, bool, np.bool_)):
            raise _Unsupported(
                "returns something other than arrays and numbers, such as a dense output"
            )
        return y

    return _mapped(result, take), leaves


def _filled(template: Any, values: Iterator[Any]) -> Any:
    def fill(x: Any) -> Any:
        return (
            next(values)
            if x is _Placeholder
            else x.with_shared(values)
            if type(x) is Recorded
            else x
        )

    return _mapped(template, fill)


def _with_recorded_callbacks(
    trace: Trace, arguments: Arguments, extra: tuple[Any, ...]
) -> Arguments:
    """Replace each function among the arguments with a ``Recorded`` that is bound to ``extra``."""
    arguments = dict(arguments)
    keywords = (arguments.pop("kwargs", None) or {}) if "x0" in arguments else {}
    if arguments.pop("callback", None) is not None or callable(arguments.get("workers")):
        raise _Unsupported("is given a function as callback= or workers=; leave that out")
    arguments.pop("args", None)

    def converted(x: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        x = resolve(x._as_operand() if isinstance(x, StandIn) else x)
        if _is_array(x) or isinstance(x, _FIXED) or type(x) in SCALAR_TYPES:
            return x
        if callable(x) and not hasattr(x, "matvec"):
            return Recorded(WithArguments(x, args, kwargs), trace).marked_like(x)
        if not hasattr(x, "__array__") or isinstance(x, np.ndarray):
            raise _Unsupported(f"is given a {type(x).__name__} object; pass an array instead")
        trace.observer.hands_over(x)
        return np.array(x)

    def constraint(given: Any) -> Any:
        if not isinstance(given, dict):
            return _mapped(given, lambda x: converted(x, (), {}))
        rest = {key: x for key, x in given.items() if key != "args"}
        return _mapped(rest, lambda x: converted(x, tuple(given.get("args", ())), {}))

    for name, value in arguments.items():
        if name == "method" and not isinstance(value, _FIXED):
            raise _Unsupported("is given a custom method=; name one of SciPy's methods instead")
        _guard_attributes(trace, value)
        if name == "constraints":
            arguments[name] = (
                list(map(constraint, value))
                if isinstance(value, list | tuple)
                else constraint(value)
            )
        else:
            given = ((), {}) if name in _WITHOUT_EXTRA_ARGUMENTS else (extra, keywords)
            arguments[name] = _mapped(value, lambda x, given=given: converted(x, *given))  # type: ignore[misc]
    return arguments


def _guard_attributes(trace: Trace, value: Any) -> None:
    """Have the trace guard the attributes of SciPy's objects, which ``_mapped`` reads."""
    items = list(value.values()) if isinstance(value, dict) else value
    for x in items if isinstance(items, list | tuple) else [items]:
        if _is_scipys_object(x):
            for name in vars(x):
                trace.observer.reads_attribute(x, name)


def as_operation(
    trace: Trace,
    name: str,
    run: Callable[[Arguments], Any],
    arguments: Arguments,
    extra: tuple[Any, ...],
    made: list[MadeCall],
) -> list[Any]:
    """Record the call of a solver whose rule is ``run``, and return ``[result]``.

    If that is not possible, abandon the trace and return an empty list. A call of a callback that
    has already had side effects is then appended to ``made``.
    """
    undo_refusal = refusal_undoer()
    try:
        arguments = _with_recorded_callbacks(trace, arguments, extra)
        with untraced(), _inside(is_replay=False):
            result = run(_mapped(arguments, lambda x: x))
        skeleton, leaves = _without_data(result)
    except _Unsupported as error:
        trace.abandon(f"it calls {name}, which {error}")
    except Untraceable as error:
        made += [error.made] if error.made else []
        trace.abandon(f"it calls {name} {UNTRACEABLE}")
    except Exception as error:  # noqa: BLE001 - the plain call shows if the error is real.
        trace.abandon(f"{name} raised {type(error).__name__}")
    else:
        if not trace.obstacle:
            outputs = _recorded_call(trace, name, run, arguments, _key(skeleton), leaves)
            return [_filled(skeleton, iter(outputs))]
    trace.active = False
    undo_refusal()
    return []


def _recorded_call(
    trace: Trace,
    name: str,
    run: Callable[[Arguments], Any],
    arguments: Arguments,
    form: Hashable,
    leaves: list[Any],
) -> list[Any]:
    operands: list[Any] = []

    def take(x: Any) -> Any:
        if type(x) is Recorded:
            operands.extend(x.shared())
            return x.with_shared(iter([None] * len(x.shared())))
        if _is_array(x):
            if is_differentiated(x) and not np.isfinite(raw(x)).all():
                # An infinite limit has no derivative, and a product with 0 would give NaN.
                x = np.where(np.isfinite(x), x, as_constant(x))[()]
            operands.append(x)
            return _Placeholder
        return x

    template = _mapped(arguments, take)

    def replay(*values: Any) -> list[Any]:
        with _inside(is_replay=True):
            skeleton, found = _without_data(run(_filled(template, iter(values))))
        if _key(skeleton) != form:
            raise GuardFailed
        return found

    results = [snapshot(raw(y)) for y in leaves]
    if not any(map(live_nodes, operands)):
        return results
    moving = tuple(i for i, x in enumerate(operands) if is_differentiated(x))
    function = Function(replay, (name, _key(template), form), moving)
    outputs = record(opaque_call.labelled(name), operands, {"function": function}, results)
    if moving and not all(map(is_differentiated, leaves)):
        for x in (x for x in operands if not is_differentiated(x)):
            trace.assume_constant(x)
        # A result that would be plain data without jit must stay plain, since later code may accept
        # nothing else.
        return [
            y if is_differentiated(x) else as_constant(y)
            for x, y in zip(leaves, outputs, strict=True)
        ]
    return outputs

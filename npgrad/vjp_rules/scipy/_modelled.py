"""Results whose value is SciPy's own, and whose derivative is that of a model in NumPy calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.define import constant_call, replace_arrays
from npgrad.dispatch import Op, as_array
from npgrad.errors import NonDifferentiableError
from npgrad.exits import observe, remember
from npgrad.values import is_differentiated

_calls: dict[tuple[Any, bool], Callable[..., Any]] = {}
_exactly = Op("a SciPy function", lambda model, value: value, lambda g: g, None)


def value_of(func: Callable[..., Any], *, multiple: bool = False) -> Callable[..., Any]:
    """``func`` on the plain values of its arguments. Call it first: it raises SciPy's errors."""
    if (func, multiple) not in _calls:
        _calls[func, multiple] = constant_call(func, multiple=multiple)
    return _calls[func, multiple]


def exactly(value: Any, model: Any) -> Any:
    """``value``, with the derivative of ``model``, which equals it up to rounding."""
    return _exactly(as_array(model).reshape(as_array(value).shape), value)


def refused(message: str) -> Exception:
    """An error that is raised again at the end of the call, if the user's code swallows it."""
    return remember(NonDifferentiableError(message))


def setting(function: str, name: str, value: Any) -> Any:
    """The plain value of an argument that has no derivative."""

    def plain(x: Any) -> Any:
        if is_differentiated(x) and type(x._data) is not int:
            raise refused(
                f"{function} cannot be differentiated in its argument {name}. If that is a "
                "constant, pass it through npgrad.stop_gradient."
            )
        return observe(x, f"was the argument {name} of {function}")

    return replace_arrays(value, plain)

"""Helpers for results that have SciPy's value and the derivative of a model.

A *model* is the same function written in NumPy calls, so it can be differentiated. It agrees with
SciPy's result only up to rounding, which is why its value is discarded.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.escape_guards import observe, remember
from npgrad.core.operands import as_array
from npgrad.core.values import on_host
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.define import constant_call, replace_arrays
from npgrad.numpy_api.rule_support import needs_derivative, runs_python_on_data

_calls: dict[tuple[Any, bool], Callable[..., Any]] = {}
_exactly = Op(
    "modelled_value", lambda model, value: value, lambda g: g, None, label="a SciPy function"
)


def value_of(func: Callable[..., Any], *, multiple: bool = False) -> Callable[..., Any]:
    """Wrap ``func`` so that it runs on the plain values of its arguments, with derivative 0.

    Call the wrapper before building the model, so that bad arguments raise SciPy's own errors.
    """
    if (func, multiple) not in _calls:
        _calls[func, multiple] = constant_call(func, multiple=multiple)
    return _calls[func, multiple]


def exactly(value: Any, model: Any) -> Any:
    """Return ``value`` with the derivative of ``model``, which equals it up to rounding."""
    return _exactly(as_array(model).reshape(as_array(value).shape), value)


def refused(message: str) -> Exception:
    """Return an exception that is raised again at the end of the call if the user catches it."""
    return remember(NonDifferentiableError(message))


def setting(function: str, name: str, value: Any) -> Any:
    """Return the plain value of an argument that has no derivative. Raise if it needs one."""

    def plain(x: Any) -> Any:
        if needs_derivative(x) and type(x._raw) is not int:
            raise refused(
                f"{function} cannot be differentiated in its argument {name}. If that is a "
                "constant, pass it through npgrad.stop_gradient."
            )
        return observe(x, f"was the argument {name} of {function}")

    return replace_arrays(value, plain)


def arguments_of(func: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by name, with the defaults of the installed SciPy."""
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def copied_for(function: str, value: Any) -> Any:
    """Return plain copies of the arrays in ``value``, to build an object that jit cannot replay."""
    runs_python_on_data(f"it calls {function}, which builds an object from the data")
    return replace_arrays(value, lambda x: np.array(on_host(x))[()])


class StandIn:
    """The base of the stand-ins for SciPy objects that are built from tracked values.

    The attributes listed in ``_constants`` are read from SciPy's own object. Any other attribute
    that the subclass does not define raises, since it would lose the gradient.
    """

    _constants: tuple[str, ...] = ()

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._plain, name)
        if name not in self._constants:
            raise refused(
                f"{type(self._plain).__name__}.{name} cannot be differentiated. If the data that "
                "the object was built from are constants, pass them through npgrad.stop_gradient."
            )
        return found

"""``least_squares`` and ``curve_fit``, with exact Jacobians."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from npgrad.optim.derivatives import Bound, Function, Residuals, array_valued, captured
from npgrad.optim.parameters import Layout, layout_of
from npgrad.optim.sparsity import residuals_of
from npgrad.tape import state


def _by_name(solver: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, since SciPy's defaults vary with its version."""
    names = inspect.signature(solver).bind(*args, **kwargs).arguments
    return dict(zip(names, args, strict=False)) | kwargs


def _convert_options(options: dict[str, Any], layout: Layout) -> None:
    """Put what depends on the structure of the parameters in terms of the vector."""
    bounds = options.get("bounds")
    if isinstance(bounds, tuple | list) and len(bounds) == 2:
        low, high = bounds
        options["bounds"] = (
            layout.spread(low, -np.inf, "bounds[0]"),
            layout.spread(high, np.inf, "bounds[1]"),
        )
    elif isinstance(bounds, dict):
        raise TypeError("bounds has to be a pair (low, high), each of which may be a dict")
    if "x_scale" in options:
        options["x_scale"] = layout.spread(options["x_scale"], 1.0, "x_scale")
    if "callback" in options:
        options["callback"] = layout.callback(options["callback"])


def least_squares(fun: Function, x0: Any, *more: Any, jit: bool | None = None, **named: Any) -> Any:
    """``scipy.optimize.least_squares``, with the exact Jacobian unless ``jac`` is given.

    ``x0`` may also be a nest of arrays and numbers. The functions then get that structure, and
    the result has it. With ``jac_sparsity`` the Jacobian is sparse.

    Args:
        jit: Whether to compile the Jacobian. By default it is compiled once that pays.
    """
    from scipy import optimize

    if state.capture:
        return captured(optimize.least_squares, fun, x0, *more, **named)
    options = _by_name(optimize.least_squares, fun, x0, *more, **named)
    layout = layout_of(x0)
    _convert_options(options, layout)
    if options.get("jac") is None:
        args, kwargs = options.pop("args", ()), options.pop("kwargs", None) or {}
        f = Bound(array_valued, fun, layout, args, kwargs)
        exact = residuals_of(f, options.get("jac_sparsity"), jit)
        options |= {"fun": exact.value, "jac": exact.jacobian}
    else:
        options |= {"fun": layout.plain(fun), "jac": layout.plain(options["jac"])}
    return layout.result(optimize.least_squares(**options | {"x0": layout.start}))


def curve_fit(
    f: Function, xdata: Any, ydata: Any, *more: Any, jit: bool | None = None, **named: Any
) -> tuple[Any, ...]:
    """``scipy.optimize.curve_fit``, with the exact Jacobian unless ``jac`` is given.

    ``p0`` may also be a nest of arrays and numbers, and the fitted parameters then have its
    structure. A sequence is unpacked into the arguments of ``f``, and so is a dict whose keys name
    them. Anything else is one argument.

    Args:
        jit: Whether to compile the Jacobian. By default it is compiled once that pays.
    """
    from scipy import optimize

    if state.capture:
        return captured(optimize.curve_fit, f, xdata, ydata, *more, **named)
    options = _by_name(optimize.curve_fit, f, xdata, ydata, *more, **named)
    p0, jac = options.get("p0"), options.get("jac")
    layout = Layout(p0) if isinstance(p0, np.ndarray | None) else layout_of(p0, "p0")
    _convert_options(options, layout)
    if jac is None:
        model = _Model(f, p0, layout, None if options.get("nan_policy") else np.size(ydata), jit)
        options |= {"f": model, "jac": model.jacobian}
        options.pop("col_deriv", None)
        sigma = options.get("sigma")
        if sigma is not None and np.size(sigma) == 1:  # SciPy cannot scale a Jacobian by one.
            options["sigma"] = np.full(np.size(ydata), np.ravel(sigma)[0])
    elif type(layout) is not Layout:
        options["f"] = _on_numbers(f, p0, layout)
        options["jac"] = _on_numbers(jac, p0, layout) if callable(jac) else jac
    popt, *rest = optimize.curve_fit(**options | {"p0": layout.start})
    return layout.nest(popt), *rest


def _convention(f: Function, p0: Any) -> str:
    """How a model takes its parameters."""
    if isinstance(p0, dict):
        return "**" if p0.keys() <= set(list(inspect.signature(f).parameters)[1:]) else "whole"
    return "whole" if hasattr(p0, "__dataclass_fields__") else "*"


def _predict(f: Function, convention: str, layout: Layout, xdata: Any, x: Any) -> Any:
    params = layout.nest(x)
    if convention == "**":
        return captured(f, xdata, **params)
    return captured(f, xdata, *(params if convention == "*" else [params]))


def _prediction(*args: Any) -> Any:
    return captured(np.asarray, _predict(*args))


def _on_numbers(f: Function, p0: Any, layout: Layout) -> Function:
    convention = _convention(f, p0)
    return lambda xdata, *numbers: _predict(f, convention, layout, xdata, np.array(numbers))


class _Model:
    """A model as ``curve_fit`` calls it, with ``xdata`` as SciPy has converted and filtered it."""

    def __init__(
        self, f: Function, p0: Any, layout: Layout, rows: int | None, jit: bool | None
    ) -> None:
        self.__wrapped__ = f  # Without p0, SciPy counts the parameters in the signature.
        self._fixed = f, _convention(f, p0), layout
        self._rows, self._jit = rows, jit
        self._exact: Residuals | None = None

    def _on(self, xdata: Any) -> Residuals:
        if self._exact is None:
            self._exact = Residuals(Bound(_prediction, *self._fixed, xdata), self._jit)
        return self._exact

    def __call__(self, xdata: Any, *numbers: Any) -> Any:
        return self._on(xdata).value(numbers)

    def jacobian(self, xdata: Any, *numbers: Any) -> Any:
        matrix = self._on(xdata).jacobian(numbers)
        if len(matrix) == 1:  # A constant model, which SciPy broadcasts against the data.
            return np.repeat(matrix, self._rows or np.shape(xdata)[-1], axis=0)
        return matrix

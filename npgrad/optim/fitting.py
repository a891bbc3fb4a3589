"""``least_squares`` and ``curve_fit``, with exact Jacobians."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.optim.checking import Check, Outcome
from npgrad.optim.derivatives import Bound, Function, Residuals, array_valued, captured
from npgrad.optim.parameters import Layout, layout_of
from npgrad.optim.probing import Limits
from npgrad.optim.progress import Progress
from npgrad.optim.sparsity import as_reported, for_least_squares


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


def _checked(check: Check, outcome: Outcome, again: Function, options: dict[str, Any]) -> Any:
    """The result of a fit, or of a second one with differences if that is better."""
    bounds = options.get("bounds", Limits())
    low, high = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    limits = Limits(np.asarray(low, np.float64), np.asarray(high, np.float64))
    step = np.sqrt(options["epsfcn"]) if options.get("epsfcn") else options.get("diff_step")
    return check.best(outcome, again, limits, step).result


def least_squares(
    fun: Function,
    x0: Any,
    *more: Any,
    jit: bool | None = None,
    progress: bool = False,
    **named: Any,
) -> Any:
    """``scipy.optimize.least_squares``, with the exact Jacobian unless ``jac`` is given.

    ``x0`` may also be a nest of arrays and numbers. The functions then get that structure, and
    the result has it. The Jacobian is sparse with ``jac_sparsity``, and also without it if
    it is large and mostly zeros.

    The Jacobian is held against finite differences at the start and at the end. If they disagree
    and differences reach a lower cost, there is a ``GradientWarning``, and the result is theirs.
    ``nfev`` counts these calls too.

    Args:
        jit: Whether to compile the Jacobian. By default it is compiled once that pays.
        progress: Whether to print the time, the calls and the lowest cost to stderr each second.
    """
    from scipy import optimize

    if context.capture:
        return captured(optimize.least_squares, fun, x0, *more, **named)
    options = _by_name(optimize.least_squares, fun, x0, *more, **named)
    layout = layout_of(x0)
    _convert_options(options, layout)
    options["x0"] = layout.start
    status = Progress(progress, "sum of squares", lambda r: np.sum(np.square(r)))
    if options.get("jac") is not None:
        options |= {"fun": status.watch(layout.plain(fun)), "jac": layout.plain(options["jac"])}
        result = optimize.least_squares(**options)
        status.finish()
        return layout.result(result)
    args, kwargs = options.pop("args", ()), options.pop("kwargs", None) or {}
    check, f = Check(), Bound(array_valued, fun, layout, args, kwargs)
    exact = check.add(for_least_squares(f, options, jit), "the residuals")

    def fit(fun: Function, **changed: Any) -> Outcome:
        result = optimize.least_squares(**options | changed | {"fun": status.watch(fun)})
        return Outcome(result, result.x, result.cost)

    def again(x: Any, stand_ins: list[Any]) -> Outcome:
        if not exact.is_sparse:
            return fit(x0=x, fun=stand_ins[0].value, jac=stand_ins[0].jacobian)
        # SciPy's differences move many columns of a sparse Jacobian at once.
        assert exact.last is not None
        pattern = exact.last.matrix.copy()
        pattern.data[:] = 1
        return fit(x0=x, fun=stand_ins[0].value, jac="3-point", jac_sparsity=pattern)

    first = fit(fun=exact.value, jac=exact.jacobian)
    result = first.result
    if result.status != -2:  # Else the callback has ended the run.
        result = _checked(check, first, again, options)
        result.nfev = first.result.nfev + check.calls(exact)
    if options.get("jac_sparsity") is None:
        result.jac = as_reported(result.jac)
    status.finish()
    return layout.result(result)


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    *more: Any,
    jit: bool | None = None,
    progress: bool = False,
    **named: Any,
) -> tuple[Any, ...]:
    """``scipy.optimize.curve_fit``, with the exact Jacobian unless ``jac`` is given.

    ``p0`` may also be a nest of arrays and numbers, and the fitted parameters then have its
    structure. A sequence is unpacked into the arguments of ``f``, and so is a dict whose keys name
    them. Anything else is one argument.

    The Jacobian is held against finite differences at the start and at the end. If they disagree
    and differences reach a lower cost, there is a ``GradientWarning``, and the result is theirs.
    ``nfev`` counts these calls too.

    Args:
        jit: Whether to compile the Jacobian. By default it is compiled once that pays.
        progress: Whether to print the time, the calls and the lowest cost to stderr each second.
    """
    from scipy import optimize

    if context.capture:
        return captured(optimize.curve_fit, f, xdata, ydata, *more, **named)
    options = _by_name(optimize.curve_fit, f, xdata, ydata, *more, **named)
    p0, jac = options.get("p0"), options.get("jac")
    layout = Layout(p0) if isinstance(p0, np.ndarray | None) else layout_of(p0, "p0")
    _convert_options(options, layout)
    options["p0"] = layout.start
    status = Progress(progress, "sum of squares", partial(_sum_of_squares, options))
    if jac is None:
        popt, *rest = _fit_exactly(f, p0, layout, options, jit, status)
    else:
        if type(layout) is not Layout:
            options["f"] = _on_numbers(f, p0, layout)
            options["jac"] = _on_numbers(jac, p0, layout) if callable(jac) else jac
        popt, *rest = optimize.curve_fit(**options | {"f": status.watch(options["f"])})
    status.finish()
    return layout.nest(popt), *rest


def _sum_of_squares(options: dict[str, Any], prediction: Any) -> float:
    """Return the weighted misfit, or NaN if it takes a covariance or omitted data to know it."""
    data, sigma = np.asarray(options["ydata"], float), options.get("sigma")
    sigma = np.asarray(1.0 if sigma is None else sigma)
    if sigma.ndim > 1 or np.shape(prediction) != data.shape:
        return np.nan
    return float(np.sum(((prediction - data) / sigma) ** 2))


def _fit_exactly(
    f: Function,
    p0: Any,
    layout: Layout,
    options: dict[str, Any],
    jit: bool | None,
    status: Progress,
) -> tuple[Any, ...]:
    from scipy import optimize

    check, size, sigma = Check(), np.size(options["ydata"]), options.get("sigma")
    options.pop("col_deriv", None)
    if sigma is not None and np.size(sigma) == 1:  # SciPy cannot scale a Jacobian by one.
        options["sigma"] = np.full(size, np.ravel(sigma)[0])
    rows = None if options.get("nan_policy") else size

    def differentiate(xdata: Any) -> Any:
        prediction = Bound(_prediction, f, _convention(f, p0), layout, xdata)
        return check.add(Residuals(prediction, jit), "the model")

    def fit(model: _Model, start: Any) -> Outcome:
        changed = {"f": status.watch(model), "jac": model.jacobian, "p0": start}
        result = optimize.curve_fit(**options | changed | {"full_output": True})
        return Outcome(result, result[0], _cost(result[2]["fvec"], options))

    def again(x: Any, stand_ins: list[Any]) -> Outcome | None:
        with suppress(RuntimeError):  # That is how SciPy says that a fit has not converged.
            return fit(_Model(f, rows, lambda xdata: stand_ins[0]), x)
        return None

    model = _Model(f, rows, differentiate)
    first = fit(model, options["p0"])
    result = _checked(check, first, again, options)
    result[2]["nfev"] = first.result[2]["nfev"] + check.calls(model.residuals)
    return result if options.get("full_output") else result[:2]


def _cost(residuals: Any, options: dict[str, Any]) -> float:
    """What a fit has minimised, which ``curve_fit`` does not return."""
    from scipy import optimize

    if options.get("loss", "linear") == "linear":
        return float(np.sum(residuals**2) / 2)
    loss = {key: options[key] for key in ("loss", "f_scale") if key in options}
    return optimize.least_squares(lambda x: residuals, 0.0, max_nfev=1, **loss).cost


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

    def __init__(self, f: Function, rows: int | None, differentiate: Function) -> None:
        self.__wrapped__ = f  # Without p0, SciPy counts the parameters in the signature.
        self._rows, self._differentiate = rows, differentiate
        self.residuals: Any = None

    def _on(self, xdata: Any) -> Any:
        if self.residuals is None:
            self.residuals = self._differentiate(xdata)
        return self.residuals

    def __call__(self, xdata: Any, *numbers: Any) -> Any:
        return self._on(xdata).value(numbers)

    def jacobian(self, xdata: Any, *numbers: Any) -> Any:
        matrix = self._on(xdata).jacobian(numbers)
        if len(matrix) == 1:  # A constant model, which SciPy broadcasts against the data.
            return np.repeat(matrix, self._rows or np.shape(xdata)[-1], axis=0)
        return matrix

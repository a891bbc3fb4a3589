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


def _convert_options(options: dict[str, Any], layout: Layout) -> None:
    """Rewrite the options that mirror the nested parameters for the flat vector, in place."""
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


def _checked(check: Check, outcome: Outcome, rerun: Function, options: dict[str, Any]) -> Any:
    """Return the result of a fit, or of a second fit with finite differences if that is better."""
    bounds = options["bounds"]
    low, high = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    limits = Limits(np.asarray(low, np.float64), np.asarray(high, np.float64))
    step = np.sqrt(options["epsfcn"]) if options.get("epsfcn") else options.get("diff_step")
    return check.best(outcome, rerun, limits, step).result


def least_squares(
    fun: Function,
    x0: Any,
    jac: Any = None,
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    x_scale: Any = None,
    loss: str | Function = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: dict[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    callback: Function | None = None,
    workers: Any = None,
    *,
    jit: bool | None = None,
    progress: bool = False,
) -> Any:
    """Solve a nonlinear least-squares problem with SciPy, using the exact Jacobian.

    This function takes the arguments of ``scipy.optimize.least_squares``, runs SciPy's algorithm
    and returns SciPy's result. It minimises ``0.5 * sum(fun(x)**2)``, or a robust version of that
    cost. Unless `jac` is given, npgrad computes the Jacobian of `fun` in place of SciPy's finite
    differences.

    Parameters
    ----------
    fun : callable
        The residuals, ``fun(x, *args, **kwargs)``, as a one-dimensional array.
    x0 : array_like or nested containers of arrays
        The initial guess. Besides a vector, it may be an array of several dimensions, or nested
        tuples, lists, dicts and dataclasses of arrays and numbers. The functions then receive
        ``x`` in that structure.
    jac : callable or {'2-point', '3-point', 'cs'}, optional
        Your own Jacobian, ``jac(x, *args, **kwargs)``, or one of SciPy's numerical schemes. If it
        is given, npgrad does not differentiate `fun`. By default the Jacobian is exact.
    bounds : 2-tuple or scipy.optimize.Bounds, default (-inf, inf)
        The lower and the upper bounds. Each may be one number, a vector, or have the structure of
        `x0`. A dict may leave out the entries that have no bound.
    method : {'trf', 'dogbox', 'lm'}, default 'trf'
        The algorithm: trust region reflective, dogleg with rectangular trust regions, or
        Levenberg-Marquardt, which takes neither bounds nor a robust loss.
    ftol : float or None, default 1e-8
        Stop when the relative change of the cost is below this tolerance.
    xtol : float or None, default 1e-8
        Stop when the relative change of the parameters is below this tolerance.
    gtol : float or None, default 1e-8
        Stop when the scaled norm of the gradient is below this tolerance. None turns off any of
        these three tests, except with ``method='lm'``.
    x_scale : array_like or 'jac', optional
        The typical size of each parameter, as a vector or in the structure of `x0`. ``'jac'``
        takes the sizes from the Jacobian. The default is that of the installed SciPy: 1, except
        that SciPy 1.16 and later use ``'jac'`` for ``method='lm'``.
    loss : {'linear', 'soft_l1', 'huber', 'cauchy', 'arctan'} or callable, default 'linear'
        The function that is applied to each squared residual. All but ``'linear'`` reduce the
        influence of outliers.
    f_scale : float, default 1.0
        The size of residual beyond which a robust `loss` treats a point as an outlier.
    diff_step : array_like, optional
        The relative step of SciPy's finite differences. With the exact Jacobian, a value above
        1e-4 makes the check that is described in the Notes start with its longest step.
    tr_solver : {'exact', 'lsmr'}, optional
        How to solve for each step. By default it is ``'exact'`` for a dense Jacobian and
        ``'lsmr'`` for a sparse one. ``'exact'`` also keeps a large Jacobian dense.
    tr_options : dict, optional
        Keyword arguments for that solver, such as ``atol`` for ``'lsmr'``.
    jac_sparsity : array_like or sparse matrix, optional
        The pattern of the Jacobian, which is nonzero wherever an entry may be nonzero. With it,
        the Jacobian is always sparse. Without it, npgrad looks for the pattern of a large one.
    max_nfev : int, optional
        The largest number of calls of `fun` in one run of SciPy's algorithm. The default is
        SciPy's, which for ``'trf'`` and ``'dogbox'`` is 100 for each parameter.
    verbose : {0, 1, 2}, default 0
        How much SciPy prints: nothing, a final report, or a line for each iteration.
    args : tuple, default ()
        Further positional arguments for `fun` and `jac`.
    kwargs : dict, optional
        Further keyword arguments for `fun` and `jac`.
    callback : callable, optional
        Called after each iteration of ``'trf'`` or ``'dogbox'``, as ``callback(x)`` or
        ``callback(intermediate_result)``. It can end the run by raising ``StopIteration``.
        It needs SciPy 1.16 or later.
    workers : int or map-like callable, optional
        Lets SciPy compute its finite differences in parallel. The exact Jacobian does not use it.
        It needs SciPy 1.16 or later.
    jit : bool or None, default None
        Whether to compile the Jacobian with `npgrad.jit`. None starts uncompiled and compiles
        once that is expected to save time. True compiles from the first call, and warns if that
        is not possible. False never compiles.
    progress : bool, default False
        Whether to print the elapsed time, the number of calls and the lowest sum of squares so far
        to stderr, about once a second and at the end.

    Returns
    -------
    scipy.optimize.OptimizeResult
        SciPy's result, with the solution in ``x``, the cost in ``cost`` and the residuals in
        ``fun``. The fields ``x``, ``grad`` and ``active_mask`` have the structure of `x0`. The
        Jacobian ``jac`` is a matrix with one column for each number in `x0`.

    Warns
    -----
    GradientWarning
        If finite differences contradict the Jacobian and lead to a lower cost, if an entry of the
        Jacobian is not finite, or if `jac_sparsity` leaves out an entry.
    RuntimeWarning
        If a very large Jacobian is dense, or too ill-conditioned for SciPy's sparse solver.

    See Also
    --------
    curve_fit : Fit a model to data, and estimate the covariance of its parameters.
    minimize : Minimise a scalar function.

    Notes
    -----
    After the run, npgrad compares the Jacobian with finite differences at the first and the last
    point. If they disagree, it repeats the fit with finite differences, and if that reaches a
    lower cost, it warns and returns that result. ``nfev`` counts these calls too, so it can
    exceed `max_nfev`.

    Inside a function that is itself being differentiated or compiled, this is exactly SciPy's
    function, with SciPy's finite differences and a flat `x0`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> t = np.linspace(0, 2, 20)
    >>> y = 3 * np.exp(-1.5 * t)
    >>> result = npgrad.optim.least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 1])
    >>> print(result.x.round(4))
    [3.  1.5]

    The parameters can have names:

    >>> def residuals(p):
    ...     return p["amplitude"] * np.exp(-p["rate"] * t) - y
    >>> result = npgrad.optim.least_squares(residuals, {"amplitude": 1.0, "rate": 1.0})
    >>> print(result.x["rate"].round(4))
    1.5
    """
    from scipy import optimize

    options: dict[str, Any] = dict(
        fun=fun, x0=x0, bounds=bounds, method=method, ftol=ftol, xtol=xtol, gtol=gtol, loss=loss,
        f_scale=f_scale, diff_step=diff_step, tr_solver=tr_solver, tr_options=tr_options,
        jac_sparsity=jac_sparsity, max_nfev=max_nfev, verbose=verbose, args=args, kwargs=kwargs,
    )  # fmt: skip
    # SciPy rejects jac=None. Before 1.16 it also rejects x_scale=None, and lacks the other two.
    optional = {"jac": jac, "x_scale": x_scale, "callback": callback, "workers": workers}
    options |= {name: value for name, value in optional.items() if value is not None}
    if context.capture:  # Under a transform, SciPy's own function has the derivative rule.
        return captured(optimize.least_squares, **options)
    layout = layout_of(x0)
    _convert_options(options, layout)
    options["x0"] = layout.start
    status = Progress(progress, "sum of squares", lambda r: np.sum(np.square(r)))
    if jac is not None:
        options |= {"fun": status.watch(layout.plain(fun)), "jac": layout.plain(jac)}
        result = optimize.least_squares(**options)
        status.finish()
        return layout.result(result)
    del options["args"], options["kwargs"]  # They are bound here, so SciPy must not pass them.
    check, f = Check(), Bound(array_valued, fun, layout, args, kwargs or {})
    exact = check.add(for_least_squares(f, options, jit), "the residuals")

    def fit(fun: Function, **changed: Any) -> Outcome:
        result = optimize.least_squares(**options | changed | {"fun": status.watch(fun)})
        return Outcome(result, result.x, result.cost)

    def rerun(x: Any, substitutes: list[Any]) -> Outcome:
        if not exact.is_sparse:
            return fit(x0=x, fun=substitutes[0].value, jac=substitutes[0].jacobian)
        # Given the pattern, SciPy's finite differences compute many columns in one call.
        assert exact.last is not None
        pattern = exact.last.matrix.copy()
        pattern.data[:] = 1
        return fit(x0=x, fun=substitutes[0].value, jac="3-point", jac_sparsity=pattern)

    first = fit(fun=exact.value, jac=exact.jacobian)
    result = first.result
    if result.status != -2:  # -2 means that the callback has ended the run.
        result = _checked(check, first, rerun, options)
        result.nfev = first.result.nfev + check.calls(exact)
    if jac_sparsity is None:
        result.jac = as_reported(result.jac)
    status.finish()
    return layout.result(result)


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    jit: bool | None = None,
    progress: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit a model to data by SciPy's nonlinear least squares, using the exact Jacobian.

    This function takes the arguments of ``scipy.optimize.curve_fit``, runs SciPy's algorithm and
    returns SciPy's results. Unless `jac` is given, npgrad computes the Jacobian of the model in
    place of SciPy's finite differences.

    Parameters
    ----------
    f : callable
        The model, ``f(xdata, *params)``, which predicts `ydata`.
    xdata : array_like or object
        The independent variable, which `f` receives as its first argument.
    ydata : array_like
        The measured values, as a vector of length M.
    p0 : array_like or nested containers of arrays, optional
        The initial guess. By default, the signature of `f` gives the number of parameters, and
        each starts at 1, or inside its bounds. It may be nested tuples, lists, dicts and
        dataclasses of arrays and numbers. A sequence is unpacked into the arguments of `f`, and so
        is a dict whose keys name them. Anything else is passed as one argument.
    sigma : float or array_like, optional
        The uncertainty of `ydata`: one standard deviation, M standard deviations, or an M by M
        covariance matrix. By default all points have the same weight.
    absolute_sigma : bool, default False
        Whether `sigma` is the true uncertainty. If False, only its relative sizes matter, and the
        covariance of the parameters is scaled to match the scatter of the residuals.
    check_finite : bool, optional
        Whether to raise ``ValueError`` if the data contain inf or NaN. The default is True, unless
        `nan_policy` is given.
    bounds : 2-tuple or scipy.optimize.Bounds, default (-inf, inf)
        The lower and the upper bounds of the parameters. Each may be one number, a vector, or have
        the structure of `p0`. A dict may leave out the entries that have no bound.
    method : {'lm', 'trf', 'dogbox'}, optional
        The algorithm. The default is ``'lm'`` without bounds, and ``'trf'`` with them.
    jac : callable or {'2-point', '3-point', 'cs'}, optional
        Your own Jacobian of the model, which takes the same arguments as `f`, or for ``'trf'`` and
        ``'dogbox'`` one of SciPy's numerical schemes. If it is given, npgrad does not
        differentiate `f`. By default the Jacobian is exact.
    full_output : bool, default False
        Whether to return `infodict`, `mesg` and `ier` as well.
    nan_policy : {'raise', 'omit'}, optional
        Whether a NaN in the data raises an error, or its point is left out of the fit.
    jit : bool or None, default None
        Whether to compile the Jacobian with `npgrad.jit`. None starts uncompiled and compiles
        once that is expected to save time. True compiles from the first call, and warns if that
        is not possible. False never compiles.
    progress : bool, default False
        Whether to print the elapsed time, the number of calls and the lowest sum of squares so far
        to stderr, about once a second and at the end.
    **kwargs
        Options for the solver, which is ``scipy.optimize.leastsq`` for ``method='lm'`` and
        ``scipy.optimize.least_squares`` otherwise. Examples are ``maxfev`` and ``loss``.

    Returns
    -------
    popt : ndarray or nested containers of arrays
        The fitted parameters, in the structure of `p0` if that is nested.
    pcov : ndarray
        Their estimated covariance matrix, with one row for each number in `popt`.
        ``np.sqrt(np.diag(pcov))`` gives the standard errors.
    infodict : dict
        With `full_output` only: the number of calls ``nfev``, the weighted residuals ``fvec``, and
        whatever else SciPy reports.
    mesg : str
        With `full_output` only: why the solver stopped.
    ier : int
        With `full_output` only: SciPy's status code, which is 1 to 4 on success.

    Raises
    ------
    RuntimeError
        If the fit does not converge.

    Warns
    -----
    GradientWarning
        If finite differences contradict the Jacobian and lead to a better fit, or if an entry of
        the Jacobian is not finite.

    See Also
    --------
    least_squares : Minimise a sum of squared residuals.

    Notes
    -----
    After the run, npgrad compares the Jacobian with finite differences at the first and the last
    point. If they disagree, it repeats the fit with finite differences, and if that reaches a
    lower cost, it warns and returns that result. ``nfev`` counts these calls too.

    Inside a function that is itself being differentiated or compiled, this is exactly SciPy's
    function, with SciPy's finite differences and a flat `p0`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def decay(t, amplitude, rate):
    ...     return amplitude * np.exp(-rate * t)
    >>> t = np.linspace(0, 2, 20)
    >>> y = decay(t, 3.0, 1.5) + 0.05 * np.cos(40 * t)
    >>> popt, pcov = npgrad.optim.curve_fit(decay, t, y)
    >>> print(popt.round(2), np.sqrt(np.diag(pcov)).round(2))
    [3.01 1.51] [0.03 0.02]

    A dict as the initial guess gives a dict as the result:

    >>> popt, pcov = npgrad.optim.curve_fit(decay, t, y, p0={"amplitude": 1.0, "rate": 1.0})
    >>> print(popt["rate"].round(2))
    1.51
    """
    from scipy import optimize

    options: dict[str, Any] = dict(
        f=f, xdata=xdata, ydata=ydata, p0=p0, sigma=sigma, absolute_sigma=absolute_sigma,
        check_finite=check_finite, bounds=bounds, method=method, jac=jac, full_output=full_output,
        nan_policy=nan_policy, **kwargs,
    )  # fmt: skip
    if context.capture:  # Under a transform, SciPy's own function has the derivative rule.
        return captured(optimize.curve_fit, **options)
    layout = Layout(p0) if isinstance(p0, np.ndarray | None) else layout_of(p0, "p0")
    _convert_options(options, layout)
    options["p0"] = layout.start
    status = Progress(progress, "sum of squares", partial(_sum_of_squares, options))
    if jac is None:
        popt, *rest = _fit_exactly(f, p0, layout, options, jit, status)
    else:
        if type(layout) is not Layout:
            options["f"] = _with_flat_arguments(f, p0, layout)
            options["jac"] = _with_flat_arguments(jac, p0, layout) if callable(jac) else jac
        popt, *rest = optimize.curve_fit(**options | {"f": status.watch(options["f"])})
    status.finish()
    return layout.nested(popt), *rest


def _sum_of_squares(options: dict[str, Any], prediction: Any) -> float:
    """Return the weighted sum of squares, or NaN with a covariance matrix or omitted points."""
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
    """Run ``curve_fit`` with the exact Jacobian, and check that against finite differences."""
    from scipy import optimize

    check, size, sigma = Check(), np.size(options["ydata"]), options.get("sigma")
    options.pop("col_deriv", None)
    if sigma is not None and np.size(sigma) == 1:  # SciPy cannot weight a Jacobian by a scalar.
        options["sigma"] = np.full(size, np.ravel(sigma)[0])
    rows = None if options.get("nan_policy") else size

    def differentiate(xdata: Any) -> Any:
        prediction = Bound(_prediction, f, _convention(f, p0), layout, xdata)
        return check.add(Residuals(prediction, jit), "the model")

    def fit(model: _Model, start: Any) -> Outcome:
        changed = {"f": status.watch(model), "jac": model.jacobian, "p0": start}
        result = optimize.curve_fit(**options | changed | {"full_output": True})
        return Outcome(result, result[0], _cost(result[2]["fvec"], options))

    def rerun(x: Any, substitutes: list[Any]) -> Outcome | None:
        with suppress(RuntimeError):  # SciPy raises this if the fit does not converge.
            return fit(_Model(f, rows, lambda xdata: substitutes[0]), x)
        return None

    model = _Model(f, rows, differentiate)
    first = fit(model, options["p0"])
    result = _checked(check, first, rerun, options)
    result[2]["nfev"] = first.result[2]["nfev"] + check.calls(model.residuals)
    return result if options.get("full_output") else result[:2]


def _cost(residuals: Any, options: dict[str, Any]) -> float:
    """Return the cost that a fit has minimised, which ``curve_fit`` does not report."""
    from scipy import optimize

    if options.get("loss", "linear") == "linear":
        return float(np.sum(residuals**2) / 2)
    loss = {key: options[key] for key in ("loss", "f_scale") if key in options}
    return optimize.least_squares(lambda x: residuals, 0.0, max_nfev=1, **loss).cost


def _convention(f: Function, p0: Any) -> str:
    """Return how a model takes its parameters: by keyword, by position, or as one argument."""
    if isinstance(p0, dict):
        return "**" if p0.keys() <= set(list(inspect.signature(f).parameters)[1:]) else "whole"
    return "whole" if hasattr(p0, "__dataclass_fields__") else "*"


def _predict(f: Function, convention: str, layout: Layout, xdata: Any, x: Any) -> Any:
    params = layout.nested(x)
    if convention == "**":
        return captured(f, xdata, **params)
    return captured(f, xdata, *(params if convention == "*" else [params]))


def _prediction(*args: Any) -> Any:
    return captured(np.asarray, _predict(*args))


def _with_flat_arguments(f: Function, p0: Any, layout: Layout) -> Function:
    """Return a model of nested parameters as one that takes each number as an argument."""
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

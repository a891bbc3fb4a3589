"""Computes values and derivatives for SciPy's optimisers, from one call at each point."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.core.context import context
from npgrad.core.values import raw
from npgrad.core.wrapper import Wrapper
from npgrad.errors import NonDifferentiableError, describe_type, diverted_warnings
from npgrad.optim.auto_jit import AutoJit
from npgrad.optim.parameters import Layout
from npgrad.transforms.jacobians import matrix_of
from npgrad.transforms.linearize import Linearization

Function = Callable[..., Any]


def captured(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function with capture's hooks, which npgrad's own frames do not have."""
    if context.capture is None:
        return f(*args, **kwargs)
    return session.run(f, args, kwargs, tape_outlives=False)


class Bound(Wrapper):
    """A partial function, ``step(f, *fixed, *args)``, whose ``f`` and ``fixed`` jit can see."""

    def __init__(self, step: Function, f: Function, *fixed: Any) -> None:
        super().__init__(f)
        self._step, self._fixed = step, fixed

    def __call__(self, *args: Any) -> Any:
        return self._step(self._f, *self._fixed, *args)

    def _reachable(self) -> tuple[Any, ...]:
        return self._f, *self._fixed


def array_valued(f: Function, layout: Layout, args: Any, kwargs: Any, x: Any) -> Any:
    """Call ``f`` and return an array. Like SciPy, accept a list or a number as its result."""
    result = captured(f, layout.nested(x), *args, **kwargs)
    if isinstance(result, np.ma.MaskedArray):  # A masked residual is left out of the fit.
        result = captured(result.filled, 0)
    return captured(np.asarray, result)


def scalar_valued(f: Function, layout: Layout, args: Any, x: Any) -> Any:
    """Call an objective and return a scalar. Like SciPy, accept an array of one element."""
    value = captured(f, layout.nested(x), *args)
    if not isinstance(raw(value), np.generic):
        value = captured(np.asarray, value)
        if value.size != 1:
            raise ValueError("The user-provided objective function must return a scalar value.")
        value = value.reshape(())
    if value.dtype.kind not in "fiub":
        raise NonDifferentiableError(
            f"the objective has to return a real number, not {describe_type(value)}"
        )
    return value


def _record(f: Function, x: Any, *more: Any, outlives: bool) -> tuple[Linearization, Any]:
    """Run ``f`` on a new tape, with ``x`` tracked, and return the recorded call and its value."""
    call = Linearization(f, (x, *more), {}, [0], ["the parameters"], outlives)
    try:
        return call, call.finish(call.result)
    except BaseException:
        call.__exit__()
        raise


def _pull(call: Linearization, g: Any) -> Any:
    return call.gradients(call.pull([g]))[0]


def _value_and_gradient(f: Function, x: Any) -> tuple[Any, Any]:
    call, value = _record(f, x, outlives=False)
    with call:
        # A line search steps back from a value that is not finite, so no warning is needed.
        if not np.isfinite(value):
            return value, np.full(x.shape, np.nan)
        return value, _pull(call, np.result_type(value.dtype, 1.0).type(1))


def _value_and_jacobian(f: Function, matrix: Function, *args: Any) -> tuple[Any, Any]:
    call, value = _record(f, *args, outlives=False)
    with call:
        return value, matrix(call) if np.isfinite(value).all() else None


def _product(gradient: Function, v: Any, *args: Any) -> Any:
    with _record(gradient, *args, outlives=False)[0] as call:
        return _pull(call, v)


def _replace_nonfinite(f: Function, value: Any, matrix: Any, x: Any, *more: Any) -> None:
    """Replace the inf and NaN entries of a Jacobian by finite differences, in place.

    The pass that computed them has already warned. ``(dose / k) ** n`` at dose 0 has such an entry,
    and SciPy's own fit converges on it, so this one has to as well.
    """
    is_dense = isinstance(matrix, np.ndarray)
    entries = matrix if is_dense else matrix.data
    if np.isfinite(entries).all() or not np.isfinite(value).any():
        return
    places = np.nonzero(~np.isfinite(entries))
    rows, columns = places if is_dense else [axis[places] for axis in matrix.tocoo().coords]
    for j in np.unique(columns):
        for sign in 1, -1:  # The point may be on the edge of the domain.
            broken, moved = (columns == j) & ~np.isfinite(entries[places]), x.copy()
            moved[j] += sign * np.sqrt(np.finfo(x.dtype).eps) * (abs(x[j]) or 1)
            step = moved[j] - x[j]
            if broken.any():
                with np.errstate(all="ignore"), suppress(ValueError, ArithmeticError):
                    quotients = np.ravel(f(moved, *more) - value)[rows[broken]] / step
                    entries[tuple([axis[broken] for axis in places])] = quotients


class _Point:
    """The arguments of the last evaluation, as copies, since MINPACK overwrites its vector."""

    def __init__(self) -> None:
        self.args: list[Any] = []
        self._key: list[bytes] | None = None

    def forget(self) -> None:
        """Make the next ``visit`` evaluate, even at the same point."""
        self._key = None

    def visit(self, evaluate: Function, *args: Any) -> None:
        """Call ``evaluate``, unless the last evaluation was at the same point."""
        arrays = [np.array(x, np.result_type(x.dtype, 1.0)) for x in map(np.asarray, args)]
        key = [x.tobytes() for x in arrays]
        if key != self._key:
            self.args, self._key = arrays, None
            evaluate(*arrays)
            self._key = key


class Sample(NamedTuple):
    """A function's value at a point, and its Jacobian."""

    x: Any
    value: Any
    matrix: Any


class Exact:
    """A function with exact derivatives, which keeps its first and last sample for the check."""

    _auto_jit: AutoJit

    def __init__(self, f: Function) -> None:
        self.function = f
        self.first: Sample | None = None
        self.last: Sample | None = None

    def _note(self, x: Any, value: Any, matrix: Any) -> None:
        self.last = Sample(x, value, matrix)
        self.first = self.first or self.last

    def _differentiate_anew(self, *args: Any) -> None:
        raise NotImplementedError

    def value_alone(self, x: Any) -> Any:
        """Return the value from a plain call, or a recorded one if compiled loops speed it up."""
        if not self._auto_jit.policy.is_mostly_loops:
            return self.function(x)
        with diverted_warnings():  # Drop warnings about a derivative that is not needed.
            call, value = _record(self.function, x, outlives=False)
        with call:
            return value

    def sample(self, *args: Any) -> Sample:
        """Return the derivative from a new call, even at the point of the previous call."""
        self._differentiate_anew(*args)
        assert self.last is not None
        return self.last


class Objective(Exact):
    """A scalar function and its gradient, from one call at each point."""

    def __init__(self, f: Function, jit: bool | None) -> None:
        super().__init__(f)
        self._auto_jit = AutoJit(Bound(_value_and_gradient, f), jit)
        self._point = _Point()

    def _evaluate(self, x: Any) -> None:
        self._value, self._gradient = self._auto_jit(x)
        _replace_nonfinite(self.function, self._value, self._gradient[None], x)
        self._note(x, self._value, self._gradient[None])

    def _differentiate_anew(self, *args: Any) -> None:
        self._point.forget()
        self.value(*args)

    def value(self, x: Any, *_: Any) -> Any:
        self._point.visit(self._evaluate, x)
        return self._value[()]

    def gradient(self, x: Any, *_: Any) -> Any:
        self._point.visit(self._evaluate, x)
        return self._gradient.copy()


class Residuals(Exact):
    """An array-valued function and its Jacobian in the first argument, from one call at each point.

    The tape of the call is kept and differentiated on demand, so a rejected step costs no Jacobian.
    ``matrix`` computes the Jacobian of a recorded call. ``choose`` receives the first call and its
    value, and may return a function to use in place of ``matrix``.
    """

    def __init__(
        self,
        f: Function,
        jit: bool | None,
        matrix: Function = matrix_of,
        choose: Callable[[Linearization, Any], Function | None] | None = None,
    ) -> None:
        super().__init__(f)
        self._jit, self._point, self._choose = jit, _Point(), choose
        self._use(matrix)

    def _use(self, matrix: Function) -> None:
        self._matrix_of, self.is_sparse = matrix, matrix is not matrix_of
        self._auto_jit = AutoJit(Bound(_value_and_jacobian, self.function, matrix), self._jit)

    def _evaluate(self, *args: Any) -> None:
        self._call: Linearization | None = None
        self._matrix = None
        if self._choose is None and (compiled := self._auto_jit.begin_call()):
            self._value, self._matrix = compiled(*args)
            return
        self._call, self._value = self._auto_jit.eagerly(self._record)
        choose, self._choose = self._choose, None
        if choose and (matrix := choose(self._call, self._value)):
            self._use(matrix)

    def _record(self) -> tuple[Linearization, Any]:
        return _record(self.function, *self._point.args, outlives=True)

    def _differentiate_anew(self, *args: Any) -> None:
        self._point.forget()
        self.jacobian(*args)

    def value(self, *args: Any) -> Any:
        self._point.visit(self._evaluate, *args)
        return self._value.copy()  # SciPy scales residuals and Jacobians in place.

    def jacobian(self, *args: Any) -> Any:
        self._point.visit(self._evaluate, *args)
        if self._matrix is None:
            self._matrix = self._auto_jit.eagerly(self._matrix_of, self._call or self._record()[0])
            self._call = None
        _replace_nonfinite(self.function, self._value, self._matrix, *self._point.args)
        self._note(self._point.args[0], self._value, self._matrix)
        return self._matrix.copy()


class Curvature:
    """Hessian-vector products. All products at one point share one tape of the gradient."""

    def __init__(self, gradient: Function, jit: bool | None) -> None:
        self._gradient = gradient
        self._auto_jit = AutoJit(Bound(_product, gradient), jit)
        self._point = _Point()

    def _evaluate(self, *args: Any) -> None:
        self._call = _record(self._gradient, *args, outlives=True)[0]

    def prepare(self, *args: Any) -> None:
        """Record the gradient at a point."""
        self._point.visit(self._evaluate, *args)

    def product(self, v: Any, *args: Any) -> Any:
        v = np.array(v, np.float64).ravel()
        if compiled := self._auto_jit.begin_call():
            return compiled(v, *args)
        self._auto_jit.eagerly(self.prepare, *args)
        # The Hessian is symmetric, so the gradient's pullback is the product.
        return self._auto_jit.eagerly(_pull, self._call, v)

"""Solvers that call the user's code back: running them on plain data, and tracking the result."""

from __future__ import annotations

import copy
import ctypes
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from npgrad.autodiff.masked_pass import distrust
from npgrad.capture.call_hooks import call
from npgrad.capture.opaque_calls import release_loans
from npgrad.capture.shadow_buffers import INERT, involved, resolve
from npgrad.core import forks
from npgrad.core.context import context
from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.core.tape import Tape, next_order
from npgrad.core.values import Value, raw, snapshot
from npgrad.device.cpu import CPU
from npgrad.device.cuda import warn_of_host_trip
from npgrad.device.registry import device_of
from npgrad.dispatch import Op, to_host
from npgrad.errors import GradientWarning, NonDifferentiableError, warn
from npgrad.numpy_api.define import arrays_in, replace_arrays
from npgrad.numpy_api.rule_support import as_constant
from npgrad.solver_support.replay import Verbatim
from npgrad.solver_support.switches import tapes_of, watching

_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]  # quad calls these without Python.
# The others wrap what is no tuple.
_UNPACK_ARGS = ("solve_ivp", "newton", "fixed_point", "least_squares")


def solves() -> int:
    """How many calls of SciPy's solvers this thread has followed."""
    return context.counts.solves


def _forget(tape: Tape, start: int) -> None:
    """Let what was recorded since ``start`` live only as long as the values that need it."""
    nodes = tape.nodes
    while nodes and nodes[-1].order < start:
        nodes.pop()


class Solve:
    """One call of a solver. ``solve[name]`` is an argument as it was given, or its default."""

    def __init__(self, func: Any, name: str, bound: inspect.BoundArguments) -> None:
        self.func, self.name, self._bound = func, name, bound
        self.start = next_order()  # Older nodes are the parameters of the problem.
        self.tapes: set[Tape] = set()  # Those that the problem depends on, as far as is known.
        self.calls = 0
        self.visited: list[float] = []  # The times at which the right-hand side was called.

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments.get(name, self._bound.signature.parameters[name].default)

    def run(
        self,
        callbacks: Collection[str],
        hints: Collection[str] = (),
        replayed: str = "",
        time_place: int = 0,
        **changed: Any,
    ) -> Any:
        """Call the solver itself, with tracked values counting as constants.

        Args:
            callbacks: The arguments that may be or hold functions.
            hints: The arguments on which the solution does not depend, such as a first guess.
            replayed: The right-hand side of an ODE. It is replayed if it has no side effects.
            time_place: Which of its arguments is the time.
            changed: Arguments to pass in place of the user's.
        """
        given, self._time_place = {}, time_place
        for name, value in self._bound.arguments.items():
            if name != "args":  # The solver only passes those on.
                value = self.constant(value, matters=name not in hints)
                release_loans((value,), deep=False)
            given[name] = self._entered(value, name == replayed) if name in callbacks else value
        bound = inspect.BoundArguments(self._bound.signature, given | changed)
        return self.func(*bound.args, **bound.kwargs)

    def constant(self, obj: Any, matters: bool = True) -> Any:
        """Plain data in place of the tracked values in a nest."""
        if type(obj) in INERT or not involved(obj):
            return obj
        if hasattr(obj, "tocsr"):  # A sparse matrix, as a callback may return for a Jacobian.
            obj = copy.copy(call(obj.tocsr) if obj.format == "lil" else obj)
            obj.data = self.constant(obj.data, matters)
            return obj

        def strip(x: Any) -> Any:
            if matters:
                self.tapes.update(tapes_of(x))
            if not isinstance(x, Value):
                return x
            x = as_constant(to_host(x))
            return x if isinstance(x, Value) else snapshot(x)

        obj = resolve(obj)
        if isinstance(obj, tuple) and hasattr(obj, "_make"):
            return obj._make(replace_arrays(list(obj), strip))
        return replace_arrays(obj, strip)

    def entered(self, f: Any) -> Any:
        """A function inside an object, made ready as ``run`` does for the ``callbacks``."""
        return self._entered(f)

    def _entered(self, f: Any, replayed: bool = False) -> Any:
        if type(f) in (list, tuple):
            return type(f)(map(self._entered, f))
        if type(f) is dict:
            return {key: item if key == "args" else self._entered(item) for key, item in f.items()}
        if not callable(f) or isinstance(f, _C_FUNCTION):
            return f

        # The levels keep recording: what the callback caches or writes must not lose its gradient.
        def recorded(*args: Any, **kwargs: Any) -> Any:
            start = next_order()
            with watching() as switches:
                result = self.constant(call(f, *args, **kwargs))
            for switch in switches:  # A parameter may do nothing but move a jump.
                self.tapes.update(*map(tapes_of, switch.operands))
            for tape in self.tapes:
                _forget(tape, start)
            for x in args[: len(args) - len(extra)]:
                if type(x) is np.ndarray and involved(x):
                    self.refuse("a callback that writes parameters into its argument", "Copy it.")
            return result

        extra = self.args
        replay = Verbatim(lambda *point: recorded(*point, *extra), [f, extra])

        @functools.wraps(f, updated=())
        def callback(*args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            if replayed:
                self.visited.append(args[self._time_place])
            if replayed and self.tapes and not kwargs:
                return replay(*args[: len(args) - len(extra)])
            return recorded(*args, **kwargs)

        for name in ("terminal", "direction"):  # Of an event.
            if hasattr(f, name):
                setattr(callback, name, getattr(f, name))
        return callback

    @forks.cached_property
    def args(self) -> tuple[Any, ...]:
        """The extra arguments of the callback."""
        args = self["args"]
        if isinstance(args, tuple):
            return args
        if self.func.__name__ not in _UNPACK_ARGS:
            return (args,)
        return tuple(call(iter, args)) if np.iterable(args) else ()

    def evaluate(self, f: Any, *args: Any, first: bool = False) -> Any:
        """What a callback returns, as an array that keeps its tracking.

        With ``first``, the callback returns its own derivative too, which is left out.
        """
        result = call(f, *args)
        result = to_host(as_array(resolve(result[0] if first else result)))
        return result if result.dtype.kind in "fc" else result.astype(np.float64)

    def array(self, name: str) -> Any:
        """An argument as an array that keeps its tracking."""
        return as_array(resolve(self[name]))

    def refuse(self, what: str, remedy: str = "") -> NoReturn:
        message = f"npgrad cannot differentiate {self.name} with {what}. {remedy}"
        raise remember(NonDifferentiableError(message.strip()))

    def only_tape(self) -> Tape:
        """The level that differentiates the problem, for a rule that is first order only."""
        if len(self.tapes) > 1:
            raise remember(
                NonDifferentiableError(
                    f"npgrad has no second derivative of {self.name}. Use the Jacobian of the "
                    "residuals (Gauss-Newton), or finite differences of the gradient."
                )
            )
        return next(iter(self.tapes))

    def attach(self, value: Any, change: Any, doubt: str = "") -> Any:
        """The solver's ``value``, with the derivatives of ``change``.

        Using them warns if there is a ``doubt``, which completes "the derivative of <solver>".
        """
        if not tapes_of(change):
            if doubt:
                warn(f"the derivative of {self.name} {doubt}", GradientWarning)
            return value
        return _solution.labelled(self.name)(
            np.reshape(change, np.shape(value)), value, doubt=doubt
        )

    def withhold(self, result: Any, change: Any, *fields: str) -> None:
        """Refuse the derivative of those fields of a result that describe the iteration."""

        def withheld(x: Any, name: str) -> Any:
            if type(x) in (list, tuple):
                return type(x)(withheld(each, name) for each in x)
            return _by_product(change, x, name=name) if type(x) is np.ndarray else x

        for field in fields:
            if field in result and tapes_of(change):
                result[field] = withheld(result[field], f"{field} of {self.name}")


_solution = Op(
    "solution",
    lambda change, value, *, doubt: value,
    lambda g, doubt: distrust(g, True, doubt) if doubt else g,
    None,
)


def _no_derivative(g: Any, name: str) -> NoReturn:
    raise NonDifferentiableError(f"{name} has no derivative; use npgrad.stop_gradient on it")


_by_product = Op(
    "by_product", lambda change, value, *, name: value, _no_derivative, None, label="a by-product"
)


def solver(package: str, *funcs: Any) -> Callable[[Callable[[Solve], Any]], Any]:
    """Register the rule of a solver. It runs on every captured call, whatever the arguments."""

    def decorate(rule: Callable[[Solve], Any]) -> Any:
        for func in funcs:
            name, signature = f"{package}.{func.__name__}", inspect.signature(func)
            handler = functools.partial(_handle, rule, func, name, signature)
            register(func, "primitive", handler, calls_back=True)
        return rule

    return decorate


def _handle(
    rule: Callable[[Solve], Any],
    func: Any,
    name: str,
    signature: inspect.Signature,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context.counts.solves += 1
    if context.trace is not None:
        context.trace.abandon(f"it calls {name}, whose steps depend on the data")
    if any(device_of(raw(x)) is not CPU for x in arrays_in((args, kwargs))):
        warn_of_host_trip(name)
        args, kwargs = replace_arrays((args, kwargs), to_host)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        bound = None
    if bound is None:
        return func(*args, **kwargs)
    context.open_solves += 1
    try:
        return rule(Solve(func, name, bound))
    finally:
        context.open_solves -= 1

"""Registering the rule of a solver, running the solver on plain data, and tracking its result."""

from __future__ import annotations

import copy
import ctypes
import functools
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.capture.call_hooks import call
from npgrad.capture.opaque_calls import copy_borrowed
from npgrad.capture.shadow_buffers import INERT, may_be_tracked, resolve
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import forks
from npgrad.core.context import context
from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.core.tape import Tape, next_order
from npgrad.core.values import Value, live_nodes, raw, snapshot, wrap
from npgrad.device.cpu import CPU
from npgrad.device.cuda import warn_of_host_trip
from npgrad.device.registry import device_of
from npgrad.dispatch import Op, to_host
from npgrad.errors import GradientWarning, NonDifferentiableError, warn
from npgrad.numpy_api.define import arrays_in, replace_arrays
from npgrad.numpy_api.rule_support import as_constant
from npgrad.solver_support.arguments import MadeCall, WithArguments
from npgrad.solver_support.operation import as_operation
from npgrad.solver_support.recorded import Recorded, marked_like
from npgrad.solver_support.signatures import Signature
from npgrad.solver_support.switches import tapes_of, watching

# The work that jit is assumed to save on one solve, for deciding when to compile. It is small,
# since jit saves only the tracing of the callback.
SAVED_WORK = 200
# A deferred solve counts as negative work, so that npgrad's optimisers do not compile the loss.
# Under jit, the solves would no longer be differentiated in a batch.
DEFERRED_WORK = -200
_NEVER_ON_A_DEVICE = INERT | {FunctionType, np.ndarray}
_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]
# These solvers unpack any iterable ``args``. The others wrap a non-tuple in a tuple.
_UNPACK_ARGS = ("solve_ivp", "newton", "fixed_point", "least_squares")


def solves() -> int:
    """Return how many calls of SciPy's solvers have gone through their rules on this thread."""
    return context.counts.solves


def holds_tracked(obj: Any) -> bool:
    """Return whether a pytree holds tracked values or shadowed buffers."""
    return may_be_tracked(obj)


def is_c_function(f: Any) -> bool:
    """Return whether ``f`` is a ctypes function, which ``quad`` calls without Python."""
    return isinstance(f, _C_FUNCTION)


def _as_floats(x: Any) -> Any:
    """Convert a point to floats. A solver may pass its initial guess on as a list or as ints."""
    x = np.array(x) if isinstance(x, list | tuple) else x
    return x * 1.0 if np.result_type(x).kind in "iu" else x


class Solve:
    """One call of a solver. ``solve[name]`` is the argument of that name, or its default.

    Attributes
    ----------
    tapes
        The tapes that the problem is so far known to depend on. Their number is the order of the
        derivative that is being taken.
    made
        Calls of a callback whose side effects have already happened, and must not be repeated.
    """

    def __init__(self, func: Any, name: str, signature: Signature, given: dict[str, Any]) -> None:
        self.func, self.name, self._signature, self._given = func, name, signature, given
        self.is_deferred = False  # Whether the derivative is computed later, in a batch.
        self.start = next_order()  # Nodes older than this are the parameters of the problem.
        # The cache of ``cached_check``. It is set only if the solve is one operation of a trace.
        self.check_results: dict[str, bool] | None = None
        self.made: list[MadeCall] = []
        self._recorded: dict[int, Recorded] = {}
        self.tapes: set[Tape] = set()  # Those that the problem depends on, as far as is known.

    def __getitem__(self, name: str) -> Any:
        return self._given[name] if name in self._given else self._signature.defaults[name]

    def get(self, name: str, otherwise: Any = None) -> Any:
        """Return an argument, or ``otherwise`` if this solver has no parameter of that name."""
        return self[name] if name in self._signature.defaults else otherwise

    def blank(self) -> Solve:
        """Return a new call of the same solver, without arguments."""
        return Solve(self.func, self.name, self._signature, {})

    def replace(self, **arguments: Any) -> None:
        self._given = self._given | arguments

    def run(self, callbacks: Collection[str], hints: Collection[str] = (), **changed: Any) -> Any:
        """Call the solver itself, with tracked values replaced by their plain data.

        Parameters
        ----------
        callbacks
            The names of the arguments that may be functions or contain them.
        hints
            The names of the arguments on which the exact solution does not depend, such as an
            initial guess.
        changed
            Arguments to pass in place of the user's.
        """
        given = {}
        for name, value in self._given.items():
            if name in callbacks and name in changed:
                continue
            if type(value) in INERT:
                given[name] = value
                continue
            if name != "args":  # The solver only passes ``args`` on to the callback.
                value = self.constant(value, matters=name not in hints)
                copy_borrowed((value,), deep=False)
            given[name] = self.wrap_callbacks(value) if name in callbacks else value
        for recorded in self._recorded.values() if given.get("callback") else ():
            recorded.stop_replaying()  # ``callback=`` may change what the other functions read.
        result = self._signature.call(self.func, given | changed)
        for recorded in self._recorded.values():
            self.include(recorded)
        return result

    def constant(self, obj: Any, matters: bool = True) -> Any:
        """Replace the tracked values in a pytree with plain data.

        If ``matters``, the solution depends on them, so their tapes are added to ``tapes``.
        """
        if type(obj) in INERT or not may_be_tracked(obj):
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

    def plain_call(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        """Call one of the user's functions on behalf of the solver, and return plain data.

        The tapes keep recording, since a value that the function caches or stores must not lose its
        gradient.
        """
        if isinstance(f, Recorded):
            point = list(map(_as_floats, args))
            return self.recorded(f).at(*point)[1]
        if self.made and self.made[0].matches(f, args):
            return self.made.pop().result
        start = next_order()
        with watching() as deciding:
            result = self.constant(call(f, *args, **kwargs))
        # A parameter's only effect may be to move a jump, which the result does not show.
        self.tapes.update(*map(tapes_of, deciding))
        self.forget(start)
        for x in args:
            if type(x) is np.ndarray and may_be_tracked(x) and not any(x is y for y in self.args):
                self.refuse(
                    "a function that writes values that are being differentiated into its argument",
                    "Copy the argument first, as in y = y.copy().",
                )
        return result

    def forget(self, start: int) -> None:
        """Remove the nodes recorded since ``start`` from the tapes' lists, to save memory.

        Such a node then lives only as long as a value needs it.
        """
        for tape in self.tapes:
            nodes = tape.nodes
            while nodes and nodes[-1].order < start:
                nodes.pop()

    def recorded(self, f: Any, ordered: Callable[..., Any] | None = None) -> Recorded:
        """Return ``f`` as a function of the point alone, which is traced and then replayed."""
        if isinstance(f, Recorded):
            f = f.reordered(ordered) if ordered else f
        if id(f) not in self._recorded:
            new = (
                f if isinstance(f, Recorded) else Recorded(WithArguments(f, self.args, {}, ordered))
            )
            self._recorded[id(f)] = new
            new.is_pure &= not self.made
            for each in self._recorded.values():
                each.peers = list(self._recorded.values())
        return self._recorded[id(f)]

    def replayed_at_floats(self, f: Any) -> Callable[[float], Any]:
        """Return a faster ``replayed(f)``, for a caller that passes one float and no ``args``."""
        extra = self.args
        return self.recorded(f).repeated(lambda x: self.plain_call(f, x, *extra))

    def replayed(self, f: Any) -> Callable[..., Any]:
        """Return the function that the solver should call in place of ``f``.

        It replays the traces of ``f``, unless ``f`` has side effects.
        """
        recorded, extra = self.recorded(f), self.args

        def plain(*point: Any) -> Any:
            return self.plain_call(f, *point, *extra)

        at_float = self.replayed_at_floats(f)

        def callback(*args: Any) -> Any:
            if len(args) == len(extra) + 1 and type(args[0]) is float:
                return at_float(args[0])
            return recorded.value(plain, *args[: len(args) - len(extra)])

        return marked_like(f, callback)

    def cached_check(self, name: str, find: Callable[[], bool]) -> bool:
        """Return the result of ``find``, which is a check that inspects the tape.

        A replay under ``jit`` has no such tape, so it reuses the result from the traced call, which
        is stored under ``name``.
        """
        if self.check_results is None:
            return find()
        if name not in self.check_results:
            if context.replays_solver:
                raise GuardFailed
            self.check_results[name] = find()
        return self.check_results[name]

    def close(self) -> None:
        """Release the callbacks, once the solver's call has ended."""
        for recorded in () if self.check_results is not None else self._recorded.values():
            recorded.close()
        for recorded in self._recorded.values():  # A reference cycle would keep their tapes alive.
            recorded.peers = []

    def include(self, recorded: Recorded) -> None:
        """Add the active tapes that the branches of a callback depend on to ``tapes``."""
        for branch in recorded.branches:
            self.tapes.update([tape for tape in branch.tapes if tape.active])

    def wrap_callbacks(self, f: Any) -> Any:
        """Wrap each function in a pytree, so that it returns plain data to the solver."""
        if type(f) in (list, tuple):
            return type(f)(map(self.wrap_callbacks, f))
        if type(f) is dict:
            return {
                key: item if key == "args" else self.wrap_callbacks(item) for key, item in f.items()
            }
        if not callable(f) or is_c_function(f):
            return f
        if isinstance(f, Recorded):
            return self.replayed(f)

        @functools.wraps(f, updated=())
        def callback(*args: Any, **kwargs: Any) -> Any:
            return self.plain_call(f, *args, **kwargs)

        return marked_like(f, callback)

    @forks.cached_property
    def args(self) -> tuple[Any, ...]:
        """The extra arguments that the solver passes to the callback."""
        args = self.get("args", ())
        if isinstance(args, tuple):
            return args
        if self.func.__name__ not in _UNPACK_ARGS:
            return (args,)
        return tuple(call(iter, args)) if np.iterable(args) else ()

    def evaluate(self, f: Any, *args: Any, first: bool = False) -> Any:
        """Call a callback, and return its result as an array that stays tracked.

        With ``first``, the callback returns a pair of a value and its derivative, and only the
        value is kept.
        """
        result = call(f, *args)
        result = to_host(as_array(resolve(result[0] if first else result)))
        return result if result.dtype.kind in "fc" else result.astype(np.float64)

    def array(self, name: str) -> Any:
        """Return the argument ``name`` as an array that stays tracked."""
        return as_array(resolve(self[name]))

    def refuse(self, what: str, remedy: str) -> NoReturn:
        """Raise "npgrad cannot differentiate <solver> with <what>. <remedy>"."""
        message = f"npgrad cannot differentiate {self.name} with {what}. {remedy}"
        raise remember(NonDifferentiableError(message))

    def attach(self, value: Any, change: Any, caveat: str = "") -> Any:
        """Return a tracked value that equals ``value`` and has the derivatives of ``change``.

        The value of ``change`` is ignored. If there is a ``caveat``, using the derivatives issues a
        ``GradientWarning``, in which it completes "the derivative of <solver> at <line>".
        """
        if not tapes_of(change):
            if caveat:
                warn(f"the derivative of {self.name} {caveat}", GradientWarning)
            return value
        if np.shape(data := raw(change)) != np.shape(value):
            change = np.reshape(change, np.shape(value))
        elif type(data) is np.float64 and type(value) in (float, np.float64) and not caveat:
            # No operation is needed: the value can reuse the node of ``change``.
            if len(nodes := live_nodes(change)) == 1:
                return wrap(value, nodes)
        return _solution.labelled(self.name)(change, value, caveat=caveat)

    def refuse_fields(self, result: Any, change: Any, *fields: str) -> None:
        """Make some ``fields`` of a result raise an exception if they are differentiated.

        This is for fields that describe the iteration, such as an approximate Hessian. They are
        tracked on the tapes of ``change``.
        """

        op = _by_product.labelled(self.name)

        def refused(x: Any, name: str) -> Any:
            if type(x) in (list, tuple):
                return type(x)(refused(each, name) for each in x)
            return op(change, x, name=name) if type(x) is np.ndarray else x

        for field in fields:
            if field in result and tapes_of(change):
                result[field] = refused(result[field], f"{field} in the result of {self.name}")


_solution = Op(
    "solution",
    lambda change, value, *, caveat: value,
    lambda g, caveat: warn_if_used(g, True, caveat) if caveat else g,
    None,
)


def _no_derivative(g: Any, name: str) -> NoReturn:
    raise NonDifferentiableError(
        f"{name} has no derivative, since npgrad differentiates only the solution and not the "
        "solver's by-products. Compute it from the solution yourself, or pass it through "
        "npgrad.stop_gradient to treat it as a constant."
    )


_by_product = Op("by_product", lambda change, value, *, name: value, _no_derivative, None)


def solver(package: str, *funcs: Any) -> Callable[[Callable[[Solve], Any]], Any]:
    """Return a decorator that registers a function as the rule of some solvers.

    The rule runs on every captured call, even if no argument is tracked, since a callback may read
    tracked values.
    """

    def decorate(rule: Callable[[Solve], Any]) -> Any:
        for func in funcs:
            name, signature = f"{package}.{func.__name__}", Signature(func)
            handler = functools.partial(_handle, rule, func, name, signature)
            register(func, "primitive", handler, calls_back=True)
        return rule

    return decorate


def _handle(
    rule: Callable[[Solve], Any],
    func: Any,
    name: str,
    signature: Signature,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    others = [x for x in (*args, *kwargs.values()) if type(x) not in _NEVER_ON_A_DEVICE]
    if others and any(device_of(raw(x)) is not CPU for x in arrays_in(others)):
        warn_of_host_trip(name)
        args, kwargs = replace_arrays((args, kwargs), to_host)
    if (given := signature.bind(args, kwargs)) is None:
        return func(*args, **kwargs)
    solve, trace = Solve(func, name, signature, given), context.trace
    if isinstance(trace, Trace) and trace.active:
        check_results: dict[str, bool] = {}

        def run(arguments: dict[str, Any]) -> Any:
            again = Solve(func, name, signature, arguments)
            again.check_results, again.args = check_results, ()
            return _solved(rule, again)

        for result in as_operation(trace, name, run, given, solve.args, solve.made):
            return result
    return _solved(rule, solve)


def _solved(rule: Callable[[Solve], Any], solve: Solve) -> Any:
    context.counts.solves += 1
    context.open_solves += 1
    work = context.counts.work
    try:
        return rule(solve)
    finally:
        solve.close()
        context.counts.work = work + (DEFERRED_WORK if solve.is_deferred else SAVED_WORK)
        context.open_solves -= 1

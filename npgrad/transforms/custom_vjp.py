"""Operations that users define, with their own derivative rules."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from itertools import zip_longest
from types import FunctionType
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import conjugate, dtype_of, fit, zeros_for
from npgrad.autodiff.masked_pass import Masked
from npgrad.batching.directions import by_directions, count_of_directions
from npgrad.capture import session
from npgrad.capture.array_likes import as_numbers, is_subclass_instance, other_arrays
from npgrad.capture.call_hooks import entered, replace_callee
from npgrad.capture.shadow_buffers import SHADOWED, is_tracked, may_be_tracked, resolve
from npgrad.core import forks
from npgrad.core.array_types import unknown_array_error
from npgrad.core.escape_guards import observe, remember
from npgrad.core.operands import as_array, as_operand, holds_duck
from npgrad.core.parts import numbers_of
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import flatten, map_leaves
from npgrad.core.values import (
    SCALAR_TYPES,
    Duck,
    duplicate,
    is_array,
    is_differentiated,
    live_nodes,
    raw,
    snapshot,
)
from npgrad.core.wrapper import PicklesByName
from npgrad.dispatch import Op
from npgrad.errors import GradientLostError, NonDifferentiableError, function_name
from npgrad.transforms.context import context
from npgrad.transforms.finite_differences import (
    CentralDifferences,
    ElementwiseDifferences,
    contract,
)
from npgrad.transforms.output_arguments import (
    Arguments,
    Writes,
    by_place,
    call_with,
    changed_places,
    places_changed_nearby,
    refuse_aliases,
    returned_places,
)


class _Call:
    """One call of a user's primitive, apart from its array operands."""

    def __init__(
        self, primitive: CustomPrimitive, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.primitive = primitive
        arguments = by_place(args, kwargs)
        self.count = len(args)
        self.places = [place for place, value in arguments.items() if _is_operand(value)]
        self.operands = [as_operand(arguments.pop(place)) for place in self.places]
        self.static = arguments
        self.returns_tuple = False
        self.follows_writes = False  # Whether what the function writes reaches the caller's arrays.
        self.writes: Writes | None = None

    def arguments(self, operands: Any) -> tuple[list[Any], dict[str, Any]]:
        filled = {**self.static, **dict(zip(self.places, operands, strict=True))}
        return [filled.pop(i) for i in range(self.count)], filled

    def __repr__(self) -> str:
        return repr(self.static) if self.static else ""


_custom = Op(
    "custom",
    lambda *arrays, call: call.primitive._run(arrays, call),
    joint=lambda g, out, arrays, wanted, call: call.primitive._pull(g, out, arrays, wanted, call),
    multiple=True,
    dynamic=True,
    impure=True,
)


def _is_operand(value: Any) -> bool:
    if is_subclass_instance(value) and not may_be_tracked(value):
        return False  # It is passed on as it is, with its mask or its unit.
    return holds_duck(value) or (is_array(value) and value.dtype.kind in "fibcu")


def _own(x: Any) -> Any:
    return duplicate(x) if is_array(raw(x)) else x


@permanent("_CustomPrimitive")
class CustomPrimitive(PicklesByName):
    """A function that npgrad differentiates by rules that you give it.

    `npgrad.primitive` makes one. Call it as you would call the function itself.

    Parameters
    ----------
    fn : callable
        The function, as for `npgrad.primitive`.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> sine = npgrad.primitive(np.sin).defvjp(lambda g, out, x: g * np.cos(x))
    >>> print(sine(0.0), npgrad.grad(sine)(0.0))
    0.0 1.0
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"primitive takes a function, not a {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, function_name(fn)
        self._rules: Sequence[Callable[..., Any] | None] | None = None

    def defvjp(self, *rules: Callable[..., Any] | None) -> CustomPrimitive:
        """Give the exact derivatives, as one vector-Jacobian product for each argument.

        Parameters
        ----------
        *rules : callable or None
            One rule for each positional argument, or ``None`` for an argument without a derivative.
            In ``rule(g, out, *args, **kwargs)``, ``out`` is the function's result, and ``g`` is the
            gradient of the loss with respect to that result. The rule returns the gradient of the
            loss with respect to its own argument. For an elementwise function, that is ``g`` times
            the derivative. Rules that are written in NumPy calls also give higher derivatives.

        Returns
        -------
        CustomPrimitive
            This primitive, so that calls can be chained.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> length = npgrad.primitive(np.hypot).defvjp(
        ...     lambda g, out, x, y: g * x / out,
        ...     lambda g, out, x, y: g * y / out,
        ... )
        >>> print(*npgrad.grad(length, argnums=(0, 1))(3.0, 4.0))
        0.6 0.8
        """
        for rule in rules:
            if rule is not None and not callable(rule):
                raise TypeError(f"a rule of {self._name} has to be a function or None: {rule!r}")
        least, most = _positional_range(self._fn)
        if not least <= len(rules) <= most:
            raise TypeError(
                f"{self._name} takes {least if len(rules) < least else most} positional arguments, "
                f"but defvjp got {len(rules)} rules. Give one for each, or None."
            )
        self._rules = rules
        return self

    def defvjp_numeric(self) -> CustomPrimitive:
        """Differentiate this function by central differences.

        The code around it is still differentiated exactly. The differences take about four calls
        for each element of an argument. Expect about ten correct digits from a smooth float64
        function, and fewer with each higher order.

        Returns
        -------
        CustomPrimitive
            This primitive, so that calls can be chained.

        Examples
        --------
        >>> import npgrad
        >>> @npgrad.primitive
        ... def cube(x):
        ...     return x**3
        >>> print(npgrad.grad(cube.defvjp_numeric())(2.0).round(6))
        12.0
        """
        self._rules = _NumericRules(self._fn)
        return self

    def register(self) -> CustomPrimitive:
        """Use this primitive wherever code that is being differentiated calls the function.

        This is for a function that is called from code which you cannot edit, such as a compiled
        kernel inside a package. It lasts until the process ends, and does not change calls that
        are made outside npgrad.

        Returns
        -------
        CustomPrimitive
            This primitive, so that calls can be chained.

        Examples
        --------
        >>> import pickle
        >>> import npgrad
        >>> def square(x):  # npgrad cannot follow a value through pickle.
        ...     return pickle.loads(pickle.dumps(x)) ** 2
        >>> _ = npgrad.primitive(square).defvjp(lambda g, out, x: 2 * g * x).register()
        >>> print(npgrad.grad(lambda x: 10 * square(x))(3.0))
        60.0
        """
        replace_callee(self._fn, self._in_place_of_fn)
        return self

    @forks.cached_property
    def _op(self) -> Op:
        return _custom.labelled(self._name)

    def _reachable(self) -> tuple[Any, ...]:
        """Return the user's objects that a trace depends on. The function runs on each replay."""
        return (self._rules,)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_op"}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _in_place_of_fn(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take a call that was meant for the registered function, which may write to arguments."""
        if isinstance(self._fn, np.ufunc) and (len(args) > self._fn.nin or "out" in kwargs):
            out = args[self._fn.nin :] or kwargs.pop("out")
            where = kwargs.pop("where", True)
            return _delivered(self._in_place_of_fn(*args[: self._fn.nin], **kwargs), out, where)
        given = by_place(args, kwargs)
        if type(getattr(self._fn, "__func__", self._fn)) is not FunctionType:
            return self._call(tuple(map(as_numbers, args)), as_numbers(kwargs), given)
        for x in other_arrays(given.values()):  # Python code would depend on its class.
            if is_tracked(numbers_of(x)):
                raise unknown_array_error(x, f"was passed to the primitive {self._name}")
        return self._call(resolve(args), resolve(kwargs), given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any], given: Arguments | None = None) -> Any:
        """Call the primitive, and repeat its writes to arguments in the ``given`` ones, if any."""
        if context.trace is not None and context.trace.active:
            args = context.trace.with_one_traced(args, kwargs)
        call = _Call(self, args, kwargs)
        call.follows_writes = given is not None
        inside_containers = flatten(call.static)[0]
        if any(map(is_differentiated, inside_containers)):
            raise remember(
                NonDifferentiableError(
                    f"the primitive {self._name} got a value that is being differentiated inside a "
                    "container. Pass each such array as a positional argument of its own."
                )
            )
        if not any(isinstance(x, Duck) for x in call.operands):
            if context.trace is not None:
                context.trace.observer.runs_without_hooks(self._fn)
            return self._checked(
                self._fn(*args, **kwargs) if given is None else call_with(self._fn, given)
            )
        self._observe(inside_containers)
        operands, call.operands = call.operands, []
        run = functools.partial(self._op, *operands, call=call)
        outs = (
            run() if context.trace is None else context.trace.observer.run_primitive(self._fn, run)
        )
        call.static = map_leaves(_own, call.static)  # The caller may go on to change a list.
        if call.writes is not None and given is not None:
            return call.writes.deliver(outs, given)
        return outs if call.returns_tuple else outs[0]

    def _observe(self, leaves: list[Any]) -> None:
        """Tell a trace of values that a replay would not pass to the function."""
        for leaf in leaves:
            observe(leaf, f"reached the primitive {self._name} other than as an argument")

    def _checked(self, result: Any) -> Any:
        if any(map(is_differentiated, flatten(result)[0])):
            raise remember(
                GradientLostError(
                    f"a value that is being differentiated reached the primitive {self._name} "
                    "other than as an argument, for example from a closure or a global, so its "
                    "rules cannot account for it. Pass it as an argument."
                )
            )
        return result

    def _run(self, arrays: tuple[Any, ...], call: _Call) -> tuple[Any, ...]:
        # Arguments and results are copied, since the function may overwrite or reuse them.
        args, kwargs = call.arguments(map(_own, arrays))
        trace, context.trace = context.trace, None
        try:
            # With hooks, a buffer that it closes over shows as tracked, and not as NaN.
            fn = entered(self._fn) if SHADOWED and context.capture else self._fn
            result = self._checked(fn(*args, **kwargs))
        finally:
            context.trace = trace
        if call.follows_writes:
            result = self._with_writes(result, arrays, by_place(args, kwargs), call)
        self._observe(flatten(result)[0])
        call.returns_tuple = isinstance(result, tuple)
        outs = []
        for part in result if call.returns_tuple else (result,):
            try:
                outs.append(part if type(part) in SCALAR_TYPES else snapshot(raw(as_array(part))))
            except NonDifferentiableError:
                raise NonDifferentiableError(
                    f"the primitive {self._name} returned a {type(part).__name__}; it has to "
                    "return an array, a number or a tuple of them"
                ) from None
        return result._make(outs) if hasattr(result, "_make") else tuple(outs)

    def _with_writes(self, result: Any, arrays: Any, after: Arguments, call: _Call) -> Any:
        """Return the function's result, followed by the arguments that it has written to."""
        before = dict(zip(call.places, arrays, strict=True))
        places = changed_places(before, after)
        if call.writes is None:
            places += returned_places(result, before, after)
            # The function may have effects, so it runs again only if it would anyway, or has to.
            if any(map(is_array, arrays)) and (
                self._is_numeric or not (places or result is not None)
            ):
                places += places_changed_nearby(self._fn, {**after, **before}, call.places)
            if not places:
                return result
            refuse_aliases(self._name, before, places)
            call.writes = Writes([place for place in before if place in places], result, after)
        elif not set(places) <= set(call.writes.places):
            raise RuntimeError(
                f"the primitive {self._name} wrote to other arguments than at its first call. "
                "Wrap it in a function that returns the arrays it fills."
            )
        return call.writes.outputs(result, after)

    @property
    def _is_numeric(self) -> bool:
        return isinstance(self._rules, _NumericRules)

    def _pull(self, gs: Any, outs: Any, arrays: Any, wanted: Any, call: _Call) -> list[Any]:
        masked = [g for g in gs if isinstance(g, Masked)]

        def contribution(place: Any, x: Any, gs: Any) -> Any:
            if count := count_of_directions(gs):  # The user's rule expects one direction.
                return by_directions(lambda one: [contribution(place, x, one)], gs, count)[0]
            # Arguments and results are copied, as they are for the function.
            args, kwargs = call.arguments(map(_own, arrays))
            filled = [
                zeros_for(out)[()] if g is None else conjugate(g).copy()
                for g, out in zip(gs, outs, strict=True)
            ]
            g, out = tuple(filled), tuple(map(_own, outs))
            if not call.returns_tuple:
                g, out = g[0], out[0]
            if call.writes is not None and not self._is_numeric:
                if any(part is not None for part in call.writes.for_rules(gs)[1]):
                    raise NonDifferentiableError(
                        f"the primitive {self._name} both returns a result and writes to an "
                        "argument, but its rules know only the result. Use .defvjp_numeric()."
                    )
                g, out = call.writes.for_rules(g)[0], call.writes.for_rules(out)[0]
            rule = self._rule(place, call)
            try:
                gradient = _call_rule(rule, (g, out, *args), kwargs)
            except TypeError as error:
                if _positional_range(rule)[1] < 2 + len(args):
                    error.add_note(f"A rule of {self._name} is called as rule(g, out, *args).")
                raise
            return conjugate(_own(self._fitting(gradient, place, x)))

        def masked_contribution(place: Any, x: Any) -> Any:
            try:
                return contribution(place, x, gs)
            except Exception:  # noqa: BLE001 - the rule hands g to code that needs a plain array.
                plain = contribution(place, x, [getattr(g, "value", g) for g in gs])
                is_used = functools.reduce(np.logical_or, [np.any(g.used) for g in masked])
                return masked[0].restricted(plain, is_used)

        return [
            (masked_contribution(place, x) if masked else contribution(place, x, gs))
            if needed
            else None
            for place, x, needed in zip(call.places, arrays, wanted, strict=True)
        ]

    def _rule(self, place: Any, call: _Call) -> Callable[..., Any]:
        if self._is_numeric:
            fn = call.writes.returned_by(self._fn) if call.writes else self._fn
            return _NumericRules(fn)[place]
        if isinstance(place, str):
            names = [p.name for p in _positional_parameters(self._fn)[0]]
            place = names.index(place) if place in names else place
        if self._rules is None:
            problem = "it has no rules yet; give them with .defvjp(...) or .defvjp_numeric()"
        elif isinstance(place, str):
            problem = "keyword arguments have no rules here; pass it by position"
        elif place >= len(self._rules):
            problem = f"defvjp got only {len(self._rules)} rules"
        elif (rule := self._rules[place]) is None:
            problem = "its rule is None. If it is a constant, use npgrad.stop_gradient"
        else:
            return rule
        raise NonDifferentiableError(
            f"the primitive {self._name} cannot be differentiated in argument {place!r}: {problem}."
        )

    def _fitting(self, gradient: Any, place: int, x: Any) -> Any:
        whose = f"the rule for argument {place} of the primitive {self._name}"
        try:
            gradient = as_array(gradient)
        except NonDifferentiableError:
            raise TypeError(f"{whose} returned {gradient!r}, not an array") from None
        if gradient.shape != np.shape(x):
            raise ValueError(
                f"{whose} returned shape {gradient.shape}, but the argument has shape "
                f"{np.shape(x)}. If the argument was broadcast, sum over those axes."
            )
        return gradient


def _call_rule(rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a user's rule, under capture if the rule is itself differentiated or traced."""
    leaves = flatten(args)[0]
    if any(map(live_nodes, leaves)) and not any(isinstance(x, Masked) for x in leaves):
        return session.run(rule, args, kwargs)
    if context.trace is not None:
        context.trace.observer.runs_without_hooks(rule)
    return rule(*args, **kwargs)


@permanent("_NumericRules")
class _NumericRules(Sequence[Callable[..., Any]]):
    """The rules of ``defvjp_numeric``, one for each argument.

    Each contracts ``g`` with a Jacobian, so it is linear in ``g`` and forward mode works too.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, place: Any) -> Any:
        # The differences are a numeric primitive in turn, which gives the higher orders.
        sensitivities = CustomPrimitive(CentralDifferences(self._fn, place)).defvjp_numeric()
        elementwise = CustomPrimitive(ElementwiseDifferences(self._fn, place)).defvjp_numeric()

        def rule(g: Any, out: Any, /, *args: Any, **kwargs: Any) -> Any:
            gs = g if isinstance(g, tuple) else (g,)
            x = kwargs[place] if isinstance(place, str) else args[place]
            if _is_elementwise(self._fn) and not np.iscomplexobj(x):
                slopes = elementwise(*args, **kwargs)
                return fit(
                    np.real(sum(np.conjugate(g) * y for g, y in zip(gs, slopes, strict=True))),
                    np.shape(x),
                    dtype_of(x),
                )
            return contract(gs, sensitivities(*args, **kwargs), np.iscomplexobj(x))

        return rule


def _is_elementwise(fn: Any) -> bool:
    return (isinstance(fn, np.ufunc) and not fn.signature) or isinstance(fn, ElementwiseDifferences)


def _delivered(results: Any, out: Any, where: Any) -> Any:
    """Honour the ``out`` of a ufunc."""
    parts, outs = (x if type(x) is tuple else (x,) for x in (results, out))
    for part, target in zip(parts, outs, strict=False):
        if target is not None:
            entered(np.copyto)(target, part, where=where)
    given = [part if target is None else target for part, target in zip_longest(parts, outs)]
    return tuple(given) if type(results) is tuple else given[0]


def _positional_parameters(fn: Callable[..., Any]) -> tuple[list[inspect.Parameter], bool]:
    """Return a function's known positional parameters, and whether it may take more."""
    try:
        found = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return [], True
    positional = [p for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional, any(p.kind is p.VAR_POSITIONAL for p in found)


def _positional_range(fn: Callable[..., Any]) -> tuple[int, float]:
    """Return the fewest and the most positional arguments that a function takes, if known."""
    if isinstance(fn, np.ufunc):
        return fn.nin, fn.nin
    positional, starred = _positional_parameters(fn)
    return sum(p.default is p.empty for p in positional), np.inf if starred else len(positional)


def primitive(fn: Callable[..., Any]) -> CustomPrimitive:
    """Wrap a function so that npgrad differentiates it by rules that you give.

    Use it for code that npgrad cannot follow, such as C, Fortran or an external program, or where
    you know a better derivative than that of the code. Give the derivative with the result's method
    ``defvjp``, or ask for finite differences with ``defvjp_numeric``.

    Parameters
    ----------
    fn : callable
        The function. It gets plain arrays and may call anything. It returns an array, a number or
        a tuple of them. For a tuple, its rules get ``g`` and ``out`` as tuples, with zeros in ``g``
        for the results that were not used.

    Returns
    -------
    CustomPrimitive
        A function to call in place of `fn`, with the methods ``defvjp``, ``defvjp_numeric`` and
        ``register``.

    See Also
    --------
    check_grads : Check your rules against finite differences.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> @npgrad.primitive
    ... def softplus(x):
    ...     return np.logaddexp(0, x)
    >>> _ = softplus.defvjp(lambda g, out, x: g / (1 + np.exp(-x)))
    >>> npgrad.grad(lambda x: np.sum(softplus(x)))(np.zeros(2))
    array([0.5, 0.5])
    """
    return CustomPrimitive(fn)

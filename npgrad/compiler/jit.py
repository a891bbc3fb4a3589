"""``npgrad.jit``, which traces a function and replays the trace while its guards hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from npgrad.capture import session
from npgrad.compiler.attempt import Attempt, NestedAttempt, TraceHistory
from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.policy import Policy
from npgrad.compiler.repeatable_calls import call_repeatably
from npgrad.compiler.tracing.arguments import OpenedModules, flatten_arguments, is_input, repeats
from npgrad.compiler.tracing.nested_trace import can_be_traced
from npgrad.compiler.tracing.signatures import (
    nested_signature,
    plain_signature,
    signature,
    signature_without_lengths,
)
from npgrad.compiler.tracing.split_arguments import Splitting
from npgrad.compiler.variants import Variant
from npgrad.core import forks, gc_pause
from npgrad.core.context import context
from npgrad.core.pickle_names import permanent
from npgrad.core.tape import AMBIENT, Leaf
from npgrad.core.values import nodes_of
from npgrad.core.wrapper import Wrapper
from npgrad.errors import function_name, warn

P = ParamSpec("P")
R = TypeVar("R")

MAX_SIGNATURES = 16
MAX_VARIANTS = 4  # Per signature. Each variant is one path through the data-dependent branches.
MANY_TRACES = 50  # A strict function never stops tracing, so it warns after this many traces.
_FAULT = "the generated code failed"
_FOR_BACKWARD = "its arguments need gradients from a later call of backward()"
_NOT_KEPT = "the previous call gave a GradientWarning, or changed something such as a cache"
_RETRACED = "it had to be traced again too often"


@permanent("_Stats")
class Stats(NamedTuple):
    """Counts of how the calls of a compiled function ran, as its ``stats()`` returns them.

    Parameters
    ----------
    traces : int
        The number of calls that ran the Python function and recorded its operations.
    replays : int
        The number of calls that ran compiled code in place of the Python function.
    fallbacks : int
        The number of calls that ran the Python function and compiled nothing.
    reasons : dict
        Maps each reason for a trace or a fallback to the number of calls that it applied to.

    See Also
    --------
    npgrad.jit : Compile a function.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> fast = npgrad.jit(lambda x: np.sum(x**2))
    >>> results = [fast(np.ones(n)) for n in (2, 2, 2, 3)]
    >>> stats = fast.stats()
    >>> stats.traces, stats.replays, stats.fallbacks
    (2, 2, 0)
    >>> stats.reasons
    {'new shapes, dtypes or non-float arguments': 2}
    """

    traces: int
    replays: int
    fallbacks: int
    reasons: dict[str, int]


class _Cache:
    """The variants of a function, either for calls inside a transform or for all others."""

    def __init__(self, attempt: type[Attempt], policy: Policy) -> None:
        self.attempt, self.policy = attempt, policy
        self.variants: dict[Hashable, tuple[Variant, ...]] = {}
        self.latest: Variant | None = None
        self.history = TraceHistory()
        self.obstacle: str | None = None
        self.discarded: Hashable = None  # The key of the last trace, if that gave no variant.
        self.takes_other_lengths = False  # Whether any variant is stored under an any-length key.
        self._lock = forks.lock()

    def candidates(
        self, key: Hashable, setting: Hashable, args: Any, kwargs: Any
    ) -> Sequence[Variant]:
        """Return the variants whose signature matches a call."""
        found = self.variants.get(key, ())
        if self.takes_other_lengths:
            return *found, *self.variants.get(_any_length_key(setting, args, kwargs), ())
        return found

    def keep(self, key: Hashable, variant: Variant) -> None:
        """Store a variant as the most recently used, and evict the oldest if the cache is full."""
        with self._lock:
            others = [other for other in self.variants.pop(key, ()) if other is not variant]
            self.variants[key] = (variant, *others[: MAX_VARIANTS - 1])
            self.latest = variant
            if len(self.variants) > MAX_SIGNATURES:
                del self.variants[next(iter(self.variants))]

    def forget(self, key: Hashable, variant: Variant) -> None:
        with self._lock:
            if others := tuple(x for x in self.variants.pop(key, ()) if x is not variant):
                self.variants[key] = others
            self.latest = None

    def give_up(self, reason: str) -> None:
        self.obstacle, self.variants, self.latest = reason, {}, None


def _any_length_key(setting: Hashable, args: Any, kwargs: Any) -> Hashable:
    return "of any length", signature_without_lengths(args, kwargs), setting


def _nested_key(cache: _Cache, args: Any, kwargs: Any) -> tuple[Hashable, list[Any]]:
    """Return the signature and the inputs of a call inside a transform."""
    leaves, tree = cache.history.flatten(args, kwargs)
    opened = OpenedModules(leaves)
    return nested_signature(leaves, tree, opened), [*filter(is_input, leaves), *opened.parameters]


@permanent("_Compiled")
class Compiled(Wrapper, Generic[P, R]):
    """A compiled function, as `npgrad.jit` returns it.

    Call it like the original function, whose name, docstring and signature it keeps. It can be
    differentiated, pickled, used as a method and called from several threads. Create one with
    `npgrad.jit`, and not by calling this class.

    See Also
    --------
    npgrad.jit : Compile a function.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> @npgrad.jit
    ... def energy(x):
    ...     return np.sum(x**2)
    >>> float(energy(np.array([1.0, 2.0])))
    5.0
    >>> energy.stats().traces
    1
    """

    def __init__(
        self, f: Callable[P, R], strict: bool, quiet: bool = False, policy: Policy | None = None
    ) -> None:
        """Wrap ``f``. The last two parameters are for npgrad's own callers.

        With ``quiet``, a function that cannot be compiled runs uncompiled without a warning. A
        caller that has decided by itself to compile passes the ``policy`` that it decided by.
        """
        super().__init__(f)
        self._strict, self._quiet = strict, quiet
        self._outermost = _Cache(Attempt, policy or Policy(asked=True))
        self._nested = _Cache(NestedAttempt, Policy(asked=True))
        self._returns_tape = False
        self._traces = self._replays = self._fallbacks = 0
        self._reasons: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._f, self._strict, self._quiet)

    def stats(self) -> Stats:
        """Return how often the function was traced, replayed and run uncompiled, and why.

        Use this to find out why a compiled function is not as fast as expected. After the first few
        calls, only the number of replays should grow.

        Returns
        -------
        Stats
            A named tuple of ``traces``, ``replays``, ``fallbacks`` and ``reasons``, which counts
            all calls so far.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> settings = {"scale": 2.0}
        >>> fast = npgrad.jit(lambda x: settings["scale"] * x)
        >>> results = [fast(np.ones(3)) for _ in range(5)]
        >>> fast.stats().traces, fast.stats().replays
        (1, 4)
        >>> settings["scale"] = 3.0
        >>> fast(np.ones(3))
        array([3., 3., 3.])
        >>> fast.stats().reasons["settings changed"]
        1
        """
        return Stats(self._traces, self._replays, self._fallbacks, dict(self._reasons))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not context.compiles:
            return self._call_uncompiled("it was called under no_compile", args, kwargs)
        if context.capture or context.transforms:
            return self._call_nested(args, kwargs)
        if (found := plain_signature(args, kwargs)) is not None:
            key, inputs = found
        else:
            leaves, tree = self._outermost.history.flatten(args, kwargs)
            if any(map(self._is_tracked, leaves)):
                return self._call_uncompiled(_FOR_BACKWARD, args, kwargs)
            key, inputs = ("nested", signature(leaves, tree)), list(filter(is_input, leaves))
        return self._replay_or_trace(self._outermost, key, inputs, args, kwargs)[0]

    def _call_nested(self, args: Any, kwargs: Any) -> Any:
        if context.choices is None:
            return self._run_nested(args, kwargs)[0]

        def repeat(variant: Variant | None, inputs: list[Any]) -> Any:
            if variant is not None:
                with suppress(GuardFailed):
                    result = variant.replay(inputs)
                    self._replays += 1
                    return result
            return self._call_uncompiled(
                "checkpoint repeated a call that ran uncompiled", args, kwargs
            )

        serve = partial(self._run_nested, args, kwargs)
        return call_repeatably(
            context.choices, self, _nested_key(self._nested, args, kwargs)[1], serve, repeat
        )

    def _run_nested(self, args: Any, kwargs: Any) -> tuple[Any, Variant | None]:
        if context.trace is not None:
            reason = "it was traced as part of the function that calls it"
        elif context.listener is not None:
            reason = "it is compiled as part of the function that was given to a SciPy solver"
        elif not (context.capture and context.transforms):
            reason = _FOR_BACKWARD
        else:
            key, inputs = _nested_key(self._nested, args, kwargs)
            if all(map(can_be_traced, inputs)):
                return self._replay_or_trace(self._nested, key, inputs, args, kwargs)
            reason = (
                "a writable argument uses memory that NumPy does not own, or is a view of an "
                "array of another dtype"
            )
        return self._call_uncompiled(reason, args, kwargs), None

    def _replay_or_trace(
        self, cache: _Cache, key: Hashable, inputs: Sequence[Any], args: Any, kwargs: Any
    ) -> tuple[Any, Variant | None]:
        """Return the result of a call, and the variant that was replayed for it, if any."""
        policy = cache.policy
        policy.calls += 1
        if cache.obstacle or (policy.is_over_budget and not self._strict):
            return self._call_uncompiled(cache.obstacle or _RETRACED, args, kwargs), None
        has_repeats = len(inputs) > 1 and len(set(map(id, inputs))) < len(inputs)
        aliases = repeats(inputs) if has_repeats else ()
        setting = aliases, "raise" in np.geterr().values(), context.recording
        key = key, setting
        reason = (
            _NOT_KEPT if key == cache.discarded else "new shapes, dtypes or non-float arguments"
        )
        for variant in cache.candidates(key, setting, args, kwargs):
            if changes := variant.changes():
                reason = f"{changes[0].name} changed"
                cache.history.add(changes)
                continue
            try:
                result = variant.replay(inputs)
            except GuardFailed as failure:
                reason = "the data led to another branch, mask size or integer value"
                if failure.__cause__ is not None:
                    reason = f"an operation raised {type(failure.__cause__).__name__}"
                continue
            except CompilerFault as fault:
                self._report(cache, fault)
                return self._call_uncompiled(_FAULT, args, kwargs), None
            self._replays += 1
            if variant is not cache.latest:
                is_exact = variant in cache.variants.get(key, ())
                cache.keep(key if is_exact else _any_length_key(setting, args, kwargs), variant)
            return result, variant
        return self._trace(cache, key, setting, reason, args, kwargs), None

    def _call_uncompiled(self, reason: str, args: Any, kwargs: Any) -> Any:
        """Call the function itself, under capture if an outer level has to see its operations."""
        self._fallbacks += 1
        self._reasons[reason] += 1
        if context.capture is not None:
            return context.capture.call(self._f, *args, **kwargs)
        if context.transforms or any(map(self._is_tracked, flatten_arguments((args, kwargs))[0])):
            return session.run(self._f, args, kwargs)
        return self._f(*args, **kwargs)

    def _replays_without_effects(self) -> bool:
        return self._outermost.latest is not None and not self._outermost.latest.written

    def _is_tracked(self, x: Any) -> bool:
        """Return whether an argument is tracked, so that the call has to run uncompiled.

        A leaf of ``backward()`` counts only if the function is known to return a value on which its
        caller will call ``backward()``.
        """
        for node in nodes_of(x):
            if type(node) is Leaf:
                if self._returns_tape and context.recording:
                    return True
            elif node.level is AMBIENT or node.level.active:
                return True
        return False

    def _trace(
        self, cache: _Cache, key: Hashable, setting: Hashable, reason: str, args: Any, kwargs: Any
    ) -> Any:
        if cache.history.has_new_objects(args, kwargs):  # From now on their numbers are inputs.
            return (
                self(*args, **kwargs)
                if cache is self._outermost
                else self._run_nested(args, kwargs)[0]
            )
        attempt = cache.attempt(self._f, args, kwargs, cache.history)
        attempt.watch_lengths(any_length_key := _any_length_key(setting, args, kwargs))
        self._traces += 1
        self._reasons[reason] += 1
        if self._strict and self._traces == MANY_TRACES > self._replays:
            [(commonest, _)] = self._reasons.most_common(1)
            warn(
                f"jit keeps tracing {function_name(self._f)} again, which is slow. The most "
                f"frequent reason: {commonest}. Pass what changes between calls as a float or as "
                "an array of a fixed shape, and use np.where for a branch that keeps changing.",
                RuntimeWarning,
            )
        try:
            result = gc_pause.paused(attempt.run)()
        except TypeError:  # Some code may have rejected a traced length, since it needs an int.
            cache.history.samples.may_trace_lengths &= not attempt.has_traced_lengths
            raise
        cache.policy.note_trace(attempt.work)
        try:
            variant = gc_pause.paused(attempt.compile)()
        except CompilerFault as fault:
            self._report(cache, fault)
            return result
        if attempt.returns_tape and attempt.takes_leaves:
            self._returns_tape = True
        elif attempt.obstacle and attempt.has_traced_lengths:
            cache.history.samples.may_trace_lengths = False  # It may compile with plain ints.
        elif attempt.obstacle and attempt.has_split_arguments:
            cache.history.splitting = Splitting.NONE  # It may compile with them as constants.
        elif attempt.obstacle:
            self._give_up(cache, attempt)
        elif variant is not None:
            cache.takes_other_lengths |= attempt.takes_other_lengths
            cache.keep(any_length_key if attempt.takes_other_lengths else key, variant)
            for tape in attempt.closes_over:  # The variant refers to values that end with the tape.
                tape.on_release.append(partial(cache.forget, key, variant))
        cache.discarded = key if variant is None and not attempt.obstacle else None
        return result

    def _report(self, cache: _Cache, fault: CompilerFault) -> None:
        """Raise or warn of a fault in generated code, even if the function is ``quiet``."""
        if self._strict:
            raise fault
        cache.give_up(_FAULT)
        warn_of(fault)

    def _give_up(self, cache: _Cache, attempt: Attempt) -> None:
        assert attempt.obstacle is not None
        is_nested = isinstance(attempt, NestedAttempt)
        where = " while it is being differentiated" * is_nested
        message = f"jit cannot compile {function_name(self._f)}{where}: {attempt.obstacle}"
        if self._strict and not attempt.declined:
            raise RuntimeError(message)
        cache.give_up(attempt.obstacle)
        if self._strict or not (self._quiet or is_nested):
            warn(f"{message}. It runs uncompiled.", RuntimeWarning)


def jit(f: Callable[P, R], *, strict: bool = False) -> Compiled[P, R]:
    """Compile a function, so that repeated calls run faster.

    The first call runs `f` and records its operations, which is called a *trace*. Later calls
    *replay* those operations as compiled code, without running the Python in `f`. `f` is traced
    again if the shapes, dtypes or non-float values of its arguments are new, if a branch on the
    data goes another way, or if a global or an attribute that it has read has changed. So `f` needs
    no rewriting, and a call gives what `f` would give, apart from the differences in the Notes.

    Parameters
    ----------
    f : callable
        The function to compile. It may branch on values, use masks and write to arrays in place. To
        compile a gradient, pass ``npgrad.grad(f)``.
    strict : bool, default False
        If true, raise an error if `f` cannot be compiled, instead of running it uncompiled. A
        strict function also never stops tracing, however often that is needed.

    Returns
    -------
    Compiled
        A function that takes the arguments of `f`. Its ``stats()`` method says how often it was
        traced, replayed and run uncompiled, and why.

    Raises
    ------
    RuntimeError
        From a call of the compiled function, if `strict` is true and `f` cannot be compiled. `f`
        has run once by then.

    Warns
    -----
    RuntimeWarning
        Once, if `f` cannot be compiled and `strict` is false. That is so if `f` draws random
        numbers, prints, reads a file or appends to a global list, for example. From then on `f`
        runs uncompiled. A strict function warns if it has been traced 50 times and replayed less
        often.

    See Also
    --------
    npgrad.graph : Show the operations that a function runs.
    npgrad.explain : Report what is compiled in a gradient, and what is not.
    npgrad.no_compile : Switch all compilation off.

    Notes
    -----
    A replay differs from a call of `f` in these ways:

    - Results can differ by rounding. Sums are added in another order, and functions such as ``exp``
      and ``sin`` are computed to within 3 units in the last place.
    - It issues `npgrad.GradientWarning`, but no other warning from `f` or from NumPy.
    - It returns a copy where `f` returns a view of an argument or of a global array. Lists and
      dicts in the result are always new.
    - It does not notice a change to the settings of NumPy, SciPy, pandas or ``decimal``, or to
      state inside their compiled objects. The manual's page on jit lists a few rarer cases.
    - It does not advance the counters or fill the caches that installed packages keep for
      themselves.

    When a compiled function is called inside `npgrad.grad` or a similar function, its derivative is
    compiled too. If `f` cannot be compiled there, it runs uncompiled without a warning, and a
    strict function raises as usual. A few things, such as writing to a global array, prevent
    compiling only there. For those a strict function warns, and does not raise.

    Even a strict function calls `f` without a warning under `npgrad.no_compile`, and if its
    arguments need gradients from a later call of ``backward()``.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> def loss(x):
    ...     return np.sum(x**2) if x[0] > 0 else np.sum(x)
    >>> gradient = npgrad.jit(npgrad.grad(loss))
    >>> gradient(np.array([1.0, 2.0]))  # Traces and compiles.
    array([2., 4.])
    >>> gradient(np.array([3.0, 4.0]))  # Replays.
    array([6., 8.])
    >>> gradient(np.array([-1.0, 4.0]))  # Takes the other branch, and so traces again.
    array([1., 1.])
    >>> gradient.stats().traces, gradient.stats().replays
    (2, 1)
    """
    return Compiled(f, strict)

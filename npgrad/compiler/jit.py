"""``jit``: trace a function, and replay the trace for as long as its guards hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from npgrad.capture import session
from npgrad.compiler.attempt import Attempt, Findings, NestedAttempt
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
MAX_VARIANTS = 4  # For one signature: ways through the data-dependent branches.
MANY_TRACES = 50  # A strict function cannot back off, so it says so.
_FAULT = "the generated code failed"
_FOR_BACKWARD = "a later backward() has to reach its arguments"


@permanent("_Stats")
class Stats(NamedTuple):
    """How the calls of a compiled function went."""

    traces: int
    replays: int
    fallbacks: int  # Calls that ran uncompiled.
    reasons: dict[str, int]  # Why it traced or fell back, and how often.


class _Cache:
    """The variants of a function, either for calls inside a transform or for all others."""

    def __init__(self, attempt: type[Attempt], policy: Policy) -> None:
        self.attempt, self.policy = attempt, policy
        self.variants: dict[Hashable, tuple[Variant, ...]] = {}
        self.latest: Variant | None = None
        self.findings = Findings()
        self.obstacle: str | None = None
        self.takes_other_lengths = False  # Whether any variant is kept under a loose key.
        self._lock = forks.lock()

    def candidates(
        self, key: Hashable, setting: Hashable, args: Any, kwargs: Any
    ) -> Sequence[Variant]:
        """The variants that may serve a call."""
        found = self.variants.get(key, ())
        if self.takes_other_lengths:
            return *found, *self.variants.get(_loose_key(setting, args, kwargs), ())
        return found

    def keep(self, key: Hashable, variant: Variant) -> None:
        """Put a variant first, and forget the least recently used."""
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


def _loose_key(setting: Hashable, args: Any, kwargs: Any) -> Hashable:
    return "of any length", signature_without_lengths(args, kwargs), setting


def _nested_key(cache: _Cache, args: Any, kwargs: Any) -> tuple[Hashable, list[Any]]:
    """The signature of a call inside a transform, and its inputs."""
    leaves, tree = cache.findings.flatten(args, kwargs)
    opened = OpenedModules(leaves)
    return nested_signature(leaves, tree, opened), [*filter(is_input, leaves), *opened.parameters]


@permanent("_Compiled")
class Compiled(Wrapper, Generic[P, R]):
    """What ``jit`` returns.

    Args:
        quiet: What cannot be compiled runs uncompiled without a warning.
        policy: That of a caller in npgrad which has decided by itself to compile.
    """

    def __init__(
        self, f: Callable[P, R], strict: bool, quiet: bool = False, policy: Policy | None = None
    ) -> None:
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
        """How often the function was traced, replayed and run uncompiled, and why."""
        return Stats(self._traces, self._replays, self._fallbacks, dict(self._reasons))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not context.compiles:
            return self._inline("it was called under no_compile", args, kwargs)
        if context.capture or context.transforms:
            return self._call_nested(args, kwargs)
        if (found := plain_signature(args, kwargs)) is not None:
            key, inputs = found
        else:
            leaves, tree = self._outermost.findings.flatten(args, kwargs)
            if any(map(self._is_tracked, leaves)):
                return self._inline(_FOR_BACKWARD, args, kwargs)
            key, inputs = ("nested", signature(leaves, tree)), list(filter(is_input, leaves))
        return self._serve(self._outermost, key, inputs, args, kwargs)[0]

    def _call_nested(self, args: Any, kwargs: Any) -> Any:
        if context.choices is None:
            return self._serve_nested(args, kwargs)[0]

        def repeat(variant: Variant | None, inputs: list[Any]) -> Any:
            if variant is not None:
                with suppress(GuardFailed):
                    result = variant.replay(inputs)
                    self._replays += 1
                    return result
            return self._inline("checkpoint repeated a call that was not replayed", args, kwargs)

        serve = partial(self._serve_nested, args, kwargs)
        return call_repeatably(
            context.choices, self, _nested_key(self._nested, args, kwargs)[1], serve, repeat
        )

    def _serve_nested(self, args: Any, kwargs: Any) -> tuple[Any, Variant | None]:
        if context.trace is not None:
            reason = "it became part of an outer trace"
        elif context.listener is not None:
            reason = "a solver compiles it as part of its callback"
        elif not (context.capture and context.transforms):
            reason = _FOR_BACKWARD
        else:
            key, inputs = _nested_key(self._nested, args, kwargs)
            if all(map(can_be_traced, inputs)):
                return self._serve(self._nested, key, inputs, args, kwargs)
            reason = "a writable argument lies in foreign memory, or in an array of another dtype"
        return self._inline(reason, args, kwargs), None

    def _serve(
        self, cache: _Cache, key: Hashable, inputs: Sequence[Any], args: Any, kwargs: Any
    ) -> tuple[Any, Variant | None]:
        """The result of a call, and the variant that was replayed for it, if one was."""
        policy = cache.policy
        policy.calls += 1
        if cache.obstacle or (policy.is_in_debt and not self._strict):
            return self._inline(cache.obstacle or "its guards keep failing", args, kwargs), None
        has_repeats = len(inputs) > 1 and len(set(map(id, inputs))) < len(inputs)
        aliases = repeats(inputs) if has_repeats else ()
        setting = aliases, "raise" in np.geterr().values(), context.recording
        key, reason = (key, setting), "new shapes, dtypes or non-float arguments"
        for variant in cache.candidates(key, setting, args, kwargs):
            if changes := variant.changes():
                reason = f"{changes[0].name} changed"
                cache.findings.add(changes)
                continue
            try:
                result = variant.replay(inputs)
            except GuardFailed as failure:
                reason = "a branch, a mask or a count went another way"
                if failure.__cause__ is not None:
                    reason = f"an operation raised {type(failure.__cause__).__name__}"
                continue
            except CompilerFault as fault:
                self._report(cache, fault)
                return self._inline(_FAULT, args, kwargs), None
            self._replays += 1
            if variant is not cache.latest:
                is_exact = variant in cache.variants.get(key, ())
                cache.keep(key if is_exact else _loose_key(setting, args, kwargs), variant)
            return result, variant
        return self._trace(cache, key, setting, reason, args, kwargs), None

    def _inline(self, reason: str, args: Any, kwargs: Any) -> Any:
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
        """A leaf of ``backward()`` counts only if the function leaves that call to its caller."""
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
        if cache.findings.has_new_objects(args, kwargs):  # Their numbers become inputs.
            return (
                self(*args, **kwargs)
                if cache is self._outermost
                else self._serve_nested(args, kwargs)[0]
            )
        attempt = cache.attempt(self._f, args, kwargs, cache.findings)
        attempt.watch_lengths(loose_key := _loose_key(setting, args, kwargs))
        self._traces += 1
        self._reasons[reason] += 1
        if self._strict and self._traces == MANY_TRACES > self._replays:
            [(commonest, _)] = self._reasons.most_common(1)
            warn(f"jit keeps tracing {function_name(self._f)} again: {commonest}", RuntimeWarning)
        try:
            result = gc_pause.paused(attempt.run)()
        except TypeError:  # Some code may have insisted on a plain int.
            cache.findings.samples.may_trace_lengths &= not attempt.has_traced_lengths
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
            cache.findings.samples.may_trace_lengths = False  # With plain ints it may compile.
        elif attempt.obstacle and attempt.has_split_arguments:
            cache.findings.splitting = Splitting.NONE  # With those as constants it may compile.
        elif attempt.obstacle:
            self._give_up(cache, attempt)
        elif variant is not None:
            cache.takes_other_lengths |= attempt.takes_other_lengths
            cache.keep(loose_key if attempt.takes_other_lengths else key, variant)
            for tape in attempt.closes_over:  # The variant holds values that end with the tape.
                tape.on_release.append(partial(cache.forget, key, variant))
        return result

    def _report(self, cache: _Cache, fault: CompilerFault) -> None:
        """Unlike an obstacle in the function, a fault is never passed over quietly."""
        if self._strict:
            raise fault
        cache.give_up(_FAULT)
        warn_of(fault)

    def _give_up(self, cache: _Cache, attempt: Attempt) -> None:
        assert attempt.obstacle is not None
        is_nested = isinstance(attempt, NestedAttempt)
        where = " inside a transform" * is_nested
        message = f"jit cannot compile {function_name(self._f)}{where}: {attempt.obstacle}"
        if self._strict and not attempt.declined:
            raise RuntimeError(message)
        cache.give_up(attempt.obstacle)
        if self._strict or not (self._quiet or is_nested):
            warn(f"{message}. It runs uncompiled.", RuntimeWarning)


def jit(f: Callable[P, R], *, strict: bool = False) -> Compiled[P, R]:
    """``f``, compiled. It gives what ``f`` gives on every call.

    The first call for each set of shapes, dtypes and non-float arguments runs ``f`` and records
    it. Later ones replay the record, unless a branch goes another way or something that ``f`` has
    read has changed. What cannot be replayed runs uncompiled, with one warning. The result's
    ``stats()`` says how often each of these happened, and why. Inside a transform such as
    ``grad``, the backward pass is compiled too, and running uncompiled gives no warning.

    Args:
        strict: Raise ``RuntimeError`` if ``f`` cannot be compiled, and warn if only a transform
            around it keeps it from being replayed.
    """
    return Compiled(f, strict)

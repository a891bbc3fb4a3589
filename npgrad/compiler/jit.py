"""``jit``: trace a function, and replay the trace for as long as its guards hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.compiler.ir.graph import GuardFailed
from npgrad.compiler.runtime.faults import CompilerFault, warn_of
from npgrad.compiler.runtime.program import flat_signature, signature
from npgrad.compiler.tracing.arguments import flatten_arguments, repeats
from npgrad.compiler.tracing.trace import is_input
from npgrad.compiler.variants import Attempt, Variant, Volatile
from npgrad.core import forks, gc_pause
from npgrad.core.tape import AMBIENT, Leaf, state
from npgrad.core.values import nodes_of
from npgrad.core.wrapper import Wrapper
from npgrad.errors import function_name, warn

MAX_SIGNATURES = 16
MAX_VARIANTS = 4  # For one signature: ways through the data-dependent branches.
FREE_TRACES = 16  # After these, the time for further ones has to be earned.
MANY_TRACES = 50  # A strict function cannot back off, so it says so.
OVERHEAD = 0.1  # The share of the uncompiled time that may go to traces and failed replays.
_FAULT = "the generated code failed"


class Stats(NamedTuple):
    """How the calls of a compiled function went."""

    traces: int
    replays: int
    fallbacks: int  # Calls that ran uncompiled.
    reasons: dict[str, int]  # Why it traced or fell back, and how often.


class _Compiled(Wrapper):
    def __init__(self, f: Callable[..., Any], strict: bool, quiet: bool = False) -> None:
        super().__init__(f)
        self._strict, self._quiet = strict, quiet
        self._lock = forks.lock()
        self._variants: dict[Hashable, tuple[Variant, ...]] = {}
        self._latest: Variant | None = None
        self._volatile = Volatile()
        self._obstacle: str | None = None
        self._returns_tape = False
        self._traces = self._replays = self._fallbacks = 0
        self._reasons: Counter[str] = Counter()
        self._credit = 0.0  # Seconds that may still be lost to misses.
        self._plain_seconds = 0.0  # Of an uncompiled call, once there has been one.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._f, self._strict, self._quiet)

    def stats(self) -> Stats:
        """How often the function was traced, replayed and run uncompiled, and why."""
        return Stats(self._traces, self._replays, self._fallbacks, dict(self._reasons))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else flat_signature(args)
        inputs: Any = args
        tracked = state.capture or state.transforms
        if key is None:
            leaves, tree = flatten_arguments((args, kwargs))
            tracked = tracked or any(map(self._is_tracked, leaves))
        if tracked:  # An outer level has to see each operation.
            self._count_fallback("it was called inside a transform, or on a tracked Array")
            return session.run(self._f, args, kwargs, tape_outlives=state.capture is None)
        if self._obstacle:
            self._count_fallback(self._obstacle)
            return self._f(*args, **kwargs)
        if self._credit < 0:
            return self._back_off(args, kwargs)
        if key is None:
            key, inputs = ("nested", signature(leaves, tree)), list(filter(is_input, leaves))
        has_repeats = len(inputs) > 1 and len(set(map(id, inputs))) < len(inputs)
        aliases = repeats(inputs) if has_repeats else ()
        key = key, aliases, "raise" in np.geterr().values(), state.recording
        reason, start = "new shapes, dtypes or non-float arguments", perf_counter()
        for variant in self._variants.get(key, ()):
            if changes := variant.changes():
                reason = f"{changes[0].name} changed"
                self._volatile.add(changes)
                continue
            try:
                result = variant.replay(inputs)
            except GuardFailed as failure:
                reason = "a branch, a mask or a count went another way"
                if failure.__cause__ is not None:
                    reason = f"an operation raised {type(failure.__cause__).__name__}"
                continue
            except CompilerFault as fault:
                self._report(fault)
                self._count_fallback(_FAULT)
                break
            self._replays += 1
            self._credit += OVERHEAD * self._plain_seconds
            if variant is not self._latest:
                self._keep(key, variant)
            return result
        if self._obstacle:
            return self._f(*args, **kwargs)
        try:
            return self._trace(key, reason, args, kwargs)
        finally:
            if self._traces > FREE_TRACES and not self._strict:
                self._credit -= perf_counter() - start

    def _replays_without_effects(self) -> bool:
        return self._latest is not None and not self._latest.writes

    def _is_tracked(self, x: Any) -> bool:
        """A leaf of ``backward()`` counts only if the function leaves that call to its caller."""
        for node in nodes_of(x):
            if type(node) is Leaf:
                if self._returns_tape and state.recording:
                    return True
            elif node.level is AMBIENT or node.level.active:
                return True
        return False

    def _count_fallback(self, reason: str) -> None:
        self._fallbacks += 1
        self._reasons[reason] += 1

    def _back_off(self, args: Any, kwargs: Any) -> Any:
        self._count_fallback("its guards keep failing")
        start = perf_counter()
        result = self._f(*args, **kwargs)
        self._plain_seconds = perf_counter() - start
        self._credit += OVERHEAD * self._plain_seconds
        return result

    def _trace(self, key: Hashable, reason: str, args: Any, kwargs: Any) -> Any:
        attempt = Attempt(self._f, args, kwargs, self._volatile)
        self._traces += 1
        self._reasons[reason] += 1
        if self._strict and self._traces == MANY_TRACES > self._replays:
            [(commonest, _)] = self._reasons.most_common(1)
            warn(f"jit keeps tracing {function_name(self._f)} again: {commonest}", RuntimeWarning)
        result = gc_pause.paused(attempt.run)()
        try:
            variant = gc_pause.paused(attempt.compile)()
        except CompilerFault as fault:
            self._report(fault)
            return result
        if attempt.returns_tape and attempt.takes_leaves:
            self._returns_tape = True
        elif attempt.obstacle:
            self._give_up(attempt.obstacle)
        elif variant is not None:
            self._keep(key, variant)
        return result

    def _keep(self, key: Hashable, variant: Variant) -> None:
        """Put a variant first, and forget the least recently used."""
        with self._lock:
            others = [other for other in self._variants.pop(key, ()) if other is not variant]
            self._variants[key] = (variant, *others[: MAX_VARIANTS - 1])
            self._latest = variant
            if len(self._variants) > MAX_SIGNATURES:
                del self._variants[next(iter(self._variants))]

    def _report(self, fault: CompilerFault) -> None:
        """Unlike an obstacle in the function, a fault is never passed over quietly."""
        if self._strict:
            raise fault
        self._obstacle, self._variants, self._latest = _FAULT, {}, None
        warn_of(fault)

    def _give_up(self, reason: str) -> None:
        message = f"jit cannot compile {function_name(self._f)}: {reason}"
        if self._strict:
            raise RuntimeError(message)
        self._obstacle = reason
        self._variants, self._latest = {}, None
        if not self._quiet:
            warn(f"{message}. It runs uncompiled.", RuntimeWarning)


def quiet_jit(f: Callable[..., Any]) -> Any:
    """``jit`` for npgrad's own use: what cannot be compiled runs uncompiled, without a warning."""
    return _Compiled(f, strict=False, quiet=True)


def jit(f: Callable[..., Any], *, strict: bool = False) -> Any:
    """``f``, compiled. It gives what ``f`` gives on every call.

    The first call for each set of shapes, dtypes and non-float arguments runs ``f`` and records
    it. Later ones replay the record, unless a branch goes another way or something that ``f`` has
    read has changed. What cannot be replayed runs uncompiled, with one warning. The result's
    ``stats()`` says how often each of these happened, and why.

    Args:
        strict: Raise ``RuntimeError`` rather than run uncompiled.
    """
    return _Compiled(f, strict)

"""``jit``: trace a function, and replay the trace for as long as its guards hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.compiler.outside import Outside, global_random_state
from npgrad.compiler.program import Program, signature
from npgrad.compiler.simplify import simplify
from npgrad.compiler.trace import Constants, Trace, is_input
from npgrad.errors import function_name, warn
from npgrad.tape import AMBIENT, state
from npgrad.tree import extras, flatten
from npgrad.values import Value, nodes_of
from npgrad.wrapper import Wrapper

MAX_SIGNATURES = 16
MAX_VARIANTS = 4  # For one signature: ways through the data-dependent branches.
FREE_TRACES = 16  # After these, each further trace has to be earned.


class _Variant(NamedTuple):
    outside: Outside
    program: Program


class _Compiled(Wrapper):
    def __init__(self, f: Callable[..., Any], strict: bool) -> None:
        super().__init__(f)
        self._strict, self._quiet = strict, False
        self._lock = threading.Lock()
        self._variants: dict[Hashable, tuple[_Variant, ...]] = {}
        self._obstacle: str | None = None
        self._traces = self._replays = self._plain_calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._f, self._strict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = flatten((args, kwargs))
        if state.capture or state.transforms or any(map(_is_tracked, leaves)):
            # An outer level has to see each operation.
            return session.run(self._f, args, kwargs, tape_outlives=state.capture is None)
        if self._obstacle:
            return self._f(*args, **kwargs)
        key = signature(leaves, tree), "raise" in np.geterr().values()
        for variant in self._variants.get(key, ()):
            if variant.outside.changed() is None:
                try:
                    result = variant.program.run(leaves, variant.outside.arrays)
                except Exception:  # noqa: BLE001 - if it is no failed guard, f will raise it too.
                    continue
                self._replays += 1
                self._keep(key, variant)
                return result
        earned = self._replays // 4 + self._plain_calls.bit_length()
        if self._strict or self._traces < FREE_TRACES + earned:
            return self._trace(key, leaves, args, kwargs)
        self._plain_calls += 1
        return self._f(*args, **kwargs)

    def _trace(self, key: Hashable, leaves: list[Any], args: Any, kwargs: Any) -> Any:
        self._traces += 1
        constants = Constants()
        outside = Outside([self._f, *_outside_arguments(args, kwargs)], constants)
        if outside.obstacle:
            self._give_up(outside.obstacle)
            return self._f(*args, **kwargs)
        trace, draws = Trace(constants), global_random_state()
        trace.outside = outside.arrays
        result = trace.run(self._f, args, kwargs)
        if trace.obstacle:
            self._give_up(trace.obstacle)
        elif (name := outside.changed()) is not None:
            self._give_up(f"it changes {name}, which a replay would not do")
        elif global_random_state() != draws:
            self._give_up("it draws random numbers; pass them in as an argument")
        elif trace.reusable:
            program = Program(trace, *simplify(trace.steps, trace.outputs), fuse=True)
            if not program.writes_to_alias([x for x in leaves if is_input(x)], outside.arrays):
                self._keep(key, _Variant(outside, program))
        return result

    def _keep(self, key: Hashable, variant: _Variant) -> None:
        """Put a variant first, and forget the least recently used."""
        with self._lock:
            others = [other for other in self._variants.pop(key, ()) if other is not variant]
            self._variants[key] = (variant, *others[: MAX_VARIANTS - 1])
            if len(self._variants) > MAX_SIGNATURES:
                del self._variants[next(iter(self._variants))]

    def _give_up(self, reason: str) -> None:
        message = f"jit cannot compile {function_name(self._f)}: {reason}"
        if self._strict:
            raise RuntimeError(message)
        self._obstacle = reason
        self._variants = {}
        if not self._quiet:
            warn(f"{message}. It runs uncompiled.", RuntimeWarning)


def _is_tracked(leaf: Any) -> bool:
    if not isinstance(leaf, Value):
        return False
    return any(node.level is AMBIENT or node.level.active for node in nodes_of(leaf))


def _outside_arguments(args: Any, kwargs: Any) -> list[Any]:
    """What the arguments bring in beside their arrays: other objects, and containers' classes."""
    leaves, tree = flatten((args, kwargs))
    found, trees = [leaf for leaf in leaves if not is_input(leaf)], [tree]
    while trees:
        if (tree := trees.pop()) is not None:
            found += [type(tree.container), *extras(tree).values()]
            trees += tree.children
    return found


def quiet_jit(f: Callable[..., Any]) -> Any:
    """``jit`` for npgrad's own use: what cannot be compiled runs uncompiled, without a warning."""
    compiled = _Compiled(f, strict=False)
    compiled._quiet = True
    return compiled


def jit(f: Callable[..., Any], *, strict: bool = False) -> Any:
    """``f``, compiled. It gives what ``f`` gives on every call.

    The first call for each set of shapes, dtypes and non-float arguments runs ``f`` and records
    it. Later ones replay the record, unless a branch goes another way or something that ``f`` can
    reach has changed. What cannot be replayed runs uncompiled, with one warning.

    Args:
        strict: Raise ``RuntimeError`` rather than run uncompiled.
    """
    return _Compiled(f, strict)

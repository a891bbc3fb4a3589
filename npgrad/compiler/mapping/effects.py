"""Detects side effects: changes to what existed before a call, or that a later call would see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from npgrad.capture.shadow_buffers import SHADOWED, owner_of
from npgrad.compiler.tracing.observer import Observer
from npgrad.compiler.tracing.outside_state import OutsideState, global_random_state
from npgrad.compiler.tracing.sections import Section
from npgrad.compiler.tracing.trace import Trace
from npgrad.compiler.tracing.watch import Subject
from npgrad.core.context import context
from npgrad.core.storage import link_of
from npgrad.core.values import Value, is_array

_EVENTS = (
    "enters evaluates runs_without_hooks calls asked_cache depends_on imports tests_class "
    "reads_globals reads_attribute writes_attribute changes uses hands_over hands_over_attributes "
    "hands_to_npgrad"
).split()


class Effects(OutsideState):
    """Watches the outside objects that a call reaches, including tracked arrays, for changes."""

    def __init__(self) -> None:
        super().__init__()
        self._before = self._hidden_state()

    @staticmethod
    def _hidden_state() -> Any:
        return global_random_state(), context.counts.backward_calls

    def are_absent(self) -> bool:
        """Return whether the call is known to have had no side effects."""
        return not (self.obstacle or self.watch.changes()) and self._hidden_state() == self._before

    def reads_are_current(self) -> bool:
        """Return whether all that the call read is unchanged, and is still on its tape."""
        return not self.watch.changes() and context.counts.backward_calls == self._before[1]

    def take_array(self, name: str, obj: Any, in_library: bool) -> None:
        super().take_array(name, obj, in_library)
        # Count writes too. A shadowed buffer holds NaN for any tracked value, so its contents may
        # not show a write.
        self.watch.equal(Subject(name, id(obj), "writes"), partial(_writes_to, owner_of(obj)[0]))

    def _visit_value(self, name: str, obj: Value) -> None:
        self.watch.identical(Subject(name, id(obj)), partial(getattr, obj, "_raw"), obj._raw)
        if is_array(obj._raw):
            storage = link_of(obj).storage
            self.watch.equal(Subject(name, id(obj), "writes"), lambda: storage.version)
            if storage.has_plain_alias:
                super().take_array(name, obj, False)


def _writes_to(owner: Any) -> int:
    shadowed = SHADOWED.get(id(owner))
    return shadowed.storage.version if shadowed else 0


class _EffectObserver(Observer):
    """Counts an object that cannot be watched as an effect, without abandoning the trace."""

    def _stop_at(self, obstacle: str | None) -> None:
        self.outside.obstacle = self.outside.obstacle or obstacle


class _BothObservers:
    """Replaces a trace's observer, and reports each event both to it and to ``effects``."""

    def __init__(self, trace: Trace, effects: Effects) -> None:
        vars(self).update(_outer=trace.observer, _inner=_EffectObserver(trace, effects))
        for name in _EVENTS:
            vars(self)[name] = partial(
                _both, getattr(self._outer, name), getattr(self._inner, name)
            )

    def is_outside(self, obj: Any) -> bool:
        return bool(self._outer.is_outside(obj) or self._inner.is_outside(obj))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_outer"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._outer, name, value)


def _both(first: Callable[..., None], second: Callable[..., None], *args: Any) -> None:
    first(*args)
    second(*args)


@contextmanager
def looking_on(trace: Trace, section: Section, effects: Effects) -> Iterator[Callable[[], bool]]:
    """Watch for effects in a block. Yields a function that says if the trace was discarded."""
    observer, was_reusable = trace.observer, trace.reusable
    trace.observer, trace.reusable = _BothObservers(trace, effects), True  # type: ignore[assignment]
    trace.sections.append(section)
    try:
        yield lambda: not trace.reusable
    finally:
        trace.sections.pop()
        trace.observer, trace.reusable = observer, was_reusable and trace.reusable

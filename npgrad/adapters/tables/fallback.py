"""Lets pandas do what a stand-in cannot where no gradient is needed, as under ``jit`` alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from npgrad.adapters.tables.groups import Groups
from npgrad.adapters.tables.windows import Exponential, Rolling
from npgrad.capture.context import context


def with_pandas_fallback(tracked: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    """Return ``tracked()``, or ``plain()`` if the stand-in lacks a feature that it needs."""
    session = context.capture
    refusal = session.refusal if session else None
    try:
        result = tracked()
    except TypeError:
        if session is not None:
            session.refusal = refusal
        return plain()
    if isinstance(result, Groups | Rolling | Exponential) or _is_own_method(result):
        return _Pending(result, plain)
    return result


def _is_own_method(obj: Any) -> bool:
    return callable(obj) and str(getattr(obj, "__module__", "")).startswith(str(__package__))


class _Pending:
    """Wraps groups, windows or one of their methods, so that later steps can also fall back."""

    def __init__(self, tracked: Any, plain: Callable[[], Any]) -> None:
        self._tracked, self._plain = tracked, plain

    def _step(self, take: Callable[[Any], Any]) -> Any:
        return with_pandas_fallback(lambda: take(self._tracked), lambda: take(self._plain()))

    def __getattr__(self, name: str) -> Any:
        return self._step(lambda obj: getattr(obj, name))

    def __getitem__(self, key: Any) -> Any:
        return self._step(lambda obj: obj[key])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(lambda method: method(*args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._step(list))

    def __len__(self) -> int:
        return int(self._step(len))

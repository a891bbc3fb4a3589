"""Where no gradient is at stake, as under ``jit`` alone, pandas does what the stand-ins cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from npgrad.adapters.tables.groups import Groups
from npgrad.adapters.tables.windows import Exponential, Rolling
from npgrad.capture.context import context


def or_by_pandas(tracked: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    """Return what ``tracked`` gives, or else what ``plain`` gives if the first lacks a feature."""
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
    """Groups, windows or one of their methods, with the way to pandas's own."""

    def __init__(self, tracked: Any, plain: Callable[[], Any]) -> None:
        self._tracked, self._plain = tracked, plain

    def _step(self, take: Callable[[Any], Any]) -> Any:
        return or_by_pandas(lambda: take(self._tracked), lambda: take(self._plain()))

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

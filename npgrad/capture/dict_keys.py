"""Keys of dicts and sets, which Python hashes and compares without hooks."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from npgrad.capture.call_hooks import KEYED_METHODS, call, choose_for
from npgrad.capture.comparisons import is_true
from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import entered_method
from npgrad.capture.hook_support import hand_over
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.nan_backstop import hides_buffer
from npgrad.capture.shadow_buffers import ADOPTED, INERT, refused
from npgrad.errors import describe_site, user_site

_REMEMBERED = 8  # Keys for each hash.


def as_key(key: Any) -> Any:
    """A dict or a set is about to hash and compare an object."""
    kind = type(key)
    if kind in INERT or (kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__):
        return key
    hand_over(key)
    if ADOPTED and context.capture is not None:
        _check(key)
    return key


def _check(key: Any) -> None:
    """Raise if the NaN in a buffer would decide which keys are the same."""
    if type(key) is tuple:
        for item in key:
            _check(item)
    elif (method := entered_method(key, "__hash__")) and hides_buffer([key]):
        # With hooks, hashing tracked values raises.
        alike = running_session().keys.setdefault(call(method, key), [])
        if any(other is key for other in alike):
            return
        for other in alike:
            if equals := type(other) is type(key) and entered_method(key, "__eq__"):
                if is_true(call(equals, key, other)) != bool(key == other):
                    raise refused(
                        f"at {describe_site(user_site())}, a dict or a set compares two "
                        f"{type(key).__name__} objects by a plain array that holds values being "
                        "differentiated. Keep them in a list, or use a key without that array."
                    )
        alike[:] = [*alike[1 - _REMEMBERED :], key]


def _keys(items: Any) -> Any:
    is_hashed_already = isinstance(items, dict | set | frozenset)
    return iterable(items) if is_hashed_already else map(as_key, iterable(items))


def pairs(items: Any) -> Iterator[Any]:
    """What ``dict`` is given, if that is no mapping."""
    for pair in iterable(items):
        if type(pair) in (tuple, list) and pair:
            as_key(pair[0])
        yield pair


@choose_for(set, frozenset)
def _takes_keys(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda *given, **kwargs: f(*map(_keys, given), **kwargs)


@choose_for(collections._count_elements)  # type: ignore[attr-defined]
def _counts(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda counts, items: f(counts, _keys(items))


def _takes_one_key(f: Any, args: tuple[Any, ...]) -> Any:
    if args:
        as_key(args[0])
    return f


def _from_keys(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda iterable, *value, **kwargs: f(_keys(iterable), *value, **kwargs)


def _update(f: Any, args: tuple[Any, ...]) -> Any:
    return _takes_keys(f, args) if isinstance(f.__self__, set) else f


KEYED_METHODS.update(
    dict.fromkeys(("get", "pop", "setdefault", "add", "discard", "remove"), _takes_one_key),
    fromkeys=_from_keys,
    update=_update,
)

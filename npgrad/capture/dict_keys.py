"""Checks the keys of dicts and sets, which Python hashes and compares without hooks."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any

from npgrad.capture.cache_keys import is_tracked_key
from npgrad.capture.call_hooks import KEYED_METHODS, call, choose_for
from npgrad.capture.comparisons import is_true
from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import entered_method
from npgrad.capture.hook_support import hand_over
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.nan_backstop import hides_buffer
from npgrad.capture.shadow_buffers import INERT, SHADOWED, refused
from npgrad.capture.stamps import Identifier
from npgrad.errors import describe_site, user_site

_REMEMBERED = 8  # How many recent keys with the same hash a new key is compared with.


def as_key(key: Any) -> Any:
    """Check an object that a dict or a set is about to hash and compare, and return it."""
    kind = type(key)
    if kind in INERT or (kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__):
        return key
    if kind is not Identifier:  # A fresh UUID cannot be in a dict from before the call.
        hand_over(key)
    if SHADOWED and context.capture is not None:
        _check(key)
    return key


def _check(key: Any) -> None:
    """Raise if the NaN in a buffer would decide which keys are the same."""
    if type(key) is tuple:
        for item in key:
            _check(item)
    elif (method := entered_method(key, "__hash__")) and hides_buffer([key]):
        number = call(method, key)
        if number != method(key):
            raise refused(
                f"at {describe_site(user_site())}, a dict or a set hashes a {type(key).__name__} "
                "by a plain array that holds values being differentiated. Use hash(obj) as the key "
                "instead of the object."
            )
        alike = running_session().keys.setdefault(number, [])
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
    """Yield the pairs that ``dict`` is given, and check the key of each."""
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
    if args and isinstance(f.__self__, dict) and is_tracked_key(args[0]):
        return functools.partial(_with_tracked_key, f)
    if args:
        as_key(args[0])
    return f


def _with_tracked_key(f: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = running_session().cache_keys
    key = keys.look_up(f.__self__, key)
    if f.__name__ == "setdefault" and key not in f.__self__:
        keys.store(f.__self__, key, *args or [None])
    return f(key, *args, **kwargs)


class _Hashed:
    """An item of a tuple whose hash has been computed with hooks."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __hash__(self) -> int:
        return self._number


@choose_for(hash)
def _hash(f: Any, args: tuple[Any, ...]) -> Any:
    def with_hooks(key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(with_hooks, key))
        if method := entered_method(key, "__hash__"):
            return _Hashed(call(method, key))
        hand_over(key)
        return running_session().cache_keys.hashable(key)

    is_plain = len(args) != 1 or type(args[0]) in INERT or context.capture is None
    return f if is_plain else lambda key: f(with_hooks(key))


def _from_keys(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda iterable, *value, **kwargs: f(_keys(iterable), *value, **kwargs)


def _update(f: Any, args: tuple[Any, ...]) -> Any:
    return _takes_keys(f, args) if isinstance(f.__self__, set) else f


KEYED_METHODS.update(
    dict.fromkeys(
        ("get", "pop", "setdefault", "add", "discard", "remove", "move_to_end"), _takes_one_key
    ),
    fromkeys=_from_keys,
    update=_update,
)

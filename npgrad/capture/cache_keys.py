"""Lets tracked values be the keys of a cache, directly or through their bytes or their hash.

An entry that a cache already has for equal numbers carries no gradient, or the gradient of another
variable. So a key identifies the variable and not its numbers: it misses all older entries, and
hits only those that were made for the same variable.
"""

from __future__ import annotations

import functools
import secrets
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from npgrad.capture.context import context, running_session
from npgrad.capture.known_callees import SEEDED, name_of
from npgrad.capture.object_contents import MISSING
from npgrad.capture.shadow_buffers import (
    BACKSTOP_NAN,
    INERT,
    MadeOfTracked,
    any_may_be_tracked,
    refused,
    resolve,
)
from npgrad.core.escape_guards import observe
from npgrad.core.pytree import flatten
from npgrad.core.structures import Movement
from npgrad.core.tape import Node
from npgrad.core.values import (
    SCALAR_TYPES,
    Value,
    as_plain,
    is_differentiated,
    is_scalar,
    nodes_of,
    on_host,
    raw,
)
from npgrad.errors import GradientLostError, describe_site, user_site

_MAX_REPEATS = 1000  # A loop that waits for a key to come back would otherwise never end.
_NAN_BITS = int(np.float64(BACKSTOP_NAN).view(np.uint64))
_HASHES = {"hashlib", "_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha3", "zlib", "xxhash"}
_SEEDING = {*SEEDED, "seed"}


def _refuse(*ignored: Any) -> NoReturn:
    raise refused(
        f"at {describe_site(user_site())}, a value that is being differentiated was converted to "
        "bytes, which drops its gradient. Such bytes can only be hashed or used as the key of a "
        "cache. If the value is a constant, use npgrad.stop_gradient(x)."
    )


class KeyBytes(bytes, MadeOfTracked):
    """What ``tobytes`` returns for a variable: bytes unique to it, which read as floats are NaN."""

    plain: bytes  # What ``tobytes`` returns without npgrad.
    was_kept = False  # Whether the call has left it in an object or a variable.
    maker: object  # Identifies the captured call that made the key.
    __getitem__ = __iter__ = __reduce_ex__ = hex = decode = _refuse  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self.plain)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, bytes) and bytes.__eq__(self, other)
        # A key from an earlier call belongs to a cache, where a miss is safe. A key from this call
        # may be used to find duplicates, where a miss would change the result.
        if (
            not is_same
            and type(other) is KeyBytes
            and (other.plain, other.maker) == (self.plain, self.maker)
        ):
            _refuse()
        if not is_same and _plain(other) == self.plain and context.capture is not None:
            context.capture.cache_keys.note_unequal(self)
        return bool(is_same)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> KeyBytes:
        return _key_bytes(bytes.__add__(self, other), self.plain + _plain(other))

    def __radd__(self, other: Any) -> KeyBytes:
        return _key_bytes(bytes.__add__(other, self), other + self.plain)


def refuse_key_bytes(args: Any) -> None:
    """Raise if a callee that may read bytes as data is given the bytes of a variable."""
    for arg in args:
        if type(arg) is KeyBytes or (type(arg) in (list, tuple) and KeyBytes in map(type, arg)):
            _refuse()


def check_hashes_and_seeds(
    call: Callable[..., Any], f: Any, args: tuple[Any, ...], package: str
) -> Any:
    """Return what to call in place of a hash function of tracked values, or else ``None``.

    Raise if ``f`` seeds a random generator, and the seed may come from such a hash.
    """
    if package in _HASHES and any_may_be_tracked(args):
        if name_of(f) not in ("compress", "decompress"):
            return functools.partial(_digest, call, f)
    elif package in ("random", "numpy") and name_of(f) in _SEEDING:
        _refuse_hashed_seed(args)
    return None


def _digest(call: Callable[..., Any], f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hash tracked arrays by their ``KeyBytes``, assuming that the digest is a cache key."""
    return f(*[call(x.tobytes) if hasattr(x, "tobytes") else x for x in args], **kwargs)


def _refuse_hashed_seed(seeds: tuple[Any, ...]) -> None:
    """Raise if a random generator may be seeded by the hash of a variable."""
    if context.capture is not None and context.capture.cache_keys.is_in_use:
        literals = user_site()[0].co_consts
        if any(type(seed) in (int, str, bytes) and seed not in literals for seed in seeds):
            raise refused(
                f"at {describe_site(user_site())}, a random generator is seeded after a value that "
                "is being differentiated was hashed. That hash differs from the one you get "
                "without npgrad, so the seed may too. Hash npgrad.stop_gradient(x), or create the "
                "generator before the call."
            )


def join(separator: bytes, parts: Any) -> bytes:
    """Return ``separator.join(parts)`` as a key."""
    return _key_bytes(separator.join(parts), separator.join(map(_plain, parts)))


def _key_bytes(contents: bytes, plain: bytes) -> KeyBytes:
    key = KeyBytes(contents)
    key.plain, key.maker = plain, running_session().cache_keys.call
    return key


def _origin(node: Any) -> Hashable:
    """Return a key that is equal for two reads of the same part of a variable."""
    if isinstance(node, Node) and node.op is not None and len(node.parents) == 1:
        if isinstance(node.op.structure, Movement) or node.op.converts:
            return node.op, repr(node.options), _origin(node.parents[0])
    return node


class _Variable:
    """A tracked value in a key. It is equal only to itself."""

    def __init__(self, plain: Any) -> None:
        self.plain = plain
        self._hash = secrets.randbits(60)  # Not id(), which could recur and hit an old entry.

    def __hash__(self) -> int:
        return self._hash


def _plain(key: Any) -> Any:
    """Return the key that the program would use without npgrad."""
    if type(key) is tuple:
        return tuple(map(_plain, key))
    return key.plain if type(key) in (KeyBytes, _Variable) else key


def _is_same_result(old: Any, new: Any) -> bool:
    pairs = [[raw(x) for x in flatten(result)[0]] for result in (old, new)]
    return len(pairs[0]) == len(pairs[1]) and all(
        np.shape(a) == np.shape(b) and np.allclose(on_host(a), on_host(b), 1e-9, 0, equal_nan=True)
        for a, b in zip(*[map(_numbers, leaves) for leaves in pairs], strict=True)
    )


def _numbers(leaf: Any) -> Any:
    """Return the true numbers of a leaf, or 0 for an object that is not to be compared."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fibcu":
        return raw(resolve(np.asarray(leaf)))
    return leaf if type(leaf) in SCALAR_TYPES else 0


class CacheKeys:
    """The keys that one captured call has made of tracked values."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self.call = object()
        self._unequal: list[tuple[KeyBytes, str]] = []
        self._repeats: Counter[Any] = Counter()
        # By id: each dict with tracked keys, and a map from the plain keys to the tracked ones.
        self._caches: dict[int, tuple[Any, dict[Any, Any]]] = {}
        # For each miss that would be a hit without npgrad: the entry that was missed, the line,
        # and whether this call stored that entry.
        self._missed: dict[tuple[int, Any], tuple[Any, str, bool]] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._made)

    def _key_for(self, x: Value, plain: Any, make: Any) -> Any:
        origins = tuple(_origin(node) for node in nodes_of(x) if node.level.differentiates)
        if (plain, origins) not in self._made:
            self._repeats[plain] += 1
            if self._repeats[plain] > _MAX_REPEATS:
                raise refused(
                    f"at {describe_site(user_site())}, equal values that are being differentiated "
                    f"were made into a key {_MAX_REPEATS} times, and each was taken as a new one. "
                    "If the code waits for a repeated key, use npgrad.stop_gradient(x) in the key."
                )
            self._made[plain, origins] = make(plain)
        return self._made[plain, origins]

    def to_bytes(self, x: Value, order: Any = "C") -> bytes:
        """Return the result of ``x.tobytes()`` under capture."""

        def make(plain: bytes) -> KeyBytes:
            running_session().note_nan()
            # The last 29 bits of a NaN are free, since they are lost in a cast to float32.
            nans = np.array([_NAN_BITS | secrets.randbits(29) for _ in range(3)], np.uint64)
            return _key_bytes(nans.tobytes().ljust(len(plain), b"\xff"), plain)

        if not is_differentiated(x):
            return np.asarray(observe(x, "was converted to bytes")).tobytes(order)
        return self._key_for(x, on_host(x).tobytes(order), make)

    def hashable(self, key: Any) -> Any:
        """Return a key in which the tracked numbers can be hashed."""
        if type(key) is tuple:
            return tuple(map(self.hashable, key))
        if type(key) is KeyBytes:
            return self._made.setdefault(bytes.hex(key), _Variable(key.plain))
        if isinstance(key, Value) and is_scalar(key) and is_differentiated(key):
            return self._key_for(key, as_plain(key), _Variable)
        return key

    def look_up(self, cache: Any, key: Any) -> Any:
        """Return the key to search a dict by. A miss is safe only if the entry is recomputed."""
        if not any(isinstance(x, Value) for x in flatten(key)[0]) and self._is_in(cache, key):
            return key  # A dict literal or compiled code has stored the key as it is.
        key = self.hashable(key)
        if context.trace is not None and len(cache) > len(self._caches.get(id(cache), (0, ()))[1]):
            context.trace.abandon("it searches a dict by a value that is being differentiated")
        if not dict.__contains__(cache, key):
            others = self._caches.get(id(cache), (cache, {}))[1]
            found = dict.get(cache, others.get(_plain(key), _plain(key)), MISSING)
            if found is not MISSING:
                self._missed[id(cache), key] = (
                    found,
                    describe_site(user_site()),
                    _plain(key) in others,
                )
        return key

    def _is_in(self, cache: Any, key: Any) -> bool:
        count = len(self._unequal)
        is_found = dict.__contains__(cache, key)
        del self._unequal[count:]  # For a dict, ``store`` decides whether a miss was safe.
        return is_found

    def store(self, cache: Any, key: Any, value: Any) -> Any:
        """Return the key under which to put a value in a dict."""
        key = self.hashable(key)
        others = self._caches.setdefault(id(cache), (cache, {}))[1]
        if (replaced := others.get(_plain(key), _plain(key))) != key and replaced in cache:
            del cache[replaced]  # Without npgrad, both keys would share one entry.
        others[_plain(key)] = key
        if (id(cache), key) in self._missed:
            found, _, is_of_this_call = self._missed[id(cache), key]
            # A constant under a key from this call marks the key as seen, and is not a cached
            # result.
            if _is_same_result(found, value) and not (is_of_this_call and type(value) in INERT):
                del self._missed[id(cache), key]
        return key

    def note_unequal(self, key: KeyBytes) -> None:
        """Record a comparison that failed, but that would succeed without npgrad."""
        if key.maker is self.call:
            self._unequal.append((key, describe_site(user_site())))

    def check_kept(self) -> None:
        """Raise unless each key that compared unequal was stored, as a last-point cache does."""
        for key, site in self._unequal:
            if not key.was_kept:
                raise GradientLostError(
                    f"at {site}, the bytes of a value that is being differentiated were compared "
                    "with the bytes of equal numbers, and npgrad had to treat them as different. "
                    "Compare the arrays themselves, or use npgrad.stop_gradient(x).tobytes()."
                )

    def check(self) -> None:
        """Record a refusal if a dict that is not a cache missed a key that it would have found."""
        for _, site, _ in self._missed.values():
            refused(
                f"at {site}, a value that is being differentiated was used as a dictionary key. "
                "The existing entry for that number has no gradient, and the code does not compute "
                "it again as a cache would. If the key is a constant, use npgrad.stop_gradient(x)."
            )

    def close(self) -> None:
        """Give each dict the keys that the program would have left in it without npgrad."""
        for cache, _ in self._caches.values():
            items = [(_plain(key), value) for key, value in cache.items()]
            cache.clear()
            for key, value in items:
                cache[key] = value
        self._caches.clear()


def is_tracked_key(key: Any) -> bool:
    if type(key) is tuple:
        return any(map(is_tracked_key, key))
    is_made = type(key) in (KeyBytes, _Variable) or (
        isinstance(key, Value) and is_differentiated(key)
    )
    return is_made and context.capture is not None

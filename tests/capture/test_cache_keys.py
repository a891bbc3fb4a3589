"""Caches that are keyed by tracked values, their bytes or their hashes."""

import collections
import hashlib
import random
import types
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit
from tests.capture.kit import X

KEYS = [
    "x.tobytes()",
    "(x.shape, x.tobytes() + b'!')",
    "hash(x.tobytes())",
    "hashlib.sha1(x).hexdigest()",
    "hashlib.md5(b''.join([x.tobytes(), b'!'])).digest()",
    "zlib.crc32(x.tobytes())",
    "tuple(x)",
    "tuple(x.tolist())",
    "(x[0], float(x[1]), x[2])",
    "hash(tuple(x))",
]
WAYS = [
    "if key(x) not in cache: cache[key(x)] = slow(x);; cache[key(x)]",
    "try: return cache[key(x)];; except KeyError: cache[key(x)] = y = slow(x);; y",
    "y = cache.get(key(x));; cache.setdefault(key(x), slow(x)) if y is None else y",
]


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("key", KEYS)
def test_a_cache_misses_what_it_held_and_hits_the_same_variable(key, way, kind):
    calls, key = [], kit.function(key, hashlib=hashlib, zlib=zlib)
    cached = kit.function(way, key=key, cache=kind(), slow=lambda x: calls.append(1) or x @ x)

    def f(x):
        buffer = np.zeros(3)
        buffer[:] = 2 * x - npgrad.stop_gradient(x)  # The same numbers, with twice the gradient.
        return cached(x) + cached(x) + cached(buffer)

    assert_allclose(f(X), 3 * X @ X)
    for _ in range(2):
        calls.clear()
        assert_allclose(npgrad.grad(f)(X), 8 * X)
        assert len(calls) == 2
    assert type(f(X)) is np.float64


def test_a_cache_of_the_last_point():
    last = types.SimpleNamespace(key=None)

    def f(x):
        if x.tobytes() != last.key:
            last.key, last.result = x.tobytes(), x @ x
        return last.result

    f(X)
    for _ in range(2):
        assert_allclose(npgrad.grad(f)(X), 2 * X)
    assert last.key == X.tobytes()


def test_a_dict_is_left_with_the_keys_of_the_plain_program():
    cache = {}
    npgrad.grad(lambda x: cache.setdefault((x.tobytes(), x[0]), x @ x))(X)
    assert cache == {(X.tobytes(), X[0]): X @ X}


@pytest.mark.parametrize(
    "program",
    [
        "table[x[0]] * x[1]",
        "table.get(x[0], 1.0) * x[1]",
        "table[x[0]] = table.get(x[0], 0.0) + x[1];; x[0]",
        "x[0] * (x.tobytes() == (x * 1).tobytes())",
        "x[0] * (x.tobytes() == npgrad.stop_gradient(x).tobytes())",
        "{(x * 2).tobytes(): x[0]}.get((x * 2).tobytes(), 0.0)",
        "x[0] * len({x.tobytes(), (x * 1).tobytes()})",
        "d = {};; for v in x[0], 1 * x[0]: d.setdefault(v, True);; len(d) * x[0]",
        "np.random.default_rng(hash(x.tobytes()) % 999).normal() * x[0]",
        "random.Random(hash(x.tobytes())).random() * x[0]",
        "len(zlib.compress(x)) * x[0]",
        "len({x[0], x[1]}) * x[0]",
        "np.frombuffer(x.tobytes())[0]",
        "y = x + 1;; while y.tobytes() != x.tobytes(): x, y = y, y * 1;; y[0]",
    ],
)
def test_where_a_miss_would_change_the_result(program):
    with pytest.raises(npgrad.GradientLostError, match="stop_gradient"):
        npgrad.grad(kit.function(program, table={X[0]: 5.0}, random=random, zlib=zlib))(X)


def test_a_cache_of_the_call_itself_compiles():
    def f(x):
        cache = {hash(x.tobytes()): np.sin(x)}
        return cache[hash(x.tobytes())].sum()

    kit.jitted(f)

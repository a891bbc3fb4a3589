"""Code without hooks never turns the NaN in a shadowed buffer into a finite, wrong gradient."""

import bisect
import collections
import ctypes
import dataclasses
import functools
import heapq
import itertools
import operator
import pickle
import queue
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit
from tests.capture.kit import X


@functools.total_ordering
class Body:
    def __init__(self, x):
        self.u = np.zeros(2)
        self.u[:] = x

    def __lt__(self, other):
        return self.u[0] < other.u[0]

    def __eq__(self, other):
        return bool(abs(self.u[0] - other.u[0]) < 0.01)

    def __hash__(self):
        return hash(self.u.tobytes())

    def __array__(self, dtype=None, copy=None):
        return 2 * self.u

    def energy(self, i):
        return self.u[i] ** 2


class Tank(Body):
    def __hash__(self):
        return 0

    def __bool__(self):
        return bool(self.u[0] > -9)


@dataclasses.dataclass(order=True)
class Event:
    time: float
    u: object = None

    def __post_init__(self):
        self.times = [self.time] * 2 if isinstance(self.time, float) else [self.time]


class Worker(threading.Thread):
    def run(self):
        self.result = pickle.loads(pickle.dumps(self.body.u.tolist()))[0]


class Table(collections.UserDict):
    def __missing__(self, key):
        return np.nansum(self.body.u)


def program(body):
    used = bisect, collections, dataclasses, functools, heapq, pickle, queue
    used += itertools, operator, Body, Tank, Event, Worker, Table, ProcessPoolExecutor
    names = {"pd": pd, **{thing.__name__: thing for thing in used}}
    return kit.function(f"bodies = [Body(v) for v in x];; {body}", **names)


@pytest.mark.parametrize("check", [kit.eager, kit.jitted])
@pytest.mark.parametrize(
    "body",
    """
sorted(bodies)[0].u[0]
sorted(bodies, reverse=True)[0].u[0]
bodies.sort();; bodies[0].u[0]
min(bodies).u[0] + 2 * max(*bodies).u[0]
min((1, b) for b in bodies)[1].u[0]
min(range(3), key=bodies.__getitem__) * x[0]
min(bodies, key=functools.cmp_to_key(lambda a, b: 1 if a.u[0] > b.u[0] else -1)).u[0]
x[0] * (1 + ([Body(x[1])] in [bodies[:1], bodies[1:2]]))
heapq.heapify(bodies);; heapq.heappop(bodies).u[0]
h = [];; [heapq.heappush(h, (0, b)) for b in bodies];; h[0][1].u[0]
heapq.nsmallest(2, bodies)[0].u[0]
next(heapq.merge(bodies[:1], bodies[2:])).u[0]
q = queue.PriorityQueue();; [q.put(b) for b in bodies];; q.get().u[0]
s = [];; [bisect.insort(s, b) for b in bodies];; s[0].u[0]
x[bisect.bisect([bodies[2], bodies[1]], bodies[0])]
x[0] * (1 + (Body(x[1]) in bodies))
x[bodies.index(Body(x[1]))] * bodies.count(Body(x[2]))
bodies.remove(Body(x[0]));; bodies[0].u[0]
x[0] * (1 + (bodies == [Body(v) for v in x]))
min(Event(1.0, b) for b in bodies).u.u[0]
np.nansum(dataclasses.asdict(Event(1.0, bodies[0].u))['u'])
np.nansum(dataclasses.astuple(Event(1.0, bodies[0].u))[1])
sum(dataclasses.replace(Event(1.0), time=x[0]).times)
collections.defaultdict(lambda: np.nansum(bodies[0].u))[1]
t = Table();; t.body = bodies[1];; t['new']
np.nansum(bodies[0])
functools.cache(lambda: np.nansum(bodies[0].u))()
x[0] * (1 + any([Tank(x[0])]) + all(Tank(v) for v in x) + operator.truth(Tank(x[1])))
sum(t.u[0] for t in filter(None, map(Tank, x)))
sum(itertools.compress(x, map(Tank, x))) + sum(itertools.takewhile(Tank, x))
a, b = Tank(x[0]), Tank(x[0] + 1);; {a: x[1], b: x[2]}[b] * len({a, b, a})
""".strip().splitlines(),
)
def test_right(body, check):
    check(program(body))


@pytest.mark.parametrize(
    "body",
    """
np.nansum(pickle.loads(pickle.dumps(bodies[0])).u)
a = np.empty(3, object);; [a.__setitem__(i, b) for i, b in enumerate(bodies)];; x[a.argmin()]
{}.setdefault(1, x[0]) * (bodies[0] in {1: 2})
sum(ProcessPoolExecutor(1).map(bodies[0].energy, range(2)))
w = Worker();; w.body = bodies[0];; w.start();; w.join();; w.result
""".strip().splitlines(),
)
def test_refused(body):
    with pytest.raises(npgrad.GradientLostError):
        npgrad.grad(program(body))(X)


@pytest.mark.parametrize("kind", ["Body", "Tank"])
@pytest.mark.parametrize(
    "keyed",
    """
k = {a, b}
k = {(1, a), (1, b)}
k = {a: 1, b: 2}
k = {key for key in (a, b)}
k = {key: 1 for key in (a, b)}
k = frozenset([a, b])
k = dict(zip([a, b], x))
k = dict.fromkeys([a, b])
k = collections.Counter([a, b])
k = {a};; k.add(b)
k = {a};; k.update([b])
k = {a: 1};; k[b] = 2
k = {a: 1};; k.setdefault(b)
""".strip().splitlines(),
)
def test_keys_that_differ_only_by_a_buffers_nan_are_refused(keyed, kind):
    f = program(f"a, b = {kind}(x[0]), {kind}(x[0]);; {keyed};; x[0] * len(k)")
    with pytest.raises((npgrad.GradientLostError, TypeError), match="differentiat|tracked"):
        npgrad.grad(f)(X)


@pytest.mark.parametrize("dtype, kind", [("f8", ctypes.c_double), ("f4", ctypes.c_float)])
def test_a_pointer_that_was_kept(dtype, kind):
    buffer = np.zeros(3, dtype)
    pointer = buffer.ctypes.data_as(ctypes.POINTER(kind))
    f = kit.function("b[:] = x;; x[1] * then(pointer[0])", b=buffer, pointer=pointer)
    f.__globals__["then"] = operator.neg
    with pytest.raises(npgrad.GradientLostError, match="the result is NaN.*at <string>:2"):
        npgrad.grad(f)(X)
    assert_allclose(buffer, X, rtol=1e-6)
    f.__globals__["then"] = lambda v: float(str(v))  # It loses the NaN's payload.
    with pytest.warns(npgrad.GradientWarning) as caught:
        npgrad.grad(f)(X)
    assert "the result holds NaN" in str(caught[0].message)
    assert "first ran at <string>:3" in str(caught[0].message)


def test_an_overwritten_buffer_names_the_line_that_filled_it():
    buffer = np.zeros(3)
    pointer = buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
    f = kit.function("b[:] = x;; pointer[0] = 9.0;; x.sum()", b=buffer, pointer=pointer)
    with pytest.raises(npgrad.GradientLostError, match="wrote to an array.*at <string>:2"):
        npgrad.grad(f)(X)


def test_a_nan_of_the_functions_own_is_returned():
    value, pullback = npgrad.vjp(program("bodies[0].u + [0, np.nan]"), X)
    assert_allclose(value, [X[0], np.nan])


def test_a_cached_workspace_is_the_same_one():
    workspace = functools.cache(lambda: np.zeros(3))
    mine = workspace()
    code = workspace.__wrapped__.__code__

    def f(x):
        Body(x[0])
        workspace()[:] = x**2
        return mine.sum()

    assert_allclose(npgrad.grad(f)(X), 2 * X)
    assert workspace.__wrapped__.__code__ is code


@pytest.mark.parametrize("wrap", [iter, lambda it: map(operator.itemgetter(1), enumerate(it))])
def test_a_generator_that_reuses_a_large_buffer(wrap):
    def batches():
        onehot = np.zeros(20_000)
        for i in (1, 2):
            onehot[:] = 0
            onehot[i] = i
            yield onehot

    loader = wrap(batches())
    gradient = npgrad.grad(lambda x: sum(np.sum(b * v) for b, v in zip(loader, x, strict=False)))
    assert_allclose(gradient(X), [1, 2, 0])

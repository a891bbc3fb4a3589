"""Loops over generators, itertools objects and iterators that were made before them."""

import collections
import functools
import itertools
import operator

import numpy as np
import pytest

import npgrad
from tests.compiler.loops import kit
from tests.compiler.loops.kit import X

DATA = kit.DATA[:200]
ITEMS = DATA.tolist()


def states(x, log=None):
    y = 0.1
    for d in DATA:
        y = 0.5 * x[0] * y + np.sin(x[1] * d)
        if log is not None:
            log.append(y)
        yield y


def endless(x):
    y, scale = 0.1, lambda v: v * x[2]
    while True:
        y = scale(y) + np.cos(y * x[1])
        yield y


def grid(x):
    for i in range(20):
        for j in range(10):
            yield np.sin(x[0] * i + x[1] * j)


def two_yields(x):
    for d in DATA:
        yield x[0] * d
        yield x[1] + d


def buffered(x):
    y = np.zeros(3)
    for d in DATA:
        y += np.sin(x * d + y)
        yield y


def weighted(items):
    total = 0.0
    for item in items:
        total = 0.9 * total + np.sum(item)
    return total


NAMES = {**vars(itertools), **globals(), "reduce": functools.reduce, "deque": collections.deque}
NAMES |= {"add": operator.add}
FOR = "s = 0.0\nfor {}:\n    s = 0.9 * s + np.sin({})\nreturn s"
CHANGES = """
q = {}
for i in range(99):
    for d in q:
        if i == 50 and d == 3:
            {}
return x[0]
"""
PROGRAMS = [
    *[f"return weighted({name}(x))" for name in ("states", "grid", "two_yields", "buffered")],
    FOR.format("y, d in zip(endless(x), DATA)", "y * d"),
    FOR.format("d, y in zip(ITEMS, states(x), strict=True)", "y * d"),
    FOR.format("i, y in enumerate(states(x), 3)", "y * i"),
    FOR.format("i, y in enumerate(map(lambda d: d * x[0], ITEMS))", "y * i"),
    FOR.format("y in islice(endless(x), 150)", "y"),
    FOR.format("y in islice(endless(x), 5, 400, 3)", "y"),
    FOR.format("a, b in pairwise(DATA * x[0])", "a - 2 * b"),
    FOR.format("d in chain(ITEMS, DATA, range(50))", "d * x[0]"),
    FOR.format("d, k in zip(DATA, cycle([1.0, x[1], 3]))", "d * k"),
    FOR.format("d, k in zip(DATA, repeat(x[0]))", "d * k"),
    FOR.format("t, d in zip(count(0.5, x[0]), DATA)", "d * t"),
    FOR.format("d in filter(lambda d: d > -0.8, ITEMS)", "d * x[0]"),
    FOR.format("y in starmap(lambda d, e: d * x[0] + e, zip(DATA, ITEMS))", "y"),
    FOR.format("i, y in takewhile(lambda p: p[0] < 99, zip(count(), endless(x)))", "y"),
    FOR.format("y in accumulate(DATA * x[0])", "y"),
    FOR.format("k, d in dict(enumerate(ITEMS)).items()", "d * x[0] + k"),
    "return np.array(list(accumulate(DATA, lambda y, d: y * x[0] + d, initial=1.0))).var()",
    "return np.var(list(islice(endless(x), 200)))",
    "return reduce(lambda y, d: y * x[0] + d, ITEMS)",
    "return sum(y * y for y in (d - x[0] for d in ITEMS))",
    "return max(states(x)) - min(abs(y - 0.3) for y in states(x))",
    "return x[0] * all(y < 9 for y in states(x)) + any(y > 9 for y in states(x))",
    # What is left of an iterator afterwards.
    """
    g, s = endless(x), 0.0
    for d in DATA:
        s += next(g) * d
    return s + next(g) * next(g)
    """,
    """
    g, s = states(x), 0.0
    for i, y in enumerate(g):
        s += y
        if i == 120:
            break
    return s + weighted(g) + next(g, 7.0)
    """,
    """
    log = []
    s = weighted(y * d for y, d in zip(states(x, log), DATA[:150]))
    return s + len(log) * log[-1]
    """,
    """
    first, second, s = iter(ITEMS), iter(range(150)), 0.0
    for d, i in zip(first, second):
        s = s * x[0] + d * i
    return s + next(first) + next(second, 3)
    """,
    """
    rest, s = enumerate(zip(DATA, reversed(ITEMS))), 0.0
    for i, (d, e) in rest:
        s = s * x[0] + d * e
        if i == 99:
            break
    i, (d, e) = next(rest)
    return s * i + d - e
    """,
    """
    rest, s = iter(ITEMS), 0.0
    for d, e in zip(rest, rest):
        s = s * x[0] + d - 2 * e
    return s + next(rest, 5)
    """,
    """
    rest = other = iter(ITEMS)
    s = next(rest)
    while (d := next(other, None)) is not None:
        s = s * x[0] + d * next(rest, 2.0)
    return s
    """,
    """
    rest, s = iter(dict(enumerate(ITEMS)).items()), 0.0
    for k, d in rest:
        s = s * x[0] + d
        if k == 150:
            break
    return s * sum(next(rest))
    """,
    # Python takes one iteration over.
    """
    s = 0.0
    for i, y in enumerate(states(x)):
        s = 0.9 * s + y
        if i == 100:
            s += len(repr(i))
    return s
    """,
]


@pytest.mark.parametrize("body", PROGRAMS)
def test_it_compiles(body):
    kit.agrees(npgrad.value_and_grad(kit.function(body, **NAMES)), X)


@pytest.mark.parametrize("body", PROGRAMS)
def test_it_replays(body):
    f = kit.function(body, **NAMES)
    compiled = npgrad.jit(npgrad.value_and_grad(f), strict=True)
    for x in X, 1.01 * X, 0.98 * X:
        with npgrad.no_compile():
            want = npgrad.value_and_grad(f)(x)
        kit.assert_same(compiled(x), want)


def test_a_generator_in_another_inner_loop_is_left_to_python_until_after_a_surprise():
    body = PROGRAMS[-1].replace("states", "grid")
    kit.agrees(npgrad.value_and_grad(kit.function(body, **NAMES)), X, share=0.1)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_generator_cleans_up_once(is_nested):
    def guarded(x, closed):
        try:
            for d in DATA:
                yield x[0] * d
        finally:
            closed.append(1.0)

    def f(x):
        closed, s = [], 0.0
        for _ in range(40 if is_nested else 1):
            for i, y in enumerate(guarded(x, closed)):
                s += y
                if i == 50:
                    break
        return s * len(closed)

    kit.agrees(npgrad.value_and_grad(f), X, share=0)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (FOR.format("y, d in zip(endless(x), DATA, strict=True)", "y"), ValueError),
        (FOR.format("d, y in zip(DATA[:99], states(x), strict=True)", "y"), ValueError),
        (FOR.format("y in islice(endless(x), -1)", "y"), ValueError),
        (
            FOR.format("y in (x[0] / (i - 90).real + 1 / (i - 90) for i in range(99))", "y"),
            ZeroDivisionError,
        ),
        ("return reduce(lambda a, b: a + b, (d for d in ITEMS if d > 9))", TypeError),
        ("g = states(x)\nwhile True:\n    next(g)", StopIteration),
        (
            CHANGES.format("deque(range(99))", "q.pop()"),
            RuntimeError,
        ),
        (
            CHANGES.format("dict(enumerate(ITEMS))", "q[-1] = 1.0"),
            RuntimeError,
        ),
    ],
)
def test_the_usual_error_is_raised(body, error):
    with np.errstate(all="ignore"), pytest.raises(error):
        npgrad.grad(kit.function(body, **NAMES))(X)


def test_jit_does_not_replay_an_iterator_from_outside():
    rest = iter(range(10**6))

    def f(x):
        total = 0.0
        for _ in range(100):
            total += x[0] * next(rest)
        return total

    compiled = npgrad.jit(npgrad.grad(f))
    with pytest.warns(RuntimeWarning, match="an iterator"):
        assert [compiled(X)[0] for _ in range(3)] == [4950, 14950, 24950]


STATE_AFTERWARDS = [
    """
    items = list(ITEMS)
    rest = iter(items)
    s = weighted(x[0] * d for d in rest)
    items.append(100.0)
    return s + next(rest, 0.0)
    """,
    """
    items = ITEMS[:20]
    rest, s = iter(items), 0.0
    for i in range(60):
        s += x[0] * next(rest, 0.0)
        if i == 40:
            items.append(100.0)
    return s + next(rest, 0.0)
    """,
    """
    items = list(ITEMS)
    rest, s = iter(items), 0.0
    for d in rest:
        s += x[0] * items.pop() * items.pop() * items.pop()
        if len(items) <= 50:
            break
    items.extend(range(150))
    return s + next(rest, 7)
    """,
    """
    items, s = dict(enumerate(ITEMS)), 0.0
    for k, d in items.items():
        if k == 0:
            del items[0]
            items[999] = 50.0
        s += x[0] * d
        if k == 199:
            break
    return s
    """,
    """
    pairs, s = product(range(8), range(8)), 0.0
    for a, _ in pairs:
        if a == 3:
            break
    for _, b in pairs:
        s += x[1] * b
    return s
    """,
    """
    ratios, s = starmap(lambda a, b: a / b, [(1.0, i % 10) for i in range(50)]), 0.0
    for _ in range(50):
        try:
            s += x[0] * next(ratios)
        except ZeroDivisionError:
            continue
    return s
    """,
    FOR.format("i, y in enumerate(states(x), np.uint8(250))", "y * i"),
]


@pytest.mark.parametrize("body", STATE_AFTERWARDS)
def test_an_iterator_goes_on_as_in_python(body):
    f = kit.function(body, **NAMES)
    kit.agrees(npgrad.value_and_grad(f), X, share=0)
    kit.assert_same(npgrad.value_and_grad(f)(X)[0], f(X))


def test_a_generator_compiles_for_one_consumer_after_another_has_stepped_it():
    f = kit.function("return weighted(states(x)) + np.sum(list(states(2 * x)))", **NAMES)
    gradient = npgrad.grad(f)
    for _ in range(5):
        gradient(X)
    assert len(npgrad.graph(f, X)) < 100

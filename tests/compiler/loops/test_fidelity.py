"""Programs that would notice if the translator held a copy, a snapshot or another layout."""

import collections
import itertools
import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import npgrad
from tests.compiler.loops import kit
from tests.compiler.loops.kit import X


def view_in_a_list(x):
    states, tops = [], []
    y = x
    for _ in range(60):
        y = np.sin(y) + x
        states.append(y)
        tops.append(y[:2])
    states[30] *= 100
    return np.array(tops).sum()


def byte_strides(x):
    M = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    B = np.arange(40.0)[::2]
    s = 0.0
    for _ in range(40):
        s = s + (as_strided(M, (3,), (8,)) * x).sum()
    for _ in range(40):
        s = s + (as_strided(B, (3,), (16,)) * x).sum()
    return s


def contiguous_copy_of_a_column(x):
    m = np.zeros((6, 2)) + x[0]
    s = 0.0
    for _ in range(40):
        r = np.ascontiguousarray(m[:, 0])
        r[0] += x[1]
        s = s + r[0]
    return s + m.sum()


def raveled_column(x):
    m = np.zeros((6, 2)) + x[0]
    s = 0.0
    for _ in range(40):
        r = m[:, 0].ravel()
        r[0] += x[1]
        s = s + r[0]
    return s + m.sum()


def counter_update(x):
    c = collections.Counter(a=0.0)
    for i in range(60):
        c.update({"a": x[0] * i})
    return c["a"]


def dict_changed_while_iterated(x):
    d = {"a": x[0], "b": x[1], "c": x[2]}
    down = {"a": "b", "b": "c", "c": "a"}
    for _ in range(60):
        for k, v in d.items():
            d[k] = 0.9 * v
            d[down[k]] += 0.1 * v
    return d["c"]


def dict_order(x):
    d = {}
    for i in range(90):
        if i > 60:
            d["b"] = x[1] * i
        if 30 < i < 60:
            d["c"] = x[2] * i
    return list(d.values())[0]


def array_of_a_list_that_then_changes(x):
    stack = [x[0] * k for k in range(200)]
    s = 0.0
    for i in range(60):
        s = s + (np.array(stack) * (stack.pop(), stack.append(x[1] * i))[0]).sum()
    return s


def combinations_of_a_changing_array(x):
    v = np.concatenate([x, x * x])
    for _ in range(40):
        for p, q in itertools.combinations(v, 2):
            v[1] = 0.5 * v[1] + 0.1 * p * q
    return v.sum()


def list_iadd_array(x):
    s = 0.0
    for _ in range(60):
        items = [1.0, 2.0, 3.0]
        items += x
        s = s + items[0] + len(items)
    return s


def long_list_alias_on_reuse(x):
    def smooth(src, dst):
        for i in range(1, 100):
            dst[i] = 0.5 * (src[i - 1] + src[i])

    a = [x[0] * k * k for k in range(100)]
    b = list(a)
    smooth(a, b)
    smooth(b, b)
    return b[-1]


def records_left_in_a_queue(x):
    everyone = [{"m": x[0] * k} for k in range(100)]
    queue = collections.deque(everyone)
    s = 0.0
    for i in range(60):
        queue.append({"m": x[2] * i})
        s = s + queue.popleft()["m"]
    queue[0]["m"] = x[1] * 1000
    return s + everyone[60]["m"]


def product_of_iterators(x):
    s = 0.0
    for _ in range(40):
        for (j, p), (k, q) in itertools.product(enumerate(x), enumerate(x)):
            s = s + p * q * (j + k)
    return s


def ravel_k_order(x):
    M = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    W = np.arange(6.0) ** 2
    s = 0.0
    for _ in range(40):
        s = s + (M.ravel("K") * W).sum() * x[0] + (M.flatten("A") * W).sum() * x[1]
    return s


def reshape_order(x):
    W = np.arange(6.0).reshape(2, 3)
    s = 0.0
    v = np.concatenate([x, x * x])
    for _ in range(60):
        s = s + (np.reshape(v, (2, 3), "F") * W).sum()
    return s


def row_alias(x):
    grid = [[x[0] * (i + j) for j in range(60)] for i in range(30)]
    r = 5
    row = grid[r]
    for j in range(1, 60):
        row[j] = 0.5 * grid[r][j - 1] + 0.5 * grid[r - 1][j] * x[1]
    return row[-1]


def list_and_its_last_item(x):
    y = x
    for k in range(40):
        hist = []
        for _ in range(k + 70):
            y = np.sin(y) + x
            hist.append(y)
        last = hist[-1]
    return np.array(hist).sum() + 100 * last.sum()


def arrays_chosen_from_a_list(x):
    ps = [x * k for k in np.arange(40.0)]
    chosen = []
    for i in range(40):
        if i % 2:
            chosen.append(ps[i])
    for j in (5, 6):
        chosen[j] *= 3.0
    return np.sum(np.array(ps))


def identity_of_an_appended_record(x):
    s = 0.0
    hist = []
    for i in range(100):
        rec = {"v": x[0] * i}
        hist.append(rec)
        if hist[-1] is rec:
            s = s + rec["v"]
    return s


def changed_record_in_a_growing_list(x):
    head = {"v": x[0]}
    hist = [head] + [{"v": x[1] * k} for k in range(30)]
    s = 0.0
    for _ in range(60):
        head["v"] = head["v"] * 1.01
        s = s + hist[0]["v"]
        hist.append({"v": s})
    return s


def slices_and_ranges_in_growing_lists(x):
    windows, spans = [], []
    s = 0.0
    for i in range(60):
        s = s + np.sin(x[0] * i)
        windows.append(slice(i % 2, 2 + i % 2))
        spans.append(range(i))
    return s + x[windows[-1]].sum() * len(spans[-1])


def slice_of_a_long_tuple(x):
    T = tuple(range(40))
    s = 0.0
    for i in range(40):
        part = T[: i + 1]
        s = s + x[0] * isinstance(part, tuple)
    return s


def arrays_left_in_a_queue(x):
    everyone = [x * k for k in np.arange(100.0)]
    queue = list(everyone)
    s = 0.0
    for i in range(60):
        queue.append(x * i)
        s = s + queue.pop(0).sum()
    queue[0] *= 100
    return s + everyone[60].sum()


def zip_of_a_map_with_an_effect(x):
    state = [x[0]]

    def step(u):
        state[0] = state[0] * 0.9 + u
        return state[0]

    s = 0.0
    for a, b in zip(map(step, range(100)), range(60), strict=False):
        s = s + a * b
    return state[0]


PROGRAMS = [
    view_in_a_list,
    byte_strides,
    contiguous_copy_of_a_column,
    raveled_column,
    counter_update,
    dict_changed_while_iterated,
    dict_order,
    array_of_a_list_that_then_changes,
    combinations_of_a_changing_array,
    list_iadd_array,
    long_list_alias_on_reuse,
    records_left_in_a_queue,
    product_of_iterators,
    ravel_k_order,
    reshape_order,
    row_alias,
    list_and_its_last_item,
    arrays_chosen_from_a_list,
    identity_of_an_appended_record,
    changed_record_in_a_growing_list,
    slices_and_ranges_in_growing_lists,
    slice_of_a_long_tuple,
    arrays_left_in_a_queue,
    zip_of_a_map_with_an_effect,
]


@pytest.mark.parametrize("f", PROGRAMS)
def test_compiling_changes_nothing(f):
    kit.agrees(npgrad.value_and_grad(f), X, share=0)


def test_an_operator_that_a_class_gains_later_is_seen():
    class Total:
        def __init__(self, value):
            self.value = value

        def __add__(self, other):
            return Total(self.value + other)

    def add_twice(self, other):
        return Total(self.value + 2 * other)

    def f(x):
        total = Total(x[0])
        for _ in range(60):
            total += x[1]
        return total.value

    kit.agrees(npgrad.grad(f), X)
    Total.__iadd__ = add_twice
    assert npgrad.grad(f)(X)[1] == 120


def test_threads_keep_their_writes_to_one_array():
    out, start = np.zeros((2, 4000)), threading.Barrier(2)

    def f(x, row):
        total = 0.0
        start.wait()
        for i in range(4000):
            total = total + x[0]
            out[row, i] = np.median(X)
        return total

    threads = [threading.Thread(target=npgrad.grad(f), args=(X, row)) for row in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.all(out == np.median(X))

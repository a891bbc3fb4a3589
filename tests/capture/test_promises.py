"""What is guaranteed around a captured call: constants, leftovers, refusals and tracebacks."""

import ctypes
import io
import math
import operator
import pickle
import struct
import threading
import traceback
import tracemalloc
import types
from collections import defaultdict, deque

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from tests.capture import kit
from tests.capture.kit import X

N = 30_000


@numba.njit
def poke(a):
    a[1] = 9.0


def in_a_thread(f):
    thread = threading.Thread(target=f)
    thread.start()
    thread.join()


NAMES = {"io": io, "operator": operator, "struct": struct, "pd": pd, "scipy": scipy, **globals()}
# The large constant is ``a``. Most change one element, which a sample would miss.
OVERWRITES = """
a[1] = 9
a[1:2] += 9
a *= 2
view[1] = 9
a.flat[1] = 9
a.flat = 9
a.real = 9
a.shape = (2, -1)
a.dtype = np.int64
a.resize((2, a.size // 2))
a.fill(9)
a.put(1, 9)
a.sort()
a.__setitem__(1, 9)
a[1:2].__iadd__(9)
a[1:2].setfield(9, float)
a[1:2].byteswap(True)
np.ndarray.fill(a[1:2], 9)
np.ndarray.__setitem__(a, 1, 9)
operator.setitem(a, 1, 9)
operator.iadd(a[1:2], 9)
np.negative(a[1:2], a[1:2])
np.negative(a[1:2], out=(a[1:2],))
np.add.at(a, 1, 9)
np.add.accumulate(np.ones(1), out=a[1:2])
np.cumsum(np.ones(1), 0, None, a[1:2])
np.dot(np.ones((1, 1)), np.ones(1), a[1:2])
np.ones((1, 1)).dot(np.ones(1), a[1:2])
np.ones(1).cumsum(out=a[1:2])
np.einsum('i->i', np.ones(1), out=a[1:2])
np.concatenate([np.ones(1)], 0, a[1:2])
np.copyto(a[1:2], 9)
np.copyto(src=9, dst=a[1:2])
np.put(a, 1, 9)
np.median(a[1:4][::-1], overwrite_input=True)
np.random.default_rng(0).random(out=a[1:2])
np.random.default_rng(0).shuffle(a[1:9])
scipy.linalg.blas.dscal(9.0, a[1:2])
scipy.linalg.solve(2 * np.eye(2) + 1, a[1:3], overwrite_b=True)
poke(a)
memoryview(a)[1] = 9.0
a.data[1] = 9.0
memory[1] = 9.0
struct.pack_into('d', a, 8, 9.0)
struct.pack_into('d', memory, 8, 9.0)
io.BytesIO(bytes(8)).readinto(a[1:2])
np.ma.array(a)[1] = 9
series.iloc[1] = 9
series.clip(upper=a[1] / 2, inplace=True)
for t in np.nditer(a[1:2], op_flags=['readwrite']): t[...] = 9
in_a_thread(lambda: a.put(1, 9))
a[1] = x[0]
""".strip().splitlines()


@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_a_later_write_to_a_large_constant_leaves_the_gradient(overwrite):
    a = np.random.default_rng(0).random(N)
    want = a.copy()
    aliases = {"view": a[:], "memory": memoryview(a[:]), "series": pd.Series(a, copy=False)}
    f = kit.function(f"y = np.sum(a_ * x);; a = a_;; {overwrite};; y", a_=a, **aliases, **NAMES)
    assert_array_equal(npgrad.grad(f)(np.ones(N)), want)


def test_a_pullback_outlives_a_large_constant():
    a = np.ones(N)
    _, pullback = npgrad.vjp(lambda x: a @ x, np.ones(N))
    a[1] = 9
    assert_array_equal(pullback(1.0)[0], 1)


def test_a_large_constant_is_not_copied():
    data = np.ones((N, 30))
    gradient = npgrad.grad(lambda w: np.sum(np.tanh(data @ w + data.dot(w))) / data.max())
    gradient(np.ones(30))
    tracemalloc.start()
    gradient(np.ones(30))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 2


class Slotted:
    __slots__ = ("y",)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "log, store, fetch",
    [
        (list, "log.append(y)", "log[0]"),
        (list, "log.append({'y': (y, 1)})", "log[0]['y'][0]"),
        (list, "log.extend(t for t in [y])", "log[0]"),
        (list, "alias = log;; alias += [y]", "log[0]"),
        (list, "log[:] = [y]", "log[0]"),
        (deque, "log.appendleft(y)", "log[0]"),
        (dict, "log['y'] = y", "log['y']"),
        (dict, "log.setdefault('y', []).append(y)", "log['y'][0]"),
        (dict, "log.update(y=y)", "log['y']"),
        (lambda: defaultdict(int), "log[0] += y", "log[0]"),
        (types.SimpleNamespace, "log.y = y", "log.y"),
        (types.SimpleNamespace, "setattr(log, 'y', y)", "log.y"),
        (Slotted, "log.y = y", "log.y"),
        (lambda: np.zeros((2, 3)), "log[1] = y", "log[1]"),
    ],
)
def test_values_left_behind_are_plain(log, store, fetch, fails):
    log = log()
    f = kit.function(f"y = x * 2;; {store};; 1 / {int(not fails)} * y.sum()", log=log)
    if fails:
        pytest.raises(ZeroDivisionError, npgrad.grad(f), X)
    else:
        npgrad.grad(f)(X)
    left = eval(fetch)
    assert type(left) is np.ndarray
    assert_array_equal(left, 2 * X)


def test_a_value_left_in_a_closure_behaves_as_plain():
    left = None

    def f(x):
        nonlocal left
        left = x[0] * 2
        return left

    npgrad.grad(f)(X)
    assert math.sqrt(left) == math.sqrt(1.4)
    assert pickle.loads(pickle.dumps(left)) == 1.4
    assert npgrad.grad(lambda t: t * left)(1.0) == 1.4


def test_differentiable_returns_a_buffer_as_a_tracked_array():
    buffer = np.zeros(3)
    x = npgrad.asarray(X.copy(), requires_grad=True)
    out = npgrad.differentiable(kit.function("b[1:] = x[:2] ** 2;; b", b=buffer))(x)
    out.sum().backward()
    assert_allclose(np.asarray(x.grad), [1.4, 2.6, 0])
    assert_allclose(buffer, [0, 0.49, 1.69])


def test_nothing_global_is_patched():
    def snapshot():
        return [dict(vars(module)) for module in (np, math, operator)], in_a_thread.__code__

    before, during = snapshot(), []
    npgrad.grad(lambda x: in_a_thread(lambda: during.append(snapshot())) or math.sin(x))(1.0)
    assert during == [before]


def bad_shape(x):
    return np.zeros(2) + x


def bad_domain(x):
    return math.sqrt(-x[0])


def bad_property(x):
    return types.new_class("C", exec_body=lambda d: d.update(p=property(lambda _: x[7])))().p


def lost(x):
    return scipy.linalg.blas.dnrm2(x)


@pytest.mark.parametrize("f", [bad_shape, bad_domain, bad_property, lost])
@pytest.mark.parametrize("transform", [npgrad.grad, npgrad.hessian])
def test_a_traceback_ends_at_the_users_line(f, transform, monkeypatch):
    monkeypatch.delenv("NPGRAD_FULL_TRACEBACK", raising=False)
    with pytest.raises((ValueError, IndexError, TypeError)) as caught:
        transform(f)(X)
    frames = traceback.extract_tb(caught.tb)
    assert (frames[-1].filename, frames[-1].lineno) == (__file__, f.__code__.co_firstlineno + 1)
    assert frames[-1].line.startswith("return")
    assert not any(frame.filename.endswith(("hooks.py", "calls.py")) for frame in frames)


def test_a_refusal_names_the_function_the_line_and_the_remedies():
    with pytest.raises(npgrad.GradientLostError) as caught:
        npgrad.grad(lost)(X)
    for part in ("dnrm2", f":{lost.__code__.co_firstlineno + 1}", "primitive", "stop_gradient"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "escape",
    [
        "lost(x)", "lost(b)", "struct.pack('d', x[0])", "b.tobytes()[0]", "memoryview(b)[0]",
        "pickle.dumps(b)", "b.view(np.int64)", "pd.Series(b).mode()",
        "io.BytesIO().write(x.tobytes())", "np.frombuffer(b''.join([b.tobytes()]))",
    ],
)  # fmt: skip
def test_an_except_cannot_hide_a_refusal(escape):
    program = f"b = np.zeros(3);; b[:] = x;; try: {escape};; except Exception: pass;; x.sum()"
    with pytest.raises((npgrad.GradientLostError, npgrad.NonDifferentiableError)):
        npgrad.grad(kit.function(program, lost=lost, **NAMES))(X)


def test_a_write_without_hooks_to_a_large_constant_is_noticed():
    a = np.ones(N)
    address, size = a.ctypes.data, a.nbytes

    def f(x):
        y = np.sum(a * x)
        ctypes.memset(address, 0, size)
        return y

    with pytest.raises(RuntimeError, match="by code that npgrad cannot see"):
        npgrad.grad(f)(np.ones(N))

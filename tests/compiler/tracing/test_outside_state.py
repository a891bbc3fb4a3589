"""A trace guards what it saw being read, stops at what it cannot guard, and ignores the rest."""

import importlib
import io
import logging
import os
import sys
import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from npgrad import jit

X = np.array([0.5, 1.0, 2.0])

_USED = """abc collections configparser contextvars copy dataclasses enum functools io logging math
npgrad numba os operator pathlib queue scipy sys threading time types weakref"""
LIBRARIES = {"np": np, "pd": pd, **{name: importlib.import_module(name) for name in _USED.split()}}


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def build(setup, expression, **names):
    scope = {**LIBRARIES, "__name__": "model", "X": X, "Box": Box, **names}
    exec(f"{setup}\ndef f(x): return x * ({expression})", scope)
    return scope["f"], scope


def rows(text):
    return [line.replace("\\n", "\n").split(" | ") for line in text.strip().splitlines()]


GUARDED = r"""
c = functools.cache(lambda: {'k': 1.0}) | c()['k'] | c()['k'] = 2.0
k = 1.0; c = functools.lru_cache(lambda n: k * n) | c(2) | k = 2.0; c.cache_clear()
c = functools.cache(lambda: np.ones(3)) | c() | c()[1] = 2
b = Box(k=1.0); c = weakref.ref(b) | c().k | b.k = 2.0
b = Box(k=1.0); c = weakref.ref(b) | 1 if c() else 2 | del b
b = Box(k=1.0); c = weakref.ref(b) | c().k if c() else 2 | del b
b = Box(k=1.0); c = weakref.WeakValueDictionary(b=b) | c['b'].k | b.k = 2.0
c = contextvars.ContextVar('c', default=1.0) | c.get() | c.set(2.0)
c = threading.local(); c.k = 1.0 | c.k | c.k = 2.0
c = types.ModuleType('c'); c.ab = 1.0 | getattr(c, 'a' + 'b'.lower()) | c.ab = 2.0
c = types.ModuleType('c'); c.k = 1.0 | vars(c)['k'] | c.k = 2.0
ab = 1.0 | globals()['a' + 'b'.lower()] | ab = 2.0
ab = 1.0 | eval('a' + 'b'.lower()) | ab = 2.0
c = np.ones(3).view(type('S', (np.ndarray,), {})); c.dt = 1.0 | c.dt | c.dt = 2.0
c = Box(k=1.0) | vars(c)['k'] | c.k = 2.0
c = Box(k=1.0) | sum(c.__dict__.values()) | c.j = 2.0
c = Box(k=1.0) | 1 + hasattr(c, 'j') | c.j = 2.0
c = Box(k=1.0) | copy.copy(c).k | c.k = 2.0
c = Box(k=[1.0]) | copy.deepcopy(c).k[0] | c.k[0] = 2.0
c = Box(k=1.0) | len('{0.k}'.format(c)) | c.k = 2.25
c = Box(k=1.0) | Box(inner=c).inner.k | c.k = 2.0
c = [Box(k=1.0), Box(k=3.0)] | min(c, key=lambda b: b.k).k | c[0].k = 2.0
c = collections.ChainMap({'k': 1.0}) | c['k'] | c.maps[0]['k'] = 2.0
c = collections.OrderedDict(a=1.0, b=2.0) | next(iter(c.values())) | c.move_to_end('a')
c = collections.UserList([1.0]) | c[0] | c[0] = 2.0
c = dataclasses.make_dataclass('C', ['k'])(1.0) | dataclasses.asdict(c)['k'] | c.k = 2.0
c = dataclasses.make_dataclass('C', ['k'])(1.0) | npgrad.grad(lambda p: p.k**2)(c).k | c.k = 2.0
class A: k = 1.0\nclass C(A):\n def m(self): return super().k | C().m() | A.k = 2.0
class C:\n def __float__(self): return k\nk = 1.0 | math.sqrt(C()) | k = 2.0
class C:\n def __index__(self): return self.i\nc = C(); c.i = 0 | [1, 2][c] | c.i = 1
class C:\n def __len__(self): return n\nn = 1 | len(C()) | n = 2
class C:\n def __call__(self): return 1\nc = C() | c() | C.__call__ = lambda self: 2
class C:\n def __repr__(self): return k\nk = 'a' | len(f'{C()}') | k = 'ab'
def c(): return c.k\nc.k = 1.0 | c() | c.k = 2.0
k = 1.0; c = collections.defaultdict | c(lambda: k)[0] | k = 2.0
c = scipy.sparse.eye_array(3).tocsr() | c @ np.ones(3) | c.data[0] = 2
class D:\n def __get__(self, obj, cls): return k\nclass C: v = D()\nk = 1.0 | C.v | k = 2.0
class P(property): pass\nclass C: v = P(lambda self: k)\nk = 1.0 | C().v | k = 2.0
class C: __getattr__ = lambda s, n: getattr(b, n)\nb = Box() | 1 + hasattr(C(), 'k') | b.k = 1
c = types.ModuleType('c'); c.__getattr__ = lambda name: k; k = 1.0 | c.v | k = 2.0
class C: v = property(lambda self: k)\nk = 1 | len('{0.v}'.format(C())) | k = 22
class C: pass\nc = C() | 1 if c else 2 | C.__bool__ = lambda self: False
class C:\n def v(self): return k\nk = 1.0 | operator.methodcaller('v')(C()) | k = 2.0
k = 1; c = functools.cmp_to_key | min(1, 2, key=c(lambda a, b: k * (a - b))) | k = -1
c = np.array([Box(k=1.0)]) | c[0].k | c[0].k = 2.0
class A: __slots__ = 'k',\nclass C(A): __slots__ = 'k',\nc = C(); c.k = 1.0 | c.k | c.k = 2.0
d = {'k': 1.0}; c = d.values() | sum(c) | d['k'] = 2.0
import xarray; c = xarray.DataArray(np.ones(3), {'t': X}) | c.values * c.t.values | c[0] = 2
import sympy; c = sympy.Matrix([1]) | float(c[0]) | c[0] = 2
class C: pass\nclass D(C): k = 1 | sum(c.k for c in C.__subclasses__()) | class E(C): k = 2
class C: pass\nclass D(C): k = 1\nc = [D] | sum(c.k for c in C.__subclasses__()) | D.k = 2
class A(abc.ABC): pass\nclass C: pass | 1 + isinstance(C(), A) | A.register(C)
class A(abc.ABC): pass | 1 + issubclass(int, (str, A)) | A.register(int)
c = threading.Event() | 1 + c.is_set() | c.set()
c = configparser.ConfigParser(); c['m'] = {'k': 1} | c.getfloat('m', 'k') | c['m']['k'] = '2'
c = configparser.ConfigParser(); c['m'] = {'k': 1} | float(c['m']['k']) | c['m']['k'] = '2'
c = scipy.stats.norm(0, 1) | c.pdf(0.0) | c.args = (0, 2)
"""


@pytest.mark.parametrize("setup, read, change", rows(GUARDED))
def test_guarded(setup, read, change):
    f, scope = build(setup, read)
    compiled = jit(f, strict=True)
    before = [compiled(X), compiled(X), compiled(X)][-1]
    assert compiled.stats().replays
    exec(change, scope)

    assert (f(X) != before).any()
    for _ in range(2):
        assert_allclose(compiled(X), f(X))


def test_an_environment_variable_and_an_import_inside_the_function(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))

    def f(x):
        from settings import gain

        return x * gain * float(os.environ["NPGRAD_TEST_GAIN"])

    compiled = jit(f, strict=True)
    for settings.gain, variable in (1.0, 1), (1.0, 1), (2.0, 1), (2.0, 3):
        monkeypatch.setenv("NPGRAD_TEST_GAIN", str(variable))
        assert compiled(1.0) == settings.gain * variable


def test_what_a_guard_can_ask_again(monkeypatch, tmp_path):
    def f(x):
        import settings

        found = os.path.isdir(tmp_path / "a") + 2 * (tmp_path / "b").exists()
        return x * (settings.gain + found + float(os.getenv("NPGRAD_TEST_GAIN", "0")))

    def install(gain):
        monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
        sys.modules["settings"].gain = gain

    compiled = jit(f, strict=True)
    for change in (
        lambda: install(10.0),
        (tmp_path / "a").mkdir,
        (tmp_path / "b").touch,
        lambda: monkeypatch.setenv("NPGRAD_TEST_GAIN", "5"),
        lambda: install(20.0),
    ):
        change()
        assert compiled(1.0) == compiled(1.0) == f(1.0)
    assert compiled.stats().replays == 5


UNGUARDED = r"""
np.savetxt(path, X) | np.loadtxt(path) | np.loadtxt
np.savetxt(path, X) | np.genfromtxt(path) | np.genfromtxt
np.save(path, X) | np.load(path) | np.load
X.tofile(path) | np.fromfile(path) | np.fromfile
np.savetxt(path, X) | pd.read_csv(path, header=None).values[:, 0] | read_csv
scipy.io.savemat(path, {'a': X}) | scipy.io.loadmat(path)['a'] | loadmat
np.savetxt(path, X); c = pathlib.Path(path) | len(c.read_text()) | read_text
np.savetxt(path, X) | os.path.getsize(path) | getsize
c = configparser.ConfigParser() | 1 + len(c.read(path)) | it calls
pass | np.save(path, X) or 1 | np.save
c = io.StringIO("1") | float(c.readline()) | c, a file
c = io.StringIO() | c.write('a') | c, a file
c = threading.Lock()\ndef g():\n with c: return 1 | g() | c, a lock
c = threading.Lock() | c.acquire(False) | c, a lock
c = iter([1, 2]) | next(c) | an iterator
c = Box(it=(i for i in [1, 2])) | sum(c.it) | an iterator
c = iter([1, 2]) | np.fromiter(c, float, 1) | an iterator
c = iter([1, 2]) | [i for i, _ in zip(c, [0])] | an iterator
b = Box(k=1.0); c = weakref.proxy(b) | c.k | cannot check for changes
c = np.random.default_rng(0) | c.spawn(1)[0].random() | random generator c
pass | scipy.stats.qmc.Sobol(1).random(1)[0] | seeds a random generator
pass | scipy.stats.norm.rvs() | random
pass | scipy.sparse.random_array((1, 3), density=1).toarray() | random
c = numba.njit(lambda: np.random.rand()) | c() | random numbers
class C:\n def __float__(self): return time.time() | math.sqrt(C()) | time.time
c = logging.Logger('c', 0) | c.info('step') or 1 | writes to a log
c = Box(n=0)\ndef g(): c.n += 1; return 1 | g() | changes c.n
c = Box(n=0)\ndef g(): del c.n; return 1 | g() | changes c.n
c = Box(n=0)\ndef g(x): c.n += 1; return x\np = npgrad.primitive(g) | p(x) * c.n | primitive
c = queue.SimpleQueue(); c.put(1) | c.get() | cannot check for changes
c = Box(w2=1.0) | getattr(c, f'w{np.argmax(x)}') | text
pass | float(f'{x[0]!s:.1}') | text
pass | np.datetime64('now').astype(int) | datetime64
pass | float(str(x[0])) | text
pass | float(f'{x[0]:.2f}') | text
pass | float(('%g,1' % x[0]).split(',')[0]) | text
pass | np.array(['{}'.format(x[0])], float) | text
pass | 1 + (repr(x[0].item()) == '0.5') | text
pass | {'0.5': 2}.get(f'{x[0]}', 1) | text
"""


@pytest.mark.parametrize("setup, read, reason", rows(UNGUARDED))
def test_not_compiled(setup, read, reason, tmp_path):
    f, _ = build(setup, read, path=str(tmp_path / "data.npy"))
    with pytest.raises(RuntimeError, match=f"cannot compile.*{reason}"):
        jit(f, strict=True)(X)


HARMLESS = r"""
c = Box(k=2.0, ids=iter([1]), lock=threading.Lock(), log=sys.stdout) | c.k
c = {'k': 2.0, 'ids': iter([1])} | c['k']
c = Box(k=2.0, huge=[[i] for i in range(60_000)]) | c.k
ids = iter([1]) | 2 if x[0] else next(ids)
class C:\n k = 2.0; ids = iter([1])\n def __eq__(self, other): return True | C().k
pass | sys.float_info.epsilon + eval('a * y', {'a': 2.0, 'y': x})
def g(): old = np.seterr(all='ignore'); np.seterr(**old); return 2 | g()
c = enum.Enum('C', 'a b') | c.b.value + (c.a is c.b)
c = logging.Logger('c', logging.INFO) | c.debug('at %s', x) or c.debug(f'at {x}') or 2
def g(x): message = f'{x!r} and {x[0]:.3f}' + '%f' % x[1] + '{}'.format(x); return 2 | g(x)
def g():\n with threading.Lock(), np.errstate(all='ignore'): return 2 | g()
pass | np.random.default_rng(0).random() + scipy.linalg.blas.dnrm2(X)
c = numba.njit(lambda n: np.sqrt(n)) | c(4.0)
c = Box(k=None)\ndef g(): c.k = c.k or 2.0; return c.k | g()
c = {} | c.setdefault('k', 2.0)
class C:\n k = functools.cached_property(lambda self: 2.0)\nc = C() | c.k
np.save(path, X); c = functools.cache(lambda: np.load(path)) | c()
"""


@pytest.mark.parametrize("setup, read", rows(HARMLESS))
def test_compiled(setup, read, tmp_path):
    f, _ = build(setup, read, path=str(tmp_path / "data.npy"))
    compiled = jit(f, strict=True)
    for x in X, X, 2 * X:
        assert_allclose(compiled(x), f(x))
    assert compiled.stats().replays


def test_what_was_never_read_may_change():
    model = Box(k=2.0, history=[], steps=0)
    compiled = jit(lambda x: model.k * x, strict=True)
    for model.steps in range(3):
        model.history.append(compiled(1.0))
    assert (model.history, compiled.stats().traces) == ([2, 2, 2], 1)


def test_a_logger_that_is_switched_on():
    logger = logging.Logger("model", logging.INFO)
    logger.addHandler(logging.StreamHandler(text := io.StringIO()))
    logger.manager = logging.Manager(logger)
    compiled = jit(lambda x: logger.debug("at %s", x) or x)
    compiled(1.0)
    logger.setLevel(logging.DEBUG)
    with pytest.warns(RuntimeWarning, match="writes to a log"):
        compiled(2.0)
    assert text.getvalue() == "at 2.0\n"


def test_arguments_are_still_the_objects_that_were_given():
    def kernel(a, b):
        return a * b + (a is b) + 10 * (a is X)

    compiled, other = jit(kernel, strict=True), X.copy()
    for pair in 2 * [(X, X), (X, other), (other, other), (other, X)]:
        assert_allclose(compiled(*pair), kernel(*pair))
    assert compiled.stats().replays == 4


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_results_and_arguments_keep_their_types():
    series = pd.Series(X, list("abc"))
    pd.testing.assert_series_equal(jit(lambda x: x * series)(X), X * series)
    signal = X.view(type("Signal", (np.ndarray,), {}))
    compiled = jit(lambda s: np.asarray(s) * s.dt)
    for signal.dt in 0.1, 0.1, 0.2:
        assert_allclose(compiled(signal), X * signal.dt)

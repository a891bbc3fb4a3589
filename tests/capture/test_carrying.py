"""Gradients pass through what NumPy's protocols cannot see."""

import cmath
import copy
import dataclasses
import functools
import itertools
import math
import operator
from collections import namedtuple

import numba
import numpy as np
import pytest
import sympy

from tests.capture import kit

OLD = np.ones(3)
W = np.array([[1.0, 2.0, -1.0], [0.5, 0.0, 3.0]])
Pair = namedtuple("Pair", "a b")


def deposit(target, amount):
    target += amount


def power(x, n):
    return 1.0 if n == 0 else math.sin(x) * power(x, n - 1)


def doubled(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return float(2 * f(*args, **kwargs))

    return wrapper


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    a: float
    b: float = 1.0

    @property
    def norm(self):
        return math.hypot(self.a, self.b)

    def __add__(self, other):
        return Point(math.exp(self.a), float(other))

    __radd__ = __add__

    def __neg__(self):
        return Point(math.cos(self.a))

    def __call__(self, t):
        return math.sin(self.a * t)

    def __getitem__(self, i):
        return math.sin((self.a, self.b)[i])


class Model:
    def __init__(self, x):
        self.state = np.zeros(3)
        self.state[:] = x

    @functools.cached_property
    def energy(self):
        return math.exp(self.state[0])

    @property
    def first(self):
        return math.sin(self.state[0])

    @first.setter
    def first(self, value):
        self.state[0] = value

    def __enter__(self):
        self.state[1] = math.exp(self.state[0])
        return self

    def __exit__(self, kind, *details):
        self.state[2] *= self.state[1]
        return kind is KeyError

    def __len__(self):
        return int(np.sum(self.state > 0))


class Child(Model):
    def __init__(self, x):
        super().__init__(x * x)

    @property
    def first(self):
        return 2 * super().first


class Countdown:
    def __init__(self, x):
        self.x, self.left = x, 3

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return math.sin(self.x[self.left])


@numba.njit
def filled(x):
    out = np.empty(len(x))
    for i in numba.prange(len(x)):
        out[i] = math.exp(x[i]) * i
    return out


@numba.vectorize
def lazy_ufunc(a, b):
    return math.sin(a) * b if a > 0.5 else a * b


@numba.vectorize(["float64(float64, float64)"])
def typed_ufunc(a, b):
    return math.sin(a) * b


def lambdified(modules):
    a, b = sympy.symbols("a b")
    return sympy.lambdify((a, b), [sympy.sin(a) * sympy.exp(b), sympy.sqrt(a) + b], modules)


def lambdified_matrix():
    a, b = sympy.symbols("a b")
    return sympy.lambdify((a, b), sympy.Matrix([[a * b, 1], [sympy.cos(a), 0]]), cse=True)


BY = {"numpy": lambdified("numpy"), "math": lambdified("math"), "module": lambdified([math])}
BY |= {"default": lambdified(None), "matrix": lambdified_matrix()}
NAMES = {"cmath": cmath, "copy": copy, "itertools": itertools, "operator": operator, **globals()}

SOURCES = [
    "np.zeros(3)", "np.empty_like(OLD)", "np.full(6, 2.0)[::-2]", "np.eye(3)[:, 1]", "OLD",
    "np.zeros((3, 2), order='F').T[1]", "np.frombuffer(bytearray(24))", "np.zeros(3, complex).imag",
]  # fmt: skip
WRITES = [
    "b[1] = x[0]", "b[1:] = x[:2]", "b[:] = [x[0], 1.0, x[1]]", "b[x > 0.5] = x[0]", "b += x",
    "b[[0, 2]] *= x[1:]", "np.multiply(x, x, out=b)", "np.sin(x, b)", "np.cumsum(x, out=b)",
    "b.fill(x[0])", "np.copyto(b, x)", "np.copyto(dst=b, src=x)", "np.add.at(b, [0, 0, 1], x)",
    "np.fill_diagonal(b[:, None], x[0])", "deposit(b[::-1], x)", "b.flat[1] = x[2]", "b.flat = x",
    "b.put([2], x[:1])", "b[0], b[1] = x[1:]", "v = b[1:];; b[:] = x;; v *= v", "x.cumsum(out=b)",
    "b[:] = x;; b[1] = 2.0", "b[:] = x;; b.sort()",
    "b[:] = x;; b.shape = (3, 1);; b[1] *= x[0]", "np.ndarray.fill(b, x[1])",
]  # fmt: skip
PROGRAMS = """
np.array([[x[0], 1.0], [2, x[1]]])
np.asarray([x, [1, x[0], 3]], dtype=float)
np.asanyarray((x[0], x[1])) + np.ascontiguousarray([x[1], 1.0]) + np.asfortranarray([x[2], 0])
np.atleast_2d([x[0], 2.0])
np.sum([x[0], x[1]]) + np.mean([x, x]) + np.linalg.norm([x[0], 1.0])
np.exp([x[0], x[1]]) + np.dot(W, [x[0], 1.0, x[2]])
W @ [x[0], 1.0, x[2]] + [x[0], x[1]] * W[:, 0]
np.concatenate([[x[0]], OLD * 0, x])
np.interp(0.5, [0.0, 1.0], [x[0], x[1]])
np.full(2, x[0])
np.fromiter((t * t for t in x), float)
np.vectorize(lambda t, s: math.sin(t) * s if t > 0.5 else t)(x, 2.0)
np.vectorize(lambda t: t * math.exp(x[0]))(W)
np.apply_along_axis(lambda row: math.sin(row @ x), 1, W)
np.apply_along_axis(func1d=lambda row: math.sin(row @ x), axis=1, arr=W)
np.piecewise(x, [x > 0.5], [lambda t: np.array([math.sin(s) for s in t]), 2.0])
np.r_[x[0], 1.0, x]
np.c_[x, [1, 2, x[0]]]
np.polynomial.Polynomial(x)(0.3) + np.polynomial.Polynomial([1, 2, 3])(x)
np.polynomial.chebyshev.chebval(x, [1.0, x[0], 2.0])
W.dot(x) + W.clip(x[2], x[1]).sum(1) + np.float64(2.0).__mul__(x[0])
[math.exp(x[0]), math.atan2(x[0], x[1]), math.log(x[1], x[0]), math.hypot(*x), math.pow(x[0], 3)]
[math.erf(x[0]), math.gamma(x[1]), math.lgamma(-x[2]), math.remainder(x[1], x[0]), math.fsum(x)]
[math.prod(x), math.dist(x, [0, 1, 2]), math.ldexp(x[0], 2)]
[math.modf(x[1])[0], math.frexp(x[1])[0]]
[cmath.exp(complex(x[0], x[1])), cmath.rect(x[0], x[1]), *cmath.polar(x[0] + 1j), cmath.sqrt(-x[0])]
[float(x[0]), np.float64(x[1]), complex(x[2]), abs(-float(x[0])), round(x[1]) * x[0]]
[sum(x), sum(t * t for t in x), sum([1.0, x[0]], start=x[1]), min(x), max(x[0], 0.1, x[2])]
sorted(x, key=lambda t: -math.sin(t)) + [max(x, key=math.cos)]
list(map(math.sin, x)) + [functools.reduce(math.atan2, x), functools.partial(math.pow, 2)(x[0])]
list(itertools.accumulate(x, math.hypot)) + [operator.matmul(W[0], [x[0], 1, 2])]
b = np.zeros(3);; b[:] = x;; [*b, *reversed(b), np.nansum(b), float(b[0] > 0), max(b), *b.tolist()]
b = np.zeros(3);; b[:] = x;; copy.deepcopy({'b': b})['b'] + copy.copy(b) + b.copy()
b = np.zeros(3);; b[:] = x;; [operator.itemgetter(1)(b), operator.methodcaller('sum')(b)]
b = np.zeros(3);; b[:] = x;; list(itertools.chain.from_iterable([b]))
[Point(x[0], x[1]).norm, (Point(x[0]) + x[1]).norm, (1 + Point(x[0])).a, (-Point(x[2])).a]
[Point(x[0])(x[1]), *Point(x[0], x[1]), dataclasses.replace(Point(1.0), b=x[0]).norm]
[operator.attrgetter('norm')(Point(x[0])), getattr(Point(x[1]), 'norm')]
m = Model(x);; m.first = x[2];; [m.first, m.energy, len(m) * x[0], Child(x).first]
with Model(x) as m: pass;; m.state
with Model(x) as m: {}[0];; m.state
[*Countdown(x), next(Countdown(x)), next(Countdown(x), None), sum(iter(Countdown(x)))]
def g():;;  yield from (math.sin(t) for t in x);; list(g())
[power(x[0], 3), doubled(math.sin)(x[1]), (lambda: math.exp(x[2]))(), *Pair(x[0], 1.0)]
[eval('math.sin(x[0])'), eval(*['math.cos(x[1])'])]
class C: a = math.sin(x[0]);; C.a
match float(x[0]):;;  case float(t): y = math.sin(t);; y
filled(x)
lazy_ufunc(x, 2.0) + lazy_ufunc(W, x[0])
typed_ufunc(x, x[1]) + typed_ufunc(x[0], 2.0)
BY['numpy'](x[0], x[1]) + BY['default'](x[0], x[1])
BY['math'](x[0], x[1]) + BY['module'](x[0], x[1])
BY['matrix'](x[0], x[1])
""".strip().splitlines()
DRAWS = ["normal(x[0], x[1], 4)", "normal(scale=x)", "uniform(x[0], 2 + x)", "lognormal(x, x[2])"]
DRAWS += ["exponential(x[0])", "exponential(x, size=(2, 3))", "normal([x[0], 1.0])"]

each_mode = pytest.mark.parametrize("check", kit.MODES)


@each_mode
@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program, check):
    check(kit.scalar(kit.function(program, **NAMES)))


@each_mode
@pytest.mark.parametrize(
    "source, write", [*((SOURCES[0], w) for w in WRITES), *((s, "b *= x") for s in SOURCES)]
)
def test_buffer(source, write, check):
    program = f"b = {source};; b[:] = 1.5;; {write};; b * x"
    check(kit.scalar(kit.function(program, **{**NAMES, "OLD": np.ones(3)})))


@each_mode
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    "rng", ["np.random.default_rng(1)", "np.random.RandomState(1)", "np.random"]
)
def test_draws_keep_the_stream(rng, draw, check):
    seed = "np.random.seed(1);; " * (rng == "np.random")
    if seed and check is kit.jitted:
        check = kit.uncompiled  # It changes the global generator.
    check(kit.scalar(kit.function(f"{seed}rng = {rng};; rng.{draw} + rng.random()")))

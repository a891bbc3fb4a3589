"""The transforms: their results, containers, nesting, and the input that users have."""

import dataclasses
import gc
import pickle
import threading
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import (
    GradientWarning,
    NonDifferentiableError,
    checkpoint,
    grad,
    hessian,
    hvp,
    jacobian,
    jit,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from npgrad.core.values import on_host
from tests.device.standin import STANDIN, DeviceArray

X = np.array([1.0, 2.0, 3.0])
Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Model:
    weights: object
    name: str = "model"


def cubes(x):
    return np.sum(np.power(x, 3))


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


# Each gives the first derivative of a function of one number.
DERIVATIVES = {
    "grad": grad,
    "jacobian": jacobian,
    "vjp": lambda f: lambda x: vjp(f, x)[1](1.0)[0],
    "jvp": lambda f: lambda x: jvp(f, (x,), (1.0,))[1],
    "jit": lambda f: jit(grad(jit(f))),
    "checkpoint": lambda f: grad(checkpoint(f)),
}


@pytest.mark.parametrize("outer", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("inner", DERIVATIVES.values(), ids=DERIVATIVES)
def test_nesting_in_any_order(outer, inner):
    third = outer(inner(outer(lambda x: x**5)))
    assert_allclose([third(2.0), third(3.0)], [240, 540])
    # The inner derivative must not take the closed-over x for its own variable.
    assert outer(lambda x: x * inner(lambda y: x + y)(x))(2.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y * y)(x))(2.0) == 24
    assert outer(lambda x: inner(lambda y: x)(1.0) + x)(2.0) == 1


def test_sixth_derivative():
    f = np.sin
    for _ in range(6):
        f = grad(f)
    assert_allclose(f(0.3), -np.sin(0.3))


INPUTS = {
    "ints": np.array([1, 2, 3]),
    "bytes": np.array([1, 2, 200], np.uint8),
    "float32": X.astype("f4"),
    "float16": X.astype("f2"),
    "big-endian": X.astype(">f8"),
    "strided": np.arange(6.0)[::-2],
    "fortran": np.arange(6.0).reshape(2, 3).T,
    "broadcast": np.broadcast_to(X, (2, 3)),
    "field": np.array([(1, 2.0), (3, 4.0)], "i1, f8")["f1"],
    "read-only": read_only(X),
    "empty": np.zeros((0, 2)),
    "0-d": np.array(2.0),
    "column": pd.DataFrame({"x": X}, index=[7, 8, 9])["x"],
    "frame": pd.DataFrame({"x": X, "n": [1, 2, 3]}),
    "range": range(3),
}


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
def test_input_as_users_have_it(x, wrap):
    plain = np.array(x)
    dtype = np.result_type(plain) if plain.dtype.kind == "f" else np.float64
    derivatives = wrap(lambda x: (grad(cubes)(x), hvp(cubes)(x, np.ones(plain.shape))))
    for _ in range(2):
        for got, want in zip(derivatives(x), (3.0 * plain * plain, 6.0 * plain), strict=True):
            if isinstance(x, pd.Series | pd.DataFrame):
                assert type(got) is type(x) and got.index.equals(x.index)
                got = np.array(got)
            assert type(got) is np.ndarray and got.flags.writeable
            assert got.dtype.type is np.dtype(dtype).type and got.shape == plain.shape
            assert_allclose(got, want)
    assert_array_equal(hessian(cubes)(x).reshape(2 * [plain.size]), np.diag(6.0 * plain.ravel()))
    assert_array_equal(x, plain)


@pytest.mark.parametrize("x", [2, 2.0, np.int32(2), np.float64(2), np.float32(2)], ids=repr)
def test_a_number_gives_a_numpy_scalar(x):
    kind = np.float32 if type(x) is np.float32 else np.float64
    for derivative in DERIVATIVES.values():
        got = derivative(lambda x: x**-1 * 8)(x)
        assert got == -2 and type(got) is kind


def test_integers_do_not_overflow_or_truncate():
    assert grad(lambda x: np.sum(x * np.array([100], np.int8)))(3) == 100
    assert_allclose(grad(lambda x: np.exp(x) + np.square(x))(1), np.e + 2)
    assert grad(lambda x: np.array([x, 1], like=x).sum())(3) == 1


def test_lists_are_containers():
    def cubes(x):
        return sum(v**3 for v in x)

    assert grad(cubes)([1, 2.0]) == [3, 12]
    assert grad(lambda x: x[0][1] * x[1][0])([[1, 2], [3, 4]]) == [[0, 3], [2, 0]]
    assert_array_equal(hvp(cubes)([1.0, 2.0], np.array([1.0, 1.0])), [6, 12])
    assert_array_equal(hvp(cubes)(X, [1, 1, 1]), 6 * X)


def test_a_pandas_column_as_data():
    column = pd.Series(X, index=[5, 6, 7])
    assert_array_equal(grad(lambda w: np.sum(column * w + w * column))(X), 2 * X)
    assert grad(lambda w: np.sum(np.subtract(column, w)))(1.0) == -3


def test_containers_keep_their_structure():
    def f(p):
        assert (p["flag"], p["nothing"], p["model"].name) == (True, None, "model")
        n = p["n"]
        sized = np.sum(p["pair"].b[0][:n]) + len(range(n)) + np.ones(n).sum() + [0, 0, 0][n]
        return p["pair"].a * p["model"].weights["w"] + sized

    model = Model(defaultdict(list, w=5.0))
    got = grad(f)(OrderedDict(pair=Pair(2.0, [X]), model=model, flag=True, nothing=None, n=2))
    assert type(got) is OrderedDict and list(got) == ["pair", "model", "flag", "nothing", "n"]
    assert got["model"] == Model({"w": 2}, None) and model.weights["w"] == 5
    assert (got["pair"].a, got["flag"], got["nothing"], got["n"]) == (5, None, None, 0)
    assert_array_equal(got["pair"].b, [[1, 1, 0]])


def test_argnums_keywords_and_aux():
    def f(a, b, *, scale):
        return scale * a * b * b, {"b": b * X, "note": "text"}

    (value, aux), (db, da) = value_and_grad(f, (-1, 0), has_aux=True)(2.0, 3.0, scale=10)
    assert (value, db, da, aux["note"]) == (180, 120, 90, "text")
    assert type(aux["b"]) is np.ndarray
    assert grad(f, np.int64(1), has_aux=True)(2.0, 3.0, scale=1)[0] == 12
    assert grad(lambda x: grad(lambda y: (x * y, x * y * y), has_aux=True)(x)[1])(2.0) == 12


def test_results_own_their_memory():
    a, b, unused = grad(lambda a, b, c: np.sum(a + b), (0, 1, 2))(X, X, X)
    a += 1
    unused += 5
    assert_array_equal([a, b, unused], np.outer([2, 1, 5], np.ones(3)))
    g = np.ones(3)
    value, pullback = vjp(lambda x: x, X)
    for result in value, pullback(g)[0], *jvp(lambda x: x, (X,), (g,)):
        assert not np.shares_memory(result, g) and not np.shares_memory(result, X)


def test_the_argument_is_never_changed():
    def f(x):
        x *= x
        return x.sum()

    x = X.copy()
    assert_array_equal(grad(f)(x), 2 * X)
    assert_array_equal(x, X)


def test_a_pullback_is_reusable_whatever_happens_to_the_arrays():
    x, c, g = X.copy(), X.copy(), np.ones(3)

    def f(x):
        y = np.exp(x * c) * x
        y[0] = 0
        return y

    value, pullback = vjp(f, x)
    x[:] = c[:] = value[:] = 9
    for _ in range(2):
        assert_allclose(pullback(g)[0], np.exp(X * X) * (X * X + 1) * [0, 1, 1])
    assert_allclose(jacobian(lambda g: pullback(g)[0])(g), np.diag(pullback(g)[0]))


def test_vjp_and_jvp_over_containers():
    def f(p, s):
        return {"sum": p.a + s, "both": (p.b * s, "label")}

    _, pullback = vjp(f, Pair(1.0, 2.0), 3.0)
    assert pullback({"both": (10.0, None), "sum": 1.0}) == (Pair(1, 30), 21)
    assert jvp(f, (Pair(1.0, 2.0), 3.0), (Pair(1, 10), 100))[1] == {"sum": 101, "both": (230, None)}


@pytest.mark.parametrize("shape", [(1, 6), (6, 1), (12, 2), (0, 2), (2, 0)])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_jacobian_in_either_direction(shape, dtype):
    a = np.random.default_rng(0).normal(size=shape).astype(dtype)
    x = np.linspace(1, 2, shape[1] * 2, dtype=dtype).reshape(-1, 2)
    want = np.einsum("ik,kl,jl->ijkl", a, 2 * x, np.eye(2, dtype=dtype))
    assert_allclose(jacobian(lambda x: a @ x**2)(x), want, rtol=1e-5, strict=True)


def test_jacobian_and_hessian_over_containers():
    got = jacobian(lambda p: [p["s"] * p["x"], 1.0])({"s": 2.0, "x": X})
    assert_array_equal(got[0]["s"], X)
    assert_array_equal(got[0]["x"], 2 * np.eye(3))
    assert_array_equal(got[1]["x"], np.zeros(3), strict=True)
    assert hessian(lambda a, b: a * a * b, (0, 1))(2.0, 3.0) == ((6, 4), (4, 0))
    assert hvp(lambda p, c: c * p.a * p.a * p.b)(Pair(2.0, 3.0), Pair(1.0, 0.0), 10) == (60, 40)


@pytest.mark.parametrize("copies", [1, 5], ids=["rows", "columns"])
def test_one_infinite_slope_leaves_the_rest_of_a_jacobian_alone(copies):
    with pytest.warns(GradientWarning):
        got = jacobian(lambda x: np.sqrt(np.concatenate([x] * copies)))(np.array([0.0, 4.0]))
    assert_array_equal(got, [[np.inf, 0], [0, 0.25]] * copies)


def test_complex_convention():
    z, t = 3 + 4j, 1 - 2j
    assert_allclose(grad(abs)(z), z / 5)
    assert grad(lambda z: 2 * z.real + 7 * z.imag)(z) == 2 + 7j
    assert grad(lambda x: (x * z).imag)(1.0) == 4
    assert vjp(lambda z: z * z, z)[1](t) == (np.conj(2 * z) * t,)
    assert jvp(lambda z: z * z + z.conjugate(), (z,), (t,))[1] == 2 * z * t + np.conj(t)
    assert hvp(lambda z: z.real**2 * z.imag)(z, t) == (8 - 12) + 6j
    assert jacobian(lambda z: z.imag * X)(z).tolist() == [1j, 2j, 3j]
    assert grad(abs)(np.complex64(z)).dtype == np.complex64
    for n in 2, 9:
        assert_array_equal(jacobian(lambda x, n=n: x * z * np.ones(n))(1.0), [z] * n)


@pytest.mark.parametrize(
    "f, want",
    [
        (abs, 0),
        (np.floor, 0),
        (np.sign, 0),
        (lambda x: (x >= 0) * 1.0, 0),
        (lambda x: np.maximum(x, 0), 0.5),
        (lambda x: 2 * x if x < 1 else 3 * x, 2),
        (lambda x: np.where(x > 0, np.sqrt(x), 3 * x), 3),
        (lambda x: np.maximum(np.sqrt(x), 1), 0),
        (lambda x: 7, 0),
    ],
)
def test_conventions_at_zero(f, want):
    for derivative in DERIVATIVES.values():
        assert derivative(f)(0.0) == want


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_computed_zero_does_not_cancel_an_infinite_slope(name):
    culprit = "" if name == "jvp" else "np.sqrt"  # Forward mode sees only the rule's operations.
    with pytest.warns(GradientWarning, match=rf"{culprit} at .*test_transforms.py:\d+"):
        DERIVATIVES[name](lambda x: np.sqrt(x) * x)(0.0)


def test_a_second_derivative_at_a_kink_warns():
    with pytest.warns(GradientWarning, match="kink"):
        grad(grad(lambda x: abs(x) ** 2))(0.0)


def test_stop_gradient():
    def f(x):
        frozen = stop_gradient({"x": x})["x"]
        assert type(frozen) is np.ndarray
        frozen[0] = 10
        return np.sum(x * x * frozen)

    assert_array_equal(grad(f)(X), [20, 8, 18])
    assert grad(grad(lambda x: x * x * stop_gradient(x)))(3.0) == 6


def test_arrays_and_device_arrays_come_back_as_they_were():
    for x, kind in (npgrad.asarray(X), npgrad.Array), (STANDIN.upload(X), DeviceArray):
        results = *value_and_grad(cubes)(x), hessian(cubes)(x), jvp(cubes, (x,), (x,))[1]
        for got, want in zip(results, (36, 3 * X * X, np.diag(6 * X), 108), strict=True):
            assert isinstance(got, kind)
            assert_allclose(on_host(got), want)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: grad(np.sin)(X), NonDifferentiableError, r"float64\[3\].*jacobian"),
        (lambda: grad(lambda x: (x, x))(1.0), NonDifferentiableError, "has_aux"),
        (lambda: grad(lambda x: x * 1j)(1.0), NonDifferentiableError, "real"),
        (lambda: grad(lambda x: None)(1.0), NonDifferentiableError, "NoneType"),
        (lambda: jacobian(lambda x: iter([x]))(1.0), NonDifferentiableError, "iterator"),
        (lambda: jacobian(lambda z: z * z)(1j), NonDifferentiableError, "holomorphic"),
        (lambda: grad(cubes)("1.0"), NonDifferentiableError, "argument 0.*str"),
        (lambda: grad(cubes)(None), NonDifferentiableError, "argument 0.*NoneType"),
        (lambda: grad(cubes)(X > 1), NonDifferentiableError, "argument 0.*bool"),
        (lambda: grad(cubes)({"a": [object()]}), NonDifferentiableError, r"\['a'\]\[0\]"),
        (lambda: grad(cubes)(np.array(["a"])), NonDifferentiableError, "<U1"),
        (lambda: grad(cubes)(x=X), TypeError, "keyword"),
        (lambda: grad(cubes, 1)(X), TypeError, "argnums"),
        (lambda: grad(cubes, X), TypeError, "argnums"),
        (lambda: grad(cubes, "x"), TypeError, "argnums"),
        (lambda: grad(cubes, (0, -1))(X), ValueError, "twice"),
        (lambda: grad(X), TypeError, "function"),
        (lambda: grad(cubes, has_aux=True)(X), TypeError, r"\(loss, aux\)"),
        (lambda: jvp(cubes, X, X), TypeError, "tuples"),
        (lambda: jvp(cubes, (X,), (X, X)), ValueError, "tangents"),
        (lambda: jvp(cubes, (X,), (1.0,)), ValueError, "shape"),
        (lambda: jvp(cubes, (X,), (X * 1j,)), TypeError, "complex"),
        (lambda: hvp(cubes)(X, X[:2]), ValueError, "shape"),
        (lambda: vjp(lambda x: {"a": x}, 1.0)[1]({"b": 1.0}), ValueError, "'a'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert grad(cubes)(2.0) == 12  # Nothing is left half done.


def test_interleaved_threads():
    barrier = threading.Barrier(3, timeout=30)

    def second_derivative(k):
        def f(x):
            y = x * x
            barrier.wait()
            return y * x * k

        return grad(grad(f))(1.0)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(second_derivative, [1, 2, 3])) == [6, 12, 18]


def test_a_function_that_uses_threads_itself():
    with ThreadPoolExecutor(2) as pool:
        got = grad(lambda x: sum(pool.map(lambda i: x[i] * x[i], range(3))))(X)
    assert_array_equal(got, 2 * X)


def test_a_kept_value_does_not_keep_the_tape():
    kept = []

    def f(x):
        y = np.exp(x)
        kept.extend([weakref.ref(y._raw), np.sum(y * y)])
        return kept[1]

    gc.disable()
    try:
        grad(f)(X)
        assert kept[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("transform", [grad, hessian, jacobian, jit, checkpoint])
def test_a_transformed_function_pickles(transform):
    assert_array_equal(pickle.loads(pickle.dumps(transform(cubes)))(X), transform(cubes)(X))


def test_as_a_decorator_on_a_method():
    class Scaled:
        def loss(self, x):
            return 3 * x

        slope = grad(loss, 1)

    assert Scaled().slope(1.0) == grad(Scaled().loss)(1.0) == 3

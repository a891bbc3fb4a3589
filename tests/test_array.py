"""An Array has ndarray's surface, NumPy's promotion and errors, and guarded exits."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import Array, GradientLostError, NonDifferentiableError
from npgrad.core.values import raw
from tests.vjp_rules.table.kit import numpy_before

X = np.array([[0.5, -1.25, 2.0], [1.5, 0.75, -0.25]])


def run(source, x):
    """The value of the last expression in ``source``."""
    *statements, expression = source.split("; ")
    scope = {"np": np, "copy": copy, "math": math, "pickle": pickle, "x": x, "X": X}
    exec("\n".join(statements), scope)
    return eval(expression, scope)


def inside_grad(use, x=X):
    """What ``use`` gives for a tracked ``x``."""
    found = []
    npgrad.grad(lambda x: found.append(use(x)) or 0.0)(x)
    return found[0]


def assert_same(got, want):
    if isinstance(want, tuple | list):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
        return
    got = raw(got)
    assert type(got) is type(want)
    if isinstance(want, np.ndarray | np.generic):
        assert_allclose(got, want, rtol=1e-6, strict=True)
    else:
        assert got == want


SURFACE = """
x.shape, x.ndim, x.size, x.dtype, x.itemsize, x.nbytes, x.strides, len(x), x.device
x.T.flags.f_contiguous, x.T.strides, x.base is None, x[0].base is None
x.T, x.mT, x.real, x.imag, x.conj(), x.view(), x.copy(), x.flatten("F"), x.ravel("F")
x.reshape(3, 2), x.reshape((-1,)), x.reshape(3, 2, order="F"), x[None].squeeze()
x.transpose(), x.transpose(1, 0), x.transpose((1, 0)), x.transpose(None), x.swapaxes(0, 1)
x.sum(), x.sum(0), x.mean(1, keepdims=True), x.prod(), x.std(), x.var(ddof=1), x.max(), x.min(0)
x.cumsum(), x.cumprod(1), x.trace(), x.diagonal(), x.dot(x.T), x.round(1), x.clip(0), x.clip(max=1)
x.argmax(), x.argmin(1), x.argsort(), x.nonzero(), x.any(), x.all(0), x[0, ::2].searchsorted(1)
x.take([0, 4]), x.repeat(2, 0), x.compress([True, False], 0)
x.astype(np.float32), x.astype(int), x.astype(bool), x.astype(complex), x.astype("f4", "F").strides
x.item(4), x.item(1, 2), x.item((0, 1)), x.item(-1), x[:1, :1].item(), x.tolist(), x[0, 0].tolist()
list(x), list(reversed(x)), list(x.flat), x.flat[4], x.flat[1:5:2], x.flat[[0, -1]], len(x.flat)
2.0 in x, 3.0 in x, x == None, x != None, x[0, 0] == None, x[0, 0] in [None, 0.5]
x[0, 0] == "auto", x[0, 0] != "auto", x == "auto"
np.broadcast_to(x, (2, 2, 3)).ravel("K"), np.broadcast_to(x.T[:, None], (3, 2, 2)).ravel("K")
divmod(x, 0.4), divmod(2, x), x // 1, x % 1, 2**x, -x, +x, abs(x), x @ X.T, X.T @ x, [1, 2] @ x
~(x > 0), (x > 0) & (x < 1), (x > 0) | True, (x > 0) ^ (X > 1), x.astype(int) << 1
x + [1, 2, 3], (1, 2, 3) * x, x - range(3), x * [x[0, 0], 1, 2]
copy.copy(x), copy.deepcopy(x), copy.copy(x[0, 0]), copy.deepcopy({"a": x[0, 0]})["a"]
s = x[0, 1]; s.shape, s.ndim, s.size, s.T, s.real, s.imag, s[None], s[...], s[()], s.sum()
s = x[0, 1]; s.reshape(1), s.ravel(), s.flatten(), s.astype("f4"), s.copy(), s.squeeze(), s.max()
s = x[0, 1]; int(s), bool(s), round(s), round(s, 1), math.floor(s), math.ceil(s), math.trunc(s)
s = x[0, 1]; s.is_integer(), np.iterable(s), hasattr(s, "__len__"), hasattr(s, "__iter__")
s = x[0, 1]; t = s; t += 1; s, t, x
z = x[0, 1, ...]; t = z; t += 1; z, z + 1, z[()], z.item(), x
n = x.item(0); n * 2, n**2, -n, abs(n), n > 0, n.real, n.conjugate(), np.sin(n), n * X.astype("f4")
n = x.item(0); np.sum(n), np.ravel(n), np.copy(n), np.where(True, n, 0), n // 1, round(n, 1)
y = x.copy(); y.shape = (3, 2); y
y = x.copy(); y.sort(); y
y = x.copy(); y.fill(x[0, 0]); y
y = x.copy(); y.flat = [1, 2]; y
y = x.copy(); y.flat[::2] = x[0, :2]; y
y = x.copy(); y.put([0, 5], x[1, :2]); y
y = x.copy(); y.resize(3, 2); y
np.add(x, 1, dtype=np.float32), np.add(x, x, dtype=complex), np.less(x, 0, dtype=bool)
np.multiply(x, 2, dtype=int, casting="unsafe"), np.add(x, 1, signature="ff->f")
np.add(x, 1, order="F").strides, np.add(x.T, 1, order="C").strides, np.add(x, 1, subok=False)
y = np.ones_like(x); np.log(x, out=y, where=x > 0) is y, y
y = np.ones_like(x); np.divide(1, x[0], y, where=[True, False, True]) is y, y
y = np.ones_like(x, "f4"); np.add(x[0, 0], 1, out=(y,)) is y, y
y = np.ones_like(x); np.modf(x, out=(y, None))[1], y
y = np.ones_like(x[0]); x.sum(0, out=y) is y, y
y = np.zeros_like(x, bool); np.greater(x, 0, out=y) is y, y
np.add.reduce(x), np.multiply.accumulate(x, 1), np.subtract.outer(x[0], x[1])
np.add.reduceat(x, [0, 2], axis=1), np.maximum.reduce(x, axis=None)
y = x.copy(); np.add.at(y, ([0, 0], [1, 1]), x[1, :2]); y
np.zeros(2, like=x), np.ones((1, 2), "f4", like=x), np.arange(3, like=x), np.eye(2, like=x)
np.array([x[0, 0], 1], like=x), np.asarray(x, like=x), np.full(2, x[0, 0], like=x)
""".strip().splitlines()


@pytest.mark.filterwarnings("ignore:.*exactly equal")  # That 2.0 is in x is a tie.
@pytest.mark.parametrize("source", SURFACE)
@pytest.mark.parametrize("style", ["untracked", "transform", "backward"])
def test_surface_is_ndarrays(source, style):
    if style == "transform":
        got = inside_grad(lambda x: run(source, x))
    else:
        got = run(source, npgrad.asarray(X, requires_grad=style == "backward").copy())
    assert_same(got, run(source, X.copy()))


@pytest.mark.parametrize(
    "source",
    """
x + np.ones(4)
x @ x
x[2]
x[0, 0, 0]
x[0.5]
x["a"]
x[x[0, 0]]
x[[True]]
x[:, [3]]
x[0, 0][0]
x.reshape(4)
x.sum(2)
x.item()
x.item(6)
x.flat[6]
bool(x)
int(x)
len(x[0, 0])
iter(x[0, 0])
len(x[0, 0, ...])
iter(x[0, 0, ...])
range(x[0, 0])
hash(x)
~x
x + "a"
x + None
x.astype(int, casting="safe")
x.item(0) / 0
x[0, 0][...][0]
s = x[0, 0]; s[...] = 1; s
x[0] = [1, 2]; x
x[0, 0] = x[1]; x
x += np.ones((2, 2, 3)); x
x += 1j; x
y = x[0]; y += x[:1]; y
y = np.broadcast_to(x, (2, 2, 3)); y += 1; y
y = x.astype(int); y += x; y
x.T.reshape(6, copy=False)
np.add(x, 1, out=x[0])
np.add(x, 1, dtype=int)
np.add(x, 1, out=x.astype("f4"), casting="safe")
np.add(x, 1, out=x, where=x)
np.add(x[0, 0], 1, out=x[0, 1])
""".strip().splitlines(),
)
def test_errors_are_numpys(source):
    with pytest.raises((TypeError, ValueError, LookupError, ArithmeticError)) as expected:
        run(source, X.copy())
    builtin = next(kind for kind in expected.type.__mro__ if kind.__module__ == "builtins")
    with pytest.raises(builtin):
        inside_grad(lambda x: run(source, x))


KINDS = [2.0, 1j, np.float32(2), np.float64(2), np.array(2, "f4"), np.ones(2, "f4"), np.ones(2)]
OTHERS = [*KINDS, 2, True, np.int8(2), np.int64(2), np.ones(2, "i4"), np.ones(2, "c8")]


@pytest.mark.parametrize("op", [operator.add, operator.truediv, operator.pow, np.multiply])
@pytest.mark.parametrize("x", KINDS, ids=repr)
def test_promotion(op, x):
    if op is operator.pow and type(x) is np.float64 and numpy_before("2.3.0"):
        pytest.skip("there, an array squared by a NumPy scalar is not promoted")
    for other in OTHERS:
        got = inside_grad(lambda x, other=other: (op(x, other), op(other, x)), x)
        assert_same(got, (op(x, other), op(other, x)))


def test_numpys_warnings_are_kept():
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        inside_grad(lambda x: x / 0)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        inside_grad(np.sqrt)


def test_masked_ufunc_leaves_out_what_it_skips():
    def f(x):
        return np.sqrt(x, out=3 * x, where=x > 0).sum()

    assert_allclose(npgrad.grad(f)(np.array([4.0, 0.0, -1.0])), [0.25, 3, 3])


def test_text():
    x = npgrad.asarray([1.0, 2.5], requires_grad=True)
    assert repr(x) == "Array([1. , 2.5], requires_grad=True)"
    assert repr(x.detach().astype("f4")) == "Array([1. , 2.5], dtype=float32)"
    assert (str(x), f"{x[1]:.2f}", f"{x.sum()}") == ("[1.  2.5]", "2.50", "3.5")
    assert inside_grad(lambda x: f"{x} {x * 2:.2f}", 2.0) == "2.0 4.00"


EXITS = """
np.asarray(x)
np.array(x)
np.array([x[0, 0], 1.0])
float(x[0, 0])
complex(x[0, 0])
math.exp(x[0, 0])
x.tobytes()
x.data
x.ctypes
x.view(np.int64)
np.from_dlpack(x)
pickle.dumps(x * 2)
hash(x[0, 0])
out = np.zeros(2); out[0] = x[0, 0]; out
out = np.zeros(3); out[:] = x[0]; out
out = np.zeros(3); out += x[0]; out
np.sin(x, out=np.zeros((2, 3)))
""".strip().splitlines()


@pytest.mark.parametrize("source", EXITS)
def test_exits_are_shut_only_for_tracked_values(source):
    with pytest.raises(GradientLostError, match="detach"):
        run(source, npgrad.asarray(X, requires_grad=True))
    run(source, npgrad.asarray(X))


@pytest.mark.parametrize("name", ["detach", "numpy", "backward", "grad", "requires_grad"])
def test_no_way_off_inside_a_transform(name):
    assert not inside_grad(lambda x: hasattr(x, name))
    with pytest.raises(AttributeError, match="stop_gradient"):
        inside_grad(lambda x: getattr(x, name))


def test_a_swallowed_refusal_is_raised_again():
    def f(x):
        try:
            return np.frombuffer(x.tobytes())[0]
        except TypeError:
            return 0.0

    with pytest.raises(GradientLostError, match="stop_gradient"):
        npgrad.grad(f)(X)


def test_item_and_tolist_stay_tracked_in_a_transform():
    got = npgrad.grad(lambda x: x.item(0) * x.tolist()[1])(np.array([2.0, 3.0]))
    assert_array_equal(got, [3, 2])


def test_a_value_that_outlives_its_transform_is_plain():
    y = inside_grad(lambda x: 2 * x)
    assert_same(pickle.loads(pickle.dumps(y)), 2 * X)
    assert type(y + 1) is np.ndarray
    assert_array_equal(np.asarray(y), 2 * X)
    assert float(y[0, 0]) == 1
    assert_array_equal(npgrad.grad(lambda x: np.sum(x * y))(X), 2 * X)


def test_array_is_a_duck_and_an_object_array_only_if_asked():
    x = npgrad.asarray(X, requires_grad=True)
    assert isinstance(x, Array) and isinstance(x[0, 0], Array)
    assert not issubclass(type(x), np.ndarray)
    assert all(item.requires_grad for item in x.astype(object).flat)
    with pytest.raises(TypeError):
        memoryview(x)
    with pytest.raises(NonDifferentiableError, match="MaskedArray"):
        x * np.ma.masked_less(X, 0)


def test_a_ufunc_without_a_rule_is_named():
    double = np.frompyfunc(lambda v: 2 * v, 1, 1)
    with pytest.raises(NonDifferentiableError, match="(?s)lambda.*primitive"):
        double(npgrad.asarray(X, requires_grad=True))

"""Every row of ``table/``, against NumPy, against finite differences, and on each path."""

import contextlib

import numpy as np
import pytest
from numpy.polynomial.polynomial import polygrid2d, polyval2d
from numpy.testing.overrides import allows_array_function_override as is_overridable

import npgrad
from npgrad.core import registry
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host, raw
from tests.compiler.kit import native
from tests.device import standin
from tests.vjp_rules.table import kit

ROWS, EXACT = kit.load()
THROUGH_THE_HOST = (
    "np.roots", "np.linalg.eig ", "np.linalg.eigvals ", "leading zeros",
    "np.histogram_bin_edges", "np.unpackbits", "a method of a ufunc on integers",
)  # fmt: skip
# Their inputs hold NaN or zeros. Inside a transform, a call with such a tie is not replayed.
WITH_TIES = ("nan", "all(", "nonzero(", "count_nonzero(", "scipy.signal._signaltools.lfiltic")
# Some of these compute a constant in another way, so that its Graph refuses to be differentiated.
WITH_SHORTCUTS = ("poly", "lib._polynomial_impl.", "scipy.")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def is_double(dtype):
    return np.finfo(dtype).bits == 64


def assert_close(got, want, dtype):
    got, want = on_host(got), np.asarray(want)
    assert got.shape == want.shape
    assert got.dtype == want.dtype
    narrow = want.dtype.kind in "fc" and not is_double(want.dtype)
    tolerance = 1e-9 if is_double(dtype) and not narrow else 1e-3
    if want.dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, want)


def assert_all_close(got, want, dtype):
    for part, expected in zip(flatten(got)[0], flatten(want)[0], strict=True):
        assert_close(part, expected, dtype)


def inexact_parts(result):
    numbers = [y for y in flatten(result)[0] if hasattr(y, "real") and not isinstance(y, type)]
    return [y for y in numbers if np.result_type(getattr(y, "dtype", y)).kind in "fc"]


def scalar_loss(row):
    def loss(xs):
        total = 0.0
        for y in inexact_parts(row(*xs)):
            weights = np.cos(1.0 + np.arange(np.size(y))).reshape(np.shape(y))
            phase = 1 + 2j if np.iscomplexobj(y) else 1
            total = total + np.sum(np.real(y * (phase * weights)))
        return total

    return loss


def strided(x):
    """The same values, with gaps and reversed axes in memory."""
    if not x.ndim:
        return x.copy()
    wide = np.empty((*x.shape, 2)[::-1], x.dtype).T[..., 0]
    wide[...] = x
    return wide


def check_values(row, dtype):
    for layout in (np.copy, strided):
        plain = [layout(x) for x in row.inputs(dtype)]
        tracked = [npgrad.asarray(layout(x), requires_grad=True) for x in plain]
        want, got = row(*plain), row(*tracked)
        assert_all_close(got, want, dtype)
        if isinstance(want, tuple | list):
            assert type(got) is type(want)
        for part, expected in zip(flatten(got)[0], flatten(want)[0], strict=True):
            assert isinstance(raw(part), np.ndarray) == isinstance(expected, np.ndarray)
            if isinstance(expected, np.ndarray):
                for x, twin in zip(tracked, plain, strict=True):
                    assert np.shares_memory(part, x) == np.shares_memory(expected, twin)


def check_derivatives(row, dtype):
    xs, loss = row.inputs(dtype), scalar_loss(row)
    gradient = npgrad.grad(loss)(xs)
    if not is_double(dtype):
        wide = npgrad.grad(loss)([x.astype(np.result_type(x, np.float64)) for x in xs])
        assert_all_close(gradient, [g.astype(dtype) for g in wide], dtype)
        return
    if inexact_parts(row(*xs)):
        npgrad.check_grads(lambda *xs: inexact_parts(row(*xs)), *xs, order=row.order)

    tangents = [np.sin(2.0 + np.arange(x.size)).reshape(x.shape).astype(dtype) for x in xs]
    slope = sum(np.vdot(g, t).real for g, t in zip(gradient, tangents, strict=True))
    assert npgrad.jvp(loss, (xs,), (tangents,))[1] == pytest.approx(slope, rel=1e-8, abs=1e-9)

    def with_unused_nan(xs, zero):  # Forces the masked pass.
        return loss(xs) + np.where(False, np.sqrt(zero), 0.0)

    assert_all_close(npgrad.grad(with_unused_nan, (0, 1))(xs, 0.0)[0], gradient, dtype)


def check_device(row, dtype, name=standin.NAME, compiles=True):
    """Values and gradients, eager and replayed. Only some functions may go through the host."""
    if row.name.startswith(("partition(", "argpartition(")):
        return  # The order within the parts is each library's own.
    if row.name.startswith("scipy.linalg._decomp.eigh(") and np.dtype(dtype).kind == "c":
        return  # It depends on the phases of the vectors, which only LAPACK's are known to have.
    xs, function = row.inputs(dtype), npgrad.value_and_grad(scalar_loss(row))
    moved = [npgrad.asarray(x, device=name) for x in xs]
    with standin.host_trips() as trips:
        got = function(moved)
        assert_all_close(got, function(xs), dtype)
        assert all(g.device == name for g in got[1])
        if row.compiles and compiles:
            compiled = npgrad.jit(function, strict=True)
            compiled(moved)
            assert_all_close(compiled(moved), got, dtype)
            assert compiled.stats().replays
    if not is_scipys(row):
        assert [trip for trip in trips if not trip.startswith(THROUGH_THE_HOST)] == []


def is_scipys(row):
    func = row.func[0] if isinstance(row.func, tuple) else row.func
    if isinstance(func, np.ufunc):
        return getattr(np, func.__name__, None) is not func
    return str(getattr(func, "__module__", "")).startswith("scipy") or row.host_only


def check_jit(row, dtype):
    """On native code, although NumPy calls would be as quick for some of these small rows."""
    function = npgrad.value_and_grad(scalar_loss(row))
    if not row.compiles:
        xs = row.inputs(dtype)
        with pytest.warns(RuntimeWarning, match="runs uncompiled"):
            assert_all_close(npgrad.jit(function)(xs), function(xs), dtype)
        return
    compiled = npgrad.jit(function, strict=True)
    with native():
        for seed in (0, 0, 1):
            xs = row.inputs(dtype, seed)
            assert_all_close(compiled(xs), function(xs), dtype)
    assert compiled.stats().replays


def check_graph(row, dtype):
    """The derivatives of a recorded graph, evaluated and compiled, are those of the function."""
    if not row.compiles or dtype is not row.dtypes[0]:
        return
    loss, first, xs = scalar_loss(row), row.inputs(dtype), row.inputs(dtype, 1)
    gradient, inner = npgrad.grad(loss), npgrad.jit(loss, strict=True)
    for point in first, first, xs:
        assert_all_close(npgrad.grad(inner)(point), gradient(point), dtype)
    assert inner.stats().replays or row.name.startswith(WITH_TIES)
    if not row.name.startswith(WITH_SHORTCUTS):
        assert_all_close(npgrad.grad(npgrad.graph(loss, xs))(xs), gradient(xs), dtype)


def run(check, row, dtype):
    try:
        check(row, dtype)
    except BaseException as error:
        error.add_note(f"in {check.__name__} with {np.dtype(dtype)}")
        raise


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_row(row):
    for dtype in row.dtypes:
        run(check_values, row, dtype)
        if row.order and row.inputs(dtype):
            run(check_derivatives, row, dtype)


@pytest.mark.parametrize("row", [row for row in ROWS if row.order], ids=lambda row: row.name)
@pytest.mark.sampled(11)
def test_row_compiled(row):
    for dtype in filter(row.inputs, row.dtypes):
        run(check_jit, row, dtype)
        run(check_graph, row, dtype)


@pytest.mark.parametrize("row", [row for row in ROWS if row.order], ids=lambda row: row.name)
@pytest.mark.sampled(23)
def test_row_on_the_stand_in(row):
    for dtype in filter(row.inputs, row.dtypes):
        check_device(row, dtype, compiles=dtype is row.dtypes[0] or dtype is np.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("row", [row for row in ROWS if row.order], ids=lambda row: row.name)
def test_row_on_a_gpu(row):
    for dtype in filter(row.inputs, row.dtypes):
        check_device(row, dtype, "cuda:0")


@pytest.mark.parametrize("row", EXACT, ids=lambda row: row.name)
def test_exact(row):
    expectation = pytest.warns(npgrad.GradientWarning) if row.warns else contextlib.nullcontext()
    with expectation, np.errstate(all="ignore"):
        got = npgrad.grad(lambda x: np.sum(row.func(x)))(np.array(row.x))
    np.testing.assert_allclose(got, row.grad, rtol=1e-10, atol=1e-12)
    assert got.shape == np.shape(row.x)


def test_every_registered_function_has_a_row():
    registry.load_waiting(everything=True)
    covered = {row.func for row in ROWS}
    covered |= {(np.ufunc, func[1]) for func in covered if isinstance(func, tuple)}
    known = [func for func, entry in registry.entries.items() if entry.kind != "refused"]
    covered |= {func for func in (polyval2d, polygrid2d) if not is_overridable(func)}  # Old NumPy.
    assert [func for func in known if func not in covered] == []

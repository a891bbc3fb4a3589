"""Test ``npgrad.array_api``. The standard's own suite checks the values, and runs from compat/."""

import doctest
import inspect
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import Array, GradientLostError
from npgrad import array_api as xp
from npgrad.core.values import on_host
from tests.device import standin

X = np.array([[0.9, 0.21, 0.33], [0.14, 0.72, 0.26], [0.37, 0.18, 0.61]])
DATA = np.array([[0.5, 0.4, 0.7], [0.8, 0.3, 0.6], [0.2, 0.95, 0.45]])


def each(names, call):
    return dict.fromkeys(names.split(), call)


def spd(x):
    return x @ x.mT


# How to call each function that has a nonzero gradient on a matrix x.
SMOOTH = {
    **each(
        "abs acos asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 negative positive "
        "reciprocal sin sinh sqrt square tan tanh asarray from_dlpack tril triu flip sort unstack "
        "max mean min prod std sum var diff matrix_transpose clip unique_all unique_counts "
        "unique_inverse unique_values linalg.det linalg.diagonal linalg.eigvals linalg.inv "
        "linalg.matrix_norm linalg.matrix_transpose linalg.pinv linalg.qr linalg.slogdet "
        "linalg.svdvals linalg.trace linalg.vector_norm fft.fft fft.ifft fft.fftn fft.ifftn "
        "fft.rfft fft.irfft fft.rfftn fft.irfftn fft.hfft fft.ihfft fft.fftshift fft.ifftshift "
        "linalg.eig linalg.svd",
        lambda f, x: f(x),
    ),
    **each(
        "add atan2 copysign divide hypot logaddexp maximum minimum multiply nextafter pow "
        "remainder subtract matmul tensordot vecdot broadcast_arrays linalg.cross linalg.matmul "
        "linalg.solve linalg.tensordot linalg.vecdot",
        lambda f, x: (f(x, DATA), f(DATA, x)),
    ),
    **each("conj imag real", lambda f, x: f(x * (1 + 2j))),
    **each("concat stack", lambda f, x: f([DATA, x], axis=1)),
    **each("cumulative_prod cumulative_sum", lambda f, x: f(x, axis=1, include_initial=True)),
    **each("linalg.cholesky linalg.eigh linalg.eigvalsh", lambda f, x: f(spd(x))),
    **each("linalg.outer meshgrid", lambda f, x: f(x[0, :], x[1, :])),
    **each("expand_dims pad repeat roll", lambda f, x: f(x, 2)),
    **each("fft.fftfreq fft.rfftfreq", lambda f, x: f(4, d=x[0, 0])),
    "acosh": lambda f, x: f(x + 1),
    "astype": lambda f, x: f(x, xp.complex128),
    "broadcast_to": lambda f, x: f(x, (2, 3, 3)),
    "full": lambda f, x: f((2,), x[0, 0]),
    "full_like": lambda f, x: f(DATA, x[0, 0]),
    "linalg.matrix_power": lambda f, x: f(x, -2),
    "linspace": lambda f, x: f(x[0, 0], x[1, 1], 4),
    "moveaxis": lambda f, x: f(x, 0, 1),
    "permute_dims": lambda f, x: f(x, (1, 0)),
    "reshape": lambda f, x: f(x, (9,)),
    "squeeze": lambda f, x: f(x[:1, :], 0),
    "take": lambda f, x: f(x, xp.asarray([2, 0, 0]), axis=1),
    "take_along_axis": lambda f, x: f(x, xp.argsort(x, descending=True)),
    "tile": lambda f, x: f(x, (2, 1)),
    "where": lambda f, x: f(x > 0.3, x, DATA),
}
# These functions have derivative 0, but a gradient passes through code that uses their results.
FLAT = {
    **each(
        "ceil floor round sign trunc isfinite isinf isnan signbit all any argmax argmin argsort "
        "count_nonzero nonzero ones_like zeros_like linalg.matrix_rank",
        lambda f, x: f(x),
    ),
    **each(
        "equal not_equal greater greater_equal less less_equal floor_divide isin",
        lambda f, x: f(x, DATA + 0.013),
    ),
    **each(
        "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor",
        lambda f, x: f(x > 0.3, x < 0.7),
    ),
    **each("bitwise_invert logical_not", lambda f, x: f(x > 0.3)),
    **each("bitwise_left_shift bitwise_right_shift", lambda f, x: f(xp.argsort(x), 1)),
    **each("arange eye ones zeros", lambda f, x: f(3)),
    "empty": lambda f, x: xp.ones_like(f(3)),
    "empty_like": lambda f, x: xp.ones_like(f(x)),
    "searchsorted": lambda f, x: f(xp.sort(DATA[0, :]), x),
}
NO_ARRAY_RESULT = {"broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"}
FUNCTIONS = {
    prefix + name: getattr(module, name)
    for prefix, module in [("", xp), ("linalg.", xp.linalg), ("fft.", xp.fft)]
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def leaves(result):
    return [y for part in result for y in leaves(part)] if isinstance(result, tuple) else [result]


def results(name, x):
    return leaves((SMOOTH | FLAT)[name](FUNCTIONS[name], x))


def loss_through(name):
    def loss(x):
        total = 0.0
        for y in results(name, x):
            y = xp.reshape(xp.astype(y, xp.complex128), (-1,))
            weights = xp.cos(xp.arange(1.0, y.shape[0] + 1))
            total = total + xp.sum(xp.real(y * xp.conj(y)) * weights)
        return total * xp.sum(x) if name in FLAT else total

    return loss


def test_every_function_is_exercised():
    assert FUNCTIONS.keys() == SMOOTH.keys() | FLAT.keys() | NO_ARRAY_RESULT


@pytest.mark.parametrize("name", SMOOTH | FLAT)
def test_gradients_flow(name):
    loss = loss_through(name)
    npgrad.check_grads(loss, X, order=1)
    gradient = npgrad.grad(loss)(X)
    assert name in FLAT or gradient.any()

    x = npgrad.asarray(X, requires_grad=True)
    assert all(isinstance(y, Array) for y in results(name, x))
    loss(x).backward()
    assert_allclose(x.grad.numpy(), gradient, atol=1e-12)

    compiled = npgrad.jit(npgrad.grad(loss), strict=True)
    for point in (X, X[::-1, ::-1].copy()):
        assert_allclose(compiled(point), npgrad.grad(loss)(point), atol=1e-9)


@pytest.mark.parametrize("name", SMOOTH | FLAT)
def test_plain_arrays_are_accepted(name):
    for got, want in zip(results(name, X), results(name, xp.asarray(X)), strict=True):
        assert isinstance(got, Array)
        assert got.dtype == want.dtype
        assert_allclose(on_host(got), on_host(want))


def test_importing_npgrad_does_not_load_the_namespace():
    program = """
import sys, npgrad
assert "npgrad.array_api" not in sys.modules
assert npgrad.array_api is npgrad.asarray(1.0).__array_namespace__()
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_only_the_standards_names_are_public():
    public = {name for name in dir(xp) if not name.startswith("_")}
    assert public == set(xp.__all__)
    assert public - set(dir(np)) == {"special"}
    assert set(dir(xp.linalg)) <= set(dir(np.linalg))
    assert set(dir(xp.fft)) <= set(dir(np.fft))
    assert not hasattr(xp, "nansum")


def test_every_function_has_an_example_that_runs():
    special = {f"special.{name}": getattr(xp.special, name) for name in dir(xp.special)}
    for name, function in (FUNCTIONS | special).items():
        example = doctest.DocTestParser().get_doctest(function.__doc__, {}, name, None, 0)
        outcome = doctest.DocTestRunner().run(example)
        assert outcome.attempted and not outcome.failed, name


def test_versions():
    x = xp.ones(2)
    assert x.__array_namespace__(api_version="2023.12") is xp
    assert xp.sum(x).__array_namespace__(api_version=xp.__array_api_version__) is xp
    with pytest.raises(ValueError, match="2099.12"):
        x.__array_namespace__(api_version="2099.12")


def test_the_namespace_follows_the_standard_and_numpy_calls_do_not():
    x = xp.asarray([np.inf, 1.0])
    y = xp.asarray([2.0, -np.inf])
    assert xp.floor_divide(x, y).tolist() == [np.inf, -0.0]
    with np.errstate(invalid="ignore"):
        assert_array_equal((x // y).numpy(), [np.nan, -1.0])
    assert xp.linalg.eigvals(xp.eye(2)).dtype == xp.complex128
    assert np.linalg.eigvals(xp.eye(2)).dtype == np.linalg.eigvals(np.eye(2)).dtype
    assert type(xp.finfo(xp.ones(1, dtype=xp.float32)).eps) is float
    assert xp.argsort(xp.asarray([1, 2, 1, 2]), descending=True).tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("name", ["expm1", "tanh"])
def test_complex_special_cases_keep_their_gradient(name):
    npgrad.check_grads(getattr(xp, name), np.array([0j, 0.3 - 0.2j]))


def test_a_reduction_gives_an_array_that_can_be_written_to():
    x = npgrad.asarray([1.0, 2.0], requires_grad=True)
    total = xp.sum(x)
    total[...] = total * x[0]
    total.backward()
    assert x.grad.tolist() == [4.0, 1.0]


def test_masks_and_indices_are_plain_inside_a_transform():
    def f(x):
        for exact in (xp.isnan(x), xp.argsort(x), xp.arange(2), xp.asarray([True])):
            assert not isinstance(exact, Array)
        return xp.sum(x)

    npgrad.grad(f)(np.ones(2))


@pytest.mark.parametrize("alias", [xp.asarray, lambda a: xp.reshape(a, (2,))])
def test_a_write_through_an_alias_of_a_plain_buffer_is_followed(alias):
    def f(x):
        buffer = np.zeros(2)
        alias(buffer)[0] = 3 * x[1]
        return xp.sum(buffer)

    assert_array_equal(npgrad.grad(f)(np.ones(2)), [0.0, 3.0])


def test_jit_sees_changes_to_plain_data():
    data = np.ones(2)
    compiled = npgrad.jit(npgrad.grad(lambda x: xp.sum(x * xp.exp(xp.asarray(data)))))
    for _ in range(3):
        data += 1
        assert_allclose(compiled(np.ones(2)), np.exp(data))


def test_dlpack_shares_memory_and_never_drops_a_gradient():
    plain = np.ones(2)
    x = xp.from_dlpack(plain)
    assert np.shares_memory(np.from_dlpack(x), plain)
    assert not np.shares_memory(xp.from_dlpack(plain, copy=True), plain)
    with pytest.raises(GradientLostError, match="DLPack"):
        np.from_dlpack(npgrad.asarray(plain, requires_grad=True))


CONSTRUCTORS = {
    **each("arange empty eye ones zeros fft.fftfreq fft.rfftfreq", (3,)),
    **each("asarray from_dlpack empty_like ones_like zeros_like", (X,)),
    "astype": (X, xp.float32),
    "full": (2, 1.5),
    "full_like": (X, 1.5),
    "linspace": (0, 1, 3),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructors_take_a_device(name):
    assert standin.NAME in xp.__array_namespace_info__().devices()
    assert FUNCTIONS[name](*CONSTRUCTORS[name], device=standin.NAME).device == standin.NAME
    with pytest.raises(ValueError, match="no device"):
        FUNCTIONS[name](*CONSTRUCTORS[name], device="abacus")


def test_gradients_flow_back_through_to_device():
    x = npgrad.asarray([1.0, 2.0], requires_grad=True)
    xp.sum(xp.square(x.to_device(standin.NAME))).backward()
    assert x.grad.device == "cpu"
    assert x.grad.tolist() == [2.0, 4.0]


@pytest.mark.parametrize("name", ["gammaln", "logsumexp", "softmax"])
def test_special(name):
    from scipy import special

    ours = getattr(xp.special, name)
    x = npgrad.asarray(X, requires_grad=True)
    assert_allclose(ours(x).numpy(), getattr(special, name)(X))
    npgrad.check_grads(ours, X, order=1)
    xp.sum(ours(x) * DATA).backward()
    assert_allclose(x.grad.numpy(), npgrad.grad(lambda x: xp.sum(ours(x) * DATA))(X))
    assert name in dir(xp.special)
    assert not hasattr(xp.special, "no_such_function")

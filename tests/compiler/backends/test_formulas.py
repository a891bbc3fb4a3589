"""One formula, in the definition of a ufunc, is all that each back end needs."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import npgrad
from npgrad.compiler.fusion import support
from npgrad.compiler.native import cuda_source, formulas
from npgrad.core import registry
from npgrad.core.primitive import PRIMITIVES
from npgrad.core.values import on_host
from npgrad.numpy_api.define import elementwise
from tests.compiler import kit
from tests.compiler.backends.formulas import with_formulas
from tests.device import standin

SPECIAL = np.array([0.0, -0.0, 0.3, -0.7, 1.0, 2.5, -3.0, 50.0, np.inf, -np.inf, np.nan])


@pytest.fixture
def on_the_host():
    with kit.native():
        yield


@pytest.fixture
def left_to_numpy():
    with kit.left_to_numpy() as names:
        yield names


def check(f, *args):
    compiled = npgrad.jit(f, strict=True)
    with np.errstate(all="ignore"):
        compiled(*args)
        for got, want in zip(compiled(*args), f(*map(on_host, args)), strict=True):
            tolerance = 2e-5 if want.dtype == np.float32 else 1e-13
            assert_allclose(on_host(got), want, rtol=tolerance, atol=1e-30, strict=True)
    assert compiled.stats().replays == 1


@pytest.mark.parametrize("values", [SPECIAL, SPECIAL.astype("f4"), [False, True]], ids="dfb")
def test_every_formula(on_the_host, left_to_numpy, values):
    x, y = np.meshgrid(values, values)
    functions = with_formulas(x.dtype.kind)
    check(lambda x, y: [f(*(x, y)[: f.nin]) for f in functions], x, y)
    assert left_to_numpy == []


@pytest.fixture
def new_function(monkeypatch):
    """A ufunc of SciPy's, registered anew by the one line that a new rule would take."""
    ufunc = special.log_ndtr
    registry.load_waiting()
    for table, key in [
        (registry.entries, ufunc),
        (registry.handlers, ufunc),
        (PRIMITIVES, "scipy.special.log_ndtr"),
    ]:
        monkeypatch.delitem(table, key)
    # The compiler remembers what it has found for each name.
    monkeypatch.setattr(support, "_functions", {})
    monkeypatch.setattr(support, "elementwise", functools.cache(support.elementwise.__wrapped__))
    elementwise(
        ufunc,
        lambda g: g,
        formula="where(x > 0, log1p(-erfc(x / sqrt(2)) / 2), log(erfc(-x / sqrt(2)) / 2))",
    )
    return lambda x: [ufunc(2 * x) * x]


@pytest.mark.parametrize("x", [np.linspace(-2, 2, 9), np.float64(0.7)], ids=["array", "scalar"])
def test_a_new_function_on_the_host(on_the_host, left_to_numpy, new_function, x):
    check(new_function, x)
    assert left_to_numpy == []


@pytest.mark.parametrize("gpu", standin.GPUS)
def test_a_new_function_on_a_gpu(gpu, left_to_numpy, new_function):
    check(new_function, npgrad.asarray(np.linspace(-2, 2, 9), device=gpu))
    assert left_to_numpy == []


def test_cuda_has_the_whole_language():
    assert cuda_source.TEMPLATES.keys() == formulas.FUNCTIONS


@pytest.mark.parametrize("formula", ["x ** 2", "gamma(x)", "w + 1", "x < y < z", "'a'"])
def test_what_is_not_in_the_language_is_refused(formula):
    with pytest.raises(ValueError, match="a formula cannot contain"):
        formulas.parse(formula)

import itertools

import numpy as np
import pytest
from scipy import fft

import npgrad

X = np.random.default_rng(0).normal(size=(3, 4))


def assert_transposed(f):
    y, pullback = npgrad.vjp(f, X)
    np.testing.assert_array_equal(y, f(X))
    g = np.cos(np.arange(y.size)).reshape(y.shape) * (1 + 2j if np.iscomplexobj(y) else 1)
    want = [np.vdot(g, f(unit.reshape(X.shape))).real for unit in np.eye(X.size)]
    np.testing.assert_allclose(pullback(g)[0].ravel(), want, atol=1e-11)


@pytest.mark.parametrize("func", [fft.dctn, fft.idctn, fft.dstn, fft.idstn])
def test_every_type_and_norm(func):
    norms = (None, "ortho", "forward")
    for kind, norm, orthogonal in itertools.product((1, 2, 3, 4), norms, (None, True, False)):
        assert_transposed(lambda x: func(x, kind, (4, 3), norm=norm, orthogonalize=orthogonal))  # noqa: B023


@pytest.mark.parametrize("func", [fft.rfftn, fft.irfftn, fft.hfftn, fft.ihfftn])
@pytest.mark.parametrize("s", [None, (-1, -1), [5], np.array([2, 7])], ids=str)
def test_lengths(func, s):
    assert_transposed(lambda x: func(x, s))

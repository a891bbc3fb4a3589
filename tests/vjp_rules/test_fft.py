import subprocess
import sys

import numpy as np
import pytest

import npgrad


def tracked(shape):
    return npgrad.asarray(np.ones(shape), requires_grad=True)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda x: np.fft.fft(x, 0), ValueError),
        (lambda x: np.fft.fft(x, axis=2), IndexError),
        (lambda x: np.fft.fft(x[0, 0]), IndexError),
        (lambda x: np.fft.rfftn(x, axes=()), IndexError),
        (lambda x: np.fft.hfft(x, norm="unit"), ValueError),
        (lambda x: np.fft.irfft(x[:, :1]), ValueError),
        (lambda x: np.fft.rfft(x * 1j), TypeError),
        (lambda x: np.fft.fftn(x, (2,), (0, 1)), ValueError),
        (lambda x: np.fft.fft(x, out=x * 1), TypeError),
        (lambda x: np.fft.rfft(x, out=x * 1j), ValueError),
    ],
)
def test_errors_are_numpys(call, error):
    for x in (np.ones((2, 4)), tracked((2, 4))):
        with pytest.raises(error):
            call(x)


@pytest.mark.parametrize("keywords", [{"s": (2,)}, {"s": (None,), "axes": (0,)}])
def test_deprecations_are_numpys(keywords):
    with pytest.warns(DeprecationWarning):
        np.fft.fftn(tracked((2, 2)), **keywords)


def test_rules_load_on_first_use():
    program = """
import sys, numpy as np, npgrad
assert not {"npgrad.vjp_rules.fft", "npgrad.vjp_rules.polynomial_evaluation"} & set(sys.modules)
assert npgrad.grad(lambda x: np.fft.fft(x)[0].real)(np.ones(2)).tolist() == [1, 1]
assert npgrad.grad(lambda x: np.polynomial.polynomial.polyval2d(x, 1.0, [[1], [2]]))(3.0) == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)

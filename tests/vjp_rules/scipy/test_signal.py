import numpy as np
import pytest
from scipy import signal

import npgrad
from tests.vjp_rules.scipy.programs import check, normal


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("shapes", [((4, 5), (2, 3)), ((2, 2), (5, 4))])
def test_windows(mode, shapes):
    a, v = normal(*shapes[0]), normal(*shapes[1]) + 1j
    check(lambda a, v: signal.correlate(a, v, mode, "direct"), a, v)
    check(lambda a, v: signal.correlate2d(a, v, mode, "wrap"), a, v)
    check(lambda a, v: signal.convolve2d(a, v, mode, "symm"), a, v)


def test_long_kernels_go_through_the_fft():
    check(lambda a, v: signal.fftconvolve(a, v, "same"), normal(90), normal(70))


def test_a_gap_in_the_data_stays_out_of_the_gradient():
    data = np.r_[np.nan, normal(9)]
    got = npgrad.grad(lambda v: np.nansum(signal.convolve(data, v, "valid")))(np.ones(2))
    np.testing.assert_allclose(got, [data[2:].sum(), data[1:-1].sum()])


@pytest.mark.parametrize(("nb", "na", "n"), [(1, 3, 7), (4, 1, 2), (4, 3, 2)])
def test_filter_state(nb, na, n):
    a, zi = np.r_[2, 0.3 * normal(na - 1)], normal(max(na, nb) - 1, 1)
    check(lambda *xs: np.vstack(signal.lfilter(*xs[:3], 0, xs[3])), normal(nb), a, normal(n, 2), zi)


def test_zero_phase_filters():
    check(lambda b, a, x: signal.filtfilt(b, a, x), *signal.butter(2, 0.3), normal(2, 30), jit=True)
    sos = signal.butter(4, 0.3, output="sos")
    check(lambda sos, x: signal.sosfiltfilt(sos / sos[:, 3:4], x), sos, normal(30))


def test_errors_are_scipys():
    with pytest.raises(ValueError, match="same dimensionality"):
        npgrad.grad(lambda x: signal.convolve(x, np.eye(2)).sum())(np.ones(3))


@pytest.mark.parametrize("mode", ["constant", "symmetric", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (3, 2), (2, 5), (7, 1)])
def test_upfirdn(mode, up, down):
    check(lambda h, x, c: signal.upfirdn(h, x, up, down, 0, mode, c), normal(5), normal(8, 2), 0.4)


def test_resampling_that_capture_follows():
    check(lambda x: signal.resample_poly(x, 2, 3, padtype="mean"), normal(12), jit=True)
    check(lambda x: signal.decimate(x, 2, ftype="fir"), normal(12))


@pytest.mark.parametrize("rel_height", [0.3, 1.0, 1.4])
def test_peaks(rel_height):
    def f(x):
        _, found = signal.find_peaks(x, -1, 0.01, 2, 0.2, 0, 9, rel_height, 1)
        return np.concatenate(list(found.values()))

    check(f, normal(40), jit=True)


def test_no_peaks():
    check(lambda x: x[0] + signal.find_peaks(x, width=1)[1]["widths"].sum(), np.arange(4.0))

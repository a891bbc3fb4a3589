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

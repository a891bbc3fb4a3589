import numpy as np
from scipy import signal

import npgrad
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, Case, each, given, real, uniform
from tests.vjp_rules.table.rows_python_numbers import captured

SOS = signal.butter(3, 0.3, output="sos")
HILLS = given([0.1, 2.0, 0.7, 3.1, 1.9, 0.3])


@npgrad.differentiable
def peak_properties(x):
    return list(signal.find_peaks(x, height=0, threshold=0, width=0)[1].values())


ROWS = [
    captured(signal.convolve, real(5), real(2), each("full", "same", "valid")),
    captured(signal.correlate, real(2, 3), real(3, 2), "same", dtypes=(*COMPLEX, np.float32)),
    captured(signal.fftconvolve, real(2, 4), real(1, 2), "same", axes=1),
    captured(signal.oaconvolve, real(2), real(5), "valid"),
    captured(signal.convolve2d, real(3, 3), real(2, 2), "same", fillvalue=real()),
    captured(signal.correlate2d, real(3, 3), real(2, 2), "same", "symm"),
    captured(
        signal.lfilter, real(3), [2.0, uniform(-0.5, 0.5)], real(2, 5), dtypes=DOUBLE + COMPLEX
    ),
    captured(signal.lfilter, real(2), [uniform(1, 2), 0.3, 0.1], real(4, 2), 0, real(2, 2)),
    captured(signal.sosfilt, SOS, real(5), zi=each(None, real(2, 2))),
    captured(signal.lfilter_zi, real(2), uniform(1, 2, 3)),
    captured(signal.upfirdn, real(4), real(2, 3), 3, 2),
    captured(signal.medfilt2d, real(3, 3)),
    captured(signal.peak_prominences, HILLS, [1, 3]),
    captured(signal.peak_widths, HILLS, [1, 3], uniform(0.3, 0.4)),
    Case(signal.find_peaks, HILLS, via=peak_properties, dtypes=DOUBLE, host_only=True),
]

import numpy as np
from scipy import signal

from tests.table.kit import COMPLEX, DOUBLE, each, real, uniform
from tests.table.rows_python_numbers import captured

SOS = signal.butter(3, 0.3, output="sos")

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
]

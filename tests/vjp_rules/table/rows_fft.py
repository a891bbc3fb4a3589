import numpy as np
from numpy import fft

from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, Case, Exact, each, real

ALL = FLOAT + COMPLEX


def into_buffer(x):
    out = np.zeros_like(x, np.result_type(x, 1j))
    assert fft.fft(x, out=out) is out
    return out


def rows_1d(func, dtypes):
    return [
        Case(func, each(real(4), real(0, 3)), dtypes=dtypes),
        Case(func, real(3), n=each(1, 2), norm="ortho", dtypes=dtypes[-1:]),
        Case(func, real(3), n=each(5, 6), norm="forward", dtypes=dtypes[::2]),
        Case(func, real(3, 2), n=3, axis=0, norm="backward", dtypes=dtypes[::2]),
    ]


def rows_nd(two, many, dtypes):
    return [
        Case(two, real(2, 3), dtypes=dtypes),
        Case(many, real(2, 1, 2), norm="ortho", dtypes=DOUBLE),
        Case(many, real(3, 2), s=each((3, 2), (-1, 4)), axes=(1, 0), dtypes=dtypes[::2]),
        Case(many, real(2, 2), s=(3,), dtypes=DOUBLE),
        Case(many, real(3), axes=(0, 0), dtypes=DOUBLE),
    ]


ROWS = [
    *[row for func in (fft.fft, fft.ifft, fft.irfft, fft.hfft) for row in rows_1d(func, ALL)],
    *[row for func in (fft.rfft, fft.ihfft) for row in rows_1d(func, FLOAT)],
    *rows_nd(fft.fft2, fft.fftn, ALL),
    *rows_nd(fft.ifft2, fft.ifftn, ALL),
    *rows_nd(fft.rfft2, fft.rfftn, FLOAT),
    *rows_nd(fft.irfft2, fft.irfftn, ALL),
    Case(fft.fft, real(3), via=into_buffer),
    *[Case(func, real(2, 3), axes=each(None, 1, (0,))) for func in (fft.fftshift, fft.ifftshift)],
    # A lane that is not used, and an element that is cropped, contribute nothing.
    Exact(lambda x: fft.rfft(np.sqrt(x))[0].real, [[1.0, 4], [0, 0]], grad=[[1, 0], [0, 0]]),
    Exact(lambda x: fft.fft(np.sqrt(x), 2).real, [1.0, 4.0, 0.0], grad=[1, 0, 0]),
]

import numpy as np
from scipy import fft

import npgrad
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, Case, each, real


def captured(name, *args, dtypes=DOUBLE, **kwargs):
    func = getattr(fft, name)
    via = npgrad.differentiable(lambda *args, **kwargs: func(*args, **kwargs))
    return Case(func, *args, via=via, dtypes=dtypes, host_only=True, orders=1, **kwargs)


ROWS = [captured("rfft", real(5), overwrite_x=True, dtypes=(np.float32,))]
ROWS += [captured(name, real(2, 4), 0.3, 0.5, 0.1, bias=0.2) for name in ("fht", "ifht")]
for name in ("fft", "ifft", "rfft", "ihfft", "irfft", "hfft"):
    dtypes = DOUBLE if name in ("rfft", "ihfft") else COMPLEX
    ROWS += [
        captured(name, real(4, 2), 5, axis=0, dtypes=dtypes),
        captured(f"{name}2", real(2, 3), norm="ortho", dtypes=dtypes),
        captured(f"{name}n", real(5, 2), s=[3, 4], axes=(1, 0), norm="forward", dtypes=dtypes),
    ]
for name in ("dct", "idct", "dst", "idst"):
    ROWS += [
        captured(name, real(4), type=each(1, 2)),
        captured(f"{name}n", real(3, 2), type=3, s=(2, 3)),
    ]

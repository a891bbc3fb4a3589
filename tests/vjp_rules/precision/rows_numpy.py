import mpmath as mp
import numpy as np

from tests.vjp_rules.precision.kit import both, fixed, row

TINY = (1e-300, 1e-160, 1e-100, 1e-30, 1e-20, 1e-12, 1e-7, 1e-3)
HUGE = (1e4, 1e8, 1e12, 1e20, 1e30, 1e100, 1e160, 1e300)
POSITIVE = (*TINY, 0.3, 1, 2.5, 9, 25, 40, 95, 350, 705, 800, *HUGE)
REAL = (0, *both(*POSITIVE))
UNIT = (0, *both(*TINY, 0.3, 0.9, 1 - 1e-6, 1 - 1e-10))
SCALES = (1e-300, 1e-160, 1e-25, 1e-9, 0.7, 1, 3, 1e9, 1e25, 1e160, 1e300)
SIGNED = (0, -1e9, -0.7, *SCALES)
PLANE = tuple(
    complex(a, b)
    for a in (-400, -25, -1e-9, 1e-160, 1e-20, 0.6, 1.001, 25, 1e9, 1e160)
    for b in (-30, -1.001, 1e-160, 1e-9, 0.8, 400, 1e160)
)
GAPS = (0, 1e-12, -1, 20, -45, 700, 1e4)
NEAR = (0.3, -2.6, 1e-30, 1e8 + 0.3)


def cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


def of_parts(f):
    """A function of a complex number that is not holomorphic, as one of its two parts."""
    return lambda x, y: f(x + 1j * y)


def careful(f):
    """mpmath's inverse functions lose a part that is tiny beside the other."""
    return mp.extraprec(1100)(f)


def log_add(base):
    return lambda x, y: max(x, y) + mp.log1p(mp.power(base, -abs(x - y))) / mp.log(base)


HOLOMORPHIC = [
    (np.square, lambda x: x * x, REAL),
    (np.sqrt, mp.sqrt, POSITIVE),
    (np.reciprocal, lambda x: 1 / x, both(*POSITIVE)),
    (np.exp, mp.exp, REAL),
    (np.exp2, lambda x: 2**x, REAL),
    (np.expm1, mp.expm1, REAL),
    (np.log, mp.log, POSITIVE),
    (np.log2, lambda x: mp.log(x, 2), POSITIVE),
    (np.log10, mp.log10, (*POSITIVE, 1e308)),
    (np.log1p, mp.log1p, (*UNIT, *HUGE)),
    (np.sin, mp.sin, REAL),
    (np.cos, mp.cos, REAL),
    (np.tan, mp.tan, (*REAL, 1.5707963)),
    (np.sinh, mp.sinh, REAL),
    (np.cosh, mp.cosh, REAL),
    (np.tanh, mp.tanh, REAL),
    (np.arcsin, careful(mp.asin), UNIT),
    (np.arccos, mp.acos, UNIT),
    (np.arctan, careful(mp.atan), REAL),
    (np.arcsinh, careful(mp.asinh), REAL),
    (np.arccosh, mp.acosh, (1 + 1e-10, 1 + 1e-6, 2.5, *HUGE)),
    (np.arctanh, careful(mp.atanh), UNIT),
    (np.sinc, mp.sincpi, (*UNIT, 0.01, 0.15, 0.16, 0.31, 0.32, 1, 9, 1000.25)),
    (np.negative, lambda x: -x, NEAR),
    (np.positive, lambda x: x, NEAR),
]
ROWS = [
    *(row(func, reference, points) for func, reference, points in HOLOMORPHIC),
    *(row(f, reference, PLANE) for f, reference, _ in HOLOMORPHIC if f is not np.sinc),
    row(np.sinc, mp.sincpi, PLANE[:49]),
    row(np.cbrt, cbrt, both(*POSITIVE)),
    row(np.i0, lambda x: mp.besseli(0, x), (0, *both(*TINY, 1, 19.9, 20.1, 80, 705))),
    *(row(func, mp.radians, NEAR) for func in (np.deg2rad, np.radians)),
    *(row(func, mp.degrees, NEAR) for func in (np.rad2deg, np.degrees)),
    *(row(func, abs, both(*SCALES)) for func in (np.absolute, np.fabs)),
    row(np.conjugate, lambda x: x, NEAR),
    row(np.absolute, mp.hypot, SIGNED, SCALES, via=of_parts(np.absolute)),
    row(np.angle, lambda x, y: mp.atan2(y, x), SIGNED, SCALES, via=of_parts(np.angle)),
    row(
        np.sign,
        lambda x, y: x / mp.hypot(x, y),
        SIGNED,
        SCALES,
        via=of_parts(lambda z: np.sign(z).real),
    ),
    row(np.add, lambda x, y: x + y, NEAR, NEAR),
    row(np.subtract, lambda x, y: x - y, NEAR, NEAR),
    row(np.multiply, lambda x, y: x * y, NEAR, NEAR),
    row(np.divide, lambda x, y: x / y, SIGNED, (-0.7, *SCALES)),
    row(np.divide, lambda x, y: x / y, PLANE[::9], PLANE[::8]),
    *(
        row(np.power, mp.power, *axes)
        for axes in [
            ((*SCALES, 1 + 1e-10), (0, 1, 2, 3, 0.5, -1, -1.5, 1e-20, 1e-9, 1 + 1e-10, 40)),
            ((0, -1.5, 1e-160, -1e30), fixed((0, 1, 2, 3))),
            (PLANE[::9], (0j, 1 + 0j, 2 + 0j, 0.5 - 1j)),
        ]
    ),
    row(np.float_power, mp.power, SCALES, (0, 2, -1.5)),
    row(np.hypot, mp.hypot, SIGNED, SCALES),
    row(np.arctan2, mp.atan2, SCALES, SIGNED),
    row(np.logaddexp, log_add(mp.e), GAPS, GAPS[:4], at=[(1e17, 1e17)]),
    row(np.logaddexp2, log_add(2), GAPS[:4], GAPS),
    *(row(func, max, NEAR, (0, 1e30)) for func in (np.maximum, np.fmax)),
    *(row(func, min, NEAR, (0, 1e30)) for func in (np.minimum, np.fmin)),
    row(np.remainder, lambda x, y: x - y * mp.floor(x / y), NEAR, (0.7, -1e-3, 1e30)),
    row(np.fmod, lambda x, y: x - y * int(x / y), NEAR, (0.7, -1e-3, 1e30)),
    row(np.copysign, lambda x, y: abs(x) * mp.sign(y), NEAR, both(1e-300, 2)),
    row(np.heaviside, lambda x, y: y if x == 0 else int(x > 0), fixed((-1, 0, 1e-300)), NEAR),
    row(np.nextafter, lambda x, y: x, NEAR, fixed((0.0,))),
    row(np.ldexp, lambda x, n: x * 2**n, NEAR, fixed((-1000, 0, 90))),
    row(np.modf, lambda x: x - int(x), NEAR, via=lambda x: np.modf(x)[0]),
    row(np.frexp, lambda x: mp.frexp(x)[0], NEAR, via=lambda x: np.frexp(x)[0]),
]

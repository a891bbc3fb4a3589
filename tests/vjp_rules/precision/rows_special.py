import math

import mpmath as mp
import numpy as np
from scipy import special

from tests.vjp_rules.precision.kit import both, fixed, row
from tests.vjp_rules.precision.rows_numpy import (
    HUGE,
    NEAR,
    POSITIVE,
    REAL,
    SCALES,
    TINY,
    UNIT,
    cbrt,
)

SMALL = (1e-30, 1e-9, 1e-4)
RIGHT = (*SMALL, 0.02, 0.3, 1, 2.5, 7, 12, 25, 45, 60, 300, 1e4, 1e8, 1e12, 1e30)
LINE = (0, *both(*RIGHT))
WAVES = (*SMALL, 0.3, 2.5, 25, 300, 1e4)
PROBABILITY = (1e-300, 1e-30, 1e-9, 0.2, 0.5 + 1e-10, 0.9, 1 - 1e-6, 1 - 1e-10)
PLANE = (1e-9 + 1e-9j, 0.6 - 0.8j, -2.5 + 1j, 9 + 0.5j, 1 + 9j, -4 - 20j, 300 + 200j, 1e6 + 1e3j)
POLES = (-1e-9, -0.5, -1 + 1e-6, -3 - 1e-10, -20.5, -150.25, -1e6 - 0.5)
SHAPES = (1e-9, 0.3, 1, 2.5, 40, 1e4, 1e9, 1e15)
DEGREES = fixed((0, 1, 2, 7))
ORDERS = fixed((0, 1, 2.5))


def named(name, reference, *axes, **options):
    return row(getattr(special, name), reference, *axes, **options)


def parts(name, references, *axes, **options):
    """A row for each result of a function that has several."""
    func = getattr(special, name)
    return [
        row(func, reference, *axes, via=lambda *xs, i=i: func(*xs)[i], **options)
        for i, reference in enumerate(references)
    ]


def inverse(name, forward, *axes, **options):
    """The row of the function that inverts ``forward`` in its last argument."""
    func = getattr(special, name)

    def reference(*args):
        *parameters, level = args
        a = mp.mpf(float(func(*map(float, args))))
        b = a * (1 - mp.mpf(2) ** -50) if a else mp.mpf(2) ** -50
        miss = forward(*parameters, a) - level
        for _ in range(30):  # The secant method, from SciPy's value.
            before, miss = miss, forward(*parameters, b) - level
            if miss == before or abs(a - b) < abs(b) * mp.eps**0.75:
                break
            a, b = b, b - miss * (b - a) / (miss - before)
        return b

    return row(func, reference, *axes, **options)


def erfc(x):
    return mp.erfc(x) if abs(x) < 1e6 or mp.re(x) < 0 else mp.exp(-x * x) * erfcx(x)


def erfcx(x):
    if abs(x) > 25 and mp.re(x) > 0:
        return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)
    return mp.exp(x * x) * mp.erfc(x)


def wofz(z):
    return erfcx(-1j * z)


def dawsn(x):
    return x * mp.hyp1f1(1, 1.5, -x * x)


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def log_ndtr(x):
    return mp.log(ndtr(x)) if mp.re(x) < 0 else mp.log1p(-ndtr(-x))


def owens_t(h, a):
    """By its power series in ``a``, and its reflection formula for ``a`` above 1."""
    if a > 1:
        p, q = ndtr(-h), ndtr(-a * h)
        return (p + q) / 2 - p * q - owens_t(a * h, 1 / a)
    total, term, partial, j = 0, mp.exp(-h * h / 2), 0, 0
    while abs(a) ** (2 * j) > mp.eps:
        partial += term
        total += (-1) ** j * partial * a ** (2 * j + 1) / (2 * j + 1)
        j += 1
        term *= h * h / 2 / j
    return total / (2 * mp.pi)


def voigt(x, sigma, gamma):
    return mp.re(wofz((x + 1j * gamma) / (sigma * mp.sqrt(2)))) / (sigma * mp.sqrt(2 * mp.pi))


def boxcox(log, power):
    return mp.expm1(power * log) / power if power else log


def log_inv_boxcox(y, power):
    return mp.log1p(power * y) / power if power else y


def lower_gamma(a, x):
    return x**a * mp.exp(-x) * mp.rgamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def upper_gamma(a, x):
    with mp.extraprec(int(1.5 * max(x - a, 0)) + 100):
        return 1 - lower_gamma(a, x)


def lower_beta(a, b, x):
    if x > (a + 1) / (a + b + 2) and x > 0.5:
        with mp.extraprec(100):
            return 1 - lower_beta(b, a, 1 - x)
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x)


def upper_beta(a, b, x):
    return lower_beta(b, a, 1 - x)


def fisher(m, n, x):
    return lower_beta(m / 2, n / 2, m * x / (n + m * x))


def student(df, t):
    if t * t < min(df, 9):
        scale = t / (mp.sqrt(df) * mp.beta(df / 2, 0.5))
        return 0.5 + scale * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df)
    tail = lower_beta(df / 2, mp.mpf(0.5), df / (df + t * t)) / 2
    return tail if t < 0 else 1 - tail


def spherical(f):
    return lambda n, x: mp.sqrt(mp.pi / 2) / mp.sqrt(x) * f(n + 0.5, x)


def airy(f, order, sign=0):
    return lambda x: f(x, order) * mp.exp(sign * 2 * x * mp.sqrt(x) / 3 if sign else 0)


def amplitude(u, m):
    return mp.atan2(mp.re(mp.ellipfun("sn", u, m)), mp.re(mp.ellipfun("cn", u, m)))


def choose(x, k):
    return mp.fprod(mp.mpf(x - i) / (i + 1) for i in range(int(k)))


@mp.extraprec(1200)  # Its terms cancel.
def jacobi(n, a, b, x):
    terms = [
        choose(n + a, n - k) * choose(n + b, k) * (x - 1) ** k * (x + 1) ** (n - k)
        for k in range(int(n) + 1)
    ]
    return mp.fsum(terms) / 2**n


def gegenbauer(n, a, x):
    return choose(2 * a + n - 1, n) / choose(a + n - 0.5, n) * jacobi(n, a - 0.5, a - 0.5, x)


def laguerre(n, a, x):
    return mp.fsum(choose(n + a, n - k) * (-x) ** k / math.factorial(k) for k in range(int(n) + 1))


def whole(f):
    """mpmath is slow at whole orders of Y and K, so this takes a neighbour."""
    return lambda n, x: f(n + mp.ldexp(1, -80), x)


def softmax(x, y):
    return 1 / (1 + mp.exp(y - x) + mp.exp(-1 - x))


def log_softmax(x, y):
    return -mp.log1p(mp.exp(y - x) + mp.exp(-1 - x))


def first_of_three(func):
    """``func`` of the logits ``x``, ``y`` and -1."""

    def call(x, y):
        return func(np.stack([x, y, np.full_like(x, -1)]), axis=0).reshape(-1, len(x))[0]

    return call


LOGITS = (0, 1e-9, 20, 45, -45, 700, 1e4)
RATIOS = (1e-300, 1e-20, 0.7, 1, 1 + 1e-10, 1e20, 1e300)
POWERS = (0, 1e-9, 0.01, 0.4, -1.5, 1, 2)
LOGISTIC = [
    named("expit", lambda x: 1 / (1 + mp.exp(-x)), REAL),
    named("log_expit", lambda x: -mp.log1p(mp.exp(-x)), REAL),
    named("logit", lambda x: mp.log(x / (1 - x)), PROBABILITY),
    named("xlogy", lambda x, y: x * mp.log(y), (0, -2, *SCALES[::2]), SCALES),
    named("xlog1py", lambda x, y: x * mp.log1p(y), (0, -2, 1e30), (0, -1 + 1e-10, *SCALES)),
    named("entr", lambda x: -x * mp.log(x), POSITIVE),
    named("rel_entr", lambda x, y: x * mp.log(x / y), RATIOS, RATIOS),
    named("kl_div", lambda x, y: x * mp.log(x / y) - x + y, RATIOS, RATIOS),
    named(
        "huber",
        lambda d, r: r * r / 2 if abs(r) < d else d * (abs(r) - d / 2),
        (1e-20, 1.5, 1e20),
        (0, *NEAR),
    ),
    named(
        "pseudo_huber",
        lambda d, r: d * r * r / (mp.hypot(d, r) + d),
        SCALES[1:-1],
        (0, -2, *SCALES),
    ),
    named("expm1", mp.expm1, REAL),
    named("log1p", mp.log1p, (*UNIT, *HUGE)),
    named("exp2", lambda x: 2**x, REAL),
    named("exp10", lambda x: 10**x, REAL),
    named("cbrt", cbrt, both(*POSITIVE)),
    named("cosm1", lambda x: -2 * mp.sin(x / 2) ** 2, LINE),
    named("sindg", lambda x: mp.sinpi(x / 180), (0, *TINY, 30, 90, 180, 1e8)),
    named("cosdg", lambda x: mp.cospi(x / 180), (0, *TINY, 30, 90, 180, 1e8)),
    named("tandg", lambda x: mp.tan(mp.radians(x)), (0, *TINY, 30, 89.99, 180, 1e8)),
    named("cotdg", lambda x: mp.cot(mp.radians(x)), (*TINY, 30, 90, 1e8)),
    named("powm1", mp.powm1, (*SCALES, 1 + 1e-10), POWERS),
    named("exprel", lambda x: boxcox(1, x), (*REAL, *both(0.04, 0.06, 0.49, 0.51))),
    named("boxcox", lambda x, p: boxcox(mp.log(x), p), SCALES, POWERS),
    named("boxcox1p", lambda x, p: boxcox(mp.log1p(x), p), (0, -0.9, *SCALES), POWERS),
    named(
        "inv_boxcox",
        lambda y, p: mp.exp(log_inv_boxcox(y, p)),
        (0, 1e-9, 0.3, -0.4),
        POWERS,
        at=[(-60, 0), (-60, 0.01), (1e20, 2), (3, 0.007)],
    ),
    named(
        "inv_boxcox1p",
        lambda y, p: mp.expm1(log_inv_boxcox(y, p)),
        (0, 1e-9, 0.3, -0.4),
        POWERS,
        at=[(-60, 0), (-60, 0.01), (1e20, 2)],
    ),
    named("softmax", softmax, LOGITS, LOGITS, via=first_of_three(special.softmax)),
    named("log_softmax", log_softmax, LOGITS, LOGITS, via=first_of_three(special.log_softmax)),
    named(
        "logsumexp",
        lambda x, y: x - log_softmax(x, y),
        LOGITS,
        LOGITS,
        via=first_of_three(special.logsumexp),
    ),
    named(
        "logsumexp",
        lambda x, y: x - log_softmax(x, y),
        LOGITS,
        LOGITS,
        via=first_of_three(lambda a, axis: special.logsumexp(a, axis, np.ones_like(a))),
    ),
]
ERROR = [
    named(
        "erf", lambda x: mp.erf(x) if abs(x) < 30 else mp.sign(x), (0, 1e300, *both(*SMALL, 1, 6))
    ),
    named("erfc", lambda x: erfc(x) if x > -30 else 2, (0, 1e8, -1e8, 25, *both(*SMALL, 1, 6))),
    named("erfi", mp.erfi, (0, *both(*SMALL, 1, 9, 26))),
    named("erfcx", erfcx, (0, -1e-9, -2.5, -25, *RIGHT, 4, 5, 6, 1e100)),
    named("dawsn", dawsn, (*LINE, 4, 5, 6, 1e100)),
    named("ndtr", ndtr, (0, *both(*SMALL, 1, 9, 37, 300))),
    named(
        "log_ndtr",
        log_ndtr,
        (*(x for x in LINE if x < 1e3), 37, -4, -5, -6, -9, -100, -1e6),
        order=3,
    ),
    named("erf", mp.erf, PLANE[:-2]),
    named("erfc", mp.erfc, PLANE[:-2]),
    named("erfi", mp.erfi, PLANE[:-2]),
    named("erfcx", erfcx, (*PLANE, 1e4j + 1, 1e4j - 1)),
    named("dawsn", dawsn, PLANE),
    named("wofz", wofz, (*PLANE, 1e4 + 0j, -60 + 1e-9j, 1e4 - 1j)),
    named("ndtr", ndtr, PLANE[:-2]),
    named("log_ndtr", log_ndtr, (*PLANE[:3], -1e4 + 1e-5j, -30 + 0.01j, 23 - 25j)),
    inverse("erfinv", mp.erf, (0, -1e-20, 1e-9, 0.3, 1 - 1e-6, -1 + 1e-10)),
    inverse("erfcinv", erfc, (*PROBABILITY[1:5], 2 - 1e-10)),
    inverse("ndtri", ndtr, PROBABILITY[1:]),
    inverse("ndtri_exp", log_ndtr, (-1e-100, -1e-9, -0.5, -30, -1e4, -1e12)),
    named("owens_t", owens_t, (1e-9, 1, -9), (1e-9, -0.4, 9), at=[(1e-9, 1e9), (20, 0.1)], most=4),
    *parts("fresnel", [mp.fresnels, mp.fresnelc], (0, -1, *WAVES)),
    named(
        "voigt_profile",
        voigt,
        (1e-9, 2, 9),
        (0.04, 0.2, 1),
        (1e-9, 1),
        at=[(0, 1, 1), (1, 1e9, 1), (1e5, 1, 1), (1, 1e-6, 1)],
        tolerance=1e-6,
        most=4,
    ),
]
GAMMA = [
    named("gamma", mp.gamma, (*SMALL, 1, 1.4616, 30, 170, *POLES)),
    named("rgamma", mp.rgamma, (0, -1, -2, -30, *SMALL, 0.49, 0.5, 1, 30, 170, *POLES[:-1])),
    named("gammaln", lambda x: mp.re(mp.loggamma(x)), (*RIGHT, 1e300, *POLES)),
    named("loggamma", mp.loggamma, RIGHT),
    named("digamma", mp.digamma, (*RIGHT, *POLES[:-1])),
    named(
        "polygamma",
        lambda n, x: mp.polygamma(int(n), x),
        fixed((0, 1, 3)),
        (1e-9, 1, 1e12, -0.5, -20.3),
    ),
    named("zeta", mp.zeta, fixed((1.5, 4.0)), (1e-9, 1, 1e6)),
    named("beta", mp.beta, SHAPES[1:], SHAPES[1:], at=[(-0.5, 2), (-1.5, -2.25), (0.013, 0.017)]),
    named("betaln", lambda a, b: mp.log(abs(mp.beta(a, b))), SHAPES, SHAPES, at=[(-0.5, 2)]),
    named("poch", mp.rf, SHAPES, (1e-9, 0.5, 1.5), at=[(-2.5, 2), (3, -0.25), (0, 2.5), (-2, 3.5)]),
    named("binom", mp.binomial, (0, 0.5, 1, 9, 1e4, 1e9, 1e15, -0.7), (1e-9, 1, 2.5, 7)),
]
GAMMAS = [
    (1e-6, 1e-20),
    (1e-6, 3),
    (0.3, 1e-100),
    (1, 1e-9),
    (1, 2),
    (2, 1e-9),
    (2.5, 200),
    (300, 100),
    (300, 310),
    (3e3, 3.1e3),
]
BETAS = [
    (1e-4, 2, 0.3),
    (0.3, 0.5, 1e-20),
    (1, 1, 0.4),
    (2.5, 1, 1 - 1e-10),
    (2, 40, 0.45),
    (300, 500, 0.36),
    (2, 1e9, 1e-9),
]
FISHERS = [(1, 3, 1e-20), (2, 5, 1.5), (5, 3, 1e20), (4, 1e8, 1.5), (1e8, 4, 1.5)]
INCOMPLETE = [
    named("gammainc", lower_gamma, (), (), at=GAMMAS),
    named("gammaincc", upper_gamma, (), (), at=GAMMAS),
    named("chdtr", lambda v, x: lower_gamma(v / 2, x / 2), (), (), at=GAMMAS[2:7]),
    named("chdtrc", lambda v, x: upper_gamma(v / 2, x / 2), (), (), at=GAMMAS[2:7]),
    named("pdtr", lambda k, m: upper_gamma(k + 1, m), DEGREES, (1e-20, 1, 200)),
    named("pdtrc", lambda k, m: lower_gamma(k + 1, m), DEGREES, (1e-20, 1, 200)),
    named("betainc", lower_beta, (), (), (), at=BETAS),
    named("betaincc", upper_beta, (), (), (), at=BETAS[:5]),
    named("fdtr", fisher, (), (), (), at=FISHERS, tolerance=1e-5),
    named(
        "fdtrc", lambda m, n, x: fisher(n, m, 1 / x), (), (), (), at=FISHERS, tolerance=1e-5, most=3
    ),
    named(
        "stdtr",
        student,
        (0.5, 4, 1e4, 1e8),
        (0, 1e-9, 1e-7, 1e-4, -2),
        at=[(3, -1e20), (690, -2), (710, -2), (1e5, -30), (50, 30)],
        tolerance=1e-6,
    ),
    inverse("gammaincinv", lower_gamma, (0.3, 1, 30), (1e-20, 0.4)),
    inverse("gammainccinv", upper_gamma, (0.3, 30), (1e-20, 0.4)),
    inverse("chdtri", lambda v, x: upper_gamma(v / 2, x / 2), (3,), (1e-20, 0.4)),
    inverse("betaincinv", lower_beta, (0.5, 30), (2.5,), (1e-20, 0.4)),
    inverse("betainccinv", upper_beta, (2.5,), (30,), (1e-9, 0.4)),
    inverse("fdtri", fisher, (3,), (7,), (1e-6, 0.4)),
    inverse("stdtrit", student, (3, 1e8), (0.1, 0.45), at=[(3, 1e-20)], tolerance=1e-6, most=3),
]
DECAYING = (*SMALL, 0.3, 2.5, 25, 300)
SCALED = (*SMALL, 0.3, 9, 19, 25, 45, 1e3, 1e6, 1e9, 1e15)
BESSEL = [
    named("j0", mp.j0, (0, -1, *WAVES)),
    named("j1", mp.j1, (0, -1, *WAVES)),
    named("y0", lambda x: whole(mp.bessely)(0, x), WAVES),
    named("y1", lambda x: whole(mp.bessely)(1, x), WAVES),
    named("i0", lambda x: mp.besseli(0, x), (0, -1, *DECAYING, 705)),
    named("i1", lambda x: mp.besseli(1, x), (0, -1, *DECAYING, 705)),
    named("k0", lambda x: whole(mp.besselk)(0, x), DECAYING),
    named("k1", lambda x: whole(mp.besselk)(1, x), DECAYING),
    named("i0e", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), both(*SCALED)),
    named("i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), both(*SCALED)),
    named("k0e", lambda x: whole(mp.besselk)(0, x) * mp.exp(x), SCALED),
    named("k1e", lambda x: whole(mp.besselk)(1, x) * mp.exp(x), SCALED),
    named("jv", mp.besselj, ORDERS, WAVES, at=[(0, 0), (1, 0), (2, 0), (1e-9, 1e-3), (40, 1)]),
    named("jve", mp.besselj, ORDERS, WAVES[1::2]),
    named("yv", mp.bessely, fixed((0.25, 2.5)), WAVES),
    named("yve", mp.bessely, fixed((0.25, 2.5)), WAVES[1::2]),
    named("yn", whole(mp.bessely), fixed((0, 2)), WAVES[1::2]),
    named("kn", whole(mp.besselk), fixed((0, 2)), DECAYING[1::2]),
    named("iv", mp.besseli, ORDERS, DECAYING, at=[(0, 0), (1, 0), (2, 0), (1e-9, 1e-3)]),
    named("ive", lambda v, x: mp.besseli(v, x) * mp.exp(-x), fixed((0, 1, 2.5, 40)), SCALED),
    named("kv", mp.besselk, (1e-9, 0.5, -2.3), (1e-20, 0.3, 300)),
    named("kve", lambda v, x: mp.besselk(v, x) * mp.exp(x), (0.3, 2.5), SCALED[1::2]),
    named("jv", mp.besselj, (0.0, 1.0, -3.0, -2.4, 40.5), (1e-3, 2.5, 41.0, 1e4), most=8),
    named("yv", mp.bessely, (0.0, 2.0, -1.5, 40.25), (1e-3, 2.5, 300.0)),
    named("iv", mp.besseli, (0.0, 1e-6, -2.0, 0.75, 40.0), (1e-3, 2.0, 15.0, 300.0), most=8),
    named("ive", lambda v, x: mp.besseli(v, x) * mp.exp(-x), (0.3, 9.0), (0.3, 45.0, 1e3, 1e8)),
    named("jv", mp.besselj, fixed((1, 2.5)), PLANE[:-2]),
    named("iv", mp.besseli, fixed((1, 2.5)), PLANE[:-2]),
    named("hankel1", mp.hankel1, fixed((0.25,)), PLANE[:4]),
    named("hankel2", mp.hankel2, fixed((0.25,)), PLANE[:4]),
    named(
        "hankel1e",
        lambda v, z: mp.hankel1(v, z) * mp.expj(-z),
        fixed((0.25,)),
        (*PLANE[:4], 1e3 + 0j, 1e7 + 1j),
    ),
    named(
        "hankel2e",
        lambda v, z: mp.hankel2(v, z) * mp.expj(z),
        fixed((0.25,)),
        (*PLANE[:4], 1e3 + 0j, 1e7 + 1j),
    ),
    named("spherical_jn", spherical(mp.besselj), DEGREES, WAVES),
    named("spherical_yn", spherical(mp.bessely), DEGREES, WAVES),
    named("spherical_in", spherical(mp.besseli), DEGREES, DECAYING),
    named("spherical_kn", spherical(mp.besselk), DEGREES, DECAYING),
    *parts(
        "airy",
        [airy(f, n) for f in (mp.airyai, mp.airybi) for n in (0, 1)],
        (0, *both(1e-9, 1, 60)),
    ),
    *parts(
        "airye",
        [airy(f, n, s) for f, s in ((mp.airyai, 1), (mp.airybi, -1)) for n in (0, 1)],
        (1e-9, 1, 9, 60, 1e3, 1e5),
    ),
]
PARAMETER = (0, *both(1e-20, 1e-9), 0.4, 1 - 1e-6, 1 - 1e-10, -30, -1e12)
CARLSON = (1e-20, 1, 1e9)
INTEGRALS = [
    named("ellipk", mp.ellipk, PARAMETER),
    named("ellipe", mp.ellipe, PARAMETER),
    named("ellipkm1", lambda p: mp.ellipk(1 - p), (*SMALL, 1, 1e12)),
    named("ellipkinc", mp.ellipf, (0, 1e-9, 1.57, -4), (0, 0.4, 1 - 1e-10, -1e6)),
    named("ellipeinc", mp.ellipe, (0, 1e-9, 1.57, -4), (0, 0.4, 1 - 1e-10, -1e6), most=3),
    *parts(
        "ellipj",
        [*(lambda u, m, k=k: mp.re(mp.ellipfun(k, u, m)) for k in ("sn", "cn", "dn")), amplitude],
        (1e-9, 2),
        (1e-9, 0.4, 1 - 1e-6),
        most=3,
    ),
    named("elliprc", mp.elliprc, CARLSON, CARLSON),
    named("elliprf", mp.elliprf, CARLSON, CARLSON[1:], (1,), most=2),
    named("elliprd", mp.elliprd, CARLSON, (1,), CARLSON, most=2),
    named("elliprg", mp.elliprg, CARLSON, CARLSON[1:], (1,), most=2),
    named("elliprj", mp.elliprj, (1e-20, 1), (1,), (2,), (1, 1e9), most=1),
    named("exp1", mp.e1, (*DECAYING, 700)),
    named("expi", mp.ei, (*both(*DECAYING), 712)),
    named("exp1", mp.e1, PLANE[:-1]),
    named("expn", whole(mp.expint), DEGREES, DECAYING[1::2]),
    *parts("sici", [mp.si], (0, -1, 2e-4, 0.01, *WAVES, 1e12)),
    *parts("shichi", [mp.shi], (0, -1, 2e-4, 0.01, *DECAYING)),
    named("sici", mp.ci, WAVES, via=lambda x: special.sici(x)[1]),
    named("shichi", mp.chi, DECAYING, via=lambda x: special.shichi(x)[1]),
]
MIRRORED = fixed((-4, -2, -1, *DEGREES))
ABSCISSAS = (0, 1e-20, 1e-9, 0.3, 1, -1, 30, 1e9)
SERIES = [
    named("hyp0f1", mp.hyp0f1, fixed((0.5, 30.0)), (0, *both(1e-20, 1, 300))),
    named("hyp1f1", mp.hyp1f1, fixed((0.5, -2.0)), fixed((1.5,)), (0, *both(1e-20, 1, 300), -1e9)),
    named("hyperu", mp.hyperu, fixed((0.5, -2.0)), fixed((1.25,)), (1e-20, 1, 300, 1e9)),
    named(
        "hyp2f1",
        mp.hyp2f1,
        fixed((0.5, -2.0)),
        fixed((1.25,)),
        fixed((2.5,)),
        (0, 1e-20, 0.6, 1 - 1e-6, -1e9),
    ),
    named("hyp0f1", mp.hyp0f1, (0.5, 3.0, -2.5, 40.0), (1e-9, 2.0, -70.0, -2e3, 1e4), most=8),
    named("hyp1f1", mp.hyp1f1, (0.5, -2.0, -20.5), (2.0, -1.25), (0.1, 12.0, -30.0, -1e5), most=8),
    named("hyperu", mp.hyperu, (0.5, -2.0, -1.25, 9.0), (1.0, 2.5), (0.1, 6.0, 200.0), most=6),
    named(
        "hyp2f1",
        mp.hyp2f1,
        (0.5, -2.0, 7.25),
        (1.125, -0.8125),
        (2.0, -1.5625),
        (0.3, -0.9, 0.999, -40.0),
        most=4,
    ),
    named("eval_legendre", lambda n, x: jacobi(max(n, -1 - n), 0, 0, x), MIRRORED, ABSCISSAS),
    named(
        "eval_chebyt",
        lambda n, x: jacobi(abs(n), -0.5, -0.5, x) / jacobi(abs(n), -0.5, -0.5, 1),
        MIRRORED,
        ABSCISSAS,
    ),
    named(
        "eval_chebyu",
        lambda n, x: mp.sign(n + 1) * gegenbauer(max(n, -2 - n, 0), 1, x),
        MIRRORED,
        ABSCISSAS,
    ),
    named("eval_laguerre", lambda n, x: laguerre(n, 0, x), DEGREES, ABSCISSAS),
    named("eval_hermite", mp.hermite, DEGREES, ABSCISSAS),
    named(
        "eval_hermitenorm",
        lambda n, x: mp.hermite(n, x / mp.sqrt(2)) / 2 ** (n / 2),
        DEGREES,
        ABSCISSAS,
    ),
    named("eval_genlaguerre", laguerre, DEGREES, fixed((0.75,)), ABSCISSAS),
    named("eval_gegenbauer", gegenbauer, DEGREES, fixed((0.75,)), ABSCISSAS),
    named("eval_jacobi", jacobi, DEGREES, fixed((0.75,)), fixed((1.25,)), ABSCISSAS),
    named(
        "spence",
        lambda x: mp.re(mp.polylog(2, 1 - x)),
        (*SMALL, 0.4, 0.989, 1, 1 + 1e-10, 1.009, 1.011, 1e9, 1e100),
    ),
    named(
        "lambertw",
        mp.lambertw,
        (0, -0.3678, *both(*SMALL), 1, *HUGE),
        via=lambda x: special.lambertw(x).real,
    ),
    named("lambertw", mp.lambertw, PLANE, fixed((0, -1))),
    named(
        "sph_harm_y",
        lambda t, p: mp.re(mp.spherharm(3, -2, t, p)),
        (1e-9, 0.8, 3.14),
        (0, 0.6),
        via=lambda t, p: special.sph_harm_y(3, -2, t, p).real,
    ),
]
IN_THE_PLANE = [
    named("expm1", mp.expm1, (*PLANE, -60 + 1j)),
    named("log1p", mp.log1p, PLANE),
    named("gamma", mp.gamma, PLANE, order=1),
    named("rgamma", mp.rgamma, (*PLANE, -2 + 0j), order=1),
    named("loggamma", mp.loggamma, PLANE, order=1),
    named("spence", lambda z: mp.polylog(2, 1 - z), (*PLANE[:3], 1 + 1e-9j, 1.06 + 0.07j), most=2),
    named("expi", mp.ei, PLANE[:-1]),
    named("yv", mp.bessely, fixed((0.25,)), PLANE[:-2]),
    named("kv", mp.besselk, fixed((0.25,)), PLANE[:-2]),
    named("kve", lambda v, z: mp.besselk(v, z) * mp.exp(z), fixed((0.25,)), (*PLANE, 1e6j)),
    *parts("sici", [mp.si], PLANE[:-1]),
    *parts("airy", [mp.airyai], PLANE[:-2]),
    *parts("fresnel", [mp.fresnels], PLANE[:5]),
]
ROWS = LOGISTIC + ERROR + GAMMA + INCOMPLETE + BESSEL + INTEGRALS + SERIES + IN_THE_PLANE

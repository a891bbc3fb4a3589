import cmath
import math

import numpy as np

import npgrad
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, Case, each, positive, real, uniform

UNIT = uniform(0.1, 0.9)


def captured(func, *args, dtypes=DOUBLE, **kwargs):
    """Only capture sees these functions."""
    via = npgrad.differentiable(lambda *args, **kwargs: func(*args, **kwargs))
    return Case(func, *args, via=via, dtypes=dtypes, host_only=True, **kwargs)


def drawn(kind, name, *args, **kwargs):
    def draw(*args, **kwargs):
        rng = np.random.default_rng(3) if kind is np.random.Generator else kind(3)
        return getattr(rng, name)(*args, **kwargs), rng.random(2)

    return Case(
        getattr(kind, name), *args, via=npgrad.differentiable(draw), dtypes=DOUBLE, **kwargs
    )


BOTH = (
    "sqrt exp log log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh isnan isinf isfinite"
)
REAL_ONLY = "cbrt exp2 expm1 log2 log1p fabs radians degrees erf erfc modf frexp"
BINARY = "atan2 fmod pow copysign nextafter remainder hypot isclose"

ROWS = [
    *[captured(getattr(math, name), UNIT) for name in f"{BOTH} {REAL_ONLY}".split()],
    *[
        captured(getattr(cmath, name), UNIT, dtypes=COMPLEX)
        for name in f"{BOTH} phase polar".split()
    ],
    *[captured(getattr(math, name), positive(), each(UNIT, 2)) for name in BINARY.split()],
    *[
        captured(f, each(UNIT, uniform(3, 9), uniform(-2.9, -2.1)))
        for f in (math.gamma, math.lgamma)
    ],
    captured(math.acosh, uniform(1.5, 3)),
    captured(cmath.acosh, uniform(1.5, 3), dtypes=COMPLEX),
    captured(cmath.isclose, UNIT, 0.5, rel_tol=0.3),
    captured(cmath.rect, UNIT, real()),
    captured(math.log, positive(), each(2, uniform(2, 3))),
    captured(math.ldexp, real(), 3),
    captured(math.fsum, each(real(3), [real(), 1, real()])),
    captured(math.prod, real(3), start=2),
    captured(math.dist, real(2), (real(), 1.0)),
    captured(float, real()),
    captured(complex, real(), each(real(), 2)),
    *[captured(kind, each(real(), real(2))) for kind in (np.float64, np.longdouble, np.complex128)],
    *[captured(kind, real(2), orders=0) for kind in (np.float16, np.float32, np.complex64)],
    *[captured(math.sumprod, real(2), real(2)) for _ in range(hasattr(math, "sumprod"))],
    *[captured(math.fma, real(), real(), real()) for _ in range(hasattr(math, "fma"))],
]
for kind in (np.random.Generator, np.random.RandomState):
    for name in ("normal", "lognormal"):
        ROWS += [drawn(kind, name, each(real(), real(3)), UNIT, size=each(None, (2, 3)))]
    ROWS += [drawn(kind, "uniform", UNIT, uniform(1, 2, 3), size=each(None, (2, 3)))]
    ROWS += [drawn(kind, "exponential", each(UNIT, positive(3)), size=each(None, 3))]

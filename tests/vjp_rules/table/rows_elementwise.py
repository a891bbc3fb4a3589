import operator

import numpy as np

from tests.vjp_rules.table.kit import (
    COMPLEX,
    FLOAT,
    Case,
    Exact,
    each,
    nonzero,
    positive,
    real,
    uniform,
)

ALL = FLOAT + COMPLEX
SHAPES = each(real(2, 3), real(), real(0))
INTS = np.array([6, 4, 9])


def on_integers(func):
    return Case(func, uniform(1, 20, 3), 3, via=lambda x, n: func(x.astype(int), n))


ROWS = [
    *[
        Case(func, SHAPES, dtypes=ALL)
        for func in (
            np.negative, np.positive, np.conjugate, np.absolute, np.square, np.exp, np.exp2,
            np.expm1, np.sin, np.cos, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctan, np.sign,
            np.rint, np.isnan, np.isinf, np.isfinite, np.logical_not, operator.neg, operator.pos,
            operator.abs,
        )
    ],
    *[
        Case(func, SHAPES)
        for func in (
            np.fabs, np.deg2rad, np.radians, np.rad2deg, np.degrees, np.floor, np.ceil, np.trunc,
            np.signbit, np.modf, np.frexp,
        )
    ],
    Case(np.spacing, uniform(1.1, 1.9, 3)),
    *[
        Case(func, positive(2, 3), dtypes=ALL)
        for func in (np.sqrt, np.log, np.log2, np.log10, np.log1p, np.reciprocal)
    ],
    *[
        Case(func, uniform(-0.9, 0.9, 4), dtypes=ALL)
        for func in (np.tan, np.arcsin, np.arccos, np.arctanh)
    ],
    Case(np.cbrt, nonzero(4)),
    Case(np.arccosh, uniform(1.2, 3, 4), dtypes=ALL),
    Case(np.arccosh, uniform(-3, 3, 6), dtypes=COMPLEX),
    *[
        Case(func, real(3, 1), each(nonzero(4), nonzero(), 1.5, np.arange(1, 3)), dtypes=ALL)
        for func in (
            np.add, np.subtract, np.multiply, np.divide, operator.add, operator.sub, operator.mul,
            operator.truediv,
        )
    ],
    Case(operator.sub, each(2, [1.0, 2.0]), real(2)),
    Case(np.multiply, real(3), 1 + 2j),
    *[
        Case(func, positive(3, 1), each(real(2), 0, 1, 2, 3, -1, 0.5, INTS), dtypes=ALL)
        for func in (np.power, np.float_power, operator.pow)
    ],
    Case(np.power, each(2, 0.5, INTS), real(3)),
    Case(np.power, nonzero(4), each(3, -2)),
    *[
        Case(func, real(3, 1), each(nonzero(2), 0.7))
        for func in (
            np.remainder, np.fmod, np.floor_divide, np.divmod, np.arctan2, np.hypot, np.logaddexp,
            np.logaddexp2, np.maximum, np.minimum, np.fmax, np.fmin, np.copysign, np.heaviside,
            np.nextafter, np.less, np.less_equal, np.greater, np.greater_equal, np.equal,
            np.not_equal, np.logical_and, np.logical_or, np.logical_xor, operator.mod,
            operator.floordiv, operator.lt, operator.le, operator.gt, operator.ge, operator.eq,
            operator.ne,
        )
    ],
    Case(np.logaddexp, 0.0, real(3)),
    Case(np.maximum, 0, real(3)),
    Case(np.heaviside, np.array([-1.0, 0.0, 2.0]), real(3)),
    Case(np.ldexp, real(3), INTS),
    *map(
        on_integers,
        (
            np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift, np.gcd,
            np.lcm, operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift,
        ),
    ),
    *[
        Case(func, uniform(1, 20, 3), via=lambda x, func=func: func(x.astype(int)))
        for func in (np.invert, np.bitwise_count, operator.invert)
    ],
    Case(np.add, real(3), real(3), dtype=each(np.float64, np.complex128)),
    Case(np.add, real(2, 3), real(3), order="F"),
    Case(np.log, real(6), via=lambda x: np.log(x, where=x > 0, out=x * 2)),
    Case(np.divide, real(3), via=lambda x: np.divide(x, INTS - 4, where=INTS != 4, out=x * x)),
    Case(np.multiply, real(3), real(2, 3), via=lambda x, y: np.multiply(x, y, out=y * 0)),
    Exact(np.abs, [-2.0, 0.0, 3.0], grad=[-1.0, 0.0, 1.0]),
    Exact(lambda x: np.maximum(x, 0), [-1.0, 0.0, 1.0], grad=[0.0, 0.5, 1.0]),
    Exact(lambda x: np.maximum(x, x), [1.0], grad=[1.0]),
    Exact(lambda x: np.fmax(x, np.nan), [1.0], grad=[1.0]),
    Exact(lambda x: np.maximum(np.log(x), 0), [0.0, 2.0], grad=[0.0, 0.5]),
    Exact(lambda x: np.hypot(x[0], x[1]), [0.0, 0.0], grad=[0.0, 0.0]),
    Exact(lambda x: x ** np.arange(3), [0.0], grad=[1.0]),
    Exact(lambda x: np.logaddexp(x, -np.inf), [-np.inf, 1.0], grad=[0.5, 1.0]),
    Exact(np.expm1, [-50.0], grad=[np.exp(-50.0)]),
    Exact(np.sqrt, [0.0, 4.0], grad=[np.inf, 0.25], warns=True),
]  # fmt: skip

"""``math``, ``cmath`` and the operators, on Python's own numbers."""

import cmath
import math
import operator

import mpmath as mp
import numpy as np

from npgrad.core.primitive import PRIMITIVES
from tests.vjp_rules.precision import rows_numpy
from tests.vjp_rules.precision.kit import both, fixed, row
from tests.vjp_rules.precision.rows_numpy import NEAR, SCALES, SIGNED

UFUNCS = {
    op.fn: op.structure.on_floats
    for op in PRIMITIVES.values()
    if getattr(op.structure, "on_floats", None)
}
OPERATORS = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply,
    operator.truediv: np.divide, operator.mod: np.remainder, operator.pow: np.power,
    operator.neg: np.negative, operator.pos: np.positive, operator.abs: np.absolute,
}  # fmt: skip


def like(func, ufunc):
    is_complex = func.__module__ == "cmath"
    twin = next(r for r in rows_numpy.ROWS if r.func is ufunc and r.is_complex == is_complex)
    return row(func, twin.reference, *twin.axes)


ROWS = [
    *(like(func, ufunc) for func, ufunc in {**UFUNCS, **OPERATORS}.items()),
    row(math.erf, mp.erf, (0, *both(1e-20, 1, 20))),
    row(math.erfc, mp.erfc, (0, *both(1e-20, 1, 20))),
    row(math.gamma, mp.gamma, (1e-20, 0.49, 0.5, 1.4616, 170, -1e-9, -3 - 1e-10, -150.25)),
    row(math.lgamma, lambda x: mp.re(mp.loggamma(x)), (1e-20, 0.49, 2, 1e8, 1e100, -1e-9, -20.5)),
    row(math.remainder, lambda x, y: x - y * mp.nint(x / y), NEAR, (0.7, -1e-3)),
    row(math.hypot, lambda *sides: mp.norm(sides), SIGNED[:8], SCALES[2:8], (0, 1e-9)),
    row(math.ldexp, lambda x, n: x * 2**n, NEAR, fixed((-900, 90))),
    row(cmath.phase, mp.atan2, SCALES, SIGNED, via=lambda y, x: cmath.phase(complex(x, y))),
]
if hasattr(math, "fma"):
    ROWS += [row(math.fma, lambda x, y, z: x * y + z, NEAR, NEAR, (2,))]

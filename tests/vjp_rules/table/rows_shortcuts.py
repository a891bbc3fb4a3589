"""The functions that have a rule only for their shortcuts, here at ordinary values."""

import numpy as np
from numpy import polynomial
from numpy.polynomial import polyutils
from scipy import interpolate, linalg, signal, stats

from tests.vjp_rules.table.kit import each, positive, real, uniform, well_conditioned
from tests.vjp_rules.table.rows_python_numbers import captured
from tests.vjp_rules.table.rows_scipy_interpolate import used

NODES, TIMES, SMALL = np.arange(3.0), np.linspace(0, 1, 3), uniform(-0.009, 0.009)
BASES = {
    "poly": polynomial.polynomial,
    "cheb": polynomial.chebyshev,
    "leg": polynomial.legendre,
    "lag": polynomial.laguerre,
    "herm": polynomial.hermite,
    "herme": polynomial.hermite_e,
}
SERIES = {
    "add": (real(2), real(1)),
    "sub": (real(1), real(2)),
    "mul": (real(2), real(2)),
    "div": (real(3), positive(2)),
    "pow": (real(2), 2),
    "der": (real(3),),
    "int": (real(1), 2),
    "mulx": (real(1),),
    "line": (real(), real()),
    "val": (real(), real(2)),
}


def own(dist, name, use, *args):
    return used(getattr(type(dist), name), lambda *shapes: use(dist(*shapes)), *args)


ROWS = [
    *[
        captured(getattr(module, prefix + verb), *args)
        for prefix, module in BASES.items()
        for verb, args in SERIES.items()
    ],
    *[
        captured(getattr(BASES[prefix], name), real(3))
        for prefix in list(BASES)[1:]
        for name in (f"{prefix}2poly", f"poly2{prefix}")
    ],
    captured(polyutils.trimseq, real(2)),
    captured(polyutils.trimcoef, positive(2), each(0, 1e-3)),
    captured(polyutils.as_series, [real(2), real(1)]),
    used(polynomial.Polynomial.__neg__, lambda c: (-polynomial.Polynomial(c)).coef, real(2)),
    used(np.poly1d.__init__, lambda c: np.poly1d(c, r=True).coeffs, real(2)),
    used(np.poly1d.__neg__, lambda c: (-np.poly1d(c)).coeffs, real(2)),
    used(np.poly1d.__mul__, lambda c: (np.poly1d(c) * 2).coeffs, real(2)),
    used(np.poly1d.__rmul__, lambda c: (2 * np.poly1d(c)).coeffs, real(2)),
    used(np.poly1d.__truediv__, lambda c: (np.poly1d(c) / 2).coeffs, real(2)),
    used(np.poly1d.__getitem__, lambda c: np.poly1d(c)[1], real(2)),
    captured(stats.boxcox_llf, real(), positive(3, 2)),
    captured(stats.yeojohnson, real(3), real()),
    captured(stats.yeojohnson_llf, real(), real(4)),
    used(stats.pmean, lambda a, p: stats.pmean(a, float(p), weights=a[::-1]), positive(3), SMALL),
    used(
        stats.power_divergence,
        lambda f, p: stats.power_divergence(f, lambda_=p)[:],
        positive(3),
        real(),
    ),
    own(stats.norm, "moment", lambda dist: dist.moment(3), real(), positive()),
    used(stats.rv_continuous.nnlf, lambda p, x: stats.norm.nnlf(p, x), positive(2), real(3)),
    own(stats.genextreme, "_stats", lambda dist: dist.stats("mv"), uniform(0.03, 0.05)),
    own(stats.genextreme, "_munp", lambda dist: dist.moment(5), uniform(0.2, 0.3)),
    own(stats.genpareto, "_munp", lambda dist: dist.moment(5), uniform(-0.5, -0.3)),
    own(stats.truncpareto, "_munp", lambda dist: dist.mean(), positive(), uniform(2, 3)),
    own(stats.trapezoid, "_munp", lambda dist: dist.mean(), uniform(0.1, 0.4), uniform(0.5, 0.9)),
    own(stats.vonmises, "_entropy", lambda dist: dist.entropy(), positive()),
    captured(signal.normalize, each(positive(2), positive(2, 2)), positive(3)),
    captured(signal.bilinear, positive(2), positive(3), 2.0),
    captured(signal.tf2ss, positive(2), positive(3)),
    used(signal.freqs, lambda b, a: signal.freqs(b, a, TIMES)[1], real(2), positive(2)),
    captured(signal.lfiltic, real(2), positive(3), real(2), real(1)),
    used(signal.lsim, lambda a, u: signal.lsim(([1.0], a), u, TIMES)[1], positive(2), real(3)),
    captured(signal.chirp, TIMES, positive(), positive(), positive(), each("log", "hyp", "lin")),
    captured(linalg.fractional_matrix_power, well_conditioned(2, 2), each(2, uniform(0.1, 0.9))),
    used(
        interpolate.BarycentricInterpolator._evaluate,
        lambda y, x: interpolate.BarycentricInterpolator(NODES, y, wi=np.array([1, -2, 1.0]))(x),
        real(3, 2),
        real(2),
    ),
    used(
        interpolate.FloaterHormannInterpolator.__call__,
        lambda y, x: interpolate.FloaterHormannInterpolator(NODES, y, d=1)(x),
        real(3, 2),
        real(2),
    ),
]

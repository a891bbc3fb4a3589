import numpy as np
from numpy.polynomial import polynomial
from numpy.testing.overrides import allows_array_function_override

from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    FLOAT,
    Case,
    Exact,
    each,
    given,
    nonzero,
    positive,
    real,
)

ALL = FLOAT + COMPLEX
SITES = [-1.0, -0.3, 0.4, 1.0, 1.8]


def sorted_roots(p):
    roots = np.roots(p)
    return roots[np.argsort(roots.real + 0.37 * roots.imag)]


ROWS = [
    Case(np.polyval, real(3), each(real(2, 2), real(), real(0)), dtypes=ALL),
    Case(np.polyval, each([1, 0, 2], np.poly1d([1.0, 2.0]), real(0), real(2, 2)), real(2)),
    Case(np.polyval, real(3), 2),
    *[
        Case(func, nonzero(3), each(nonzero(2), nonzero(), [1, 2, 3, 4]), dtypes=ALL)
        for func in (np.polyadd, np.polysub, np.polymul)
    ],
    # In float32, the length of the remainder depends on rounding.
    Case(
        np.polydiv, nonzero(3), each(nonzero(2), nonzero(), [1, 2, 3, 4]), dtypes=DOUBLE + COMPLEX
    ),
    Case(np.polydiv, given([1.0, 3.0, 5.0]), given([2.0, 1.0])),
    Case(np.polymul, each([0, 0, 2], [0, 0], []), nonzero(2)),
    Case(np.polyder, real(3), each(0, 1, 2, 4), dtypes=ALL),
    Case(np.polyint, each(real(3), real(0)), each(0, 1), dtypes=ALL),
    Case(np.polyint, real(2), 2, k=each(None, real(), real(3))),
    Case(np.vander, each(real(3), real(0)), dtypes=ALL),
    Case(np.vander, given([0.0, 2.0]), each(0, 1, 4), increasing=True),
    Case(np.poly, each(real(3), given([1.0, 1.0, 0.0]))),
    Case(np.poly, real(3), dtypes=COMPLEX),
    Case(np.poly, real(0), orders=0),
    Case(np.poly, each(given([[1.0, 2.0], [0.5, -1.0]]), given([[1.0, 2.0], [-3.0, 0.5]]))),
    Case(np.roots, each(given([1.0, -6, 11, -6]), given([2.0, 1, 3, 0])), via=sorted_roots),
    Case(np.roots, nonzero(3), via=sorted_roots, dtypes=COMPLEX),
    Case(np.roots, each(nonzero(1), real(0))),
    Exact(np.roots, [0.0, 2.0, -6.0], grad=[-4.5, -1.5, -0.5]),
    Exact(lambda p: np.roots(p)[0], [1.0, -2.0, 0.0, 0.0], grad=[-2, -1, -0.5, -0.25]),
    Case(np.polyfit, given(SITES), real(5), 2, dtypes=ALL),
    Case(np.polyfit, given(SITES), real(5), 1, w=positive(5), cov=True),
    Case(np.polyfit, np.array(SITES), real(5, 2), 1, w=SITES, cov=each(True, "unscaled")),
    Case(np.polyfit, given(SITES), real(5), 1, rcond=1e-6, full=True, dtypes=DOUBLE),
]
if allows_array_function_override(polynomial.polyval2d):  # In older NumPy, capture enters them.
    ROWS += [
        Case(
            polynomial.polyval2d, real(2), real(2), each(real(2, 3), [[1, 2], [3, 4]]), dtypes=ALL
        ),
        Case(polynomial.polyval2d, real(), 2.0, real(2, 2, 2)),
        Case(polynomial.polygrid2d, each(real(2), 2.0, real(0)), real(3), real(2, 2), dtypes=ALL),
    ]
if hasattr(polynomial, "polyvalnd"):
    ROWS += Case(polynomial.polyvalnd, [real(2), real(2), real(2)], real(2, 3, 2), dtypes=ALL)

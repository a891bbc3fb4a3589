"""The ufuncs that have a formula."""

import scipy.special  # noqa: F401 - some are SciPy's

from npgrad.core import registry
from npgrad.core.primitive import PRIMITIVES


def with_formulas(kind):
    registry.load_waiting()
    ops = [op for op in PRIMITIVES.values() if op.ufunc and op.structure.formula]
    return list(dict.fromkeys(op.ufunc for op in ops if kind in op.structure.kinds))

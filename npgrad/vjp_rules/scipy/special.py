"""``scipy.special``."""

from __future__ import annotations

from inspect import unwrap

import numpy as np
from scipy import special

from npgrad.define import elementwise
from npgrad.dispatch import Op

_polygamma: Op = Op(
    "scipy.special.polygamma",
    lambda x, *, n: special.polygamma(n, x)[()].astype(np.result_type(x, 1.0)),
    lambda g, x, n: g * _polygamma(x, n=n + 1),
    host_only=True,
)

# With SCIPY_ARRAY_API=1 the public names are wrappers around the ufuncs.
_gammaln, _digamma = unwrap(special.gammaln), unwrap(special.digamma)
elementwise(_gammaln, lambda g, x: g * _digamma(x))
elementwise(_digamma, lambda g, x: g * _polygamma(x, n=1))

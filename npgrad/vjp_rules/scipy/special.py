"""``scipy.special``."""

from __future__ import annotations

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

elementwise(special.gammaln, lambda g, x: g * special.digamma(x))
elementwise(special.digamma, lambda g, x: g * _polygamma(x, n=1))

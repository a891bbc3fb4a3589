"""The rule for spherical harmonics, in their two angles."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, reject_keywords
from npgrad.vjp_rules.scipy._modelled import setting


def _in_theta(g: Any, n: Any, m: Any, theta: Any, phi: Any) -> Any:
    """Differentiate in ``theta`` by the ladder operators.

    SciPy uses ``abs(sin(theta))``, so the sign flips where the sine is negative.
    """

    def rung(step: int) -> Any:
        size = np.sqrt(np.maximum((n - step * m) * (n + step * m + 1), 0))
        return size * np.exp(-1j * step * phi) * _harmonic(n, m + step, theta, phi)

    return g * (rung(1) - rung(-1)) * np.where(np.sin(theta) < 0, -0.5, 0.5)


_harmonic: Op = Op(
    "scipy.special.sph_harm_y",
    lambda n, m, theta, phi: special.sph_harm_y(n, m, theta, phi),
    None,
    None,
    _in_theta,
    lambda g, m, out: 1j * g * m * out,
    structure=Elementwise(),
    host_only=True,
)


@composite(special.sph_harm_y)
def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any, *, diff_n: int = 0) -> Any:
    reject_keywords("scipy.special.sph_harm_y", diff_n=diff_n or None)
    n, m = map(np.asarray, setting("scipy.special.sph_harm_y", "n or m", (n, m)))
    return _harmonic(n, m, as_array(theta), as_array(phi))

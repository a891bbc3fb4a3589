"""The rule for ``chirp``, which has a special case for equal start and end frequencies."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import signal

from npgrad.core.operands import as_array
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, value_of
from npgrad.vjp_rules.scipy.special.names import exprel
from npgrad.vjp_rules.shortcuts import detour, follow
from npgrad.vjp_rules.slopes import near_zero


def _chirp(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = arguments_of(func, args, kwargs)
    t, f0, t1, f1 = as_array(given["t"]), given["f0"], given["t1"], given["f1"]
    if given["method"] not in ("logarithmic", "log", "lo", "hyperbolic", "hyp"):
        return follow(func, *args, **kwargs)
    value = value_of(func)(*args, **kwargs)
    if given["method"].startswith("lo"):
        stretch = exprel(np.log(f1 / f0) * t / t1)
    else:
        taylor = [(-1) ** k / (k + 1) for k in range(12)]
        u = (f0 - f1) / f1 * t / t1
        stretch = near_zero(u, 0.02, taylor, lambda u: np.log(np.abs(1 + u)) / u)
    phase = 2 * np.pi * f0 * t * stretch + np.deg2rad(given["phi"])
    return exactly(value, np.exp(1j * phase) if given.get("complex") else np.cos(phase))


detour(signal.chirp, _chirp)

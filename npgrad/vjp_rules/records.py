"""Refusals for all the functions of ``numpy.lib.recfunctions``."""

from __future__ import annotations

import numpy as np
from numpy.lib import recfunctions

from npgrad.numpy_api.define import refuse

refuse(
    *[
        func
        for name in recfunctions.__all__
        if isinstance(func := getattr(recfunctions, name), type(np.concatenate))
    ],
    reason="it works on structured arrays, which npgrad does not support (use a dict of arrays)",
)

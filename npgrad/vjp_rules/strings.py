"""Refusals for all the functions of ``numpy.strings`` and ``numpy.char``."""

from __future__ import annotations

import numpy as np

from npgrad.numpy_api.define import refuse

_OVERRIDABLE = np.ufunc, type(np.concatenate)

refuse(
    *{
        func: None
        for module in (np.strings, np.char)
        for name in set(module.__all__) - {"chararray", "array", "asarray"}  # These warn.
        if isinstance(func := getattr(module, name), _OVERRIDABLE)
        and func is not getattr(np, name, None)  # np.strings.add is np.add.
    },
    reason="it works on text",
)

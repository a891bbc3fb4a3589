"""NumPy's functions for text, files and dates, none of which has a derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.registry import register
from npgrad.numpy_api.define import refuse
from npgrad.vjp_rules.shapes import known


def _show(func: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    args, kwargs = known((args, kwargs), "was turned into text")
    return func(*args, **kwargs)


for _func in (np.array2string, np.array_repr, np.array_str):
    register(_func, "constant", functools.partial(_show, _func))

refuse(
    np.save,
    np.savez,
    np.savez_compressed,
    np.savetxt,
    reason="a file stores the values but not their gradients",
)
refuse(
    np.busday_count,
    np.busday_offset,
    np.is_busday,
    np.datetime_as_string,
    np.isnat,
    reason="it works on dates, which are discrete",
)

"""The signatures and docstrings of ``special``, whose functions depend on SciPy's version."""

from __future__ import annotations

import inspect
import re
from inspect import Parameter, Signature
from typing import Any

import numpy as np

_TEMPLATE = """Compute `scipy.special.{name}` in the array API namespace.

Parameters
----------
{parameters}

Returns
-------
Array or tuple of Array
    SciPy's result.

See Also
--------
scipy.special.{name} : The definition of the function and of its arguments.

Examples
--------
{example}
"""

_UFUNC_EXAMPLE = """\
>>> import numpy as np
>>> import scipy.special
>>> import npgrad.array_api as xp
>>> result = xp.special.{name}({leading}xp.asarray({x}))
>>> np.allclose(result, scipy.special.{name}({leading}{x}))
True"""

# SciPy's Python functions have no arguments in common, so they share one example.
_GENERAL_EXAMPLE = """\
Every function of this module is called like SciPy's. For example:

>>> import npgrad.array_api as xp
>>> xp.special.softmax(xp.asarray([1.0, 1.0]))
Array([0.5, 0.5])"""


def signature(func: Any) -> Signature:
    """Return the signature of a SciPy function. A ufunc names its inputs only in its docstring."""
    if not isinstance(func, np.ufunc):
        return inspect.signature(func)
    found = re.search(r"\w\(([\w, ]+), out=None\)", func.__doc__ or "")
    names = found[1].split(", ") if found else []
    if len(names) != func.nin:
        names = [f"x{i + 1}" for i in range(func.nin)]
    inputs = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    return Signature([*inputs, Parameter("kwargs", Parameter.VAR_KEYWORD)])


def _entry(parameter: Parameter) -> str:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return f"*{parameter.name}\n    Positional arguments for SciPy's function."
    if parameter.kind is Parameter.VAR_KEYWORD:
        return f"**{parameter.name}\n    Keyword arguments for SciPy's function."
    default = "" if parameter.default is Parameter.empty else f", default {parameter.default!r}"
    return f"{parameter.name} : array or scalar{default}\n    SciPy's argument of this name."


def docstring(name: str, func: Any) -> str:
    """Return the docstring of the counterpart of ``func``, which SciPy has under ``name``."""
    example = _GENERAL_EXAMPLE
    if isinstance(func, np.ufunc):
        x = -0.5 if name == "ndtri_exp" else 0.5  # It takes the logarithm of a probability.
        example = _UFUNC_EXAMPLE.format(name=name, x=x, leading="1, " * (func.nin - 1))
    parameters = "\n".join(map(_entry, signature(func).parameters.values())) or "None"
    return _TEMPLATE.format(name=name, parameters=parameters, example=example)

"""Checks calls against the installed CuPy, which imports without a driver.

If CuPy is not installed, every call passes.
"""

import functools
import importlib.util
import inspect
import pkgutil
import re

import numpy as np
import pytest

INSTALLED = importlib.util.find_spec("cupy") is not None
needs_cupy = pytest.mark.skipif(not INSTALLED, reason="CuPy is not installed")


@functools.cache
def _resolve(path):
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def find(path):
    """Return CuPy's object with this dotted name."""
    if INSTALLED and _resolve(path) is None:
        raise AttributeError(f"there is no {path}")
    return _resolve(path)


@functools.cache
def _signature(obj):
    try:
        return inspect.signature(obj)
    except (TypeError, ValueError):
        pass
    # Cython puts the signature into the docstring.
    written = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", (obj.__doc__ or "").partition("\n")[0])
    if written is None or "\\" in written[1]:
        return None
    untyped = re.sub(r"(^|, )\w+ (?=\w)", r"\1", written[1])
    return inspect.signature(eval(f"lambda {untyped}: None"))


def check_call(path, args, kwargs, numpy_function=None):
    """Raise as CuPy would for arguments that it lacks. Fail if it orders them unlike NumPy."""
    obj = find(path)
    signature = obj and _signature(obj)
    if signature is None:
        return
    theirs = signature.bind(*args, **kwargs).arguments
    if numpy_function is not None and (ours := _signature(numpy_function)):
        for position, (name, meant) in enumerate(zip(theirs, ours.parameters, strict=False)):
            is_option = position < len(args) and not hasattr(args[position], "strides")
            if is_option and name != meant and name in ours.parameters:
                pytest.fail(f"{path} takes argument {position} as {name}, and NumPy as {meant}")


def check_loop(ufunc, dtypes):
    """Raise as CuPy would for a ufunc that it lacks, or has for other dtypes only."""
    module = "cupy" if getattr(np, ufunc.__name__, None) is ufunc else "cupyx.scipy.special"
    loops = getattr(find(f"{module}.{ufunc.__name__}"), "types", None)
    loops = [types for types in loops or () if set(types) <= {*np.typecodes["All"], *"->"}]
    if loops and not any(all(map(np.can_cast, dtypes, types)) for types in loops):
        raise TypeError(f"Wrong type ({dtypes}) of arguments for cupy_{ufunc.__name__}")

"""Access to the routines of NumPy's own BLAS and LAPACK that ``np.linalg`` does not offer.

SciPy has them too, but with a second thread pool, and two pools that take turns stall each other.
Where NumPy's library cannot be found, callers fall back on ``np.linalg``.
"""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

_PREFIXES = {np.dtype(code): prefix for code, prefix in zip("fdFD", "sdcz", strict=True)}
_NAMES = "getrf", "getri", "getrs", "laset", "potrf", "trsm", "trsv"
# The symbol names that builds of NumPy use, for each size of LAPACK integer.
_SPELLINGS = {
    ctypes.c_int64: ("scipy_{}_64_", "{}_64_", "{}$NEWLAPACK$ILP64"),
    ctypes.c_int32: ("scipy_{}_", "{}$NEWLAPACK", "{}_"),
}


@cache
def _library() -> tuple[dict[str, Any], Any] | None:
    """Return the routines by name and their integer type, or ``None`` if they are not found."""
    module = getattr(np.linalg, "_umath_linalg", None)
    if module is None or not hasattr(module, "_ilp64"):
        return None
    integer = ctypes.c_int64 if module._ilp64 else ctypes.c_int32
    names = [prefix + name for prefix in _PREFIXES.values() for name in _NAMES]
    # Loading an extension module exposes the symbols of its linked libraries, except on Windows.
    bundled = Path(np.__file__).parents[1].glob("numpy.libs/*openblas*.dll")
    for path in (module.__file__, *bundled):
        for spelling in _SPELLINGS[integer]:
            try:
                library = ctypes.CDLL(str(path))
                return {name: library[spelling.format(name)] for name in names}, integer
            except (OSError, AttributeError):
                continue
    return None


def takes(*arrays: Any) -> bool:
    """Return whether the routines were found, and all arrays are non-empty ndarrays they accept."""
    return _library() is not None and all(
        type(x) is np.ndarray and x.dtype in _PREFIXES and x.size for x in arrays
    )


def integers(values: Any) -> Any:
    """Return a new array of LAPACK's integer type."""
    library = _library()
    assert library is not None
    return np.array(values, library[1])


@lru_cache(maxsize=256)
def _reference(integer: Any, value: int) -> Any:
    """Return a cached pointer to an integer, for an argument that the routine only reads."""
    return ctypes.byref(integer(value))


def call(name: str, dtype: np.dtype[Any], *arguments: Any) -> None:
    """Call a routine on flags (bytes), ints and arrays. Nothing checks their shapes or layouts."""
    library = _library()
    assert library is not None
    routines, integer = library
    pointers: list[Any] = []
    lengths = []  # Fortran passes the lengths of string arguments last.
    for x in arguments:
        if type(x) is bytes:
            pointers.append(x)
            lengths.append(ctypes.c_size_t(1))
        elif type(x) is int:
            pointers.append(_reference(integer, x))
        else:
            pointers.append(ctypes.c_void_p(x.ctypes.data))
    routines[_PREFIXES[dtype] + name](*pointers, *lengths)


def status(name: str, dtype: np.dtype[Any], *arguments: Any) -> int:
    """Call a routine whose last argument is ``info``, and return that."""
    info = integers(0)
    call(name, dtype, *arguments, info)
    return int(info)


def double(*arrays: Any) -> np.dtype[Any]:
    """Return the dtype in which ``np.linalg`` computes, whatever the precision of its operands."""
    return np.result_type(*arrays, np.float64)

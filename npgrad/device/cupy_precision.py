"""Runs matrix factorisations on a GPU in double precision.

NumPy factorises in double precision whatever the dtype, and rounds the result. CuPy does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

_WIDER = {"f": "d", "F": "D"}
_NARROWER = {"d": "f", "D": "F"}
_OF_ONE_MATRIX = "cholesky det eigh eigvalsh inv pinv qr slogdet svd".split()

# For each primitive's name: how many of its first operands decide the precision of the result.
FACTORISATIONS = {
    **{f"np.linalg.{name}": 1 for name in _OF_ONE_MATRIX},
    "np.linalg.lstsq": 2,
    "np.linalg.solve": 2,
    **dict.fromkeys(["cofactors", "inverse_or_nan", "singular_values", "invert_lower"], 1),
    "truncated_pinv": 1,
}


def _cast(x: Any, dtypes: dict[str, str]) -> Any:
    return x.astype(dtypes[x.dtype.char]) if x.dtype.char in dtypes else x


def in_double(
    fn: Callable[..., Any], operands: Sequence[Any], count: int, /, **options: Any
) -> Any:
    """Call ``fn`` with its first ``count`` operands converted to double precision.

    If all of those were in single precision, the result is rounded back to it.
    """
    matrices = operands[:count]
    result = fn(*[_cast(x, _WIDER) for x in matrices], *operands[count:], **options)
    if not all(x.dtype.char in _WIDER for x in matrices):
        return result
    if isinstance(result, tuple):
        return tuple(_cast(part, _NARROWER) for part in result)
    return _cast(result, _NARROWER)

"""Dense results. The ``*_matrix`` classes give an ``np.matrix``, which cannot be tracked."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from npgrad.core.escape_guards import remember
from npgrad.core.registry import holders
from npgrad.core.values import Value
from npgrad.errors import NonDifferentiableError


class TrackedMatrix:
    """Stands for an ``np.matrix`` until it is turned into an array, and refuses all else."""

    __array_ufunc__ = None

    def __init__(self, array: Any) -> None:
        self.A = array
        self.shape, self.ndim, self.dtype = array.shape, 2, array.dtype

    @property
    def A1(self) -> Any:
        return self.A.ravel()

    @property
    def T(self) -> TrackedMatrix:
        return TrackedMatrix(self.A.T)

    def ravel(self) -> TrackedMatrix:
        return TrackedMatrix(self.A.reshape(1, -1))

    def _as_operand(self) -> Any:
        return self.A

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.A.__array__(dtype, copy=copy)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise remember(
            NonDifferentiableError(
                "a sparse matrix gave an np.matrix, whose arithmetic npgrad does not follow. "
                "Convert it with np.asarray(m) or m.A1, or use .toarray() or the *_array classes."
            )
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(name)
        self._refuse()

    __array_function__ = __getitem__ = __neg__ = __pow__ = __bool__ = __eq__ = _refuse
    __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rmatmul__ = __rtruediv__ = _refuse


holders[TrackedMatrix] = lambda m: (m.A,)


def dense_result(like: Any, array: Any) -> Any:
    """A dense result of the kind that the class of ``like`` gives."""
    if not isinstance(like, sparse.spmatrix) or not array.ndim:
        return array
    return TrackedMatrix(array) if isinstance(array, Value) else np.asmatrix(array)

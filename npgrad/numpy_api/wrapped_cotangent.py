"""The base class of masked cotangents and of batches of cotangents."""

from __future__ import annotations

from typing import Any, NoReturn

from npgrad.errors import GradientLostError
from npgrad.numpy_api.methods import Surface


class WrappedCotangent(Surface):
    """A cotangent that acts as an array in a derivative rule, but cannot become a plain one."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._raw)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GradientLostError(
            "a derivative rule converted its argument g to an ndarray, which is not possible "
            "here. Pass g straight to NumPy functions, without np.asarray or np.array."
        )

    def __bool__(self) -> NoReturn:
        raise GradientLostError(
            "a derivative rule used its argument g as a condition, but a rule has to be linear "
            "in g. Branch on the function's inputs or its result instead."
        )

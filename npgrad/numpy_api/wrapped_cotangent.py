"""What masked and batched cotangents have in common."""

from __future__ import annotations

from typing import Any, NoReturn

from npgrad.errors import GradientLostError
from npgrad.numpy_api.methods import Surface


class WrappedCotangent(Surface):
    """Looks like an array to a derivative rule, but refuses to become a plain one."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._raw)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GradientLostError("a derivative rule converted its cotangent to a plain ndarray")

    def __bool__(self) -> NoReturn:
        raise GradientLostError("a derivative rule branched on its cotangent")

"""Splits the CSR and CSC matrices in a compiled function's result into pytrees of arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.capture.shadow_buffers import resolve
from npgrad.core.adapters import Adapter
from npgrad.core.parts import Parts
from npgrad.core.pytree import flatten, unflatten
from npgrad.numpy_api.rule_support import compressed_matrix


class _CompressedMatrices(Adapter):
    """An adapter for CSR and CSC matrices. It is not registered, since only results are split."""

    def split(self, obj: Any) -> tuple[Any, type]:
        return [*map(resolve, (obj.data, obj.indices, obj.indptr)), list(obj.shape)], type(obj)

    def join(self, numbers: Any, rest: type) -> Any:
        return compressed_matrix(rest, *numbers)


_ADAPTER = _CompressedMatrices()


def _is_compressed(y: Any) -> bool:
    is_scipys = type(y).__module__.startswith("scipy.sparse")
    return is_scipys and getattr(y, "format", None) in ("csr", "csc")


def split_matrices(result: Any, is_outside: Callable[[Any], bool]) -> Any:
    """Return the result with ``Parts`` in place of each matrix that the call has made.

    A matrix that existed before has to stay the same object, so it is left as it is.
    """
    leaves, tree = flatten(result)
    matrices = list(filter(_is_compressed, leaves))
    if not matrices or any(map(is_outside, matrices)):
        return result
    return unflatten(tree, [Parts(_ADAPTER, y) if _is_compressed(y) else y for y in leaves])

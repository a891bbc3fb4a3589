"""SciPy's compressed matrices among the results of a compiled function, as nests of arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.capture.shadow_buffers import resolve
from npgrad.core.pytree import Tree, flatten, unflatten
from npgrad.numpy_api.rule_support import compressed_matrix


class _Parts(list[Any]):
    """The class of a matrix, its three arrays, and its lengths."""


def _is_compressed(y: Any) -> bool:
    is_scipys = type(y).__module__.startswith("scipy.sparse")
    return is_scipys and getattr(y, "format", None) in ("csr", "csc")


def taken_apart(result: Any, is_outside: Callable[[Any], bool]) -> Any:
    """Return the result with a container in place of each matrix that the call has made.

    A matrix that existed before has to stay the same object, so it is left as it is.
    """
    leaves, tree = flatten(result)
    matrices = list(filter(_is_compressed, leaves))
    if not matrices or any(map(is_outside, matrices)):
        return result

    def parts(y: Any) -> _Parts:
        return _Parts([type(y), *map(resolve, (y.data, y.indices, y.indptr)), *y.shape])

    return unflatten(tree, [parts(y) if _is_compressed(y) else y for y in leaves])


def holds_matrices(tree: Tree | None) -> bool:
    if tree is None:
        return False
    return type(tree.container) is _Parts or any(map(holds_matrices, tree.children))


def rebuilt(tree: Tree | None, leaves: Any) -> Any:
    """Unflatten a result, and put its matrices together again."""
    if not holds_matrices(tree):
        return unflatten(tree, leaves)
    rest, results = iter(leaves), list[Any]()
    return unflatten(_without_parts(tree, rest.__next__, results), results)


def _without_parts(tree: Tree | None, take: Callable[[], Any], leaves: list[Any]) -> Tree | None:
    if tree is None:
        leaves.append(take())
        return None
    if type(tree.container) is not _Parts:
        return tree._replace(
            children=tuple([_without_parts(x, take, leaves) for x in tree.children])
        )
    kind, data, indices, indptr, *shape = [take() for _ in tree.children]
    leaves.append(compressed_matrix(kind, data, indices, indptr, shape))
    return None

"""SciPy's compressed matrices among the results of a compiled function, as nests of arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.capture.shadow_buffers import resolve
from npgrad.core.pytree import Tree, flatten, unflatten
from npgrad.core.values import Value, raw
from npgrad.numpy_api.rule_support import stores_in_attribute


class _Parts(list[Any]):
    """The class of a matrix, its three arrays, and its lengths."""


def _is_compressed(y: Any) -> bool:
    return type(y).__module__.startswith("scipy.sparse") and getattr(y, "format", None) in (
        "csr",
        "csc",
    )


def taken_apart(result: Any) -> Any:
    """The result, with a container in place of each such matrix."""
    leaves, tree = flatten(result)
    if not any(map(_is_compressed, leaves)):
        return result

    def parts(y: Any) -> _Parts:
        return _Parts([type(y), *map(resolve, (y.data, y.indices, y.indptr)), *y.shape])

    return unflatten(tree, [parts(y) if _is_compressed(y) else y for y in leaves])


def holds_matrices(tree: Tree | None) -> bool:
    if tree is None:
        return False
    return type(tree.container) is _Parts or any(map(holds_matrices, tree.children))


def rebuilt(tree: Tree | None, leaves: Any) -> Any:
    """``unflatten``, which puts the matrices together again."""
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
    leaves.append(matrix := kind((raw(data), raw(indices), raw(indptr)), tuple(map(raw, shape))))
    if isinstance(data, Value) and data._nodes:
        matrix.data = data
        stores_in_attribute(matrix, "data")
    return None

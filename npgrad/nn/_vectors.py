"""``ravel``, which flattens a pytree of arrays into the one vector that SciPy's solvers take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.array import Array, asarray
from npgrad.autodiff.backward_style import is_leaf
from npgrad.autodiff.cotangents import dtype_of
from npgrad.core.operands import as_array
from npgrad.core.pytree import flatten, skeleton, unflatten
from npgrad.core.tape import in_transform
from npgrad.core.values import is_scalar
from npgrad.memory.indexing import detached_view


def ravel(nest: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Flatten nested arrays or a module into one vector, and return a function that undoes it.

    Use this to hand structured parameters to code that expects a vector, such as SciPy's
    optimisers. Both directions can be differentiated by `npgrad.grad` and the other transforms.

    Parameters
    ----------
    nest : array, nested containers of arrays, or Module
        Arrays and numbers in nested tuples, lists and dicts, or a module, whose parameters are
        taken. Strings, bools and None are left out of the vector, and `unravel` puts them back.

    Returns
    -------
    vector : array
        All the numbers, in the order of their containers. It is an ordinary NumPy array, unless
        the numbers are being differentiated.
    unravel : callable
        ``unravel(vector)`` builds the original structure from any vector of that length, with the
        original shapes and dtypes. Integers become floats.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> vector, unravel = npgrad.nn.ravel({"w": np.array([[1.0, 2.0]]), "b": 3.0})
    >>> print(vector)
    [1. 2. 3.]
    >>> print(unravel(10 * vector)["w"])
    [[10. 20.]]
    """
    leaves, tree = flatten(nest)
    places: list[Any] = []  # For each leaf, the leaf itself or how to read it from the vector.
    tree, parts, size = skeleton(tree), [], 0
    for leaf in leaves:
        if isinstance(leaf, str | bytes | bool | None):
            places.append(leaf)
            continue
        x = as_array(detached_view(leaf) if is_leaf(leaf) else leaf)
        parts.append(x.astype(dtype_of(x)).ravel())
        device = leaf.device if isinstance(leaf, Array) and not in_transform(leaf) else None
        places.append((size, x.shape, dtype_of(x), is_scalar(leaf), device))
        size += x.size
    vector = np.concatenate(parts) if parts else np.zeros(0)
    if isinstance(vector, Array) and not in_transform(vector) and not vector.requires_grad:
        vector = np.array(vector)

    def part(vector: Any, start: int, shape: Any, dtype: Any, scalar: bool, device: Any) -> Any:
        x = vector[start : start + math.prod(shape)].reshape(shape)
        x = (x if dtype.kind == "c" else x.real).astype(dtype)
        return x[()] if scalar else x if device is None else asarray(x, device=device)

    def unravel(vector: Any) -> Any:
        vector = as_array(vector)
        if vector.shape != (size,):
            raise ValueError(f"the vector has to have shape ({size},), not {vector.shape}")
        return unflatten(tree, [part(vector, *p) if type(p) is tuple else p for p in places])

    return vector, unravel

"""The rule for ``np.einsum``, as diagonals, sums and contractions of two operands at a time."""

from __future__ import annotations

import functools
import math
import operator
import string
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.core.structures import Contraction, Movement
from npgrad.core.summation import for_sum
from npgrad.dispatch import Op
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.define import composite, inspector

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order of a sublist's numbers.
# With fewer multiplications, arranging the operands for BLAS costs more than it saves.
_BLAS_FROM = 8192

Shapes = tuple[tuple[int, ...], ...]

inspector(np.einsum_path)


def _among(labels: str, others: str) -> str:
    """Return the ``labels`` that also occur in ``others``, without repeats."""
    return "".join(label for label in dict.fromkeys(labels) if label in others)


def _arranged(x: Any, labels: str, wanted: str) -> Any:
    return x.transpose([labels.index(label) for label in wanted])


def _contract_pair(x: Any, y: Any, *, left: str, right: str, result: str) -> Any:
    sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
    if math.prod(sizes.values()) >= _BLAS_FROM:
        summed = "".join(label for label in left if label not in result)
        rows = "".join(label for label in result if label not in right)
        columns = "".join(label for label in result if label not in left)
        batch = _among(result, _among(left, right))
        b, m, k, n = (math.prod(map(sizes.__getitem__, g)) for g in (batch, rows, summed, columns))
        if k > 1 and (b == 1 or (m * n > 1 and m * k * n >= 64)):
            x = _arranged(x, left, batch + rows + summed).reshape(b, m, k)
            y = _arranged(y, right, batch + summed + columns).reshape(b, k, n)
            labels = batch + rows + columns
            product = (x @ y).reshape([sizes[label] for label in labels])
            return _arranged(product, labels, result) if result else product[()]
    return np.einsum(f"{left},{right}->{result}", x, y)


def _widened(g: Any, labels: str, kept: str) -> Any:
    """Cast ``g`` to a dtype that is accurate enough for the sum over its labels not in ``kept``."""
    terms = math.prod(n for label, n in zip(labels, g.shape, strict=True) if label not in kept)
    return for_sum(g, terms)


# Each label is in at least two of the three strings, at most once in each, and has one size.
_pair: Op = Op(
    "einsum_pair",
    _contract_pair,
    lambda g, y, left, right, result: _pair(
        _widened(g, result, left), y, left=result, right=right, result=left
    ),
    lambda g, x, left, right, result: _pair(
        x, _widened(g, result, right), left=left, right=result, result=right
    ),
    structure=Contraction(),
    label="np.einsum",
)


def _diagonals_vjp(g: Any, labels: str, result: str, x_shape: Any) -> Any:
    grid = np.indices(g.shape, sparse=True)
    return scatter_add(g, tuple(grid[result.index(label)] for label in labels), x_shape)


# np.diagonal cannot serve here, because einsum's view of a diagonal is writeable.
_diagonals = Op(
    "einsum_diagonals",
    lambda x, *, labels, result: np.einsum(f"{labels}->{result}", x),
    _diagonals_vjp,
    structure=Movement(),
    label="np.einsum",
    view=True,
    linear=True,
)


def _spelled(sublist: Any) -> str:
    numbers = [item if item is ... else operator.index(item) for item in sublist]
    if any(n is not ... and not 0 <= n < len(_LETTERS) for n in numbers):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
    return "".join("..." if n is ... else _LETTERS[n] for n in numbers)


def _split_arguments(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the subscripts and the operands, from the string or the sublist form of the call."""
    if isinstance(arguments[0], str | bytes):
        first = arguments[0]
        return first if isinstance(first, str) else first.decode(), arguments[1:]
    subscripts = ",".join(map(_spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{subscripts}->{_spelled(arguments[-1])}", arguments[:-1:2]
    return subscripts, arguments[::2]


@functools.lru_cache(maxsize=512)
def _parse(
    subscripts: str, shapes: Shapes, optimized: bool
) -> tuple[tuple[str, ...], str, dict[str, int]]:
    """Return the axis labels of each operand and of the result, and the size of each label."""
    samples = [np.zeros((1,) * len(shape)) for shape in shapes]
    np.einsum(subscripts, *samples, optimize=optimized)  # For NumPy's errors.
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [len(s) - len(t.replace("...", "")) for t, s in zip(terms, shapes, strict=True)]
    spare = "".join(label for label in _LETTERS if label not in given)[: max(hidden)]
    if len(spare) < max(hidden):
        raise ValueError(f"npgrad's einsum handles at most {len(_LETTERS)} different axes")
    if not arrow:
        result = "..." + "".join(label for label in _LETTERS if given.count(label) == 1)
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]

    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[term.index(label)] or (size != known and 1 not in (size, known)):
                raise ValueError(f"the shapes {shapes} do not fit the subscripts {subscripts!r}")
            sizes[label] = known if size == 1 else size
    return tuple(terms), result.replace("...", spare), sizes


@functools.lru_cache(maxsize=512)
def _path(subscripts: str, shapes: Shapes, optimize: Any) -> list[tuple[int, ...]]:
    """Return which operands to contract at each step."""
    if isinstance(optimize, tuple) and optimize[0] == "einsum_path":
        optimize = list(optimize)
    elif not optimize or optimize is True:
        # Under its default memory limit, the greedy search leaves large groups of operands
        # unoptimised.
        optimize = ("greedy", sys.maxsize)
    samples = [np.broadcast_to(0.0, shape) for shape in shapes]
    return np.einsum_path(subscripts, *samples, optimize=optimize)[0][1:]


def _simplified(x: Any, labels: str, sizes: dict[str, int]) -> tuple[Any, str]:
    """Return an operand and its labels, without repeated labels or axes that only broadcast."""
    distinct = _among(labels, labels)
    if distinct != labels:
        x = _diagonals(x, labels=labels, result=distinct)
    full = "".join(label for label, n in zip(distinct, x.shape, strict=True) if n == sizes[label])
    return (x if full == distinct else x.reshape([sizes[label] for label in full])), full


def _summed(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    axes = tuple(i for i, label in enumerate(labels) if label not in needed)
    return (np.sum(x, axes, x.dtype), _among(labels, needed)) if axes else (x, labels)


def _contract(terms: list[tuple[Any, str]], step: Sequence[int], result: str) -> None:
    """Replace the terms that ``step`` names by their product, which goes last."""
    (x, left), *group = [terms.pop(i) for i in sorted(step, reverse=True)][::-1]
    while group:
        y, right = group.pop(0)
        needed = result + "".join(labels for _, labels in terms + group)
        x, left = _summed(x, left, needed + right)
        y, right = _summed(y, right, needed + left)
        kept = _among(needed, left + right)
        x, left = _pair(x, y, left=left, right=right, result=kept), kept
    terms.append((x, left))


@composite(np.einsum)
def einsum(
    *arguments: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Any:
    subscripts, operands = _split_arguments(arguments)
    arrays = [as_array(x) for x in operands]
    shapes = tuple(x.shape for x in arrays)
    inputs, result, sizes = _parse(subscripts, shapes, bool(optimize))
    if dtype is not None or casting != "safe" or any(x.dtype != arrays[0].dtype for x in arrays):
        dtype = np.result_type(*[x.dtype for x in arrays]) if dtype is None else dtype
        arrays = [x.astype(dtype, casting=casting, copy=False) for x in arrays]
    terms = [_simplified(x, labels, sizes) for x, labels in zip(arrays, inputs, strict=True)]

    if len(terms) > 2 or not isinstance(optimize, bool):
        if isinstance(optimize, list):
            optimize = tuple(tuple(item) if type(item) is list else item for item in optimize)
        explicit = f"{','.join(labels for _, labels in terms)}->{result}"
        for step in _path(explicit, tuple(x.shape for x, _ in terms), optimize):
            _contract(terms, step, result)
    _contract(terms, range(len(terms)), result)
    x, labels = _summed(*terms[0], result)
    if not result:
        return x[()] if x is arrays[0] else x
    if labels != result or x is arrays[0]:
        x = _arranged(x, labels, result)
    return x if _is_view(inputs, result) else _in_order(x, order, arrays)


def _is_view(inputs: tuple[str, ...], result: str) -> bool:
    return len(inputs) == 1 and set(inputs[0]) == set(result)


def _in_order(x: Any, order: Any, arrays: list[Any]) -> Any:
    order = (order or "K").upper()
    if order == "A":
        order = "F" if all(a.flags.f_contiguous for a in arrays) else "C"
    return x if order == "K" else np.asarray(x, order=order, like=x)

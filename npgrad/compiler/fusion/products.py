"""Lowers matrix products and functions of small matrices to loop nests."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.fusion.arrays import Arrays, allocate, broadcast_shapes, load_of
from npgrad.compiler.fusion.expressions import Affine, Apply, Array, DType, Shape, along, loads_in
from npgrad.compiler.fusion.functions import Item, OfMatrix
from npgrad.compiler.fusion.nests import Write
from npgrad.compiler.ir.graph import Equation
from npgrad.compiler.native.program import FLOAT64
from npgrad.compiler.native.small_matrices import SmallMatrix
from npgrad.compiler.native.target import target

Labels = Sequence[Hashable]
PRODUCTS = ("np.matmul", "np.dot", "einsum_pair")
# One of a product's three matrices has to fit in the cache. Otherwise BLAS is faster, since it
# packs its operands.
MAX_CACHED_BYTES = 1 << 20
_MAX_COMPLEX_TERMS = 4096
_MIN_THREADED_TERMS = 1 << 19
_MIN_REUSE = 4  # An operand that is read this many times is worth a copy in a better layout.
MAX_ORDER = 6  # The order of the largest matrix whose elimination is unrolled.
OF_MATRICES: dict[str, Any] = {
    "np.linalg.solve": SmallMatrix.solve,
    "np.linalg.inv": SmallMatrix.inverse,
    "inverse_or_nan": SmallMatrix.inverse,
    "np.linalg.det": SmallMatrix.determinant,
    "np.linalg.cholesky": SmallMatrix.cholesky,
    "cofactors": SmallMatrix.cofactors,
}


def labels_of(equation: Equation) -> tuple[Labels, Labels, Labels] | None:
    """Return the einsum labels of a product's two operands and its result, or ``None``."""
    if equation.op.name == "einsum_pair":
        return equation.options["left"], equation.options["right"], equation.options["result"]
    ranks = [len(x.shape) for x in equation.inputs]
    if not all(ranks) or (equation.op.name == "np.dot" and max(ranks) > 2):
        return None
    stacks = [list(range(2 - rank, 0)) for rank in ranks]
    rows, columns = ["row"] * (ranks[0] > 1), ["column"] * (ranks[1] > 1)
    result = [*max(stacks, key=len), *rows, *columns]
    return [*stacks[0], *rows, "inner"], [*stacks[1], "inner", *columns], result


def _lengths(shapes: Sequence[Shape], labels: Sequence[Labels]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for shape, names in zip(shapes, labels, strict=False):
        lengths |= {
            name: n for name, n in zip(names, shape, strict=True) if lengths.get(name, 1) == 1
        }
    return lengths


def is_worth_generating(equation: Equation) -> bool:
    labels, dtype = labels_of(equation), equation.out.dtype
    if labels is None or dtype.kind == "b":
        return False
    lengths = _lengths([x.shape for x in equation.inputs], labels)
    if dtype.kind == "c":
        return math.prod(lengths.values()) <= _MAX_COMPLEX_TERMS
    stacked = set(labels[0]).intersection(*labels[1:])
    smallest = min(math.prod(lengths[x] for x in set(names) - stacked) for names in labels)
    return dtype.kind != "f" or smallest * dtype.itemsize <= MAX_CACHED_BYTES


def wakes_blas_threads(equation: Equation) -> bool:
    """Return whether BLAS would split a product over threads, which then spin for a while."""
    labels = labels_of(equation) if equation.op.name in PRODUCTS else None
    if labels is None or equation.out.dtype.kind not in "fc":
        return False
    lengths = _lengths([x.shape for x in equation.inputs], labels)
    stacked = set(labels[0]).intersection(*labels[1:])
    return math.prod(n for name, n in lengths.items() if name not in stacked) >= _MIN_THREADED_TERMS


def contract(arrays: Arrays, a: Array, b: Array, labels: Sequence[Labels], dtype: DType) -> Array:
    """Lower the contraction of two arrays, given their einsum labels and those of the result.

    One axis is chosen for vectorisation. The result, and operands that are worth a copy, are laid
    out along it.
    """
    lengths, result = _lengths([a.shape, b.shape], labels), list(labels[2])
    space = [*result, *(name for name in lengths if name not in result)]
    shape, terms = tuple([lengths[name] for name in space]), math.prod(lengths.values())
    operands = [arrays.convert(x, dtype) for x in (a, b)]
    width, size = target().vector_bytes // dtype.itemsize or 1, math.prod(shape[: len(result)])

    def is_across(i: int, name: Hashable) -> bool:
        """Return whether vectorising an axis would need strided loads from operand ``i``."""
        if name not in labels[i] or operands[i].shape[labels[i].index(name)] == 1:
            return False
        strides = [x.at.strides[labels[i].index(name)] for x in loads_in(operands[i].element)]
        return any(stride not in (0, 1) for stride in strides)

    def cost(name: Hashable) -> float:
        total = terms / lengths[name] * math.ceil(lengths[name] / width) / 2
        total += sum(operands[i].size for i in (0, 1) if is_across(i, name))
        return total + size * (3 if name not in result else 0.5 * (name != result[-1]))

    vector = min(space[::-1], key=cost, default=None)
    factors = []
    for i, (x, names) in enumerate(zip(operands, labels, strict=False)):
        is_reused = terms >= _MIN_REUSE * x.size
        if is_reused and vector in names and (is_across(i, vector) or not x.is_stored):
            x = arrays.arranged(
                x, sorted(range(len(names)), key=lambda axis: names[axis] == vector)
            )
        elif terms > x.size:
            x = arrays.stored(x)
        pairs = zip(names, x.shape, strict=True)
        factors.append(
            x.view(shape, [along(space.index(name), len(space), int(n != 1)) for name, n in pairs])
        )
    order = sorted(range(len(result)), key=lambda axis: result[axis] == vector)
    total = allocate(shape[: len(result)], dtype, order)
    spread = total.view(shape, [along(axis, len(space)) for axis in range(len(result))])
    write = Write("add_to", load_of(spread), arrays.compute("np.multiply", *factors).element, True)
    arrays.run(
        shape,
        [write],
        "product" if terms > max(a.size, b.size, size) or terms > size > 1 else "plain",
    )
    return total


def is_small_system(equation: Equation) -> bool:
    order, last = equation.inputs[0].shape[-1], equation.inputs[-1].shape
    is_real = all(x.dtype.kind == "f" for x in (*equation.inputs, equation.out))
    most = 3 if equation.op.name == "cofactors" else MAX_ORDER
    return is_real and order <= most and last[-1] <= 2 * MAX_ORDER


def of_matrices(
    arrays: Arrays, name: str, operands: Sequence[Array], shape: Shape, dtype: DType
) -> Array:
    """Lower a function of each small matrix in a stack, with one matrix in each vector lane."""
    operands = [arrays.convert(arrays.stored(x), FLOAT64) for x in operands]
    operands = [x if len(x.shape) > 1 else arrays.reshape(x, (*x.shape, 1)) for x in operands]
    stack = broadcast_shapes(*[x.shape[:-2] for x in operands])

    def entries(x: Array) -> list[Array]:
        rank, own = len(stack), [along(axis, len(stack)) for axis in range(len(stack))]
        return [
            x.view(stack, own + [Affine(i, (0,) * rank) for i in index])
            for index in np.ndindex(x.shape[rank:])
        ]

    given = [
        entry.element for x in operands for entry in entries(x.broadcast(stack + x.shape[-2:]))
    ]
    results = Apply(OfMatrix(OF_MATRICES[name], operands[0].shape[-1]), tuple(given))
    result = allocate(shape, dtype, [*range(len(stack), len(shape)), *range(len(stack))])
    writes = [
        Write("store", load_of(entry), Apply(Item(i, dtype), (results,)))
        for i, entry in enumerate(entries(result))
    ]
    arrays.run(stack, writes, "product")
    return result

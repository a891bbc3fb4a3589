"""Jacobians and Hessians, from a batch of their rows or of their columns at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import beside, dtype_of
from npgrad.core import forks
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import paths, unflatten
from npgrad.core.values import raw
from npgrad.device.registry import device_of
from npgrad.errors import NonDifferentiableError
from npgrad.transforms.batched_passes import by_columns, by_rows
from npgrad.transforms.gradients import Argnums, Transformed, grad
from npgrad.transforms.leaves import is_complex, parts_of, size_of
from npgrad.transforms.linearize import Linearization, form_of, hand_back, is_numeric

_PEAK = 3  # The copies at the peak: the rows, their stack, and that in the order of the result.
_ALWAYS_FITS = 1 << 26  # Bytes.


def _check_size(call: Linearization) -> None:
    """Refuse at once what could only end with the process being killed."""
    xs = [x for x in call.inputs if x is not None]
    rows = sum(np.size(y) for y in call.outputs if is_numeric(y))
    size = rows * sum(np.size(x) * dtype_of(x).itemsize for x in xs)
    if size <= _ALWAYS_FITS:
        return
    with forks.importing:  # The first call of free_memory imports a module.
        free = device_of(raw(xs[0])).free_memory()
    if _PEAK * size > free:
        raise MemoryError(
            f"this matrix of {rows:,} x {sum(map(np.size, xs)):,} derivatives needs "
            f"{size / 1e9:,.1f} GB, and {_PEAK} times that while it is built, but "
            f"{free / 1e9:,.1f} GB are free. If most of them are 0, pass sparse=True. npgrad.hvp, "
            "vjp and jvp multiply by it without forming it."
        )


def _blocks(call: Linearization) -> list[list[Any]]:
    """Return the derivatives of each output in each input, with the shape ``output + input``."""
    _check_size(call)
    moving = [y if sink else None for y, sink in zip(call.outputs, call.sinks, strict=True)]
    rows, columns = (sum(map(size_of, leaves)) for leaves in (moving, call.inputs))
    stacks = by_columns(call, np.arange(columns), columns) if 0 < columns < rows else None
    if stacks is not None:
        return [
            [
                _block(part, y, x, True)
                for x, part in zip(call.inputs, parts_of(stack, call.inputs), strict=True)
            ]
            for y, stack in zip(call.outputs, stacks, strict=True)
        ]
    stacks = [None] * len(call.inputs)
    if rows and columns:
        is_moving = np.repeat(list(map(bool, call.sinks)), list(map(size_of, call.outputs)))
        stacks = by_rows(call, np.where(is_moving, np.cumsum(is_moving) - 1, -1), rows)
    by_input = [parts_of(stack, moving) for stack in stacks]
    return [
        [_block(parts[i], y, x, False) for x, parts in zip(call.inputs, by_input, strict=True)]
        for i, y in enumerate(call.outputs)
    ]


def _block(stack: Any, y: Any, x: Any, are_columns: bool) -> Any:
    if x is None or not is_numeric(y):
        return None
    shape = np.shape(raw(y)) + np.shape(raw(x))
    dtype = np.result_type(dtype_of(x), 1j if is_complex(y) else 1.0)
    if stack is None:
        return beside(np.zeros(shape, dtype), x)[()]
    if stack.dtype.kind == "c" and dtype.kind == "f":
        stack = stack.real
    if are_columns:
        stack = beside(np.moveaxis(stack, 0, -1), x)
    block = np.copy(stack.astype(dtype, copy=False), "C").reshape(shape)
    return block if shape else block[()]


def matrix_of(call: Linearization) -> Any:
    """Return the Jacobian, as a matrix, of a finished call from one real array to one array."""
    [[block]] = _blocks(call)
    return hand_back(np.reshape(block, (-1, np.size(call.inputs[0]))), call.form)


@permanent("_Jacobian")
class _Jacobian(Transformed):
    _sparse = _symmetric = False  # Pickles of earlier releases have neither.

    def __init__(
        self, f: Callable[..., Any], argnums: Argnums, sparse: bool, symmetric: bool = False
    ) -> None:
        super().__init__(f, argnums)
        self._sparse, self._symmetric = sparse, symmetric

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._record(args, kwargs) as call:
            call.finish(call.result)
            if any(map(is_complex, call.inputs)) and any(map(is_complex, call.outputs)):
                raise NonDifferentiableError(
                    "a complex result has no single Jacobian in a complex input unless it is "
                    "holomorphic. Pass the real and imaginary parts as real arguments, or use jvp."
                )
            return self._sparse_result(call) if self._sparse else self._dense_result(call)

    def _dense_result(self, call: Linearization) -> Any:
        def in_inputs(row: list[Any]) -> Any:
            pairs = zip(row, call.given, strict=True)
            leaves = [
                block if block is None else hand_back(block, form_of(x)) for block, x in pairs
            ]
            return self._select(unflatten(call.tree, leaves))

        pairs = zip(call.outputs, _blocks(call), strict=True)
        return unflatten(
            call.out_tree, [in_inputs(row) if is_numeric(y) else None for y, row in pairs]
        )

    def _sparse_result(self, call: Linearization) -> Any:
        with forks.importing:  # It needs SciPy.
            from npgrad.transforms.sparse_jacobians import as_block, as_matrix, sparse_jacobian

        found = sparse_jacobian(call, self._symmetric)
        if self._single:
            return as_matrix(*found)
        assert call.tree is not None
        sizes, spans = iter(map(size_of, call.inputs)), [slice(0)]
        for argument in call.tree.children:
            start = spans[-1].stop
            spans.append(slice(start, start + sum(next(sizes) for _ in paths(argument, ""))))
        rows = [
            tuple(as_block(*found, rows, columns) for columns in spans[1:])
            for rows in (spans[1:] if self._symmetric else [slice(None)])
        ]
        return tuple(rows) if self._symmetric else rows[0]


def jacobian(
    f: Callable[..., Any], argnums: Argnums = 0, *, sparse: bool = False
) -> Callable[..., Any]:
    """Return a function that computes the Jacobian of `f`, the matrix of its first derivatives.

    Each call runs `f` once. The matrix is then computed by rows or by columns, whichever are fewer.

    Parameters
    ----------
    f : callable
        A function that returns a number, an array, or nested containers of those.
    argnums : int or tuple of int, default 0
        The position of the argument to differentiate with respect to. A tuple of positions gives a
        tuple of Jacobians.
    sparse : bool, default False
        Find the entries that can differ from 0, and compute only those. This needs SciPy.

    Returns
    -------
    callable
        A function that takes the arguments of `f`, and returns an array of shape
        ``result.shape + argument.shape``. If the result and the argument are containers, it returns
        the structure of the result, with the structure of the argument in place of each array. With
        `sparse` it returns one `scipy.sparse.csr_array`, with a row for each element of the result
        and a column for each element of the argument.

    Raises
    ------
    MemoryError
        When it is called, if the matrix would not fit in the free memory.

    See Also
    --------
    jvp, vjp : Multiply the Jacobian by a vector without forming it.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.jacobian(lambda x: x[1:] * x[:-1])(np.array([1.0, 2.0, 3.0]))
    array([[2., 1., 0.],
           [0., 3., 2.]])
    >>> npgrad.jacobian(np.diff, sparse=True)(np.ones(1000)).nnz
    1998
    """
    return _Jacobian(f, argnums, sparse)


def hessian(
    f: Callable[..., Any], argnums: Argnums = 0, *, sparse: bool = False
) -> Callable[..., Any]:
    """Return a function that computes the Hessian of `f`, the matrix of its second derivatives.

    If `f` is a negative log-likelihood, the inverse of the Hessian at the minimum estimates the
    covariance of the parameters.

    Parameters
    ----------
    f : callable
        A function that returns one real number.
    argnums : int or tuple of int, default 0
        The position of the argument to differentiate with respect to. A tuple of positions gives a
        tuple of rows, each a tuple of blocks.
    sparse : bool, default False
        Find the entries that can differ from 0, and compute only those. This needs SciPy.

    Returns
    -------
    callable
        A function that takes the arguments of `f`, and returns an array of shape
        ``argument.shape + argument.shape``. With `sparse` it returns a `scipy.sparse.csr_array`,
        with a row and a column for each element of the argument.

    See Also
    --------
    hvp : Multiply the Hessian by a vector without forming it.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.hessian(lambda x: x[0] ** 3 * x[1])(np.array([1.0, 2.0]))
    array([[12.,  3.],
           [ 3.,  0.]])
    >>> npgrad.hessian(lambda x: np.sum(x**3), sparse=True)(np.array([1.0, 2.0])).toarray()
    array([[ 6.,  0.],
           [ 0., 12.]])
    """
    return _Jacobian(grad(f, argnums), argnums, sparse, symmetric=True)

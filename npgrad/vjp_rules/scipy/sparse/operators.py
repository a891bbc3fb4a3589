"""Wrap a solver's ``LinearOperator`` or matrix, whose products may depend on tracked values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.core.operands import as_array
from npgrad.core.tape import Tape
from npgrad.core.values import Value, on_host
from npgrad.dispatch import to_host
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.solver_support.switches import tapes_of
from npgrad.transforms.linear_maps import recorded, unlisted
from npgrad.vjp_rules.scipy._modelled import refused
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed

_OfMatrix = type(linalg.aslinearoperator(np.eye(1)))


def has_operator(args: tuple[Any, ...]) -> bool:
    """Return whether any argument is a ``LinearOperator``, or has the methods of one."""
    return any(hasattr(arg, "matvec") for arg in args)


def _product(f: Any, x: Any) -> Any:
    return to_host(as_array(tracked_contents(call_library(f, x.copy()))))


def _conjugated(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.conj(f(np.conj(np.ravel(x))))


def _plain_matrix(a: Any) -> Any:
    """Return a plain copy of a matrix, which later writes to ``a`` do not affect."""
    if not sparse.issparse(a):
        return np.array(on_host(tracked_contents(a)))
    *parts, by_rows = compressed(a)
    values, indices, indptr = (np.array(on_host(part)) for part in parts)
    return from_compressed(values, indices, indptr, a.shape, by_rows)


class Operator:
    """A matrix or operator that was passed to a solver. Calling it gives a tracked product.

    Attributes
    ----------
    given : LinearOperator
        The argument, converted.
    plain : LinearOperator
        A version for SciPy to call, in which tracked values count as constants.
    """

    def __init__(self, a: Any) -> None:
        self._tapes: set[Tape] = set()
        self.given = a = call_library(linalg.aslinearoperator, a)
        self._is_matrix = type(a) is _OfMatrix
        if self._is_matrix:
            self.plain = linalg.aslinearoperator(_plain_matrix(a.A))
        else:
            products = partial(self._untracked, a.matvec), partial(self._untracked, a.rmatvec)
            self.plain = linalg.LinearOperator(a.shape, *products, dtype=a.dtype or np.float64)

    def __call__(self, x: Any) -> Any:
        y = _product(self.given.matvec, x)
        self._tapes.update(tapes_of(y))
        return y

    @property
    def is_differentiated(self) -> bool:
        """Whether any product that was computed so far is being differentiated."""
        return bool(self._tapes)

    def is_constant(self) -> bool:
        """Return whether the operator reads nothing that a transform or jit tracks."""
        return not isinstance(self(self._probe(np.result_type(self.plain.dtype, 1.0))), Value)

    def _untracked(self, product: Any, x: Any) -> Any:
        with unlisted(self._tapes):
            y = _product(product, x)
        self._tapes.update(tapes_of(y))
        return np.array(on_host(y))

    def _probe(self, dtype: Any) -> Any:
        angles = np.arange(1, self.plain.shape[1] + 1) ** 2
        return (np.exp(1j * angles) if dtype.kind == "c" else np.cos(angles)).astype(dtype)

    def _frozen(self, dtype: Any) -> Any:
        """Return a plain copy of the operator, with a transpose, that never calls the user's code.

        The result is ``None`` if ``matvec`` cannot be recorded as a linear map.
        """
        if self._is_matrix:
            return self.plain
        with unlisted(self._tapes):
            linear = recorded(partial(_product, self.given.matvec), self._probe(dtype))
        if linear is None:
            return None
        products = (lambda x: linear(np.ravel(x))), _conjugated(linear.transposed)
        return linalg.LinearOperator(self.plain.shape, *products, dtype=dtype)

    def as_system(self, dtype: Any, is_hermitian: bool) -> Callable[[], Any]:
        """Return a function that gives the operator as it is now, with its transpose.

        If the operator cannot be recorded, the user's code has to be called again later. The
        function then raises if that code has come to give other results.
        """
        frozen = self._frozen(dtype)
        if frozen is not None:
            return lambda: frozen
        if self._tapes:
            raise refused(
                "a LinearOperator depends on values that are being differentiated, but its matvec "
                "is not linear or cannot be differentiated in its vector argument. Check that it "
                "is linear, and wrap any compiled code that it calls with npgrad.primitive."
            )
        a, probe = self.given, self._probe(dtype)
        before = self.plain.matvec(probe)

        def rmatvec(x: Any) -> Any:
            try:
                return a.matvec(x) if is_hermitian else a.rmatvec(x)
            except NotImplementedError:
                raise NonDifferentiableError(
                    "the derivative of an iterative solve needs the transpose of its "
                    "LinearOperator, which npgrad cannot derive from this operator's matvec. "
                    "Give it an rmatvec."
                ) from None

        def get() -> Any:
            change = np.linalg.norm(a.matvec(probe.copy()) - before)
            if not change <= 1e3 * np.finfo(dtype).eps * np.linalg.norm(before):
                raise NonDifferentiableError(
                    "a LinearOperator changed after a system was solved with it, but the "
                    "derivative needs the operator as it was. Give its matvec its own copy of each "
                    "variable that changes later, as in lambda v, k=k: ..."
                )
            return linalg.LinearOperator(a.shape, a.matvec, rmatvec, dtype=dtype)

        return get

    def as_preconditioner(self, dtype: Any) -> Any:
        """Return a preconditioner for the adjoint system, or ``None``.

        It need not be the exact transpose, since any preconditioner leads to the same solution.
        """
        frozen = self._frozen(dtype)
        if frozen is not None or self._tapes:
            return frozen
        m = self.given

        def rmatvec(x: Any) -> Any:
            try:
                return m.rmatvec(x)
            except NotImplementedError:
                return m.matvec(x)

        return linalg.LinearOperator(m.shape, m.matvec, rmatvec, dtype=dtype)

"""Refusing to differentiate the by-products of an optimiser, such as its approximate Hessian."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from scipy import optimize, sparse

from npgrad.numpy_api.rule_support import stores_in_attribute
from npgrad.solver_support.callbacks import Solve


def refuse_fields(solve: Solve, result: Any, change: Any, *fields: str) -> None:
    """Make some ``fields`` of a result raise an exception if they are differentiated.

    Unlike ``Solve.refuse_fields``, this also handles sparse matrices and L-BFGS-B's operator.
    """

    def refused(x: Any, field: str) -> Any:
        if type(x) is list:
            return [refused(each, field) for each in x]
        # BFGS returns an integer identity matrix if it took no step.
        if type(x) is np.ndarray and x.dtype.kind == "i":
            return x
        if sparse.issparse(x):
            x, names = x.tocsr(copy=True), ["data"]
        elif isinstance(x, optimize.LbfgsInvHessProduct):
            x, names = copy.copy(x), ["sk", "yk", "rho"]
        else:
            holder = {field: x}
            solve.refuse_fields(holder, change, field)
            return holder[field]
        for name in names:
            setattr(x, name, refused(getattr(x, name), field))
            stores_in_attribute(x, name)
        return x

    for field in fields:
        if field in result:
            result[field] = refused(result[field], field)

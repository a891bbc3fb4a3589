"""``Rotation``, from SciPy 1.17: before that, the whole class is compiled.

Each compiled kernel has a twin in Python for other array libraries, which serves as its model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import transform

from npgrad.callbacks import call, resolve
from npgrad.define import composite, constant, replace_arrays
from npgrad.dispatch import to_host
from npgrad.operands import as_array
from npgrad.storage import write
from npgrad.vjp_rules.scipy._modelled import exactly, value_of

_compiled: Any = getattr(transform, "_rotation_cy", None)
_python: Any = getattr(transform, "_rotation_xp", None)

_POLAR_STEPS = 10  # Enough for any condition number that float64 can tell.
_TO_QUATERNIONS = "from_quat from_matrix from_rotvec from_euler from_davenport from_mrp"
_TO_QUATERNIONS += " compose_quat inv pow mean"
_TO_NUMBERS = "as_quat as_matrix as_rotvec as_euler as_davenport as_mrp magnitude apply"


def _unwrapped(x: Any) -> Any:
    """Some kernels return Cython's memory views, which ``Rotation`` keeps."""
    return np.asarray(x) if "memoryview" in type(x).__name__ else x


def _twin(name: str, *args: Any, **kwargs: Any) -> Any:
    return resolve(call(getattr(_python, name), *args, **kwargs))


def _from_matrix(matrix: Any, assume_valid: bool = False) -> Any:
    """SciPy projects all but an exact rotation, and its SVD has no derivative near one."""
    for _ in range(0 if assume_valid else _POLAR_STEPS):
        matrix = matrix / np.cbrt(np.linalg.det(matrix))[..., None, None]
        matrix = (matrix + np.linalg.inv(matrix).mT) / 2
    return _twin("from_matrix", matrix, assume_valid=True)


def _pow(quat: Any, n: Any) -> Any:
    """Without the short cuts for -1, 0 and 1, which have no slope in ``n``."""
    return _twin("from_rotvec", n * _twin("as_rotvec", quat))


_MODELS: dict[str, Callable[..., Any]] = {"from_matrix": _from_matrix, "pow": _pow}


def _quaternion(value: Any, model: Any) -> Any:
    """q and -q are the same rotation, so the model may have either sign."""
    model = model.reshape(value.shape)
    return exactly(value, np.where(np.sum(model * value, -1, keepdims=True) < 0, -model, model))


def _register(name: str, either_sign: bool) -> None:
    kernel = getattr(_compiled, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        return np.asarray(kernel(*args, **kwargs))

    @composite(kernel)
    def handler(*args: Any, **kwargs: Any) -> Any:
        args = replace_arrays(tuple(map(_unwrapped, args)), to_host)
        value = value_of(run)(*args, **kwargs)
        quiet = {"suppress_warnings": True} if "suppress_warnings" in kwargs else {}
        if name in _MODELS:
            model = _MODELS[name](*args, **kwargs)
        else:
            model = _twin(name, *args, **kwargs | quiet)
        return _quaternion(value, model) if either_sign else exactly(value, model)


def _aligned(*args: Any) -> tuple[Any, ...]:
    found = _compiled.align_vectors(*args)
    return tuple(np.asarray(part)[()] for part in found if part is not None)


def _align_vectors(a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False) -> Any:
    args = replace_arrays((a, b, weights, return_sensitivity), to_host)
    values, models = value_of(_aligned, multiple=True)(*args), _twin("align_vectors", *args)
    sensitivity = exactly(values[2], models[2]) if return_sensitivity else None
    return _quaternion(values[0], models[0]), exactly(values[1], models[1]), sensitivity


def _setitem(quat: Any, value: Any, indexer: Any) -> Any:
    quat = as_array(quat) + np.zeros_like(value, shape=())
    write(quat, indexer, value)
    return quat


if _compiled is not None:
    for _name in _TO_QUATERNIONS.split():
        _register(_name, either_sign=True)
    for _name in _TO_NUMBERS.split():
        _register(_name, either_sign=False)
    composite(_compiled.setitem)(_setitem)
    composite(_compiled.align_vectors)(_align_vectors)
    constant(_compiled.approx_equal)

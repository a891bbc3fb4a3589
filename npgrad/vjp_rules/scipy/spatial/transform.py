"""Rules for ``Rotation``, from SciPy 1.17. Before that, the whole class is compiled.

Each compiled function has a Python version for other array libraries, which serves as its model.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import transform

from npgrad.autodiff.masked_pass import warn_if_used
from npgrad.core.operands import as_array
from npgrad.dispatch import Op, to_host
from npgrad.memory.indexing import write
from npgrad.numpy_api.define import composite, constant, replace_arrays
from npgrad.numpy_api.rule_support import call_library, tracked_contents
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, value_of
from npgrad.vjp_rules.shortcuts import detour, fixed, follow
from npgrad.vjp_rules.slopes import near_zero

_compiled: Any = getattr(transform, "_rotation_cy", None)
_python: Any = getattr(transform, "_rotation_xp", None)

# Taylor series in the square of the argument. _ARCTANGENT is arctan(x) / x, highest power first.
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(7)]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in range(10, -1, -1)]
_POLAR_STEPS = 10  # Enough for any condition number that float64 can resolve.
_TO_QUATERNIONS = "from_quat from_matrix from_rotvec from_euler from_davenport from_mrp"
_TO_QUATERNIONS += " compose_quat inv pow mean"
_TO_NUMBERS = "as_quat as_matrix as_rotvec as_euler as_davenport as_mrp magnitude apply"


def _unwrapped(x: Any) -> Any:
    """Convert a Cython memory view, which ``Rotation`` sometimes stores, to an ndarray."""
    return np.asarray(x) if "memoryview" in type(x).__name__ else x


def _call_python_version(name: str, *args: Any, **kwargs: Any) -> Any:
    return tracked_contents(call_library(getattr(_python, name), *args, **kwargs))


def _from_matrix(matrix: Any, assume_valid: bool = False) -> Any:
    """Project onto the nearest rotation by Newton's iteration for the polar decomposition.

    SciPy uses an SVD unless the matrix is exactly a rotation, and that has no derivative near one.
    """
    for _ in range(0 if assume_valid else _POLAR_STEPS):
        matrix = matrix / np.cbrt(np.linalg.det(matrix))[..., None, None]
        matrix = (matrix + np.linalg.inv(matrix).mT) / 2
    return follow(_python.from_matrix, matrix, assume_valid=True)


def _from_rotvec(func: Any, rotvec: Any, degrees: bool = False) -> Any:
    """Use series in the squared angle near the identity, where the angle itself has a kink."""
    value = follow(func, fixed(rotvec), degrees)
    half = rotvec * (np.pi / 360 if degrees else 0.5)
    square = np.sum(half * half, axis=-1, keepdims=True)
    sinc = near_zero(square, 0.01, _SINC, lambda s: np.sin(np.sqrt(s)) / np.sqrt(s))
    cosine = near_zero(square, 0.01, _COSINE, lambda s: np.cos(np.sqrt(s)))
    return exactly(value, np.concatenate([half * sinc, cosine], axis=-1))


def _as_rotvec(func: Any, quat: Any, degrees: bool = False) -> Any:
    value = follow(func, fixed(quat), degrees)
    vector, scalar = quat[..., :3], quat[..., 3:]
    square = np.sum(vector * vector, axis=-1, keepdims=True)
    near = square < 0.01 * scalar * scalar
    small, cosine = np.where(near, square, 0.0), np.where(near, scalar, 1.0)
    series = np.polyval(_ARCTANGENT, small / (cosine * cosine)) / cosine
    # Take the same way round as SciPy, since both are equally short at half a turn.
    sign = np.where(np.sum(value * vector, axis=-1, keepdims=True) < 0, -1.0, 1.0)
    sine = np.sqrt(np.where(near, 1.0, square))
    half = vector * np.where(near, series, sign * np.arctan2(sine, sign * scalar) / sine)
    return exactly(value, half * (360 / np.pi if degrees else 2.0))


_GIMBAL_LOCK = (
    "does not exist in gimbal lock, where the angles jump. Use another sequence of axes, or work "
    "with the rotation matrix."
)
_unless_locked = Op(
    "euler_angles",
    lambda angles, locked: angles,
    lambda g, locked: warn_if_used(g, locked, _GIMBAL_LOCK),
    None,
    label="the angles of a Rotation",
)


def _angles(func: Any, quat: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute Euler or Davenport angles, whose derivative warns in gimbal lock.

    There the first axis is turned onto the last, and SciPy sets one angle to 0.
    """
    angles, given = follow(func, quat, *args, **kwargs), arguments_of(func, (quat, *args), kwargs)
    if "seq" in given:
        axes = np.eye(3)[["xyz".index(letter) for letter in given["seq"].lower()]]
        extrinsic = given["seq"].islower()
    else:
        axes, extrinsic = fixed(as_array(given["axes"])), given["order"].startswith("e")
        axes = axes / np.linalg.norm(axes, axis=-1, keepdims=True)
    inner, outer = (axes[..., i, :] for i in ((0, 2) if extrinsic else (2, 0)))
    apart = np.cross(_call_python_version("apply", fixed(quat), inner), outer)
    return _unless_locked(angles, np.linalg.norm(apart, axis=-1, keepdims=True) <= 1e-7)


def _pow(quat: Any, n: Any) -> Any:
    """Compute a power without SciPy's shortcuts for -1, 0 and 1, which do not depend on ``n``."""
    return _call_python_version("from_rotvec", n * _call_python_version("as_rotvec", quat))


_MODELS: dict[str, Callable[..., Any]] = {"from_matrix": _from_matrix, "pow": _pow}


def _quaternion(value: Any, model: Any) -> Any:
    """Give ``value`` the derivative of ``model`` or of ``-model``, which is the same rotation."""
    model = model.reshape(value.shape)
    return exactly(value, np.where(np.sum(model * value, -1, keepdims=True) < 0, -model, model))


def _by_model(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a model to SciPy's Python version, which it calls for a stack with several axes."""
    value = follow(func, *map(fixed, args), **{key: fixed(x) for key, x in kwargs.items()})
    return _quaternion(value, _MODELS[func.__name__](*args, **kwargs))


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
            model = _call_python_version(name, *args, **kwargs | quiet)
        return _quaternion(value, model) if either_sign else exactly(value, model)


def _aligned(*args: Any) -> tuple[Any, ...]:
    found = _compiled.align_vectors(*args)
    return tuple(np.asarray(part)[()] for part in found if part is not None)


def _align_vectors(a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False) -> Any:
    args = replace_arrays((a, b, weights, return_sensitivity), to_host)
    values, models = (
        value_of(_aligned, multiple=True)(*args),
        _call_python_version("align_vectors", *args),
    )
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
    for _name in _MODELS:
        detour(getattr(_python, _name), _by_model)
    detour(_python.from_rotvec, _from_rotvec)
    detour(_python.as_rotvec, _as_rotvec)
    detour(_python.as_euler, _angles)
    detour(_python.as_davenport, _angles)
    composite(_compiled.setitem)(_setitem)
    composite(_compiled.align_vectors)(_align_vectors)
    constant(_compiled.approx_equal)

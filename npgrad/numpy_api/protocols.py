"""The lookup behind ``__array_function__`` and ``__array_ufunc__``, and ufunc keywords."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array, as_operand
from npgrad.core.registry import handlers, lookup
from npgrad.core.values import PYTHON_NUMBERS, raw
from npgrad.dispatch import Op, apply
from npgrad.errors import NonDifferentiableError, function_name
from npgrad.memory.indexing import deliver
from npgrad.numpy_api.define import call_untracked

NO_RULE = "npgrad has no derivative rule for it"


def call_function(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the registered handler of a NumPy function, or refuse if it has none."""
    handler = handlers.get(func) or lookup(func)
    if handler is None:
        return call_untracked(func, NO_RULE, *args, **kwargs)
    return handler(*args, **kwargs)


def call_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the registered handler of a ufunc or of its method, or refuse if it has none."""
    if method != "__call__":
        if (handler := lookup((ufunc, method))) is not None:
            return handler(*inputs, **kwargs)
        if lookup(ufunc) is not None and (handler := lookup((np.ufunc, method))) is not None:
            return handler(ufunc, *inputs, **kwargs)
        return call_untracked(getattr(ufunc, method), NO_RULE, *inputs, **kwargs)
    handler = handlers.get(ufunc) or lookup(ufunc)
    if handler is None:
        return call_untracked(ufunc, NO_RULE, *inputs, **kwargs)
    if kwargs:
        return _call_with_keywords(ufunc, handler, list(inputs), **kwargs)
    return apply(handler, inputs, kwargs) if type(handler) is Op else handler(*inputs)


def _call_with_keywords(
    ufunc: Any,
    handler: Callable[..., Any],
    inputs: list[Any],
    *,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    **core_axes: Any,
) -> Any:
    inputs = [as_operand(x) for x in inputs]
    if dtype is not None or signature is not None or casting != "same_kind":
        inputs = _cast_for_loop(ufunc, inputs, dtype, signature, casting)
    if core_axes and type(handler) is Op:
        names = ", ".join(f"{name}=" for name in core_axes)
        raise remember(
            NonDifferentiableError(
                f"npgrad does not support {names} in {function_name(ufunc)}. "
                "Leave that keyword out."
            )
        )
    if where is not True:
        where = as_array(where)
        if where.dtype != bool:
            raise TypeError(f"where= has to be a boolean mask, not {where.dtype}")
        # Replace the skipped elements with 1, so that they cause neither a warning nor a NaN.
        inputs = [x if type(raw(x)) in PYTHON_NUMBERS else np.where(where, x, True) for x in inputs]
        with np.errstate(all="ignore"):
            results = handler(*inputs)
    else:
        results = handler(*inputs, **core_axes)
    delivered = []
    targets = out or (None,) * ufunc.nout
    for result, target in zip(results if ufunc.nout > 1 else [results], targets, strict=True):
        if where is not True:
            result = np.where(where, result, False if target is None else target)
        if target is None and order in ("C", "F") and result.ndim > 1:
            result = result.copy(order)
        delivered.append(deliver(result, target, casting))
    return tuple(delivered) if ufunc.nout > 1 else delivered[0]


def _cast_for_loop(
    ufunc: Any, inputs: list[Any], dtype: Any, signature: Any, casting: Any
) -> list[Any]:
    """Cast the operands as NumPy would for the loop that the keywords select."""
    if signature is None:
        is_class = isinstance(dtype, type) and issubclass(dtype, np.dtype)
        wanted = dtype if is_class or dtype is None else np.dtype(dtype)
        signature = (None,) * ufunc.nin + (wanted,) * ufunc.nout
    given = [
        type(d) if type(d) in (int, float, complex) else as_array(d).dtype for d in map(raw, inputs)
    ]
    loop = ufunc.resolve_dtypes(
        (*given, *[None] * ufunc.nout), signature=signature, casting=casting
    )
    return [as_array(x).astype(to, copy=False) for x, to in zip(inputs, loop, strict=False)]

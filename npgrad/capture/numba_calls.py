"""Runs numba's functions as Python, so that they can be differentiated.

numba computes differently from Python: it widens small integers, wraps large ones, freezes globals
and has its own random numbers. So the compiled function runs too, on copies, and the two results
are compared.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.capture.context import context
from npgrad.capture.entered_functions import with_hooks
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_operand
from npgrad.core.pytree import flatten, map_leaves, unflatten
from npgrad.core.tape import next_order
from npgrad.core.values import Value, as_plain, is_array, is_differentiated, raw
from npgrad.errors import GradientWarning, describe_site, function_name, user_site, warn
from npgrad.numpy_api.define import arrays_in

# Arguments up to this size are checked at each call. Larger ones are checked again only after
# enough operations have run to outweigh the cost of copying them.
_FREE_BYTES = 1 << 16
_BYTES_PER_OPERATION = 1 << 12


class _Running(threading.local):
    depth = 0  # A numba function that another one calls is checked as part of its caller.


_running = _Running()


def call_as_python(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the Python function behind a ``numba.njit`` function."""
    given = resolve((args, kwargs))
    copies = expected = None
    is_first = context.capture is not None and kernel not in context.capture.kernel_checks
    agrees_nearby = True
    if not _running.depth and _is_due(kernel, arrays_in(given)):
        copies = _plain_copies(given)
        try:
            expected = kernel(*copies[0], **copies[1])
            agrees_nearby = not is_first or _agrees_beside_zero(kernel, given)
        except _numba_error():
            copies = None  # numba cannot compile for these types, so there is nothing to compare.
    _running.depth += 1
    try:
        result = with_hooks(kernel.py_func)(*args, **kwargs)
    finally:
        _running.depth -= 1
    after = resolve((args, kwargs))
    if copies is None or (agrees_nearby and _agree((resolve(result), after), (expected, copies))):
        return result
    if _differs(kernel, (result, after)):
        return result
    for array, copy in zip(arrays_in((args, kwargs)), arrays_in(copies), strict=False):
        if is_array(raw(array)) and array.flags.writeable:
            resolve(array)[...] = copy
    return expected


def call_ufunc_as_python(call: Callable[..., Any], kernel: Any, /, *args: Any) -> Any:
    """Run the Python function behind ``numba.vectorize`` on each element."""
    expected = kernel(*_plain_copies([as_operand(x) for x in resolve(args)]))
    result = call(np.vectorize(kernel._dispatcher.py_func, otypes=[expected.dtype]), *args)
    result = result if result.ndim else result[()]
    return result if _agree(result, expected) or _differs(kernel, result) else expected


def _agrees_beside_zero(kernel: Any, given: Any) -> bool:
    """Compare numba and Python with arguments moved off 0, since a factor 0 hides a difference."""
    leaves = flatten(given)[0]
    moved = [
        is_differentiated(x) and type(raw(x)) is not int and not np.all(as_plain(x)) for x in leaves
    ]
    if not any(moved):
        return True
    outcomes = []
    for function in (kernel, kernel.py_func):
        copies, tree = flatten(_plain_copies(given))
        args, kwargs = unflatten(
            tree, [x + 2**-10 if m else x for x, m in zip(copies, moved, strict=True)]
        )
        try:
            with np.errstate(all="ignore"):
                outcomes.append((function(*args, **kwargs), args, kwargs))
        except Exception:  # noqa: BLE001 - that point may be outside the function's domain.
            return True
    return _agree(*outcomes)


def _numba_error() -> type[Exception]:
    from numba.core.errors import NumbaError  # Imported late, since numba is slow to load.

    return NumbaError


def _is_due(kernel: Any, arrays: list[Any]) -> bool:
    checks, now = context.capture.kernel_checks if context.capture else {}, next_order()
    size = sum(getattr(raw(x), "nbytes", 0) for x in arrays)
    if kernel in checks and size > _FREE_BYTES + (checks[kernel] - now) * _BYTES_PER_OPERATION:
        return False
    checks[kernel] = now
    return True


def _plain_copies(tree: Any) -> Any:
    copies: dict[int, Any] = {}

    def copy(x: Any) -> Any:
        if isinstance(x, Value) and _may_widen(np.result_type(x._raw)):
            observe(x, "was passed to a numba function")  # A replay would not check other values.
        data = as_plain(x)
        if type(data) is np.ndarray and id(data) not in copies:
            copies[id(data)] = data.copy("K")
        return copies.get(id(data), data)

    return map_leaves(copy, tree)


def _may_widen(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iub" and dtype != np.int64


def _agree(python: Any, compiled: Any) -> bool:
    """Return whether two pytrees differ by no more than another order of summation explains."""
    ours, theirs = (
        [np.asarray(as_plain(x)) for x in flatten(tree)[0] if _is_numeric(x)]
        for tree in (python, compiled)
    )
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return len(ours) != len(theirs)  # numba may give a typed list, which is not a pytree.
    inexact = [x for x in ours + theirs if x.dtype.kind in "fc"]
    eps = max([np.finfo(x.dtype).eps for x in inexact], default=0.0)
    rounding = 1e3 * eps * max([_largest(x) for x in theirs if x.dtype.kind in "fc"], default=0.0)
    with np.errstate(all="ignore"):
        return all(
            np.array_equal(a, b) or np.allclose(a, b, eps**0.5, rounding, equal_nan=True)
            for a, b in zip(ours, theirs, strict=True)
        )


def _is_numeric(x: Any) -> bool:
    data = raw(x)
    return (
        isinstance(data, int | float | complex)
        or getattr(data, "dtype", np.dtype("O")).kind in "fibcu"
    )


def _largest(x: Any) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0.0))


def _differs(kernel: Any, results: Any) -> bool:
    """Report a difference, and return whether Python's results are needed for the gradient."""
    name = function_name(kernel)
    if context.trace is not None:
        context.trace.abandon(
            f"the numba function {name} gives other values when it runs as Python"
        )
    if not any(map(is_differentiated, flatten(resolve(results))[0])):
        return False
    warn(
        f"at {describe_site(user_site())}, the numba function {name} gives other values when it "
        "runs as Python, which is how npgrad differentiates it. numba widens small integers, wraps "
        "large ones, freezes globals and draws its own random numbers. Convert integers with "
        "float() or int(), pass globals and random numbers as arguments, or give the function a "
        "derivative rule with npgrad.primitive.",
        GradientWarning,
    )
    return True

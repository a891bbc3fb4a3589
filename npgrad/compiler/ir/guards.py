"""Guards: the primitives by which a graph checks the assumptions of its trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.primitive import Primitive
from npgrad.core.values import is_array, on_host
from npgrad.device.registry import device_of


class GuardFailed(Exception):
    """The data takes another path through the function than the one that was traced."""


def same_bits(a: Any, b: Any) -> bool:
    """Return whether two raw values are indistinguishable, NaNs and signed zeros included."""
    if type(a) is not type(b):
        return False
    if not is_array(a):
        return bool(a == b and a != 0) or repr(a) == repr(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    device = device_of(a)
    if device is not device_of(b):
        return False
    if a.nbytes < 4096 or a.itemsize not in (1, 2, 4, 8):
        return bool(on_host(a).tobytes() == on_host(b).tobytes())
    bits = f"u{a.itemsize}"
    return bool(device.download(device.call(np.array_equal, a.view(bits), b.view(bits))))


def _expect_value(x: Any, *, value: Any) -> None:
    if not same_bits(x, value):
        raise GuardFailed


def _expect_type(x: Any, *, kind: type, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if (
        type(x) is not kind
        or getattr(x, "shape", ()) != shape
        or getattr(x, "dtype", dtype) != dtype
    ):
        raise GuardFailed
    return x


expect_value = Primitive("expect", _expect_value)
# It passes its operand on, so that nothing can be scheduled to read a value of another type.
expect_type = Primitive("expect_type", _expect_type, view=True)
# Python's ** on floats may give a complex number.
expect_real = expect_type.computed_by("expect_real", _expect_type)
GUARDS = (expect_value, expect_type, expect_real)

# Notes do nothing unless the graph is differentiated. Then ``assume_constant`` raises if its
# operand is tracked, and ``equality_test`` looks for a tie.
assume_constant = Primitive(
    "assume_constant", lambda x, *, only_for_backward: None, never_raises=True
)
equality_test = Primitive("equality_test", lambda x, y, *, whole: None, never_raises=True)
NOTES = (assume_constant, equality_test)

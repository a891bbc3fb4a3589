"""Rules for ``np.poly1d``, which drops leading zeros. Capture handles the rest of the class."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np

from npgrad.numpy_api.rule_support import call_library
from npgrad.vjp_rules.shortcuts import any_differentiated, detour, follow
from npgrad.vjp_rules.trimmed_polynomials import (
    is_shortened,
    keeping_zeros,
    leading_zeros,
    shortened,
    whole,
)


def _init(init: Any, self: Any, c_or_r: Any, *args: Any, **kwargs: Any) -> None:
    with keeping_zeros():
        follow(init, self, whole(c_or_r, "front"), *args, **kwargs)
    full = self.coeffs
    call_library(
        vars(self).update, coeffs=shortened(full, len(full) - leading_zeros(full), "front")
    )


def _on_whole(method: Any, self: Any, /, *args: Any) -> Any:
    longer = copy(self)
    vars(longer)["coeffs"] = whole(self.coeffs, "front")
    return follow(method, longer, *args)


detour(np.poly1d.__init__, _init, lambda self, *args: any_differentiated(args))
# The other methods pass the coefficients unchanged to functions with rules, like np.polyval.
for _name in ("__neg__", "__mul__", "__rmul__", "__truediv__", "__getitem__"):
    detour(getattr(np.poly1d, _name), _on_whole, lambda self, *_: is_shortened(self.coeffs))

"""Finds the values of a kernel that can be computed in float32.

The low-level form computes in float64 and rounds with ``to_single``. Where the operands are float32
and the result is rounded at once, computing in float32 fills twice as many vector lanes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from npgrad.compiler.native.program import LOADS, Instruction

# These give the same bits in float32 as in float64 followed by rounding.
_CORRECTLY_ROUNDED = frozenset(
    "np.add np.subtract np.multiply np.divide np.sqrt np.square np.negative np.absolute "
    "np.maximum np.minimum share".split()
)


def is_single(x: Instruction) -> bool:
    """Return whether an instruction's value is exactly a float32, whatever its operands are."""
    if x.op == "constant":
        with np.errstate(all="ignore"):
            return x.type == "f" and (float(np.float32(x.data)) == x.data or x.data != x.data)
    return x.op == "to_single" or (x.op in LOADS and x.data.dtype.char in "fF")


def computed_in_single(body: Sequence[Instruction], same_bits: bool) -> set[Instruction]:
    """Return the instructions that can take and give their floats as float32.

    With ``same_bits``, include only those whose results do not change as a consequence.
    """
    found = {x for x in body if is_single(x)}
    if not found:
        return found
    users = defaultdict(list)
    for x in body:
        for arg in x.args:
            users[arg].append(x)
    for x in body:
        floats = [arg for arg in x.args if arg.type == "f"]
        if not floats or not all(arg in found or is_single(arg) for arg in floats):
            continue
        if x.op == "select" or (x.op == "apply" and x.type == "b"):
            found.add(x)
        elif x.op in ("apply", "scan") and all(user.op == "to_single" for user in users[x]):
            if x.op == "scan" or not same_bits or x.data.primitive.name in _CORRECTLY_ROUNDED:
                found.add(x)
    return found

"""Marks derivatives as used or unused by the sign of zero, so that they need no separate mask.

An unused derivative is -0.0, the identity of addition, and a computed zero is +0.0. An unused
derivative stays unused when a rule multiplies it by inf or NaN, as in the masked pass.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.compiler.native.builder import Builder
from npgrad.compiler.native.program import Instruction
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op

UNUSED = -0.0
_UNUSED_BITS = -(2**63)


def _mark(g: Any, used: Any) -> Any:
    g = np.asarray(g)
    is_complex = g.dtype.kind == "c"
    zero = np.complex128(0) if is_complex else np.float64(0)
    return np.where(used, g + zero, -zero)[()]


def _is_used(g: Any) -> Any:
    g = np.asarray(g)
    used = (g != 0) | ~np.signbit(g.real)
    return (used | ~np.signbit(g.imag) if g.dtype.kind == "c" else used)[()]


marked = Op(
    "mark_used",
    _mark,
    lambda g, used: np.where(used, g, 0),
    None,
    structure=Elementwise(),
    label="a compiled loop",
    never_raises=True,
)
is_used = Op("is_used", _is_used, structure=Elementwise(), never_raises=True)


def conjugated(g: Any) -> Any:
    """Return the complex conjugate of a plain array as a copy, keeping its marks.

    This converts between a program's adjoints and the cotangents of the backward pass.
    """
    g = np.array(g)
    if g.dtype.kind == "c":
        np.negative(g.imag, out=g.imag, where=g.imag != 0)
    return g


def is_unused(b: Builder, g: Instruction) -> Instruction:
    return b.op("eq", b.op("bits", g), _UNUSED_BITS)


def passed_on(b: Builder, g: Instruction, term: Instruction) -> Instruction:
    """Return ``term``, which a rule has computed from ``g``, marked as unused wherever ``g`` is."""
    if term is g:
        return g
    unused = is_unused(b, g)
    if term.op == "apply" and term.data.primitive.name == "share" and term.args[0] is g:
        unused = b.op("or", unused, b.test("np.equal", term.args[1], 0.0))
    return b.op("select", unused, UNUSED, b.apply("np.add", term, 0.0))

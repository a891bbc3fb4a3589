"""Lays out groups of equations whose lengths are only known at run time.

Each varying length gets a *capacity*, an upper bound for which memory is laid out, and loops stop
early at the actual length. A capacity is a prime that divides no fixed length, so the extent of any
loop shows which varying length it is a multiple of.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.lengths import Length, broadcast_to_lengths, lengths_in
from npgrad.compiler.ir.schedule import Group
from npgrad.core.primitive import PRIMITIVES

_HEADROOM = 1.5
_SPARE_ELEMENTS = 1 << 14  # Small arrays get this much room, so they can grow without new code.


def traced_lengths(group: Group) -> dict[Var, int]:
    """Return the lengths that vary in a group, with the values that they had in the trace."""
    shapes = [x.shape for e in group.members for x in (*e.inputs, *e.outputs)]
    return {n.var: int(n) for shape in shapes for n in lengths_in(shape)}


def places_of_lengths(inputs: list[Var], used: Container[Var]) -> dict[Var, tuple[int, int | None]]:
    """Map each varying length to the input that gives it, and to the axis if that is an array."""
    places: dict[Var, tuple[int, int | None]] = {
        x: (i, None) for i, x in enumerate(inputs) if x in used
    }
    for i, x in enumerate(inputs):
        places |= {n.var: (i, axis) for axis, n in enumerate(x.shape) if isinstance(n, Length)}
    return places


def choose_capacities(group: Group, least: Mapping[Var, int]) -> dict[Var, int]:
    variables = [x for e in group.members for x in (*e.inputs, *e.outputs)]
    taken = {n for x in variables for n in x.shape if type(n) is not Length}
    capacities = {}
    for var, n in least.items():
        shapes = [x.shape for x in variables if any(m.var is var for m in lengths_in(x.shape))]
        for_each = max([math.prod(shape) // n for shape in shapes], default=1)
        numbers = itertools.count(
            max(int(n * _HEADROOM), min(_SPARE_ELEMENTS // (for_each or 1), 1000), 5)
        )
        primes = (p for p in numbers if all(p % d for d in range(2, math.isqrt(p) + 1)))
        capacities[var] = next(p for p in primes if all(other % p for other in taken))
        taken.add(capacities[var])
    return capacities


def at_capacity(group: Group, capacities: Mapping[Var, int]) -> Group:
    """Return a copy of a group with capacities in place of its varying lengths.

    Its inputs and outputs keep their order.
    """
    copies: dict[Var, Var] = {}

    def fixed(x: Var) -> Var:
        if x.value is None and x not in copies:
            copies[x] = x.fresh()
            copies[x].shape = tuple(
                [capacities[n.var] if isinstance(n, Length) else n for n in x.shape]
            )
        return copies.get(x, x)

    members = []
    for e in group.members:
        op, inputs = (
            (PRIMITIVES["np.broadcast_to"], e.inputs[:1])
            if e.op is broadcast_to_lengths
            else (e.op, e.inputs)
        )
        members.append(
            Equation(op, tuple(map(fixed, inputs)), e.options, tuple(map(fixed, e.outputs)))
        )
    return Group(members, list(map(fixed, group.inputs)), list(map(fixed, group.outputs)))

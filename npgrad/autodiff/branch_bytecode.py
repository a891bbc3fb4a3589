"""What the bytecode around a test says about the branch that it decides."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import Any


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _block_end(code: CodeType, start: int, *more: str) -> Any:
    """Return the first instruction from ``start`` on that jumps, returns or raises."""
    words = ("JUMP", "RETURN", "RAISE", "FOR_ITER", *more)
    later = (i for i in _instructions(code) if i.offset >= start)
    return next(i for i in later if any(word in i.opname for word in words))


def _targets(code: CodeType, offset: int) -> dict[bool, int] | None:
    """Return where the code continues for each outcome of a test, or ``None`` if that is stored."""
    jump = _block_end(code, offset + 1, "STORE")
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    following = next(
        i for i in _instructions(code) if i.offset > jump.offset and i.opname != "NOT_TAKEN"
    )
    jumps_if = jump.opname.endswith("TRUE")
    return {jumps_if: jump.argval, not jumps_if: following.offset}


@lru_cache(maxsize=256)
def only_checks(code: CodeType, offset: int) -> bool:
    """Return whether a test is an assertion: one of its branches raises, and computes nothing."""
    ways = _targets(code, offset) or {}
    return any(leads_to_raise(code, target) for target in ways.values())


def leads_to_raise(code: CodeType, offset: int) -> bool:
    """Return whether the code at this offset goes on to a ``raise`` without any branch."""
    return bool(_block_end(code, offset).opname == "RAISE_VARARGS")


@lru_cache(maxsize=256)
def lead_to_the_same(code: CodeType, first: tuple[int, bool], second: tuple[int, bool]) -> bool:
    """Return whether two tests jump to one place on these outcomes, as in ``a and b``."""
    one, other = _targets(code, first[0]), _targets(code, second[0])
    if one is None or other is None or first[0] >= second[0]:
        return False
    return one[first[1]] == other[second[1]]

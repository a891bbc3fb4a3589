"""Constants and helpers that the hooks share.

A hook gets the operands of one instruction and returns the operands to use, in reverse order. Where
the instruction cannot do the work itself, the hook does it and returns a ``Done`` as the operand.
"""

from __future__ import annotations

import random
from collections import deque
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from npgrad import array as _array  # noqa: F401 - fills CLASSES
from npgrad.capture.context import context
from npgrad.capture.shadow_buffers import INERT
from npgrad.core.values import CLASSES, SCALAR_TYPES

NUMERIC = frozenset({*SCALAR_TYPES, *CLASSES.values()})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset, deque, str, bytes, range})
BUILT_IN = NUMERIC | CONTAINERS | INERT | {ModuleType, FunctionType, GeneratorType}
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip


class Done:
    """An operand on which any operation gives the result that a hook has already computed."""

    __slots__ = ("result",)

    def __init__(self, result: Any = None) -> None:
        object.__setattr__(self, "result", result)

    def _give(self, *ignored: Any) -> Any:
        return object.__getattribute__(self, "result")

    __getattribute__ = __setattr__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = _give
    __neg__ = __pos__ = __invert__ = _give


for _name in SYMBOLS:
    setattr(Done, f"__{_name}__", vars(Done)["_give"])


def hand_over(*objects: Any) -> None:
    """Tell the trace, if there is one, that code without hooks is about to read these objects."""
    if context.trace is not None:
        context.trace.observer.hands_over(*objects)


def use(obj: Any) -> None:
    """Tell the trace, if there is one, that an object is about to be iterated, indexed or sized."""
    if context.trace is not None:
        context.trace.observer.uses(obj)


def before_write(array: Any) -> None:
    if context.capture is not None:
        context.capture.before_write(array)

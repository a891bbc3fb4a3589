"""The result of a trace: a graph, and how a call maps onto its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.tracing.closed_over_parameters import ClosedOverParameters
from npgrad.core.pytree import Tree
from npgrad.core.tape import Leaf
from npgrad.core.values import Value

ClosedOverInput = np.ndarray[Any, Any] | Value | ClosedOverParameters


@dataclass(frozen=True, eq=False)
class Recording:
    """One call of a function, ready to be replayed.

    The inputs of the graph are the arrays and floats among the arguments, then the
    ``closed_over_inputs``. Its outputs are the arrays and numbers of the result, then the new
    contents of the ``written`` inputs, then the new ``gradients``.
    """

    graph: Graph
    tree: Tree | None  # The structure of the result.
    fixed: dict[int, Any]  # The leaves of the result that are the same on every replay.
    wrapped: list[bool]  # For each leaf, whether it is an ``Array``.
    takes_arrays: bool  # Whether any input is an ``Array``.
    written: dict[int, int]  # Maps the position of each written input to that of its output.
    # Each leaf whose ``.grad`` was set, with the position of its output, or ``None`` if it was
    # cleared.
    gradients: list[tuple[Leaf, int | None]]
    closed_over_inputs: list[ClosedOverInput]
    # Each ``(i, array, is_same)`` requires that ``(inputs[i] is array) == is_same``.
    identities: list[tuple[int, Any, bool]]
    # Maps each leaf that is the same object as an input or an earlier leaf to its position in
    # ``[*inputs, *leaves]``.
    same_objects: dict[int, int] = field(default_factory=dict)
    differentiated: tuple[bool, ...] = ()  # Inside a transform: whether each input is tracked.

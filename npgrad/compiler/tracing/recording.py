"""What a trace leaves: a graph, and how a call maps onto its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Graph
from npgrad.compiler.tracing.closed_over_parameters import ClosedOverParameters
from npgrad.core.pytree import Tree
from npgrad.core.tape import Leaf
from npgrad.core.values import Value

OutsideInput = np.ndarray[Any, Any] | Value | ClosedOverParameters


@dataclass(frozen=True, eq=False)
class Recording:
    """One call of a function, ready to be replayed.

    The inputs of the graph are the arrays and floats among the arguments, then the
    ``outside_inputs``. Its outputs are the arrays and numbers of the result, then the new contents
    of the ``written`` inputs, then the new ``gradients``.
    """

    graph: Graph
    tree: Tree | None  # Of the result.
    fixed: dict[int, Any]  # The leaves of the result that are the same on every replay.
    wrapped: list[bool]  # For each leaf, whether it is an ``Array``.
    takes_arrays: bool  # Whether any input is an ``Array``.
    written: dict[int, int]  # For each input that was written to: its output.
    gradients: list[tuple[Leaf, int | None]]  # The same for each new ``.grad``.
    outside_inputs: list[OutsideInput]
    identities: list[tuple[int, Any, bool]]  # Whether input i has to be a certain array or not.
    # For a leaf that is the same object as an input or an earlier leaf: its position among those.
    same_objects: dict[int, int] = field(default_factory=dict)
    differentiated: tuple[bool, ...] = ()  # For each input of a trace inside a transform.

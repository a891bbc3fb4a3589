"""Compiles the backward pass of a tape on large arrays, once tapes of the same shape recur.

The *shape* of a tape is its operations and the types of their values. A backward pass runs only
rules, and reads only what the tape has saved. So its graph is valid for every tape of that shape,
and no globals or attributes have to be guarded.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from heapq import heappop, heappush
from math import prod
from typing import Any

import numpy as np

from npgrad.autodiff import backward
from npgrad.autodiff.backward import Seed, Sweep, sum_is_finite
from npgrad.compiler.fusion.products import wakes_blas_threads
from npgrad.compiler.fusion.support import can_lower
from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.ir.graph import Equation
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.passes.simplify import simplify
from npgrad.compiler.runtime.executable import Executable
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import forks
from npgrad.core.context import OutermostCall, context
from npgrad.core.region import SLOT
from npgrad.core.tape import Node, output
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES, wrap
from npgrad.core.work import CALLS_PER_NODE, work_of

COMPILE_WORK = 12_000  # The total work of a shape's passes before it is compiled; see ``work.py``.
# A long tape takes longer to compile, so it waits for this much work per node.
COMPILE_WORK_PER_NODE = 400
MIN_PASSES = 3
MIN_MEAN_SIZE = 256  # Elements per node. Below this, building the key costs more than code saves.
MAX_NODES = 1000
MAX_SHAPES, MAX_COMPILED = 32, 4  # Few are compiled, since each keeps memory for its temporaries.
_FIRST_NODES = 16  # This many nodes may be small, since a loss often ends with scalar operations.
_MAX_FAILURES = 3
_PLAIN = {int, bool, str, type(None), type(...), np.ufunc, type(SLOT)}


class _Unsuitable(Exception):
    """The tape is small, or it holds something other than rules and host data."""


@dataclass
class _ShapeRecord:
    passes: int = 0
    failures: int = 0  # The number of consecutive failures.
    code: Executable | None = None
    reached: Sequence[int] = ()  # The positions of the nodes whose cotangents the code gives.


def _options_key(x: Any) -> Any:
    kind = type(x)
    if kind is dict:
        return *x, *[y if type(y) is int else _options_key(y) for y in x.values()]
    if kind in _PLAIN:
        return kind, x
    if isinstance(x, tuple | list):
        return kind, *[y if type(y) is int else _options_key(y) for y in x]
    if isinstance(x, np.dtype):
        return kind, x
    if kind is slice:
        return kind, x.start, x.stop, x.step
    if kind in SCALAR_TYPES:
        return repr(x)
    raise _Unsuitable


def _is_static(node: Node, x: Any) -> bool:
    """Return whether a saved value is part of the tape's shape, and not an input of the code.

    A Python number in a power is, since the rules of a power depend on its exponent.
    """
    is_power = node.op is not None and node.op.ufunc is np.power
    return x is None or type(x) in (int, bool) or (is_power and type(x) in PYTHON_NUMBERS)


def _lowers(equation: Equation) -> bool:
    """Return whether to generate code for an equation.

    Large products are left to BLAS, whose threads the forward pass has already started.
    """
    return can_lower(equation) and not wakes_blas_threads(equation)


class _Tape:
    """The nodes that some seeds depend on, newest first, and the data that their rules read."""

    def __init__(self, seeds: Sequence[Seed]) -> None:
        self.seeds, self.nodes, self.elements = seeds, list[Node](), 0
        self.data: list[Any] = []
        self._positions: dict[int, int] = {}
        found = {seed.node.order: seed.node for seed in seeds}
        heap = sorted(found)
        while heap:
            self.nodes.append(node := found[heappop(heap)])
            self.elements += prod(node.shape)
            if len(self.nodes) > min(_FIRST_NODES + self.elements // MIN_MEAN_SIZE, MAX_NODES):
                raise _Unsuitable
            for parent in node.parents:
                if parent is not None and parent.order not in found:
                    found[parent.order] = parent
                    heappush(heap, parent.order)
        if self.elements < MIN_MEAN_SIZE * len(self.nodes):
            raise _Unsuitable
        self._numbers: dict[Node | None, int] = {node: i for i, node in enumerate(self.nodes)}
        starts = [(self._numbers[seed.node], self._data_key(seed.g)) for seed in seeds]
        self.shape = (*starts, *map(self._node_key, self.nodes))

    def _data_key(self, x: Any) -> Any:
        if (position := self._positions.get(id(x))) is not None:
            return position
        self._positions[id(x)] = len(self.data)
        self.data.append(x)
        if type(x) is np.ndarray and x.dtype.kind in "fibcu":
            return x.shape, x.strides, x.dtype
        if type(x) not in SCALAR_TYPES:
            raise _Unsuitable
        return type(x)

    def _node_key(self, node: Node) -> Hashable:
        op = node.op
        if op is None:
            return node.shape, node.dtype
        if node.saved is None or op.impure or (op.pull and not (op.indexed or op is output)):
            raise _Unsuitable
        saved = [
            x if x is None else repr(x) if _is_static(node, x) else self._data_key(x)
            for x in node.saved
        ]
        options = _options_key(node.options) if node.options else None
        return (
            op.name,
            node.shape,
            node.dtype,
            options,
            *map(self._numbers.get, node.parents),
            *saved,
        )

    def compile(self, record: _ShapeRecord) -> None:
        """Trace the pass over copies of the nodes, whose saved values are the inputs."""
        trace, state, before = Trace(), vars(context), context.save()
        try:
            context.trace, context.capture, context.outermost = trace, None, OutermostCall(())
            context.transforms += 1
            inputs = [wrap(x, (trace.new_input(x),)) for x in self.data]
            clones = {node: copy(node) for node in self.nodes}
            for node, clone in clones.items():
                clone.parents = [parent and clones[parent] for parent in node.parents]
                clone.saved = [
                    x if _is_static(node, x) else inputs[self._positions[id(x)]] for x in node.saved
                ]
            sweep = Sweep()
            for seed in self.seeds:
                sweep.send(clones[seed.node], inputs[self._positions[id(seed.g)]])
            reached = sweep.run()
            if sum_is_finite(list(reached.values())) and trace.reusable and not trace.obstacle:
                numbers = {clone: i for i, clone in enumerate(clones.values())}
                record.reached = [numbers[clone] for clone in reached]
                graph = trace.graph(list(map(trace.var_of, reached.values())))
                record.code = Executable(simplify(graph), native=True, lowers=_lowers)
        except CompilerFault:
            raise
        except Exception as error:  # If a rule raised this, the ordinary pass will raise it again.
            raise GuardFailed from error
        finally:
            state.update(before)  # Not by a Python function, which Ctrl-C could interrupt.
            trace.release()


_records: OrderedDict[Hashable, _ShapeRecord] = OrderedDict()
_lock = forks.lock()


def _record_of(shape: Hashable) -> _ShapeRecord:
    with _lock:
        record = _records.setdefault(shape, _ShapeRecord())
        _records.move_to_end(shape)
        if len(_records) > MAX_SHAPES:
            _records.popitem(last=False)[1].code = None
    return record


def _limit_compiled() -> None:
    """Keep code for ``MAX_COMPILED`` shapes. Older shapes lose theirs, and are not recompiled."""
    with _lock:
        compiled = [x for x in _records.values() if x.code]
        for record in compiled[:-MAX_COMPILED]:
            record.code, record.failures = None, _MAX_FAILURES


def run_compiled(seeds: Sequence[Seed], visited: list[Node] | None) -> dict[Node, Any] | None:
    """Return the cotangents of the inputs, all finite, or ``None`` to run the ordinary pass."""
    if not context.compiles_loops or context.trace is not None or context.listener is not None:
        return None
    try:
        tape = _Tape(seeds)
    except _Unsuitable:
        return None
    record, work = (
        _record_of(tape.shape),
        CALLS_PER_NODE * work_of(len(tape.nodes), tape.elements),
    )
    record.passes += 1
    if record.failures >= _MAX_FAILURES:
        return None
    try:
        if record.code is None:
            due = max(COMPILE_WORK, COMPILE_WORK_PER_NODE * len(tape.nodes))
            if record.passes < MIN_PASSES or record.passes * work < due:
                return None
            tape.compile(record)
            _limit_compiled()
        code = record.code
        if code is None:
            raise GuardFailed
        results = code(*tape.data)
    except GuardFailed:
        record.failures += 1
        record.code = record.code if record.failures < _MAX_FAILURES else None
        return None
    except CompilerFault as fault:
        record.code, record.failures = None, _MAX_FAILURES
        warn_of(fault)
        return None
    record.failures = 0
    context.counts.work += work
    if visited is not None:
        visited += [node for node in tape.nodes if node.op is not None]
    return {tape.nodes[i]: g for i, g in zip(record.reached, results, strict=True)}


backward.shortcuts.append(run_compiled)

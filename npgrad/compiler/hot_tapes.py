"""Compiles the backward pass of a tape on large arrays, once tapes of its shape keep coming.

A backward pass runs only rules, and reads only what the tape has saved. So its graph holds for
every tape with the same operations and types, and nothing outside has to be watched.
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
COMPILE_WORK_PER_NODE = 400  # The same for a long tape, which takes longer to compile.
MIN_PASSES = 3
MIN_MEAN_SIZE = 256  # Elements per node. Below this, the key costs more than the code saves.
MAX_NODES = 1000
MAX_SHAPES, MAX_COMPILED = 32, 4  # The code keeps the memory for its temporaries.
_FIRST_NODES = 16  # A loss often ends with some operations on single numbers.
_MAX_FAILURES = 3
_PLAIN = {int, bool, str, type(None), type(...), np.ufunc, type(SLOT)}


class _Unsuitable(Exception):
    """The tape is small, or it holds something other than rules and host data."""


@dataclass
class _Account:
    passes: int = 0
    failures: int = 0  # In a row.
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
    """Whether a saved value is part of the shape. The rules of a power depend on its exponent."""
    is_power = node.op is not None and node.op.ufunc is np.power
    return x is None or type(x) in (int, bool) or (is_power and type(x) in PYTHON_NUMBERS)


def _lowers(equation: Equation) -> bool:
    """Large products stay with BLAS, whose threads the forward pass has already started."""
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

    def compile(self, account: _Account) -> None:
        """Trace the pass over copies of the nodes, whose saved values are the inputs."""
        trace, state, before = Trace(), vars(context), context.save()
        try:
            context.trace, context.capture, context.outermost = trace, None, OutermostCall(())
            context.transforms += 1
            inputs = [wrap(x, (trace.new_input(x),)) for x in self.data]
            twins = {node: copy(node) for node in self.nodes}
            for node, twin in twins.items():
                twin.parents = [parent and twins[parent] for parent in node.parents]
                twin.saved = [
                    x if _is_static(node, x) else inputs[self._positions[id(x)]] for x in node.saved
                ]
            sweep = Sweep()
            for seed in self.seeds:
                sweep.send(twins[seed.node], inputs[self._positions[id(seed.g)]])
            reached = sweep.run()
            if sum_is_finite(list(reached.values())) and trace.reusable and not trace.obstacle:
                numbers = {twin: i for i, twin in enumerate(twins.values())}
                account.reached = [numbers[twin] for twin in reached]
                graph = trace.graph(list(map(trace.var_of, reached.values())))
                account.code = Executable(simplify(graph), native=True, lowers=_lowers)
        except CompilerFault:
            raise
        except Exception as error:  # The ordinary pass will raise it again if a rule means it.
            raise GuardFailed from error
        finally:
            state.update(before)  # Not a Python call, in which Ctrl-C could land.
            trace.release()


_accounts: OrderedDict[Hashable, _Account] = OrderedDict()
_lock = forks.lock()


def _account_of(shape: Hashable) -> _Account:
    with _lock:
        account = _accounts.setdefault(shape, _Account())
        _accounts.move_to_end(shape)
        if len(_accounts) > MAX_SHAPES:
            _accounts.popitem(last=False)[1].code = None
    return account


def _limit_compiled() -> None:
    """Past ``MAX_COMPILED``, the least recently used shape loses its code for good."""
    with _lock:
        compiled = [x for x in _accounts.values() if x.code]
        for account in compiled[:-MAX_COMPILED]:
            account.code, account.failures = None, _MAX_FAILURES


def run_compiled(seeds: Sequence[Seed], visited: list[Node] | None) -> dict[Node, Any] | None:
    """The finite cotangents of the inputs, or ``None`` if the ordinary pass has to run."""
    if not context.compiles_loops or context.trace is not None or context.listener is not None:
        return None
    try:
        tape = _Tape(seeds)
    except _Unsuitable:
        return None
    account, work = (
        _account_of(tape.shape),
        CALLS_PER_NODE * work_of(len(tape.nodes), tape.elements),
    )
    account.passes += 1
    if account.failures >= _MAX_FAILURES:
        return None
    try:
        if account.code is None:
            due = max(COMPILE_WORK, COMPILE_WORK_PER_NODE * len(tape.nodes))
            if account.passes < MIN_PASSES or account.passes * work < due:
                return None
            tape.compile(account)
            _limit_compiled()
        code = account.code
        if code is None:
            raise GuardFailed
        results = code(*tape.data)
    except GuardFailed:
        account.failures += 1
        account.code = account.code if account.failures < _MAX_FAILURES else None
        return None
    except CompilerFault as fault:
        account.code, account.failures = None, _MAX_FAILURES
        warn_of(fault)
        return None
    account.failures = 0
    context.counts.work += work
    if visited is not None:
        visited += [node for node in tape.nodes if node.op is not None]
    return {tape.nodes[i]: g for i, g in zip(account.reached, results, strict=True)}


backward.shortcuts.append(run_compiled)

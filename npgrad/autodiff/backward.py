"""The backward pass. It runs without masks first, and with them only if that gave inf or NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff import blockwise
from npgrad.autodiff.cotangents import fit
from npgrad.autodiff.masked_pass import Masked, all_finite
from npgrad.batching.directions import stack_of
from npgrad.core import gc_pause
from npgrad.core.allocator import keep_freed_memory
from npgrad.core.context import context
from npgrad.core.primitive import Primitive
from npgrad.core.region import Region
from npgrad.core.summation import MAX_TERMS, wide
from npgrad.core.tape import ON_DOUBLES, Node
from npgrad.core.values import Duck, on_host, raw, wrap
from npgrad.core.work import CALLS_PER_NODE, work_of
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import GradientWarning, Site, describe_operation, runs_rules, warn
from npgrad.memory.region_primitives import add, mutate, private_buffer

ndarray, float64 = np.ndarray, np.float64
_DOUBLE = np.dtype(np.float64)


class Seed(NamedTuple):
    """A cotangent to start from. If ``sparse``, its zeros mark elements that are not used."""

    node: Node
    g: Any
    sparse: bool = False


# Faster ways to run a pass, which the compiler adds. Each returns what an ordinary pass would if
# that is finite, and otherwise ``None``.
shortcuts: list[Callable[[Sequence[Seed], list[Node] | None], dict[Node, Any] | None]] = []


class Sweep:
    """One walk over the nodes that the seeds depend on, newest first."""

    is_plain = True

    def __init__(self) -> None:
        self.heap: list[int] = []
        # Each entry is [node, cotangent, whether the cotangent may be overwritten].
        self.pending: dict[int, list[Any]] = {}
        self.reached: dict[Node, Any] = {}
        self.visited: list[Node] | None = None
        # For float32 and float16: how many terms an entry holds, and the sum of the earlier terms.
        self._terms: dict[Node, int] = {}
        self._carried: dict[Node, Any] = {}

    def send(self, node: Node, g: Any, owned: bool = False) -> None:
        """Add a contribution to a node's cotangent."""
        dtype = node.dtype
        if g.shape != node.shape or (g.dtype is not dtype and g.dtype != dtype):
            g = fit(g, node.shape, dtype)
            owned = type(g) is ndarray and g.base is None
        entry = self.pending.get(node.order)
        if entry is None:
            self.pending[node.order] = [node, g, owned]
            heappush(self.heap, node.order)
        elif (total := entry[1]) is None or (
            dtype is not _DOUBLE and dtype.char in MAX_TERMS and self._carry(entry)
        ):
            entry[1], entry[2] = g, owned
        elif type(g) is not ndarray or type(total) is not ndarray or not (entry[2] or owned):
            entry[1], entry[2] = total + g, bool(node.shape)
        elif entry[2]:
            total += g
        else:
            g += total
            entry[1], entry[2] = g, True

    def _carry(self, entry: list[Any], at_least: int = 0) -> bool:
        """Count a term, and return whether the entry was emptied into a float64 sum.

        That happens before rounding errors add up. See ``core/summation.py``.
        """
        node = entry[0]
        terms = self._terms[node] = self._terms.get(node, 1) + 1
        if terms <= MAX_TERMS[node.dtype.char] or terms <= at_least:
            return False
        total = entry[1].astype(wide(node.dtype))
        self._carried[node] = self._carried[node] + total if node in self._carried else total
        self._terms[node], entry[1] = 1, None
        return True

    def take_owned(self, node: Node) -> Any:
        """Remove and return a node's cotangent so far, if it is an ndarray that may be changed."""
        entry = self.pending.get(node.order)
        if entry is None or not entry[2] or type(entry[1]) is not ndarray:
            return None
        if node.dtype.char in MAX_TERMS and self._carry(entry):
            return None
        g, entry[1] = entry[1], None
        return g

    def _entry(self, node: Node) -> list[Any]:
        entry = self.pending.get(node.order)
        if entry is None:
            entry = self.pending[node.order] = [node, None, True]
            heappush(self.heap, node.order)
        return entry

    def send_to_region(self, node: Node, g: Any, indices: Sequence[Any], region: Region) -> None:
        """Add a contribution to part of a node's cotangent, at the cost of that part."""
        entry = self._entry(node)
        if node.dtype.char in MAX_TERMS:
            region = region._replace(wide=True) if indices else region
            if entry[1] is not None:  # Carrying costs the whole array, so a large one waits longer.
                self._carry(entry, at_least=math.prod(node.shape) // 256)
        if entry[1] is None:
            buffer = _zeros(node, g)
        else:
            buffer = entry[1] if entry[2] else private_buffer(entry[1])
        entry[1], entry[2] = mutate(add, buffer, g, indices, region), True

    def send_part(self, node: Node, index: int, count: int, g: Any) -> None:
        """Supply the cotangent of one result of an operation that has several."""
        entry = self._entry(node)
        parts = entry[1] = entry[1] or [None] * count
        parts[index] = g if parts[index] is None else parts[index] + g

    def run(self) -> dict[Node, Any]:
        """Propagate what was sent, and return the cotangents of the inputs that it reached."""
        heap, pending, visited, step = self.heap, self.pending, self.visited, self.step
        carried, steps, elements = self._carried, 0, 0
        on_doubles = ON_DOUBLES if type(self) is Sweep else None
        while heap:
            node, g, owned = pending.pop(heappop(heap))
            if carried and node in carried:
                g, owned = (carried.pop(node) + g).astype(node.dtype), bool(node.shape)
            if node.op is None:
                self.reached[node] = g if owned or not node.shape else private_buffer(g)
                continue
            if node.saved is None:
                raise RuntimeError(
                    "backward() has already run through this computation and freed its saved "
                    "values. Pass retain_graph=True to the first call, or compute it again."
                )
            if visited is not None:
                visited.append(node)
            steps += 1
            if node.options is on_doubles and type(g) is float64:
                self._step_on_doubles(node, g)
                continue
            if type(g) is ndarray:
                elements += g.size
            try:
                step(node, g, owned)
            except Exception as error:
                _note_operation(error, node)
                raise
        context.counts.work += CALLS_PER_NODE * work_of(steps, elements)
        return self.reached

    @runs_rules
    def step(self, node: Node, g: Any, owned: bool) -> None:
        """Pass one node's cotangent on to its parents."""
        op = node.op
        assert op is not None
        if op.pull is not None:
            op.pull(self, node, g, owned)
        elif op.joint is not None or op.multiple or op.starred:
            self._step_in_general(op, node, tuple(g) if op.multiple else g)
        elif type(g) is not ndarray:
            slot = 0
            for parent in node.parents:
                if parent is not None:
                    self.send(parent, op.rules[slot].call(g, node, slot))  # type: ignore[union-attr]
                slot += 1
        elif g.size >= blockwise.MIN_ELEMENTS and blockwise.applies(op, node, g):
            blockwise.pull(self, op, node, g, owned)
        else:
            # A rule is linear in ``g``, so an array that it returns is new, or ``g`` or a view.
            aliases: tuple[tuple[Node, Any], ...] = ()
            slot = 0
            for parent in node.parents:
                if parent is not None:
                    part = op.rules[slot].call(g, node, slot)  # type: ignore[union-attr]
                    if type(part) is not ndarray:
                        self.send(parent, part)
                        owned = False
                    elif part is not g and part.base is None:
                        self.send(parent, part, True)
                    elif owned and part.shape == parent.shape:
                        aliases += ((parent, part),)
                    else:
                        self.send(parent, part)  # Nothing will overwrite it, or it is summed.
                slot += 1
            for parent, part in aliases:
                self.send(parent, part, owned and part is g and len(aliases) == 1)

    def _step_on_doubles(self, node: Any, g: Any) -> None:
        """Do the work of ``step`` and ``send`` for float64 scalars, which need fewer checks."""
        pending, rules, slot = self.pending, node.op.rules, 0
        for parent in node.parents:
            if parent is not None:
                part = rules[slot].call(g, node, slot)
                if parent.dtype is not _DOUBLE:
                    self.send(parent, part)
                elif (entry := pending.get(parent.order)) is None:
                    pending[parent.order] = [parent, part, False]
                    heappush(self.heap, parent.order)
                else:
                    entry[1], entry[2] = entry[1] + part, False
            slot = 1

    def _step_in_general(self, op: Primitive, node: Node, g: Any) -> None:
        if op.joint is not None:
            for parent, part in zip(node.parents, op.joint.call(g, node, 0), strict=True):
                if parent is not None and part is not None:
                    self.send(parent, part)
        else:
            for slot, parent in enumerate(node.parents):
                if parent is not None:
                    self.send(parent, op.rule(slot).call(g, node, slot))


def _note_operation(error: Exception, node: Node) -> None:
    """Add the user's line to an error from a rule, whose traceback does not pass through it."""
    if node.op and node.site and not hasattr(error, "__notes__"):
        operation = describe_operation(node.op.label, node.site)
        with suppress(AttributeError):  # A frozen exception takes no note.
            error.add_note(f"This happened while npgrad computed the derivative of {operation}.")


def _zeros(node: Node, like: Any) -> Any:
    if isinstance(like, (ndarray, np.generic)):
        return np.zeros(node.shape, node.dtype)
    return np.zeros_like(like, node.dtype, "C", shape=node.shape)


class MaskedSweep(Sweep):
    """A sweep with masked cotangents, which also finds the operations to warn about."""

    is_plain = False

    def __init__(self) -> None:
        super().__init__()
        self.caveats: list[str] = []  # Filled by ``masked_pass.warn_if_used``.
        self.warnings: dict[str, None] = {}
        self.culprit: tuple[Primitive, Site | None] | None = None
        self._current: Node | None = None

    def seed(self, seed: Seed) -> None:
        used = seed.g != 0 if seed.sparse else np.ones_like(seed.g, bool)
        self.send(seed.node, Masked(seed.g, used, self.caveats))

    def send(self, node: Node, g: Any, owned: bool = False) -> None:
        if not isinstance(g, Masked):
            g = Masked(g, np.ones_like(g, bool), self.caveats)
        current = self._current
        if self.culprit is None and current is not None and (op := current.op):
            if not (op.linear or op.pull or np.isfinite(on_host(stack_of(g.value))).all()):
                self.culprit = op, current.site
        super().send(node, g, owned)

    def step(self, node: Node, g: Any, owned: bool) -> None:
        self._current = node
        super().step(node, g, owned)
        while self.caveats:
            assert node.op is not None
            self.warnings[caveat_message(node.op, node.site, self.caveats.pop())] = None


def caveat_message(op: Primitive, site: Site | None, caveat: str) -> str:
    """Word the warning about one operation. ``caveat`` is the rest of the sentence."""
    operation = describe_operation(op.label, site)
    return f"the derivative of {operation}{',' * operation.endswith('`')} {caveat}"


def not_finite_message(culprit: tuple[Primitive, Site | None] | None) -> str:
    """Word the warning about a derivative that is inf or NaN."""
    source = ""
    if culprit:
        source = f"; it first became so in {describe_operation(culprit[0].label, culprit[1])}"
    return (
        f"the derivative is inf or NaN{source}. Check that the values there are finite "
        "and strictly inside the function's domain, or leave those elements out with a mask or "
        "np.where."
    )


@gc_pause.paused
def backpropagate(
    seeds: Sequence[Seed], *, visited: list[Node] | None = None, symbolic: bool = False
) -> dict[Node, Any]:
    """Return the cotangents of all inputs that the seeds depend on. Each owns its memory.

    The nodes that the pass goes through are appended to ``visited``, so that the caller can release
    them. If ``symbolic``, the seeds are dummies, so a result that is not finite gives no warning.
    """
    keep_freed_memory()
    with np.errstate(all="ignore"):
        for shortcut in shortcuts:
            if (reached := shortcut(seeds, visited)) is not None:
                return reached
        sweep = Sweep()
        sweep.visited = visited
        for seed in seeds:
            sweep.send(seed.node, seed.g)
        reached = sweep.run()
        if sum_is_finite(list(reached.values())):
            return reached
        context.counts.masked_passes += 1
        masked = MaskedSweep()
        for seed in seeds:
            masked.seed(seed)
        reached = {node: g.value for node, g in masked.run().items()}
        messages = list(masked.warnings)
        if not symbolic and not all(map(all_finite, reached.values())):
            messages.append(not_finite_message(masked.culprit))
    for message in messages:
        if context.trace is not None:
            context.trace.discard()
        warn(message, GradientWarning)
    return reached


def sum_is_finite(cotangents: list[Any]) -> bool:
    """Return whether all cotangents are finite, by testing their sum on each device.

    A sum needs no temporary array. If the sum itself overflows, that only costs a masked pass.
    """
    totals: dict[Any, Any] = {}
    for g in map(stack_of, cotangents):
        device: Device
        if type(g) is ndarray:
            device, part = CPU, np.add.reduce(g, None)
        else:
            device = device_of(raw(g))
            if isinstance(g, Duck) and context.trace is None:
                g = raw(g) if device is CPU else wrap(raw(g))
            part = g.sum() if getattr(g, "ndim", 0) else g
        totals[device] = totals[device] + part if device in totals else part
    return all([_is_finite(total) for total in totals.values()])


def _is_finite(total: Any) -> Any:
    return math.isfinite(total) if type(total) is np.float64 else np.isfinite(total)

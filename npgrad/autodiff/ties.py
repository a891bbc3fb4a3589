"""Ties: branches that exactly equal values decide, as in ``if lam == 0``.

The gradient is that of the branch that the code took. If the two values have the same derivative,
they stay equal nearby, and the gradient is right. If not, no neighbouring point takes that branch,
and the gradient need not be that of the function. A backward pass from the two values tells which
is the case.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Container, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import Sweep
from npgrad.autodiff.branch_bytecode import only_checks
from npgrad.autodiff.cotangents import beside, zeros_for
from npgrad.autodiff.tangent_level import TangentLevel
from npgrad.core.context import context
from npgrad.core.levels import Tracker
from npgrad.core.tape import Node, Tape, node_on, recording
from npgrad.errors import GradientWarning, NonDifferentiableError, Site, describe_site, warn


class Kind(Enum):
    EQUAL = auto()
    ZERO = auto()  # Equal to 0, where a square or a norm has derivative 0 but still changes.
    LEAST = auto()  # ``x > 0`` at 0. That is a kink, unless x is such a square or norm.
    ONE = auto()  # Equal to 1, as a saturated sigmoid is, which still has a tiny derivative.
    TOLERANCE = auto()  # ``norm(w) < 1e-12`` at 0. That is a tie if its function then ignores w.
    NOT_FINITE = auto()  # Found to be NaN or inf. That is a tie if it came from dividing by 0.


class Tie(NamedTuple):
    kind: Kind
    left: tuple[Tracker, ...]
    right: tuple[Tracker, ...]
    where: Any  # Which elements are equal.
    site: Site  # The user's line.
    branch: Site  # The comparison itself, which may be in a library.
    mask: Any  # What the code got from it.
    mask_means_equal: bool
    # What the function with a test of a tolerance has returned: each array, with its nodes.
    returned: list[tuple[Any, tuple[Tracker, ...]]]


# For each function with a pole at 0: the operand that has to be 0.
_POLES: dict[Any, int] = {np.divide: 1, np.power: 0}
_POLES |= dict.fromkeys((np.reciprocal, np.log, np.log2, np.log10), 0)
_SQUARE_ROOTS = {"np.sqrt", "math.sqrt", "cmath.sqrt"}
NORMS = {"np.linalg.norm", "norm_root", "distance_root", "euclidean_distance"}
_SATURATED = 1e-12  # With a smaller derivative than this, neighbouring values round to 1 too.
_Seeds = list[tuple[Node, Any]]


def warn_of_ties(
    ties: list[Tie],
    start: int,
    level: Tape,
    results: Sequence[Any],
    counters: Container[Node] = (),
) -> None:
    """Warn of each line at which a tie since ``start`` does not hold at neighbouring points.

    The inputs in ``counters`` are taken to be fixed.
    """
    mine = [tie for tie in ties[start:] if _on(level, tie.left) or _on(level, tie.right)]
    if not mine:
        return
    others = [_without(level, tie) for tie in ties[start:]]
    ties[start:] = [tie for tie in others if _is_live(tie)]
    lines: defaultdict[tuple[Kind, Site, Site], list[Tie]] = defaultdict(list)
    for tie in mine:
        if not only_checks(*tie.branch):
            lines[tie.kind, tie.site, tie.branch].append(tie)
    with np.errstate(all="ignore"), recording(False):
        broken = [key for key, found in lines.items() if _breaks(found, level, results, counters)]
    for message in dict.fromkeys(_message(*key) for key in broken):
        if context.trace is not None:
            context.trace.discard()
        warn(message, GradientWarning)


def _on(level: Tape, nodes: Sequence[Tracker]) -> Node | None:
    return next((n for n in nodes if n.level is level and isinstance(n, Node)), None)


def _without(level: Tape, tie: Tie) -> Tie:
    left, right = (tuple(n for n in side if n.level is not level) for side in (tie.left, tie.right))
    return tie._replace(left=left, right=right)


def _is_live(tie: Tie) -> bool:
    return any(node.level.differentiates for node in tie.left + tie.right)


def _message(kind: Kind, site: Site, branch: Site) -> str:
    place = describe_site(site)
    if branch != site and not getattr(site, "caller", None):
        place += f" (inside {describe_site(branch)})"
    if kind is Kind.NOT_FINITE:
        cause = "the code replaces a NaN or an inf that comes from a value being exactly 0"
    else:
        cause = "the code takes a branch because two values are exactly equal"
    return (
        f"at {place}, {cause}. Neighbouring points take another branch, so the gradient may not "
        "be that of the function. If this is a special case of a formula, use a series near that "
        "point, or start slightly beside it. If it is a cache, clear it before differentiating. "
        "If you know that the gradient is right, wrap the compared values in npgrad.stop_gradient."
    )


def _breaks(
    ties: list[Tie], level: Tape, results: Sequence[Any], counters: Container[Node]
) -> bool:
    """Return whether the equal values of some of these ties, all of one kind, differ nearby."""
    kind, rng, seeds = ties[0].kind, np.random.default_rng(0), []
    for tie in ties:
        # The weights are random, so that the derivatives of different elements cannot cancel.
        weights = rng.uniform(1, 2, np.shape(tie.where)) * tie.where
        for sign, side in (1, tie.left), (-1, tie.right):
            if (node := _on(level, side)) is not None:
                seeds.append((node, beside(sign * weights, tie.where)))
    try:
        if kind is Kind.NOT_FINITE:
            seeds = _poles_behind(seeds)
        if kind in (Kind.LEAST, Kind.TOLERANCE) and _moved_by(seeds, counters, nudges=False):
            return False
        nudges, floor = kind not in (Kind.EQUAL, Kind.ONE), _SATURATED * (kind is Kind.ONE)
        moved = _moved_by(seeds, counters, nudges, floor)
        if kind is not Kind.TOLERANCE:
            return bool(moved)
        returned = [(y, _on(level, nodes)) for tie in ties for y, nodes in tie.returned]
        if all(tie.returned for tie in ties) and _are_ignored(moved, returned):
            return True
        return _are_ignored(moved, [(y, node_on(level, y)) for y in results])
    except NonDifferentiableError:  # The values came through something without a derivative.
        return True


def _moved_by(
    seeds: _Seeds, counters: Container[Node], nudges: bool, floor: float = 0.0
) -> dict[Node, Any]:
    """Return masks of the input elements that the seeds depend on by more than rounding error.

    With ``nudges``, a dependence through a square or a norm at 0 counts too. See ``_nudged``.
    """
    slopes = Probe(nudges, cancels=True).pull(seeds)
    if slopes and isinstance(level := seeds[0][0].level, TangentLevel) and level.has_forgotten:
        return _moved_along_direction(level, slopes, Probe(nudges, cancels=False).pull(seeds))
    slopes = {n: abs(g) for n, g in slopes.items() if n not in counters and np.any(abs(g) > floor)}
    if not slopes:
        return {}
    bounds = Probe(nudges, cancels=False).pull(seeds)
    eps = max(np.finfo(node.dtype).eps for node in (*slopes, *(node for node, _ in seeds)))
    masks = {node: g > eps**0.4 * abs(bounds[node]) for node, g in slopes.items()}
    return {node: mask for node, mask in masks.items() if np.any(mask)}


def _moved_along_direction(
    level: TangentLevel, slopes: dict[Node, Any], bounds: dict[Node, Any]
) -> dict[Node, Any]:
    """Do the work of ``_moved_by`` for a ``jvp`` that has forgotten its early operations."""
    terms = {node: level.slope_along(node, g) for node, g in slopes.items()}
    bound = sum(np.sum(abs(level.slope_along(node, g))) for node, g in bounds.items())
    eps = max(np.finfo(node.dtype).eps for node in slopes)
    if abs(sum(np.sum(term).real for term in terms.values())) <= eps**0.4 * bound:
        return {}
    return {node: term != 0 for node, term in terms.items()}


def _are_ignored(moved: dict[Node, Any], results: list[tuple[Any, Node | None]]) -> bool:
    """Return whether the results depend on none of two or more ``moved`` elements.

    Ignoring a single element is often right, so that does not count.
    """
    if sum(int(np.sum(mask)) for mask in moved.values()) < 2:
        return False
    seeds = [(node, zeros_for(y) + 1) for y, node in results if node]
    used = Probe(nudges=True, cancels=False).pull(seeds)
    return not any(np.any(mask & (used[n] != 0)) for n, mask in moved.items() if n in used)


class Probe(Sweep):
    """A backward pass that asks only whether a derivative is 0.

    Unless ``cancels``, it adds up absolute values, which bounds the rounding error.
    """

    is_plain = False

    def __init__(self, nudges: bool, cancels: bool) -> None:
        super().__init__()
        self.nudges, self.cancels = nudges, cancels

    def pull(self, seeds: _Seeds) -> dict[Node, Any]:
        for node, g in seeds:
            self.send(node, g)
        return self.run()

    def send(self, node: Node, g: Any, owned: bool = False) -> None:
        if node.saved is None:  # backward() has been through it.
            return
        g = np.where(np.isfinite(g), g if self.cancels else abs(g), 0)
        super().send(node, g if g.ndim else g[()])

    def take_owned(self, node: Node) -> Any:
        return None

    def step(self, node: Node, g: Any, owned: bool) -> None:
        op = node.op
        is_curved = op is not None and not (op.linear or op.impure or op.multiple or op.pull)
        super().step(_nudged(node) if self.nudges and is_curved and node.saved else node, g, owned)


def _nudged(node: Node) -> Node:
    """Return the node as if its operands were 1 where all of them are 0, and so off a minimum."""
    assert node.op is not None
    saved, op = list(node.saved), node.op
    slots = [i for i, parent in enumerate(node.parents) if parent is not None]
    if op.name in _SQUARE_ROOTS:
        slots = [i for i in (0, -1) if saved[i] is not None]
    if not slots or any(saved[i] is None for i in slots):
        return node
    is_norm = op.name in NORMS
    at_zero: Any = True
    for i in slots:
        at_zero = at_zero & (saved[i] == 0 if op.ufunc or is_norm else np.all(saved[i] == 0))
    if context.trace is None and not np.any(at_zero):
        return node
    for i in slots:
        saved[i] = saved[i] + at_zero
    if saved[-1] is not None and -1 not in slots:
        saved[-1] = saved[-1] + ((saved[-1] == 0) & (is_norm or at_zero))
    nudged = copy.copy(node)
    nudged.saved = saved
    return nudged


def _poles_behind(seeds: _Seeds) -> _Seeds:
    """Return the divisors, and other operands at a pole, that are 0 where the seeds come from."""
    stack: list[Node | None] = [node for node, _ in seeds]
    seen, poles = set(), {}
    while stack:
        node = stack.pop()
        if node is not None and node.op and node not in seen and _keeps_elements(node):
            seen.add(node)
            stack += node.parents
            slot = _POLES.get(node.op.ufunc)
            if slot is not None and (operand := node.parents[slot]) is not None and node.saved:
                if node.saved[slot] is not None and np.any(is_zero := node.saved[slot] == 0):
                    poles[node] = operand, is_zero
    if not poles:
        return []
    search = _PoleSearch(poles)
    search.pull(seeds)
    return search.found


def _keeps_elements(node: Node) -> bool:
    op = node.op
    return op is not None and node.saved is not None and bool(op.ufunc or op.linear)


class _PoleSearch(Probe):
    """Follows elements back through elementwise operations and moves, ignoring derivatives."""

    def __init__(self, poles: dict[Node, tuple[Node, Any]]) -> None:
        super().__init__(nudges=False, cancels=False)
        self._poles = poles
        self.found: _Seeds = []

    def step(self, node: Node, g: Any, owned: bool) -> None:
        if node in self._poles:
            operand, is_zero = self._poles[node]
            self.found.append((operand, g * is_zero))
        if _keeps_elements(node) and node.op and node.op.linear:
            super().step(node, g, owned)
        elif _keeps_elements(node):
            for parent in filter(None, node.parents):
                self.send(parent, g)

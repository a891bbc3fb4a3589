"""Finding what lies between neighbouring points at which a callback has been sampled.

A jump that moves with the parameters adds a term that no pointwise derivative shows. A short ramp
puts that term into a spike of the derivative, which error control misses unless it lands there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from npgrad.solver_support.samples import NO_FLIP, Labels
from npgrad.solver_support.switches import APART

JUMPS = (
    "misses a term: the function jumps at a place that moves with the values being "
    "differentiated, and npgrad cannot tell how. Split the interval there, or smooth the jump"
)
TOO_STEEP = (
    "is unreliable, since the function changes too fast for the solver at a place that moves with "
    "the values being differentiated. Split the interval there, or widen the transition"
)
RESOLUTION = 1e-11  # Of the interval that is searched.
BATCH = 256  # Points that one round of a search takes, unless there are too many intervals.
PATIENCE = 32  # A switch that has been crossed so often without a jump is taken to have none.
MAX_ABRUPT = 32
DOMINANT = 0.9  # The part of a change that makes one interval suspect.


class Sampled(Protocol):
    """A callback at some points."""

    def values(self) -> Any: ...

    def labels(self) -> Labels: ...


class Line(NamedTuple):
    """A callback along a path.

    Attributes:
        sample: Takes times, and for each the step that it belongs to.
        origin: The time from which the path is measured.
    """

    sample: Callable[[Any, Any], Sampled]
    origin: float

    def resolution(self, brackets: Brackets) -> Any:
        """Return how narrow each of some intervals can usefully be made."""
        low, high, _ = brackets
        scale = np.maximum(high - low, 0.1 * np.abs(high - self.origin))
        return np.maximum(RESOLUTION * scale, 16 * np.spacing(np.maximum(abs(low), abs(high))))


class Brackets(NamedTuple):
    """Intervals, each within a step."""

    low: Any
    high: Any
    steps: Any

    def where(self, mask: Any) -> Brackets:
        return Brackets(self.low[mask], self.high[mask], self.steps[mask])


class Patience:
    """Counts the harmless crossings of each switch, to stop looking for its jumps."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._jumping: set[Hashable] = set()
        self.ignored: set[Hashable] = set()

    def note(self, key: Hashable, jumps: bool) -> None:
        self._counts[key] += 1
        if jumps:
            self._jumping.add(key)
            self.ignored.discard(key)
        elif self._counts[key] >= PATIENCE and key not in self._jumping:
            self.ignored.add(key)


def _between(times: Any, flat: Any) -> Brackets:
    """The intervals between neighbouring nodes of (step, node), given by their flat positions."""
    steps, nodes = np.divmod(flat, times.shape[1] - 1)
    return Brackets(times[steps, nodes], times[steps, nodes + 1], steps)


def _neighbours(shape: tuple[int, ...]) -> tuple[Any, Any]:
    first = np.arange(shape[0] * shape[1]).reshape(shape)[:, :-1].ravel()
    return first, first + 1


def _narrowed(
    line: Line,
    brackets: Brackets,
    pick: Callable[[Any, Any, Any], Any],
    span: int,
    least_parts: int,
) -> tuple[Brackets, Any]:
    """Divide each interval again and again. Also return which have reached the resolution.

    ``pick`` takes a grid of (interval, point), its steps and its positions. For each it returns the
    first of ``span`` parts to go on with, or a negative number.
    """
    low, high, steps = brackets.low.copy(), brackets.high.copy(), brackets.steps
    widths = line.resolution(brackets)
    active = np.flatnonzero(high - low > widths)
    while active.size:
        parts = int(np.clip(BATCH // active.size - 1, least_parts, 63))
        grid = np.linspace(low[active], high[active], parts + 1, axis=1)
        chosen = pick(grid, np.repeat(steps[active], parts + 1), active)
        rows = np.flatnonzero(chosen >= 0)
        active = active[rows]
        low[active], high[active] = grid[rows, chosen[rows]], grid[rows, chosen[rows] + span]
        active = active[high[active] - low[active] > widths[active]]
    return Brackets(low, high, steps), high - low <= widths


def _widened(brackets: Brackets, widths: Any) -> Brackets:
    """Leave room on both sides, since a step may have a third value exactly at its place."""
    return Brackets(brackets.low - widths, brackets.high + widths, brackets.steps)


def first_flips(line: Line, brackets: Brackets, ignored: Any = ()) -> tuple[Brackets, Any]:
    """Close in on the first sharp flip in each interval. Also return which have one."""

    def pick(grid: Any, steps: Any, _: Any) -> Any:
        flips = (
            line.sample(grid.ravel(), steps).labels().flips(*_neighbours(grid.shape), ignored)[0]
        )
        hits = (flips != NO_FLIP).reshape(len(grid), -1)
        return np.where(hits.any(axis=1), hits.argmax(axis=1), -1)

    found, is_edge = _narrowed(line, brackets, pick, 1, 2)
    return _widened(found, line.resolution(brackets)), is_edge


def sharp_flips(times: Any, labels: Labels, ignored: Any, joins: Any = None) -> Brackets:
    """Return the intervals between nodes of (step, node) across which a sharp label differs.

    ``joins`` are steps whose last node counts as a neighbour of the first of the next one.
    """
    first = _neighbours(times.shape)[0]
    first = first if joins is None else np.append(first, (joins + 1) * times.shape[1] - 1)
    first = first[labels.flips(first, first + 1, ignored)[0] != NO_FLIP]
    return Brackets(times.flat[first], times.flat[first + 1], first // times.shape[1])


class Steep(NamedTuple):
    """Times that divide the steps around some ramps, and the ramps that are too short for that."""

    cuts: Any
    edges: Brackets


def _ramps(line: Line, brackets: Brackets, columns: Any, of_labels: bool, lengths: Any) -> Steep:
    """Follow the change of one label or value in each interval, until it is spread out."""

    def pick(grid: Any, steps: Any, rows: Any) -> Any:
        sampled = line.sample(grid.ravel(), steps)
        found = sampled.labels().values if of_labels else sampled.values()
        wanted = np.minimum(np.repeat(columns[rows], grid.shape[1]), found.shape[1] - 1)
        signal = found[np.arange(grid.size), wanted].reshape(grid.shape)
        changes = np.abs(np.diff(signal))
        pairs = changes[:, 1:] + changes[:, :-1]
        return np.where(pairs.max(axis=1) > 0.75 * changes.sum(axis=1), pairs.argmax(axis=1), -1)

    found, is_edge = _narrowed(line, brackets, pick, 2, 7)
    is_narrower = found.high - found.low < brackets.high - brackets.low
    cuts = [np.zeros(0)]
    for low, high, step in zip(*found.where(~is_edge & (is_narrower | of_labels)), strict=True):
        # The nodes keep away from the ends of a step, so the steps grow by degrees.
        rungs = (high - low) * 4.0 ** np.arange(np.log(lengths[step] / (high - low)) // np.log(4))
        cuts += [np.linspace(low, high, 9), low - rungs, high + rungs]
    return Steep(np.concatenate(cuts), _widened(found, line.resolution(brackets)).where(is_edge))


def labelled_ramps(line: Line, times: Any, labels: Labels, at_ends: bool = False) -> Steep | None:
    """Search the intervals across which a smooth step has gone from one side to the other.

    With ``at_ends``, half of such a step is enough in the first and the last interval of a row.
    """
    pairs = _neighbours(times.shape)
    columns = labels.flips(*pairs)[1]
    if at_ends:
        ends = np.arange(len(columns)).reshape(len(times), -1)[:, [0, -1]].ravel()
        columns[ends] = labels.flips(pairs[0][ends], pairs[1][ends], least=APART / 3)[1]
    flat = np.flatnonzero(columns != NO_FLIP)
    lengths = times[:, -1] - times[:, 0]
    return _ramps(line, _between(times, flat), columns[flat], True, lengths) if flat.size else None


def abrupt_changes(line: Line, times: Any, values: Any) -> Steep | None:
    """Search the intervals that hold nearly all the change of a value of (step, node, entry)."""
    changes = np.abs(np.diff(values, axis=1))
    largest, sizes = changes.max(axis=1), np.abs(values).max(axis=(0, 1))
    scores = (largest > DOMINANT * changes.sum(axis=1)) * largest / (sizes + 1e-300)
    steps = np.flatnonzero(scores.max(axis=1) > 1e-3)
    if not steps.size:
        return None
    steps = steps[np.argsort(-scores[steps].max(axis=1))[:MAX_ABRUPT]]
    columns = scores[steps].argmax(axis=1)
    flat = steps * changes.shape[1] + changes[steps, :, columns].argmax(axis=1)
    return _ramps(line, _between(times, flat), columns, False, times[:, -1] - times[:, 0])


class Edges(NamedTuple):
    """What happens across each of some tiny intervals. See ``Break`` for the first two."""

    causes: Any
    labels: Any
    jumps: Any  # Whether the function itself is discontinuous there.


def examined(line: Line, brackets: Brackets, patience: Patience) -> Edges:
    """Find the cause of the change in each of some tiny intervals, and count it."""
    low, high, steps = brackets
    reach = 16 * (high - low)
    sampled = line.sample(
        np.stack([low - reach, low, high, high + reach], 1).ravel(), np.repeat(steps, 4)
    )
    values, labels = sampled.values().reshape(len(low), 4, -1), sampled.labels()
    before = 4 * np.arange(len(low)) + 1
    sharp, smooth = labels.flips(before, before + 1)
    causes = np.where((smooth >= 0) & ((sharp < 0) | (smooth < sharp)), smooth, sharp)
    changes = np.nan_to_num(np.abs(np.diff(values, axis=1)))
    beside = np.minimum(changes[:, 0], changes[:, 2]) + changes[:, [0, 2]].max(axis=1) / 4
    rounding = 1e-13 * np.abs(values[:, 1:3]).max(axis=1)
    jumps = (changes[:, 1] > 2 * beside + rounding).any(axis=1)
    lowest = np.zeros(len(low), int)
    for i in np.flatnonzero(causes >= 0):
        lowest[i] = labels.values[before[i] : before[i] + 2, causes[i]].min()
        body = labels.bodies[labels.which[before[i]]]
        assert body is not None
        patience.note(body.switch_of(causes[i]).key, jumps[i])
    return Edges(causes, lowest, jumps)

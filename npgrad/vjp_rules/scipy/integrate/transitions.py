"""Locating jumps and steep ramps between the points at which a callback has been sampled.

A jump that moves with the parameters adds a term that no pointwise derivative shows. A short ramp
puts that term into a spike of the derivative, which error control misses unless a node lands on it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from npgrad.solver_support.samples import NO_FLIP, Labels
from npgrad.solver_support.switches import APART

JUMPS = (
    "is missing a term, since your function jumps at a place that depends on the values being "
    "differentiated, and npgrad cannot tell how that place moves. Split the interval there, or "
    "smooth the jump"
)
TOO_STEEP = (
    "is unreliable, since your function changes too fast for the solver at a place that depends on "
    "the values being differentiated. Split the interval there, or widen the transition"
)
RESOLUTION = 1e-11  # A search narrows an interval to this fraction of its length.
BATCH = 256  # The number of points in one round of a search, unless there are too many intervals.
MAX_CONTINUOUS_CROSSINGS = (
    32  # A switch that has been crossed this often without a jump is assumed to have none.
)
MAX_ABRUPT = 32
DOMINANT = 0.9  # An interval is searched if it holds this fraction of the change over its step.


class Sampled(Protocol):
    """A callback at some points."""

    def values(self) -> Any: ...

    def labels(self) -> Labels: ...


class Line(NamedTuple):
    """A callback along a curve: the path of an ODE, or the interval of an integral.

    Attributes
    ----------
    sample
        Evaluates the callback, given times and the index of the step that each belongs to.
    origin
        The time at which the curve starts.
    """

    sample: Callable[[Any, Any], Sampled]
    origin: float

    def resolution(self, brackets: Brackets) -> Any:
        """Return the smallest width to which each interval can usefully be narrowed."""
        low, high, _ = brackets
        scale = np.maximum(high - low, 0.1 * np.abs(high - self.origin))
        return np.maximum(RESOLUTION * scale, 16 * np.spacing(np.maximum(abs(low), abs(high))))


class Brackets(NamedTuple):
    """Intervals, each with the index of the step that contains it."""

    low: Any
    high: Any
    steps: Any

    def where(self, mask: Any) -> Brackets:
        return Brackets(self.low[mask], self.high[mask], self.steps[mask])


class CrossingCounts:
    """Counts how often each switch is crossed without a jump, so that it can then be ignored."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._jumping: set[Hashable] = set()
        self.ignored: set[Hashable] = set()

    def note(self, key: Hashable, jumps: bool) -> None:
        self._counts[key] += 1
        if jumps:
            self._jumping.add(key)
            self.ignored.discard(key)
        elif self._counts[key] >= MAX_CONTINUOUS_CROSSINGS and key not in self._jumping:
            self.ignored.add(key)


def _between(times: Any, flat: Any) -> Brackets:
    """Return the intervals between adjacent ``times``, selected by their flat indices.

    ``times`` has the axes (step, node).
    """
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
    """Narrow each interval by repeated subdivision. Also return which reached the resolution.

    ``pick`` takes a grid with axes (interval, point), the step of each point and the indices of the
    intervals. For each interval it returns the first of the ``span`` parts to keep, or a negative
    number to stop.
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
    """Widen intervals on both sides, since a step function may have a third value at its jump."""
    return Brackets(brackets.low - widths, brackets.high + widths, brackets.steps)


def first_flips(line: Line, brackets: Brackets, ignored: Any = ()) -> tuple[Brackets, Any]:
    """Narrow each interval to its first sharp flip. Also return which intervals have one."""

    def pick(grid: Any, steps: Any, _: Any) -> Any:
        flips = (
            line.sample(grid.ravel(), steps).labels().flips(*_neighbours(grid.shape), ignored)[0]
        )
        hits = (flips != NO_FLIP).reshape(len(grid), -1)
        return np.where(hits.any(axis=1), hits.argmax(axis=1), -1)

    found, is_edge = _narrowed(line, brackets, pick, 1, 2)
    return _widened(found, line.resolution(brackets)), is_edge


def sharp_flips(times: Any, labels: Labels, ignored: Any, joins: Any = None) -> Brackets:
    """Return the intervals between adjacent nodes across which a sharp label flips.

    ``times`` has the axes (step, node). ``joins`` are the steps whose last node also counts as
    adjacent to the first node of the next step.
    """
    first = _neighbours(times.shape)[0]
    first = first if joins is None else np.append(first, (joins + 1) * times.shape[1] - 1)
    first = first[labels.flips(first, first + 1, ignored)[0] != NO_FLIP]
    return Brackets(times.flat[first], times.flat[first + 1], first // times.shape[1])


class Steep(NamedTuple):
    """Cut times that resolve some ramps, and the ramps that are so short as to count as jumps."""

    cuts: Any
    edges: Brackets


def _ramps(line: Line, brackets: Brackets, columns: Any, of_labels: bool, lengths: Any) -> Steep:
    """Narrow each interval around the change in one label or value, until that is resolved."""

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
        # No node lies close to the ends of a step, so grade the step sizes geometrically.
        offsets = (high - low) * 4.0 ** np.arange(np.log(lengths[step] / (high - low)) // np.log(4))
        cuts += [np.linspace(low, high, 9), low - offsets, high + offsets]
    return Steep(np.concatenate(cuts), _widened(found, line.resolution(brackets)).where(is_edge))


def labelled_ramps(line: Line, times: Any, labels: Labels, at_ends: bool = False) -> Steep | None:
    """Search the intervals across which a smooth switch has gone from one side to the other.

    With ``at_ends``, half of that change is enough in the first and the last interval of a row.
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
    """Search the intervals that hold nearly all of a value's change over their step.

    ``values`` has the axes (step, node, entry).
    """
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
    """The ``cause``, ``label`` and ``jumps`` of ``paths.Break``, for several tiny intervals."""

    causes: Any
    labels: Any
    jumps: Any  # Whether the function itself is discontinuous there.


def examined(line: Line, brackets: Brackets, crossings: CrossingCounts) -> Edges:
    """Find and count the switch that flips in each tiny interval, and test it for a jump."""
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
        crossings.note(body.switch_of(causes[i]).key, jumps[i])
    return Edges(causes, lowest, jumps)

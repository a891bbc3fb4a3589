"""Finding what lies between two neighbouring points at which a solver has called its function.

A jump that moves with the parameters adds a term that no pointwise derivative shows. A short ramp
puts that term into a spike of the derivative, which error control misses unless it lands there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npgrad.solver_support.switches import APART, Switch

JUMPS = (
    "misses a term: the function jumps at a place that moves with the values being "
    "differentiated. Split the interval there, or smooth the jump"
)
TOO_STEEP = (
    "is unreliable, since the function changes too fast for the solver at a place that moves with "
    "the values being differentiated. Split the interval there, or widen the transition"
)
PER_SWITCH = 3  # Crossings that are searched before a switch counts as harmless.
MIN_BUDGET = 1000  # Calls for harmless crossings; a long solve gets as many as it has points.
SPIKE = 4  # By this factor a derivative has to exceed its values at the two points.
TALL = 30  # A spike this high is searched for whatever that costs.
_UNLABELLED = -1


class Sample(NamedTuple):
    """A call at ``t``: the function's values, their derivatives, and its ``labels_of``."""

    t: float
    values: Any
    slopes: Any
    labels: Any
    owners: Any


class Line(NamedTuple):
    """The function on the straight way between two points, and a little beyond them."""

    sample: Callable[[float], Sample]
    switches: Callable[[float], list[Switch]]


@dataclass
class Crossing:
    """The samples that closed in on a transition. The first two are the solver's own points."""

    samples: list[Sample]
    place: float
    is_edge: bool  # Whether the transition is at one number, and not spread over many.


@dataclass
class Findings:
    """What a search has found."""

    crossings: list[Crossing] = field(default_factory=list)
    doubt: str = ""


class Spikes(NamedTuple):
    """Arrays with an entry for each derivative, which is 0 if that has no spike."""

    places: Any
    heights: Any
    areas: Any
    ratios: Any  # Of the heights to what the solver has seen.


def _flipped(a: Sample, b: Sample) -> Any:
    """The switches that are on different pieces, up to where a fixed branch adds others."""
    common = min(a.labels.size, b.labels.size)
    return a.owners[:common][np.abs(a.labels[:common] - b.labels[:common]) > APART]


def spikes(crossing: Crossing, typical: Any) -> Spikes:
    """The spike of each derivative at a crossing. ``typical`` is a height that makes none."""
    times = np.array([sample.t for sample in crossing.samples])
    heights = np.zeros((len(times), len(typical)))
    for row, sample in zip(heights, crossing.samples, strict=True):
        row[: len(sample.slopes)] = np.abs(sample.slopes[: len(typical)])
    heights[~np.isfinite(heights)] = 0
    seen = np.maximum(heights[:2].max(axis=0), typical)
    heights *= heights > SPIKE * seen
    widths = abs(times[1] - times[0]) * 0.5 ** np.maximum(np.arange(len(times)) - 1, 0)
    areas = heights * widths[:, None]
    best, columns = areas.argmax(axis=0), np.arange(len(typical))
    tops = heights[best, columns]
    return Spikes(times[best], tops, areas[best, columns], tops / (seen + np.finfo(float).tiny))


class Search:
    """The search along one solve, whose ``points`` are in order. Their slopes are not read."""

    def __init__(self, points: Sequence[Sample], line: Callable[[int], Line]) -> None:
        self._points, self._line = points, line
        self._times = np.array([point.t for point in points])
        self._values = np.nan_to_num([point.values for point in points], posinf=0, neginf=0)
        self._ranges = np.ptp(self._values, axis=0) + 1e-13 * np.abs(self._values).max(axis=0)
        self._ranges[self._ranges == 0] = np.inf

    def run(self, missed: Callable[[Crossing], float]) -> Findings:
        """Search the most abrupt crossings of each switch, and go on while spikes turn up.

        ``missed`` gives the relative height of a crossing's spike, or 0 if none matters.
        """
        found, queues = Findings(), self._candidates()
        patience = dict.fromkeys(queues, PER_SWITCH)
        budget = max(MIN_BUDGET, len(self._points))
        while queues and budget > 0:
            for owner in list(queues):
                line = self._line(i := queues[owner].pop())
                crossing, low, high = self._close_in(line, i, owner)
                if crossing.is_edge and self._jumps(line, low.t, high.t):
                    return Findings(doubt=JUMPS)
                found.crossings.append(crossing)
                height = missed(crossing)
                patience[owner] = len(self._points) if height else patience[owner] - 1
                budget -= 0 if height > TALL else len(crossing.samples)
                if not (queues[owner] and patience[owner]):
                    del queues[owner]
                if budget < -3 * MIN_BUDGET:  # A first round may overdraw, but not without end.
                    break
        return found

    def _candidates(self) -> dict[int, list[int]]:
        """For each switch, the intervals in which it flips, with the most abrupt last."""
        with np.errstate(all="ignore"):
            shares = np.abs(np.diff(self._times))[:, None] / np.ptp(self._times)
            rates = np.abs(np.diff(self._values, axis=0)) / self._ranges / shares
            around = np.pad(rates, ((1, 1), (0, 0)))
            scores = (rates / (np.maximum(around[:-2], around[2:]) + 1)).max(axis=1, initial=0)
        queues: dict[int, list[int]] = defaultdict(list)
        for i in np.argsort(-scores).tolist():
            a, b = self._points[i : i + 2]
            owners = set(_flipped(a, b).tolist()) if a.labels.size else set()
            for owner in owners or ([_UNLABELLED] if scores[i] > SPIKE else []):
                queues[owner].append(i)
        return {owner: queue[::-1] for owner, queue in queues.items()}

    def _change(self, a: Sample, b: Sample) -> float:
        return float(np.max(np.abs(b.values - a.values) / self._ranges))

    def _close_in(self, line: Line, i: int, owner: int) -> tuple[Crossing, Sample, Sample]:
        """Halve an interval, keeping the half in which the switch flips or most changes."""
        samples = [line.sample(t) for t in self._times[i : i + 2]]
        low, high = samples
        resolution = 16 * np.spacing(max(abs(low.t), abs(high.t)))
        while abs(high.t - low.t) > resolution:
            samples.append(middle := line.sample((low.t + high.t) / 2))
            halves = [(low, middle), (middle, high)]
            if owner == _UNLABELLED:
                kept = [h for h in halves if self._change(*h) > 0.75 * self._change(low, high)]
            else:
                kept = [half for half in halves if owner in _flipped(*half)]
            if not kept:
                return Crossing(samples, middle.t, False), low, high
            low, high = max(kept, key=lambda half: self._change(*half)) if kept[1:] else kept[0]
        return Crossing(samples, (low.t + high.t) / 2, True), low, high

    def _jumps(self, line: Line, low: float, high: float) -> bool:
        """Whether the function jumps between two close times, and a switch is the cause."""
        first, last = self._times.min(), self._times.max()

        def around(reach: float) -> tuple[float, float]:
            return max(min(low, high) - reach, first), min(max(low, high) + reach, last)

        width = abs(high - low)
        ends = around(width)  # Wider, for the value that a step has exactly at its place.
        inner = [line.sample(t).values for t in ends]

        def is_jump(reach: float) -> bool:
            outer = [line.sample(t).values for t in around(reach)]
            beside = np.abs(np.subtract(outer, inner)).max(axis=0)
            rounding = 1e-13 * np.abs(inner).max(axis=0)
            return bool(np.any(np.abs(inner[1] - inner[0]) > 4 * beside + rounding))

        reach = 16 * width
        if not is_jump(reach):
            return False
        sides = [line.switches(t) for t in ends]
        cause = _first_flip(*sides)
        if cause is None:
            return False
        # Rounding makes steps of the operands too, so look as far as they move by as much. If they
        # never do, they jump themselves, which is the work of a branch that does not move.
        step = _distance(sides[0], sides[1], cause)
        while True:
            beyond = [line.switches(t) for t in around(reach)]
            if max(_distance(*pair, cause) for pair in zip(sides, beyond, strict=True)) >= 4 * step:
                return is_jump(reach)
            reach *= 16
            if reach > 1e-3 * (last - first):
                return False


def _shapes(switch: Switch) -> list[Any]:
    return [x.shape for x in (switch.label, *switch.operands)]


def _first_flip(before: list[Switch], after: list[Switch]) -> int | None:
    for i, (a, b) in enumerate(zip(before, after, strict=False)):
        if _shapes(a) != _shapes(b) or a.sharp != b.sharp:
            break
        if a.sharp and np.any(np.abs(a.label - b.label) > APART):
            return i
    return None


def _distance(before: list[Switch], after: list[Switch], i: int) -> float:
    """How far the operands of a switch have moved."""
    if i >= min(len(before), len(after)) or _shapes(before[i]) != _shapes(after[i]):
        return 0.0
    pairs = zip(before[i].operands, after[i].operands, strict=True)
    return max(np.nan_to_num(np.abs(a - b)).max(initial=0) for a, b in pairs)

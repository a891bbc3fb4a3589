"""A recorded callback at a batch of points, each of which may take another branch."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.mapping.batch_run import GraphRun
from npgrad.core.values import nodes_of, raw
from npgrad.solver_support.bodies import Body
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.columns import PROJECTIONS
from npgrad.solver_support.matrix_free import real_vector
from npgrad.solver_support.switches import APART, tapes_of

# What ``Labels.flips`` returns in place of a column: no label differs, or only the bodies do.
NO_FLIP, OTHER_BODY = -1, -2


class ParameterVector:
    """The tracked values that the branches of a callback read, laid out as one real vector."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.size = 0
        self._places: dict[Hashable, slice] = {}
        self._slots: dict[Branch, dict[int, slice]] = {}

    def place(self, x: Any) -> slice:
        """Return the slice of the vector that holds a tracked value, appending the value if new."""
        key = nodes_of(x)
        if key not in self._places:
            data = np.asarray(raw(x))
            size = data.size * (1 + (data.dtype.kind == "c"))
            self._places[key] = slice(self.size, self.size + size)
            self.size += size
            self.values.append(x)
        return self._places[key]

    def slots(self, branch: Branch) -> dict[int, slice]:
        """Map the index of each tracked shared value of a branch to its slice of the vector."""
        if branch not in self._slots:
            shared = enumerate(branch.shared)
            self._slots[branch] = {i: self.place(x) for i, x in shared if tapes_of(x)}
        return self._slots[branch]

    def vector(self) -> Any:
        """Return the parameters as one tracked vector."""
        vector = real_vector(self.values)
        # A callback may compute a NaN that it never selects. Multiplying that by a zero cotangent
        # would spread it.
        is_finite = np.isfinite(raw(vector))
        return vector if is_finite.all() else np.where(is_finite, vector, 0)

    def sizes(self) -> Any:
        """Return the absolute value of each entry of the vector."""
        return np.abs(real_vector([np.asarray(raw(x)) for x in self.values])).astype(float)

    def tangents(self, branch: Branch, directions: Any) -> dict[int, Any]:
        """Split each row of ``directions`` into tangents for the tracked inputs of a branch."""
        found = {}
        for slot, place in self.slots(branch).items():
            like, part = np.asarray(branch.data[slot]), directions[:, place]
            if like.dtype.kind == "c":
                part = part[:, : like.size] + 1j * part[:, like.size :]
            dtype = np.result_type(like, 1.0)
            found[slot] = np.ascontiguousarray(part, dtype).reshape(len(part), *like.shape)
        return found

    def moved(self, branch: Branch, change: Any) -> list[Any]:
        """Return the plain inputs of a branch, with the parameters shifted by ``change``."""
        inputs = list(branch.data)
        for slot, place in self.slots(branch).items():
            like, part = np.asarray(inputs[slot]), change[place]
            if like.dtype.kind == "c":
                part = part[: like.size] + 1j * part[like.size :]
            inputs[slot] = (like + part.reshape(like.shape)).astype(np.result_type(like, 1.0))
        return inputs

    def add(self, total: Any, branch: Branch, cotangents: Sequence[Any]) -> None:
        """Add the cotangents of a branch's tracked inputs to their slices of ``total``."""
        for place, g in zip(self.slots(branch).values(), cotangents, strict=True):
            g = np.reshape(g, (len(total), -1))
            is_complex = place.stop - place.start > g.shape[1]
            total[:, place] += np.hstack([g.real, -g.imag]) if is_complex else g.real


class Labels:
    """The labels of a callback's switches at a batch of points.

    ``values`` has a row for each point, and ``bodies[which[i]]`` is the body that point ``i``
    takes.
    """

    def __init__(self, values: Any, bodies: Sequence[Body | None], which: Any) -> None:
        self.values, self.bodies, self.which = values, bodies, which

    @staticmethod
    def none(count: int) -> Labels:
        """Return empty labels at ``count`` points, for a callback that could not be traced."""
        return Labels(np.zeros((count, 0)), [None], np.zeros(count, int))

    def flips(
        self, a: Any, b: Any, ignored: Container[Hashable] = (), least: float = APART
    ) -> tuple[Any, Any]:
        """Return the first sharp and the first smooth flip between points ``a[i]`` and ``b[i]``.

        A flip is given as the column of the label that differs. It is ``OTHER_BODY`` if only the
        bodies differ, and ``NO_FLIP`` if nothing does. Labels that differ by at most ``least``
        count as equal.
        """
        sharp, smooth = np.full((2, len(a)), NO_FLIP)
        for rows, left, right in self._pairs(a, b):
            common = _common_switches(left, right)
            owners = left.owners()[: np.searchsorted(left.owners(), common)]
            switches, width = left.switches[:common], len(owners)
            if left is not right:
                sharp[rows] = OTHER_BODY
            if not width:
                continue
            apart = np.abs(self.values[a[rows], :width] - self.values[b[rows], :width]) > least
            is_sharp = np.array([x.kind.is_sharp for x in switches])[owners]
            is_heeded = np.array([x.key not in ignored for x in switches])[owners]
            if left is not right and np.any(~is_heeded):
                sharp[rows] = np.where(apart.any(axis=1), NO_FLIP, OTHER_BODY)
            for found, mask in (sharp, is_sharp & is_heeded), (smooth, ~is_sharp):
                hits = apart & mask
                found[rows] = np.where(hits.any(axis=1), hits.argmax(axis=1), found[rows])
        return sharp, smooth

    def _pairs(self, a: Any, b: Any) -> Iterator[tuple[Any, Body, Body]]:
        count = len(self.bodies)
        codes = self.which[a] * count + self.which[b]
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            left, right = self.bodies[code // count], self.bodies[code % count]
            if left is not None and right is not None:
                yield np.flatnonzero(codes == code), left, right


def _common_switches(left: Body, right: Body) -> int:
    pairs = zip(left.switches, right.switches, strict=False)
    count = min(len(left.switches), len(right.switches))
    return (
        count
        if left is right
        else next((i for i, (x, y) in enumerate(pairs) if x.key != y.key), count)
    )


class Samples:
    """A callback with one result, at a batch of points. A point outside its domain gives NaN.

    Parameters
    ----------
    groups
        Pairs of a branch and the indices of the points that take it.
    width
        The length to which the result is broadcast.
    """

    def __init__(
        self,
        groups: list[tuple[Branch, Any]],
        points: Sequence[Any],
        width: int,
        dtype: Any = float,
    ) -> None:
        self.groups, self.points, self._width, self._dtype = groups, points, width, dtype
        self.count = len(points[0])
        self._is_whole = len(groups) == 1 and len(groups[0][1]) == self.count

    @property
    def has_switches(self) -> bool:
        """Whether labels or bodies may differ between the points."""
        bodies = {branch.body for branch, _ in self.groups}
        return len(bodies) > 1 or any(body.switches for body in bodies)

    def branch(self, i: int) -> Branch | None:
        return next((branch for branch, rows in self.groups if i in rows), None)

    def parts(self) -> Iterator[tuple[Branch, Any, Sequence[Any]]]:
        """Yield each branch, the indices of its points, and the points themselves."""
        for branch, rows in self.groups:
            if self._is_whole:
                yield branch, slice(None), self.points
            else:
                yield branch, rows, [x[rows] for x in self.points]

    def blank(self, *shape: int) -> Any:
        """Return an array of shape ``(points, *shape)``: NaN outside the domain, and 0 inside."""
        if self._is_whole:
            return np.zeros((self.count, *shape), self._dtype)
        result = np.full((self.count, *shape), np.nan, self._dtype)
        for _, rows in self.groups:
            result[rows] = 0
        return result

    def flat(self, x: Any, ndim: int) -> Any:
        """Flatten all axes of a batch of results after the first ``ndim``."""
        x = x.real if x.dtype.kind == "c" and self._dtype is float else x
        return x.reshape(*x.shape[:ndim], math.prod(x.shape[ndim:]))

    def values(self) -> Any:
        result = self.blank(self._width)
        for branch, rows, points in self.parts():
            result[rows] = self.flat(branch.body.values(branch.data, points), 1)
        return result

    def labels(self) -> Labels:
        found = [(x.body, rows, x.body.labels(x.data, points)) for x, rows, points in self.parts()]
        values = np.zeros((self.count, max([x.shape[1] for *_, x in found], default=0)))
        bodies: dict[Body | None, int] = {None: 0}
        which = np.zeros(self.count, int)
        for body, rows, labels in found:
            values[rows, : labels.shape[1]] = labels
            which[rows] = bodies.setdefault(body, len(bodies))
        return Labels(values, list(bodies), which)

    def push(self, params: ParameterVector, directions: Any) -> tuple[Any, Any]:
        """Return the values, and their derivatives along each row of ``directions``.

        The derivatives have the axes (point, direction, entry).
        """
        values, derivatives = self.blank(self._width), self.blank(len(directions), self._width)
        for branch, rows, points in self.parts():
            places = params.slots(branch).values()
            is_read = np.zeros(directions.shape[1], bool)
            for place in places:
                is_read[place] = True
            used = directions[:, is_read].any(axis=1).nonzero()[0]
            if not used.size:
                values[rows] = self.flat(branch.body.values(branch.data, points), 1)
                continue
            tangents = params.tangents(branch, directions[used])
            value, found = branch.body.push(branch.data, points, tangents)
            values[rows] = self.flat(value, 1)
            derivatives[rows if self._is_whole else rows[:, None], used] = self.flat(found, 2)
        return values, derivatives

    def pull(self, params: ParameterVector, g: Any) -> Any:
        """Pull cotangents with axes (point, direction, entry) back to the parameter vector."""
        total = np.zeros((g.shape[1], params.size))
        for branch, rows, points in self.parts():
            if slots := tuple(params.slots(branch)):
                shape, part = branch.body.graph.outputs[0].shape, g[rows]
                part = part if math.prod(shape) == self._width else part.sum(axis=2)
                part = part.reshape(*part.shape[:2], *shape)
                params.add(total, branch, branch.body.pull(branch.data, points, part, slots))
        return total

    def influences(self, params: ParameterVector, units: Any) -> Any:
        """Estimate how strongly each parameter acts on the results, measured in ``units``."""
        g = np.random.default_rng(0).random((self.count, PROJECTIONS, self._width), np.float32)
        return np.linalg.norm(self.pull(params, (g - 0.5) / units), axis=0)

    def tracked(
        self, points: Sequence[Any], shared: Callable[[Branch], Sequence[Any]] | None = None
    ) -> Any:
        """Evaluate at tracked ``points`` that equal the plain ones, so that the tapes record it."""
        parts = []
        for branch, rows, _ in self.parts():
            batches = points if self._is_whole else [x[rows] for x in points]
            inputs = shared(branch) if shared else branch.shared
            found = self.flat(GraphRun(branch.body.unguarded, inputs, batches).run()[0], 1)
            parts.append(np.broadcast_to(found, (len(raw(found)), self._width)))
        if self._is_whole:
            return parts[0]
        order = np.argsort(np.concatenate([rows for _, rows in self.groups]))
        return np.concatenate(parts)[order]

"""A solver's callback as the branches that it has been seen to take."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.graph import Var
from npgrad.compiler.ir.guards import GuardFailed
from npgrad.compiler.tracing.trace import Trace
from npgrad.core import forks
from npgrad.core.attempts import attempted
from npgrad.core.context import context
from npgrad.core.values import raw, snapshot
from npgrad.errors import GradientLostError, NonDifferentiableError
from npgrad.solver_support.arguments import MadeCall, Point, WithArguments
from npgrad.solver_support.bodies import Body
from npgrad.solver_support.branches import Branch, Outcome, trace_branch
from npgrad.solver_support.reuse import Reuse

WARM_UP_CALLS = 2  # So many calls may change something outside, as they would to fill a cache.
OUTSIDE_DOMAIN = (ArithmeticError, ValueError, LookupError, AssertionError)
REFUSALS = (GradientLostError, NonDifferentiableError)
_MARKS = "terminal", "direction", "__signature__"


class Untraceable(Exception):
    """The callback cannot be recorded, so it has to be called for each point."""

    made: MadeCall | None = None


class NewBranch(GuardFailed):
    """A callback that can no longer be traced has taken a branch that was not recorded."""


class OutsideDomain(ArithmeticError):
    """The callback has raised at a point that the solver itself may never have asked for."""


def or_else(otherwise: Any, f: Callable[..., Any], *point: Any) -> Any:
    """Call ``f``, or return ``otherwise`` if the point is outside its domain."""
    try:
        return f(*point)
    except REFUSALS:
        raise
    except OUTSIDE_DOMAIN:
        return otherwise


def _is_real_data(x: Any) -> bool:
    return type(x) in (float, np.float64) or (type(x) is np.ndarray and x.dtype.kind == "f")


def _signature(point: Point) -> tuple[Any, ...]:
    return tuple([(x.shape, x.dtype) if type(x) is np.ndarray else type(x) for x in point])


def marked_like(f: Any, callback: Any) -> Any:
    """Give a function the attributes that solvers read of ``f``."""
    for name in _MARKS:
        if hasattr(f, name):
            setattr(callback, name, getattr(f, name))
    return callback


class Recorded:
    """A function of arrays and numbers, which is traced once for each of its branches.

    What it reads from outside is taken to stay as it is, which holds for the length of a solve.

    Args:
        f: Is called under capture. Without it, a new branch raises ``NewBranch``.
        outer: The paused trace of a ``jit`` around the solve.

    Attributes:
        is_pure: No call has been seen to have an effect, so a replay may stand in for one.
        peers: All the callbacks of its solve. An effect of one may change what another reads.
        former: The branches that were replayed before the first effect.
    """

    def __init__(self, f: Callable[..., Any] | None, outer: Trace | None = None) -> None:
        self._f, self._outer = f, outer
        self.branches: list[Branch] = []
        self.is_pure = True
        self.peers: list[Recorded] = []
        self.former: Recorded | None = None
        self._by_signature: dict[Hashable, list[Branch]] = defaultdict(list)
        self._by_first_argument: dict[Hashable, list[Branch]] = defaultdict(list)
        self._reordered: Recorded | None = None
        self._fixed, self._warm_up_calls = 0, WARM_UP_CALLS

    @classmethod
    def of_one_branch(cls, body: Body, shared: list[Any]) -> Recorded:
        """Return a callback that has only one branch."""
        made = cls(None)
        made.branches.append(branch := Branch(body, shared, None, [Var]))
        made._by_signature[body.signature].append(branch)
        return made

    @forks.cached_property
    def _reuse(self) -> Reuse:
        assert self._f is not None
        return Reuse(self._f)

    @property
    def is_frequent(self) -> bool:
        """Whether it shares its traces with many earlier solves."""
        return self._f is not None and self._outer is None and self._reuse.is_frequent

    @property
    def is_worth_tracing(self) -> bool:
        """For a solver that calls it only a few times: whether earlier solves pay for the trace."""
        return self._f is None or self._outer is not None or self.is_frequent

    def marked_like(self, f: Any) -> Recorded:
        with suppress(TypeError, ValueError):  # curve_fit counts the parameters.
            signature = inspect.signature(f)
            # A default may be tracked, and must not become part of the key.
            self.__signature__ = signature.replace(
                parameters=[
                    x if x.default is x.empty else x.replace(default=None)
                    for x in signature.parameters.values()
                ]
            )
        return marked_like(f, self)

    def reordered(self, ordered: Callable[..., Any]) -> Recorded:
        """Return the same callback as a function of what ``ordered`` turns into its arguments."""
        if self._reordered is None:
            f = self._f and WithArguments(self._f, (), {}, ordered)
            self._reordered = Recorded(f, self._outer)
        return self._reordered

    def with_shared(self, values: Iterator[Any]) -> Recorded:
        """Return a copy whose branches read the next of some values, and which traces no more."""
        other = marked_like(self, Recorded(None))
        for old in self.branches:
            new = Branch(old.body, [next(values) for _ in old.shared], old.tree, old.leaves)
            other.branches.append(new)
            other._by_signature[old.body.signature].append(new)
        other._reordered = self._reordered and self._reordered.with_shared(values)
        return other

    def shared(self) -> list[Any]:
        """List what the branches read, in the order in which ``with_shared`` takes it."""
        own = [x for branch in self.branches for x in branch.shared]
        return own + self._reordered.shared() if self._reordered else own

    def key(self) -> Hashable:
        """Return something that is equal for callbacks which differ only in what they read."""
        branches = [(x.body, repr(x.tree), *x.leaves) for x in self.branches]
        marks = [repr(getattr(self, name, None)) for name in _MARKS]
        return *branches, *marks, self._reordered and self._reordered.key()

    def close(self) -> None:
        """Trace no more, since the callback may read other values from now on."""
        self._f = self._outer = None
        vars(self).pop("_reuse", None)

    def _replayed(self, point: Point) -> tuple[Branch, list[Any]] | None:
        branches = self._by_signature[_signature(point)]
        if self._by_first_argument and type(point[0]) is not np.ndarray:
            branches = self._by_first_argument.get(point[0], []) + branches
        for i, branch in enumerate(branches):
            try:
                outputs = branch.body.replay(*branch.data, *point)
            except Exception:  # noqa: BLE001 - a real error is raised again by the direct call.
                continue
            if i:
                branches.insert(0, branches.pop(i))
            return branch, outputs
        return None

    def replay(self, *point: Any) -> Any:
        """Return the result at a point, or ``None`` if no known branch takes it."""
        found = self._replayed(point)
        return found and found[0].result(found[1])

    def _trace(self, point: Point) -> Outcome:
        if self._f is None:
            raise NewBranch
        if self._outer is None and not self._fixed and self.is_pure:
            outcome = self._reuse.outcome(point, _signature(point))
        else:
            outcome = trace_branch(self._f, point, self._outer, self._fixed)
        if self._outer is not None and not outcome.is_pure and outcome.error is None:
            # The rule may go on without a trace, but what the call has changed is now stale.
            self._outer.abandon("a solver's function has effects, or cannot be traced")
            refusal = Untraceable()
            if not outcome.is_void and isinstance(self._f, WithArguments):
                refusal.made = self._f.made([snapshot(x) for x in point], outcome.result)
            raise refusal
        if (branch := outcome.branch) is None:
            return outcome
        self.branches.append(branch)
        if branch.body.is_pinned and type(point[0]) is not np.ndarray:
            self._by_first_argument[point[0]].append(branch)
        else:
            self._by_signature[_signature(point)].insert(0, branch)
        return outcome

    def value(self, plain: Callable[..., Any], *point: Any) -> Any:
        """Return what the plain call would, and have its effects if it has any."""
        if not (self.is_pure and context.compiles):
            return plain(*point)
        if found := self._replayed(point):
            return found[0].result(found[1])
        if not all(map(_is_real_data, point)):
            return plain(*point)
        outcome = self._trace(point)
        if not outcome.is_pure or outcome.branch.body.is_pinned:  # type: ignore[union-attr]
            self._warm_up_calls -= 1
            self.is_pure = self._warm_up_calls > 0 and not outcome.is_void
            if outcome.branch is not None:
                self._forget(outcome.branch)
            group = self.peers or [self]
            is_stale = not outcome.is_pure and any(each.branches for each in group)
            for each in group if is_stale or not self.is_pure else ():
                each.stop_replaying()
        return plain(*point) if outcome.is_void else outcome.result

    def stop_replaying(self) -> None:
        """Call the function itself from now on, and drop the branches, whose data may be stale."""
        self.is_pure = False
        if self._f is not None and self.branches:
            self.former = self.with_shared(iter(self.shared()))
            for branch in self.branches.copy():
                self._forget(branch)

    def repeated(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``value`` as a faster function, for points that all have the same types."""
        latest: Callable[..., list[Any]] | None = None

        def value(*point: Any) -> Any:
            nonlocal latest
            if latest is not None and self.is_pure:
                try:
                    return latest(*point)[0]
                except Exception:  # noqa: BLE001 - it takes another branch, or raises it again.
                    pass
            found, latest = self.value(plain, *point), None
            for branch in self._by_signature[_signature(point)][:1]:
                if branch.tree is None and branch.leaves == [Var]:
                    latest = partial(branch.body.replay, *branch.data)
            return found

        return value

    def _forget(self, branch: Branch) -> None:
        self.branches.remove(branch)
        for branches in (*self._by_signature.values(), *self._by_first_argument.values()):
            if branch in branches:
                branches.remove(branch)

    def at(self, *point: Any) -> tuple[Branch, Any]:
        """Return the branch that a point takes, and the result there, with no need for effects."""
        with np.errstate(all="ignore"):
            found = self._replayed(point)
        if found:
            return found[0], found[0].result(found[1])
        outcome = self._trace(point)
        if outcome.branch is None and not self._fixed and type(point[0]) is not np.ndarray:
            self._fixed = 1  # The time may go to code that has no derivative.
            outcome = self._trace(point)
            self._fixed = int(outcome.branch is not None)
        if outcome.branch is None:
            error = outcome.error
            if isinstance(error, OUTSIDE_DOMAIN) and not isinstance(error, REFUSALS):
                raise OutsideDomain
            raise Untraceable
        self.is_pure &= outcome.is_pure
        return outcome.branch, outcome.result

    def __call__(self, *point: Any) -> Any:
        """Evaluate at a point that may be tracked, so that tapes see the operations."""
        branch = self.at(*map(raw, point))[0]
        return branch.result(evaluate(branch.body.graph, [*branch.shared, *point]))

    def partition(self, points: Sequence[Any], kind: type) -> list[tuple[Branch, Any]]:
        """Group a batch of points by their branches. A point outside the domain is in no group.

        Args:
            kind: The type in which the callback takes a single number.
        """
        pending, groups = np.arange(len(points[0])), []
        if len(self.branches) == 1 and self.branches[0].body.takes_any(points, kind):
            return [(self.branches[0], pending)]
        while pending.size:
            point = [x[pending[0]] if x.ndim > 1 else kind(x[pending[0]]) for x in points]
            try:
                branch = self.at(*point)[0]
            except OutsideDomain:
                pending = pending[1:]
                continue
            members = self._members(branch, points, pending, kind)
            groups.append((branch, pending[members]))
            pending = np.delete(pending, members)
        return groups

    def _members(self, branch: Branch, points: Sequence[Any], pending: Any, kind: type) -> Any:
        body = branch.body
        if body.is_pinned:
            return [0]
        batch = points if len(pending) == len(points[0]) else [x[pending] for x in points]
        members = attempted(lambda: body.members(branch.data, batch))
        if members is None:  # An operation has raised for a point that takes another way.
            members = []
            for i in range(len(pending)):
                found = self._replayed([x[i] if x.ndim > 1 else kind(x[i]) for x in batch])
                members += [i] if found and found[0] is branch else []
        # A batch may round a comparison differently, but each round has to take the first point.
        return members if len(members) and not members[0] else np.append(0, members).astype(int)

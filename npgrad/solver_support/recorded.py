"""A solver's callback, represented by the branches that it has been seen to take."""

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

# Replaying stops at this many traced calls that cannot be replayed. An earlier one may only have
# filled a cache.
WARM_UP_CALLS = 2
OUTSIDE_DOMAIN = (ArithmeticError, ValueError, LookupError, AssertionError)
REFUSALS = (GradientLostError, NonDifferentiableError)
UNTRACEABLE = (
    "with a function that has side effects, such as printing or appending to a list, or that does "
    "something else that cannot be compiled; make that function only compute its result"
)
_MARKS = "terminal", "direction", "__signature__"


class Untraceable(Exception):
    """The callback cannot be recorded, so it has to be called for each point."""

    made: MadeCall | None = None


class NewBranch(GuardFailed):
    """A callback has taken a branch that was not recorded, after its tracing has ended."""


class OutsideDomain(ArithmeticError):
    """The callback has raised an exception at a point that the solver itself may never visit."""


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
    """Copy the attributes that solvers read, such as ``terminal``, from ``f`` to ``callback``."""
    for name in _MARKS:
        if hasattr(f, name):
            setattr(callback, name, getattr(f, name))
    return callback


class Recorded:
    """A function of arrays and numbers that is traced once for each of its branches.

    The values that it reads besides its arguments are assumed not to change, which holds for the
    duration of a solve.

    Parameters
    ----------
    f
        The function, which is called under capture. If it is ``None``, a new branch raises
        ``NewBranch``.
    outer
        The paused trace of a ``jit`` around the solve.

    Attributes
    ----------
    is_pure
        Whether no call has been seen to have a side effect, so that a replay may replace a call.
    peers
        All callbacks of the same solve. A side effect of one may change what another reads.
    former
        A copy with the branches that were replayed before the first side effect.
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
        """Whether the callback shares its traces with many earlier solves."""
        return self._f is not None and self._outer is None and self._reuse.is_frequent

    @property
    def is_worth_tracing(self) -> bool:
        """Whether tracing pays off even if the solver calls the callback only a few times."""
        return self._f is None or self._outer is not None or self.is_frequent

    def marked_like(self, f: Any) -> Recorded:
        with suppress(TypeError, ValueError):  # curve_fit counts the parameters in the signature.
            signature = inspect.signature(f)
            # A default value may be tracked, and must not become part of ``key()``.
            self.__signature__ = signature.replace(
                parameters=[
                    x if x.default is x.empty else x.replace(default=None)
                    for x in signature.parameters.values()
                ]
            )
        return marked_like(f, self)

    def reordered(self, ordered: Callable[..., Any]) -> Recorded:
        """Return this callback as a function of a point that ``ordered`` maps to its arguments."""
        if self._reordered is None:
            f = self._f and WithArguments(self._f, (), {}, ordered)
            self._reordered = Recorded(f, self._outer)
        return self._reordered

    def with_shared(self, values: Iterator[Any]) -> Recorded:
        """Return a copy that takes its shared values from ``values``, and traces no new branch."""
        other = marked_like(self, Recorded(None))
        for old in self.branches:
            new = Branch(old.body, [next(values) for _ in old.shared], old.tree, old.leaves)
            other.branches.append(new)
            other._by_signature[old.body.signature].append(new)
        other._reordered = self._reordered and self._reordered.with_shared(values)
        return other

    def shared(self) -> list[Any]:
        """List the shared values of all branches, in the order that ``with_shared`` expects."""
        own = [x for branch in self.branches for x in branch.shared]
        return own + self._reordered.shared() if self._reordered else own

    def key(self) -> Hashable:
        """Return a key that is equal for callbacks that differ only in their shared values."""
        branches = [(x.body, repr(x.tree), *x.leaves) for x in self.branches]
        marks = [repr(getattr(self, name, None)) for name in _MARKS]
        return *branches, *marks, self._reordered and self._reordered.key()

    def close(self) -> None:
        """Stop tracing, since the values that the callback reads may change from now on."""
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
        """Return the result at a point, or ``None`` if the point takes no known branch."""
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
            # Abandon the outer trace here, since the rule may catch the exception and go on. A
            # replay would not repeat the side effects of this call.
            self._outer.abandon(f"it calls a SciPy solver {UNTRACEABLE}")
            refusal = Untraceable()
            if not outcome.needs_plain_call and isinstance(self._f, WithArguments):
                refusal.made = self._f.made([snapshot(x) for x in point], outcome.result)
            raise refusal
        if (branch := outcome.branch) is None:
            return outcome
        self.branches.append(branch)
        if branch.body.is_guarded_by_value and type(point[0]) is not np.ndarray:
            self._by_first_argument[point[0]].append(branch)
        else:
            self._by_signature[_signature(point)].insert(0, branch)
        return outcome

    def value(self, plain: Callable[..., Any], *point: Any) -> Any:
        """Return what ``plain(*point)`` would, by a replay if there are no side effects."""
        if not (self.is_pure and context.compiles):
            return plain(*point)
        if found := self._replayed(point):
            return found[0].result(found[1])
        if not all(map(_is_real_data, point)):
            return plain(*point)
        outcome = self._trace(point)
        if not outcome.is_pure or outcome.branch.body.is_guarded_by_value:  # type: ignore[union-attr]
            self._warm_up_calls -= 1
            self.is_pure = self._warm_up_calls > 0 and not outcome.needs_plain_call
            if outcome.branch is not None:
                self._forget(outcome.branch)
            group = self.peers or [self]
            is_stale = not outcome.is_pure and any(each.branches for each in group)
            for each in group if is_stale or not self.is_pure else ():
                each.stop_replaying()
        return plain(*point) if outcome.needs_plain_call else outcome.result

    def stop_replaying(self) -> None:
        """Call the function itself from now on, and drop the branches, whose data may be stale."""
        self.is_pure = False
        if self._f is not None and self.branches:
            self.former = self.with_shared(iter(self.shared()))
            for branch in self.branches.copy():
                self._forget(branch)

    def repeated(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Return a faster form of ``value``, for points that all have the same types."""
        latest: Callable[..., list[Any]] | None = None

        def value(*point: Any) -> Any:
            nonlocal latest
            if latest is not None and self.is_pure:
                try:
                    return latest(*point)[0]
                except Exception:  # noqa: BLE001 - ``value`` tries other branches, or raises.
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
        """Return the branch and the result at a point. Side effects may be skipped."""
        with np.errstate(all="ignore"):
            found = self._replayed(point)
        if found:
            return found[0], found[0].result(found[1])
        outcome = self._trace(point)
        if outcome.branch is None and not self._fixed and type(point[0]) is not np.ndarray:
            self._fixed = 1  # The callback may pass the time to code that has no derivative rule.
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
        """Group a batch of points by branch, as pairs of a branch and the indices of its points.

        A point outside the callback's domain is in no group. ``kind`` is the type in which the
        callback takes a scalar.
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
        if body.is_guarded_by_value:
            return [0]
        batch = points if len(pending) == len(points[0]) else [x[pending] for x in points]
        members = attempted(lambda: body.members(branch.data, batch))
        if members is None:  # An operation has raised at a point that takes another branch.
            members = []
            for i in range(len(pending)):
                found = self._replayed([x[i] if x.ndim > 1 else kind(x[i]) for x in batch])
                members += [i] if found and found[0] is branch else []
        # A batch may round a comparison differently. Always include the first point, so that
        # ``partition`` makes progress.
        return members if len(members) and not members[0] else np.append(0, members).astype(int)

"""``npgrad.vmap``, which batches the members that take a traced path and loops over the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.capture import session
from npgrad.compiler.mapping.axes import (
    Arguments,
    Results,
    check_axes,
    collected,
    is_data,
    joined,
    of_one_member,
)
from npgrad.compiler.mapping.batch_run import MemberRun, elements_per_member
from npgrad.compiler.mapping.member_trace import MemberTrace
from npgrad.compiler.policy import TRACE_CALLS
from npgrad.core.attempts import attempted
from npgrad.core.context import OutermostCall
from npgrad.core.pickle_names import permanent
from npgrad.core.pytree import flatten, unflatten
from npgrad.core.values import HOST_CLASSES, Value, live_nodes
from npgrad.core.wrapper import Wrapper
from npgrad.transforms.context import context
from npgrad.transforms.linearize import Form, form_of, hand_back

MAX_BATCH = 1 << 21  # The most elements in one intermediate result of an uncompiled batch.
FREE_TRACES = 2  # The first call may fill a cache, or be the only one that takes its path.
_BATCH_COST = 1 / 32  # The cost of one member in a batch, in calls of the function.


class _MappedCall:
    """One call of a mapped function."""

    def __init__(self, f: Callable[..., Any], arguments: Arguments) -> None:
        self._f, self._arguments, self._batches = f, arguments, arguments.batches
        self._pending = np.arange(arguments.size)
        self._is_tracked = any(isinstance(x, Value) for x in flatten(arguments.leaves)[0])
        self.parts: list[Results] = []

    def run(self) -> None:
        """Trace while the batches save about as much as they cost, and then loop over the rest."""
        size, impure = self._arguments.size, 0
        self._budget = size / 8 + (FREE_TRACES - 1) * TRACE_CALLS
        can_trace = context.compiles and self._arguments.are_numeric
        while can_trace and len(self._pending) and self._budget >= 0 and impure < FREE_TRACES:
            member = int(self._pending[0])
            traced = MemberTrace(self._f, self._arguments, member)
            self._budget -= TRACE_CALLS
            self._is_tracked |= any(map(live_nodes, flatten(traced.result)[0]))
            if traced.must_rerun:
                traced.withdraw()
                break
            if not traced.is_pure:
                impure += 1
                self._forget_after(member)
            if traced.can_batch and len(self._pending) > 1:
                self._run_batches(traced)
            if len(self._pending) and self._pending[0] == member:
                self.parts.append(of_one_member(member, traced.result))
                self._pending = self._pending[1:]
            else:
                traced.withdraw()
        if len(self._pending):
            self._forget_after(self._pending[0])
            self._loop()

    def _forget_after(self, member: int) -> None:
        """Drop the results from ``member`` on, since later members have to see its effects."""
        parts = [part.before(member) for part in self.parts]
        self.parts = [part for part in parts if len(part.members)]
        self._pending = np.arange(member, self._arguments.size)

    def _run_batches(self, traced: MemberTrace) -> None:
        leaves, tree = flatten(traced.result)
        count = len(self._pending)
        step = (
            count if traced.is_nested else max(MAX_BATCH // max(elements_per_member(traced), 1), 2)
        )
        is_done = np.zeros(self._arguments.size, bool)
        for members in np.array_split(self._pending, -(-count // step)):
            run = MemberRun(traced, [_picked(x, members) for x in self._batches], members)
            stacks = _attempted_in_trace(traced, run.run)
            self._budget -= len(members) * (_BATCH_COST if stacks is not None else 1 / 4)
            if stacks is not None:
                pairs = zip(stacks, leaves, strict=True)
                filled = [y if stack is None else stack for stack, y in pairs]
                self.parts.append(Results(run.members, filled, tree))
                is_done[run.members] = True
                self._budget += len(run.members)
        self._pending = self._pending[~is_done[self._pending]]

    def _loop(self) -> None:
        needs_capture = self._is_tracked or context.capture is not None or not context.compiles
        f, members = self._f, self._pending.tolist()

        def result_of(member: int) -> Any:
            args, kwargs = self._arguments.with_members([x[member] for x in self._batches])
            return session.run(f, args, kwargs) if needs_capture else f(*args, **kwargs)

        self.parts += collected(members, map(result_of, members))


def _picked(batch: Any, members: Any) -> Any:
    first, last = int(members[0]), int(members[-1])
    if last - first + 1 > len(members):
        return batch[members]
    return batch if len(members) == len(batch) else batch[first : last + 1]


def _attempted_in_trace(traced: MemberTrace, work: Callable[[], Any]) -> Any:
    """Call ``attempted``, and restore the running trace if the work fails."""
    trace = traced.trace
    length, was_active, obstacle = len(trace.equations), trace.active, trace.obstacle
    result = attempted(work)
    if result is None and traced.is_nested:
        del trace.equations[length:]
        trace.active, trace.obstacle = was_active, obstacle
    return result


@permanent("_Mapped")
class _Mapped(Wrapper):
    def __init__(self, f: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        super().__init__(f)
        check_axes(in_axes, "in_axes")
        check_axes(out_axes, "out_axes")
        self._in_axes, self._out_axes = in_axes, out_axes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.trace is not None:
            context.trace.observer.hands_to_npgrad(args, kwargs)
        arguments, outer = Arguments(args, kwargs, self._in_axes), context.outermost
        form = max([Form.PLAIN, *map(form_of, flatten((args, kwargs))[0])])
        mapping = _MappedCall(self._f, arguments)
        context.outermost = outer or OutermostCall((args, kwargs))
        try:
            mapping.run()
            leaves, tree = joined(mapping.parts, self._out_axes)
        finally:
            context.outermost = outer
        return unflatten(tree, [_as_result(y, form) for y in leaves])


def _as_result(y: Any, form: Form) -> Any:
    if not is_data(y):
        return y
    return hand_back(
        y, Form.ARRAY if isinstance(y, Value) and type(y) not in HOST_CLASSES else form
    )


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that applies `f` to each member of a batch, and stacks the results.

    A *member* is one slice of the arguments along the mapped axis, such as one row of a matrix. The
    result is that of a Python loop over the members, but the members that take the same branches in
    `f` are computed together, by operations on whole arrays. `f` needs no rewriting.

    Parameters
    ----------
    f : callable
        Takes one member of each mapped argument. It returns an array, a number, or nested tuples,
        lists and dicts of them, with the same shapes for all members.
    in_axes : int, None or tuple, default 0
        The axis to map over, or ``None`` for an argument that all members share. A tuple has one
        entry for each positional argument, which may be a container like that argument. Keyword
        arguments are mapped over their first axis. A list of arrays is a container, in which each
        array is mapped.
    out_axes : int, None or container, default 0
        The axis of each result along which the members are stacked. Use ``None`` for a result that
        is the same for all members, and should get no such axis.

    Returns
    -------
    callable
        Takes the arguments of `f`, with one more axis in those that are mapped.

    Raises
    ------
    ValueError
        From a call of the returned function, if the mapped axes differ in size or are empty, or if
        the members give results of different shapes.

    See Also
    --------
    npgrad.jit : Compile a function, which may be one that `vmap` returned.
    npgrad.jacobian : Compute the derivatives of all the elements of a result.

    Notes
    -----
    If `f` draws random numbers, prints, writes to its arguments or has any other side effect, it is
    called once for each member, in order. That is no faster than a loop.

    A warning is issued once for a batch, and not for each member. `f` may get a copy of a member,
    so it should not change a mapped array through another variable, such as a global.

    Examples
    --------
    Apply a function to each row of a matrix:

    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.vmap(lambda row: row / np.sum(row))(np.array([[1.0, 3.0], [2.0, 2.0]]))
    array([[0.25, 0.75],
           [0.5 , 0.5 ]])

    Compute a gradient for each data point, with the same parameter for all:

    >>> def loss(w, x):
    ...     return (w * x) ** 2 if x > 0 else 0 * w
    >>> npgrad.vmap(npgrad.grad(loss), in_axes=(None, 0))(1.0, np.array([1.0, -1.0, 2.0]))
    array([2., 0., 8.])
    """
    return _Mapped(f, in_axes, out_axes)

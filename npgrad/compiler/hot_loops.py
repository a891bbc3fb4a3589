"""Decides when a loop is worth compiling, and when a compiled loop is worth entering.

Like ``policy.py``, this module counts work and never reads a clock, so that runs are reproducible.
"""

from __future__ import annotations

import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from npgrad.capture import loop_hooks
from npgrad.capture.iterator_state import items_left
from npgrad.capture.loop_hooks import LoopSite, Visit
from npgrad.compiler import loop_report
from npgrad.compiler.ir.faults import CompilerFault, warn_of
from npgrad.compiler.loop_report import LoopRecord
from npgrad.core import forks
from npgrad.core.context import context
from npgrad.core.tape import next_order
from npgrad.errors import Site

if TYPE_CHECKING:
    from npgrad.compiler.loops.compiled_loop import CompiledLoop
    from npgrad.compiler.loops.entry import Report
    from npgrad.compiler.loops.sources import Surroundings

# Work and costs are in the units of ``core/work.py``.
COMPILE_WORK = 1500  # A loop is hot once it costs this much in Python, over all its calls.
MIN_ITERATIONS = 32  # Compiling takes about as long as this many iterations in Python.
MIN_TRACED_ITERATIONS = 3
ENTRY_WORK = 40  # The cost of entering and leaving native code, forward and backward.
ELEMENTS_PER_UNIT = 400  # Elements of the inputs, which an entry copies and keeps.
PLAIN_STEP = 0.015  # The cost of one bytecode instruction on values that are not tracked.
MAX_TRANSLATIONS = 8  # For one loop. It gets more only in proportion to its work in Python.
FREE_COMPILING = 200_000  # The cost that they may have before that applies: about 1.5 seconds.
MAX_LOOPS = 256  # Beyond this, the loops that were compiled longest ago lose their code.
MAX_WAIT = 1 << 14  # The most iterations left to Python after entries that did not pay.
_FAILURES_TO_RELAX = 2

# Reasons for ``explain`` to give where a loop is not even translated.
_CALLS_A_SOLVER = "it calls a SciPy solver, which takes longer than the Python around it"
_IN_A_CALLBACK = "it runs in a function that a SciPy solver calls"
_TURNED_OFF = "compiling is turned off, by npgrad.no_compile, a debugger or a coverage tool"
_REPORTS_UNDERFLOW = "np.seterr or np.errstate is set to report underflow"


@dataclass(eq=False)
class Account:
    """The history of one loop, from which the decisions about it are made."""

    iterations: int = 0  # Only iterations in Python count.
    cost: float = 0.0  # The cost of one iteration in Python.
    # At the last measurement: the iterations so far, ``_work()``, and the items left.
    last_look: tuple[int, float, int | None] | None = None
    solves: int = 0  # The count of solver calls at the last look.
    is_hot: bool = False
    has_run: bool = False
    pause: int = 0  # Replaces the hook's own countdown while every iteration has to be counted.
    wait: int = 0  # How many iterations to leave to Python after an entry that did not pay.
    misfits: int = 0  # Consecutive visits at which no translation fitted.
    translations: int = 0
    refusals: int = 0
    spent: float = 0.0  # The cost of all translating and compiling so far.
    needs_consumer: bool = False  # Whether it yields in each iteration.
    hints: dict[Hashable, Any] = field(default_factory=dict)
    failures: Counter[Hashable] = field(default_factory=Counter)
    obstacle: tuple[str, Site | None] | None = None


_compiled: OrderedDict[LoopSite, list[CompiledLoop]] = OrderedDict()
_translating = forks.lock(awaited=True)


@contextmanager
def no_compile() -> Iterator[None]:
    """Turn off compilation in the current thread, for a block or a function.

    Inside it no loop is compiled, and a function from `npgrad.jit` simply calls the function that
    it wraps. Derivatives are computed as usual, only more slowly. Use it to step through a
    function, or to see whether compiling changes a result.

    It works in a ``with`` statement, or as the decorator ``@npgrad.no_compile()``, which applies
    to each call of a function.

    Yields
    ------
    None
        There is nothing to bind with ``as``.

    See Also
    --------
    npgrad.explain : Report which loops are compiled.
    npgrad.jit : Compile a whole function.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> fast = npgrad.jit(npgrad.grad(lambda x: np.sum(x**2)))
    >>> with npgrad.no_compile():
    ...     print(fast(np.array([1.0, 2.0])))
    [2. 4.]
    >>> fast.stats().traces
    0
    """
    before, context.compiles = context.compiles, False
    try:
        with loops_in_python():
            yield
    finally:
        context.compiles = before


@contextmanager
def loops_in_python() -> Iterator[None]:
    before, context.compiles_loops = context.compiles_loops, False
    try:
        yield
    finally:
        context.compiles_loops = before


def _work() -> float:
    """Return a total that grows with each recorded operation."""
    equations = len(getattr(context.trace, "equations", ()))
    return context.counts.loop_work + equations - next_order()


def _has_earned_a_translation(account: Account) -> bool:
    work = account.iterations * account.cost
    if account.translations >= MAX_TRANSLATIONS + work / (20 * COMPILE_WORK):
        return False
    is_early = account.translations < 3 and not account.refusals
    return is_early or account.spent <= FREE_COMPILING + work / 10


def _record(record: LoopRecord, compiled: CompiledLoop, report: Report) -> None:
    record.native += report.iterations
    record.ends += report.failure is None
    record.callbacks |= compiled.callbacks
    record.inner_loops |= compiled.inner_loops
    if report.failure is not None and report.reason is not None:
        record.stops[report.reason.text, report.failure.site] += 1


def _warm_up() -> int | None:
    setting = os.environ.get("NPGRAD_LOOP_WARMUP")
    return int(setting) if setting else None


@cache
def _modules() -> tuple[ModuleType, ModuleType, ModuleType]:
    """Import the translator on first use. The cache avoids the cost of an import at each entry."""
    with forks.importing:
        from npgrad.compiler.loops import entry, float_errors, sources

    return entry, float_errors, sources


class _Runner:
    """Implements capture's ``LoopRunner``."""

    def wants(self, site: LoopSite, iterator: Any) -> bool:
        if site.account is None:
            site.account = Account()
            loop_report.sites.add(site)
        account, choices, report = site.account, context.choices, context.loop_report
        if report is not None:
            report[site].visits += 1
            report[site].ends += items_left(iterator) == 0
            report[site].obstacle = account.obstacle
        if (
            not context.compiles_loops
            or context.listener
            or context.capture is None
            or sys.gettrace()
        ):
            if report is not None and context.capture is not None:
                report[site].obstacle = _IN_A_CALLBACK if context.listener else _TURNED_OFF, None
            return False
        if choices is not None:
            count = choices.iterations[site] = choices.iterations.get(site, 0) + 1
            if choices.is_repeating:
                return (site, count) in choices.loops
        account.iterations += 1
        if account.pause > 0:
            account.pause -= 1
            return False
        pause = self._pause(site, account, items_left(iterator))
        if choices is None and report is None:  # The hook itself counts these iterations.
            site.countdown, account.iterations = pause - 1, account.iterations + max(pause - 1, 0)
        else:
            account.pause = pause - 1
        return not pause

    def _pause(self, site: LoopSite, account: Account, left: int | None) -> int:
        """Return how many iterations to leave to Python, counting from the current one."""
        if left == 0:
            return 1
        if (warm_up := _warm_up()) is not None:
            return int(account.iterations <= warm_up)
        if not account.is_hot:
            return self._warm(site, account, left)
        is_short = left is not None and left * account.cost < ENTRY_WORK
        if is_short and not (context.trace and site.loop.children):
            return left + 1 if left is not None else 1
        return 0

    def _warm(self, site: LoopSite, account: Account, left: int | None) -> int:
        """Measure a loop that is not hot yet, and return how many iterations to leave to Python."""
        now, before = (account.iterations, _work(), left), account.last_look
        solves, account.solves = account.solves, context.counts.solves
        account.last_look = now
        if context.trace is not None and context.trace.active and left is not None:
            if left * (16 if site.loop.children else 1) >= MIN_ITERATIONS * (
                1 + bool(site.loop.children)
            ):
                account.is_hot, account.cost = True, ENTRY_WORK
                return 0
        is_next = before and before[0] + 1 == now[0] and (left is None or before[2] == left + 1)
        if not before or not is_next:
            return 1
        if account.solves > solves:
            account.obstacle = _CALLS_A_SOLVER, None
            return MAX_WAIT if left is None else left + 1
        account.cost = now[1] - before[1] - 1 + PLAIN_STEP * len(site.loop.body)
        total = account.iterations + (left or 0)
        is_heavy = site.loop.children and total >= 4 and account.cost * total >= 8 * COMPILE_WORK
        # A trace keeps each iteration that Python runs, and may well be about to meet many more.
        least = MIN_TRACED_ITERATIONS if context.trace and left is None else MIN_ITERATIONS
        work = COMPILE_WORK / 10 if context.trace else COMPILE_WORK
        if (total >= least or is_heavy) and account.cost * total >= work:
            account.is_hot = True
            return self._defer_to_outer(site, account, left)
        needed = max(least, work / max(account.cost, PLAIN_STEP)) - account.iterations
        pause = int(min(max(needed / 2, 1), max(account.iterations, 4), 1024))
        return pause if left is None else left + 1 if left < 4 * pause else pause

    def _defer_to_outer(self, site: LoopSite, account: Account, left: int | None) -> int:
        """Mark the enclosing loop as hot, since compiling that loop includes this one.

        Return how many iterations of this loop to leave to Python meanwhile.
        """
        outer = site.parent
        if outer is None or outer.is_off or outer.account is None or outer.account.is_hot:
            return 0
        outer.account.is_hot, outer.account.cost, outer.account.pause, outer.countdown = (
            True,
            ENTRY_WORK,
            0,
            0,
        )
        if left is None:
            return MIN_ITERATIONS
        return left + 1 if left * account.cost < 4 * COMPILE_WORK else 0

    def run(self, visit: Visit) -> int | None:
        entry, float_errors, sources = _modules()
        site, choices = visit.site, context.choices
        account: Account = site.account
        handling, surroundings = float_errors.handling(), sources.Surroundings(visit)
        if handling is None:
            account.obstacle = _REPORTS_UNDERFLOW, None
            self._back_off(site, account)
            return None
        if account.obstacle == (_REPORTS_UNDERFLOW, None):
            account.obstacle = None
        if account.needs_consumer and surroundings[sources.Source("consumer")] is None:
            if choices is None:
                loop_hooks.turn_off_until_fed(visit)
            return None
        if choices is not None and choices.is_repeating:
            compiled: Any = choices.loops[site, choices.iterations[site]]
            compiled = compiled if compiled.misfits(surroundings) is None else None
        else:
            compiled = self._translation_for(site, account, surroundings)
        if compiled is None:
            return None
        if choices is not None:
            choices.loops[site, choices.iterations[site]] = compiled
        report = entry.enter(compiled, surroundings, handling)
        if choices is None or not choices.is_repeating:
            self._learn(site, account, compiled, report)
        return report.target

    def _translation_for(
        self, site: LoopSite, account: Account, surroundings: Surroundings
    ) -> CompiledLoop | None:
        known = _compiled.get(site, [])
        hints: list[Hashable] = []
        for compiled in known:
            if (found := compiled.misfits(surroundings)) is None:
                account.misfits = 0
                return compiled
            hints += found if compiled is known[0] else []
        from npgrad.compiler.loops.compiled_loop import CompiledLoop, NotCompilable
        from npgrad.compiler.loops.interpreter import NO_CONSUMER

        account.misfits += 1
        is_traced = context.trace is not None and context.trace.active
        # The first iteration often has other types or aliases than the rest.
        if known and account.misfits == 1 and not hints and not (is_traced and site.loop.children):
            return None
        if not _has_earned_a_translation(account):
            account.obstacle = account.obstacle or (
                "the values that it reads keep changing their types",
                None,
            )
            self._back_off(site, account)
            return None
        account.hints |= dict.fromkeys(hints, True)
        account.translations += 1
        try:
            with _translating:
                compiled = CompiledLoop(surroundings, account.hints)
        except NotCompilable as obstacle:
            account.obstacle = str(obstacle), obstacle.site
            account.spent += obstacle.cost
            self._note(site, account)
            if str(obstacle) == NO_CONSUMER:
                account.needs_consumer = True
                return None
            account.refusals += 1
            site.is_off = (
                not account.has_run and account.refusals >= 3 and context.loop_report is None
            )
            account.wait = max(account.wait, account.refusals - 1) * 8
            self._back_off(site, account)
            return None
        except Exception as error:  # noqa: BLE001 - Python can still run the loop.
            site.is_off = True
            warn_of(CompilerFault(error))
            return None
        account.misfits, account.obstacle, account.spent = 0, None, account.spent + compiled.cost
        _compiled[site] = [compiled, *known[: MAX_TRANSLATIONS - 1]]
        _compiled.move_to_end(site)
        while len(_compiled) > MAX_LOOPS:
            _compiled.popitem(last=False)
        return compiled

    def _note(self, site: LoopSite, account: Account) -> None:
        if context.loop_report is not None:
            context.loop_report[site].obstacle = account.obstacle

    def _back_off(self, site: LoopSite, account: Account) -> None:
        account.wait = min(2 * account.wait + 1, MAX_WAIT)
        self._leave_to_python(site, account, account.wait - 1)

    def _leave_to_python(self, site: LoopSite, account: Account, count: int) -> None:
        if context.choices is None and context.loop_report is None:
            site.countdown, account.iterations = count, account.iterations + count
        else:
            account.pause = count

    def _learn(
        self, site: LoopSite, account: Account, compiled: CompiledLoop, report: Report
    ) -> None:
        """After an entry, drop an assumption that keeps failing, or back off if it did not pay."""
        saved = max(report.iterations * min(compiled.operations, 50), report.work / 32)
        if not report.is_tracked and context.trace is None:
            saved *= 4 * PLAIN_STEP
        context.counts.loop_work += saved
        account.has_run = True
        account.cost = max(account.cost, saved / max(report.iterations, 1) / 4)
        if context.loop_report is not None:
            _record(context.loop_report[site], compiled, report)
        if (reason := report.reason) is not None:
            if reason.assumption is not None and reason.assumption not in account.hints:
                account.failures[reason.assumption] += 1
                if account.failures[reason.assumption] >= _FAILURES_TO_RELAX:
                    account.hints[reason.assumption] = True
                    _compiled.pop(site, None)
                    account.wait = 0
                    return
        if saved >= ENTRY_WORK + report.elements / ELEMENTS_PER_UNIT or (
            report.iterations and _warm_up() is not None
        ):
            account.wait //= 2
        else:
            self._back_off(site, account)


loop_hooks.runs_loops_with(_Runner())

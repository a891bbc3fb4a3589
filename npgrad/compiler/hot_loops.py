"""Decides when a loop is worth compiling, and when a compiled one is worth entering.

Like ``policy.py`` it counts work and never reads a clock, so that a run repeats exactly.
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

# In the units of ``core/work.py``.
COMPILE_WORK = 1500  # What a loop has to cost in Python, in all its calls.
MIN_ITERATIONS = 32  # Compiling takes about as long as this many of them.
MIN_TRACED_ITERATIONS = 3
ENTRY_WORK = 40  # Of entering and leaving a compiled loop, in both directions.
ELEMENTS_PER_UNIT = 400  # Of its inputs, which it copies and keeps.
PLAIN_STEP = 0.015  # One instruction of bytecode on values that are not tracked.
MAX_TRANSLATIONS = 8  # For one loop. More have to be earned by its iterations.
FREE_COMPILING = 200_000  # The same for their cost, which is about a second and a half.
MAX_LOOPS = 256  # The least recently entered ones lose their code.
MAX_WAIT = 1 << 14  # Iterations, after entries that did not pay.
_FAILURES_TO_RELAX = 2


@dataclass(eq=False)
class Account:
    """What is known of one loop."""

    iterations: int = 0  # That ran in Python.
    cost: float = 0.0  # Of one of them.
    last_look: tuple[int, float, int | None] | None = (
        None  # The iterations, the work and what was left.
    )
    solves: int = 0  # The count of solver calls at that look.
    is_hot: bool = False
    has_run: bool = False
    pause: int = 0  # In place of the countdown of the hook, while each iteration has to be counted.
    wait: int = 0  # How many iterations the last entry that did not pay has left to Python.
    misfits: int = 0  # Visits in a row at which no translation fitted.
    translations: int = 0
    refusals: int = 0
    spent: float = 0.0  # On translating and compiling.
    needs_consumer: bool = False  # It yields in each iteration.
    hints: dict[Hashable, Any] = field(default_factory=dict)
    failures: Counter[Hashable] = field(default_factory=Counter)
    obstacle: tuple[str, Site | None] | None = None


_compiled: OrderedDict[LoopSite, list[CompiledLoop]] = OrderedDict()
_translating = forks.lock(awaited=True)


@contextmanager
def no_compile() -> Iterator[None]:
    """Run everything in this thread as plain Python: no loop is compiled, and ``jit`` does nothing.

    Use it to step through a function, or to see whether compiling changes a result. As a
    decorator, it applies to each call of a function.

    Examples
    --------
    >>> import numpy as np, npgrad
    >>> with npgrad.no_compile():
    ...     npgrad.jit(npgrad.grad(np.sum))(np.ones(2))
    array([1., 1.])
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
    """A total that grows with each recorded operation."""
    equations = len(getattr(context.trace, "equations", ()))
    return context.counts.loop_work + equations - next_order()


def _has_earned_a_translation(account: Account) -> bool:
    work = account.iterations * account.cost
    if account.translations >= MAX_TRANSLATIONS + work / (20 * COMPILE_WORK):
        return False
    is_early = account.translations < 3 and not account.refusals
    return is_early or account.spent <= FREE_COMPILING + work / 10


def _record(record: LoopRecord, compiled: CompiledLoop, report: Report) -> None:
    record.entries += 1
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
    """What runs a loop. It is loaded when first needed, and an import statement costs each time."""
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
        """How many iterations to leave to Python, from this one on."""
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
        if account.solves > solves:  # A solver takes longer than all the Python around it.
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
        """The loop around this one is compiled at its next iteration, and takes this one in."""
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
            self._back_off(site, account)
            return None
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
            account.obstacle = account.obstacle or ("what it reads keeps changing its type", None)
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

"""Translates a loop into a program, together with the requirements under which that may run."""

from __future__ import annotations

from collections.abc import Hashable

from npgrad.autodiff.branch_bytecode import leads_to_raise
from npgrad.capture.loop_hooks import LoopSite
from npgrad.compiler.loops import aliasing, inputs, local_classes
from npgrad.compiler.loops.delivery import Exit
from npgrad.compiler.loops.exits import Exporter
from npgrad.compiler.loops.float_errors import WithTests
from npgrad.compiler.loops.interpreter import Interpreter, TooLong
from npgrad.compiler.loops.outside_iterators import OutsideIterators
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.translation import OTHER_ORDERS, Hints, Translation
from npgrad.compiler.loops.values import UNCHANGED, Frame, Object, Retry, State, Unsupported
from npgrad.compiler.native.optimize import optimize
from npgrad.compiler.native.program import SUSPENDED, Block, Buffer, Control, Program
from npgrad.compiler.native.rewriter import Rewriter
from npgrad.compiler.native.routine import Routine
from npgrad.core import forks
from npgrad.errors import Site

_MAX_RETRIES = 40
# The cost of a step of the translator and of an instruction in LLVM, in the units of
# ``core/work.py``.
_PER_EFFORT, _PER_INSTRUCTION = 10, 70
# A path whose reason has one of these words is rarely taken, so it is a poor explanation of why a
# loop stays in Python.
_RARE = ("raise", "assert", "no such", "not among")


class NotCompilable(Exception):
    """Raised if no path through the loop can run as native code."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.site, self.cost = site, 0.0


class CompiledLoop:
    """A loop, translated for the objects that it finds at one visit of its head.

    Attributes
    ----------
    cost
        The cost of translating and compiling it, in the units of ``core/work.py``.
    operations
        What one pass through all of its code costs in Python.
    callbacks
        The operations for which it calls back into Python, each with its site.
    """

    def __init__(self, surroundings: Surroundings, hints: Hints) -> None:
        self.cost = 0.0
        try:
            t = self._translate(surroundings, hints)
        except NotCompilable as obstacle:
            obstacle.cost = self.cost
            raise
        self.operations, self.callbacks, self.inner_loops = t.operations, t.callbacks, t.inner_loops
        self.written_inputs = frozenset(t.written_inputs)
        self.routine = Routine(optimize(Rewriter(self._program).run()))
        self.needs_tests = False  # Whether to test each result for floating-point errors.
        self.cost += _PER_INSTRUCTION * sum(
            len(x.instructions) for x in self.routine.program.blocks
        )

    def _translate(self, surroundings: Surroundings, hints: Hints) -> Translation:
        site, effort = surroundings.visit.site, 0.0
        _expect_changes(site, hints)
        for _ in range(_MAX_RETRIES):
            t = Translation(surroundings, hints, effort)
            assembler = _Assembler(t, site)
            try:
                self._program = assembler.run()
            except Retry:
                continue
            except Unsupported as reason:
                raise NotCompilable(str(reason)) from None
            except (TooLong, RecursionError):
                raise NotCompilable(
                    "it has too much code, or too many different branches"
                ) from None
            finally:
                effort, self.cost = t.effort, _PER_EFFORT * t.effort
            self.interface, self.exits = t.interface, assembler.exits
            if self.misfits(surroundings) is not None:
                raise NotCompilable(
                    "an object that it changes is read-only, or shares memory with another one"
                )
            return t
        raise NotCompilable("its lists and variables keep changing their types")

    @forks.cached_property
    def tested(self) -> Routine:
        return Routine(optimize(WithTests(self._program).run()))

    def misfits(self, surroundings: Surroundings) -> list[Hashable] | None:
        """Return ``None`` if the program can run in these surroundings.

        Otherwise return the hints with which a new translation would fit the old surroundings and
        the new. The list may be empty.
        """
        hints: list[Hashable] = []
        for holds, hint, source in self.interface.requirements:
            try:
                if not holds(surroundings if source is None else surroundings[source]):
                    if hint is None:
                        return hints
                    hints.append(hint)
            except (AttributeError, LookupError, TypeError, ValueError):  # An object is missing.
                return hints
        return hints or None


def _expect_changes(site: LoopSite, hints: Hints) -> None:
    """Hint that each variable which this loop or an enclosing one assigns will vary."""
    loop, variables = site.loop, Source("variables")
    while loop.parent is not None:
        loop = loop.parent
    for step in (site.flow.steps[at] for at in loop.body):
        if step.name == "STORE_FAST":
            hints["varies", variables.then("field", step.arg)] = True
        elif step.name == "STORE_DEREF":
            hints["varies", Source("cell", None, step.arg).then("contents")] = True


class _Assembler:
    """Builds the whole program around the translated body: its entry, its pauses and its exits."""

    def __init__(self, t: Translation, site: LoopSite) -> None:
        self.t, self._site, self._last = t, site, Block()
        self.exits: list[Exit] = []
        self._outputs: list[Buffer] = []
        self._paused: dict[int, State] = {}
        self._iterators = OutsideIterators(t)

    def run(self) -> Program:
        t, b, site = self.t, self.t.b, self._site
        start = b.new_block(b.entry)
        t.variables = Object(dict, Source("variables"))
        t.state = State([Frame(site.flow, t.variables, {}, {}, [], site.loop.head)], {}, start)
        t.frame.scope = inputs.load(t, Source("globals"))
        t.frame.cells = {name: inputs.load(t, Source("cell", None, name)) for name in site.cells}
        # ``super()`` reads the first argument.
        read = {*site.flow.read_in(site.loop), site.flow.first_argument}
        for name in site.flow.live[site.loop.head] - read:
            source = Source("variables").then("field", name)
            if not inputs.is_numeric(t.surroundings[source]):  # Its type does not matter.
                t.loaded[source] = UNCHANGED
        stack = [Source("stack", None, i) for i in range(site.depth)]
        # The bottom of the stack keeps the iterators in the state until the loop is left.
        t.frame.stack.append(self._iterators.load_all(stack[-1] if site.is_for else None))
        t.frame.stack += [inputs.load(t, source) for source in stack]
        versions, edges = Interpreter(t).rolled(site.loop, t.pause(), "state", self._at_head)
        self._require_progress([version.block for version in versions])
        for state in self._paused.values():
            self._leave(state, None, False)
        exhausted = site.flow.steps[site.loop.head].arg if site.is_for else None
        for target, state in edges:
            if target in site.exits or (target == exhausted and target not in site.exits):
                self._leave(
                    state,
                    site.exits.index(target) if target in site.exits else None,
                    target not in site.exits,
                )
            else:
                t.follow(state)
                t.stop(Unsupported("it exits from inside an inner loop or an expression"))
        if t.assumes_c_order and t.has_other_orders and OTHER_ORDERS not in t.hints:
            t.retry(OTHER_ORDERS)
        aliasing.require_no_aliases(t)
        local_classes.require_those_in_use(t)
        b.resume(b.entry)
        b.entry.condition = b.load(t.control, int(Control.RESUME))
        resumptions = [Block(targets=[version.block]) for version in versions]
        b.entry.targets = [start, *resumptions]
        blocks = [b.entry, *resumptions, *b.blocks[1:], self._last]
        outputs = [*dict.fromkeys(self._outputs), *t.interface.ties.values()]
        return Program(blocks, list(t.interface.inputs), outputs, t.control)

    def _at_head(self, version: int) -> None:
        t, b = self.t, self.t.b
        if not version:
            self._paused.clear()
        goes_on, suspends = b.branch(b.effect("tape_is_full", [], None, "b"))
        b.store(t.control, int(Control.RESUME), version + 1)
        b.store(t.control, int(Control.EXIT), SUSPENDED)
        suspends.targets = [self._last]
        b.resume(goes_on)
        count = b.load(t.control, int(Control.ITERATION))
        goes_on, pauses = b.branch(b.op("le", b.load(t.control, int(Control.LIMIT)), count))
        self._paused[version] = t.state.copy(pauses)
        b.resume(goes_on)
        b.store(t.control, int(Control.ITERATION), b.op("add", count, 1))

    def _leave(self, state: State, target: int | None, is_exhausted: bool) -> None:
        t = self.t
        t.follow(state)
        exporter = Exporter(t, target, is_exhausted)
        try:
            self.exits.append(exporter.run(self._iterators))
        except Unsupported as reason:
            t.stop(reason)
            return
        self._outputs += exporter.buffers
        t.b.store(t.control, int(Control.EXIT), len(self.exits) - 1)
        t.b.jump(self._last)

    def _require_progress(self, heads: list[Block]) -> None:
        blocks = self.t.b.blocks
        if not any(
            target in heads
            for block in blocks[blocks.index(heads[0]) if heads else len(blocks) :]
            for target in block.targets
        ):
            guards = (x for block in blocks for x in block.instructions if x.op == "guard")
            failing = [(x.data.text, x.site) for x in guards if x.args[0].value is False]
            # Paths that ended earlier were side branches, so the last one to end is the obstacle.
            causes = [*reversed(self.t.stops), *failing]
            always = "it always ends in its first iteration", None
            raise NotCompilable(*min(causes, key=_is_rare, default=always))


def _is_rare(cause: tuple[str, Site | None]) -> bool:
    """Return whether a path ends for a reason that seldom applies, such as a failed check."""
    text, site = cause
    return any(word in text for word in _RARE) or (site is not None and leads_to_raise(*site))

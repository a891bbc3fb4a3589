"""What all parts of the translator share: the builder, the current path and the requirements."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from npgrad.autodiff.ties import Kind
from npgrad.compiler.loops import stand_ins
from npgrad.compiler.loops.sources import Source, Surroundings
from npgrad.compiler.loops.values import (
    IDENTITY,
    Array,
    Constant,
    Frame,
    Invoke,
    Number,
    Object,
    Retry,
    State,
    Symbol,
    Unsupported,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.elements import Element
from npgrad.compiler.native.program import INT64, Block, Buffer, Control, Instruction, Reason
from npgrad.errors import Site

Hints = dict[Hashable, Any]  # What earlier translations and runs of one loop have shown.
EXACT_ALIASES = "arrays that are one object share one buffer"
OTHER_ORDERS = "NumPy would lay some results out in another order, so a reshape may be a copy"
_IDENTITIES_PER_TICK = 1 << 20


class Requirement(NamedTuple):
    """A test of the surroundings. If it fails, the next translation gets its ``hint``."""

    holds: Callable[[Any], Any]
    hint: Hashable = None
    source: Source | None = None  # If set, ``holds`` gets this object and not the surroundings.


@dataclass
class Interface:
    """The connection between a program and the objects around the loop."""

    requirements: list[Requirement] = field(default_factory=list)
    inputs: dict[Buffer, Callable[[Surroundings], Any]] = field(default_factory=dict)
    arrays: dict[Buffer, Source] = field(default_factory=dict)  # The inputs that are arrays.
    objects: dict[int, Object] = field(default_factory=dict)  # By their ids at translation.
    generators: list[Source] = field(default_factory=list)  # Random generators.
    # The methods that native code calls directly, each as a position in ``generators`` and a name.
    samplers: list[tuple[int, str]] = field(default_factory=list)
    # The outside objects with the identities -1, -2 and so on.
    identities: list[Source] = field(default_factory=list)
    changed_columns: dict[Source, Any] = field(default_factory=dict)
    # Dicts that gain keys, with their ``KeyTable``.
    grown_dicts: dict[Source, Any] = field(default_factory=dict)
    row_sources: list[Source] = field(default_factory=list)  # Lists of mutable objects.
    stacked: list[Source] = field(default_factory=list)  # Lists of arrays.
    # The inputs that stack a list of arrays.
    rows: dict[Buffer, Source] = field(default_factory=dict)
    ties: dict[tuple[Kind, Site], Buffer] = field(default_factory=dict)


class Translation:
    """One attempt to turn a loop into a program."""

    state: State
    variables: Object  # The local variables of the function that contains the loop.

    def __init__(self, surroundings: Surroundings, hints: Hints, effort: float = 0) -> None:
        self.effort = effort  # The translator's own work so far, in bytecode instructions.
        self.surroundings, self.hints = surroundings, hints
        self._read_only: set[Buffer] = set()
        self.b = Builder(self._read_only)
        self.interface = Interface()
        self.stops: list[tuple[str, Site | None]] = []  # Why and where paths have ended, in order.
        self.control = Buffer(INT64, len(Control), "state")
        self.loaded: dict[Hashable, Any] = {}  # A cache of the symbols and columns for each source.
        self.origins: dict[Symbol, Source] = {}
        self.tables: dict[Object, list[Any]] = {}  # The columns of the outside lists that grow.
        self.rewritten: set[Object] = set()  # The tables whose original items may change.
        # The outside objects' fields that are set.
        self.written: dict[tuple[Object, Any], None] = {}
        self.written_inputs: dict[Buffer, None] = {}
        self.shared_inputs: set[Buffer | Object] = set()
        self.operations = 0.0  # A measure of what the loop's code costs in Python.
        self.callbacks: dict[str, Site | None] = {}  # The operations without native code.
        self.inner_loops: dict[Site, None] = {}
        self.local_classes: dict[type, Source] = {}
        # Classes used as values, and not only for their methods.
        self.classes_in_use: set[type] = set()
        self.assumes_c_order = self.has_other_orders = False
        # Sums that ``is_magnitude`` recognises. Their derivative vanishes at 0, though they are not
        # constant there.
        self.sums_of_squares: set[Instruction] = set()
        self._clock, self._allocations = Buffer(INT64, 1, "state"), 0

    @property
    def frame(self) -> Frame:
        return self.state.frames[-1]

    @property
    def origin(self) -> Hashable:
        """The current place in the code, with the calls that have led to it."""
        return tuple((frame.flow, frame.position) for frame in self.state.frames)

    def follow(self, state: State) -> None:
        """Continue translating along the path of ``state``."""
        self.state = state
        self.b.resume(state.block)

    def pause(self) -> State:
        """Return the state of the current path, so that it can be followed later."""
        self.state.block = self.b.block
        return self.state

    def retry(self, hint: Hashable, value: Any = True) -> NoReturn:
        self.hints[hint] = value
        raise Retry

    def require(self, source: Source, test: Callable[[Any], Any], hint: Hashable = None) -> None:
        self.interface.requirements.append(Requirement(test, hint, source))

    def require_both(self, a: Source, b: Source, test: Callable[[Any, Any], Any]) -> None:
        self.interface.requirements.append(Requirement(lambda s: test(s[a], s[b])))

    def input(
        self,
        dtype: Any,
        size: int | None,
        get: Callable[[Surroundings], Any],
        is_array: bool = False,
    ) -> Buffer:
        buffer = Buffer(np.dtype(dtype), size, "input")
        self.interface.inputs[buffer] = get
        if not is_array:
            self._read_only.add(buffer)
        return buffer

    def integer_input(self, get: Callable[[Surroundings], Any]) -> Instruction:
        return self.b.load(self.input(INT64, 1, get))

    def guard(self, condition: Operand, text: str, assumption: Hashable = None) -> None:
        """Stop the native code unless a condition holds. ``text`` is the reason for the user.

        If the guard only protects a shortcut, ``assumption`` is the hint that drops that shortcut.
        """
        if self.b.constant(condition).value is False and not assumption and not self.b.in_kernel:
            raise Unsupported(text)
        self.b.guard(condition, Reason(text, assumption))

    def stop(self, reason: Unsupported) -> None:
        """End the current path with a guard that always fails."""
        self.b.effect("guard", [False], Reason(str(reason)))
        self.stops.append((str(reason), self.b.site))

    def number(self, x: Element, kind: type) -> Number:
        return Number(x, frozenset({kind}), self.b.constant(tag_of(kind)))

    def literal(self, value: Any) -> Number:
        if type(value) in (int, np.uint64) and not -(2**63) <= value < 2**63:
            raise Unsupported("an integer does not fit in 64 bits")
        if not elements.is_supported(np.dtype(type(value))):
            raise Unsupported(f"it computes with numbers of type {type(value).__name__}")
        return self.number(elements.constant(self.b, value), type(value))

    def integer(self, x: Operand) -> Number:
        return self.number(self.b.constant(x), int)

    def boolean(self, x: Operand) -> Number:
        return self.number(self.b.constant(x), bool)

    def new(self, kind: Any, fields: dict[Any, Any]) -> Object:
        made = Object(kind, None, self.origin)
        is_container = isinstance(kind, type) and (
            kind in (list, dict) or kind.__module__ != "builtins"
        )
        self.state.heap[made] = (
            {IDENTITY: self.integer(self.new_identity())} | fields if is_container else fields
        )
        return made

    def set(self, obj: Object, key: Any, value: Symbol) -> None:
        if obj in self.state.shared or obj in self.shared_inputs:
            raise Unsupported("it changes an object that it has appended to a list")
        if obj.source is not None:
            self.written[obj, key] = None
        self.state.heap[obj] = {**self.state.heap.get(obj, {}), key: value}

    def tick(self) -> None:
        """Begin an iteration, so that the objects created from now on get new identities."""
        b = self.b
        b.store(self._clock, 0, b.op("add", b.load(self._clock), _IDENTITIES_PER_TICK))

    def new_identity(self) -> Instruction:
        self._allocations += 1
        return self.b.op("add", self.b.load(self._clock), self._allocations)

    def input_identity(self, source: Source) -> int:
        known = self.interface.identities
        known += [source] * (source not in known)
        return -1 - known.index(source)

    def invoke(self, function: Symbol, *args: Symbol) -> Invoke:
        return Invoke(function, args)

    def stand_in(self, name: str, *args: Symbol, **keywords: Symbol) -> Invoke:
        """Return a call of the function ``name`` in ``stand_ins.py``."""
        return Invoke(Constant(getattr(stand_ins, name)), args, keywords)

    def share(self, buffer: Buffer) -> None:
        """Forbid writes to a buffer, since a copy is about to represent the same Python array."""
        self.state.shared |= {buffer}
        if buffer.role == "input":
            self.shared_inputs.add(buffer)
            if buffer in self.written_inputs:
                self.separate()

    def before_write(self, array: Array) -> None:
        buffer = array.buffer
        if not array.is_writable:
            raise Unsupported("it writes to an array that is read-only, or is an item of a list")
        if buffer in self.state.shared or buffer in self.shared_inputs:
            self.separate()
        if buffer.role == "input":
            self.written_inputs[buffer] = None
        self.b.writes += 1

    def separate(self) -> NoReturn:
        """Handle a write to a shared array: retry with exact aliasing, or give up if that is on."""
        if EXACT_ALIASES not in self.hints:
            self.retry(EXACT_ALIASES)
        raise Unsupported("it changes, or keeps a view of, an array that it also appends to a list")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Instruction], None]]:
        """Write a native loop. Yield a function that exits the loop unless a condition holds."""
        b, head, ways_out = self.b, Block(starts_loop=True), list[Block]()
        b.jump(head)
        b.start(head)
        yield lambda condition: ways_out.append(b.branch(condition)[0])
        b.jump(head)
        [after] = ways_out
        b.blocks.remove(after)
        b.start(after)

    @contextmanager
    def counted(self, length: Operand) -> Iterator[Instruction]:
        """Write a native loop whose iterations may depend on each other, and yield its index."""
        b, counter = self.b, Buffer(INT64)
        b.store(counter, 0, 0)
        with self.repeat() as go_on_if:
            index = b.load(counter)
            go_on_if(b.op("lt", index, length))
            yield index
            b.store(counter, 0, b.op("add", index, 1))

    def all_of(self, conditions: Sequence[Operand]) -> Instruction:
        result = self.b.constant(True)
        for condition in conditions:
            result = self.b.op("and", result, condition)
        return result

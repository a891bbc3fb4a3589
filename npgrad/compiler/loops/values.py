"""What the translator holds in place of the Python objects of a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.control_flow import Flow
from npgrad.compiler.loops.sources import Source
from npgrad.compiler.native.builder import static_size
from npgrad.compiler.native.elements import Element
from npgrad.compiler.native.program import Block, Buffer, Instruction

Kinds = frozenset[type]
REALS: Kinds = frozenset({int, float, np.int64, np.float64})
BOOLS: Kinds = frozenset({bool, np.bool_})
COMPLEXES: Kinds = frozenset({complex, np.complex128})
IS_FLOAT, IS_NUMPY = 1, 2  # The bits of a tag.


class Unsupported(Exception):
    """Native code stops where it would do this, and Python runs that iteration."""


class Retry(Exception):
    """The hints have changed, so the translation starts again."""


def family(kind: type) -> Kinds:
    """The types that can share a variable with this one. A tag tells them apart."""
    return next((x for x in (REALS, BOOLS, COMPLEXES) if kind in x), frozenset({kind}))


def tag_of(kind: type) -> int:
    return IS_FLOAT * (np.dtype(kind).kind in "fc") + IS_NUMPY * issubclass(kind, np.generic)


def dtype_of(kinds: Kinds) -> np.dtype[Any]:
    """That of the value of a number which may have any of these types."""
    return np.dtype(max(kinds, key=lambda kind: tag_of(kind) & IS_FLOAT))


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar, whose type is the one among ``kinds`` that has its ``tag``.

    So ``total = 0`` and ``total += x`` need no separate code for the first iteration.
    """

    x: Element
    kinds: Kinds
    tag: Instruction

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.kinds)

    @property
    def value(self) -> Any:
        """The number itself if it is a constant, and else ``None``."""
        parts = [part.value for part in (self.x if isinstance(self.x, tuple) else [self.x])]
        if len(self.kinds) > 1 or None in parts:
            return None
        [kind] = self.kinds
        return kind(complex(*parts) if len(parts) == 2 else parts[0])


class Formula(NamedTuple):
    """How to compute an element of a fresh array, so that its consumer need not load it."""

    element: Callable[[Sequence[Instruction]], Element]
    reads: Sequence[Array]
    writes: int  # It holds for as long as the builder's count of writes is this.
    depth: int


@dataclass(frozen=True, eq=False)
class Array:
    """A strided view of a buffer.

    Attributes:
        identity: Equal for two arrays that are one object. That of an input is negative.
        is_whole: It is the array for which the buffer was made, and not a view of that.
    """

    buffer: Buffer
    dtype: np.dtype[Any]
    offset: Instruction
    shape: tuple[Instruction, ...]
    strides: tuple[Instruction, ...]
    identity: Instruction
    is_whole: bool = False
    is_writable: bool = True
    formula: Formula | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        return static_size(self.shape)


@dataclass(frozen=True, eq=False)
class Constant:
    """An object that is the same on every run, such as a string, a class or a NumPy function."""

    value: Any


@dataclass(frozen=True, eq=False)
class Tuple:
    items: tuple[Symbol, ...]
    kind: type = tuple  # It may also be ``slice``, ``range`` or a named tuple.


@dataclass(frozen=True, eq=False)
class Object:
    """Something that can change: a list, a dict, an instance, a cell or an iterator.

    Its fields are in the heap of a state. If it has a ``source``, it exists before the loop, and
    the heap holds only the fields that the loop has set.

    Attributes:
        origin: For one that the loop makes: the place, by which hints refer to it.
        scope: The loop that was running there.
    """

    kind: Any
    source: Source | None = None
    origin: Any = None
    scope: object = None


@dataclass(frozen=True, eq=False)
class Row:
    """One of many like objects from a long list. Each of their fields is gathered as an array."""

    source: Source  # It gives the list of them all.
    index: Instruction
    kind: type


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function whose bytecode is translated."""

    code: CodeType
    scope: Symbol  # Its globals. Those of a stand-in are a constant.
    cells: tuple[Symbol, ...] = ()
    defaults: Symbol | None = None
    keyword_defaults: Symbol | None = None
    source: Source | None = None


@dataclass(frozen=True, eq=False)
class Method:
    """A function with its first argument. A built-in method is known by its name."""

    function: Symbol
    this: Symbol


Symbol = Number | Array | Constant | Tuple | Object | Row | Function | Method
NONE = Constant(None)
IDENTITY, FACTORY = object(), object()  # Keys in the heap: of any container, and of a defaultdict.
NULL, UNBOUND = Constant(object()), Constant(object())  # On the stack; in a variable or a field.
UNCHANGED = Constant(object())  # In a variable whose old value only code after the loop may read.


@dataclass(frozen=True)
class Invoke:
    """In place of a result: that of this call, which may take several paths."""

    function: Symbol
    args: Sequence[Symbol]
    keywords: Mapping[str, Symbol] = field(default_factory=dict)


@dataclass(frozen=True)
class Fork:
    """In place of a result: that of the first case whose condition holds. One of them has to."""

    cases: Sequence[tuple[Instruction, Callable[[], Result]]]


@dataclass(frozen=True)
class Resume:
    """In place of a result: the next item of a generator, or ``UNBOUND`` at its end."""

    generator: Object


@dataclass(frozen=True)
class Then:
    """In place of a result: ``second`` of that of ``first``, on each path that this may take.

    Paths may meet in between, so the values that ``second`` needs are ``held`` on the stack.
    """

    first: Callable[[], Result]
    second: Callable[[Symbol, Sequence[Symbol]], Result]
    held: Sequence[Symbol] = ()


Result = Symbol | Invoke | Fork | Resume | Then


@dataclass(eq=False)
class Frame:
    """A running function. The variables of the loop's own one are fields of an outside object."""

    flow: Flow
    scope: Symbol
    cells: dict[str, Symbol]
    variables: dict[str, Symbol]
    stack: list[Symbol] = field(default_factory=list)
    position: int = 0

    def copy(self) -> Frame:
        parts = dict(self.cells), dict(self.variables), list(self.stack)
        return Frame(self.flow, self.scope, *parts, self.position)


Fields = Mapping[Any, Any]


@dataclass(eq=False)
class State:
    """All that is known on one path, at the end of a block.

    Attributes:
        shared: The buffers and objects that have a copy which stands for the same Python object,
            so that neither may be changed.
    """

    frames: list[Frame]
    heap: dict[Object, Fields]
    block: Block
    shared: frozenset[Buffer | Object] = frozenset()

    def copy(self, block: Block) -> State:
        return State([frame.copy() for frame in self.frames], dict(self.heap), block, self.shared)

"""The symbols and states that represent the Python objects of a loop during its translation."""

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
IS_FLOAT, IS_NUMPY = 1, 2  # The bits of a tag, which gives a number's type at run time.


class Unsupported(Exception):
    """Raised where a path cannot be compiled. Native code stops, and Python runs the iteration.

    ``npgrad.explain`` shows the message to the user after the word "because". In the message, "it"
    is the loop.
    """


class Retry(Exception):
    """Raised when the hints have changed, so that the translation has to start again."""


def family(kind: type) -> Kinds:
    """Return the types that can share a variable with ``kind``. A tag tells them apart."""
    return next((x for x in (REALS, BOOLS, COMPLEXES) if kind in x), frozenset({kind}))


def tag_of(kind: type) -> int:
    return IS_FLOAT * (np.dtype(kind).kind in "fc") + IS_NUMPY * issubclass(kind, np.generic)


def dtype_of(kinds: Kinds) -> np.dtype[Any]:
    """Return the dtype that stores a number which may have any of these types."""
    return np.dtype(max(kinds, key=lambda kind: tag_of(kind) & IS_FLOAT))


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar. Its type at run time is the member of ``kinds`` that matches ``tag``.

    With a tag, ``total = 0`` followed by ``total += x`` needs no separate code for the first
    iteration, in which ``total`` is still an int.
    """

    x: Element
    kinds: Kinds
    tag: Instruction

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.kinds)

    @property
    def value(self) -> Any:
        """The Python or NumPy scalar if the number is a constant, and otherwise ``None``."""
        parts = [part.value for part in (self.x if isinstance(self.x, tuple) else [self.x])]
        if len(self.kinds) > 1 or None in parts:
            return None
        [kind] = self.kinds
        return kind(complex(*parts) if len(parts) == 2 else parts[0])


class Formula(NamedTuple):
    """How to compute an element of a new array, so that an operation need not load it."""

    element: Callable[[Sequence[Instruction]], Element]
    reads: Sequence[Array]
    writes: int  # The formula is valid only while the builder's count of writes equals this.
    depth: int


@dataclass(frozen=True, eq=False)
class Array:
    """A strided view of a buffer.

    Attributes
    ----------
    identity
        Equal for two arrays that are the same Python object. It is negative for an input.
    is_whole
        Whether this is the array for which the buffer was allocated, and not a view of that array.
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
    """A mutable object: a list, a dict, an instance, a cell or an iterator.

    Its fields are in the heap of a state. If it has a ``source``, it exists before the loop, and
    the heap holds only the fields that the loop has set.

    Attributes
    ----------
    origin
        For an object that the loop creates, the place in the code where it does so. Hints refer to
        the object by that place.
    """

    kind: Any
    source: Source | None = None
    origin: Any = None


@dataclass(frozen=True, eq=False)
class Row:
    """An item of a long list of similar objects, whose fields are gathered as columns."""

    source: Source  # Leads to the whole list.
    index: Instruction
    kind: type


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function whose bytecode is translated."""

    code: CodeType
    scope: Symbol  # The globals. For a stand-in they are a ``Constant``.
    cells: tuple[Symbol, ...] = ()
    defaults: Symbol | None = None
    keyword_defaults: Symbol | None = None
    source: Source | None = None


@dataclass(frozen=True, eq=False)
class Method:
    """A bound method. For a built-in method, ``function`` is a ``Constant`` with its name."""

    function: Symbol
    this: Symbol


Symbol = Number | Array | Constant | Tuple | Object | Row | Function | Method
NONE = Constant(None)
# Keys of special fields in the heap: a container's identity, and a defaultdict's factory.
IDENTITY, FACTORY = object(), object()
# NULL is CPython's marker on the stack. UNBOUND marks a variable or a field without a value.
NULL, UNBOUND = Constant(object()), Constant(object())
# Marks a variable whose old value only the code after the loop may read.
UNCHANGED = Constant(object())


@dataclass(frozen=True)
class Invoke:
    """A deferred result: the value of a call, which may take several paths."""

    function: Symbol
    args: Sequence[Symbol]
    keywords: Mapping[str, Symbol] = field(default_factory=dict)


@dataclass(frozen=True)
class Fork:
    """A deferred result: the value of the first case whose condition holds. One of them must."""

    cases: Sequence[tuple[Instruction, Callable[[], Result]]]


@dataclass(frozen=True)
class Resume:
    """A deferred result: the next item of a generator, or ``UNBOUND`` if it is exhausted."""

    generator: Object


@dataclass(frozen=True)
class Then:
    """A deferred result: ``second`` applied to the value of ``first``, on each of its paths.

    Paths may merge in between, which replaces their symbols. So the symbols that ``second`` needs
    are ``saved`` on the stack, and it receives their updated versions.
    """

    first: Callable[[], Result]
    second: Callable[[Symbol, Sequence[Symbol]], Result]
    saved: Sequence[Symbol] = ()


Result = Symbol | Invoke | Fork | Resume | Then


@dataclass(eq=False)
class Frame:
    """The frame of a running function.

    For the function that contains the loop, the variables are not here but in the fields of the
    outside object ``Translation.variables``.
    """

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
    """Everything that is known on one path, at the end of a basic block.

    Attributes
    ----------
    shared
        The buffers and objects of which a copy represents the same Python object. Neither the
        original nor the copy may be changed.
    """

    frames: list[Frame]
    heap: dict[Object, Fields]
    block: Block
    shared: frozenset[Buffer | Object] = frozenset()

    def copy(self, block: Block) -> State:
        return State([frame.copy() for frame in self.frames], dict(self.heap), block, self.shared)

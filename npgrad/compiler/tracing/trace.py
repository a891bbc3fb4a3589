"""The level that records every primitive, differentiable or not, as an equation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from npgrad.autodiff.cotangents import Chunks
from npgrad.capture.entered_functions import is_called_by_a_library, is_installed
from npgrad.capture.shadow_buffers import owner_of
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import (
    assume_constant,
    equality_test,
    expect_real,
    expect_type,
    expect_value,
)
from npgrad.compiler.ir.lengths import as_variable
from npgrad.compiler.ir.verify import verified
from npgrad.compiler.tracing.arguments import flatten_arguments, is_input
from npgrad.compiler.tracing.closed_over_ndarrays import ClosedOverArray
from npgrad.compiler.tracing.constants import Constants
from npgrad.compiler.tracing.jacobian_loop import record_loop
from npgrad.compiler.tracing.length_reads import LengthReads
from npgrad.compiler.tracing.observer import Observer
from npgrad.compiler.tracing.outside_state import OutsideState
from npgrad.compiler.tracing.sections import Section
from npgrad.core.context import context
from npgrad.core.escape_guards import TEXT
from npgrad.core.levels import Level, TraceNode, Tracker
from npgrad.core.primitive import Primitive
from npgrad.core.values import PYTHON_NUMBERS, Value, is_array, nodes_of, raw, snapshot, wrap
from npgrad.errors import describe_site, describe_type, user_site
from npgrad.transforms.context import PassMaker


class Traced(TraceNode):
    """A value's node on a trace: its variable, and what matters only while tracing."""

    __slots__ = ("var", "varies")

    def __init__(self, level: Level, var: Var, varies: bool, in_array: bool) -> None:
        self.level, self.var, self.in_array = level, var, in_array
        self.varies = varies  # Whether it depends on an argument.


class Trace(Level):
    """The level that records operations as equations. It is always the outermost level.

    It implements the tracer protocols that the core, capture and the transforms declare.

    Parameters
    ----------
    outside : OutsideState, optional
        Watches what the Python code reads. Without it, all such values are taken to be constant.
    keeps_derivatives : bool
        Whether to record what is needed to differentiate the graph later.
    """

    rank = 0
    differentiates = False

    def __init__(
        self, outside: OutsideState | None = None, keeps_derivatives: bool = False
    ) -> None:
        self.active, self.keeps_derivatives = True, keeps_derivatives
        self.observer = Observer(self, outside)
        self.constants = Constants()
        self.length_reads = LengthReads()
        self._first_selection: Var | None = None  # The first array whose shape depends on data.
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.sections: list[Section] = []  # One is open for each member that ``vmap`` is tracing.
        # The closed-over ndarrays that are inputs, by id.
        self.array_inputs: dict[int, ClosedOverArray] = {}
        self.obstacle: str | None = None  # Why the function cannot be replayed.
        self.stopped_in_a_package = False  # Whether the obstacle arose in an installed package.
        self.reusable = True  # False if this call cannot be replayed, although a later one may.
        # The arrays that were given to untraced code, each with a copy to detect a write.
        self.handed_out: list[tuple[Any, Any]] = []

    def new_node(self, data: Any, varies: bool = True, in_array: bool = False) -> Traced:
        """Return a node with a new variable, which the caller has to define."""
        return Traced(self, Var.like(data), varies, in_array)

    def new_input(self, data: Any, varies: bool = True, in_array: bool = False) -> Traced:
        node = self.new_node(data, varies, in_array)
        self.inputs.append(node.var)
        return node

    def node_of(self, x: Any) -> Traced | None:
        for node in nodes_of(x):
            if node.level is self:
                return node  # type: ignore[return-value]
        return None

    def constant(self, x: Any) -> Traced:
        data = raw(x)
        if self.array_inputs and type(data) is np.ndarray:
            self.guard_contents(data)  # Code without hooks has handed it to an operation.
        return Traced(self, self.constants.var(data), False, False)

    def var_of(self, x: Any) -> Var:
        return (self.node_of(x) or self.constant(x)).var

    @verified
    def graph(self, outputs: list[Var]) -> Graph:
        """Return the graph of all that has been recorded."""
        return Graph(self.inputs, self.equations, outputs)

    def record(
        self,
        op: Primitive,
        operands: Sequence[Any],
        raws: list[Any],
        parents: Sequence[Tracker | None],
        options: dict[str, Any],
        outs: Sequence[Value],
    ) -> None:
        if "raise" in np.geterr().values():
            self.abandon(
                "np.errstate or np.seterr is set to raise floating-point errors, which compiled "
                "code would not detect"
            )
        sources, varies, in_array = [], False, False
        for slot, parent in enumerate(parents):
            node: Traced = parent or self.constant(operands[slot])  # type: ignore[assignment]
            sources.append(node.var)
            varies |= node.varies
            in_array |= node.in_array
        results = tuple(map(Var.like, map(raw, outs))) if op.multiple else (Var.like(outs[0]._raw),)
        site = user_site(3) if self.keeps_derivatives else None
        if site is not None and not (context.recording or op.constant):
            for x in operands:
                self.assume_constant(x, only_for_backward=True)
        self.equations.append(equation := Equation(op, tuple(sources), options, results, site))
        guard = expect_type if op.dynamic else None
        if op.ufunc is np.power and results[0].kind in (float, complex):
            guard = expect_real if results[0].kind is float else expect_type
        elif (
            op.view
            and len(sources) > 1
            and any(x.dtype == bool and x.value is None for x in sources[1:])
        ):
            guard = expect_type  # A mask decides how many elements are read.
        for index, var in enumerate(results):
            if guard is not None:
                expected = {"kind": var.kind, "shape": var.shape, "dtype": var.dtype}
                self.equations.append(Equation(guard, (var,), expected, (var.fresh(),)))
                var = self.equations[-1].out
                if var.shape and self._first_selection is None and not self.sections:
                    self._first_selection = var
            is_wrapped = in_array and var.kind not in PYTHON_NUMBERS
            outs[index]._nodes += (Traced(self, var, varies, is_wrapped),)
        for section in self.sections:
            section.note(equation, operands, list(map(self.var_of, outs)))

    def before_write(self, target: Any, sources: Sequence[Any]) -> None:
        for section in self.sections:
            if (node := self.node_of(target)) is not None:
                variables = [each.var for each in map(self.node_of, sources) if each]
                section.before_write(node.var, raw(target), variables)

    def escape(self, value: Value, how: str) -> None:
        node = self.node_of(value)
        assert node is not None
        if node.varies and how is TEXT and self.observer.is_formatting:
            self.observer.has_formatted = True
            return
        if node.varies and (how is TEXT or node.var.dtype.kind in "fc"):
            self.abandon(f"a {describe_type(value._raw)} value that depends on its arguments {how}")
            return
        copy = snapshot(value._raw)
        self.equations.append(Equation(expect_value, (node.var,), {"value": copy}, ()))
        if is_array(copy):
            self.handed_out.append((value._raw, copy))

    def read_shape(
        self, x: Any, reader: CodeType | None, as_it_is: bool = False
    ) -> tuple[Any, ...]:
        return self.length_reads.read(
            x, reader, self.active and not as_it_is and bool(self.node_of(x))
        )

    def as_seed(self, g: Any) -> Any:
        if self._first_selection is None or self.keeps_derivatives or not self.active:
            return g
        if not isinstance(g, np.generic):
            return g
        node, operands = self.new_node(g, varies=False), (self.var_of(g), self._first_selection)
        self.equations.append(Equation(as_variable, operands, {}, (node.var,)))
        return wrap(g, (node,))

    def assume_constant(self, x: Any, only_for_backward: bool = False) -> None:
        self._note(assume_constant, x, only_for_backward=only_for_backward)

    def note_equality_test(self, a: Any, b: Any, whole: bool) -> None:
        self._note(equality_test, a, b, whole=whole)

    def _note(self, note: Primitive, *values: Any, **options: Any) -> None:
        if self.keeps_derivatives and self.active:
            nodes = filter(None, map(self.node_of, values))
            if any(node.varies and node.var.dtype.kind in "fc" for node in nodes):
                inputs = tuple(map(self.var_of, values))
                self.equations.append(Equation(note, inputs, options, (), user_site()))

    def with_one_traced(self, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        if any(map(self.node_of, flatten_arguments((args, kwargs))[0])):
            return args
        for i, x in enumerate(args):
            if is_input(x):
                traced = wrap(snapshot(raw(x)), (self.constant(x), *nodes_of(x)))
                return *args[:i], traced, *args[i + 1 :]
        self.abandon("it calls an npgrad.primitive without a positional array or float argument")
        return args

    def map_directions(
        self, make: PassMaker, chunks: Chunks, unrolled: Callable[[], list[Any]]
    ) -> list[Any]:
        return unrolled() if self.sections else record_loop(self, make, chunks, unrolled)

    def abandon(self, reason: str, where: Any = None) -> None:
        """Stop recording. The obstacle names the current line, or the function ``where``."""
        code = getattr(where, "__code__", None)
        site = (code, 0) if code else user_site()
        self.stopped_in_a_package |= (
            not self.obstacle and is_installed(site[0]) and not is_called_by_a_library()
        )
        self.obstacle = self.obstacle or f"at {describe_site(site)}, {reason}"
        self.active = False

    def discard(self) -> None:
        self.reusable = False

    def note_write(self, buffer: Any) -> None:
        self.observer.changes(buffer)

    def note_identity(self, x: Any) -> None:
        pass

    def is_argument(self, handle: Any, array: Any) -> bool:
        return False

    def guard_contents(self, array: Any, release: bool = False) -> None:
        """Guard a closed-over input by value, since code without hooks reads it.

        With ``release`` that code may also write to it, so it becomes a plain array again.
        """
        shadowed = self.array_inputs.get(id(owner_of(array)[0]))
        if shadowed is not None:
            shadowed.is_guarded = True
            if release and not shadowed.storage.version:
                shadowed.forget()

    def release(self) -> None:
        """Drop all recorded data, since a value that outlives the trace still refers to it."""
        self.active = False
        self.inputs, self.equations, self.array_inputs, self.handed_out = [], [], {}, []
        del self.observer, self.constants

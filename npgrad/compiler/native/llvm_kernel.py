"""Prints a kernel as LLVM IR: a loop nest on explicit vectors, which needs no optimisation passes.

Each instruction is hoisted to the outermost loop in which its operands are known. An accumulator
stays in a register through all the inner loops in which its address is invariant.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce

from npgrad.compiler.native import fission, loop_order
from npgrad.compiler.native.fission import Loops, constant
from npgrad.compiler.native.llvm_memory import MemoryWriter, Value, identity, stored_type
from npgrad.compiler.native.llvm_text import listed, literal
from npgrad.compiler.native.precision import computed_in_single
from npgrad.compiler.native.program import (
    ACCUMULATES,
    LOADS,
    WRITES,
    Instruction,
    Kernel,
    Level,
    needed_for,
)

_MULTIPLY = ("np.multiply", "np.square")
_TRUE, _FALSE = Value("true"), Value("false")
Key = tuple[Instruction, int]  # An instruction, and the number of its copy within a tile.


class KernelWriter(MemoryWriter):
    """Writes instructions inside and outside kernels. Outside, every float is a double."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[Instruction, str] = {}

    def name(self, x: Instruction) -> str:
        return literal(x.data) if x.op == "constant" else self.names[x]

    def require(self, condition: str, guard: Instruction) -> None:
        """Emit code that returns from the function unless the condition holds."""
        raise NotImplementedError

    def other_effect(self, x: Instruction, args: list[str]) -> str:
        """Emit an instruction that only whole programs contain, and return its value."""
        raise NotImplementedError

    def instruction(self, x: Instruction) -> None:
        """Emit an instruction outside any kernel, or a kernel whose extents are all positive."""
        args = [self.name(arg) for arg in x.args]
        if x.op == "kernel":
            self.kernel(Loops(x.data, x.args))
        elif x.op in LOADS:
            value = self.load(x.data, *map(Value, args))
            self.names[x] = self.converted(value, False).name
        elif x.op == "store" or x.op in ACCUMULATES:
            self.real = stored_type(x.data) if x.data.type == "f" else "double"
            value = self.converted(Value(args[1]), self.real == "float")
            if x.op == "store":
                self.store(x.data, Value(args[0]), value)
            else:
                self.accumulate(x.op, x.data, Value(args[0]), value.name, False)
            self.real = "double"
        elif x.op == "guard":
            self.require(args[0], x)
        else:
            self.names[x] = self.value(x, args) if _is_pure(x) else self.other_effect(x, args)

    def kernel(self, loops: Loops) -> None:
        self.is_in_kernel = True
        _LoopNest(self, loops).write()
        self.is_in_kernel, self.real = False, "double"

    def converted(self, x: Value, to_single: bool) -> Value:
        if x.is_single == to_single:
            return x
        with self.with_lanes(self.lanes if x.step is None else 1):
            if to_single:
                return Value(self.cast("fptrunc", x.name, "double", "float"), x.step, True)
            return Value(self.cast("fpext", x.name, "float", "double"), x.step)


def _is_pure(x: Instruction) -> bool:
    return bool(x.type) and x.op != "sample"


class _LoopNest:
    def __init__(self, w: KernelWriter, loops: Loops) -> None:
        kernel, extents = loops.kernel, loops.extents
        self._w, self._kernel, body = w, kernel, kernel.body
        self._extents = dict(zip(kernel.indices, extents, strict=True))
        self._singles = computed_in_single(body, same_bits=w.keeps_flags)
        self._plan = plan = loop_order.plan(kernel, extents, self._singles)
        self._tiled = loop_order.steps_along(plan.tiled, body) if plan.tiled else {}
        self._copies = 1
        self._values: dict[Key, Value] = {}
        self._totals: dict[Key, str] = {}
        self._depths = self._find_depths()
        self._accumulators = self._find_accumulators()
        self._products = {} if loop_order.is_short_sum(kernel, extents) else self._find_products()
        self._edges = self._find_edges()
        # The fresh accumulations that write each address only once.
        self._complete: set[Instruction] = set()
        self._skipped = {*self._products.values(), *(x.args[1] for x in self._products)}
        self._neighbours: dict[Instruction, dict[Instruction, int]] = {}
        self._shifted: dict[Instruction, str] = {}
        # Whether the vector being emitted is in the interior, where each of ``_edges`` has its
        # usual result in all lanes.
        self._is_interior = False

    def _find_depths(self) -> dict[Instruction, int]:
        """Return the loop depth at which each instruction is emitted."""
        depths = {index: i + 1 for i, index in enumerate(self._plan.order)}
        innermost, guarded = len(depths), 0
        written = {buffer for x in self._kernel.body for buffer in x.written()}
        for x in self._kernel.body:
            depth = max([depths.get(arg, 0) for arg in x.args], default=0)
            if x.op == "guard":
                guarded = max(guarded, depth)
            elif x.op in LOADS:
                depth = innermost if x.data in written else max(depth, guarded)
            elif not _is_pure(x) or x.op == "scan":
                depth = innermost
            depths[x] = depth
        return depths

    def _find_accumulators(self) -> dict[Instruction, int]:
        """Return the accumulations and scans whose totals stay in registers.

        Each maps to the loop depth at which its register is initialised and finally stored.
        """
        body, innermost = self._kernel.body, len(self._plan.order)
        touched = {x.data for x in body if x.op in LOADS or x.op == "store"}
        depths = {x: innermost - 1 for x in body if x.op == "scan"}
        for x in (x for x in body if x.op in ACCUMULATES and x.data not in touched):
            if (depth := self._depths.get(x.args[0], 0)) < innermost:
                depths[x] = depth
        return depths

    def _find_products(self) -> dict[Instruction, Instruction]:
        """Return the sums in registers that can use a fused multiply-add, with their products.

        A product qualifies if the sum is its only use.
        """
        uses, products = Counter(arg for x in self._kernel.body for arg in x.args), {}
        for x in (x for x in self._accumulators if x.op == "add_to" and x.data.type == "f"):
            term = x.args[1]
            is_narrow = stored_type(x.data) == "float"
            if is_narrow and term.op == "to_single" and uses[term] == 1:
                term = term.args[0]
            if term.op == "apply" and term.data.primitive.name in _MULTIPLY and uses[term] == 1:
                if term in self._depths and (term in self._singles) == is_narrow:
                    products[x] = term
        return products

    def _find_edges(self) -> dict[Instruction, bool]:
        """Return the tests of whether a position lies in a slice, with their usual results."""
        vector, body = self._plan.vector, self._kernel.body
        if vector is not self._plan.order[-1] or not any(x.op == "load_if" for x in body):
            return {}
        steps, length = loop_order.steps_along(vector, body), self._extents[vector].value or 0
        tests = [x for x in body if x.op == "below" and steps.get(x.args[0]) and x.args[1].value]
        return {
            x: 2 * x.args[1].data >= max(length, 4 * self._plan.lanes * (not length)) for x in tests
        }

    def write(self) -> None:
        w, kernel = self._w, self._kernel
        groups = fission.neighbours(kernel.body) if self._plan.vector else []
        if not all(map(self._can_be_shifted, groups)):
            for part in fission.in_passes(Loops(kernel, list(self._extents.values())), groups):
                _LoopNest(w, part).write()
            return
        for group in groups:
            self._shift(group)
        for x in (x for x in kernel.body if x.op in ACCUMULATES and x.data in kernel.fresh):
            moving = [
                i for i in kernel.indices if x.args[0] in loop_order.steps_along(i, kernel.body)
            ]
            if (
                x in self._accumulators
                and self._accumulators[x] == len(moving)
                or len(moving) == len(kernel.indices)
            ):
                self._complete.add(x)
            else:
                self._fill(x, moving)
        w.lanes = self._plan.lanes
        self._level(0)
        w.lanes = 1

    def _can_be_shifted(self, group: dict[Instruction, int]) -> bool:
        vector, first = self._plan.order[-1], next(iter(group))
        step = loop_order.steps_along(vector, self._kernel.body).get(first.args[0])
        most = min(self._plan.lanes, self._extents[vector].value or 0)
        has_only_writes = all(x.type or x.op in WRITES for x in self._kernel.body)
        return (
            vector is self._plan.vector
            and step == 1
            and max(group.values()) < most
            and has_only_writes
        )

    def _shift(self, group: dict[Instruction, int]) -> None:
        """Arrange for a group of additions to neighbouring addresses to become one vector addition.

        The terms are shifted across the vector lanes. That loses those which move past the end of
        the loop, so a separate loop nest adds them first.
        """
        kernel, vector = self._kernel, self._plan.order[-1]
        for x, gap in group.items():
            self._neighbours[x] = group
            if gap:
                self._accumulators[x], end = len(self._plan.order) - 1, self._extents[vector].data
                alone = Kernel(kernel.indices, needed_for([x], kernel.body), ordered=True)
                loops = Loops(alone, list(self._extents.values()))
                _LoopNest(
                    self._w, fission.restricted(loops, vector, constant(end - gap), constant(gap))
                ).write()

    def _add_shifted(self, x: Instruction) -> None:
        w, group, terms = self._w, self._neighbours[x], self._operand(x.args[1], 0)
        self._shifted[x], kind = terms, x.data.type
        if gap := group[x]:
            picks = range(w.lanes - gap, 2 * w.lanes - gap)
            self._shifted[x] = w.shuffle(w.type(kind), self._totals[x, 0], terms, picks)
            self._totals[x, 0] = terms
        if x is next(reversed(group)):
            total = reduce(partial(w.fold, x.op, kind), [self._shifted[each] for each in group])
            self._accumulate(min(group, key=group.__getitem__), 0, total)

    def _fill(self, x: Instruction, indices: list[Instruction]) -> None:
        """Initialise the addresses of an accumulation to its identity."""
        start = 0.0 if x.op == "add_to" and x.data.type == "f" else identity(x.op, x.data.type)
        store = Instruction("store", "", (x.args[0], constant(start)), x.data, Level.ELEMENT)
        body = needed_for([store], [*self._kernel.body, store])
        if indices:
            _LoopNest(
                self._w, Loops(Kernel(indices, body), [self._extents[i] for i in indices])
            ).write()
        else:
            for each in body:
                self._w.instruction(each)

    def _keys(self, x: Instruction) -> list[Key]:
        is_repeated = x in self._tiled or x.op in WRITES
        return [(x, copy) for copy in range(self._copies if is_repeated else 1)]

    def _level(self, depth: int) -> None:
        """Emit the instructions at one loop depth, and then the loops inside that depth."""
        for x in self._kernel.body:
            if self._depths[x] == depth and x not in self._skipped:
                for key in self._keys(x):
                    self._instruction(*key)
        if depth == len(self._plan.order):
            return
        w = self._w
        keys = [
            key
            for x, start in self._accumulators.items()
            if start == depth
            for key in self._keys(x)
        ]
        for x, copy in keys:
            kind = self._use_type_of(x)
            start = identity(x.op, kind) if x.op != "scan" else identity("add_to", kind)
            self._totals[x, copy] = w.operand(1 if x.data == "multiply" else start, kind)
        self._loop(depth)
        for x, copy in keys:
            total = self._totals.pop((x, copy))
            if x.op != "scan" and x not in self._neighbours:
                self._accumulate(x, copy, total)

    def _use_type_of(self, x: Instruction) -> str:
        """Switch the writer to the precision of an instruction, and return its kind of type."""
        if x.op in WRITES:
            self._w.real = "float" if stored_type(x.data) == "float" else "double"
            return str(x.data.type)
        self._w.real = "float" if x in self._singles else "double"
        return x.type

    def _loop(self, depth: int) -> None:
        w, plan = self._w, self._plan
        index = plan.order[depth]
        extent = self._extents[index]
        step = plan.lanes if index is plan.vector else plan.tile if index is plan.tiled else 1
        end = extent.value or w.name(extent)

        def body(position: str | int, copies: int = step) -> None:
            if index is plan.vector:
                self._values[index, 0] = Value(str(position), int(w.lanes > 1))
            elif index is plan.tiled:
                self._copies = copies
                for copy in range(copies):
                    self._values[index, copy] = Value(w.emit(f"add nsw i64 {position}, {copy}"))
            else:
                self._values[index, 0] = Value(str(position))
            self._level(depth + 1)
            if index is plan.tiled:
                self._copies = 1

        def last_vector(position: str | int) -> None:
            if isinstance(end, int) and isinstance(position, int):
                w.mask = listed("i1", [position + i < end for i in range(w.lanes)])
            else:
                left = w.emit(f"sub i64 {end}, {position}")
                with w.with_lanes(1):
                    left = w.cast("trunc", w.intrinsic("smin", left, step, kind="i"), "i", "i32")
                w.mask = w.binary(
                    "icmp slt", listed("i32", range(step)), w.splat(left, "i32"), "i32"
                )
            body(position)
            w.mask = None

        def inside_or_at_an_edge(position: str | int) -> None:
            def inside() -> None:
                self._is_interior = True
                body(position)
                self._is_interior = False

            self._branch(self._passes_edges(position, end), inside, lambda: last_vector(position))

        if index is plan.vector and self._edges and not (isinstance(end, int) and end <= step):
            self._count(0, end, step, inside_or_at_an_edge)
            return
        if isinstance(end, int):
            whole: str | int = end - end % step
        else:
            whole = w.emit(f"and i64 {end}, {-step}") if step > 1 else end
        self._count(0, whole, step, body, may_be_empty=step > 1)
        if index is plan.vector and isinstance(end, int) and not self._totals:
            position = end - end % step
            for lanes in self._plan.narrower_vectors(end - position):
                with w.with_lanes(lanes):
                    (body if position + lanes <= end else last_vector)(position)
                position += lanes
        elif index is plan.vector:
            self._count(whole, end, step, last_vector, may_be_empty=True)
        elif isinstance(end, int) and isinstance(whole, int):
            self._count(whole, end, step, lambda position: body(position, end - whole))
        elif step > 1:
            self._count(whole, end, 1, lambda position: body(position, 1), may_be_empty=True)

    def _passes_edges(self, position: str | int, end: str | int) -> str:
        """Emit a test that the vector at a position is full, and lies away from all slice edges."""
        w, last = self._w, self._plan.lanes - 1
        self._values[self._plan.order[-1], 0] = Value(str(position), 1)
        for x in needed_for([edge.args[0] for edge in self._edges], self._kernel.body):
            if self._depths[x] == len(self._plan.order):
                self._instruction(x, 0)
        passes = w.emit(f"icmp slt i64 {w.emit(f'add i64 {position}, {last}')}, {end}")
        for edge, is_inside in self._edges.items():
            first, length = self._value(edge.args[0], 0), edge.args[1].data
            ends = first.name, w.emit(f"add i64 {first.name}, {(first.step or 0) * last}")
            low, high = ends if (first.step or 0) > 0 else ends[::-1]
            if is_inside:
                tests = f"sge i64 {low}, 0", f"slt i64 {high}, {length}"
            else:
                tests = f"slt i64 {high}, 0", f"sge i64 {low}, {length}"
            both = ", ".join(w.emit(f"icmp {test}") for test in tests)
            usual = w.emit(f"{'and' if is_inside else 'or'} i1 {both}")
            passes = w.emit(f"and i1 {passes}, {usual}")
        return passes

    def _merge(self, predecessors: Sequence[tuple[dict[Key, str], str]]) -> None:
        """Emit the phi nodes that merge the accumulators of several predecessor blocks."""
        for key in self._totals:
            of = self._w.type(self._use_type_of(key[0]))
            sources = ", ".join(f"[{totals[key]}, %{label}]" for totals, label in predecessors)
            self._totals[key] = self._w.emit(f"phi {of} {sources}")

    def _branch(self, condition: str, *sides: Callable[[], None]) -> None:
        w, before, predecessors = self._w, dict(self._totals), []
        *labels, after = (w.fresh("b") for _ in range(3))
        w.lines.append(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, side in zip(labels, sides, strict=True):
            w.start_block(label)
            self._totals = dict(before)
            side()
            w.lines.append(f"br label %{after}")
            predecessors.append((dict(self._totals), w.label))
        w.start_block(after)
        self._merge(predecessors)

    def _count(
        self,
        start: str | int,
        end: str | int,
        step: int,
        body: Callable[[str | int], None],
        may_be_empty: bool = False,
    ) -> None:
        """Emit a counted loop, which carries the accumulators in phi nodes."""
        w = self._w
        if isinstance(start, int) and isinstance(end, int):
            if end <= start + step:
                return body(start) if start < end else None
        elif may_be_empty:
            has_any = w.emit(f"icmp slt i64 {start}, {end}")
            return self._branch(has_any, lambda: self._count(start, end, step, body), lambda: None)
        before, initial, head, after = w.label, dict(self._totals), w.fresh("b"), w.fresh("b")
        w.lines.append(f"br label %{head}")
        w.start_block(head)
        place, position = len(w.lines), w.fresh()
        self._totals = {key: w.fresh() for key in initial}
        names = dict(self._totals)
        body(position)
        following = w.emit(f"add nuw nsw i64 {position}, {step}")
        goes_on = w.emit(f"icmp slt i64 {following}, {end}")
        w.lines.append(f"br i1 {goes_on}, label %{head}, label %{after}")
        phis = [f"{position} = phi i64 [{start}, %{before}], [{following}, %{w.label}]"]
        for key, name in names.items():
            sources = f"[{initial[key]}, %{before}], [{self._totals[key]}, %{w.label}]"
            phis.append(f"{name} = phi {w.type(self._use_type_of(key[0]))} {sources}")
        w.lines[place:place] = phis
        w.start_block(after)

    def _value(self, x: Instruction, copy: int) -> Value:
        if x in self._depths:
            return self._values[x, copy if x in self._tiled else 0]
        return Value(self._w.name(x))

    def _operand(self, x: Instruction, copy: int) -> str:
        """Return an operand, converted to the current number of lanes and the current precision."""
        w = self._w
        if x.op == "constant":
            return w.operand(x.data, x.type)
        value = self._value(x, copy)
        return w.spread(w.converted(value, w.real == "float") if x.type == "f" else value, x.type)

    def _instruction(self, x: Instruction, copy: int) -> None:
        w, op = self._w, x.op
        args = [] if x in self._accumulators else [self._value(arg, copy) for arg in x.args]
        kind, result = self._use_type_of(x), None
        if op in LOADS:
            condition = args[1] if args[1:] and args[1] != _TRUE else None
            result = w.load(x.data, args[0], condition)
        elif op == "store":
            with w.with_lanes(w.lanes if args[0].step != 0 or args[1].step != 0 else 1):
                value = Value(self._operand(x.args[1], copy), None if w.lanes > 1 else 0)
                w.store(x.data, args[0], value)
        elif x in self._neighbours:
            self._add_shifted(x)
        elif x in self._accumulators:
            result = self._take_term(x, copy, kind)
        elif op in ACCUMULATES:
            self._accumulate(x, copy, self._operand(x.args[1], copy))
        elif op == "guard":
            with w.with_lanes(w.lanes if args[0].step is None else 1):
                holds = args[0].name
                holds = w.select(w.mask, holds, True, "b") if w.mask and w.lanes > 1 else holds
                w.require(w.in_all_lanes(holds), x)
        elif not _is_pure(x):
            result = Value(w.other_effect(x, [self._operand(arg, copy) for arg in x.args]))
        elif self._is_interior and x in self._edges:
            result = Value(literal(self._edges[x]))
        elif op == "to_single":
            result = w.converted(args[0], True)
        else:
            result = self._compute(x, copy, args)
        if result is not None:
            self._values[x, copy] = result

    def _compute(self, x: Instruction, copy: int, args: list[Value]) -> Value:
        w = self._w
        if x.op == "and" and _FALSE in args:
            return _FALSE
        if x.op == "and" and _TRUE in args:
            return args[args[0] == _TRUE]
        if x.op == "select" and args[0] in (_TRUE, _FALSE):
            chosen = args[1 + (args[0] == _FALSE)]
            return w.converted(chosen, x in self._singles) if x.type == "f" else chosen
        step = loop_order.step_of(x.op, x.args, [arg.step for arg in args])
        with w.with_lanes(w.lanes if step is None else 1):
            w.uniform = [arg.step == 0 for arg in args]
            name = w.value(x, [self._operand(arg, copy) for arg in x.args])
        return Value(name, step, x.type == "f" and x in self._singles)

    def _take_term(self, x: Instruction, copy: int, kind: str) -> Value:
        w, total = self._w, self._totals[x, copy]
        if (product := self._products.get(x)) is not None:
            first, last = (self._operand(product.args[i], copy) for i in (0, -1))
            new = w.intrinsic("fmuladd", first, last, total)
        elif x.op == "scan" and x.data == "multiply":
            new = w.binary(
                "fmul" if kind == "f" else "mul", total, self._operand(x.args[0], copy), kind
            )
        else:
            op = "add_to" if x.op == "scan" else x.op
            new = w.fold(op, kind, total, self._operand(x.args[-1], copy))
        order, vector = self._plan.order, self._plan.vector
        if w.mask and vector in order[self._accumulators[x] :]:
            new = w.select(w.mask, new, total, kind)
        self._totals[x, copy] = new
        return Value(new, None if w.lanes > 1 else 0, w.real == "float" and kind == "f")

    def _accumulate(self, x: Instruction, copy: int, terms: str) -> None:
        self._use_type_of(x)
        address = self._value(x.args[0], copy)
        self._w.accumulate(x.op, x.data, address, terms, x in self._complete)

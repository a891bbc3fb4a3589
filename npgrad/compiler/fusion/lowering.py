"""Lowers equations to loop nests.

A value stays an expression as long as that saves memory traffic.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.fusion import indexing, products, reductions, support
from npgrad.compiler.fusion.arrays import Arrays, allocate, load_of, number
from npgrad.compiler.fusion.expressions import (
    Array,
    DType,
    Literal,
    Load,
    Shape,
    Tensor,
    cost_of,
    loads_in,
    walk,
)
from npgrad.compiler.fusion.nests import Nest, Write, is_one_to_one
from npgrad.compiler.ir.graph import Equation, Var
from npgrad.compiler.ir.guards import GUARDS, expect_value
from npgrad.compiler.ir.schedule import Group
from npgrad.core import structures
from npgrad.core.region import SLOT
from npgrad.core.summation import drifts, wide

_MAX_RECOMPUTED = 8  # In vector instructions, for a value that is read more than once.
_MAX_PARTS = 100  # The most subexpressions in one expression.


class Lowered(NamedTuple):
    """The loop nests of a group, with its inputs and outputs.

    Attributes
    ----------
    inputs
        A tensor for each input of the group that is not constant.
    outputs
        The results. Each covers a whole tensor, which may be that of a donated input.
    """

    nests: list[Nest]
    inputs: list[Tensor]
    outputs: list[Array]


def lower(
    group: Group,
    strides: Mapping[Var, Shape],
    donated: Collection[Var],
    cuts: Collection[int],
    fuses: bool,
) -> Lowered:
    """Lower a group of equations to loop nests.

    Nothing is fused across the positions in ``cuts``. The ``donated`` inputs may be overwritten.
    """
    lowering = _Lowering(group, fuses, bakes_numbers=fuses and not cuts)
    inputs = []
    for var in (x for x in group.inputs if x.value is None):
        inputs.append(Tensor(var.dtype, math.prod(var.shape), None, False, var in donated))
        lowering.bind(var, indexing.strided(inputs[-1], var.shape, strides[var]))
    for position, equation in enumerate(group.members):
        if position in cuts:
            lowering.end_epoch()
        lowering.add(equation)
    return Lowered(lowering.nests, inputs, lowering.results())


class _Lowering(Arrays):
    """The state of ``lower``.

    With ``bakes_numbers``, scalar constants become literals in the code. Otherwise the code takes
    them as arguments.
    """

    def __init__(self, group: Group, fuses: bool, bakes_numbers: bool) -> None:
        super().__init__(fuses)
        self._group, self._bakes_numbers = group, bakes_numbers
        self._outputs = set(group.outputs)
        self._readers = Counter(x for equation in group.members for x in set(equation.inputs))
        self._readers.update(group.outputs)
        self._factors = _factors(group)
        self._values: dict[Var, Array] = {}
        self._constants: dict[Var, Array] = {}
        self._dependents: defaultdict[Tensor, dict[Var, None]] = defaultdict(dict)
        self._of_this_epoch: list[Var] = []

    def bind(self, var: Var, a: Array) -> None:
        self._values[var] = a
        for load in loads_in(a.element):
            if load.tensor.is_writable:
                self._dependents[load.tensor][var] = None

    def end_epoch(self) -> None:
        for var in filter(self._values.__contains__, self._of_this_epoch):
            self.bind(var, self.stored(self._values[var]))
        self._of_this_epoch = []
        self.epoch += 1

    def add(self, equation: Equation) -> None:
        result = self._lower(equation)
        for var in set(equation.inputs):
            self._readers[var] -= 1
            if not self._readers[var]:
                self._values.pop(var, None)
        if result is None or not self._readers[var := equation.out]:
            return
        assert (result.shape, result.dtype) == (var.shape, var.dtype), equation.op
        if not result.is_stored:
            if var in self._outputs:
                result = self.arranged(result, var.axis_order())
            elif var in self._factors or not self._stays_an_expression(result, self._readers[var]):
                result = self.stored(result)
            self._of_this_epoch.append(var)
        self.bind(var, result)

    def _stays_an_expression(self, a: Array, readers: int) -> bool:
        if not self.fuses or sum(1 for _ in walk(a.element)) > _MAX_PARTS:
            return False
        if readers == 1:
            return True
        read: dict[Tensor, int] = {}
        for load in loads_in(a.element):
            pairs = zip(a.shape, load.at.strides, strict=True)
            count = load.tensor.size if load.picks else math.prod([n for n, step in pairs if step])
            read[load.tensor] = max(read.get(load.tensor, 0), count)
        return cost_of(a.element) <= _MAX_RECOMPUTED and sum(read.values()) <= 1.25 * a.size

    def results(self) -> list[Array]:
        results, claimed = [], set()
        for var in self._group.outputs:
            a, order = self._values[var], var.axis_order()
            tensor = a.whole_tensor
            if (
                not (tensor and tensor.is_writable and indexing.is_laid_out(a, order))
                or tensor in claimed
            ):
                a = self.copy(a, order)
            claimed.add(load_of(a).tensor)
            results.append(a)
        for tensor in claimed:
            tensor.is_temporary = False
        return results

    def _read(self, var: Var, dtype: DType | None = None, bakes: bool = False) -> Array:
        """Return the array of a variable.

        A number that becomes a literal gets ``dtype`` at once.
        """
        value = var.value
        if value is None:
            return self._values[var]
        is_number = var.device == "cpu" and (not any(var.strides) or math.prod(var.shape) == 1)
        if is_number:
            value = np.ravel(value)[0] if not var.shape else value.flat[0]
            if bakes or self._bakes_numbers or value == 0:
                keeps_kind = dtype is not None and np.can_cast(var.dtype, dtype, "same_kind")
                return number(
                    value, dtype if dtype is not None and keeps_kind else var.dtype
                ).broadcast(var.shape)
        if var not in self._constants:
            self._constants[var] = indexing.constant_array(value).broadcast(var.shape)
        return self._constants[var]

    def _lower(self, equation: Equation) -> Array | None:
        op, options = equation.op, equation.options
        if isinstance(op.structure, structures.Elementwise) or op.converts:
            return self._elementwise(equation)
        if op.indexed:
            return self._write(equation) if op.mutates else self._take(equation)
        operands = list(map(self._read, equation.inputs))
        if op is expect_value:
            self.expect(
                self.compute("np.equal", operands[0], self._read(Var.constant(options["value"])))
            )
            return None
        a, out, name = operands[0], equation.out, op.name
        if op in GUARDS:  # The preceding equation has produced this type, or has stopped the run.
            return a
        if name in support.MOVEMENTS:
            return self._move(
                name, [self.convert(x, out.dtype) for x in operands], options, out.shape
            )
        if isinstance(op.structure, structures.Reduction):
            return self.reshape(self._reduce(equation, op.structure, a), out.shape)
        if name in support.SCANS:
            return reductions.scan(
                self,
                support.SCANS[name],
                self.convert(a, out.dtype),
                options["axis"] % len(a.shape),
            )
        if name in products.OF_MATRICES:
            return products.of_matrices(self, name, operands, out.shape, out.dtype)
        if name in products.PRODUCTS:
            return products.contract(
                self, a, operands[1], products.labels_of(equation) or (), out.dtype
            )
        return reductions.search(self, a, operands[1], support.side_of_search(equation) or "")

    def _elementwise(self, equation: Equation) -> Array:
        function, out = support.function_of(equation), equation.out
        assert function is not None
        if equation.op.converts:
            return self.convert(self._read(equation.inputs[0]), out.dtype)
        is_power = equation.op.ufunc is np.power  # Many constant exponents have faster code.
        pairs = zip(equation.inputs, function.dtypes, strict=True)
        operands = [self._read(x, dtype, is_power) for x, dtype in pairs]
        last = operands[-1].element
        if is_power and out.shape and type(last) is Literal and last.value == 0.5:
            return self.compute("np.sqrt", self.convert(operands[0], out.dtype)).broadcast(
                out.shape
            )
        return self.apply(function, operands)

    def _move(self, name: str, operands: list[Array], options: Any, shape: Shape) -> Array:
        a = operands[0]
        if name == "np.broadcast_to":
            return self.broadcast(a, shape)
        if name == "np.reshape":
            return self.reshape(a, shape)
        if name == "np.transpose":
            return a.transposed(options["axes"])
        if name == "np.diagonal":
            return indexing.diagonal(a, options["offset"], shape)
        if name == "pack":
            operands = [x.broadcast((1, *x.shape)) for x in operands]
        return indexing.concatenate(self, operands, options.get("axis", 0), shape)

    def _reduce(self, equation: Equation, structure: structures.Reduction, a: Array) -> Array:
        axis, rank = equation.options[structure.axis], len(a.shape)
        axes = range(rank) if axis is None else [i % max(rank, 1) for i in np.atleast_1d(axis)]
        if structure.combine is not None and structure.combine in reductions.ACCUMULATIONS:
            op = reductions.ACCUMULATIONS[structure.combine]
            return reductions.reduce(self, op, a, axes, equation.out.dtype)
        if equation.op.name in support.POSITIONS:
            return reductions.position_of_extremum(
                self, support.POSITIONS[equation.op.name], a, axes
            )
        return reductions.norm(self, a, axes)

    def _index(self, equation: Equation) -> tuple[list[Any], list[Array]]:
        """Return a region's index and index arrays, with constant masks turned into integers."""
        index, arrays, rest = list[Any](), list[Array](), iter(equation.indices)
        for item in equation.options["region"].index:
            if item is not SLOT:
                index.append(item)
                continue
            var = next(rest)
            parts = (
                map(indexing.constant_array, np.nonzero(var.value))
                if var.dtype == bool
                else [self._read(var)]
            )
            for part in parts:
                index.append(SLOT)
                arrays.append(part)
        return index, arrays

    def _take(self, equation: Equation) -> Array:
        index, given = self._index(equation)
        a = indexing.frame(self, self._read(equation.inputs[0]), equation.options["region"])
        return indexing.part(self, self.in_memory(a) if given else a, index, given)

    def _write(self, equation: Equation) -> Array:
        target, dtype, region = (
            self._read(equation.inputs[0]),
            equation.out.dtype,
            equation.options["region"],
        )
        value, adds = self._read(equation.inputs[1], dtype), equation.op.name == "add_at"
        if support.is_masked_fill(equation):
            return self.compute(
                "np.where", self._read(equation.inputs[2]), self.convert(value, dtype), target
            )
        found = (
            indexing.find_box(target.shape, region) if self.fuses and not equation.indices else None
        )
        # A box stays an expression if the array has to be copied anyway, or if the write adds,
        # since all its terms can then be summed in one pass.
        if found is None or (
            found[1].bounds and not adds and self._is_overwritable(equation, target)
        ):
            return self._write_in_place(equation, target, value)
        value = indexing.fitted(self, self.convert(value, dtype), found[0])
        if not adds:
            return indexing.placed(value, found[1], target)
        nothing = number(-0.0, dtype).broadcast(target.shape)
        return self.compute("np.add", target, indexing.placed(value, found[1], nothing))

    def _others_that_read(self, equation: Equation, tensor: Tensor) -> list[Var]:
        """Return the values that read a tensor and are still needed after an equation."""
        known = self._dependents[tensor]
        for var in [
            x for x in known if x not in self._values or not indexing.reads(self._values[x], tensor)
        ]:
            del known[var]
        return [x for x in known if self._readers[x] > (x in equation.inputs)]

    def _is_overwritable(self, equation: Equation, target: Array) -> bool:
        tensor, window = target.whole_tensor, equation.options["region"].window
        if tensor is None or not tensor.is_writable:
            return False
        if window and not indexing.is_laid_out(target, window.order):
            return False
        return (
            sum(math.prod(x.shape) for x in self._others_that_read(equation, tensor)) < tensor.size
        )

    def _write_in_place(self, equation: Equation, target: Array, value: Array) -> Array:
        region, dtype, adds = equation.options["region"], target.dtype, equation.op.name == "add_at"
        index, given = self._index(equation)
        if adds and region.wide and given and drifts(dtype, max(x.size for x in given)):
            target = self.convert(target, wide(dtype))
        order, element = region.window.order if region.window else None, target.element
        is_fresh = (
            adds and bool(given) and type(element) is Literal and element.text in ("0.0", "0")
        )
        if is_fresh:
            target = allocate(target.shape, target.dtype, order)
        elif self._is_overwritable(equation, target):
            for var in self._others_that_read(equation, load_of(target).tensor):
                self.bind(var, self.copy(self._values[var]))
        else:
            target = self.copy(target, order)
        tensor = load_of(target).tensor
        given = [self.copy(x) if indexing.reads(x, tensor) else x for x in given]
        part = indexing.part(self, indexing.frame(self, target, region), index, given)
        if part.size:
            value = indexing.fitted(self, self.convert(value, target.dtype), part.shape)
            place = load_of(part)
            may_repeat = not is_one_to_one(
                place._replace(at=place.at._replace(strides=_nontrivial_strides(part, place)))
            )
            if any(
                x.tensor is tensor and (x != place or may_repeat) for x in loads_in(value.element)
            ):
                value = self.copy(value)
            write = Write("add_to" if adds else "store", place, value.element, is_fresh)
            self.run(
                part.shape, [write], "ordered" if may_repeat and not (adds and given) else "plain"
            )
            self.forget_copies()
        return self.convert(target, dtype)


def _factors(group: Group) -> set[Var]:
    """Return the values that matrix products read, directly or through views.

    These are worth storing, since a product reads each element many times.
    """
    factors: set[Var] = set()
    for equation in reversed(group.members):
        if equation.op.name in products.PRODUCTS:
            factors.update(x for x in equation.inputs if len(x.shape) > 1 < len(equation.out.shape))
        elif equation.outputs and equation.is_view and equation.out in factors:
            factors.add(equation.inputs[0])
    return factors


def _nontrivial_strides(a: Array, load: Load) -> Shape:
    """Return the strides of a load along the axes that have more than one element."""
    return tuple([step for n, step in zip(a.shape, load.at.strides, strict=True) if n != 1])

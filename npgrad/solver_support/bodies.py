"""The graph of one branch of a callback, and the functions that are compiled from it.

A body holds no data: everything that the callback reads besides its arguments is an input of the
graph. So all solves whose callbacks do the same operations share one body, which is compiled once.
"""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward import Sweep
from npgrad.autodiff.forward import ForwardPass
from npgrad.batching.directions import Directions, stack_of
from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import expect_type, expect_value
from npgrad.compiler.mapping.batch_run import GraphRun
from npgrad.compiler.native.slopes import isolated
from npgrad.compiler.passes.simplify import options_key
from npgrad.core import forks
from npgrad.core.context import context
from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.errors import describe_site
from npgrad.solver_support.replay import Repeated, by_numpy, traced
from npgrad.solver_support.switches import Kind, kind_of_switch, matches
from npgrad.transforms.batched_passes import BatchedPass
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.linearize import Linearization

MAX_BODIES = 64
MAX_CHUNK = 256  # The most points that one compiled call takes.
# A chunk is sized so that an operation computes about this many elements on average, which then
# stay in the CPU cache.
MEAN_STEP = 1 << 15
# The most elements that any one intermediate result of a chunk should have.
LARGEST_STEP = 1 << 21


def _pruned(graph: Graph, outputs: Sequence[Var], guards: Sequence[Equation] = ()) -> Graph:
    """Return the part of a graph that ``outputs`` and ``guards`` depend on."""
    needed, wanted, kept = set(outputs), set(guards), []
    for equation in reversed(graph.equations):
        if equation in wanted or not needed.isdisjoint(equation.outputs):
            needed.update(equation.inputs)
            kept.append(equation)
    return Graph(graph.inputs, kept[::-1], list(outputs))


def is_guarded_by_value(graph: Graph) -> bool:
    """Return whether a graph is valid for only one exact value of some floating-point variable.

    This happens when the variable was passed to code that has no derivative rule.
    """
    return any(x.op is matches and x.inputs[0].dtype.kind in "fc" for x in graph.equations)


class Switch(NamedTuple):
    """A switch in a body. Bit ``i`` of ``reads`` is set if its operands depend on input ``i``."""

    equation: Equation
    kind: Kind
    position: int  # The index of the equation in the graph.
    reads: int

    @property
    def key(self) -> Hashable:
        """An identifier that is equal in all branches that agree up to this switch."""
        return self.position, self.equation.op.name, self.equation.outputs[0].shape


class Labelling(NamedTuple):
    """The layout of the vector that holds the labels of all switches of a body.

    Attributes
    ----------
    graph
        Computes that vector.
    owners, places
        For each label, the index of its switch and its flat index within that switch.
    shapes
        The shape of each switch's labels.
    """

    graph: Graph
    owners: Any
    places: Any
    shapes: list[tuple[int, ...]]


class Body:
    """The graph of one branch. Its inputs are ``shared`` shared values, and then the point.

    Attributes
    ----------
    is_guarded_by_value
        Whether the callback passes a value that depends on the point to code without a rule. The
        graph is then valid only for that exact value.
    patterns
        A cache for the sparsity pattern of the Jacobian, which the ODE rules fill.
    """

    def __init__(self, graph: Graph, shared: int) -> None:
        self.graph, self.shared = graph, shared
        guards = [x for x in graph.equations if x.op is expect_value]
        self.is_guarded_by_value = is_guarded_by_value(graph)
        masked = {x.out for x in graph.equations if any(i.dtype == bool for i in x.indices)}
        guards += [x for x in graph.equations if x.op is expect_type and x.inputs[0] in masked]
        self._guards = _pruned(graph, [], guards) if guards else None
        self.has_guards, self.unguarded = bool(guards), _pruned(graph, graph.outputs)
        # The types of the point's components.
        self.signature = tuple(
            (x.shape, x.dtype) if x.is_array else x.kind for x in graph.inputs[shared:]
        )
        self.patterns: list[Any] = []
        self._labelling: Labelling | None = None
        self._products: dict[Hashable, Repeated] = {}
        self._compiled: dict[Hashable, _Chunked] = {}

    @forks.cached_property
    def replay(self) -> Callable[..., list[Any]]:
        """A function that makes the callback's own NumPy calls, so its results are identical."""
        return by_numpy(self.graph)

    @forks.cached_property
    def switches(self) -> list[Switch]:
        reads = {var: 1 << i for i, var in enumerate(self.graph.inputs)}
        found = []
        for position, equation in enumerate(self.graph.equations):
            bits = 0
            for var in equation.inputs:
                bits |= reads.get(var, 0)
            reads.update(dict.fromkeys(equation.outputs, bits))
            if kind := kind_of_switch(equation):
                if equation.op.name == "np.interp":  # The table's values do not select the piece.
                    bits = reads.get(equation.inputs[0], 0) | reads.get(equation.inputs[1], 0)
                found.append(Switch(equation, kind, position, bits))
        return found

    @forks.cached_property
    def is_regular(self) -> bool:
        """Whether the body is differentiable in the point and makes no ``==`` or ``!=`` test."""
        tests = (x.equation.op.ufunc in (np.equal, np.not_equal) for x in self.switches)
        return not (self.is_guarded_by_value or any(tests))

    @forks.cached_property
    def is_self_contained(self) -> bool:
        """Whether the body has one float64 result and calls neither user code nor a solver."""
        is_real = [y.dtype for y in self.graph.outputs] == [np.dtype(float)]
        return is_real and not any(x.op.impure or x.op.dynamic for x in self.graph.equations)

    @forks.cached_property
    def is_smooth(self) -> bool:
        """Whether the body has neither guards nor sharp switches."""
        return not self.has_guards and not any(x.kind.is_sharp for x in self.switches)

    def takes_any(self, points: Sequence[Any], kind: type) -> bool:
        """Return whether the body has no guards and was traced for points of these types."""
        variables = self.graph.inputs[self.shared :]
        given = [(np.ndarray if x.ndim > 1 else kind, x.shape[1:]) for x in points]
        return self._guards is None and [(x.kind, x.shape) for x in variables] == given

    def members(self, shared: Sequence[Any], points: Sequence[Any]) -> Any:
        """Return the indices of the points that pass the guards. The first point must pass."""
        if self._guards is None:
            return np.arange(len(points[0]))
        with isolated():
            run = GraphRun(self._guards, shared, points)
            run.run()
        return run.members

    def labelling(self, example: Sequence[Any]) -> Labelling:
        """Return the layout of the labels. ``example`` holds a value for each input."""
        if self._labelling is None:
            shapes: list[tuple[int, ...]] = []
            graph, _ = traced(partial(self._labels, shapes), example)
            assert graph is not None
            sizes = list(map(math.prod, shapes))
            owners = np.repeat(np.arange(len(sizes)), sizes)
            places = np.concatenate([np.arange(size) for size in sizes])
            self._labelling = Labelling(_pruned(graph, graph.outputs), owners, places, shapes)
        return self._labelling

    def switch_of(self, column: int) -> Switch:
        """Return the switch that owns a label. ``labelling`` must have been called before."""
        assert self._labelling is not None
        return self.switches[self._labelling.owners[column]]

    def owners(self) -> Any:
        """Return, for each label, the index of its switch."""
        return self._labelling.owners if self._labelling else np.zeros(0, int)

    def _labels(self, shapes: list[tuple[int, ...]], *inputs: Any) -> list[Any]:
        wanted = [
            switch.equation.inputs if switch.kind.label else switch.equation.outputs[:1]
            for switch in self.switches
        ]
        values = iter(evaluate(_pruned(self.graph, [x for xs in wanted for x in xs]), inputs))
        labels = []
        for (equation, kind, _, _), variables in zip(self.switches, wanted, strict=True):
            xs = [as_array(next(values)) for _ in variables]
            options = equation.options if equation.op.name in ("np.max", "np.min") else {}
            labels.append(as_array(kind.label(*xs, **options) if kind.label else xs[0]))
        shapes += [label.shape for label in labels]
        return [np.concatenate([label.astype(np.float64).reshape(-1) for label in labels])]

    def level(self, column: int, label: int, shared: Sequence[Any], point: Sequence[Any]) -> Any:
        """Evaluate the level function of the label in ``column``, at a batch of one point.

        ``label`` is the lower of the label's two values. The inputs may be tracked.
        """
        labelling, (equation, kind, _, _) = self._labelling, self.switch_of(column)
        assert labelling is not None and kind.level is not None
        stacks = GraphRun(_pruned(self.graph, equation.inputs), shared, point).run()
        levels = kind.level(label, *[stack[0, ...] for stack in stacks])
        shape = labelling.shapes[labelling.owners[column]]
        return np.broadcast_to(levels, shape).ravel()[labelling.places[column]]

    def decides_branch(self, column: int) -> bool:
        """Return whether a guard depends on the switch that owns the label in ``column``."""
        return (
            self._guards is not None and self.switch_of(column).equation in self._guards.equations
        )

    def partly_flipped(
        self, columns: Sequence[int], shared: Sequence[Any], points: Sequence[Any]
    ) -> Any:
        """Evaluate at the first of two points, but with some switches set as at the second.

        ``columns`` are the labels of those switches.
        """
        assert self._labelling is not None
        taken = defaultdict(list)
        for column in columns:
            equation = self.switch_of(column).equation
            if equation.outputs[0].shape == self._labelling.shapes[self._labelling.owners[column]]:
                taken[equation].append(self._labelling.places[column])
        with isolated():
            return raw(_Flipping(self.unguarded, shared, points, taken).run()[0])[0]

    def _chunked(
        self, graph: Graph, task: Callable[..., list[Any]], moving: tuple[int, ...], width: int
    ) -> _Chunked:
        key = graph, task, moving, width
        if (found := self._compiled.get(key)) is None:
            found = self._compiled[key] = _Chunked(self, graph, task, moving, width)
        return found

    def values(self, shared: Sequence[Any], points: Sequence[Any]) -> Any:
        """Compute the first output of the graph at a batch of points."""
        return _joined(self._chunked(self.unguarded, _values, (), 1)(shared, points), points)[0]

    def labels(self, shared: Sequence[Any], points: Sequence[Any]) -> Any:
        """Compute the labels at a batch of points, as an array with axes (point, label)."""
        if not self.switches:
            return np.zeros((len(points[0]), 0))
        graph = self.labelling([*shared, *_first_point(self.graph, points)]).graph
        return _joined(self._chunked(graph, _values, (), 1)(shared, points), points)[0]

    def push(
        self, shared: Sequence[Any], points: Sequence[Any], tangents: dict[int, Any]
    ) -> list[Any]:
        """Return the result, and its directional derivatives with axes (point, direction, ...).

        ``tangents`` maps the index of an input to a stack of tangents, which all points share.
        """
        stacks = list(tangents.values())
        run = self._chunked(self.unguarded, _pushed, tuple(tangents), len(stacks[0]))
        return _joined(run([*shared, *stacks], points), points)

    def pull(
        self, shared: Sequence[Any], points: Sequence[Any], g: Any, moving: tuple[int, ...]
    ) -> list[Any]:
        """Pull cotangents back to the shared inputs whose indices are ``moving``.

        ``g`` has the axes (point, direction, ...). The results are summed over the points.
        """
        run = self._chunked(self.unguarded, _pulled, moving, g.shape[1])
        return [sum(parts[1:], parts[0]) for parts in zip(*run(shared, points, g), strict=True)]

    def product(self, count: int, transposed: bool, uses_masks: bool) -> Repeated:
        """Return a function that multiplies vectors by the Jacobian in the last input.

        The function takes the inputs for one point, and then a stack of ``count`` vectors. Without
        ``uses_masks`` it is faster, but an infinite derivative that is never used may make it
        return NaN.
        """
        key = count, transposed, uses_masks
        if key not in self._products:
            self._products[key] = Repeated(partial(_product, self.unguarded, *key[1:]))
        return self._products[key]


class _Flipping(GraphRun):
    """A run on two points, in which the first point copies chosen results from the second.

    ``taken`` maps an equation to the flat indices of the elements that are copied.
    """

    def __init__(
        self, graph: Graph, shared: Sequence[Any], points: Sequence[Any], taken: dict[Equation, Any]
    ) -> None:
        super().__init__(graph, shared, points)
        self._taken = taken

    def _step_any(self, equation: Equation) -> None:
        super()._step_any(equation)
        if places := self._taken.get(equation):
            both = self._values[equation.outputs[0]] = np.array(
                raw(self._values[equation.outputs[0]]), order="C"
            )
            both.reshape(2, -1)[0, places] = both.reshape(2, -1)[1, places]


def _first_point(graph: Graph, points: Sequence[Any]) -> list[Any]:
    variables = graph.inputs[-len(points) :]
    return [
        x[0] if var.is_array else var.kind(x[0]) for var, x in zip(variables, points, strict=True)
    ]


def _joined(chunks: list[Sequence[Any]], points: Sequence[Any]) -> list[Any]:
    parts = zip(*chunks, strict=True)
    return [(np.concatenate(xs) if xs[1:] else xs[0])[: len(points[0])] for xs in parts]


class _Chunked:
    """Runs a task on any number of points, in chunks.

    The task is compiled for one chunk size, so the last chunk is padded.
    """

    def __init__(
        self,
        body: Body,
        graph: Graph,
        task: Callable[..., list[Any]],
        moving: tuple[int, ...],
        width: int,
    ) -> None:
        self._task = partial(task, graph, body.shared, moving)
        self._repeated = Repeated(self._task)
        sizes = [math.prod(y.shape) for each in graph.equations for y in each.outputs] or [1]
        computed = [
            math.prod(x.inputs[1].shape if x.op.mutates else x.outputs[0].shape)
            for x in graph.equations
            if x.outputs
        ] or [1]
        fitting = min(MEAN_STEP / max(float(np.mean(computed)), 1), LARGEST_STEP / max([*sizes, 1]))
        self._size = 1 if body.is_guarded_by_value else int(np.clip(fitting / width, 1, MAX_CHUNK))
        self._is_vectorised: bool | None = None

    def __call__(self, shared: Sequence[Any], points: Sequence[Any], *gs: Any) -> list[Any]:
        size, results = self._size, []
        for start in range(0, len(points[0]), size):
            chunk = [x[start : start + size] for x in (*points, *gs)]
            if self._is_vectorised:
                if missing := size - len(chunk[0]):
                    chunk = [_padded(x, missing, i < len(points)) for i, x in enumerate(chunk)]
                results.append(self._repeated(*shared, *chunk))
                continue
            # Do not pad before the task is known to be vectorised. If it loops over the points, the
            # padding would cost as much as real points.
            loops = context.counts.member_loops
            with isolated(), np.errstate(all="ignore"):
                results.append(list(map(raw, self._task(*shared, *chunk))))
            self._is_vectorised = context.counts.member_loops == loops or size == 1
        return results


def _padded(x: Any, missing: int, repeats: bool) -> Any:
    result = np.empty((len(x) + missing, *x.shape[1:]), x.dtype)
    result[: len(x)], result[len(x) :] = x, x[-1] if repeats else 0
    return result


def _values(graph: Graph, shared: int, moving: tuple[int, ...], *inputs: Any) -> list[Any]:
    return GraphRun(graph, inputs[:shared], inputs[shared:]).run()[:1]


def recorded_call(
    f: Callable[..., Any], inputs: Sequence[Any], moving: Sequence[int]
) -> Linearization:
    names = ["a value that the function given to a SciPy solver reads"] * len(moving)
    return Linearization(f, tuple(inputs), {}, moving, names)


def _pushed(graph: Graph, shared: int, moving: tuple[int, ...], *args: Any) -> list[Any]:
    stacks, points = args[shared : shared + len(moving)], args[shared + len(moving) :]
    count, size = len(raw(stacks[0])), len(raw(points[0]))
    seeds = [
        Directions(t if i < shared else np.broadcast_to(t[:, None], (count, size, *t.shape[1:])))
        for i, t in zip(moving, stacks, strict=True)
    ]
    inputs = *args[:shared], *points
    with recorded_call(lambda *xs: _values(graph, shared, (), *xs)[0], inputs, moving) as call:
        value = call.finish(call.result)
        [found] = BatchedPass(partial(Pushforward(call).push, symbolic=True))(seeds, count)
    derivatives = np.zeros((count, *value.shape), value.dtype) if found is None else stack_of(found)
    return [value, derivatives.swapaxes(0, 1)]


def _pulled(graph: Graph, shared: int, moving: tuple[int, ...], *args: Any) -> list[Any]:
    *inputs, g = args
    with recorded_call(lambda *xs: _values(graph, shared, (), *xs)[0], inputs, moving) as call:
        call.finish(call.result)
        return pulled_back(call, g.swapaxes(0, 1))


def pulled_back(call: Linearization, gs: Any) -> list[Any]:
    """Pull a stack of cotangents back through a finished call that has one result."""
    [y], count = call.outputs, len(raw(gs))
    seed = Directions(gs.astype(np.result_type(raw(y), 1.0), copy=False))
    found = BatchedPass(partial(call.pull, symbolic=True))([seed], count)
    return [
        np.zeros((count, *np.shape(raw(x)))) if g is None else stack_of(g)
        for x, g in zip(call.inputs, found, strict=True)
    ]


def _product(graph: Graph, transposed: bool, uses_masks: bool, *args: Any) -> list[Any]:
    *inputs, vectors = args

    def rhs(*xs: Any) -> Any:
        y = as_array(evaluate(graph, xs)[0])
        return y if y.shape == vectors.shape[1:] else np.broadcast_to(y.ravel(), vectors.shape[1:])

    count = len(raw(vectors))
    # A single vector gets no batch axis, so that scalar operations stay scalar.
    seed = Directions(vectors) if count > 1 or uses_masks else vectors[0]
    with recorded_call(rhs, inputs, [len(inputs) - 1]) as call:
        call.finish(call.result)
        [source], [sink] = call.sources, call.sinks
        if uses_masks and transposed:
            return pulled_back(call, vectors)
        if uses_masks:
            [found] = BatchedPass(partial(Pushforward(call).push, symbolic=True))([seed], count)
        elif transposed and sink is not None:
            sweep = Sweep()
            sweep.send(sink, seed)
            found = sweep.run().get(source)  # type: ignore[arg-type]
        else:
            [found] = ForwardPass([sink]).run({source: seed})
    return [np.zeros(vectors.shape) if found is None else stack_of(found).reshape(vectors.shape)]


_bodies: OrderedDict[Hashable, Body] = OrderedDict()
_lock = forks.lock()
# Key by line, since a call's bytecode offset changes once Python has specialised the code.
_line = lru_cache(maxsize=1024)(describe_site)


def _type_key(var: Var) -> Hashable:
    return var.kind, var.shape, var.dtype


def body_for(graph: Graph, shared: int) -> Body:
    """Return the cached body that has the same structure as ``graph``, or a new one."""
    numbers = {var: i for i, var in enumerate(graph.inputs)}
    key: list[Hashable] = [shared, *map(_type_key, graph.inputs)]
    for equation in graph.equations:
        options, site = equation.options, equation.site and _line(equation.site)
        key.append((equation.op.name, site, options_key(options) if options else None))
        key += [numbers[x] if x.value is None else repr(x.value) for x in equation.inputs]
        for var in equation.outputs:
            numbers[var] = len(numbers)
            key.append(_type_key(var))  # The shape of a result can depend on a mask's values.
    whole = *key, *map(numbers.get, graph.outputs)
    with _lock:
        body = _bodies.pop(whole, None) or Body(graph, shared)
        _bodies[whole] = body
        if len(_bodies) > MAX_BODIES:
            _bodies.popitem(last=False)
    return body

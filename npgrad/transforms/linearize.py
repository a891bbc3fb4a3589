"""Runs a function on a new level, and pulls cotangents back through what was recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from npgrad.autodiff.backward import Seed, backpropagate
from npgrad.autodiff.backward_style import is_frozen, role_of
from npgrad.autodiff.cotangents import conjugate, zeros_for
from npgrad.capture import session
from npgrad.core.context import OutermostCall, context, mark_as_array
from npgrad.core.levels import Tracker
from npgrad.core.operands import as_operand
from npgrad.core.parts import Parts, holds_parts, joined, numbers_of, split
from npgrad.core.pytree import (
    Holder,
    Tree,
    containers,
    extras,
    flatten,
    map_leaves,
    paths,
    unflatten,
)
from npgrad.core.tape import Node, Tape, node_on
from npgrad.core.values import (
    HOST_CLASSES,
    SCALAR_TYPES,
    Value,
    duplicate,
    is_array,
    kind_of,
    nodes_of,
    raw,
    wrap,
)
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import to_host
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import detached_view

_PASSED_THROUGH = (str, bytes, type(None))


def _numeric(leaf: Any) -> Any:
    """Return a leaf as an array or a number, or ``None`` if it has no derivative."""
    if isinstance(leaf, _PASSED_THROUGH):
        return None
    x = as_operand(leaf)
    x = context.capture.resolve(x) if context.capture else x  # It may have been in any container.
    return None if kind_of(raw(x)) == "b" else x


def _active_nodes(x: Any) -> tuple[Tracker, ...]:
    nodes = nodes_of(x)
    return nodes and tuple([node for node in nodes if node.level.active])


def track(x: Any, tape: Tape) -> Value:
    """Return a private, tracked copy of an argument."""
    data = raw(x)
    if type(data) is not int and kind_of(data) in "iu":
        x = device_of(x).call(x.astype, np.float64)
    elif is_array(data):
        x = duplicate(x)
    data = raw(x)
    return wrap(data, (*_active_nodes(x), tape.input(data)))


def _off_the_tape(leaves: list[Any], tree: Tree | None) -> tuple[list[Any], set[int]]:
    """Return the leaves with modules' parameters detached, and the positions of the frozen ones."""
    if not any(map(role_of, leaves)):
        return leaves, set()
    contained = {
        id(x) for c in containers(tree) if isinstance(c, Holder) for x in c._held().values()
    }
    frozen = {i for i, x in enumerate(leaves) if id(x) in contained and is_frozen(x)}
    return [detached_view(x) if id(x) in contained else x for x in leaves], frozen


def _holds_objects(tree: Tree | None) -> bool:
    """Return whether a pytree has other containers than plain tuples, lists and dicts."""
    if tree is None:
        return False
    is_plain = type(tree.container) in (tuple, list, dict)
    return not is_plain or any(map(_holds_objects, filter(None, tree.children)))


def _drop_derived_attributes(tree: Tree | None) -> None:
    """Drop the cached properties of copied arguments, and refuse other derived attributes.

    They were computed from the original fields, so they would carry no derivative.
    """
    if tree is None:
        return
    container = tree.container
    for name, value in extras(tree).items():
        if isinstance(getattr(type(container), name, None), cached_property):
            del vars(container)[name]
        elif (
            isinstance(value, float | complex)
            or getattr(value, "dtype", np.dtype(int)).kind in "fc"
        ):
            raise NonDifferentiableError(
                "an argument has an attribute that is not one of its declared fields: "
                f"{type(container).__name__}.{name} is no field, so npgrad cannot tell whether it "
                "was computed from the fields that are being differentiated, and its part of the "
                f"gradient would be lost. If it depends on them, make {name} a @property. If it is "
                "independent of them, declare it as a field."
            )
    if isinstance(container, dict) and getattr(container, "__dict__", {}).keys() & container.keys():
        container.__dict__ = container  # Its items are its attributes.
    for child in filter(None, tree.children):
        _drop_derived_attributes(child)


def _check_unaliased(written: Any, arguments: list[Any]) -> None:
    memory = raw(written)
    arrays = [raw(x) for x in arguments if type(raw(x)) is type(memory) is np.ndarray]
    if sum(np.shares_memory(memory, other) for other in arrays) > 1:
        raise ValueError(
            "the function writes to an argument that shares memory with another, but npgrad "
            "gives it a copy of each argument that is differentiated, so the other one would miss "
            "the write. Pass separate arrays."
        )


class Form(IntEnum):
    """The kind of array that a caller gave, and so gets back."""

    PLAIN = 0
    TRACED = 1  # An Array only because a jit is tracing.
    ARRAY = 2


def form_of(given: Any) -> Form:
    if not isinstance(given, Value):
        return Form.PLAIN
    node = context.trace.node_of(given) if context.trace else None
    return Form.ARRAY if node is None or node.in_array else Form.TRACED


def hand_back(x: Any, form: Form) -> Any:
    """Return a result as plain data, unless it is still tracked or has to be an ``Array``."""
    nodes = _active_nodes(x)
    mark_as_array(x, form is Form.ARRAY)
    return wrap(raw(x), nodes) if nodes or form else raw(x)


class Linearization:
    """One recorded call of a function of nested arguments."""

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        chosen: Sequence[int],
        names: Sequence[str],
        outlives: bool = False,
        tape: Tape | None = None,
    ) -> None:
        """Call ``f``, tracking the ``chosen`` arguments, which errors call by ``names``.

        If the record ``outlives`` the transform, it lasts as long as this object does.
        """
        self.tape = tape = tape or Tape()
        differentiated = tuple([args[i] for i in chosen])
        parts = split(differentiated)
        self.given, self.tree = flatten(parts)
        self.described_tree = self.tree  # With the units and labels, which ``tree`` lacks.
        if parts is not differentiated:
            self.tree = flatten(numbers_of(parts))[1]
        self.given, frozen = _off_the_tape(self.given, self.tree)
        self.inputs = [self._input(i, leaf, names) for i, leaf in enumerate(self.given)]
        self.sources = [node_on(tape, x) for x in self.inputs]
        self.form = max([Form.PLAIN, *map(form_of, self.given)])
        self._prepare()
        # ``f`` gets new handles, since it may reshape or overwrite them.
        leaves = [
            given if x is None or i in frozen else wrap(x._raw, x._nodes)
            for i, (given, x) in enumerate(zip(self.given, self.inputs, strict=True))
        ]
        pytree = unflatten(self.described_tree, leaves)
        copied = flatten(pytree)[1] if _holds_objects(self.tree) else None
        _drop_derived_attributes(copied)
        arguments = list(args)
        for i, position in enumerate(chosen):
            arguments[position] = pytree[i]
        outer = context.outermost
        context.outermost = outer or OutermostCall((args, kwargs))
        # This comes last, since Ctrl-C can land in any call before the block.
        context.transforms += 1
        try:
            self.result = session.run(
                f,
                arguments,
                kwargs,
                tape_outlives=outlives,
                tape=tape,
                counters=self._counters(),
                on_parts=True,
            )
            if copied is not None:
                for original, clone in zip(
                    containers(self.described_tree), containers(copied), strict=True
                ):
                    if isinstance(original, Holder):
                        original._take_over(clone)
            for given, x in zip(self.given, leaves, strict=True):
                if x is not given and getattr(x, "_link", None) and x._link.storage.version:
                    _check_unaliased(given, flatten((args, kwargs))[0])
        except BaseException:
            self.__exit__()
            raise
        finally:
            context.transforms -= 1
            context.outermost = outer
        if outlives:
            weakref.finalize(self, tape.release).atexit = False

    def _prepare(self) -> None:
        """Let a subclass act when the inputs are known and the function is about to run."""

    def _counters(self) -> set[Node]:
        """Return the int inputs that share a container with floats, as sizes and switches do."""
        if int not in map(type, self.given):
            return set()
        assert self.tree is not None
        found, sources = set(), iter(zip(self.given, self.sources, strict=True))
        for argument in self.tree.children:
            leaves = [next(sources) for _ in paths(argument, "")]
            ints = {node for x, node in leaves if node and type(x) is int}
            found |= ints if len(ints) < len(leaves) else set()
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.tape.active = False
        self.tape.release()

    def _input(self, i: int, leaf: Any, names: Sequence[str]) -> Any:
        try:
            x = _numeric(leaf)
        except NonDifferentiableError as error:
            x, detail = None, f" {error}"
        else:
            detail = "" if x is not None or not is_array(leaf) else " Its dtype is bool."
            if x is not None:
                return track(x, self.tape)
        assert self.tree is not None
        trees = zip(self.tree.children, names, strict=True)
        path = [path for tree, name in trees for path in paths(tree, name)][i]
        if detail or path in names:
            raise NonDifferentiableError(
                f"cannot differentiate with respect to {path}, which is a {type(leaf).__name__}."
                f"{detail} Arguments can be arrays, numbers, or tuples, lists, dicts, named tuples "
                "and dataclasses of them; choose which to differentiate with argnums=, or close "
                "over the others."
            )
        return None

    def finish(self, output: Any) -> Any:
        """End the level, with ``output`` as what is differentiated, and return that untracked."""
        parts = split(output)
        self.outputs, self.out_tree = flatten(parts)
        self.described_out_tree = self.out_tree
        if holds_parts(self.out_tree):
            self.out_tree = flatten(numbers_of(parts))[1]
        self.sinks: list[Node | None] = [node_on(self.tape, y) for y in self.outputs]
        self.tape.active = False
        self._check_outputs()
        return self.untracked(output)

    def untracked(self, pytree: Any) -> Any:
        """Return a result of the function without this level's tracking."""

        def convert(y: Any) -> Any:
            if not isinstance(y, Value):
                return y
            # It is copied, since a rule may have saved the memory or the user's code may hold it.
            return self.as_result(as_operand(y).copy("K") if is_array(y._raw) else y)

        return map_leaves(convert, pytree)

    def as_result(self, y: Any) -> Any:
        """Return a value as the caller gets it. It is on the CPU if all arguments are."""
        if type(y) not in HOST_CLASSES and self.form is not Form.ARRAY:
            if all(device_of(raw(x)) is CPU for x in self.given):
                y = to_host(y)
        return hand_back(y, self.form)

    def _check_outputs(self) -> None:
        """Refuse a result in which a tracked value could hide."""
        for i, y in enumerate(self.outputs):
            known = isinstance(y, Value) or type(y) in SCALAR_TYPES
            if not known and not (is_array(y) and y.dtype.kind in "fibcu"):
                if self.out_tree is None or not isinstance(y, _PASSED_THROUGH):
                    path = paths(self.out_tree, "the result")[i]
                    kind = f"an array of dtype {y.dtype}" if is_array(y) else type(y).__name__
                    raise NonDifferentiableError(
                        f"{path} of the function is {kind}, but only arrays, numbers and "
                        "containers of them can be differentiated. Return its numbers in an array, "
                        "a tuple, a dict or a dataclass."
                    )

    def pull(self, gs: Sequence[Any], *, sparse: bool = False, symbolic: bool = False) -> list[Any]:
        """Turn one cotangent for each output into one for each input. ``None`` stands for zero."""
        pairs = zip(self.sinks, gs, strict=True)
        seeds = [Seed(node, g, sparse) for node, g in pairs if node is not None and g is not None]
        if context.trace is not None:
            seeds = [seed._replace(g=context.trace.as_seed(seed.g)) for seed in seeds]
        reached = backpropagate(seeds, symbolic=symbolic)
        return [None if node is None else reached.get(node) for node in self.sources]

    def gradients(self, cotangents: Sequence[Any], of_result: bool = False) -> Any:
        """Return the cotangents of the inputs as gradients with the structure of the arguments.

        With ``of_result``, the loss is the result and has its unit. Otherwise the loss has no unit.
        """
        pytree = unflatten(self.described_tree, self.gradient_leaves(cotangents))
        if self.described_tree is self.tree:
            return pytree
        result = self.described_out_tree.container if self.described_out_tree else None
        loss = result.metadata if of_result and type(result) is Parts else None
        return joined(pytree, lambda metadata, g: metadata.join_gradient(g, loss))

    def gradient_leaves(self, cotangents: Sequence[Any]) -> list[Any]:
        leaves = []
        for given, x, g in zip(self.given, self.inputs, cotangents, strict=True):
            if x is not None:
                g = zeros_for(x) if g is None else conjugate(g)
                g = deliver_like(g, given, form_of(given))
            leaves.append(g)
        return leaves


def deliver_like(g: Any, given: Any, form: Form) -> Any:
    """Return a derivative as an array if ``given`` is one, and as a scalar if not."""
    if not g.shape and device_of(raw(g)) is CPU:
        wants_array = hasattr(raw(given), "__len__")
        if wants_array != is_array(raw(g)):
            g = np.copy(g) if wants_array else g[()]
    return hand_back(g, form)


def is_numeric(leaf: Any) -> bool:
    """Return whether a leaf of a result is an array or a number."""
    return not isinstance(leaf, _PASSED_THROUGH)

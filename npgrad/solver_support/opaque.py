"""A primitive for a function that can be differentiated only by running it on a tape.

The function is one operation of a graph. Its Jacobian-vector and vector-Jacobian products are
functions of the same kind, which gives derivatives of every order in both modes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npgrad.batching.calls import BatchCall, by_members
from npgrad.batching.directions import Directions, stack_of
from npgrad.compiler.native.slopes import isolated
from npgrad.core.primitive import Structural
from npgrad.core.tape import Node
from npgrad.core.values import is_differentiated, raw
from npgrad.dispatch import Op
from npgrad.transforms.batched_passes import BatchedPass
from npgrad.transforms.forward_mode import Pushforward
from npgrad.transforms.linearize import Linearization


class Function(Structural):
    """A function from arrays and numbers to a list of arrays and numbers.

    Parameters
    ----------
    run
        Computes the function. Its arguments may be tracked.
    key
        A value that is equal for functions that compute the same thing.
    moving
        The indices of the operands that are known to be differentiated later.
    """

    def __init__(
        self, run: Callable[..., list[Any]], key: Hashable, moving: tuple[int, ...] = ()
    ) -> None:
        self.run, self.key, self._moving = run, key, moving
        self._latest: tuple[Hashable, Linearization, list[Any]] | None = None

    def __call__(self, *data: Any) -> list[Any]:
        with isolated(), np.errstate(all="ignore"):
            found = self.linearized(data, self._moving)[1] if self._moving else self.run(*data)
        return [y.copy("K") if type(y) is np.ndarray else y for y in map(raw, found)]

    def linearized(
        self, xs: Sequence[Any], moving: tuple[int, ...]
    ) -> tuple[Linearization, list[Any]]:
        """Run the function on a new tape, and return that linearisation and the results.

        The latest one is cached, so that the backward pass does not run the function again.
        """
        is_plain = not any(map(is_differentiated, xs))
        key = (moving, *[np.asarray(x).tobytes() for x in xs]) if is_plain else None
        latest = self._latest
        if key is not None and latest is not None and latest[0] == key:
            return latest[1:]
        self._latest = latest = None  # Free the old tape before recording the new one.
        names = ["an argument of a SciPy solver"] * len(moving)
        call = Linearization(self.run, tuple(xs), {}, moving, names, outlives=True)
        results = call.finish(call.result)
        self._latest = (key, call, results) if is_plain else None
        return call, results


class _Product(Function):
    """The product of a function's Jacobian, or of its transpose, with some vectors.

    Its operands are those of the function, followed by the vectors.

    Parameters
    ----------
    moving
        The indices of the function's operands that are differentiated.
    used
        The indices of the function's results that have cotangents or tangents.
    count
        The length of the vectors' leading batch axis, or ``None`` if they have none.
    """

    def __init__(
        self,
        of: Function,
        moving: tuple[int, ...],
        used: tuple[int, ...],
        is_forward: bool,
        count: int | None,
    ) -> None:
        self._settings = of, moving, used, is_forward
        self.count, self.vectors = count, len(moving if is_forward else used)
        super().__init__(
            partial(_multiply, *self._settings, count), (of.key, moving, used, is_forward, count)
        )

    def stacked(self, count: int) -> _Product:
        return _Product(*self._settings, count)


def _multiply(
    of: Function,
    moving: tuple[int, ...],
    used: tuple[int, ...],
    is_forward: bool,
    count: int | None,
    *args: Any,
) -> list[Any]:
    split = len(args) - len(moving if is_forward else used)
    call = of.linearized(args[:split], moving)[0]
    vectors = [np.copy(v) if count else v * np.float32(1) for v in args[split:]]
    given = list(map(Directions, vectors)) if count else vectors
    sweep: Callable[[Any], list[Any]]
    if is_forward:
        sweep, results = Pushforward(call).push, call.outputs
    else:
        sweep, results = call.pull, call.inputs
        given = list(map(dict(zip(used, given, strict=True)).get, range(len(call.outputs))))
    # The masks of unused elements do not reach this operation, so zeros count as unused.
    found = BatchedPass(sweep)(given, count) if count else sweep(given, sparse=True)
    pairs = [(found[i], results[i]) for i in (used if is_forward else range(len(found)))]
    return [_zeros(y, count) if v is None else stack_of(v) for v, y in pairs]


def _zeros(like: Any, count: int | None) -> Any:
    shape = np.shape(raw(like))
    return np.zeros((count, *shape) if count else shape, np.result_type(raw(like), 1.0))[()]


def _pull(
    g: tuple[Any, ...], operands: Sequence[Any], function: Function, wanted: tuple[bool, ...]
) -> list[Any]:
    moving = tuple(i for i, is_wanted in enumerate(wanted) if is_wanted)
    used = tuple(i for i, part in enumerate(g) if part is not None)
    found = opaque_call(
        *operands, *[g[i] for i in used], function=_Product(function, moving, used, False, None)
    )
    return list(map(dict(zip(moving, found, strict=True)).get, range(len(operands))))


def _push(node: Node, tangents: Sequence[Any]) -> dict[int, Any]:
    """Push tangents through the function, with zeros for the tracked operands that have none.

    The cached linearisation covers all tracked operands, and can be reused only if all are passed.
    """
    operands, moving = (
        node.saved[: len(tangents)],
        tuple(i for i, x in enumerate(node.parents) if x),
    )
    results = node.saved[len(tangents) :]
    used = tuple(i for i, y in enumerate(results) if np.result_type(raw(y)).kind in "fc")
    vectors = [_zeros(operands[i], None) if tangents[i] is None else tangents[i] for i in moving]
    function = _Product(node.options["function"], moving, used, True, None)
    return dict(zip(used, opaque_call(*operands, *vectors, function=function), strict=True))


def _on_batch(call: BatchCall) -> Any:
    function = call.options["function"]
    if isinstance(function, _Product) and function.count is None:
        split = len(call.operands) - function.vectors
        if not any(call.mapped[:split]):
            vectors = map(call.repeated, range(split, len(call.operands)))
            return call.run(*call.operands[:split], *vectors, function=function.stacked(call.size))
    return by_members(call)


opaque_call: Op = Op(
    "solver",
    lambda *operands, function: function(*operands),
    joint=lambda g, operands, out, function, wanted: _pull(g, operands, function, wanted),
    push=_push,
    batch=_on_batch,
    multiple=True,
    fresh=True,
    dynamic=True,
    host_only=True,
)

"""A call of a primitive on a batch, and the fallback that loops over the members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.core.context import context
from npgrad.core.primitive import Primitive, Unlisted
from npgrad.core.values import PYTHON_NUMBERS, raw
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import Op, apply
from npgrad.numpy_api.rule_support import may_need_derivative

Shape = tuple[int, ...]


def shape_of(x: Any) -> Shape:
    return getattr(raw(x), "shape", ())


class BatchCall(NamedTuple):
    """A primitive, applied to each of ``size`` members.

    ``mapped`` says for each operand whether its first axis runs over the members. All members share
    the other operands. ``kinds`` gives the type of each operand in one member, and is needed where
    that may be a Python number.
    """

    op: Primitive
    operands: Sequence[Any]
    mapped: Sequence[bool]
    options: dict[str, Any]
    size: int
    kinds: Sequence[type] = ()

    def shape(self, slot: int) -> Shape:
        """Return the shape that an operand has in one member."""
        return shape_of(self.operands[slot])[self.mapped[slot] :]

    def padded(self, slot: int, ndim: int) -> Any:
        """Reshape an operand to broadcast against a batch whose members have ``ndim`` axes."""
        x, shape = self.operands[slot], self.shape(slot)
        if not self.mapped[slot] or len(shape) >= ndim:
            return x
        return x.reshape((self.size, *[1] * (ndim - len(shape)), *shape))

    def repeated(self, slot: int) -> Any:
        """Return an operand with an axis for the members, even if they share it."""
        x = self.operands[slot]
        return x if self.mapped[slot] else np.broadcast_to(x, (self.size, *self.shape(slot)))

    def run(self, *operands: Any, **options: Any) -> Any:
        """Call the primitive on other operands, with some of its options replaced."""
        return apply(self.op, operands, self.options | options)


def by_members(call: BatchCall) -> Any:
    """Call the primitive once for each member, and stack the results."""
    op, operands = call.op, call.operands
    context.counts.member_loops += 1
    on_host = all(device_of(raw(x)) is CPU for x in operands)
    if on_host and (op.constant or not any(map(may_need_derivative, operands))):
        each = _FOR_EACH[op.dynamic, op.impure].labelled(op.label)
        stacks = each(*operands, call=Unlisted(call._replace(operands=())))
    else:
        stacks = _for_each(call, operands, lambda *xs: apply(op, xs, call.options))
    return tuple(stacks) if op.multiple else stacks[0]


def _for_each(call: BatchCall, operands: Sequence[Any], run: Any) -> list[Any]:
    kinds = call.kinds or [np.generic] * len(operands)
    described = list(zip(operands, call.mapped, kinds, strict=True))
    results = []
    for i in range(call.size):
        member = [_member(x, i, kind) if mapped else x for x, mapped, kind in described]
        results.append(run(*member) if call.op.multiple else [run(*member)])
    return [np.stack(parts) for parts in zip(*results, strict=True)]


def _member(x: Any, i: int, kind: type) -> Any:
    if kind in PYTHON_NUMBERS:
        return x[i].item()
    return x[i, ...] if kind is np.ndarray else x[i]


def _has_gaps(x: Any) -> bool:
    return type(x) is np.ndarray and not x.flags.forc


def _run_for_each(*operands: Any, call: Unlisted[BatchCall]) -> list[Any]:
    op, options = call.value.op, call.value.options
    pairs = zip(operands, call.value.mapped, strict=True)
    # Compiled code may require the memory layout that a member would have had on its own.
    dense = [np.ascontiguousarray(x) if mapped or _has_gaps(x) else x for x, mapped in pairs]
    return _for_each(call.value, dense, lambda *xs: op.fn(*xs, **options))


# If no derivative is needed, the loop over members is one operation, which keeps a trace short.
_FOR_EACH = {
    (dynamic, impure): Op(
        f"for_each_member{'_dynamic' * dynamic}{'_impure' * impure}",
        _run_for_each,
        multiple=True,
        fresh=True,
        dynamic=dynamic,
        impure=impure,
    )
    for dynamic in (False, True)
    for impure in (False, True)
}

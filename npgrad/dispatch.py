"""The primitives, and the one funnel that every operation on an ``Array`` goes through."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Literal

import numpy as np

from npgrad.core.escape_guards import remember
from npgrad.core.large_arrays import MIN_RECYCLED, recycled_result
from npgrad.core.operands import as_array, as_operand
from npgrad.core.placement import common_device, note_implicit_download
from npgrad.core.rule_binding import BoundRule, Needs, Rule, Signature, parameters
from npgrad.core.tape import AMBIENT, Level, state
from npgrad.core.values import (
    CLASSES,
    DEVICE_SCALAR,
    HOST_CLASSES,
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Duck,
    Link,
    Value,
    duplicate,
    is_array,
    is_differentiated,
    is_scalar,
    link_of,
    nodes_of,
    raw,
    wrap,
)
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of, named
from npgrad.errors import NonDifferentiableError

ndarray = np.ndarray
NO_OPTIONS: dict[str, Any] = {}
_RANK = operator.attrgetter("rank")


class Op:
    """A primitive: a function of raw arrays, with a derivative rule for each operand.

    ``fn`` takes its array operands by position and its static options by keyword only; every
    call passes every option. A rule of ``None`` says that the result does not depend smoothly
    on that operand (a condition, an index), so that its slope is 0. The last rule serves all of
    ``*operands``. See ``rules.py`` for what a rule may name.

    Args:
        joint: One rule for all operands, which returns a tuple, in place of ``rules``.
        multiple: ``fn`` returns a tuple. ``g`` is then a tuple, with ``None`` where unused.
        view: The result may be a view of the first operand. Any other result is made private.
        ufunc: The elementwise ufunc that ``fn`` computes, which lets the compiler fuse it.
        masking: For a linear operation that only moves or adds elements, ``"structure"``: the
            careful pass finds the used elements by running it on the mask. ``"pointwise"`` for
            one that keeps each element in its place.
        product: The operation sums products with one factor from each operand.
        dynamic: The shape or dtype of the result depends on the values of the operands.
        host_only: ``fn`` cannot take arrays of another device. The last resort.
        converts: The result is the first operand, at most as another type.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        *rules: Rule | None,
        joint: Rule | None = None,
        multiple: bool = False,
        view: bool = False,
        ufunc: np.ufunc | None = None,
        masking: Literal["structure", "pointwise"] | None = None,
        product: bool = False,
        dynamic: bool = False,
        host_only: bool = False,
        converts: bool = False,
    ) -> None:
        self.name, self.fn, self.ufunc = name, fn, ufunc
        self.multiple, self.view, self.dynamic = multiple, view, dynamic
        self.masking, self.product, self.host_only = masking, product, host_only
        self.converts = converts
        self.mutates = False  # ``fn`` changes its first operand in place, and returns it.
        self.pull: Callable[..., None] | None = None  # Replaces the rules; see ``regions.py``.
        self.opaque = False  # ``fn`` is a user's, so a graph can neither merge nor skip its calls.
        signature = Signature(*parameters(fn), multiple)
        self.starred = signature.starred is not None
        self.rules = [rule and BoundRule(rule, signature, name) for rule in rules]
        self.joint = joint and BoundRule(joint, signature, name)
        if rules and len(rules) != len(signature.operands) + self.starred:
            raise ValueError(f"{name} needs one rule for each operand, but has {len(rules)}")
        self.constant = not rules and not joint
        self.flat_slots: Any = {i for i, rule in enumerate(rules) if rule is None}
        if self.starred and rules and rules[-1] is None:
            self.flat_slots = _AllFrom(self.flat_slots, len(rules))
        self._needs: dict[int, Needs] = {}

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return apply(self, operands, options)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def computed_by(self, fn: Callable[..., Any]) -> Op:
        """The same primitive with another implementation, such as a Python operator."""
        twin = copy(self)
        twin.fn = fn
        return twin

    def rule(self, slot: int) -> Any:
        """The rule for an operand."""
        return self.rules[min(slot, len(self.rules) - 1)]

    def needs(self, parents: Sequence[Any]) -> Needs:
        """What to save when only the operands that have a parent are differentiated."""
        if len(parents) > 8:
            key = -len(parents)
        else:
            key = 1
            for parent in parents:
                key += key + (parent is not None)
        needs = self._needs.get(key)
        if needs is None:
            wanted = [i for i, parent in enumerate(parents) if parent is not None or key < 0]
            rules = [self.joint] if self.joint else list({self.rule(i) for i in wanted} - {None})
            needs = self._needs[key] = Needs(rules, len(parents))
        return needs


class _AllFrom:
    """A set of operand positions that also holds every position from ``start`` on."""

    def __init__(self, members: set[int], start: int) -> None:
        self.members, self.start = members, start

    def __contains__(self, slot: int) -> bool:
        return slot >= self.start or slot in self.members


def apply(op: Op, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """Run a primitive, and record it on every level that tracks one of its operands.

    This is the short way, for host data and at most one level; ``_apply_anywhere`` is the rule.
    """
    raws: list[Any] = []
    parents: list[Any] = []
    level = None
    wrapped = False
    for operand in operands:
        kind = type(operand)
        if kind in HOST_CLASSES:
            link = operand._link
            if link is not None and link.version != link.storage.version:
                operand._refresh()
            raws.append(operand._raw)
            nodes = operand._nodes
            if not nodes:
                parents.append(None)
                wrapped = True
            elif len(nodes) == 1 and (level is None or nodes[0].level is level):
                level = nodes[0].level
                parents.append(nodes[0])
            else:
                return _apply_anywhere(op, operands, options)
        elif kind in SCALAR_TYPES or (kind is ndarray and operand.dtype.kind in "fibcu"):
            raws.append(operand)
            parents.append(None)
        else:
            return _apply_anywhere(op, operands, options)
    if level is None and not wrapped:
        return op.fn(*raws, **options)
    if level is None or not (level.active and level.differentiates) or op.multiple or op.constant:
        return _apply_anywhere(op, operands, options)
    like = raws[0] if type(raws[0]) is ndarray else raws[-1]
    if type(like) is ndarray and like.size >= MIN_RECYCLED and op.ufunc and level is not AMBIENT:
        data = op.ufunc(*raws, out=recycled_result(op.ufunc, raws, like))
    else:
        data = op.fn(*raws, **options)
    kind = type(data)
    if kind is ndarray:
        if data.dtype.kind not in "fc":
            return _apply_anywhere(op, operands, options)
        if op.view and data is raws[0]:
            return operands[0]
        shared = _shares_memory(data, raws[0]) if op.view else False
        out = wrap(data if op.view or op.mutates or op.ufunc else private(data, raws))
        if shared:
            _link_view(out, operands[0])
    elif kind in _INEXACT_SCALARS:
        out = wrap(data)
    else:
        return _apply_anywhere(op, operands, options)
    level.record(op, operands, raws, parents, options, (out,))
    return out


_INEXACT_SCALARS = {t for t in SCALAR_TYPES if np.dtype(t).kind in "fc"}


def _apply_anywhere(op: Op, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    device: Device = CPU
    if not all(map(_is_host_operand, operands)):
        operands = [as_operand(operand) for operand in operands]
        for operand in operands:
            if isinstance(operand, Duck) and not isinstance(operand, Value):
                return operand._intercept(op, tuple(operands), options)
        if not all(map(_is_host_operand, operands)):
            device = common_device(operands, op.mutates)
            operands = [_brought(operand, device, operands) for operand in operands]
    raws, values = list(operands), []
    parents: dict[Level, list[Any]] = {}
    for slot, operand in enumerate(operands):
        if isinstance(operand, Value):
            values.append(operand)
            raws[slot] = operand._raw
            for node in operand._nodes if operand._link is None else nodes_of(operand):
                level = node.level
                if level in parents:
                    parents[level][slot] = node
                elif level.active and not (op.constant and level.differentiates):
                    parents[level] = [None] * len(raws)
                    parents[level][slot] = node
    if not values:
        return device.run(op, raws, options)
    levels = sorted(parents, key=_RANK)
    try:
        result = device.run(op, raws, options)
    except Exception as error:
        # The user's code may catch it, and so branch on the data. Types are guarded already.
        if state.trace in parents and (op.opaque or not isinstance(error, TypeError)):
            state.trace.abandon(f"{op.name} raised {type(error).__name__}")
        raise
    if op.view and result is raws[0] and is_array(result):
        return operands[0]

    datas = result if op.multiple else (result,)
    flat = op.constant or op.multiple
    if not flat and levels and levels[-1].differentiates and _is_exact(result):
        if any(is_differentiated(x) for i, x in enumerate(operands) if i not in op.flat_slots):
            return _apply_to_floats(op, operands, options, result)
        flat = True
    if not levels and not op.view and device is CPU and all(map(_outlived, values)):
        if op is not transfer:
            return result
    if not (op.view or op.mutates or op.ufunc):
        datas = [private(data, raws) for data in datas]
    outs = [wrap(data) for data in datas]
    if device is not CPU:
        for out in outs:
            if type(out) not in HOST_CLASSES and not out.ndim:
                if _gives_scalar(op, operands[0], options):
                    out.__class__ = CLASSES[DEVICE_SCALAR]
    if op.view and _shares_memory(result, raws[0]):
        _link_view(outs[0], operands[0])
    for level in levels:
        level.record(op, operands, raws, parents[level], options, outs)
    if flat:
        outs = [_plain_if_exact(out, values) for out in outs]
        if state.switches is not None and op.constant and any(map(is_differentiated, values)):
            state.switches += [(out, values) for out in outs]
    if not op.multiple:
        return outs[0]
    return result._make(outs) if hasattr(result, "_make") else type(result)(outs)


def _is_host_operand(x: Any) -> bool:
    kind = type(x)
    if kind is ndarray:
        return x.dtype.kind in "fibcu"
    return kind in HOST_CLASSES or kind in SCALAR_TYPES


def _is_exact(data: Any) -> bool:
    """Whether raw data is a NumPy integer or bool. A Python int can be tracked, as a float."""
    return type(data) not in PYTHON_NUMBERS and data.dtype.kind not in "fc"


def _apply_to_floats(op: Op, operands: Sequence[Any], options: dict[str, Any], result: Any) -> Any:
    """Redo an operation in which a tracked Python int gave an integer result."""
    whole = [isinstance(x, Value) and type(x._raw) is int for x in operands]
    if not any(whole) or op.mutates:
        raise remember(
            NonDifferentiableError(
                f"{op.name} turned a value that is being differentiated into {result.dtype}. "
                "Convert it with .astype(...) first, which has slope 0."
            )
        )
    return apply(op, [x * 1.0 if w else x for x, w in zip(operands, whole, strict=True)], options)


def _outlived(value: Value) -> bool:
    """Whether a value was left over from a level that has ended."""
    return bool(value._nodes) and not any(
        node.level is AMBIENT or node.level.active for node in value._nodes
    )


def _plain_if_exact(out: Value, operands: list[Value]) -> Any:
    """Inside a transform, masks and indices are plain: they work wherever NumPy's do."""
    if out._nodes or type(out) not in HOST_CLASSES:
        return out
    data = out._raw
    if type(data) in PYTHON_NUMBERS:
        return data
    if data.dtype.kind in "fc" and type(data) is ndarray:
        return out  # A tracked value may yet be written into it.
    inside = state.transforms or any(
        node.level.rank > AMBIENT.rank for value in operands for node in value._nodes
    )
    return data if inside else out


def _shares_memory(data: Any, other: Any) -> bool:
    if type(data) is ndarray:
        return isinstance(other, ndarray) and CPU.shares_memory(data, other)
    return (
        type(data) is type(other) and is_array(data) and device_of(data).shares_memory(data, other)
    )


def private(data: Any, raws: list[Any]) -> Any:
    """A result that is no alias of an operand, since nothing would follow writes to it."""
    if is_array(data):
        for other in raws:
            if data is other or _shares_memory(data, other):
                return duplicate(data)
    return data


def _link_view(view: Value, source: Value) -> None:
    link = link_of(source)
    view._link = Link(link.storage, link.detached or not state.recording)


def _gives_scalar(op: Op, first: Any, options: dict[str, Any]) -> bool:
    """Whether NumPy would give a scalar in place of this 0-d result."""
    if "region" in options:
        return not op.mutates and ... not in options["region"].index
    if op.view or op.converts:
        return is_scalar(first) and "order" not in options
    return True


def _brought(x: Any, device: Device, operands: Sequence[Any]) -> Any:
    """An operand on the device where the operation runs. Numbers go along with the launch."""
    data = raw(x)
    if device_of(data) is device or not (is_array(data) or is_differentiated(x)):
        return x
    if device is CPU:
        note_implicit_download()
    elif type(data) in PYTHON_NUMBERS:  # It has to stay weak.
        dtypes = [y.dtype for y in operands if type(raw(y)) not in PYTHON_NUMBERS]
        x = as_array(x).astype(np.result_type(*dtypes, data * 1.0))
    elif state.trace is not None and not isinstance(x, Value):
        state.trace.pin(x)
    return move(x if isinstance(x, Value) else wrap(x), device.name)


def _copy_across(x: Any, *, source: str, target: str) -> Any:
    return named(target).upload(np.asarray(named(source).download(x)))


transfer = Op("to", _copy_across, lambda g, source: move(g, source), masking="structure")
transfer.converts = True


def move(x: Any, device: Any) -> Any:
    """``x`` on the device with this name, differentiably."""
    source, target = device_of(raw(x)), named(device)
    if source is target:
        return x
    x = x if isinstance(x, Duck) else wrap(x)
    moved = _apply_anywhere(transfer, (x,), {"source": source.name, "target": target.name})
    if source is CPU and moved.dtype.kind in "iu" and moved.size and isinstance(moved, Value):
        link_of(moved).storage.bounds = int(np.min(raw(x))), int(np.max(raw(x)))
    return moved


def to_host(x: Any) -> Any:
    """``x``, for an operation that only Python or NumPy itself can do."""
    if device_of(raw(x)) is CPU:
        return x
    note_implicit_download()
    return move(x, CPU.name)[()] if is_scalar(x) else move(x, CPU.name)

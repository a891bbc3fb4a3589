"""Merges paths: decides which states can share code, and writes the moves that make each fit.

The *leaves* of a state are its numbers and arrays, and its *skeleton* is everything else. States
merge if their skeletons are equal. A leaf that differs between them is passed through a buffer. An
array is moved into that buffer, or copied if something else refers to it too. A copy is valid only
while neither it nor the original changes, which ``State.shared`` enforces.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npgrad.compiler.loops import arrays, inputs, scalars
from npgrad.compiler.loops.translation import EXACT_ALIASES, Translation
from npgrad.compiler.loops.values import (
    Array,
    Constant,
    Frame,
    Function,
    Kinds,
    Method,
    Number,
    Object,
    Row,
    State,
    Tuple,
    Unsupported,
    dtype_of,
    family,
    tag_of,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import static_size
from npgrad.compiler.native.program import INT64, SMALL, Block, Buffer, Instruction, Level, Role

Leaf = Number | Array


class _Walk:
    """Visits everything that is live in a state, in a fixed order, and rebuilds the state."""

    def __init__(self, t: Translation, state: State, on_leaf: Callable[[Leaf], Leaf]) -> None:
        self._t, self._old, self._on_leaf = t, state, on_leaf
        self.skeleton: list[Hashable] = []
        # Each list that is stored as separate items.
        self.lists: dict[Hashable, tuple[Object, Sequence[Any]]] = {}
        self._seen: dict[Object, int] = {}
        self._heap: dict[Object, Any] = {}
        frames = list(map(self._frame, state.frames))
        live = state.frames[0].flow.live[state.frames[0].position]
        for obj, key in list(t.written):
            if obj is not t.variables or key in live:
                value = state.heap.get(obj, {}).get(key) or inputs.initial(t, obj, key)
                self.skeleton.append((obj.source, key))
                self._heap.setdefault(obj, {})[key] = self._visit(value)
                self._note_list(obj, key, value)
        self.state = State(frames, self._heap, state.block)
        self.objects = list(self._seen)

    def _note_list(self, obj: Object, key: Any, value: Any) -> None:
        if obj.kind in (list, deque) and key == "items":
            self.lists[obj.source or obj.origin] = obj, value.items

    def _frame(self, frame: Frame) -> Frame:
        live = frame.flow.live[frame.position]
        names = sorted(
            name
            for name in frame.variables
            if name in live or name == frame.flow.first_argument and "__class__" in frame.cells
        )
        self.skeleton.append((frame.flow, frame.position, *names, len(frame.stack)))
        cells = {name: self._visit(cell) for name, cell in sorted(frame.cells.items())}
        variables = {name: self._visit(frame.variables[name]) for name in names}
        return Frame(
            frame.flow,
            self._visit(frame.scope),
            cells,
            variables,
            list(map(self._visit, frame.stack)),
            frame.position,
        )

    def _visit(self, x: Any) -> Any:
        note, visit = self.skeleton.append, self._visit
        if isinstance(x, Number | Array):
            note(family(next(iter(x.kinds))) if isinstance(x, Number) else (x.dtype, x.ndim))
            return self._on_leaf(x)
        if isinstance(x, Constant):
            is_plain = (
                isinstance(x.value, str | tuple)
                or type(x.value).__name__ == "builtin_function_or_method"
            )
            key: Any = (type(x.value), x.value) if is_plain else id(x.value)
            note(key)
            return x
        if isinstance(x, Object):
            return self._object(x)
        if isinstance(x, Tuple):
            note((x.kind, len(x.items)))
            return Tuple(tuple(map(visit, x.items)), x.kind)
        if isinstance(x, Row):
            note((x.source, x.kind))
            return Row(x.source, visit(self._t.integer(x.index)).x, x.kind)
        if isinstance(x, Method):
            note(Method)
            return Method(visit(x.function), visit(x.this))
        if isinstance(x, Function):
            note((id(x.code), x.source))
            if x.source is not None:
                return x
            defaults, keywords = (part and visit(part) for part in (x.defaults, x.keyword_defaults))
            return Function(x.code, visit(x.scope), tuple(map(visit, x.cells)), defaults, keywords)
        return self._frame(x)

    def _object(self, x: Object) -> Object:
        if x.source is not None or x in self._seen:
            self.skeleton.append(x.source or self._seen[x])
            return x
        self._seen[x], fields = len(self._seen), self._old.heap[x]
        self.skeleton.append((x.kind, *fields))
        self._heap[x] = {key: self._visit(value) for key, value in fields.items()}
        self._note_list(x, "items", fields["items"]) if x.kind in (
            list,
            deque,
        ) and "items" in fields else None
        return x


class Flat:
    """A state, split into its skeleton and its leaves.

    Attributes
    ----------
    homes
        Maps each leaf that is a view, or shares a buffer with a view, to the first leaf on that
        buffer. Such leaves move together with their buffer and are never copied separately.
    """

    def __init__(self, t: Translation, state: State) -> None:
        self.state, self.leaves = state, list[Leaf]()
        t.follow(state)
        walk = _Walk(t, state, lambda leaf: self.leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
        t.pause()
        t.effort += len(walk.skeleton) / 8
        self.lists, self.objects = walk.lists, walk.objects
        array_leaves = {i: x for i, x in enumerate(self.leaves) if isinstance(x, Array)}
        exact = {
            x.buffer for x in array_leaves.values() if not x.is_whole or EXACT_ALIASES in t.hints
        }
        first: dict[Buffer, int] = {}
        self.homes = {
            i: first.setdefault(x.buffer, i) for i, x in array_leaves.items() if x.buffer in exact
        }
        for i, home in self.homes.items():
            x = array_leaves[i]
            is_own = is_movable(t, x.buffer)
            place = (
                (home, x.buffer.size, x.buffer.dtype)
                if is_own
                else t.interface.arrays.get(x.buffer, x.buffer)
            )
            walk.skeleton.append((i, place, x.is_whole, x.is_writable))
        self.skeleton = tuple(walk.skeleton)


def is_movable(t: Translation, buffer: Buffer) -> bool:
    """Return whether a buffer holds nothing but arrays that the loop has created."""
    is_column = any(buffer in column[:2] for columns in t.tables.values() for column in columns)
    return buffer.role != "input" and buffer.contents is None and not is_column


def _numbers(x: Leaf) -> tuple[Any, ...]:
    return (x.x, x.tag) if isinstance(x, Number) else (x.offset, x.identity, *x.shape, *x.strides)


@dataclass
class Variation:
    """How a leaf differs between the states that have been seen."""

    kinds: Kinds = frozenset()
    varying: set[int] = field(default_factory=set)  # Positions in ``_numbers(leaf)``.
    is_moved: bool = False
    is_shared: bool = False


class Merge:
    """The state where paths meet, built from the first path's state and from what varies."""

    def __init__(self, t: Translation, base: Flat, variations: list[Variation], role: Role) -> None:
        self._t, self._base, self.variations, self._role = t, base, variations, role
        self.skeleton, self.block = base.skeleton, Block()
        self._slots: dict[tuple[int, int], Buffer] = {}
        self._buffers: dict[int, Buffer] = {}
        self.shared_objects = {i for i, x in enumerate(base.objects) if x in base.state.shared}

    def widen(self, other: Flat, like: Sequence[Leaf] | None = None) -> bool:
        """Generalise the merged state to cover ``other``. Return whether that changed anything."""
        changed = False
        holders = Counter(x.buffer for x in other.leaves if isinstance(x, Array))
        for i, (old, x, variation) in enumerate(
            zip(like or self._base.leaves, other.leaves, self.variations, strict=True)
        ):
            before = replace(variation, varying=set(variation.varying))
            variation.varying |= {
                k for k, (p, q) in enumerate(zip(_numbers(old), _numbers(x), strict=True)) if p != q
            }
            if isinstance(x, Number):
                variation.kinds |= x.kinds
                assert isinstance(old, Number)
                if len(variation.kinds) > 1 and variation.kinds != old.kinds:
                    variation.varying |= {0, 1}
            else:
                variation.is_moved |= x.buffer is not old.buffer  # type: ignore[union-attr]
                is_copied = i not in other.homes and (
                    holders[x.buffer] > 1 or not is_movable(self._t, x.buffer)
                )
                variation.is_shared |= x.buffer in other.state.shared or (
                    variation.is_moved and is_copied
                )
                variation.is_shared |= (
                    not variation.is_moved
                    and holders[x.buffer] > 1
                    and any(
                        isinstance(y, Array)
                        and y.buffer is x.buffer
                        and v.is_moved
                        and k not in other.homes
                        for k, (y, v) in enumerate(zip(other.leaves, self.variations, strict=True))
                    )
                )
            changed |= variation != before
        shared = {i for i, x in enumerate(other.objects) if x in other.state.shared}
        changed |= not shared <= self.shared_objects
        self.shared_objects |= shared
        return changed

    def open(self, after: Block | None = None) -> State:
        """Start the basic block in which the paths have met, and return the state there."""
        t = self._t
        t.b.start(self.block, after)
        self.leaves = [
            self._leaf(i, x, v)
            for i, (x, v) in enumerate(zip(self._base.leaves, self.variations, strict=True))
        ]
        rest = iter(self.leaves)
        walk = _Walk(t, self._base.state, lambda leaf: next(rest))
        pairs = zip(self.leaves, self.variations, strict=True)
        shared: set[Any] = {x.buffer for x, v in pairs if isinstance(x, Array) and v.is_shared}
        shared |= {walk.objects[i] for i in self.shared_objects}
        return State(walk.state.frames, walk.state.heap, self.block, frozenset(shared))

    def _slot(self, i: int, k: int, dtype: Any) -> Any:
        slot = self._slots[i, k] = Buffer(dtype, 1, self._role)
        return elements.load(self._t.b, slot, 0)

    def _leaf(self, i: int, x: Leaf, variation: Variation) -> Leaf:
        t, varying = self._t, variation.varying
        if isinstance(x, Number):
            kinds = variation.kinds | x.kinds
            if not varying and kinds == x.kinds:
                return x
            tag = self._slot(i, 1, INT64) if len(kinds) > 1 else t.b.constant(tag_of(*kinds))
            return Number(self._slot(i, 0, dtype_of(kinds)), kinds, tag)
        if not varying and not variation.is_moved:
            return arrays.stored(x)
        count = 2 + x.ndim if x.is_whole else 2 + 2 * x.ndim
        offset, identity, *rest = [
            self._slot(i, k, INT64) if k in varying else n
            for k, n in enumerate(_numbers(x)[:count])
        ]
        shape, buffer = tuple(rest[: x.ndim]), x.buffer
        if variation.is_moved:
            home = self._base.homes.get(i)
            size = static_size(shape) if home is None else x.buffer.size
            buffer = self._buffers.setdefault(
                i if home is None else home, Buffer(x.buffer.dtype, size, self._role)
            )
        strides = (
            arrays.dense_strides(t, shape, buffer.width) if x.is_whole else tuple(rest[x.ndim :])
        )
        return Array(buffer, x.dtype, offset, shape, strides, identity, x.is_whole, x.is_writable)

    def enter(self, flat: Flat) -> None:
        """End a path with the moves that turn its state into the merged state."""
        t, b = self._t, self._t.b
        t.follow(flat.state)
        try:
            values = {(i, k): self._value(flat.leaves[i], i, k) for i, k in self._slots}
            self._move_arrays(flat)
        except Unsupported as reason:
            t.stop(reason)
            return
        for key, value in values.items():
            elements.store(b, self._slots[key], 0, value)
        b.jump(self.block)

    def _value(self, x: Leaf, i: int, k: int) -> Any:
        if isinstance(x, Number) and not k:
            return scalars.widened(self._t, x, self.leaves[i].kinds)  # type: ignore[union-attr]
        return _numbers(x)[k]

    def _move_arrays(self, flat: Flat) -> None:
        t, b = self._t, self._t.b
        leaves: Any = flat.leaves
        pairs = zip(leaves, self.leaves, strict=True)
        claimed = {
            x.buffer: i
            for i, (x, y) in enumerate(pairs)
            if isinstance(x, Array) and isinstance(y, Array) and x.buffer is y.buffer
        }
        moves: dict[Buffer, Buffer] = {}
        for i, target in self._buffers.items():
            x = leaves[i]
            if x.buffer is target:
                continue
            if i not in flat.homes:
                has_other_users = claimed.setdefault(x.buffer, i) != i or not is_movable(
                    t, x.buffer
                )
                if has_other_users:
                    t.share(x.buffer)
                if has_other_users or x.buffer.size != target.size:
                    x = self._copied(arrays.stored(x), target.size)
            moves[target] = x.buffer
        small = {
            to: source for to, source in moves.items() if to.size is not None and to.size <= SMALL
        }
        contents = {
            to: [b.load(source, k) for k in range((to.size or 0) * to.width)]
            for to, source in small.items()
        }
        for to, values in contents.items():
            for k, value in enumerate(values):
                b.store(to, k, value)
        places = {to: source for to, source in moves.items() if to not in small}
        while places:
            to, source = places.popitem()
            if source is not to:
                b.swap(to, source)
                places = {key: source if x is to else x for key, x in places.items()}

    def _copied(self, x: Array, size: int | None) -> Array:
        t, buffer = self._t, Buffer(x.dtype, size)
        if size is None:
            t.b.reserve(buffer, t.b.product(x.shape))
        copy = arrays.whole(t, buffer, x.shape, x.identity)
        arrays.initialize(t, copy, x)
        return copy


def variations_of(flat: Flat) -> list[Variation]:
    return [Variation(x.kinds if isinstance(x, Number) else frozenset()) for x in flat.leaves]


def vary_all_but(
    t: Translation, flat: Flat, variations: list[Variation], fixed: Sequence[Leaf]
) -> None:
    """Mark as varying everything in an iteration's state that did not exist before the loop."""
    known = {part for x in fixed for n in _numbers(x) for part in elements.parts(n)}
    buffers = {x.buffer for x in fixed if isinstance(x, Array)}

    def is_new(part: Instruction) -> bool:
        return part.level is not Level.RUN and part not in known

    for x, variation in zip(flat.leaves, variations, strict=True):
        variation.varying |= {
            k for k, n in enumerate(_numbers(x)) if any(map(is_new, elements.parts(n)))
        }
        variation.is_moved |= (
            isinstance(x, Array) and x.buffer not in buffers and is_movable(t, x.buffer)
        )


def merge(t: Translation, states: Sequence[State]) -> list[State]:
    """Merge the states into as few as possible."""
    if len(states) < 2:
        return list(states)
    groups: dict[Hashable, list[Flat]] = {}
    for flat in flatten(t, states):
        groups.setdefault(flat.skeleton, []).append(flat)
    merged = []
    for group in groups.values():
        if len(group) == 1:
            merged.append(group[0].state)
            continue
        meeting = Merge(t, group[0], variations_of(group[0]), "temporary")
        while any([meeting.widen(flat) for flat in group]):
            pass
        merged.append(meeting.open())
        for flat in group:
            meeting.enter(flat)
        t.b.blocks.remove(meeting.block)
        t.b.blocks.append(meeting.block)
    return merged


def flatten(t: Translation, states: Sequence[State]) -> list[Flat]:
    """Flatten each state. End the path of any state that cannot be flattened."""
    found = []
    for state in states:
        try:
            found.append(Flat(t, state))
        except Unsupported as reason:
            t.stop(reason)
    return found

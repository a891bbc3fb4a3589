"""Loop fusion: merges loop nests that access the same memory, as far as their dependences allow."""

from __future__ import annotations

import graphlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from npgrad.compiler.fusion.expressions import (
    Apply,
    Inside,
    Literal,
    Shape,
    Tensor,
    along,
    order_of,
    walk,
)
from npgrad.compiler.fusion.nests import Access, Nest, is_one_to_one
from npgrad.compiler.native.loop_order import MAX_SHUFFLED_STEP

State = TypeVar("State")
MAX_COST = 600  # The most vector instructions in a merged loop nest. More would spill registers.
MIN_WIDENED = 1 << 16  # Elements. A smaller array stays in the cache between two loop nests.
_NOTHING = Literal(-0.0, "-0.0")
_WINDOW = 300  # How many loop nests are considered together. The search is quadratic in this.
_RECENT_READERS = 3


class Link(NamedTuple):
    """The positions of two loop nests that would gain from merging, and the tensor they share."""

    first: int
    second: int
    tensor: Tensor | None


@dataclass(eq=False)
class Cluster(Generic[State]):
    """Loop nests that run together. ``members`` and ``before`` are bit masks of positions."""

    nests: list[Nest]
    state: State
    members: int
    before: int  # All loop nests that have to run earlier.


def _relations(nests: Sequence[Nest]) -> tuple[list[int], list[Link]]:
    """Return each loop nest's transitive dependences as a bit mask, and the candidate links.

    The links with the largest tensors come first.
    """
    writer: dict[Tensor, int] = {}
    readers: defaultdict[Tensor, list[int]] = defaultdict(list)
    before, links, last_scalar = list[int](), dict[Link, None](), None
    for i, nest in enumerate(nests):
        direct = set()
        for (tensor, *_), op in nest.accesses:
            earlier = [writer[tensor]] if tensor in writer else []
            if op == "load":
                sharing = earlier + readers[tensor][-_RECENT_READERS:] * (tensor.size > 1)
                links.update({Link(j, i, tensor): None for j in sharing if j != i})
                readers[tensor] += [i] * (i not in readers[tensor][-1:])
            else:
                earlier, writer[tensor] = earlier + readers.pop(tensor, []), i
            direct.update(earlier)
        mask = 0
        for j in direct - {i}:
            mask |= before[j] | 1 << j
        before.append(mask)
        if not nest.shape:
            if last_scalar is not None:
                links[Link(last_scalar, i, None)] = None
            last_scalar = i
    return before, sorted(links, key=lambda link: -link.tensor.size if link.tensor else 0)


def clustered(
    nests: Sequence[Nest],
    start: Callable[[Nest], State],
    is_promising: Callable[[Nest, Nest, Tensor | None], bool],
    join: Callable[[list[Cluster[State]], Nest, Nest, Tensor | None], State | None],
) -> Iterator[Cluster[State]]:
    """Group loop nests into clusters, and yield those in a valid execution order.

    Two clusters are joined together with every cluster on a dependence path between them, provided
    that ``join`` returns a state for the result.
    """
    for offset in range(0, len(nests), _WINDOW):
        window = nests[offset : offset + _WINDOW]
        before, links = _relations(window)
        of = [Cluster([x], start(x), 1 << i, before[i]) for i, x in enumerate(window)]
        clusters, refused = dict.fromkeys(of), set()
        for i, j, tensor in links:
            a, b = of[i], of[j]
            if a is b or (a, b) in refused or not is_promising(window[i], window[j], tensor):
                continue
            ends, earlier = a.members | b.members, a.before | b.before
            parts = [
                c for c in clusters if c in (a, b) or (c.before & ends and c.members & earlier)
            ]
            parts = _in_order(parts)
            if (state := join(parts, window[i], window[j], tensor)) is None:
                refused.add((a, b))
                continue
            members = sum(c.members for c in parts)
            merged = Cluster(
                [x for c in parts for x in c.nests], state, members, earlier & ~members
            )
            for c in parts:
                del clusters[c]
            for c in clusters:
                c.before |= (earlier | members) * bool(c.before & members)
            clusters[merged] = None
            of = [merged if c.members & members else c for c in of]
        yield from _in_order(list(clusters))


def _in_order(clusters: list[Cluster[State]]) -> list[Cluster[State]]:
    """Sort clusters topologically, staying close to the order of their last loop nests."""
    graph = {c: [other for other in clusters if other.members & c.before] for c in clusters}
    sorter, ready, ordered = (
        graphlib.TopologicalSorter(graph),
        list[tuple[int, Cluster[State]]](),
        [],
    )
    sorter.prepare()
    while sorter.is_active():
        for c in sorter.get_ready():
            heapq.heappush(ready, (c.members, c))
        ordered.append(heapq.heappop(ready)[1])
        sorter.done(ordered[-1])
    return ordered


def accesses_by_tensor(nests: Sequence[Nest]) -> dict[Tensor, list[tuple[Nest, Access]]]:
    found = defaultdict(list)
    for nest in nests:
        for access in nest.accesses:
            found[access.load.tensor].append((nest, access))
    return found


def _fastest_axis(nest: Nest) -> int | None:
    """Return the axis along which all full-size accesses have their smallest stride, if any."""
    full = [load.at for load, _ in nest.accesses if is_one_to_one(load)] if nest.shape[1:] else []
    axes = {order_of(at)[-1] for at in full}
    return axes.pop() if len(axes) == 1 and min(nest.shape) > MAX_SHUFFLED_STEP else None


def widen_sums(nests: Sequence[Nest]) -> list[Nest]:
    """Widen a sum over the interior of a large array to match a loop nest that reads all of it.

    The two loop nests can then merge, and read the array once. The usual case is the loss of a
    stencil and its gradient.
    """
    readers: defaultdict[tuple[Tensor, Shape, int], list[Shape]] = defaultdict(list)
    large = [x for x in nests if x.kind == "plain" and math.prod(x.shape) >= MIN_WIDENED]
    for nest in large:
        for load, op in nest.accesses:
            if op == "load" and is_one_to_one(load):
                readers[load.tensor, load.at.strides, nest.epoch].append(nest.shape)
    widened, counts = {}, Counter([(x.shape, x.epoch) for x in large])
    for nest in filter(_is_total, large):
        keys = [(load.tensor, load.at.strides, nest.epoch) for load, _ in nest.accesses]
        shapes = [x for key in keys for x in readers.get(key, ()) if _is_wider(x, nest.shape)]
        # Otherwise it can merge at its own shape.
        if shapes and counts[nest.shape, nest.epoch] == 1:
            shape, rank = shapes[0], len(nest.shape)
            bounds = tuple([(along(i, rank), n) for i, n in enumerate(nest.shape) if n != shape[i]])
            writes = [x._replace(value=Inside(bounds, x.value, _NOTHING)) for x in nest.writes]
            widened[nest] = Nest(shape, tuple(writes), nest.kind, nest.epoch)
    return [widened.get(nest, nest) for nest in nests]


def _is_total(nest: Nest) -> bool:
    """Return whether a loop nest only sums floats into scalars, and has no guard or gather."""
    parts = [part for write in nest.writes for part in walk(write.value)]
    if any(getattr(x.function, "may_stop", True) for x in parts if type(x) is Apply):
        return False
    return not any(load.picks for load, _ in nest.accesses) and all(
        x.op == "add_to"
        and x.target
        and x.target.tensor.dtype.kind == "f"
        and not any(x.target.at.strides)
        for x in nest.writes
    )


def _is_wider(shape: Shape, other: Shape) -> bool:
    return shape != other and all(0 <= n - m <= n // 16 for n, m in zip(shape, other, strict=True))


def merge_nests(nests: Sequence[Nest], one_reduction: bool) -> list[Nest]:
    """Merge loop nests of equal shape, if no iteration would read what another one has written.

    With ``one_reduction``, all accumulations of a merged loop nest have to be along the same axes.
    """

    def is_promising(a: Nest, b: Nest, tensor: Tensor | None) -> bool:
        return (a.shape, a.epoch, a.kind, b.kind) == (b.shape, b.epoch, "plain", "plain")

    def join(parts: list[Cluster[bool]], first: Nest, *_: object) -> bool | None:
        members = [nest for part in parts for nest in part.nests]
        if not all(is_promising(first, nest, None) for nest in members):
            return None
        if sum(nest.cost for nest in members) > MAX_COST:
            return None
        if len({_fastest_axis(nest) for nest in members} - {None}) > 1:
            return None
        reduced = set()
        for uses in accesses_by_tensor(members).values():
            written = [access.load for _, access in uses if access.op != "load"]
            reduced |= {tuple(map(bool, x.at.strides)) for x in written if not is_one_to_one(x)}
            if written and len({nest for nest, _ in uses}) > 1:
                if not is_one_to_one(written[0]) or any(
                    access.load != written[0] for _, access in uses
                ):
                    return None
        return None if one_reduction and len(reduced) > 1 else True

    merged = []
    for cluster in clustered(nests, lambda nest: True, is_promising, join):
        first, writes = cluster.nests[0], tuple([x for nest in cluster.nests for x in nest.writes])
        merged.append(
            Nest(first.shape, writes, "plain", first.epoch) if cluster.nests[1:] else first
        )
    return merged

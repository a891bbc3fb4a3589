"""The axes that ``vmap`` maps over: splitting the arguments, and stacking the results."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.shadow_buffers import SHADOWED, resolve
from npgrad.core.operands import as_array
from npgrad.core.pytree import Tree, flatten, items_of, paths, unflatten
from npgrad.core.values import SCALAR_TYPES, Value, is_array, is_scalar, raw
from npgrad.errors import NonDifferentiableError


def check_axes(axes: Any, name: str) -> None:
    for axis in flatten(axes)[0]:
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
            raise TypeError(f"{name} has to be an int, None or a container of them, not {axis!r}")


def _spread(axes: Any, pytree: Any, name: str, what: str) -> list[Any] | None:
    """Return the axes for each child of a container, or ``None`` if one axis applies to all."""
    given, items = items_of(axes), items_of(pytree)
    if given is None:
        return None
    keys, by_key = list(items[0]) if items else [], dict(zip(*given, strict=True))
    if (
        isinstance(axes, tuple | list)
        and isinstance(pytree, tuple | list)
        and len(axes) == len(keys)
    ):
        return list(axes)
    if items is None or by_key.keys() != set(keys):
        found = f"has the entries {keys}" if items else "is not a tuple, list or dict"
        raise ValueError(f"{name} has the entries {list(by_key)} for {what}, which {found}")
    return [by_key[key] for key in keys]


def _is_table_of_numbers(pytree: Any) -> bool:
    """Return whether nested lists hold only scalars, and so are one array to map over."""
    if type(pytree) not in (list, tuple, range):
        return False
    return all(is_scalar(x) or _is_table_of_numbers(x) for x in pytree)


class Arguments:
    """The arguments of a call, as leaves that are mapped and parts that all members share."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> None:
        self.leaves: list[Any] = []  # A mapped leaf has the members along its first axis.
        self.mapped: list[int] = []  # The positions of the mapped leaves.
        self._sizes: dict[str, int] = {}
        if not isinstance(in_axes, tuple | list):
            in_axes = [in_axes] * len(args)
        if len(in_axes) != len(args):
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but the call has {len(args)} positional "
                "arguments. Give one for each, with None for those that are not mapped."
            )
        pairs = enumerate(zip(args, in_axes, strict=True))
        self._trees = [self._split(x, axes, f"argument {i}") for i, (x, axes) in pairs]
        self._trees += [self._split(x, 0, f"argument {name}") for name, x in kwargs.items()]
        self._names = list(kwargs)
        self.size = self._common_size()
        self.batches = [self.leaves[i] for i in self.mapped]
        self.are_numeric = all(x.dtype.kind in "biufc" for x in self.batches)
        self._maps_all = len(self.mapped) == len(args) and not (kwargs or any(self._trees))

    def _split(self, pytree: Any, axes: Any, path: str) -> Tree | None:
        if axes is not None and (items := items_of(pytree)) is not None or items_of(axes):
            spread = _spread(axes, pytree, "in_axes", path)
            if spread is not None or not _is_table_of_numbers(pytree):
                assert items is not None
                keys, children = map(tuple, items)
                names = paths(Tree(pytree, keys, (None,) * len(keys)), path)
                each = zip(children, spread or [axes] * len(keys), names, strict=True)
                return Tree(pytree, keys, tuple([self._split(*child) for child in each]))
        if axes is not None and not isinstance(pytree, str | bytes | None):
            pytree = self._with_members_first(pytree, operator.index(axes), path)
            self.mapped.append(len(self.leaves))
        self.leaves.append(pytree)
        return None

    def _with_members_first(self, leaf: Any, axis: int, path: str) -> Any:
        remedy = (
            "To pass it unchanged to every call, give it by position with None in in_axes, or "
            "bind it with functools.partial."
        )
        try:
            is_other = type(leaf) is np.ndarray and leaf.dtype.kind not in "biufcO"  # Dates, text.
            x = leaf if is_other else as_array(resolve(leaf))
        except (NonDifferentiableError, ValueError) as error:
            raise TypeError(f"vmap cannot map over {path}: {error} {remedy}") from None
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(
                f"vmap cannot map over axis {axis} of {path}, which has shape {x.shape}. {remedy}"
            )
        self._sizes[f"axis {axis} of {path}"] = x.shape[axis]
        return np.moveaxis(x, axis, 0) if axis % x.ndim else x

    def _common_size(self) -> int:
        sizes = set(self._sizes.values())
        if not sizes:
            raise ValueError("vmap needs at least one array to map over, but in_axes names none")
        if len(sizes) > 1:
            listed = ", ".join(f"{place} has size {n}" for place, n in self._sizes.items())
            raise ValueError(
                f"vmap needs mapped axes of one size, but {listed}. Put None in in_axes for an "
                "argument that is the same in every call."
            )
        if sizes == {0}:
            raise ValueError(
                f"vmap cannot map over {next(iter(self._sizes))}, which is empty: without a call, "
                "it cannot know the shape of the result"
            )
        return sizes.pop()

    def with_members(self, members: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Build the arguments of one call from one member of each mapped leaf."""
        if self._maps_all:
            return list(members), {}
        replaced = dict(zip(self.mapped, members, strict=True))
        leaves = iter([replaced.get(i, x) for i, x in enumerate(self.leaves)])
        given = [unflatten(tree, leaves) for tree in self._trees]
        count = len(given) - len(self._names)
        return given[:count], dict(zip(self._names, given[count:], strict=True))


class Results(NamedTuple):
    """The results of some members. Each numeric leaf stacks them along its first axis."""

    members: Any
    leaves: list[Any]
    tree: Tree | None

    def before(self, member: int) -> Results:
        is_kept = self.members < member
        if is_kept.all():
            return self
        leaves = [y[is_kept] if is_data(y) else y for y in self.leaves]
        return Results(self.members[is_kept], leaves, self.tree)


def is_data(leaf: Any) -> bool:
    """Return whether a leaf can be stacked as it is. A masked array or other subclass cannot."""
    if isinstance(leaf, np.ndarray):
        return type(leaf) is np.ndarray
    return isinstance(leaf, Value) or type(leaf) in SCALAR_TYPES or is_array(leaf)


def of_one_member(member: int, result: Any) -> Results:
    """Copy one member's result, since the function may reuse its memory for the next."""
    leaves, tree = flatten(result)
    for i, y in enumerate(leaves):
        if not isinstance(y, str | bytes | None):
            try:
                leaves[i] = np.copy(y if is_data(y) else as_array(y))[None]
            except NonDifferentiableError:
                raise TypeError(
                    f"vmap cannot stack {paths(tree, 'the result')[i]} of the function, which is a "
                    f"{type(y).__name__}. It stacks arrays, numbers and containers of them."
                ) from None
    return Results(np.array([member]), leaves, tree)


def collected(members: Sequence[int], results: Iterable[Any]) -> list[Results]:
    """Collect the results of a loop as they come, and stack plain ones of the same shape."""
    parts: list[Results] = []
    plain: defaultdict[tuple[int, ...], list[Any]] = defaultdict(list)
    for member, y in zip(members, results, strict=True):
        if type(y) in SCALAR_TYPES:
            plain[()].append((member, y))
        elif type(y) is np.ndarray and not SHADOWED:
            plain[y.shape].append((member, y.copy()))
        else:
            parts.append(of_one_member(member, y))
    for pairs in plain.values():
        owners, ys = zip(*pairs, strict=True)
        parts.append(Results(np.array(owners), [np.array(ys)], None))
    return parts


def _axis_of_each(axes: Any, tree: Tree | None, path: str) -> list[Any]:
    spread = _spread(axes, tree and tree.container, "out_axes", path)
    if tree is None or spread is None:
        return [axes] * len(paths(tree, ""))
    names = paths(tree._replace(children=(None,) * len(tree.keys)), path)
    return [
        x for each in zip(spread, tree.children, names, strict=True) for x in _axis_of_each(*each)
    ]


def joined(parts: Sequence[Results], out_axes: Any) -> tuple[list[Any], Tree | None]:
    """Join the results of all members in their order. Each leaf gets memory of its own."""
    first = parts[0]
    names = paths(first.tree, "the result")
    for part in parts:
        if part.tree is not first.tree and (others := paths(part.tree, "the result")) != names:
            raise ValueError(
                f"vmap cannot stack results of different structures: member {first.members[0]} of "
                f"the batch gives {names}, and member {part.members[0]} gives {others}. Return "
                "the same containers for every member."
            )
    members = np.concatenate([part.members for part in parts])
    order = None if np.all(members[1:] > members[:-1]) else np.argsort(members)
    axes = _axis_of_each(out_axes, first.tree, "the result")
    return [_leaf(parts, i, order, axes[i], name) for i, name in enumerate(names)], first.tree


def _leaf(parts: Sequence[Results], position: int, order: Any, axis: Any, name: str) -> Any:
    def kind(part: Results) -> str:
        y = part.leaves[position]
        return f"shape {raw(y).shape[1:]}" if is_data(y) else repr(y)

    expected, stacks = kind(parts[0]), [part.leaves[position] for part in parts]
    for part in parts:
        if kind(part) != expected:
            raise ValueError(
                f"vmap cannot stack {name} of the function: member {parts[0].members[0]} gives "
                f"{expected}, and member {part.members[0]} gives {kind(part)}. Return the same "
                "shapes for every member of the batch, or use a Python loop."
            )
    if not is_data(stacks[0]):
        return stacks[0]
    y = stacks[0] if len(stacks) == 1 else np.concatenate(stacks)
    y = y if order is None else y[order]
    if axis is None:
        if not np.all((y == y[:1]) | ((y != y) & (y[:1] != y[:1]))):
            raise ValueError(
                f"out_axes is None for {name}, but it differs between the members of the batch. "
                "Give an axis to stack it along, such as 0."
            )
        return y[0].copy()
    if not -y.ndim <= axis < y.ndim:
        raise ValueError(f"out_axes is {axis} for {name}, which has {expected} in each member")
    return np.copy(np.moveaxis(y, 0, axis), "C")

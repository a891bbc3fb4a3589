"""Primitives, the operations that everything else is made of, and the table of them."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from npgrad.core.rule_binding import BoundRule, Needs, Rule, Signature, parameters
from npgrad.core.structures import Contraction, Elementwise, Movement, Opaque, Structure

if TYPE_CHECKING:
    from npgrad.core.interfaces import BackwardPass
    from npgrad.core.tape import Node

T = TypeVar("T")
Pull = Callable[["BackwardPass", "Node", Any, bool], None]
Push = Callable[["Node", Sequence[Any]], Any]

# All primitives, by name. Those for a library are added once the user has imported it.
PRIMITIVES: dict[str, Primitive] = {}
_OPAQUE = Opaque()


class Primitive:
    """A function of raw arrays, with a structure and a derivative rule for each operand.

    ``fn`` takes its array operands by position and its static options by keyword only, and every
    call passes every option. A rule of ``None`` says that the result does not depend smoothly on
    that operand (a condition, an index), so that the derivative is 0. The last rule serves all of
    ``*operands``. See ``rule_binding.py`` for the parameters that a rule may have.

    Parameters
    ----------
    name
        The key in ``PRIMITIVES``, by which passes, back ends and devices know the primitive.
    structure
        How the elements of the result depend on those of the operands.
    label
        What messages and listings call the primitive, if not by its name.
    joint
        One rule for all operands, which returns a tuple, in place of ``rules``.
    pull
        Takes the whole backward step for a node. The rules then only say what is saved.
    push
        Takes the forward step for a node, from its operands' tangents to its results' tangents.
    batch
        Runs the primitive on a batch, if that does not follow from its structure.
    linear
        It only moves or adds elements, or if it is elementwise, scales them by constants. Its
        derivative is then finite, and a mask of used elements passes through it exactly.
    multiple
        ``fn`` returns a tuple. ``g`` is then a tuple, with ``None`` for each unused result.
    view
        The result may be a view of the first operand. Otherwise such a result is copied.
    fresh
        No result shares memory with an operand, so a replay need not check that.
    mutates
        ``fn`` changes its first operand in place, and returns it.
    converts
        The result has the values of the first operand, perhaps as another type.
    dynamic
        The shape or dtype of the result depends on the values of the operands.
    never_raises
        No values of the operands make it raise, so an unused call can be dropped.
    impure
        ``fn`` runs the user's code, so a graph can neither merge nor skip its calls.
    host_only
        ``fn`` takes only arrays on the CPU, so those of a GPU are copied there and back.
    """

    __slots__ = (
        "_needs", "batch", "constant", "converts", "dynamic", "flat_slots", "fn", "fresh",
        "host_only", "impure", "indexed", "is_contraction", "joint", "label", "linear", "multiple",
        "mutates", "name", "never_raises", "pull", "push", "rules", "signature", "starred",
        "structure", "ufunc", "view",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        *rules: Rule | None,
        structure: Structure = _OPAQUE,
        label: str | None = None,
        joint: Rule | None = None,
        pull: Pull | None = None,
        push: Push | None = None,
        batch: Callable[[Any], Any] | None = None,
        linear: bool = False,
        multiple: bool = False,
        view: bool = False,
        fresh: bool = False,
        mutates: bool = False,
        converts: bool = False,
        dynamic: bool = False,
        never_raises: bool = False,
        impure: bool = False,
        host_only: bool = False,
    ) -> None:
        self.name, self.label, self.fn, self.pull = name, label or name, fn, pull
        self.push, self.batch = push, batch
        self._set_structure(structure)
        self.linear, self.multiple, self.view, self.mutates = linear, multiple, view, mutates
        self.converts, self.dynamic, self.never_raises = converts, dynamic, never_raises
        self.impure, self.host_only, self.fresh = impure, host_only, fresh
        self.signature = signature = Signature(*parameters(fn), multiple)
        self.starred = signature.starred is not None
        self.rules = [None if rule is None else BoundRule(rule, signature, name) for rule in rules]
        self.joint = None if joint is None else BoundRule(joint, signature, name)
        if rules and len(rules) != len(signature.operands) + self.starred:
            raise ValueError(f"{name} needs one rule for each operand, but has {len(rules)}")
        self.constant = not (rules or joint or pull)
        flat = {i for i, rule in enumerate(rules) if rule is None}
        has_flat_rest = self.starred and rules and rules[-1] is None
        self.flat_slots: Container[int] = _AllFrom(flat, len(rules)) if has_flat_rest else flat
        self._needs: dict[int, Needs] = {}
        self._register()

    def _set_structure(self, structure: Structure) -> None:
        self.structure = structure
        self.ufunc = structure.ufunc if isinstance(structure, Elementwise) else None
        self.is_contraction = isinstance(structure, Contraction)
        self.indexed = isinstance(structure, Movement) and structure.indexed

    def _register(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already a primitive named {self.name!r}")

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def computed_by(
        self, name: str, fn: Callable[..., Any], structure: Structure | None = None
    ) -> Self:
        """Return another primitive with these rules and label, such as a ufunc's operator."""
        other = copy(self)
        other.name, other.fn = name, fn
        other._set_structure(structure or self.structure)
        other._register()
        return other

    def labelled(self, label: str) -> Self:
        """Return a copy that messages call by the name of the function that it serves."""
        other = copy(self)
        other.label = label
        return other

    def rule(self, slot: int) -> BoundRule:
        """Return the rule for an operand that has one."""
        rule = self.rules[min(slot, len(self.rules) - 1)]
        assert rule is not None
        return rule

    def needs(self, parents: Sequence[object]) -> Needs:
        """Return what to save when only the operands that have a parent node are differentiated."""
        count = len(parents)
        if count == 2:  # This is the loop below, unrolled for speed.
            key = (4 if parents[0] is None else 6) + (parents[1] is not None)
        elif count > 8:
            key = -count
        else:
            key = 1
            for parent in parents:
                key += key + (parent is not None)
        try:
            return self._needs[key]
        except KeyError:
            return self._needs.setdefault(key, self._find_needs(parents, everything=key < 0))

    def _find_needs(self, parents: Sequence[object], everything: bool) -> Needs:
        tracked = [i for i, parent in enumerate(parents) if parent is not None or everything]
        wanted = [i for i in tracked if i not in self.flat_slots]
        rules = [self.joint] if self.joint else list({self.rule(i) for i in wanted})
        return Needs(rules, len(parents), has_flat_parents=wanted != tracked)


class _AllFrom:
    """A set of operand positions that also holds every position from ``start`` on."""

    def __init__(self, members: set[int], start: int) -> None:
        self.members, self.start = members, start

    def __contains__(self, slot: object) -> bool:
        return slot in self.members or (isinstance(slot, int) and slot >= self.start)


def tape_only(*operands: Any) -> NoReturn:
    """Serve as the ``fn`` of a primitive that only marks a node of a tape and never computes."""
    raise TypeError("this primitive only marks a node of a tape")


@dataclass(frozen=True, eq=False)
class Unlisted(Generic[T]):
    """An option that the listing of a graph leaves out, since the label says what it is."""

    value: T

    def __str__(self) -> str:
        return ""


class Structural:
    """An option that is interchangeable with any other that has an equal ``key``."""

    key: Hashable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structural) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return ""

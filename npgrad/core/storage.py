"""The memory behind an array, which it shares with its views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal
from weakref import ref

from npgrad.core.values import Value, raw, snapshot, wrap

if TYPE_CHECKING:
    from npgrad.core.interfaces import Mirror
    from npgrad.core.levels import Tracker
    from npgrad.core.region import Window
    from npgrad.core.tape import Node

# A "parameter" requires a gradient or has done so. A "proxy" takes the place of a parameter in a
# transform's copy of a module.
Role = Literal["parameter", "proxy"]


class Storage:
    """The memory that an array shares with its views, and who depends on its contents."""

    __slots__ = (
        "bounds", "data", "has_plain_alias", "is_exported", "limit", "mirror", "nodes", "savers",
        "version",
    )  # fmt: skip

    def __init__(self, data: Any, nodes: tuple[Tracker, ...]) -> None:
        self.data = data
        self.nodes = nodes
        self.version = 0
        self.has_plain_alias = False  # A plain array shares the memory, and may change it.
        self.is_exported = False  # That array was handed out implicitly, by ``__array__``.
        self.savers: list[tuple[ref[Node], int]] = []
        self.limit = 64
        self.mirror: Mirror | None = None  # Set if this is the shadow of a plain buffer.
        self.bounds: tuple[int, int] | None = None  # The least and greatest of uploaded integers.

    def watch(self, node: Node, slot: int) -> None:
        """Note that ``node.saved[slot]`` is a view of this memory."""
        self.savers.append((ref(node), slot))
        if len(self.savers) > self.limit:
            self.savers = [s for s in self.savers if getattr(s[0](), "saved", None)]
            self.limit = 2 * len(self.savers) + 64

    def protect(self) -> None:
        """Give each saved view a private copy, before the memory changes."""
        savers, self.savers = self.savers, []
        copies: dict[int, tuple[Any, Any]] = {}
        for saver, slot in savers:
            if saved := getattr(saver(), "saved", None):
                view = saved[slot]
                if id(view) not in copies:
                    private = snapshot(raw(view))
                    copies[id(view)] = view, wrap(private) if isinstance(view, Value) else private
                saved[slot] = copies[id(view)][1]

    def allow_plain_alias(self) -> None:
        """Prepare for a plain array to share this memory."""
        self.protect()
        self.has_plain_alias = True


class Link:
    """Ties one handle to its storage."""

    __slots__ = ("detached", "role", "storage", "version", "window")

    def __init__(self, storage: Storage, detached: bool = False) -> None:
        self.storage = storage
        self.version = storage.version  # The version that the handle's nodes describe.
        self.detached = detached  # The handle stays off the ``backward()`` tape.
        self.role: Role | None = None
        # Where the handle lies in the storage, and in which part of complex numbers, once known.
        self.window: tuple[Window | None, str | None] | None = None


def link_of(value: Value) -> Link:
    """Return a handle's link, making the handle the root of a new storage if it has none."""
    link = value._link
    if link is None:
        link = value._link = Link(Storage(value._raw, value._nodes))
    return link

"""A record of how each loop ran, for ``explain`` and for tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

from npgrad.capture.loop_hooks import LoopSite
from npgrad.core.context import context
from npgrad.errors import LIBRARY_FOLDERS, Site, user_site

Cause = tuple[str, Site | None]  # The reason, and the place in the user's code.
sites: WeakSet[LoopSite] = WeakSet()  # All loops that have run.


@dataclass
class LoopRecord:
    """How one loop ran. An inner loop that is compiled with its outer loop is not counted."""

    place: Site
    visits: int = 0  # How often Python reached the head of the loop.
    native: int = 0  # The iterations that ran as native code.
    stops: Counter[Cause] = field(default_factory=Counter)  # Why Python took an iteration over.
    callbacks: dict[str, Site | None] = field(default_factory=dict)
    inner_loops: dict[Site, None] = field(default_factory=dict)
    obstacle: Cause | None = None
    ends: int = 0  # The visits after which Python ran no iteration.

    @property
    def python(self) -> int:
        """The number of iterations that Python ran."""
        return self.visits - self.ends


class LoopReport(dict[LoopSite, LoopRecord]):
    def __missing__(self, site: LoopSite) -> LoopRecord:
        code = site.flow.code()
        is_ours = code is None or code.co_filename.startswith(LIBRARY_FOLDERS[0])
        offset = site.flow.steps[site.loop.head].offset
        self[site] = LoopRecord(user_site() if code is None or is_ours else (code, offset))
        return self[site]

    @property
    def native_share(self) -> float:
        """The fraction of all the counted iterations that ran as native code."""
        native = sum(record.native for record in self.values())
        return native / max(native + sum(record.python for record in self.values()), 1)


@contextmanager
def recording_loops() -> Iterator[LoopReport]:
    """Record how the loops in this thread run. Loops that were given up on are tried again."""
    for site in list(sites):
        site.is_off, site.countdown = False, 0
    before, context.loop_report = context.loop_report, LoopReport()
    try:
        yield context.loop_report
    finally:
        context.loop_report = before

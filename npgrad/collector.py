"""Keeps Python's cycle collector out of phases that build many objects and no cycles."""

from __future__ import annotations

import gc


class paused:
    """Else it rescans the growing tape or graph, and a long loop takes more than linear time."""

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_enabled:
            gc.enable()

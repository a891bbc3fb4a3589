"""Tries a fast method, for callers that have a slower one to fall back on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npgrad.core.context import refusal_undoer
from npgrad.errors import GradientWarning


def attempted(work: Callable[[], Any]) -> Any:
    """Try some work for which the caller has a fallback. Return ``None`` if it fails."""
    undo_refusal = refusal_undoer()
    try:
        return work()
    except (GradientWarning, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - a user's rule may hand its cotangent to any code.
        undo_refusal()
        return None

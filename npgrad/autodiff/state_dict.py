"""State as a flat dict of plain arrays, which ``np.savez`` stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from npgrad.autodiff.backward_style import no_grad
from npgrad.core.context import context
from npgrad.core.values import on_host, raw
from npgrad.memory.view_geometry import is_writeable


def _refuse_replay(method: str) -> None:
    if context.trace is not None:
        context.trace.abandon(
            f"it calls {method}; to copy parameters, write a[...] = b under no_grad"
        )


def export_state(arrays: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
    """Return plain copies of some arrays, on the CPU."""
    _refuse_replay("state_dict")
    return {name: np.array(on_host(x)) for name, x in arrays.items()}


def load_state(arrays: Mapping[str, Any], saved: Mapping[str, Any], owner: str) -> None:
    """Overwrite ``arrays`` with ``saved``, unless any part of it does not fit."""
    _refuse_replay("load_state_dict")
    given = {name: np.asarray(value) for name, value in saved.items()}
    faults = [f"{name!r} is missing" for name in arrays if name not in given]
    faults += [f"{name!r} is not expected" for name in given if name not in arrays]
    for name in filter(given.__contains__, arrays):
        old, new = arrays[name], given[name]
        if new.shape != old.shape:
            faults.append(f"{name!r} has shape {new.shape}, not {old.shape}")
        elif not np.can_cast(new.dtype, old.dtype, "same_kind"):
            faults.append(f"{name!r} has dtype {new.dtype}, not {old.dtype}")
    if faults:
        raise ValueError(f"the state does not fit this {owner}: {'; '.join(faults)}")
    with no_grad():
        for name, array in arrays.items():
            if is_writeable(raw(array)):  # What is read-only cannot have changed in training.
                array[...] = given[name]

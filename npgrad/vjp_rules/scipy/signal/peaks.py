"""Rules for peaks. Their indices are constants; their heights and widths depend on the signal."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import signal

from npgrad.core.operands import as_array
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import arguments_of, exactly, value_of

_BASES = "prominences", "left_bases", "right_bases"
_WIDTHS = "widths", "width_heights", "left_ips", "right_ips"
_REPORTED = {
    "plateau_size": ("plateau_sizes", "left_edges", "right_edges"),
    "height": ("peak_heights",),
    "threshold": ("left_thresholds", "right_thresholds"),
    "prominence": _BASES,
    "width": _BASES + _WIDTHS,
}


def _prominences(x: Any, peaks: Any, value: Any, left: Any, right: Any) -> tuple[Any, Any, Any]:
    return exactly(value, read(x, peaks) - np.maximum(read(x, left), read(x, right))), left, right


def _widths(x: Any, peaks: Any, rel_height: Any, bases: Any, values: Any) -> tuple[Any, ...]:
    prominences, left_bases, right_bases = map(as_array, bases)
    level = read(x, peaks) - prominences * rel_height

    def crossing(at: Any, base: Any, inwards: int) -> Any:
        outer = (np.floor(at) if inwards > 0 else np.ceil(at)).astype(np.intp)
        below = read(x, outer)
        rise = read(x, np.clip(outer + inwards, 0, len(x) - 1)) - below
        # The search stops at the base, even if the level is lower still.
        fixed = ((outer == base) & (below > level)) | (rise == 0)
        return inwards * np.where(fixed, 0, (level - below) / np.where(fixed, 1, rise))

    left, right = crossing(values[2], left_bases, 1), crossing(values[3], right_bases, -1)
    return tuple(map(exactly, values, (right - left, level, left, right)))


def _indices(peaks: Any) -> Any:
    return as_array(peaks).astype(np.intp)


@composite(signal.peak_prominences)
def peak_prominences(x: Any, peaks: Any, wlen: Any = None) -> Any:
    x = as_array(x)
    values = value_of(signal.peak_prominences, multiple=True)(x, peaks, wlen)
    return _prominences(x, _indices(peaks), *values)


@composite(signal.peak_widths)
def peak_widths(
    x: Any, peaks: Any, rel_height: Any = 0.5, prominence_data: Any = None, wlen: Any = None
) -> Any:
    x = as_array(x)
    bases = peak_prominences(x, peaks, wlen) if prominence_data is None else prominence_data
    values = value_of(signal.peak_widths, multiple=True)(x, peaks, rel_height, bases)
    return _widths(x, _indices(peaks), rel_height, bases, values)


def _find(x: Any, names: Any, options: Any) -> tuple[Any, ...]:
    peaks, properties = signal.find_peaks(x, **options)
    return peaks, *(properties[name] for name in names)


@composite(signal.find_peaks)
def find_peaks(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(signal.find_peaks, args, kwargs)
    x = as_array(given.pop("x"))
    names = [name for key in _REPORTED if given[key] is not None for name in _REPORTED[key]]
    peaks, *values = value_of(_find, multiple=True)(x, names, given)
    found, heights = dict(zip(names, values, strict=True)), read(x, peaks)
    if "peak_heights" in found:
        found["peak_heights"] = exactly(found["peak_heights"], heights)
    for name, step in zip(_REPORTED["threshold"], (-1, 1), strict=True):
        if name in found:
            found[name] = exactly(found[name], heights - read(x, peaks + step))
    if "prominences" in found:
        bases = _prominences(x, peaks, *(found[name] for name in _BASES))
        found["prominences"] = bases[0]
    if "widths" in found:
        widths = _widths(x, peaks, given["rel_height"], bases, [found[name] for name in _WIDTHS])
        found.update(zip(_WIDTHS, widths, strict=True))
    return peaks, found

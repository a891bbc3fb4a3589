"""Part of an array: a strided view of it, and an index into that view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.device.registry import device_of


class _Slot:
    def __repr__(self) -> str:
        return "*"


SLOT: Any = _Slot()  # Stands in an index for an array that is passed as an operand.


class Window(NamedTuple):
    """A strided view of a dense array whose axes lie in memory in the given order."""

    order: tuple[int, ...]
    offset: int  # In bytes, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def arrange(self, x: Any) -> Any:
        """Return ``x``, copied if its memory layout differs from the one the window expects."""
        if x.transpose(self.order).flags.c_contiguous:
            return x
        return x.transpose(self.order).copy("C").transpose(np.argsort(self.order).tolist())

    def of(self, x: Any) -> Any:
        """Return this view of a result of ``arrange``, which may have another dtype."""
        offset, strides, size = self.offset, self.strides, x.dtype.itemsize
        if size != self.itemsize:
            offset = offset // self.itemsize * size
            strides = tuple(step // self.itemsize * size for step in strides)
        flat = x.transpose(self.order).reshape(-1)
        return device_of(x).strided(flat, offset, self.shape, strides)


class Region(NamedTuple):
    """The elements ``window.of(x).<part>[index]``."""

    index: tuple[Any, ...]  # type: ignore[assignment]
    window: Window | None = None
    part: str | None = None  # "real" or "imag"
    wide: bool = False  # Whether to add many terms for one element in float64, unlike np.add.at.

    def __repr__(self) -> str:
        def show(item: Any) -> str:
            if not isinstance(item, slice):
                return "..." if item is ... else repr(item)
            ends = ["" if end is None else str(end) for end in (item.start, item.stop, item.step)]
            return ":".join(ends).removesuffix(":")

        view = f"view{list(self.window.shape)}" if self.window else ""
        return f"{view}{'.' + self.part if self.part else ''}[{', '.join(map(show, self.index))}]"

    @property
    def is_plain_index(self) -> bool:
        """Whether ``index`` applies to the array itself, and not to a view of it."""
        return self.window is None and self.part is None

    def arrange(self, x: Any) -> Any:
        if type(x) is not np.ndarray and (isinstance(x, np.generic) or not hasattr(x, "flags")):
            x = np.array(x)
        return x if self.window is None else self.window.arrange(x)

    def frame(self, x: Any) -> Any:
        """Return the view that ``index`` applies to. ``x`` is a result of ``arrange``."""
        view = x if self.window is None else self.window.of(x)
        return view if self.part is None else getattr(view, self.part)

    def key(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return the index, with these arrays in place of its slots."""
        if not arrays:
            return self.index
        rest = iter(arrays)
        return tuple(next(rest) if item is SLOT else item for item in self.index)

"""What the items of a growing list have in common, and the least layout that covers two."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops.values import Array, Number, Unsupported, family


class Layout(NamedTuple):
    """What the items have in common.

    Attributes:
        form: ``Number``, ``Array``, ``Constant``, ``Row``, ``Ragged``, or the class of a container.
        detail: The kinds of a number, the dtype and the shape of an array, a constant, the source
            and the class of a row, or the keys of a dict or an instance.
    """

    form: Any
    detail: Any = None
    parts: tuple[Layout, ...] = ()


class Ragged:
    """The form of lists of numbers, or of 1-D arrays, whose lengths differ.

    Its detail is their class. Its parts are where each one ends, and the elements of all.
    """


def ragged(kind: type, element: Layout) -> Layout:
    return Layout(Ragged, kind, (Layout(Number, frozenset({int})), element))


def as_ragged(layout: Layout) -> Layout:
    """The ragged layout that covers a list of numbers or a 1-D array. Others stay as they are."""
    if layout.form is Array and len(layout.detail[1]) == 1:
        return ragged(np.ndarray, Layout(Number, frozenset({layout.detail[0].type})))
    if layout.form is list and layout.parts and all(x.form is Number for x in layout.parts):
        return ragged(list, functools.reduce(united, layout.parts))
    return layout


def united(a: Layout | None, b: Layout) -> Layout:
    if a is None or a == b:
        return b
    if a.form is b.form is Number and len(set(map(family, a.detail | b.detail))) == 1:
        return Layout(Number, a.detail | b.detail)
    if (a.form, a.detail, len(a.parts)) != (b.form, b.detail, len(b.parts)):
        raise Unsupported("it puts items of different sorts into one list")
    return a._replace(parts=tuple(map(united, a.parts, b.parts)))


def united_items(a: Layout | None, b: Layout) -> Layout:
    """Only whole items can be ragged, and not their parts."""
    if a is not None and (a.form, a.detail, len(a.parts)) != (b.form, b.detail, len(b.parts)):
        a, b = as_ragged(a), as_ragged(b)
        if a.form is b.form is Ragged and a.detail is np.ndarray and a != b:
            raise Unsupported("it puts arrays of different types into one list")
    return united(a, b)

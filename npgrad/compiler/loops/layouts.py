"""Describes the structure that the items of a growing list share, and unites two such layouts."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops.values import Array, Number, Unsupported, family


class Layout(NamedTuple):
    """The structure that all the items of a table share.

    Attributes
    ----------
    form
        ``Number``, ``Array``, ``Constant``, ``Row``, ``Ragged``, or the class of a container.
    detail
        Depending on the form: the kinds of a number, the dtype and the shape of an array, a
        constant's value, the source and the class of a row, or the keys of a dict or an instance.
    """

    form: Any
    detail: Any = None
    parts: tuple[Layout, ...] = ()


class Ragged:
    """The form of items that are lists of numbers, or 1-D arrays, of different lengths.

    The layout's ``detail`` is ``list`` or ``np.ndarray``. Its two parts are the position at which
    each item ends, and the concatenated elements of all the items.
    """


def ragged(kind: type, element: Layout) -> Layout:
    return Layout(Ragged, kind, (Layout(Number, frozenset({int})), element))


def as_ragged(layout: Layout) -> Layout:
    """Return the ragged layout for a list of numbers or a 1-D array. Leave others unchanged."""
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
        raise Unsupported("it appends items of different types or shapes to one list")
    return a._replace(parts=tuple(map(united, a.parts, b.parts)))


def united_items(a: Layout | None, b: Layout) -> Layout:
    """Unite the layouts of two whole items. Unlike their parts, whole items may become ragged."""
    if a is not None and (a.form, a.detail, len(a.parts)) != (b.form, b.detail, len(b.parts)):
        a, b = as_ragged(a), as_ragged(b)
        if a.form is b.form is Ragged and a.detail is np.ndarray and a != b:
            raise Unsupported("it appends arrays of different dtypes to one list")
    return united(a, b)

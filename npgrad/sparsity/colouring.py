"""Graph colouring of a sparsity pattern. One pass computes all columns or rows of one colour.

A *line* is a row or a column.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

NO_COLOUR = -1  # Marks a column or a row that needs no pass.


class Compression(NamedTuple):
    """The passes that compute the entries of a pattern.

    Attributes
    ----------
    columns : ndarray
        The colour of each column. Forward passes give one vector for each colour.
    rows : ndarray
        The colour of each row. Backward passes give one vector for each colour.
    positions : ndarray
        The index of each entry in the concatenation of those vectors, forward ones first.
    """

    columns: Any
    rows: Any
    positions: Any


def count_of(colours: Any) -> int:
    return int(colours.max(initial=NO_COLOUR)) + 1


def _lists(compressed: Any) -> list[list[int]]:
    indices = compressed.indices.tolist()
    return [indices[start:end] for start, end in pairwise(compressed.indptr.tolist())]


def _lowest_free(taken: int) -> int:
    """Return the lowest bit that is not set. A set of colours is stored as the bits of an int."""
    return ~taken & (taken + 1)


def colour_columns(pattern: Any) -> Any:
    """Colour greedily, so that no two columns of one colour have an entry in the same row."""
    columns = sparse.csc_array(pattern)
    is_used = np.diff(columns.indptr) > 0
    if 2 * np.bincount(columns.indices).max(initial=0) > is_used.sum() > 1000:
        # One row is so full that colouring would save under half of the passes.
        return np.where(is_used, np.cumsum(is_used) - 1, NO_COLOUR)
    in_row, colours = [0] * pattern.shape[0], []
    for rows in _lists(columns):
        taken = 0
        for i in rows:
            taken |= in_row[i]
        free = _lowest_free(taken)
        for i in rows:
            in_row[i] |= free
        colours.append(free.bit_length() - 1)
    return np.where(is_used, colours, NO_COLOUR).astype(np.int64)


def coordinates(pattern: Any) -> tuple[Any, Any]:
    """Return the row and the column of each entry of a CSR matrix."""
    rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    return rows, pattern.indices.astype(np.int64)


def _most(lines: Any) -> int:
    return int(np.bincount(lines).max(initial=0))


def _goes_forward(rows: Any, columns: Any) -> Any:
    """Return for each entry whether to take it from its column (forward) or its row (backward).

    The candidates give long rows to backward passes, or long columns to forward passes. The cost of
    a candidate is the largest number of its entries in one line, which is a lower bound on the
    number of passes.
    """
    choices = [np.ones(len(rows), bool), np.zeros(len(rows), bool)]
    for lines, is_row in (rows, True), (columns, False):
        length = np.bincount(lines)[lines]
        for power in np.unique(np.ceil(np.log2(np.unique(length))))[:-1]:
            choices.append((length <= 2**power) == is_row)

    def cost(forward: Any) -> int:
        # Using both kinds of pass pays the fixed overhead twice.
        both = forward.any() and not forward.all()
        return _most(rows[forward]) + _most(columns[~forward]) + 2 * both

    return min(choices, key=cost)


def compress(pattern: Any, forward: bool | None = None) -> Compression:
    """Colour a pattern for both kinds of pass, or for only one if ``forward`` is a bool."""
    (height, width), (rows, columns) = pattern.shape, coordinates(pattern)
    by_column = _goes_forward(rows, columns) if forward is None else np.full(len(rows), forward)

    def colours(chosen: Any, lines: Any, others: Any, shape: tuple[int, int]) -> Any:
        # A seeded line contributes all its entries, even those that are read from the other kind of
        # pass.
        is_moved, is_read = np.zeros(shape[1], bool), np.zeros(shape[0], bool)
        is_moved[lines[chosen]] = is_read[others[chosen]] = True
        kept = is_moved[lines] & is_read[others]
        return colour_columns(sparse.coo_array((kept[kept], (others[kept], lines[kept])), shape))

    of_columns = colours(by_column, columns, rows, (height, width))
    of_rows = colours(~by_column, rows, columns, (width, height))
    backward = count_of(of_columns) * height + of_rows[rows] * width + columns
    positions = np.where(by_column, of_columns[columns] * height + rows, backward)
    return Compression(of_columns, of_rows, positions)


def compress_symmetric(pattern: Any, forward: bool = True) -> Compression:
    """Colour a symmetric pattern. Entries may come from either half, so a dense row is cheap."""
    size, (rows, columns) = pattern.shape[0], coordinates(pattern)
    colours = _star_colours(pattern)
    # An entry and its transpose are read from one position, so the result is exactly symmetric.
    positions = colours[columns] * size + rows
    is_alone = np.bincount(positions, minlength=1)[positions] == 1
    mirror = np.lexsort((rows, columns))
    is_read = is_alone & ((rows <= columns) | ~is_alone[mirror])
    positions, none = np.where(is_read, positions, positions[mirror]), np.full(size, NO_COLOUR)
    if forward:
        return Compression(colours, none, positions)
    return Compression(none, colours, positions)


def _star_colours(pattern: Any) -> Any:
    """Return the restricted star colouring of Gebremedhin, Manne and Pothen (2005).

    Two neighbours of a vertex may share a colour only if that vertex has a lower colour.
    """
    neighbours, degrees = _lists(pattern), np.diff(pattern.indptr)
    is_hub = degrees > 2 * np.median(degrees[degrees > 0]) if pattern.nnz else degrees > 0
    own, around = [0] * len(degrees), [0] * len(degrees)
    for v in np.argsort(-degrees * is_hub, kind="stable").tolist():
        taken = 0
        for w in neighbours[v]:
            # If w has no colour yet, own[w] - 1 has all bits set.
            taken |= around[w] & (own[w] - 1) | own[w]
        own[v] = free = _lowest_free(taken | around[v])
        for w in neighbours[v]:
            around[w] |= free
    return np.where(degrees > 0, [bit.bit_length() - 1 for bit in own], NO_COLOUR).astype(np.int64)

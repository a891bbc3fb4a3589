"""Draws a graph as DOT or SVG. Names come from the user, so all text is escaped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple
from xml.etree import ElementTree

# The size of a box and of a grid cell, in pixels.
_WIDTH, _HEIGHT, _COLUMN, _ROW = 150, 34, 164, 64
_MAX_LETTERS = 24


class Box(NamedTuple):
    title: str
    subtitle: str
    parents: list[int]  # Positions among the earlier nodes.
    is_result: bool


def as_dot(nodes: Sequence[Box]) -> str:
    lines = ["digraph {"]
    for i, node in enumerate(nodes):
        label = f"{node.title}\n{node.subtitle}".replace("\\", "\\\\").replace('"', '\\"')
        label, shape = label.replace("\n", "\\n"), "box" if node.parents else "ellipse"
        style = ", peripheries=2" if node.is_result else ""
        lines.append(f'  n{i} [label="{label}", shape={shape}{style}];')
        lines += [f"  n{parent} -> n{i};" for parent in node.parents]
    return "\n".join([*lines, "}"])


def _places(nodes: Sequence[Box]) -> dict[int, tuple[float, int]]:
    """Return a column and a row for each node, below its operands and near them."""
    rows: list[int] = []
    readers = defaultdict(list)
    for i, node in enumerate(nodes):
        rows.append(1 + max((rows[parent] for parent in node.parents), default=-1))
        for parent in node.parents:
            readers[parent].append(rows[i])
    layers = defaultdict(list)
    for i, node in enumerate(nodes):  # An input or a constant sits just above its first use.
        layers[rows[i] if node.parents else min(readers[i], default=1) - 1].append(i)
    places: dict[int, tuple[float, int]] = {}
    for row in sorted(layers):
        above = {i: [places[parent][0] for parent in nodes[i].parents] for i in layers[row]}
        wanted = {i: fmean(columns) for i, columns in above.items() if columns}
        column = -1.0
        for i in sorted(layers[row], key=lambda i: wanted.get(i, len(nodes))):
            column = max(column + 1, wanted.get(i, 0))
            places[i] = column, row
    return places


def _shown(text: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "…"


def as_svg(nodes: Sequence[Box]) -> str:
    """Return an SVG drawing. The layout is computed here, since few users have Graphviz."""
    places = _places(nodes)
    centres = {i: ((x + 0.5) * _COLUMN, (y + 0.5) * _ROW) for i, (x, y) in places.items()}
    width = max((x for x, _ in centres.values()), default=0) + _COLUMN
    height = max((y for _, y in centres.values()), default=0) + _ROW / 2
    font = {"font-family": "sans-serif", "font-size": "11", "text-anchor": "middle"}
    size = {"width": str(width), "height": str(height)}
    svg = ElementTree.Element("svg", font | size, xmlns="http://www.w3.org/2000/svg")

    def add(tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(svg, tag, {k: str(v) for k, v in attributes.items()})

    for i, node in enumerate(nodes):
        for parent in node.parents:
            (x0, y0), (x1, y1) = centres[parent], centres[i]
            y0, y1 = y0 + _HEIGHT / 2, y1 - _HEIGHT / 2
            bow = _COLUMN * 0.7 * (y1 - y0 > _ROW)  # Curve around the boxes in between.
            curve = f"M{x0},{y0} C{x0 + bow},{y0 + 20} {x1 + bow},{y1 - 20} {x1},{y1}"
            add("path", d=curve, fill="none", stroke="#888")
    for i, node in enumerate(nodes):
        x, y = centres[i]
        fill = "#ffe9b3" if node.is_result else "#dbe9f6" if node.parents else "#eeeeee"
        corner = {"x": x - _WIDTH / 2, "y": y - _HEIGHT / 2}
        add("rect", **corner, width=_WIDTH, height=_HEIGHT, rx=6, fill=fill, stroke="#555")
        add("text", x=x, y=y - 3).text = _shown(node.title)
        add("text", x=x, y=y + 11, fill="#555").text = _shown(node.subtitle)
    return ElementTree.tostring(svg, encoding="unicode")

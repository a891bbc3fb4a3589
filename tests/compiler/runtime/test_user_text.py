"""Names, keys and string arguments never become code: in generated source, or in a drawing."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import npgrad
from npgrad.compiler.backends import cpu_kernels
from npgrad.compiler.native.cuda_source import NAME
from npgrad.compiler.passes import partition
from npgrad.compiler.runtime import python_emitter
from tests.device import standin

TEXT = 'MARK"]; \\\n}\x00</text><script>raise SystemExit'


def named_by_the_user():
    def op(x, label):
        return x * 2

    op.__name__ = op.__qualname__ = TEXT
    op = npgrad.primitive(op).defvjp(lambda g, out, x, label: 2 * g, None)

    def f(params, label):
        return np.sum(np.sin(op(params[TEXT], label)) * np.einsum("i->i", params[TEXT]) + 1)

    f.__name__ = f.__qualname__ = TEXT
    return npgrad.grad(f)


@pytest.mark.parametrize("device", ["cpu", standin.NAME])
def test_generated_source(device, monkeypatch):
    sources = []

    def recording(original):
        return lambda source, *args: sources.append(source) or original(source, *args)

    monkeypatch.setattr(python_emitter, "compile", recording(compile), raising=False)
    monkeypatch.setattr(cpu_kernels, "Module", recording(cpu_kernels.Module))
    monkeypatch.setattr(cpu_kernels, "_kernels", type(cpu_kernels._kernels)())
    monkeypatch.setattr(standin.STANDIN, "kernel", recording(standin.STANDIN.kernel))
    monkeypatch.setattr(partition, "MIN_GAIN", -np.inf)
    compiled = npgrad.jit(named_by_the_user(), strict=True)
    for _ in range(2):
        compiled({TEXT: npgrad.asarray(np.ones(3), device=device)}, TEXT)
    kernel = "@kernel0" if device == "cpu" else f"void {NAME}"
    assert all(any(part in source for source in sources) for part in ("def replay", kernel))
    assert not any("MARK" in source for source in sources)


def test_drawings():
    graph = npgrad.graph(named_by_the_user(), {TEXT: np.ones(3)}, TEXT)
    outside_strings = re.sub(r'"(?:[^"\\]|\\.)*"', "", graph.to_dot())
    assert "MARK" in graph.to_dot() and "MARK" not in outside_strings
    assert "script" not in outside_strings
    svg = ElementTree.fromstring(graph._repr_svg_())
    assert {element.tag.partition("}")[2] for element in svg} == {"path", "rect", "text"}
    assert any("MARK" in (element.text or "") for element in svg)
    assert len(svg.findall("{*}rect")) >= len(graph)

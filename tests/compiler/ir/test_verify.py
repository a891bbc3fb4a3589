"""The verifier finds each kind of broken graph, and runs after every pass."""

from dataclasses import replace

import numpy as np
import pytest

import npgrad
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.schedule import Group, Schedule
from npgrad.compiler.ir.verify import InvalidGraph, verify
from npgrad.compiler.passes import simplify
from npgrad.core.primitive import PRIMITIVES

SIN, SUM, MATMUL = (PRIMITIVES[f"np.{name}"] for name in ("sin", "sum", "matmul"))
OVER_ROWS = {"axis": (0,), "keepdims": False}


def var(*shape, dtype=float):
    return Var.like(np.zeros(shape, dtype))


def one(op, inputs, out, **options):
    return Graph(inputs, [Equation(op, tuple(inputs), options, (out,))], [out])


x, y, z = var(3), var(3), var(3)
first, second = Equation(SIN, (x,), {}, (y,)), Equation(SIN, (y,), {}, (z,))
BROKEN = {
    "is not defined at that point": Graph([x], [second, first], [z]),
    "an output is not defined": Graph([x], [first], [z]),
    "is already defined": Graph([x], [first, first], [y]),
    r"shapes \[\(4,\)\], not \[\(3,\)\]": one(SIN, [x], var(4)),
    "dtype float32, not float64": one(SIN, [x], var(3, dtype="f4")),
    r"shapes \[\(2,\)\], not \[\(3,\)\]": one(SUM, [var(2, 3)], var(2), **OVER_ROWS),
    "has the options": one(SUM, [var(2, 3)], var(3), axis=(0,)),
    "do not fit": one(MATMUL, [var(2, 3), var(4)], var(2)),
    r"not \[\(3, 2\)\]": one(PRIMITIVES["np.transpose"], [var(2, 3)], var(2, 3), axes=(1, 0)),
    "has 2 results": Graph([x], [Equation(SIN, (x,), {}, (y, z))], [y]),
    "an operand of np.sin is not defined": Schedule([x], [Group([second], [x], [z])], [z]),
}


def test_a_sound_graph_passes():
    verify(Graph([x], [first, second], [z]))
    verify(one(MATMUL, [var(5, 2, 3), var(3)], var(5, 2)))
    with pytest.raises(InvalidGraph):
        verify(one(MATMUL, [var(5, 2, 3), var(3)], var(5, 2, 1)))


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_graph_is_found(problem):
    with pytest.raises(InvalidGraph, match=problem):
        verify(BROKEN[problem])


def test_a_graph_inside_an_equation_is_checked():
    graph = npgrad.graph(npgrad.jacobian(lambda x: np.sin(x) * x[0]), np.ones(2000))._graph
    [loop] = [equation for equation in graph.equations if equation.subgraphs()]
    verify(graph)
    body = loop.options["body"]
    for broken, problem in [
        (replace(body, equations=body.equations[1:]), "not defined"),
        (replace(body, inputs=[*body.inputs, var(2)]), "takes other types"),
        (replace(body, outputs=body.outputs * 2), "do not stack"),
    ]:
        loop.options["body"] = broken
        with pytest.raises(InvalidGraph, match=problem):
            verify(graph)


def test_a_faulty_pass_fails_the_tests(monkeypatch):
    monkeypatch.setattr(simplify._Rewriter, "_arithmetic", lambda self, equation: var(3))
    with pytest.raises(InvalidGraph, match="not defined"):
        npgrad.jit(np.sin)(np.ones(3))

"""Compares compiled loops with the same loops under ``no_compile``."""

import textwrap

import numpy as np
from numpy.testing import assert_allclose

import npgrad
from npgrad.compiler.loop_report import recording_loops
from npgrad.core.pytree import flatten

X = np.array([0.7, 1.3, 0.4])
V = np.array([1.0, -2.0, 0.5])
DATA = np.sin(0.37 * np.arange(1, 1001))


def function(body, **names):
    """Return a new function of ``x``, whose loops have not run yet. Its ``def`` is on line 1."""
    scope = {"np": np, "npgrad": npgrad, "DATA": DATA, **names}
    source = "def f(x):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    exec(compile(source, "program.py", "exec"), scope)
    return scope["f"]


def assert_same(got, want, rtol=1e-9):
    for one, other in zip(flatten(got)[0], flatten(want)[0], strict=True):
        one, other = np.asarray(one), np.asarray(other)
        scale = np.max(np.abs(other), initial=0, where=np.isfinite(other))
        assert_allclose(one, other, rtol=rtol, atol=rtol * scale, equal_nan=False, strict=True)


def assert_native(loops, share=0.7):
    causes = [(record.obstacle, dict(record.stops)) for record in loops.values()]
    assert loops.native_share >= share, causes


def agrees(g, *args, rtol=1e-9, share=0.7):
    """Check that ``g`` runs its loops natively, to the same result, and return their records."""
    with recording_loops() as loops:
        got = g(*args)
    with npgrad.no_compile():
        want = g(*args)
    assert_same(got, want, rtol)
    assert_native(loops, share)
    return loops

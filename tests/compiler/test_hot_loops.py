"""When loops are compiled, and how to keep them in Python."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from tests.compiler.loops import kit


@pytest.fixture(autouse=True)
def default_warm_up(monkeypatch):
    monkeypatch.delenv("NPGRAD_LOOP_WARMUP", raising=False)


def gradient(steps=1000):
    f = kit.function(f"""
        s = x[0]
        for i in range({steps}):
            s = s + 0.001 * np.sin(s * x[1])
        return s
    """)
    return npgrad.grad(f)


def native_share(g):
    with recording_loops() as loops:
        g(kit.X)
    return loops.native_share


def test_a_long_loop_is_compiled_in_its_first_call():
    kit.agrees(gradient(), kit.X, share=0.9)


def test_a_short_loop_is_compiled_once_it_has_been_called_often():
    g = gradient(40)
    assert native_share(g) == 0
    for _ in range(50):
        g(kit.X)
    kit.agrees(g, kit.X)


def test_the_warm_up_can_be_set(monkeypatch):
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")
    assert native_share(gradient(10)) == pytest.approx(0.8)


def test_no_compile_nests_and_ends_with_its_block():
    g = gradient()
    with pytest.raises(ZeroDivisionError), npgrad.no_compile():
        with npgrad.no_compile():
            assert native_share(g) == 0
        assert native_share(g) == 0
        raise ZeroDivisionError
    assert native_share(g) > 0.9
    with npgrad.no_compile():
        assert native_share(g) == 0


def test_no_compile_applies_to_one_thread():
    with npgrad.no_compile(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(native_share, gradient()).result() > 0.9
        assert native_share(gradient()) == 0


def test_no_compile_as_a_decorator():
    g = gradient()
    slow = npgrad.no_compile()(g)
    assert [native_share(slow), native_share(slow)] == [0, 0]
    assert native_share(g) > 0.9


def test_no_compile_as_a_decorator_of_the_function_that_is_differentiated():
    @npgrad.no_compile()
    def f(x):
        s = x[0]
        for _ in range(1000):
            s = s + 0.001 * np.sin(s * x[1])
        return s

    assert native_share(npgrad.grad(f)) == 0
    kit.assert_same(npgrad.grad(f)(kit.X), gradient()(kit.X))


def test_jit_does_nothing_under_no_compile():
    fast = npgrad.jit(gradient(200))
    with npgrad.no_compile():
        assert native_share(fast) == 0
    assert fast.stats().traces == 0
    want = fast(kit.X)
    with npgrad.no_compile():
        kit.assert_same(fast(kit.X), want)
    assert (fast.stats().traces, fast.stats().replays) == (1, 0)


def test_a_debugger_sees_every_iteration():
    g, lines = gradient(), []
    assert native_share(g) > 0.9

    def tracer(frame, event, arg):
        if frame.f_code.co_filename != "program.py":
            return None
        lines.append(frame.f_lineno)
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        share = native_share(g)
    finally:
        sys.settrace(before)
    assert share == 0
    assert lines.count(4) >= 1000


def test_a_trace_unrolls_only_the_first_steps_of_a_while_loop():
    f = kit.function("""
        y, t = x, 0.0
        while t < 5:
            for _ in range(6):
                y = y + 0.01 * np.sin(y * x) - 0.02 * y
            t += 0.01 * x[0]
        return y.sum()
    """)
    assert len(npgrad.graph(f, kit.X)) < 250

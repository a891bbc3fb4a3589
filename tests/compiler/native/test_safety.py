"""Interrupts, threads and bad indices in native code."""

import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from tests.compiler.loops import kit


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("outer", [1, 20], ids=["in the loop", "in an inner loop"])
def test_ctrl_c_stops_a_long_loop(outer):
    """The long run would end by itself after some seconds, so a lost signal cannot hang."""
    steps, ends = [100] * outer, []
    f = kit.function(
        """
        s, t = x[0], 0.5
        for n in steps:
            for i in range(n):
                t = np.cos(t)
            s = s * t
        ends.append(s)
        return s
        """,
        steps=steps,
        ends=ends,
    )
    g = npgrad.grad(f)
    kit.agrees(g, kit.X)
    g(kit.X)
    steps[-1] = 10**9
    ends.clear()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            g(kit.X)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not ends
    steps[-1] = 100
    kit.agrees(g, kit.X)


def test_threads_compile_and_run_the_same_loop():
    f = kit.function("""
        u = x.copy()
        for i in range(200):
            u[i % 3] += 0.01 * np.sin(u @ x) + 0.001 * np.fft.fft(u)[1].real
        return u @ u
    """)
    g, barrier = npgrad.grad(f), threading.Barrier(4, timeout=120)

    def work(scale):
        barrier.wait()
        with recording_loops() as loops:
            return [g(scale * kit.X) for _ in range(3)], loops

    scales = [0.5, 1.0, 1.5, 2.0]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, scales))
    for scale, (got, loops) in zip(scales, results, strict=True):
        with npgrad.no_compile():
            kit.assert_same(got, 3 * [g(scale * kit.X)])
        kit.assert_native(loops)


@pytest.mark.parametrize(
    "statement",
    [
        "s += u[k]",
        "u[k] = s",
        "m[1, k] += s",
        "s += items[k]",
        "s += u[where[i : i + 2]].sum()",
        "np.add.at(u, where[i - 1 : i + 1], s)",
    ],
)
def test_an_index_out_of_range_raises_at_its_line(statement):
    where, done = np.arange(41) % 3, np.zeros(40)
    f = kit.function(
        f"""
        s, u, m, items = x[0], x.copy(), np.ones((3, 3)), [1.0, 2.0, 3.0]
        for i in range(40):
            k = where[i]
            done[i] += 1
            {statement}
        return s + u.sum() + m.sum()
        """,
        where=where,
        done=done,
    )

    def outcome(g):
        done[:] = 0
        with pytest.raises(IndexError) as error:
            g(kit.X)
        frames = traceback.extract_tb(error.tb)
        lines = [frame.lineno for frame in frames if frame.filename == "program.py"]
        return str(error.value), lines, done.tolist()

    for index in (3, -4, 10**12, 2**61, -(2**63)):
        where[30] = index
        with recording_loops() as loops:
            assert outcome(npgrad.grad(f)) == outcome(f)
        kit.assert_native(loops)

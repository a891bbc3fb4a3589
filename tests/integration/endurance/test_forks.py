"""Threads that overlap, and forks while another thread is in the middle of npgrad."""

import contextlib
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad import grad, jit, nn, optim
from npgrad.core import forks, gc_pause
from npgrad.core.tape import AMBIENT
from npgrad.core.values import nodes_of

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
X = np.array([0.7, 1.3, 2.1])


def in_child(check):
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextlib.contextmanager
def stopped_in(work):
    """Runs ``work(pause)`` in a thread, which stays in ``pause()`` until the block ends."""
    arrived, go_on = threading.Event(), threading.Event()
    wait = npgrad.primitive(lambda x: arrived.set() or x * go_on.wait(60))
    thread = threading.Thread(target=work, args=(lambda: wait(1.0),))
    thread.start()
    try:
        assert arrived.wait(60)
        yield
    finally:
        go_on.set()
        thread.join()


def test_a_child_trains_the_model_that_another_thread_was_tracing():
    model = nn.Linear(3, 2, rng=0)
    opt = optim.SGD(model, 0.1, momentum=0.5)

    def step(x, pause=float):
        opt.zero_grad()
        loss = np.sum(model(x) ** 2)
        loss.backward()
        pause()
        opt.step()
        return loss.item()

    def check():
        for x in model.weight, model.weight.grad:
            assert all(node.level is AMBIENT for node in nodes_of(x))
        assert gc.isenabled()
        fast = jit(step, strict=True)
        losses = [fast(X) for _ in range(5)]
        assert len(set(losses)) == 5 and fast.stats().replays

    with stopped_in(lambda pause: jit(lambda x: step(x, pause))(X)):
        in_child(check)


@pytest.mark.parametrize("transform", [grad, jit])
def test_a_child_has_the_buffer_that_another_thread_was_filling(transform):
    buffer = np.zeros(3)

    def f(x, pause=float):
        buffer[:] = x**2
        pause()
        return buffer.sum()

    def check():
        assert_allclose(buffer, X**2)
        assert_allclose(grad(f)(2 * X), 4 * X)

    with stopped_in(lambda pause: transform(lambda x: f(x, pause))(X)):
        in_child(check)


def test_a_child_finds_a_lock_free_unless_it_holds_it():
    mine, theirs = forks.lock(), forks.lock()

    def hold(pause):
        with theirs:
            pause()

    def check():
        assert theirs.acquire(blocking=False)
        mine.release()

    with mine, stopped_in(hold):
        in_child(check)


def test_a_fork_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(forks, "PATIENCE", 0.05)

    def hold(pause):
        with forks.importing:
            pause()

    with stopped_in(hold):
        in_child(npgrad.core.registry.load_waiting)


FIRST_USE = """
import os, signal, sys, threading, time, numpy as np, npgrad
def work(f):
    fast, x = npgrad.jit(f, strict=True), np.ones(10_000)
    assert fast(x) == fast(x) == f(x) and fast.stats().replays == 1
thread = threading.Thread(target=work, args=(lambda x: np.sum(x * x + 1),))
thread.start()
while sys.argv[1] not in sys.modules:
    time.sleep(0.001)
if not (pid := os.fork()):
    signal.alarm(60)
    work(lambda x: np.sum(x * x - 3))
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.mark.parametrize("module", ["bytecode", "llvmlite", "llvmlite.binding.targets"])
def test_a_fork_while_another_thread_imports_or_compiles(module, tmp_path):
    environment = {**os.environ, "NPGRAD_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FIRST_USE, module]
    root = Path(npgrad.__file__).parents[1]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_pause_that_ends_while_another_begins(monkeypatch):
    with contextlib.ExitStack() as first:
        first.enter_context(stopped_in(lambda pause: gc_pause.paused(pause)()))

        def is_enabled(ask=gc.isenabled):
            answer = ask()
            first.close()
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", is_enabled)
            gc_pause.paused(int)()
    assert gc.isenabled()


def test_a_collector_that_the_user_switched_off_stays_off():
    def check():
        assert not gc.isenabled()

    gc.disable()
    try:
        with stopped_in(lambda pause: gc_pause.paused(pause)()):
            in_child(check)
        check()
    finally:
        gc.enable()


def test_a_worker_that_is_forked_during_a_trace_collects():
    gc_pause.paused(in_child)(lambda: sys.exit(not gc.isenabled()))

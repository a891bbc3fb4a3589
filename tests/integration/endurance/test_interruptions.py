"""Ctrl-C can arrive anywhere: in the forward pass, the backward pass, or while compiling."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.capture.shadow_buffers import SHADOWED
from npgrad.core.context import context

X = np.array([0.5, 1.0, 2.0])


def interrupted(call, at):
    """Raise where Python looks for signals, the ``at``-th time. Gives how often that was."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            count += 1
            if count == at:
                raise KeyboardInterrupt

    # An interruption inside NumPy's own errstate leaves its settings on, for later tests too.
    with np.errstate():
        try:
            sys.setprofile(profile)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    return count


class Problem:
    def __init__(self):
        self.work, self.w = np.ones(4), npgrad.asarray(X.copy(), requires_grad=True)

    def loss(self, x):
        self.work[1:] = x * x
        return np.sum(self.work * self.work)

    def by_backward(self, x):
        self.w.grad = None
        npgrad.differentiable(self.loss)(self.w * x / X).backward()
        return self.w.grad


STYLES = {
    "grad": lambda p: npgrad.grad(p.loss),
    "checkpoint": lambda p: npgrad.grad(npgrad.checkpoint(p.loss)),
    "hvp": lambda p: lambda x: npgrad.hvp(p.loss)(x, x / 3),
    "jit": lambda p: npgrad.jit(npgrad.grad(p.loss), strict=True),
    "jit inside": lambda p: npgrad.grad(npgrad.jit(lambda x: np.sum(x**4), strict=True)),
    "jit inside, writing": lambda p: npgrad.grad(npgrad.jit(p.loss)),
    "backward": lambda p: p.by_backward,
    "jit of backward": lambda p: npgrad.jit(p.by_backward, strict=True),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_arrays_stay_true_and_the_next_call_works(style, places=60):
    def thrice(f):  # Under jit: two traces and a replay.
        return lambda: [f(X) for _ in range(3)]

    interrupted(thrice(style(Problem())), 0)
    total = interrupted(thrice(style(Problem())), 0)
    for at in np.unique(np.linspace(1, total, places).astype(int)):
        problem = Problem()
        f = style(problem)
        interrupted(thrice(f), at)
        assert problem.work.tolist() in ([1, 1, 1, 1], [1, *X * X]), at
        assert problem.work.flags.writeable and gc.isenabled() and not SHADOWED, at
        assert not (context.transforms or context.trace or context.capture or context.outermost), at
        assert context.recording, at
        assert_allclose(np.asarray(f(X)), 4 * X**3, err_msg=str(at))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_error_in_a_rule_leaves_nothing_behind(compiled):
    work, failures = np.ones(3), [ZeroDivisionError]

    @npgrad.primitive
    def flaky(g):
        if failures:
            raise failures.pop()
        return g

    identity = npgrad.primitive(lambda x: x).defvjp(lambda g, out, x: flaky(g))

    def loss(x):
        work[:] = identity(x)
        return work @ work

    f = npgrad.jit(npgrad.grad(loss)) if compiled else npgrad.grad(loss)
    with pytest.raises(ZeroDivisionError):
        f(X)
    assert work.tolist() == X.tolist()
    assert_allclose(f(X), 2 * X)

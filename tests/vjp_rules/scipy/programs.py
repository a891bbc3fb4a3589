"""A check for SciPy calls that capture follows, or that have too many options for the table."""

import numpy as np

import npgrad


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def check(f, *xs, jit=False):
    """Check that the value is exactly SciPy's, and the gradient that of central differences."""
    weights = normal(*np.shape(f(*xs)))

    def loss(xs):
        y = f(*xs)
        return np.sum(np.real(np.where(np.isnan(y), 0, y) * (weights * (1 + 2j))))

    value, gradient = npgrad.value_and_grad(loss)(xs)
    assert value == loss(xs)
    for i, x in enumerate(xs):
        step = 1e-6 * np.cos(np.arange(np.size(x))).reshape(np.shape(x))
        ahead, behind = (loss((*xs[:i], x + s, *xs[i + 1 :])) for s in (step, -step))
        slope = np.sum(gradient[i].real * step)
        np.testing.assert_allclose(slope, (ahead - behind) / 2, rtol=1e-5, atol=1e-12)
    if jit:
        compiled = npgrad.jit(npgrad.value_and_grad(loss), strict=True)
        for scale in (1.0, 1.001):
            moved = tuple(x * scale for x in xs)
            got, want = compiled(moved), npgrad.value_and_grad(loss)(moved)
            for a, b in zip((got[0], *got[1]), (want[0], *want[1]), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)

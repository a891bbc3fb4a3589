"""The check for a smooth function at a point where its library takes a shortcut."""

import numpy as np

import npgrad


def check_at(f, x, step=1e-3, jit=True):
    """Check the value at ``x``, and two derivatives against differences that avoid ``x`` itself."""
    x = np.array(x, float)
    direction = np.cos(1 + 2.3 * np.arange(x.size) ** 1.3).reshape(x.shape)

    def along(t):
        y = np.ravel(f((x + t * direction)[()]))
        return np.sum(np.real(y * ((1 + 0.5j) * np.cos(1.0 + np.arange(y.size)))))

    a, b, c, d = (along(k * step) for k in (-3, -1, 1, 3))
    first = npgrad.value_and_grad(along)
    value, slope = first(0.0)
    np.testing.assert_allclose(value, along(0.0), rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(slope, (27 * (c - b) - (d - a)) / (48 * step), 1e-5, 1e-8)
    curvature = npgrad.grad(npgrad.grad(along))(0.0)
    np.testing.assert_allclose(curvature, (a - b - c + d) / (8 * step**2), 5e-3, 1e-5)
    np.testing.assert_allclose(npgrad.jvp(along, (0.0,), (1.0,))[1], slope, 1e-9, 1e-12)
    if jit:
        compiled = npgrad.jit(first, strict=True)
        for t in (0.1, 0.0, 0.0, 0.1):
            np.testing.assert_allclose(compiled(t), first(t), 1e-9, 1e-12)

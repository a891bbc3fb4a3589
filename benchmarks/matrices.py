"""Many derivatives at once. Each function builds ``(f, starting point, derive)``.

``derive(npgrad)`` gives the function to time, which returns f's Jacobian, or its Hessian if f is a
scalar. The functions that take ``xp`` run on ``jax.numpy`` too.
"""

import numpy as np

import loops

rng = np.random.default_rng(1)
CHANNELS = np.linspace(0, 10, 20_000)
IMAGES, TARGETS = rng.normal(size=(256, 32)), rng.normal(size=256)
MEMBERS = 1 + 0.05 * rng.normal(size=(64, 11))


def peaks(xp=np):
    """A tall Jacobian, as in curve fitting."""

    def f(p):
        height, centre, width = p.reshape(3, 10, 1)
        return xp.sum(height * xp.exp(-(((CHANNELS - centre) / width) ** 2)), axis=0)

    start = np.concatenate([np.ones(10), np.linspace(0.5, 9.5, 10), np.full(10, 0.7)])
    return f, start, lambda npgrad: npgrad.jacobian(f)


def modes(xp=np):
    """A dense Hessian in 300 coordinates."""

    def f(x):
        atoms = x.reshape(-1, 3)
        r2 = xp.sum((atoms[:, None] - atoms) ** 2, axis=2) + np.eye(100)
        return xp.sum(r2**-6 - r2**-3)

    return f, loops.ATOMS[:100].ravel() + 1, lambda npgrad: npgrad.hessian(f)


def epidemic():
    """A tall Jacobian through a loop."""

    def f(p):
        s, e, i, seen = 0.99, 0.0, 0.01, np.empty(5_000)
        for t in range(5_000):
            caught = p[0] * (1 + p[1] * np.cos(t / 580)) * s * i
            s, e, i = (
                s + p[4] * (1 - s - e - i) - caught,
                e + caught - p[2] * e,
                i + p[2] * e - p[3] * i,
            )
            seen[t] = p[5] * i
        return seen

    return f, np.array([0.05, 0.2, 0.03, 0.02, 0.002, 0.5]), lambda npgrad: npgrad.jacobian(f)


def flame(xp=np):
    """A sparse Jacobian of 40,000 rows, whose pattern npgrad has to find."""

    def f(x):
        u = xp.pad(x.reshape(200, 200), 1)
        inner = u[1:-1, 1:-1]
        return (
            u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner + xp.exp(inner)
        ).ravel()

    return f, np.full(40_000, 0.5), lambda npgrad: npgrad.jacobian(f, sparse=True)


def cable(xp=np):
    """A sparse Hessian of 20,000 rows."""

    def f(x):
        links = xp.diff(x.reshape(-1, 2), axis=0)
        return xp.sum((xp.sqrt(xp.sum(links**2, axis=1)) - 0.5) ** 2)

    start = np.tile([1.0, 1.0, 2.0, 1.5], 5_000)
    return f, start, lambda npgrad: npgrad.hessian(f, sparse=True)


def examples(xp=np):
    """The gradient for each of 256 examples."""

    def one(w, image, target):
        return (xp.tanh(image @ w[:2048].reshape(32, 64)) @ w[2048:] - target) ** 2

    def f(w):
        return (np.tanh(IMAGES @ w[:2048].reshape(32, 64)) @ w[2048:] - TARGETS) ** 2

    def derive(library):
        each = library.vmap(library.grad(one), in_axes=(None, 0, 0))
        return lambda w: each(w, IMAGES, TARGETS)

    return f, 0.2 * np.random.default_rng(2).normal(size=2112), derive


def ensemble():
    """The gradients of 64 runs of a loop whose branches differ between them."""
    loss, start = loops.catchment()

    def derive(npgrad):
        each = npgrad.vmap(npgrad.grad(lambda p, member: loss(p * member)), in_axes=(None, 0))
        return lambda p: each(p, MEMBERS)

    return lambda p: np.array([loss(p * member) for member in MEMBERS]), start, derive


WORKLOADS = [peaks, modes, epidemic, flame, cable, examples, ensemble]

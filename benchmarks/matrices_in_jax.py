"""What a JAX user would write for each workload of ``matrices.py``, with colours made by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import loops_in_jax
import matrices


def _coloured(f, pattern, colours):
    pattern = sparse.csr_array(pattern)
    pattern.eliminate_zeros()
    rows, columns = pattern.tocoo().coords
    seeds = np.eye(colours.max() + 1)[:, colours]
    entries = jax.jit(lambda x: jax.vmap(jax.linearize(f, x)[1])(seeds)[colours[columns], rows])
    return lambda x: sparse.csr_array((np.asarray(entries(x)), pattern.indices, pattern.indptr))


def _band(n):
    return sparse.eye(n, k=-1) + sparse.eye(n) + sparse.eye(n, k=1)


def peaks():
    return jax.jit(jax.jacfwd(matrices.peaks(jnp)[0]))


def modes():
    return jax.jit(jax.hessian(matrices.modes(jnp)[0]))


def epidemic():
    def f(p):
        def step(state, season):
            s, e, i = state
            caught = p[0] * (1 + p[1] * season) * s * i
            s, e, i = (
                s + p[4] * (1 - s - e - i) - caught,
                e + caught - p[2] * e,
                i + p[2] * e - p[3] * i,
            )
            return (s, e, i), p[5] * i

        return jax.lax.scan(step, (0.99, 0.0, 0.01), np.cos(np.arange(5_000) / 580))[1]

    return jax.jit(jax.jacfwd(f))


def flame():
    i, j = np.indices((200, 200)).reshape(2, -1)
    return _coloured(
        matrices.flame(jnp)[0], sparse.kronsum(_band(200), _band(200)), (i + 2 * j) % 5
    )


def cable():
    pattern = sparse.kron(_band(10_000), np.ones((2, 2)))
    return _coloured(jax.grad(matrices.cable(jnp)[0]), pattern, np.arange(20_000) % 6)


def examples():
    return jax.jit(matrices.examples(jnp)[2](jax))


def ensemble():
    each = jax.vmap(jax.grad(lambda p, member: loops_in_jax.catchment(p * member)), (None, 0))
    return jax.jit(lambda p: each(p, matrices.MEMBERS))

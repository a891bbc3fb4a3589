"""Random NumPy programs, one for each seed.

Vectors have four elements and matrices four by four, so that any statement fits any of them. Some
are plain buffers, some are views, and ``old`` exists before the call. ``F`` is the narrow dtype.

Each form of statement is a function, shared by all programs: rewriting new bytecode for each
program would take as long as all the checks.
"""

import functools
import math  # noqa: F401 - the statements use it
import random
from typing import NamedTuple

import numpy as np

import npgrad  # noqa: F401

MASK, OFFSETS, old = np.array([True, False, True, True]), np.arange(63.0), np.zeros(6)
KINDS = {
    "views": """
        {p} = {q} | {p} = {q}[::-1] | {p} = {q}.reshape(2, 2).T.ravel() | {p} = {M}[{i}]
        {p} = {q}.reshape(2, 2)[::-1, ::-1].reshape(4) | {p} = {M}[:, {i}] | {p} = m.ravel()[::5]
        {p} = old[2:] | {p} = old[3::-1] | {p} = np.asarray({q}) | {p} = {q}.view() | t = t.T
        {p} = np.ascontiguousarray({q}) | {p} = z.real | {p} = z.imag[::-1] | t = t[::-1]
    """,
    "values": """
        {p} = {q}.copy() | {p} = np.array({q}) | {p} = {q}[[{i}, {j}, 0, 1]] | {p} = x * {q}
        {p} = np.sin({q}) * {r} | {p} = np.array([{q}[{i}], 1.0, {s}, x[0]]) | {p} = m.dot({q}) / 4
        {p} = {q} / (1 + {r} ** 2) | {p} = np.cumsum({q}) / 3 | {p} = np.roll({q}, {i})
        {p} = np.hstack([{q}[:2], {s}, 0.5]) | s = {s} * 0.5 | s += math.sin({q}[{j}])
        s = {q} @ {r} / 4 | s = sum({q}) / 4 | s = float(np.tanh({s})) | t = {M} @ {N} / 4
    """,
    "broadcasting": """
        t = {q}[:, None] * {r} | t = {M} + {q} | t = np.tanh({M} * {s}) | {p} = {M}.mean(axis={k})
        t = {M} - {N}.sum({k}, keepdims=True) / 4 | {M}[...] = {q} * 1 | m += np.outer({q}, x) / 4
        t = np.broadcast_to({q}, (4, 4)) * {r}[:, None] | {p}[...] = {s} | {M}[1:] *= np.cos({q})
    """,
    "buffers": """
        {p} = np.zeros(4) | {p} = np.full(4, 0.3, F) | {p} = np.zeros_like({q}) | m = np.eye(4)
        {p}.fill({s}) | np.copyto({p}, {q}, where=MASK) | np.multiply({q}, x, out={p})
        np.sin({q}, {p}) | np.fill_diagonal({M}, {q} * x) | np.cumsum({q} / 2, out={p})
        for n, e in enumerate({q}): {p}[3 - n] = e * x[n] | {p}.flat[{i}] = x[{j}]
    """,
    "writes": """
        {p}[{i}] = {q}[{j}] * x[{i}] | {p}[{i}] = 0.25 | {p}[{i}] += {s} | {p}[1:] = {q}[:-1] * 1
        {p}[1:] = {p}[:-1] | {p}[::2] *= {q}[1::2] | {p} += {q} | {p} *= np.cos({q}) | {p} -= x
        {p}[[{i}, {j}]] = {q}[:2] * 1 | np.add.at({p}, [{i}, {j}, {i}, 0], {q} * x) | m[:] = m.T
        {M}[{i}] = {q} * 1 | {M}[:, {i}] += {q} | {p}[{i}], {q}[{j}] = {q}[{j}], {p}[{i}]
    """,
    "masks": """
        {p}[MASK] = {s} | {p}[{q} > 0.31] = 0.5 | {p}[{q} < 0.21] *= {s} | s = {q}[{r} > 0.11].sum()
        {p} = np.where({q} > 0.13, {r}, {s}) | {p} = np.maximum({q}, 0.17) | {p} = np.sort({q})
        {p} = np.clip({q}, -0.41, 0.63) | {p} = np.where(x > 0, np.sqrt(x), {q}) | s = {M}.max()
        {M}[{N} > 0.53] = {s} | {p} = {q}[np.argsort(x)] | {p}[np.argmax(x * {i})] += {s}
    """,
    "branches": """
        if {s} > 0.23: {p} = {q} * 2 | if ({q} > 0.61).any(): {p}[{i}] = {s} | s = max({s}, 0.19)
        while abs({p}[{i}]) > 0.43: {p} *= 0.5 | s = {q}[int(abs(x[{i}]) * 3) % 4]
        s = {s} if {q}[{i}] < 0.37 else x[{j}] ** 2
    """,
    "dtypes": """
        {p} = {q}.astype(F) | {p} = {q} * np.arange(4) | {p} = {q} * ({r} > 0.27) | s = F({s})
        {p} = {q} + (x * 3).astype(int) | z += {q} * (1 + 2j) | z[{i}] = complex({s}, x[{j}])
        z = np.exp(1j * {q}) | z *= z[::-1].conj() / 4 | {p} = np.abs(z + 9) / 9 | z.imag = {q} * 1
        {p} = np.fft.fft({q}).real / 3
    """,
    "transforms": """
        {p} = npgrad.grad(lambda v: np.sum(np.sin(v * {q})))({r})
        {p} = npgrad.jvp(lambda v: np.cos(v) * {s}, ({q},), ({r},))[1]
        t = npgrad.jacobian(lambda v: np.tanh(v[::-1] * {q}))({r})
        {p} = npgrad.checkpoint(np.multiply)({q}, {r})
        {p} = npgrad.grad(filled)({q}, {s})
    """,
}
STATEMENTS = [
    [statement for line in text.strip().splitlines() for statement in line.strip().split(" | ")]
    for text in KINDS.values()
]


def filled(v, c):
    out = np.zeros(4)
    out[1:] = np.sin(v[1:] * c)
    return out @ v


class Statement(NamedTuple):
    form: str
    vectors: tuple  # Which of a, b, c and d stand for p, q and r.
    indices: tuple

    def __str__(self):
        names = ["abcd"[n] for n in self.vectors] + list(self.indices)
        return self.form.format(**dict(zip("pqrijk", names, strict=True)))


def statements(seed):
    rng, program = random.Random(seed), []
    for _ in range(rng.randint(3, 10)):
        form = rng.choice(rng.choice(STATEMENTS))
        form = form.replace("{s}", rng.choice(["s", "0.7", "x[1]", "{r}[2]", "t[1, 2]"]))
        for matrix in "{M}", "{N}":
            form = form.replace(matrix, rng.choice(["m", "t", "m.T", "t[::-1]"]))
        vectors, indices = (
            tuple(rng.randrange(n) for n in ends) for ends in [(4, 4, 4), (4, 4, 2)]
        )
        program.append(Statement(form, vectors, indices))
    return program


@functools.cache
def _function(form):
    body, scope = form.format(**{name: name for name in "pqrijk"}), {}
    source = f"def run(p, q, r, i, j, k, m, t, z, s, x, F):\n {body}\n return p, m, t, z, s"
    exec(source, globals(), scope)
    return scope["run"]


def define(program, as_vector=False):
    """The program as a function of ``x`` and ``F``.

    With ``as_vector`` it returns all that it has computed, and writes to ``old`` only if one of its
    statements names that.
    """
    pure = as_vector and not any("old" in s.form for s in program)
    steps = tuple((_function(s.form), *s.vectors, *s.indices) for s in program)

    def f(x, F):
        kept = np.empty(6) if pure else old
        kept[:] = np.arange(6) / 7
        m, t, z, s = np.full((4, 4), 0.5), np.outer(x, x), np.zeros(4, complex), 0.25
        v = [x * 1.5, np.ones(4, F), m[1], kept[1:5]]
        for run, p, q, r, i, j, k in steps:
            v[p], m, t, z, s = run(v[p], v[q], v[r], i, j, k, m, t, z, s, x, F)
        everything = np.concatenate([*v, kept, m.ravel(), t.ravel(), z.real, z.imag, [s]])
        return np.sin(everything + OFFSETS) if as_vector else np.sin(everything + OFFSETS).sum()

    return f

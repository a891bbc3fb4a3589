"""Random programs on arrays of odd shapes, which meet the ends of vectors, tiles and blocks.

``python -m tests.compiler.fusion.test_random_shapes 0 1000`` runs more of them.
"""

import random
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.core.pytree import flatten
from tests.compiler import kit

# a, b, c have the shape (l, m, n); p is (m, n), w is (n, n), and r is (n,).
_STATEMENTS = """
{o} = {a} * {b}
{o} = {a} + {b} * {s}
{o} = {a} - {p}
{o} = np.sin({a}) * {r}
{o} = np.tanh({a} * {p}[:, :1])
{o} = np.arctan({a}) / (1 + {b} ** 2)
{o} = np.log1p(np.exp(-abs({a})))
{o} = np.where({a} > 0.1, {b}, {s})
{o} = np.maximum({a}, {r} + 0.01)
{o} = {a} @ {w} / n
{o} = {a} @ (np.swapaxes({b}, 1, 2) @ {c}) / (m * n)
{o} = ({a} @ np.swapaxes({b}, 1, 2)) @ {c} / (m * n)
{o} = np.einsum("ijk,jk->ik", {a}, {p})[:, None] / m + {b}
{o} = {a} - {b}.mean(axis={axis}, keepdims=True)
{o} = {a} + ({b} + ramp).max(axis={axis}, keepdims=True)
{o} = np.exp(np.sin({a})); {o} = {o} / {o}.sum(axis={axis}, keepdims=True)
{o} = {a} * np.linalg.norm({b} + 3, axis={axis}, keepdims=True) / 9
{o} = np.roll({a}, {shift}, {axis})
{o} = np.concatenate([{a}[..., :1], {b}[..., 1:]], 2)
{o} = np.pad({a}, 1)[2:, 1:-1, :-2]
{o} = np.stack([{a}[..., i] for i in range(n)], 2) if n < 6 else {a}
{o} = np.cumsum({a}, axis={axis}) / 9
{o} = {a}[rows]
{o} = {a}[:, :, columns] * 1
{o} = {a}[rows[:, None], :, columns].transpose(0, 2, 1) * 1
{o} = {a}.reshape(-1)[::-1].reshape(l, m, n) * 1
{o} = ({a}.reshape(l * m, n) * {r}).reshape(l, m, n)
{o} = ({a}.T * 2).T
{o} = {a}.copy()
{o} = np.zeros((l, m, n), x.dtype)
{o} = {a} * (np.argmax({b} + ramp, axis=2)[..., None] % 3 > 0)
{o} = {a} * np.searchsorted(np.linspace(-2, 2, 12), {b}).astype(x.dtype) / 9
{o} = (np.exp(1j * {a}) * ({b} + 2j)).real * 1
{o}[1:] = {a}[:-1] * 0.5
{o}[:, 1:] += {a}[:, :-1]
{o}[..., 1:] -= {a}[..., :-1] * {b}[..., 1:]
{o}[:, ::2] *= {s}
{o}[-1] = {p} * 1
{o}[..., 0] += {a}.mean(2)
{o}[0, -1, 0] = {s}
{o}[{a} > 0.3] = 0.5
{o}[rows[:1]] = {a}[:1] * 2
np.add.at({o}, rows, {a} * 0.5)
np.add.at({o}, (slice(None), slice(None), columns), {a} * 0.5)
p = {a}.mean(0)
p = {p} * {r}
w = {p}.T @ {p} / m
w = np.outer({r}, r)
r = {p}[0] @ {w} / n
r = {a}.mean((0, 1))
r = np.diagonal({w}) * 1
t = t + {a}.mean()
t = np.tanh(t * {r}[-1])
""".strip().splitlines()
_LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 33, 40, 67]


def source(rng, length):
    def cube():
        return rng.choice("abc") + rng.choice(["", "", "", "[::-1]", "[..., ::-1]"])

    lines = ["l, m, n = x.shape", "a, b, c = x * 1, np.cos(x) * y, x + y"]
    lines += ["p, w, r, t = x[0] * 2, y[0].T @ x[0] / m, x[0, 0] + 1, x[0, 0, 0]"]
    for _ in range(length):
        fields = {name: cube() for name in "abc"} | {"o": rng.choice("abc")}
        fields |= {"p": rng.choice(["p", "p[::-1]", "a[0]"]), "w": rng.choice(["w", "w.T"])}
        fields |= {"r": rng.choice(["r", "p[-1]"]), "s": rng.choice(["t", "0.7"])}
        fields |= {"axis": rng.randrange(3), "shift": rng.choice([-1, 1, 3])}
        lines.append(rng.choice(_STATEMENTS).format(**fields))
    return "def f(x, y, rows, columns):\n    " + "\n    ".join(
        [*lines, "return a, b, c, p, w, r, t"]
    )


def compare(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape, dtype = tuple(rng.choices(_LENGTHS, k=3)), rng.choice(["f8", "f8", "f4"])
    text = source(rng, rng.choice([3, 6, 12]))
    scope = {"np": np, "ramp": numbers.random(shape).astype(dtype)}
    exec(text, scope)
    f = plain = scope["f"]
    if seed % 2:
        f = npgrad.grad(lambda *args: sum(np.sum(np.sin(part)) for part in plain(*args)), (0, 1))
    compiled, order = npgrad.jit(f, strict=True), rng.choice("CCF")
    for _ in range(2):
        x, y = (np.array(part, dtype, order=order) for part in numbers.normal(size=(2, *shape)))
        args = x, y, *(numbers.integers(-n, n, n) for n in shape[::2])
        with kit.in_small_blocks() if seed % 3 else kit.native(), warnings.catch_warnings():
            warnings.simplefilter("ignore", npgrad.GradientWarning)
            pairs = zip(flatten(compiled(*args))[0], flatten(f(*args))[0], strict=True)
    for got, want in pairs:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), text
        errors = np.abs(got - want) / (1 + np.max(np.abs(want)))
        # In float32, rounding may move a few elements across a threshold.
        worst = np.max(errors) if dtype == "f8" else np.quantile(errors, 0.9)
        assert_allclose(worst, 0, atol=1e-10 if dtype == "f8" else 1e-3, err_msg=f"{shape} {text}")
    return compiled.stats().replays


@pytest.mark.parametrize("start", range(0, 40, 10))
@pytest.mark.sampled(5)
def test_random_programs(start):
    assert sum(map(compare, range(start, start + 10))) >= 7


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            compare(seed)
        except Exception as error:  # noqa: BLE001 - each is reported, and the search goes on.
            print(seed, repr(error.__cause__ or error)[:1500], flush=True)

"""A compiled loop leaves each random stream where Python would."""

import random

import numpy as np
import pytest

import npgrad
from tests.compiler.loops import kit

DRAWS = [
    "rng.random() + rng.standard_normal() + rng.normal(x[0], x[1]) + rng.uniform(-x[2], 1)",
    "rng.integers(5) + rng.poisson(3.0) + rng.exponential(x[1]) + rng.choice(DATA)",
    "rng.normal(x, 0.5) @ rng.random(3) + rng.normal(0, x[1], size=(2, 2)).sum()",
    "np.random.rand() + np.random.randn() + np.random.normal(x[0], 2) + np.random.randint(4)",
    "np.random.randn(3) @ x + np.random.uniform(0, x[1], 2).sum() + np.random.randn()",
    "py.random() + py.gauss(x[0], x[1]) + py.uniform(0, x[2]) + py.expovariate(x[1])",
    "py.randint(1, 6) + py.randrange(10)",
    "rng.normal() if rng.random() < 0.3 else py.random()",
    # Python takes these iterations over, after the first draw and before the second.
    "rng.normal() + (len(f'{s:.1f}') if i % 25 == 20 else 0) + rng.random()",
    "np.random.randn(3).sum() + py.gauss(0, 1) + (len(f'{s:.1f}') if i == 30 else py.random())",
]


@pytest.fixture(autouse=True)
def restore_the_global_stream():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


@pytest.mark.filterwarnings("ignore:jit :RuntimeWarning")
@pytest.mark.parametrize(
    ("draw", "mode"),
    [(draw, "eager") for draw in DRAWS] + [(DRAWS[i], "jit") for i in (0, 4, 8)],
)
def test_draws_follow_the_stream(draw, mode):
    rng, py = np.random.default_rng(), random.Random()
    f = kit.function(
        f"""
        s = 0.1
        for i in range(60):
            s = 0.9 * s + 0.1 * x[0] * np.sin(s + ({draw}))
        return s
        """,
        rng=rng,
        py=py,
    )
    g = npgrad.value_and_grad(f)
    g = npgrad.jit(g) if mode == "jit" else g

    def two_calls_and_the_next_draws(x):
        rng.bit_generator.state = np.random.default_rng(1).bit_generator.state
        np.random.seed(2)
        py.seed(3)
        return g(x), g(x), rng.random(), np.random.randn(), py.gauss(0, 1)

    kit.agrees(two_calls_and_the_next_draws, kit.X)

"""A tape that outgrows its budget is dropped, and recomputed from copies of the state."""

import numpy as np
import pytest

import npgrad
from npgrad.compiler.native import routine
from tests.compiler.loops import kit

PROGRAMS = {
    "scalars": """
        s, t = 0.1, x[1]
        for i in range(400):
            s, t = s + 0.01 * np.sin(t * x[0]), t - 0.01 * s * x[2] if i % 7 else t * 0.99
        return np.array([s, t])
    """,
    "swapped buffers": """
        old, new = DATA[:100] * x[2], np.zeros(100)
        for i in range(41):
            new[1:-1] = old[1:-1] + 0.1 * x[0] * np.sin(old[2:] - old[:-2]) + 0.01 * x[1]
            old, new = new, old
        return np.array([old @ old, new @ DATA[:100]])
    """,
    "growing list": """
        past = [x[0]]
        for i in range(300):
            past.append(0.9 * past[-1] + 0.1 * np.sin(x[1] * past[i // 2]) * x[2])
        return np.array([sum(past), past[-1]])
    """,
    "nested": """
        u = x.copy()
        for i in range(20):
            for j in range(3 * i):
                u[j % 3] += 0.01 * np.cos(u[i % 3] * x[1])
        return u[:2] ** 2
    """,
    "calls": """
        u = DATA[:16] * x[0]
        for i in range(40):
            u = 0.9 * u + 0.01 * x[2] * np.sin(np.fft.fft(np.sort(u) * x[1]).real)
        return u[:2] ** 2
    """,
    "draws": """
        rng, u = np.random.default_rng(3), x
        for i in range(100):
            u = u + 0.05 * np.sin(u * rng.normal(x[0], x[1])) * rng.standard_normal(3)
        return u[:2] * rng.random()
    """,
}
TRANSFORMS = {
    "grad": lambda f: npgrad.value_and_grad(lambda x: np.sum(f(x))),
    "hvp": lambda f: lambda x: npgrad.hvp(lambda x: np.sum(f(x)))(x, kit.V),
    "jacobian": npgrad.jacobian,
}
FUNCTIONS = {name: kit.function(body) for name, body in PROGRAMS.items()}


@pytest.fixture
def segments(monkeypatch):
    """Make the budget small, and list the state at the start of each segment of a run."""
    made, make = [], routine._Segment
    monkeypatch.setattr(routine, "TAPE_BYTES", 2048)
    monkeypatch.setattr(routine, "_Segment", lambda *args: made.append(args[0]) or make(*args))
    return made


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives_do_not_depend_on_the_budget(name, transform, segments):
    kit.agrees(TRANSFORMS[transform](FUNCTIONS[name]), kit.X)
    assert any(state is not None for state in segments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_that_keeps_no_tape_is_repeated(name, monkeypatch):
    monkeypatch.setattr(routine, "KEPT_TAPE_BYTES", 0)
    f = FUNCTIONS[name]
    kit.agrees(npgrad.grad(lambda x: f(x) @ f(0.9 * x)), kit.X)

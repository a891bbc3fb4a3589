"""Inside a transform a compiled function replays in both directions, and nothing else changes."""

import math
import warnings

import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import npgrad
from npgrad import checkpoint, grad, hessian, jacobian, jit, nn
from npgrad.compiler.runtime import graph_call
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.device import standin

pytestmark = pytest.mark.filterwarnings("error")
X = np.array([0.5, -1.0, 2.0])
POINTS = X, 1.1 * X, 0.7 * X
W = np.arange(9.0).reshape(3, 3) / 9
LARGE = np.linspace(0, 1, 30_000).reshape(-1, 3)


def same(f):
    return f


def check(build, transform=grad, points=POINTS, replays=True, strict=True):
    """Assert that ``build(jit)``, a function that uses ``jit``, acts as ``build(same)`` does."""
    made = []

    def recording_jit(f):
        made.append(jit(f, strict=strict))
        return made[-1]

    compiled, plain = transform(build(recording_jit)), transform(build(same))
    for x in points:
        got, want = flatten(compiled(x))[0], flatten(plain(x))[0]
        assert list(map(type, got)) == list(map(type, want))
        for a, b in zip(got, want, strict=True):
            assert_allclose(on_host(a), on_host(b), rtol=1e-10, atol=1e-14, strict=True)
    assert any(f.stats().replays for f in made) == replays
    return made[-1].stats()


@pytest.fixture
def compiled_only(monkeypatch):
    """Fail if a replay has to go through single operations."""
    monkeypatch.setattr(graph_call, "evaluate", lambda *args: pytest.fail("it was evaluated"))


def recurrence(x):
    u = np.zeros(40)
    for i in range(39):
        u[i + 1] = math.tanh(u[i] * x[0] + x[1]) + 0.1 * x[2] * u[i]
    return np.sum(u**2)


FUNCTIONS = {
    "small": lambda x: np.sum(np.tanh(W @ x) * x),
    "large": lambda x: np.sum(np.log1p(np.exp(LARGE @ x))),
    "recurrence": recurrence,
    "branch": lambda x: np.sum(x[x > 0] ** 3) if x[0] > 0 else x[1],
    "complex": lambda x: np.sum(abs(np.fft.fft(x * 1j + x**2))),
    "inner gradient": lambda x: np.sum(grad(lambda y: np.sum(np.tanh(x * y)))(x) ** 2),
    "constant part": lambda x: np.sum(npgrad.stop_gradient(x) * x**3),
}
TRANSFORMS = {
    "value and gradient": npgrad.value_and_grad,
    "hessian": hessian,
    "jvp": lambda f: lambda x: npgrad.jvp(f, (x,), (X,)),
    "vjp": lambda f: lambda x: npgrad.vjp(f, x)[1](2.0),
    "hvp": lambda f: lambda x: npgrad.hvp(f)(x, X),
    "third order": lambda f: grad(lambda x: npgrad.hvp(f)(x, X) @ X),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_both_passes_are_compiled(f, transform, compiled_only):
    stats = check(lambda jit: jit(f), transform)
    assert (stats.traces, stats.replays, stats.fallbacks) == (1, 2, 0)


@pytest.mark.parametrize("rows", [2, 30])
def test_a_jacobian(rows, compiled_only):
    check(lambda jit: jit(lambda x: np.sin(LARGE[:rows] @ x) * x[0]), jacobian)


def test_each_branch_gets_a_variant():
    stats = check(lambda jit: jit(FUNCTIONS["branch"]), points=[X, -X, X, -X])
    assert (stats.traces, stats.replays) == (2, 2)


def test_one_function_inside_and_outside():
    f = jit(FUNCTIONS["small"], strict=True)
    for x in POINTS:
        assert_allclose(f(x), npgrad.value_and_grad(f)(x)[0])
    assert f.stats()[:3] == (2, 4, 0)


def test_results_keep_their_types(compiled_only):
    def parts(x, data, n):
        return {
            "y": x * n,
            "mask": x > 0,
            "plain": data + 1,
            "name": "a",
            "x": x,
            "top": x.argmax(),
        }

    def build(jit):
        f = jit(parts)

        def loss(x):
            out = f(x, X, 2)
            assert type(out["mask"]) is type(out["plain"]) is np.ndarray and out["x"] is x
            return np.sum(out["y"][out["mask"]] ** 2) * out["plain"][out["top"]], out["plain"]

        return loss

    check(build, lambda f: grad(f, has_aux=True))


@pytest.mark.parametrize("x", [3, 3.0, np.float32(3), np.array(3.0)], ids=repr)
def test_scalar_arguments(x):
    check(lambda jit: jit(lambda x: x * x * 2), points=[x] * 3)
    check(lambda jit: (lambda f: lambda x: f(x) ** 0.5)(jit(lambda x: x * x)), points=[x] * 3)


def test_views_as_arguments(compiled_only):
    def build(jit):
        f = jit(lambda row, other: row[0] * np.sum(row[1:] * other[1:]))
        return lambda x: sum(f(row, other) for row, other in zip(W * x, (W * x).T, strict=True))

    check(build)


def test_a_closure_over_tracked_values(compiled_only):
    def build(jit):
        def loss(p):
            rate, tail = p[0], p[1:]
            step = jit(lambda y: y + 0.1 * np.exp(rate) * np.sin(y) * tail[0] * p[2])
            y = p
            for _ in range(4):
                y = step(y)
            return np.sum(y**2)

        return loss

    for transform in grad, hessian:
        assert check(build, transform).replays == 3


def test_a_closure_that_changes_is_noticed():
    def build(jit):
        box = {}
        scaled = jit(lambda y: y * box["p"] if box["p"][0] > 0 else y)

        def loss(x):
            box["p"] = p = x * 1.0
            first = scaled(X) + scaled(X)
            p[0] = -x[1] * x[2]
            second = scaled(X)
            box["p"] = x**2
            return np.sum(first * second * scaled(X))

        return loss

    check(build)


def test_a_buffer_that_takes_tracked_values_between_calls():
    def build(jit):
        work = np.ones(3)
        f = jit(lambda y: y * work if work[0] > 0 else y)

        def loss(x):
            work[:] = 1
            first = f(x) + f(x)
            work[:] = x
            return np.sum(first * f(x))

        return loss

    check(build, points=[X, -X, X], strict=False)


def advance(u, x):
    u[1:] += np.sin(u[:-1]) * x[1:]
    u[0] = u[0] * x[0] + 1
    return u


@pytest.mark.parametrize("start", [lambda x: x * 1.0, np.ones_like, lambda x: np.ones(3)])
def test_writes_to_an_argument(start):
    def build(jit):
        f = jit(advance)

        def loss(x):
            u = start(x)
            tail = u[1:]
            for _ in range(3):
                f(u, x)[2] *= 0.5
            return np.sum(tail**2) + u[0]

        return loss

    check(build)


def writes_to_a_view(jit):
    f = jit(advance)
    return lambda x: (u := np.tile(x, 2), f(u[:3], x), f(u[1:4], x), np.sum(u**2))[-1]


def returns_a_view(jit):
    f = jit(lambda u: u[1:])
    return lambda x: (u := x * 1.0, f(u).fill(x[0]), f(u).__imul__(x[1]), np.sum(u**2))[-1]


def writes_to_its_closure(jit):
    total = np.zeros(3)
    f = jit(lambda y: total.__iadd__(y * y)[0])
    return lambda x: (total.fill(0), f(x), f(2 * x), np.sum(total))[-1]


@pytest.mark.parametrize("build", [writes_to_a_view, returns_a_view, writes_to_its_closure])
def test_what_only_a_transform_cannot_replay(build):
    assert check(build, replays=False, strict=False).fallbacks
    with pytest.warns(RuntimeWarning, match="being differentiated.*runs uncompiled") as caught:
        check(build, replays=False)
    assert len(caught) == 1


def test_an_argument_that_is_also_closed_over():
    def build(jit):
        def loss(x):
            u = x * 1.0
            f = jit(lambda v: (v.__imul__(x), np.sum(u[1:] * v[:-1]))[1])
            return f(u) + f(u) + f(x * 2.0) + f(x * 3.0) + f(u)

        return loss

    for x in POINTS:
        assert_allclose(grad(build(jit))(x), grad(build(same))(x))


def test_side_effects_happen_on_each_call(capsys):
    def talkative(x):
        print("called")
        return np.sum(x**2)

    assert check(lambda jit: jit(talkative), replays=False, strict=False).fallbacks == 2
    assert capsys.readouterr().out.count("called") == 6
    with pytest.raises(RuntimeError, match="cannot compile talkative"):
        grad(jit(talkative, strict=True))(X)


def test_errors_come_from_the_function():
    f = jit(lambda x, rows: np.sum(x[rows] ** 2), strict=True)
    for _ in range(2):
        assert_allclose(grad(f)(X, np.array([1])), [0, -2, 0])
    with pytest.raises(IndexError, match="index 7"):
        grad(f)(X, np.array([7]))


def test_unused_elements_and_warnings():
    def roots(x):
        return np.sqrt(x * x)

    f = jit(roots, strict=True)
    for _ in range(3):
        assert_allclose(grad(lambda x: np.sum(f(x)[1:]))(X - 0.5), [0, -1, 1])
    line = roots.__code__.co_firstlineno + 1
    with pytest.warns(npgrad.GradientWarning, match=f"np.sqrt at .*:{line}"):
        grad(lambda x: np.sum(f(x)))(X - 0.5)
    assert f.stats().replays == 3


@pytest.mark.parametrize(
    "inner, outer",
    [
        (lambda x: 1.0 + 0 * x[0] if x[0] == 0 else np.expm1(x[0]) / x[0], same),
        (lambda x: np.sin(x) / x, lambda y: np.sum(np.nan_to_num(y, nan=1.0))),
        (lambda x: abs(x), lambda y: np.sum(np.where(y > 0, y, 1.0))),
    ],
    ids=["inside", "a replaced NaN", "a magnitude"],
)
@np.errstate(all="ignore")
def test_a_tie_warns_on_every_call(inner, outer):
    f = jit(inner, strict=True)
    gradient = grad(lambda x: outer(f(x)))
    gradient(X), gradient(X)
    for _ in range(2):
        with pytest.warns(npgrad.GradientWarning) as caught:
            gradient(X - 0.5)
        assert any("Neighbouring points" in str(w.message) for w in caught)


def test_a_second_derivative_at_a_kink_warns():
    f = hessian(jit(lambda x: np.sum(abs(x) * (x + 1)), strict=True))
    f(X), f(X)
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        f(X - 0.5)


def test_a_users_primitive_runs_once_and_its_rule_is_not_frozen():
    calls, slope = [], [2.0]
    double = npgrad.primitive(lambda x: calls.append(1) or 2 * x).defvjp(lambda g, *_: slope[0] * g)
    f = jit(lambda x: np.sum(double(x)), strict=True)
    for slope[0] in 2.0, 2.0, 2.0, 5.0:
        assert_allclose(grad(f)(X), slope[0])
    assert len(calls) == 4 and f.stats().replays


def test_a_part_without_a_derivative_matters_only_if_it_is_used():
    box = npgrad.primitive(np.cos)
    check(lambda jit: (lambda f: lambda x: f(x)[0])(jit(lambda x: (x @ x, box(x)))))
    special = pytest.importorskip("scipy.special")
    check(
        lambda jit: (lambda f: lambda x: f(x)[0])(jit(lambda x: (x @ x, special.zeta(2 + x * x))))
    )


@pytest.mark.parametrize("outside", [True, False], ids=["around it", "inside it"])
def test_checkpoint(outside):
    def step(y):
        for _ in range(20):
            y = np.sin(y) * 1.01 + np.sum(y) / 7
        return y

    def build(jit):
        f = checkpoint(jit(step)) if outside else jit(checkpoint(step))
        return lambda x: np.sum(checkpoint(lambda y: f(f(y)))(f(x)))

    check(build)
    check(build, hessian)


def test_a_solvers_callback_and_an_outer_jit_take_the_function_in():
    def build(jit):
        rhs = jit(lambda t, y, k: -abs(k[0] * y))
        return lambda k: scipy.integrate.solve_ivp(rhs, (0, 1), [1.0], args=(k,)).y[0, -1]

    check(build, replays=False)
    outer = jit(grad(jit(recurrence, strict=True)), strict=True)
    for x in POINTS:
        assert_allclose(outer(x), grad(recurrence)(x))
    assert outer.stats().replays == 2


class Network(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(3, 4, rng=0, dtype=float), nn.Linear(4, 1, rng=1, dtype=float)]
        self.scale = 1.0

    def forward(self, x):
        return np.sum(self.layers[1](np.tanh(self.layers[0](x)))) * self.scale


def test_a_model_that_is_closed_over():
    model = Network()
    f = jit(model, strict=True)
    for x in POINTS:
        assert_allclose(on_host(grad(f)(x)), on_host(grad(model)(x)))
        with npgrad.no_grad():
            model.layers[0].weight *= 1.5
    assert f.stats().replays == 2


def test_a_model_that_is_differentiated():
    model, f = Network(), jit(lambda model, x: model(x), strict=True)
    for model.scale, x in zip([1.0, 1.0, 1.0, 3.0, 3.0], 2 * POINTS, strict=False):
        got, want = grad(f)(model, x), grad(lambda model, x: model(x))(model, x)
        for a, b in zip(got.parameters(), want.parameters(), strict=True):
            assert_allclose(a.numpy(), b.numpy())
        with npgrad.no_grad():
            model.layers[0].weight *= 1.5
    assert f.stats()[:3] == (2, 3, 0)


def test_a_detached_parameter_stays_detached():
    w = npgrad.asarray(X.copy(), requires_grad=True)
    f = jit(lambda x: np.sum(x * x * w * w.detach()))
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            np.sum(grad(f)(X)).backward()
    assert_allclose(w.grad.numpy(), 6 * X * X)


@pytest.mark.parametrize("gpu", standin.GPUS)
def test_on_a_gpu(gpu, compiled_only):
    points = [npgrad.asarray(x, device=gpu) for x in POINTS]
    check(lambda jit: jit(FUNCTIONS["small"]), npgrad.value_and_grad, points)


def rough(y):
    for _ in range(20):
        y = np.exp(np.sin(y) / 3) + np.sum(y) / 7
    return y


def test_checkpoint_around_a_jit_in_a_jit():
    def build(jit):
        inner = jit(rough)
        outer = jit(lambda y: inner(y) * 2)
        return lambda x: np.sum(checkpoint(lambda y: inner(outer(inner(y))))(x))

    check(build)


def test_checkpoint_around_a_jit_that_reads_what_the_block_sets():
    def build(jit):
        box = {}
        f = jit(lambda y: rough(y) * box["scale"] * box["shift"])

        def block(y):
            box["scale"], box["shift"] = y * y, np.arange(3.0)
            return f(f(y) / 99)

        return lambda x: np.sum(checkpoint(block)(x))

    check(build)


def test_checkpoint_in_the_loop_of_a_compiled_jacobian():
    inner, x = jit(rough), np.linspace(0, 0.1, 12)
    for _ in range(2):
        jacobian(inner)(x)
    assert_allclose(jit(jacobian(checkpoint(inner)), strict=True)(x), jacobian(rough)(x))


def test_closed_over_values_end_with_their_transform():
    box = {}
    f = jit(lambda y: y * box["p"], strict=True)

    def loss(x):
        box["p"] = x * x
        return np.sum(f(f(x)))

    assert_allclose(grad(loss)(X), 5 * X**4)
    assert f.stats().replays == 1 and not f._nested.variants


def test_a_fault_of_the_compiler_is_not_taken_for_a_failed_guard(monkeypatch):
    monkeypatch.setattr(graph_call, "linearize", lambda *args: {}["missing"])
    gradient = grad(jit(FUNCTIONS["small"], strict=True))
    with pytest.raises(RuntimeError, match="generated code failed with KeyError"):
        gradient(X), gradient(X)


CONVERSIONS = {
    "asarray": np.asarray,
    "of a view": lambda data: np.asarray(data[::-1]),
    "an Array": lambda data: npgrad.asarray(data).detach(),
    "joined": lambda data: np.r_[data[1:], data[0]],
    "a layer": nn.sigmoid,
    "a polynomial": lambda data: np.poly1d(data)(X),
}


@pytest.mark.parametrize("place", [np.copy, lambda x: np.tile(x, 2)[1:4]], ids=["whole", "view"])
@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_plain_argument_is_never_frozen(convert, place):
    def loss(x, data):
        return np.sum(x * convert(data))

    f = jit(loss, strict=True)
    for data in map(place, POINTS):
        assert_allclose(on_host(grad(f)(X, data)), on_host(grad(loss)(X, data)))
    assert f.stats().replays == 2


@pytest.mark.parametrize("other", [same, lambda u: u[:]], ids=["the same", "a view"])
def test_plain_results_that_share_memory(other):
    def build(jit):
        f = jit(lambda x: (2 * x, u := np.zeros(3), other(u)))

        def loss(x):
            y, u, v = f(x)
            u[:] = y
            return np.sum(v**2)

        return loss

    check(build, replays=other is same, strict=False)


def test_a_tracked_pandas_table_is_an_input():
    pd = pytest.importorskip("pandas")

    def build(jit):
        f = jit(lambda column: (column**2).sum())
        return lambda x: f(pd.Series(X) * x)

    check(build)


def test_checkpoint_around_a_jit_with_constants_and_a_work_array():
    def into(work, y):
        work[:] = (y[0] - 0.35) * np.ones(3)
        return np.sum(work * y)

    def build(jit):
        f, work = jit(into), np.empty(3)
        return checkpoint(lambda y: f(work, y))

    check(build, points=2 * POINTS)


def test_checkpoint_still_notices_a_random_argument():
    f, rng = jit(lambda y, noise: np.sum(y * noise)), np.random.default_rng(0)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="another result"):
            grad(checkpoint(lambda y: f(y, rng.random(3))))(0 * X)


@pytest.mark.parametrize(
    "make", [lambda: np.frombuffer(bytearray(24)), lambda: np.zeros(3, complex).real]
)
def test_a_write_to_an_argument_in_unusual_memory(make):
    def loss(x, f):
        u = make()
        f(u, x), f(u, x)
        return np.sum(u**2)

    compiled = jit(advance)
    for x in POINTS:
        assert_allclose(grad(loss)(x, compiled), grad(loss)(x, advance))

"""``vmap`` has the results and side effects of a loop, and runs batches wherever it can."""

import dataclasses
import functools
import math
import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special

import npgrad
from npgrad import grad, jit, vmap
from npgrad.compiler.mapping import vmap as mapping
from npgrad.compiler.mapping.effects import _EVENTS
from npgrad.compiler.tracing.observer import Observer
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.device import standin

XS = np.random.default_rng(0).normal(size=(200, 3))
W = np.array([0.5, -1.0, 2.0])


@pytest.fixture
def calls(monkeypatch):
    """Collect one entry for each time that vmap calls its function."""
    made, with_members = [], mapping.Arguments.with_members
    monkeypatch.setattr(
        mapping.Arguments, "with_members", lambda *args: made.append(1) or with_members(*args)
    )
    return made


def assert_is_stack(found, results, rtol=1e-11):
    columns = zip(*[flatten(result)[0] for result in results], strict=True)
    for y, parts in zip(flatten(found)[0], columns, strict=True):
        assert_allclose(y, np.stack(parts), rtol=rtol, atol=1e-13, strict=True)


def branches(x):
    if x[0] > 0:
        return np.sin(x) * x[1]
    return -(x**2) if x[1] < x[2] else x + 1


def iterates(x):
    total = x @ x + 1
    while total > 1.5:
        total = total / 2
    return total * x


def fills_a_buffer(x):
    out = np.zeros((3, 3))
    for i in range(3):
        out[i, i:] = math.exp(x[i]) * x[i:]
    row = out[1]
    out.T[0] += x
    out[out < 0] = 0
    return out + row


def python_numbers(x):
    a, b = float(x[0]), x[1].item()
    return np.float32(2) * np.ones(2, np.float32) * (a / (1 + b * b)) + math.erf(a) + max(a, b)


def simulates(x):
    level = 0.0
    for t in range(300):
        level += x[0] * math.sin(t) if level < x[1] else -0.1 * x[2] ** 2
    return level


BATCHED = {
    "arrays": lambda x: np.tanh(np.outer(x, W) @ x).sum() * np.sort(x),
    "branches": branches,
    "iterates": iterates,
    "fills a buffer": fills_a_buffer,
    "python numbers": python_numbers,
    "simulates": simulates,
    "selects": lambda x: np.sum(x[x > 0] ** 2) + x[np.argmax(x)],
    "nested results": lambda x: {"a": (x[0], [x * 2]), "b": np.ones(2), "c": 1.5},
    "an index": lambda x: W[int(x[0] > 0)] * x + W[np.argsort(x)],
    "scipy": lambda x: special.logsumexp(x) * special.gammaln(x**2 + 1),
    "jit inside": jit(lambda x: x * np.cos(x)),
    "jacobian inside": npgrad.jacobian(lambda x: np.cumsum(np.tile(x, 2) ** 2)),
    "hessian inside": npgrad.hessian(lambda x: np.prod(np.sin(x))),
    "jvp inside": lambda x: npgrad.jvp(fills_a_buffer, (x,), (W,)),
    "vmap inside": lambda x: vmap(lambda a: vmap(lambda b: a * np.sin(b))(x))(x),
    "checkpoint inside": npgrad.checkpoint(lambda x: np.exp(x) * x[0]),
    "a constant part": lambda x: npgrad.stop_gradient(x) * x,
}


def loss_of(f):
    return lambda x: sum(np.sum(np.sin(y)) for y in flatten(f(x))[0])


@pytest.mark.parametrize("name", BATCHED)
def test_values_and_gradients_come_from_few_calls(name, calls):
    f, loss = BATCHED[name], loss_of(BATCHED[name])
    rtol = 1e-5 if name == "python numbers" else 1e-10
    found = vmap(f)(XS)
    assert len(calls) <= 8
    assert_is_stack(found, map(f, XS), rtol)
    expected = list(map(grad(loss), XS[:40]))
    assert_is_stack(vmap(grad(loss))(XS[:40]), expected, rtol)
    assert_is_stack(grad(lambda xs: np.sum(vmap(loss)(xs)))(XS[:40]), expected, rtol)
    slopes = npgrad.jvp(vmap(loss), (XS[:40],), (np.ones((40, 3)),))[1]
    assert_allclose(slopes, np.sum(expected, axis=1), rtol=100 * rtol, atol=rtol)


@pytest.mark.parametrize("name", BATCHED)
def test_under_jit(name):
    loss = loss_of(BATCHED[name])
    rtol = 1e-4 if name == "python numbers" else 1e-9
    inside = jit(vmap(grad(loss)), strict=True)
    outside = jit(grad(lambda xs: np.sum(vmap(loss)(xs))), strict=True)
    for xs in XS[:12], XS[:12] * (1 + 1e-6), XS[12:24]:
        expected = list(map(grad(loss), xs))
        assert_is_stack(inside(xs), expected, rtol)
        assert_is_stack(outside(xs), expected, rtol)
    assert inside.stats().replays and outside.stats().replays


def test_a_trace_does_not_grow_with_the_batch():
    f = vmap(grad(loss_of(BATCHED["arrays"])))
    assert len(npgrad.graph(f, XS[:5])) == len(npgrad.graph(f, XS))


@pytest.mark.parametrize("name", ["arrays", "branches", "fills a buffer", "simulates"])
@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
def test_second_derivatives_in_what_it_closes_over(name, wrap):
    loss = loss_of(BATCHED[name])

    def total(w, mapped):
        shifted = np.zeros(3)
        shifted[:] = w**2
        each = lambda x: loss(x * w + shifted)  # noqa: E731
        return np.sum(vmap(each)(XS[:6]) if mapped else np.array([each(x) for x in XS[:6]]))

    hessian = wrap(npgrad.hessian(total))
    for w in W, W * 1.001:
        assert_allclose(hessian(w, True), npgrad.hessian(total)(w, False), rtol=1e-8)


def test_backward_and_no_grad():
    w = npgrad.asarray(W.copy(), requires_grad=True)

    def f(x):
        with npgrad.no_grad():
            fixed = x * w
        return np.sum(fixed * w + (x * w).detach() * w)

    vmap(f)(XS).sum().backward()
    assert_allclose(w.grad, 2 * XS.sum(axis=0) * W)
    w.grad = None
    vmap(lambda x: (x @ w).backward())(XS[:5])
    assert_allclose(w.grad, XS[:5].sum(axis=0))


def effects():
    """Return new functions that read and change a state."""
    rng, own, log, buffer = np.random.default_rng(1), random.Random(1), [], np.zeros(3)
    holder, ticks, count = type("Holder", (), {"total": 0.0})(), iter(range(1000)), 0
    np.random.seed(1)

    def counts(x):
        nonlocal count
        count += 1
        return x * count

    def accumulates(x):
        buffer[:] += x
        return buffer

    def remembers(x):
        holder.total = holder.total + x[0]
        return holder.total

    def sometimes_logs(x):
        if x[0] < -1.5:
            log.append(1)
        return x * len(log)

    noisy = npgrad.primitive(lambda x: x + rng.normal()).defvjp(lambda g, out, x: g)
    return {
        "generator": lambda x: x + rng.normal(),
        "global generator": lambda x: x * np.random.rand(),
        "random": lambda x: x * own.random(),
        "iterator": lambda x: x * next(ticks),
        "primitive": noisy,
        **{f.__name__: f for f in (counts, accumulates, remembers, sometimes_logs)},
    }


@pytest.mark.parametrize("name", effects())
@pytest.mark.parametrize("how", ["plain", "grad", "jit"])
def test_each_effect_happens_once_and_in_order(name, how):
    def run(mapped, xs):
        f = effects()[name] if how != "jit" else made
        return vmap(f)(xs) if mapped else np.stack([np.copy(f(x)) for x in xs])

    results = []
    for mapped in True, False:
        if how == "grad":
            results.append(grad(lambda xs, m: np.sum(np.sin(run(m, xs))))(XS[:60], mapped))
            continue
        made, function = effects()[name], functools.partial(run, mapped)
        function = jit(function) if how == "jit" and mapped else function
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*uncompiled")
            results.append([function(XS[:60]) for _ in range(3)])
    assert_allclose(*results)


def test_printing_and_unseeded_draws(capsys):
    vmap(lambda x: print(x) or x)(np.arange(4))
    assert capsys.readouterr().out == "0\n1\n2\n3\n"
    assert len(set(vmap(lambda x: x + np.random.default_rng().normal())(np.zeros(9)))) == 9


def test_writes_to_arguments_reach_the_caller():
    rows, total = np.zeros((4, 3)), np.zeros(3)

    def f(x, row, total):
        row[:] = 2 * x
        total += x

    assert vmap(f, (0, 0, None))(XS[:4], rows, total) is None
    assert_allclose(rows, 2 * XS[:4])
    assert_allclose(total, XS[:4].sum(axis=0))


def test_a_cache_that_fills_once_does_not_cost_the_batch(calls):
    table = functools.cache(lambda n: np.arange(n))
    assert_allclose(vmap(lambda x: x * table(3))(XS), XS * np.arange(3))
    assert len(calls) <= 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x: optimize.brentq(lambda r: r**3 + r - x[0], -9, 9),
        lambda x: integrate.quad(lambda t: np.cos(t * x[0]), 0, 1)[0],
        lambda x: sum(x[0] / k for k in range(1, 2 + int(abs(x[1]) * 1000) % 29)),
    ],
)
def test_what_only_a_loop_can_do(f):
    assert_is_stack(vmap(f)(XS[:9]), map(f, XS[:9]))
    assert_is_stack(vmap(grad(f))(XS[:9]), map(grad(f), XS[:9]))


def test_the_error_of_a_later_member_is_raised_or_caught():
    def guarded(x):
        try:
            return math.sqrt(x) + np.linalg.inv(np.eye(2) * (x - 4))[0, 0]
        except (ValueError, np.linalg.LinAlgError):
            return -1.0

    xs = np.array([1.0, 9.0, -1.0, 4.0, 16.0])
    assert_is_stack(vmap(guarded)(xs), map(guarded, xs))
    with pytest.raises(ValueError, match="math domain error|nonnegative"):
        vmap(math.sqrt)(xs)
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: 1 / float(x - 4))(xs)


def test_the_warning_of_a_later_member_is_given():
    with pytest.warns(npgrad.GradientWarning, match="inf or NaN"):
        found = vmap(grad(np.sqrt))(np.array([1.0, 4.0, 0.0, 1.0]))
    assert found.tolist() == [0.5, 0.25, np.inf, 0.5]
    for f in vmap(grad(box_cox)), grad(lambda lams: np.sum(vmap(box_cox)(lams))):
        with pytest.warns(npgrad.GradientWarning, match="exactly equal"):
            f(np.array([1.0, 2.0, 0.0, 3.0]))


def box_cox(lam):
    return np.log(2.0) if lam == 0 else (2.0**lam - 1) / lam


@dataclasses.dataclass
class Spring:
    stiffness: object
    rest: object
    name: str = "steel"


def test_axes():
    def f(spring, x, *, scale):
        return {"force": spring.stiffness * (x - spring.rest) * scale, "rest": spring.rest}

    mapped = vmap(f, (Spring(0, None, None), -1), {"force": 1, "rest": None})
    found = mapped(Spring(W, 0.5), XS[:4], scale=W)
    assert_allclose(found["force"], W * (XS[:4] - 0.5) * W)
    assert found["rest"] == 0.5
    assert_allclose(vmap(lambda s: s.stiffness * s.rest)(Spring(W, W)), W**2)
    assert_allclose(vmap(lambda p: p[0] * p[1], [(0, None)])((W, 2.0)), 2 * W)


@pytest.mark.parametrize(
    "given",
    [[1.0, 2.0], (1, 2), range(1, 3), pd.Series([1.0, 2.0], index=[7, 3]), [[1.0, 2.0], [3.0, 4.0]],
     np.float32([1, 2]), np.arange(4.0)[::-2], np.broadcast_to(2.0, 3), np.ones(1), [True, False]],
)  # fmt: skip
def test_input_as_users_have_it(given):
    assert_allclose(vmap(lambda x: x * 2)(given), np.asarray(given) * 2, strict=True)


def test_results_are_plain_and_private():
    same, again = vmap(lambda x: (x, x))(XS)
    assert type(same) is np.ndarray and same.flags.writeable
    assert not np.shares_memory(same, XS) and not np.shares_memory(same, again)
    assert isinstance(vmap(np.sin)(npgrad.asarray(XS)), npgrad.Array)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vmap(np.add)(XS, W), "argument 0 has size 200, axis 0 of argument 1 has size 3"),
        (
            lambda: vmap(np.add)(XS, 2.0),
            r"axis 0 of argument 1, which has shape \(\). To pass it",
        ),
        (lambda: vmap(np.add, (0,))(XS, XS), "in_axes has 1 entries, but the call has 2"),
        (lambda: vmap(np.sin, None)(XS), "at least one array"),
        (lambda: vmap(np.sin)(XS[:0]), "is empty"),
        (lambda: vmap(np.sin, "rows"), "in_axes has to be an int"),
        (lambda: vmap(np.sin, ({"a": 0},))(XS), "which is not a tuple"),
        (lambda: vmap(np.sin, 0, 3)(XS), "out_axes is 3"),
        (lambda: vmap(np.sin, 0, None)(XS), "differs between the members"),
        (
            lambda: vmap(lambda x: x[x > 0])(XS),
            r"member 0 gives shape \(2,\), and member \d+ gives",
        ),
        (lambda: vmap(lambda x: [x] if x > 0 else x)(W), "different structures"),
        (lambda: vmap(lambda x: object())(W), "cannot stack the result .* object"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_large_batch_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(mapping, "MAX_BATCH", 64)
    assert_is_stack(vmap(branches)(XS), map(branches, XS))


def test_no_compile_makes_it_a_loop(calls):
    with npgrad.no_compile():
        assert_allclose(vmap(np.sin)(XS), np.sin(XS))
    assert len(calls) == len(XS)


def test_long_loops_share_the_cores():
    def f(p):
        level = 0.0
        for t in range(20_000):
            level += p[0] * math.sin(t) if level < p[1] else -0.1 * p[2] ** 2
        return level

    assert_is_stack(vmap(grad(f))(XS[:9]), map(grad(f), XS[:9]))


def on_device(device, name, calls):
    loss, xs = loss_of(BATCHED[name]), npgrad.asarray(XS[:50], device=device)
    compiled = jit(vmap(grad(loss)))
    for found in vmap(grad(loss))(xs), compiled(xs), compiled(xs):
        assert found.device == device
        assert_is_stack(on_host(found), map(grad(loss), XS[:50]))
    assert len(calls) < 20


@pytest.mark.parametrize("name", ["arrays", "branches", "jacobian inside"])
def test_on_the_stand_in(name, calls):
    on_device(standin.NAME, name, calls)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["arrays", "branches", "jacobian inside"])
def test_on_a_gpu(name, calls):
    on_device("cuda:0", name, calls)


def test_pickling():
    assert_allclose(pickle.loads(pickle.dumps(vmap(np.dot, (0, None))))(XS, W), XS @ W)


def test_a_write_shows_in_every_alias():
    def f(a, b):
        a[0] = 100.0
        return b[0]

    rows = np.zeros((4, 3))
    assert vmap(f)(rows, rows).tolist() == [100] * 4


def test_a_write_before_an_error_is_kept():
    def f(row):
        row[0] = 1
        raise KeyError

    rows = np.zeros((2, 2))
    with pytest.raises(KeyError):
        vmap(f)(rows)
    assert rows.tolist() == [[1, 0], [0, 0]]


def test_a_change_under_another_name_warns():
    rows = np.zeros((4, 3))

    def f(row):
        rows[:] += 1
        return row.sum()

    with pytest.warns(RuntimeWarning, match="under another name"):
        vmap(f)(rows)


def test_numpy_warns_as_in_a_loop():
    xs = np.array([1.0, 2.0, -1.0])
    with pytest.warns(RuntimeWarning, match="invalid value"):
        vmap(np.log)(xs)

    def quiet(x):
        with np.errstate(invalid="ignore"):
            return np.log(x)

    with warnings.catch_warnings(action="error"):
        assert np.isnan(vmap(quiet)(xs)[2])


def test_what_takes_no_traced_values_runs_in_a_loop():
    rolled = vmap(lambda row: pd.Series(row).rolling(2).mean().iloc[-1])(XS[:4])
    assert_allclose(rolled, XS[:4, 1:].mean(axis=1))
    days = np.datetime64("1970-01-02") + np.arange(3)
    assert vmap(lambda day: day.astype(int))(days).tolist() == [1, 2, 3]
    assert vmap(len)(np.array(["a", "bcd"])).tolist() == [1, 3]


def test_a_mask_is_not_dropped_from_a_result():
    with pytest.raises(TypeError, match="MaskedArray"):
        vmap(lambda x: np.ma.masked_less(x, 0))(XS[:4])


def test_every_event_of_an_observer_is_watched_for_effects():
    not_events = {"reach", "is_outside", "make_text", "reads_text", "run_primitive", "finish"}
    methods = {name for name, x in vars(Observer).items() if callable(x) and name[0] != "_"}
    assert methods - not_events == set(_EVENTS)

"""Models that call a solver for each data point, and so share the trace of its callback."""

import math
import operator
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.integrate import dblquad, odeint, quad
from scipy.optimize import brentq, fsolve, newton, root

import npgrad
from npgrad.solver_support import reuse

ZS = np.linspace(0.5, 2.0, 12)
P = np.array([0.7, 1.3])
OFFSET = 0.0


def in_the_limit(p):
    return [quad(lambda x: 1 / np.sqrt(p[0] * x**3 + p[1]), 0, z)[0] for z in ZS]


def in_the_closure(p):
    return [quad(lambda x: np.exp(-p[0] * x * z) + p[1], 0, 1)[0] for z in ZS]  # noqa: B023


def as_a_default(p):
    return [quad(lambda x, z=z: math.sin(p[0] * x + z * p[1]), 0, 1)[0] for z in ZS.tolist()]


def in_the_arguments(p):
    def f(x, a, pair):
        return a * np.cos(pair[0] * x) + pair[1] * x

    return [quad(f, 0, 1, args=(p[0] * z, (p[1], z)))[0] for z in ZS]


def in_an_inner_function(p):
    def at(z):
        def rate(x):
            return p[0] * z + x

        return quad(lambda x: np.log(rate(x)) * p[1], 0, 1)[0]

    return list(map(at, ZS))


def by_an_index(p):
    rates = ZS * p[0]
    return [quad(lambda x, i: np.exp(-rates[i] * x) * p[1], 0, 1, i)[0] for i in range(len(ZS))]


def by_an_index_in_a_list(p):
    rates = list(ZS * p[0])
    return [quad(lambda x, i: np.exp(-rates[i] * x) * p[1], 0, 1, i)[0] for i in range(len(ZS))]


def as_an_exponent(p):
    return [quad(lambda x, n: p[0] * x**n + p[1], 0, 1, n)[0] for n in range(1, 9)]


def with_work_on_the_argument(p):
    def f(x, row):
        weights = np.zeros(2)
        weights[0] = np.sqrt(row @ row) * p[0]
        weights[1] = np.sin(x * p[1])
        return weights @ np.broadcast_to(row.mean(), 2)

    return [quad(f, 0, 1, (z * ZS,))[0] for z in [*ZS, 0, 1]]


ROWS = [np.array([z, 1.0]) for z in ZS]
IDS = {id(ROWS[7]): 5.0}
TABLE = np.stack(ROWS)


def by_identity(p):
    def f(x, row):
        return p[0] * x * row[0] * (3 if row is ROWS[7] else p[1])

    return [quad(f, 0, 1, (row,))[0] for row in ROWS]


def by_the_identity_of_a_number(p):
    def f(x, z):
        return p[0] * x * (3 if z is np.nan else p[1] * z)

    return [quad(f, 0, 1, z)[0] for z in [*ZS.tolist(), np.nan]]


def by_id(p):
    return [quad(lambda x, r: p[0] * x * IDS.get(id(r), p[1]), 0, 1, (r,))[0] for r in ROWS]


def by_the_base(p):
    return [quad(lambda x, r: p[0] * x * (r.base is None) + p[1], 0, 1, (r,))[0] for r in TABLE]


def by_other_tests_of_identity(p):
    def term(test, items):
        return np.sum([quad(lambda x, r: p[0] * x * test(r) + p[1], 0, 1, (r,))[0] for r in items])

    return [
        term(lambda r: np.shares_memory(r[:1], ROWS[7]), ROWS),
        term(lambda r: operator.is_(r, ROWS[7]), ROWS),
        term(lambda r: r.flags.owndata, TABLE),
        term(lambda r: r[:1].base.size, TABLE),
        term(lambda z: z in (np.nan,), [1.0, 2.0, 3.0, np.nan]),
    ]


def with_a_primitive_that_reads_an_object(p):
    model, found = SimpleNamespace(), []
    scaled = npgrad.primitive(lambda a: a * model.factor)
    scaled.defvjp(lambda g, out, a: g * out / a)
    for model.factor in ZS:
        found.append(quad(lambda x: scaled(p)[0] * x + p[1], 0, 1)[0])
    return found


def with_a_nan_that_is_not_used(p):
    def extra(x, z):
        with np.errstate(invalid="ignore"):
            return np.where(z > 0, x * np.sqrt(z * p[0]), 0.0)

    def f(x, z):
        return x**3 + 5 * x - extra(x, z) - p[1]

    roots = [brentq(f, -3, 3, (z,)) for z in [*ZS, -ZS[0]]]
    return [
        *roots,
        quad(f, 0, 1, -1)[0],
        odeint(lambda y, t: -f(y, -1), 1, [0, 1], rtol=1e-11)[1, 0],
    ]


def with_a_variable_of_two_functions(p):
    def at(z):
        def scale(factor):
            nonlocal z
            z = z * factor

        def f(x):
            scale(2)
            y = np.sin(p[0] * x * z) * p[1]
            scale(0.5)
            return y

        return quad(f, 0, 1)[0]

    return list(map(at, ZS.tolist()))


def with_a_variable_that_is_set_indirectly(p):
    def scale(factor):
        nonlocal z
        z = z * factor

    def f(x):
        tools.scale(2)
        y = np.sin(p[0] * x * z) * p[1]
        tools.scale(0.5)
        return y

    tools, found = SimpleNamespace(scale=scale), []
    for each in ZS.tolist():
        z = each
        found.append(quad(f, 0, 1)[0])
    return found


def with_a_branch(p):
    def f(x, z):
        return (p[0] * x if z < 1 else p[1] ** z) + (x > 0.5) * z

    return [quad(f, 0, 1, z, points=[0.5])[0] for z in ZS]


def with_a_changing_attribute(p):
    model, found = SimpleNamespace(), []
    for i, z in enumerate(ZS):
        if i % 5 == 0:
            model.rate = p[0] * z
        found.append(quad(lambda x: np.sin(model.rate * x) * p[1], 0, 1)[0])
    return found


def with_a_changing_array(p):
    plain, tracked, buffer, found = np.ones(2), p * 1, np.ones(2), []
    for i, z in enumerate(ZS):
        [plain, tracked, buffer][i // 2 % 3][0] = [z, p[1] * z, p[0] * z][i // 2 % 3]
        found.append(quad(lambda x: np.sin(plain[0] * x + tracked[0]) * buffer[0], 0, 1)[0])
    return found


def with_a_changing_global(p):
    global OFFSET
    found = []
    for i in range(12):
        OFFSET = float(i // 4)
        found.append(quad(lambda x: np.sin(p[0] * x + OFFSET * p[1]), 0, 1)[0])  # noqa: B023
    return found


def with_an_argument_that_is_overwritten(p):
    found = []
    for z in ZS:
        both = p * z
        found.append(quad(lambda x, both: np.cos(both[0] * x) * both[1], 0, 1, (both,))[0])
        both[:] = 0
    return found


def with_mixed_arguments(p):
    rates = [p[0], 2.0, 3, np.float32(1.5), p[1], np.array(0.5), p[0], True]
    return [quad(lambda x, k: np.cos(k * x) * p[1], 0, 1, (k,))[0] for k in rates]


def with_code_that_has_no_rule(p):
    return [quad(lambda x, z: p[0] * x * len(repr(z)) + p[1], 0, 1, z)[0] for z in ZS.tolist()]


def with_a_partial(p):
    return [quad(partial(lambda z, x: np.cos(p[0] * z * x) * p[1], z), 0, 1)[0] for z in ZS]


def with_checkpoints(p):
    return [npgrad.checkpoint(lambda p: np.sum(np.array(in_the_closure(p))))(p * z) for z in ZS[:2]]


def in_two_dimensions(p):
    return [dblquad(lambda y, x: np.exp(-p[0] * x * y), 0, 1, 0, lambda x: p[1] * x)[0]]


def by_odeint(p):
    def rates(y, t, k):
        return [-k * y[0], k * y[0] - p[1] * y[1] ** 2]

    return [odeint(rates, [1, 0], [0, 1], (p[0] * z,), rtol=1e-11, atol=1e-11)[1, 1] for z in ZS]


def by_brentq(p):
    return [brentq(lambda x, z: p[0] * x + np.exp(p[1] * x) - 3 * z, -5, 5, (z,)) for z in ZS]


def by_brentq_with_a_branch(p):
    def f(x, z):
        return (p[0] * x if x < 1 else p[0] + p[1] * (x * x - 1)) - z / 2

    return [brentq(f, 0, 5, (z,)) for z in ZS]


def by_newton(p):
    return [newton(lambda x, z: x**3 + p[0] * x - z * p[1], 1.0, args=(z,)) for z in ZS]


def by_newton_with_a_derivative(p):
    def f(x, z):
        return x**3 + p[0] * x - z * p[1]

    return [newton(f, 1.0, lambda x, z: 3 * x**2 + p[0], (z,)) for z in ZS]


def by_newton_on_a_matrix(p):
    def f(x, z):
        return x**3 + p[0] * x - z * p[1] * np.array([[1, 2], [3, 4]])

    return [newton(f, np.ones((2, 2)), args=(z,), tol=1e-12)[0, 1] for z in ZS]


def by_newton_with_a_derivative_that_has_effects(p):
    def at(z):
        def slope(x):
            state.offset = 1.0
            return 3 * x**2 + 0.7

        state.offset = 0.0
        return newton(lambda x: x**3 + p[0] * x - z * p[1] - state.offset, 1.0, slope, tol=1e-13)

    state = SimpleNamespace()
    return list(map(at, ZS))


def pair(x, z, p):
    return [x[0] ** 3 + p[0] * x[1] - z, x[1] - p[1] * x[0]]


def by_fsolve(p):
    return [fsolve(pair, [1, 1], (z, p), xtol=1e-11) @ [1, 2] for z in ZS]


def by_root(p):
    return [root(pair, [1.0, 1], (z, p), tol=1e-11).x[0] for z in ZS]


SHARING = [
    in_the_limit, in_the_closure, as_a_default, in_the_arguments, in_an_inner_function,
    by_odeint, by_brentq, by_brentq_with_a_branch, by_newton, by_fsolve, by_root,
    as_an_exponent, with_work_on_the_argument, by_newton_on_a_matrix, by_newton_with_a_derivative,
]  # fmt: skip
OTHERS = [
    by_an_index, by_an_index_in_a_list, with_a_branch, with_a_changing_attribute,
    with_a_changing_array, by_identity, by_the_identity_of_a_number, by_id, by_the_base,
    with_a_variable_of_two_functions, with_a_variable_that_is_set_indirectly,
    by_newton_with_a_derivative_that_has_effects, by_other_tests_of_identity,
    with_a_primitive_that_reads_an_object, with_a_nan_that_is_not_used,
    with_a_changing_global, with_an_argument_that_is_overwritten, with_mixed_arguments,
    with_code_that_has_no_rule, with_a_partial, with_checkpoints, in_two_dimensions,
]  # fmt: skip


def differences(f, p, h=1e-5):
    return np.stack([(f(p + d) - f(p - d)) / (2 * h) for d in h * np.eye(len(p))], axis=-1)


@pytest.mark.parametrize("model", SHARING + OTHERS)
def test_values_and_derivatives(model):
    def f(p):
        return np.array(model(p))

    want = differences(f, P)
    np.testing.assert_allclose(npgrad.jacobian(f)(P), want, rtol=1e-5, atol=1e-7)
    value, pull = npgrad.vjp(f, P)
    np.testing.assert_array_equal(value, f(P))
    np.testing.assert_allclose(pull(np.ones(len(want)))[0], want.sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("model", [in_the_arguments, by_odeint, by_brentq, by_fsolve])
def test_other_transforms(model):
    def f(p):
        return np.sum(np.array(model(p)) ** 2)

    gradient, compiled = npgrad.grad(f), npgrad.jit(npgrad.grad(f), strict=True)
    np.testing.assert_allclose(npgrad.hessian(f)(P), differences(gradient, P), rtol=1e-5)
    assert npgrad.jvp(f, (P,), (P,))[1] == pytest.approx(gradient(P) @ P)
    for p in P, 1.01 * P:
        np.testing.assert_allclose(compiled(p), gradient(p), rtol=1e-7)


@pytest.mark.parametrize("model", SHARING)
def test_a_few_traces_serve_all_solves(model, monkeypatch):
    traces, trace = [], reuse.trace_branch
    monkeypatch.setattr(reuse, "trace_branch", lambda *a, **k: traces.append(1) or trace(*a, **k))
    npgrad.jacobian(lambda p: np.array(model(p)))(P)
    assert 0 < len(traces) <= 4


@pytest.mark.parametrize("first", [0, 1, 7])
def test_a_late_assignment_to_the_closure_is_kept(first):
    def total(p):
        found = 0.0
        for i, z in enumerate(ZS):
            seen = -z

            def f(x, i=i):
                nonlocal seen
                if i >= first:
                    seen = 1.0
                return p[0] * x

            found = found + quad(f, 0, 1)[0] * seen
        return found

    assert npgrad.grad(total)(P)[0] == pytest.approx(total(P) / P[0])


def test_work_on_an_argument_stays_out_of_the_body(monkeypatch):
    outcomes, trace = [], reuse.trace_branch
    monkeypatch.setattr(
        reuse, "trace_branch", lambda *a, **k: outcomes.append(trace(*a, **k)) or outcomes[-1]
    )
    npgrad.grad(lambda p: sum(with_work_on_the_argument(p)))(P)
    assert outcomes[-1].prologue.graph.equations
    assert outcomes[-1].branch.body is outcomes[0].branch.body


def test_a_tie_warns_although_an_earlier_solve_had_a_harmless_one():
    def f(x, k):
        return x if k == 0 else np.expm1(k * x) / k

    def total(p):
        return sum(quad(f, 0, 1, (k,))[0] for k in (p * 1, p * 2, p * 0, p - 1))

    with pytest.warns(npgrad.GradientWarning, match="equal"):
        npgrad.grad(total)(1.0)


def without_a_gradient(x):
    with npgrad.no_grad():
        return 1 * x


@pytest.mark.parametrize("hide", [lambda x: x.detach(), without_a_gradient])
@pytest.mark.parametrize("hides_the_point", [False, True])
@pytest.mark.parametrize(
    "solve",
    [
        lambda f: quad(f, 0, 1)[0],
        lambda f: odeint(lambda y, t: f(t), 0.0, [0, 1])[1, 0],
        lambda f: brentq(lambda x: 2 * x - f(1 + 0 * x), -9, 9),
    ],
)
def test_backward_does_not_follow_what_a_callback_has_detached(solve, hides_the_point, hide):
    def total(w):
        def term(z):
            return solve(lambda x: w * (hide(z * w * x) if hides_the_point else hide(z * w) * x))

        return sum(map(term, ZS[:7].tolist()))

    w = npgrad.asarray(1.0, requires_grad=True)
    npgrad.differentiable(total)(w).backward()
    assert float(w.grad) == pytest.approx(ZS[:7].sum() / 2, rel=1e-6)


def test_a_root_on_a_jump_warns_after_many_regular_ones():
    def total(p):
        return sum(brentq(lambda x, z: x + (x > 1) - z * p[0], -5, 5, (z,)) for z in ZS)

    with pytest.warns(npgrad.GradientWarning, match="jump"):
        npgrad.grad(total)(P)


def test_equations_that_are_singular_but_for_rounding_warn():
    def first(p):
        def equations(x):
            gap = 0.1 * x[0] + 0.7 * x[1] - p[0]
            return [gap * 0.3, np.sinh(gap) * 1.7 / 3]

        return root(equations, [1.0, 1.0], method="lm").x[0]

    with pytest.warns(npgrad.GradientWarning) as caught:
        npgrad.grad(first)(P)
    assert "singular" in str(caught[0].message)

"""Optima with bounds and constraints, against closed forms and differences of tight solves."""

import numpy as np
import pytest
from scipy import optimize, sparse, special
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, linprog, minimize

import npgrad
from npgrad import GradientWarning, NonDifferentiableError, grad, jacobian

METHODS = ["SLSQP", "trust-constr", "COBYLA", "COBYQA"]
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
pytestmark = pytest.mark.filterwarnings("ignore:delta_grad == 0", "ignore:Singular Jacobian")


def close(got, want, tol=1e-7):
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol * (np.max(np.abs(want)) or 1))


def differences(f, p, step=1e-5):
    return np.stack([(f(p + d) - f(p - d)) / (2 * step) for d in step * np.eye(len(p))], axis=-1)


def agrees(f, p, want, tol=1e-7):
    """Check that the value is SciPy's, and that both modes give the Jacobian ``want``."""
    p = np.asarray(p, float)
    direction = np.cos(np.arange(1.0, 1 + len(p)))
    value, slope = npgrad.jvp(f, (p,), (direction,))
    assert np.array_equal(value, f(p))
    close(slope, np.asarray(want) @ direction, tol)
    close(jacobian(f)(p), want, tol)


def warns(f, p, reason):
    p = np.asarray(p, float)
    with pytest.warns(GradientWarning, match=reason):
        grad(f)(p)
    with pytest.warns(GradientWarning, match=reason):
        npgrad.jvp(f, (p,), (np.cos(np.arange(1.0, 1 + len(p))),))


def distance(x, p):
    return np.sum((x - p) ** 2)


def chain(x, p):
    return (x[0] - p) ** 2 + (x[1] - x[0] * p) ** 2 + (x[2] + x[1]) ** 2


def both(result):
    return np.append(result.x, result.fun)


@pytest.mark.parametrize("method", [*METHODS, "L-BFGS-B", "TNC", "Nelder-Mead", "Powell"])
def test_bounds_with_every_method(method):
    def f(p):
        bounds = [(None, p[1]), (-9, None), (None, None)]
        return both(minimize(chain, [0.99, 2, -2], p[0], method, bounds=bounds))

    agrees(f, [2, 1], [[0, 1], [1, 2], [-1, -2], [2, -2]])


def buffered(p, dtype=float):
    table = np.full((3, 2), None, dtype)
    table[0, 0], table[2, 1] = p[0], p[1]
    table[1], table[0, 1], table[2, 0] = (0, 1), 1, 0
    return table


@pytest.mark.parametrize(
    "bounds",
    [
        lambda p: Bounds(p[0], p[1]),
        lambda p: Bounds([p[0], -np.inf, 0], np.full(3, p[1])),
        lambda p: zip([p[0]] * 3, [None, None, p[1]], strict=True),
        lambda p: [(p[:1], p[1:])] * 3,
        lambda p: [p] * 3,
        lambda p: buffered(p, object),
        lambda p: [(p[0], p[0]), (0, 1), (p[1], p[1])],
        buffered,
        lambda p: Bounds(*buffered(p).T),
    ],
)
def test_ways_to_give_bounds(bounds):
    def f(p):
        return minimize(distance, np.full(3, 0.5), np.array([-1, 0.6, 2]), bounds=bounds(p)).x

    agrees(f, [0.1, 0.9], [[1, 0], [0, 0], [0, 1]])


@pytest.mark.parametrize("method", METHODS)
def test_a_linear_objective_on_a_ball(method):
    def f(p):
        ball = NonlinearConstraint(lambda x: x @ x, 0.1, p[2] ** 2)
        return both(minimize(lambda x: p[:2] @ x, [-0.5, -0.5], method=method, constraints=ball))

    def closed_form(p):
        norm = np.linalg.norm(p[:2])
        return np.append(-p[:2] * p[2] / norm, -p[2] * norm)

    p = np.array([1.0, 2, 1.5])
    agrees(f, p, jacobian(closed_form)(p))
    close(jacobian(jacobian(f))(p), jacobian(jacobian(closed_form))(p))


def row(p):
    a = np.ones((1, 2))
    a[0, 0] = p[0]
    return a


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
@pytest.mark.parametrize(
    "constraints",
    [
        lambda p: {"type": "eq", "fun": lambda x: p[0] * x[0] + x[1] - p[1]},
        lambda p: {
            "type": "INEQ",
            "fun": lambda x, a, b: a @ x - b,
            "jac": lambda x, a, b: a,
            "args": [row(p), p[1]],
        },
        lambda p: LinearConstraint([p[0], 1], p[1], p[1]),
        lambda p: [LinearConstraint([[-p[0], -1], [1, 0]], -9, [-p[1], 9])],
        lambda p: LinearConstraint(sparse.csr_array(row(p)), p[1]),
        lambda p: NonlinearConstraint(
            lambda x: [x[1], *row(p) @ x], [-9, p[1]], 9, lambda x: np.vstack([[0, 1], row(p)])
        ),
        lambda p: NonlinearConstraint(
            lambda x: row(p) @ x, p[1], np.inf, lambda x: sparse.csr_array(row(p))
        ),
        lambda p: ({"type": "ineq", "fun": lambda x, k=k: k * (row(p) @ x - p[1])} for k in (1, 3)),
    ],
)
def test_ways_to_give_constraints(constraints, method):
    def f(p):
        return minimize(distance, [1.0, 1], 0.0, method, constraints=constraints(p)).x

    p = np.array([2.0, 1.0])
    agrees(f, p, jacobian(lambda p: row(p)[0] * p[1] / (1 + p[0] ** 2))(p))


@pytest.mark.filterwarnings("ignore:Method .* cannot handle")
@pytest.mark.parametrize(("method", "slope"), [("BFGS", [1, 0]), ("L-BFGS-B", [0, 1])])
def test_what_a_method_ignores_has_no_effect(method, slope):
    def f(p):
        limit = {"type": "eq", "fun": lambda x: x - p[1] / 2}
        return minimize(distance, [0.0], p[0], method, bounds=[(0, p[1])], constraints=limit).x[0]

    agrees(f, [2, 1], slope)


def test_a_start_at_the_minimum():
    agrees(lambda p: minimize(distance, [1.0, 2], p).x, [1, 2], np.eye(2))


def test_third_derivative():
    def f(p):
        curve = {"type": "ineq", "fun": lambda x: p - x[0] ** 3}
        return minimize(distance, [1.0, 1], 5.0, constraints=curve, bounds=[(0, 9), (0, p)]).x[0]

    close(grad(grad(grad(f)))(8.0), 10 / 27 / 256)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
@pytest.mark.parametrize("lowest", [0, 1e-12])
def test_maximum_entropy(method, lowest):
    faces = np.arange(6.0)

    def f(p):
        moments = LinearConstraint([np.ones(6), faces], [1, p[0]], [1, p[0]])
        options = {"bounds": [(lowest, 1)] * 6, "constraints": moments, "method": method}
        return minimize(lambda q: -special.entr(abs(q)).sum(), np.full(6, 1 / 6), **options).x

    def closed_form(p):
        rate = optimize.brentq(lambda k: special.softmax(k * faces) @ faces - p[0], -9, 9)
        return special.softmax(rate * faces)

    p = np.array([0.1])
    close(jacobian(f)(p) / jacobian(closed_form)(p), np.ones((6, 1)), 1e-6)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr"])
def test_a_tiny_unknown_beside_the_pole_of_a_logarithm(method):
    def f(p):
        options = {"bounds": [(1e-15, 1)] * 2, "method": method}
        return minimize(lambda q: np.sum(q - p * np.log(q)), [0.5, 0.5], **options).x

    agrees(f, [0.3, 1e-6], np.eye(2))


def portfolio(returns, method="SLSQP", unit=1.0):
    factors = np.random.default_rng(1).normal(size=(6, 6))
    risk = factors @ factors.T / 20

    def cost(w):
        return w @ risk @ w / unit**2 - returns @ w / unit

    options = {"bounds": [(0, unit)] * 6, "constraints": LinearConstraint(np.ones(6), unit, unit)}
    slope = lambda w: 2 * risk @ w / unit**2 - returns / unit  # noqa: E731
    return minimize(cost, np.full(6, unit / 6), (), method, slope, tol=1e-14, **options).x / unit


@pytest.mark.parametrize("unit", [1e-2, 1, 1e3])
def test_a_portfolio_in_any_unit(unit):
    returns = np.array([0.5, 0.1, 0.4, -0.3, 0.6, 0.0])
    assert 0 < np.sum(portfolio(returns) < 1e-9) < 4
    agrees(lambda r: portfolio(r, unit=unit), returns, differences(portfolio, returns, 1e-2), 1e-4)


def test_a_vertex_with_more_constraints_than_unknowns_stays():
    agrees(portfolio, [9, 0, 0, 0, 0, 0], np.zeros((6, 6)))


def test_model_predictive_control():
    def control(state, weight):
        def cost(inputs):
            x, total = state, 0.0
            for u in inputs:
                x = np.array([x[0] + 0.5 * x[1], x[1] + 0.5 * u])
                total = total + x @ x + weight * u**2
            return total

        return minimize(cost, np.zeros(4), method="SLSQP", bounds=[(-1, 1)] * 4, tol=1e-14).x[0]

    def f(p):
        x = p[:2]
        for _ in range(3):
            x = np.array([x[0] + 0.5 * x[1], x[1] + 0.5 * control(x, p[2])])
        return x

    p = np.array([2.0, 0.3, 0.1])
    agrees(f, p, differences(f, p, 1e-3), 1e-3)


def test_a_minimum_inside_a_minimum():
    def f(p):
        def inner(y):
            return minimize(chain, [0.5, 1.5, -1], y, bounds=[(0, 1), (-9, 9), (-9, 9)]).x[1]

        return optimize.minimize_scalar(lambda y: (inner(y) - p) ** 2, bounds=(1.5, 4)).x

    close(grad(f)(2.5), 1)


def test_only_the_derivative_from_inside_a_bound_counts():
    def f(p):
        def cost(x):
            return distance(x, p) + abs(x[0]) + abs(x[1]) + np.sqrt(x[2])

        return both(minimize(cost, [1.0, 1, 0], bounds=[(0, None)] * 3))

    agrees(f, [2, 0.2, 0.1], [*np.diag([1, 0, 0]), [1, 0.4, 0.2]])


def test_many_separate_unknowns():
    p = np.linspace(-1, 2, 20_000)

    def f(p):
        options = {"jac": lambda x, p: 2 * (x - p), "bounds": Bounds(0, 1)}
        return minimize(distance, np.full(len(p), 0.5), p, **options).x.sum()

    close(grad(f)(p), 1.0 * ((p > 0) & (p < 1)))


@pytest.mark.parametrize("unit", [1e-7, 1, 1e5])
@pytest.mark.parametrize(
    ("centre", "slopes"), [(3, [0, 0, 1]), (-1, [0, 1, 0]), (0.9999, [1, 0, 0])]
)
def test_a_scalar_minimum_on_or_near_a_bound(unit, centre, slopes):
    def f(p):
        return optimize.minimize_scalar(lambda x: np.cosh((x - p[0]) / unit), bounds=p[1:]).x

    agrees(f, np.array([centre, 0.2, 1]) * unit, slopes)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr"])
def test_a_zero_multiplier_concerns_only_the_unknowns_that_it_affects(method):
    def f(p):
        return minimize(distance, [0.5, 0.5], p, method, bounds=[(0, 1)] * 2, tol=1e-10)

    warns(lambda p: f(p).x[0], [1, 0.3], "multiplier is zero")
    agrees(lambda p: f(p).x[1] + f(p).fun, [1, 0.3], [0, 1])
    agrees(lambda p: f(np.append(0.0, p)).x, [0.3], [[0], [1]])
    with pytest.warns(GradientWarning, match="multiplier is zero"):
        grad(grad(lambda p: f(np.append(p, 0.3)).fun))(1.0)


def test_a_degeneracy_that_shows_only_in_the_second_derivative():
    def f(p):
        return minimize(distance, [0.5], -(p**2), bounds=[(0, 1)]).x[0]

    assert grad(f)(0.0) == 0
    with pytest.warns(GradientWarning, match="multiplier is zero"):
        grad(grad(f))(0.0)


def test_dependent_constraints_warn_if_they_move_apart():
    def f(p):
        both_limits = LinearConstraint([[1, 1], [2, 2]], [p[0], 2 * p[1]])
        return minimize(distance, [1.0, 1], 0.0, constraints=both_limits)

    warns(lambda p: f(p).fun, [1, 1], "dependent")
    agrees(lambda p: f([p[0] * 0.1 * 3, p[0] * 0.3]).x, [2], [[0.15], [0.15]])


@pytest.mark.parametrize("bounds", [[(0, 9)] * 3, None])
def test_a_minimum_that_is_not_unique(bounds):
    def f(p):
        def cost(x):
            return (x[0] * x[1] - p[0]) ** 2 + (x[2] - p[0]) ** 2 + p[0] ** 2

        return minimize(cost, [0.5, 0.7, 0.2], bounds=bounds)

    warns(lambda p: f(p).x[0], [2], "not unique")
    agrees(lambda p: f(p).x[2] + f(p).fun, [2], [5])


def test_a_linear_objective_with_a_tie():
    def tied(p):
        total = LinearConstraint([1, 1], 1, 1)
        return minimize(lambda x: p @ x, [0.5, 0.5], bounds=[(0, 1)] * 2, constraints=total).fun

    warns(tied, [1, 1], "not unique")


def test_a_solver_that_fails_warns():
    def f(p, **options):
        return minimize(chain, [0.0, 0, 0], p[0], bounds=[(0, 1), (0, 9), (-9, 9)], **options).x[1]

    warns(lambda p: f(p, options={"maxiter": 1}), [2], "did not converge")
    warns(lambda p: f(p, constraints=LinearConstraint([1, 0, 0], 2)), [2], "did not converge")
    kink = lambda p: minimize(lambda x: abs(x[0] - p[0]) + x[0] ** 2 / 9, [0.0], bounds=[(0, 1)])  # noqa: E731
    warns(lambda p: kink(p).x[0], [0.4], "unreliable")


@pytest.mark.parametrize(
    ("method", "field"),
    [
        ("SLSQP", lambda result: result.jac),
        ("SLSQP", lambda result: result.get("multipliers", result.jac)),
        ("L-BFGS-B", lambda result: result.hess_inv.todense()),
        ("trust-constr", lambda result: result.v[0]),
        ("trust-constr", lambda result: result.constr[0]),
        ("trust-constr", lambda result: result.jac[0] @ np.ones(2)),
    ],
)
def test_by_products_are_refused(method, field):
    def f(p):
        limit = () if method == "L-BFGS-B" else LinearConstraint(sparse.csr_array([[p, 1]]), 3)
        options = {"bounds": [(0, 9)] * 2, "constraints": limit}
        return np.sum(field(minimize(distance, [2.0, 2], p, method, **options)))

    with pytest.raises(NonDifferentiableError, match="has no derivative"):
        grad(f)(0.5)


TIMES = np.linspace(0, 2, 7)
SEEN = 2 * np.exp(-0.8 * TIMES) + np.array([0.02, -0.05, 0.9, 0.03, -0.04, -0.6, 0.01])


def decay(t, a, k):
    return a * np.exp(-k * t)


def decay_slopes(t, a, k):
    return np.stack([decay(t, 1, k), -t * decay(t, a, k)], axis=1)


def own_loss(z):
    rho = np.empty((3, len(z)))
    rho[:] = 3 * (1 + z) ** (1 / 3) - 3, (1 + z) ** (-2 / 3), -2 / 3 * (1 + z) ** (-5 / 3)
    return rho


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan", own_loss])
@pytest.mark.parametrize("method", ["trf", "dogbox"])
def test_robust_fits_with_a_bound(loss, method):
    def f(p, **options):
        found = optimize.least_squares(
            lambda x: decay(TIMES, *x) - SEEN * p[0],
            [1.5, 0.7],
            lambda x: decay_slopes(TIMES, *x),
            (0, [p[1], np.inf]),
            method,
            loss=loss,
            f_scale=p[2],
            **options,
        )
        return np.concatenate([found.x, found.fun, [found.cost]])

    p = np.array([1.0, 1.8, 0.2])
    agrees(f, p, differences(lambda p: f(p, **TIGHT), p, 1e-3), 1e-4)


@pytest.mark.parametrize("highest", [1.8, np.inf])
def test_curve_fit_with_a_loss_and_bounds(highest):
    def f(p):
        options = {"bounds": Bounds([-np.inf] * 2, [highest * p[1], np.inf]), "f_scale": p[2]}
        options |= {"jac": decay_slopes, "loss": own_loss, "method": "trf", **TIGHT}
        return optimize.curve_fit(decay, TIMES, SEEN * p[0], [1.5, 0.7], **options)[0]

    p = np.array([1.0, 1.0, 0.2])
    close(jacobian(f)(p), differences(f, p, 1e-3), 1e-4)


@pytest.mark.filterwarnings("ignore:Covariance of the parameters")
def test_a_fit_with_a_redundant_parameter():
    def f(p):
        return optimize.curve_fit(lambda t, a, b, k: decay(t, a * b, k), TIMES, SEEN + p)[0]

    def rate(p):
        return optimize.curve_fit(decay, TIMES, SEEN + p)[0][1]

    warns(lambda p: f(p)[0], [0.1], "not unique")
    agrees(lambda p: f(p)[2], [0.1], grad(rate)(np.array([0.1])))


def test_linear_fits_that_do_not_determine_their_unknowns():
    a = np.array([[0.3, 0.7, 0.7], [1.1, 0.2, 0.2], [0.4, 0.9, 0.9], [1.3, 0.1, 0.1]])
    warns(lambda b: optimize.lsq_linear(a, b).x[1], [1, 2, 3, 4], "not unique")
    warns(lambda b: optimize.least_squares(lambda x: a[0, :2] @ x - b, [1, 2]).x[0], [2], "unique")


def test_a_residual_at_the_huber_threshold():
    def f(y):
        return optimize.least_squares(lambda x: x - y, 0.0, loss="huber")

    warns(lambda y: f(y).x[0], [0, 1, 2], "Huber")
    agrees(lambda y: f(y).cost, [0, 1, 2], [-1, 0, 1])


@pytest.mark.parametrize(("kind", "method"), [(np.asarray, "bvls"), (sparse.csr_array, "trf")])
def test_linear_least_squares_with_bounds(kind, method):
    def f(p, closed_form=False):
        a, b = p[:6].reshape(3, 2), p[6:9]
        if closed_form:
            return np.append(a[:, 0] @ (b - a[:, 1] * p[9]) / (a[:, 0] @ a[:, 0]), p[9])
        return optimize.lsq_linear(kind(a), b, (p[9], 9), method).x

    p = np.array([2, 1, 1, 3, 0.5, 1, 3, -2, 0.5, 0.1])
    agrees(f, p, jacobian(f)(p, True))


@pytest.mark.parametrize("b", [[1, -2, 0.5], [0.1 * 3, -0.6, 0.5], [0.3, -0.2 * 3, 0.5]])
def test_a_multiplier_that_cancels_where_all_unknowns_are_zero(b):
    a = np.array([[2.0, 1], [1, 3], [0, 1]])
    warns(lambda b: optimize.lsq_linear(a, b, (0, 9), "bvls").x[0], b, "multiplier is zero")


def test_linear_least_squares_of_least_norm():
    a = np.array([[1.0, 2, 3], [0, 1, 1]])
    agrees(lambda b: optimize.lsq_linear(a, b, (-9, 9)).x, [1, 2], np.linalg.pinv(a))


def test_nonnegative_least_squares_in_mixed_units():
    a, units = np.array([[2.0, 1], [1, 3], [0, 1]]), np.array([1e-9, 1e8])
    agrees(lambda b: optimize.nnls(a * units, b)[0] * units, [3, 4, 2], np.linalg.pinv(a))


def everything(result):
    parts = [result.x, [result.fun], result.slack, result.con]
    for side in result.ineqlin, result.eqlin, result.lower, result.upper:
        parts += [side.marginals, np.minimum(side.residual, 99)]
    return np.concatenate(parts)


def diet(p, kind=np.asarray, method="highs"):
    bounds = [(0, p[19]), (p[20], None), (None, None), (0, None)]
    rows = kind(p[4:12].reshape(2, 4)), p[12:14], kind(p[None, 14:18]), p[18]
    return linprog(p[:4], *rows, bounds, method)


DIET = np.array([-3, 4, 1, 1.5, 1, 1, -2, -1, 1, 1, 1, 1, -1, 9, 1, 2, 0.5, 1, 4, 1.2, 0.3])


@pytest.mark.parametrize("method", ["highs", "highs-ds", "highs-ipm"])
@pytest.mark.parametrize("kind", [np.asarray, list, sparse.csr_array, sparse.lil_matrix])
def test_every_result_of_a_linear_program_in_all_its_data(kind, method):
    def f(p):
        return everything(diet(p, kind, method))

    agrees(f, DIET, differences(lambda p: everything(diet(p)), DIET))


def test_second_derivative_of_a_linear_program():
    slopes = jacobian(lambda p: everything(diet(p)))
    close(
        jacobian(slopes)(DIET)[..., :8], differences(lambda q: slopes(np.r_[q, DIET[8:]]), DIET[:8])
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_linear_program_by_an_older_method():
    agrees(
        lambda p: diet(p, method="interior-point").x, DIET, differences(lambda p: diet(p).x, DIET)
    )


@pytest.mark.parametrize("unit", [1e-4, 1e7])
def test_a_linear_program_in_mixed_units(unit):
    def f(b):
        return linprog([-1, -2 * unit], [[1, unit], [0, unit**2]], b * [1, unit]).x * [1, unit]

    agrees(f, [3, 1], [[1, -1], [0, 1]])


def transport(costs, supply, demand):
    m, n = costs.shape
    sums = [sparse.kron(sparse.eye(m), np.ones(n)), sparse.kron(np.ones(m), sparse.eye(n))]
    return linprog(costs.ravel(), A_eq=sparse.vstack(sums), b_eq=np.append(supply, demand))


def test_a_transport_problem_that_stays_balanced():
    rng = np.random.default_rng(0)
    costs, p = rng.uniform(size=(30, 40)), rng.uniform(1, 2, 70)

    def f(p):
        return transport(costs, p[:30] / p[:30].sum(), p[30:] / p[30:].sum())

    direction = rng.normal(size=70)
    want = differences(lambda t: both(f(p + t * direction)), np.zeros(1))[:, 0]
    close(npgrad.jvp(lambda p: both(f(p)), (p,), (direction,))[1], want, 1e-5)
    close(grad(lambda p: f(p).fun)(p) @ direction, want[-1], 1e-5)
    warns(lambda p: transport(costs[:2, :2], p[:2], p[2:]).fun, [1, 2, 1.5, 1.5], "dependent")
    warns(lambda p: f(p).eqlin.marginals[0], p, "marginals")


def test_an_assignment_is_degenerate_but_smooth_in_its_costs():
    costs = np.array([1.0, 2, 2, 2, 1, 2, 2, 2, 1])

    def f(c):
        return both(transport(c.reshape(3, 3), np.ones(3), np.ones(3)))

    agrees(f, costs, np.vstack([np.zeros((9, 9)), np.eye(3).ravel()]))


def test_limits_that_separate_at_a_vertex_warn_though_the_vertex_ignores_them():
    warns(lambda p: linprog([-1], bounds=(2, p[0])).fun, [2], "dependent")
    warns(lambda p: linprog([1], [[-1]], p).x[0], [0], "dependent")

    def f(p):
        limit = LinearConstraint([1], p[0])
        return minimize(distance, [2.0], 0.0, bounds=[(1, 3)], constraints=limit).fun

    warns(f, [1], "dependent")


def test_a_linear_program_with_a_tie():
    def f(p):
        return linprog(-p[:2], [[1, 1]], p[2:])

    warns(lambda p: f(p).fun, [1, 1, 2], "not unique")
    warns(lambda p: f(p[[0, 0, 1]]).x[0], [1, 2], "not unique")
    agrees(lambda p: f(p[[0, 0, 1]]).fun, [1, 2], [-2, -1])
    agrees(lambda p: linprog([1, 1], [[-1, -1]], p, bounds=(None, None)).fun, [2], [-1])


def test_linear_programs_without_a_derivative():
    with pytest.raises(NonDifferentiableError, match="integrality"):
        grad(lambda b: linprog([-1], [[1]], [b], integrality=1).fun)(2.5)
    assert grad(lambda b: b * linprog([1], [[1]], [b]).status)(-1.0) == 2
    assert grad(lambda c: c * linprog([c]).status)(-1.0) == 3

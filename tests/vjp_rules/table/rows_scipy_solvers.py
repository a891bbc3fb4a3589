import numpy as np
from scipy import integrate, optimize

import npgrad
from tests.vjp_rules.table.kit import DOUBLE, Case, given, positive, uniform, well_conditioned
from tests.vjp_rules.table.rows_python_numbers import captured

TIGHT = {"rtol": 1e-11, "atol": 1e-12}


def solved(func, *args, field=None, **kwargs):
    """Only capture sees a solver, and no trace can replay one."""

    def solve(*args, **kwargs):
        result = func(*args, **kwargs)
        return result if field is None else result[field]

    via = npgrad.differentiable(solve)
    return Case(func, *args, via=via, dtypes=DOUBLE, host_only=True, **kwargs)


def decay(t, y, k):
    return -k * y**2 + t


def cubic(x, p):
    return x**3 + p * x - 1


def coupled(x, p):
    return cubic(x, p) + 0.1 * x[::-1]


def bowl(x, p):
    return np.sum(x**4 / 4 + p * x**2 / 2 - x)


def contraction(x, p):
    return p * np.cos(x) / 3


def bell(x, p):
    return np.exp(-p * x**2)


def broyden(func):
    """These solvers pass no arguments on."""

    def solve(p):
        p = p.to_device("cpu") if hasattr(p, "to_device") else p
        return func(lambda x: contraction(x, p) - x, np.zeros(1), f_tol=1e-12, **options)

    options = {"alpha": 0.8} if "mixing" in func.__name__ else {}
    if func is optimize.anderson:
        options["M"] = 1
    via = npgrad.differentiable(solve)
    return Case(func, uniform(0.5, 1), via=via, dtypes=DOUBLE, host_only=True, orders=1)


def misfit(x, p):
    return bell(TIMES, x[0]) - bell(TIMES, p**2)


def line(x, a, b):
    return a * x + b


def line_slopes(x, a, b):
    return np.vander(x, 2)


FINE = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-15}
TIMES = np.array([0.0, 0.1, 0.3])
BRACKETED = optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.toms748
FULL = {"full_output": True, "field": 1, "orders": 1}
SIDES = [(0, 2)]
LARGE_SCALE = (
    optimize.anderson, optimize.broyden1, optimize.broyden2, optimize.diagbroyden,
    optimize.excitingmixing, optimize.linearmixing, optimize.newton_krylov,
)  # fmt: skip

ROWS = [
    solved(
        integrate.solve_ivp, decay, (0, 0.3), positive(2), "DOP853", TIMES, args=(positive(),),
        field="y", orders=1, **TIGHT,
    ),
    solved(
        integrate.odeint, decay, positive(2), TIMES, (positive(),), tfirst=True, orders=1, **TIGHT
    ),
    solved(integrate.quad, bell, uniform(-1, 0), positive(), (positive(),), field=0, orders=1),
    *[solved(f, cubic, 0, 2, (positive(),), xtol=1e-14) for f in BRACKETED],
    solved(optimize.newton, cubic, np.ones(3), args=(positive(3),), tol=1e-13),
    solved(optimize.fixed_point, contraction, 0.5, (positive(),), xtol=1e-13),
    solved(optimize.fsolve, coupled, np.ones(2), (positive(2),), xtol=1e-12),
    solved(optimize.root, coupled, np.ones(2), (positive(2),), "lm", tol=1e-14, field="x"),
    solved(optimize.minimize, bowl, np.ones(2), (positive(2),), jac=cubic, tol=1e-11, field="fun"),
    solved(optimize.minimize_scalar, bowl, args=(positive(),), tol=1e-12, field="fun", orders=1),
    solved(integrate.nquad, bell, [(0, 1)], (positive(),), field=0, orders=1, compiles=False),
    *map(broyden, LARGE_SCALE),
    *[
        solved(f, bowl, np.ones(1), args=(positive(),), xtol=1e-9, ftol=1e-15, disp=0, **FULL)
        for f in (optimize.fmin, optimize.fmin_powell)
    ],
    *[
        solved(f, bowl, np.zeros(1), cubic, args=(positive(),), disp=0, **{name: 1e-9}, **FULL)
        for f, name in (
            (optimize.fmin_bfgs, "gtol"), (optimize.fmin_cg, "gtol"), (optimize.fmin_ncg, "avextol")
        )
    ],
    *[solved(f, bowl, (positive(),), **FULL) for f in (optimize.brent, optimize.golden)],
    solved(optimize.fminbound, bowl, 0, 2, (positive(),), xtol=1e-9, **FULL),
    solved(optimize.fmin_slsqp, bowl, np.ones(1), args=(positive(),), acc=1e-14, disp=0, **FULL),
    solved(
        optimize.fmin_l_bfgs_b, bowl, np.ones(1), cubic, (positive(),), factr=1, pgtol=1e-9,
        field=1, orders=1,
    ),
    solved(
        optimize.fmin_tnc, bowl, [3.0], cubic, (1.0,), bounds=[(uniform(1, 2), 4)], disp=0, field=0,
        orders=1,
    ),
    solved(
        optimize.fmin_cobyla, np.sum, np.full(1, 3.0), np.subtract, consargs=(positive(),),
        rhoend=1e-10, orders=1, compiles=False,
    ),
    *[
        solved(f, bowl, SIDES, args=(positive(),), field="fun", orders=1, compiles=False, **options)
        for f, options in (
            (optimize.differential_evolution, {"seed": 0, "tol": 1e-13, "popsize": 5}),
            (optimize.direct, {"maxfun": 300, "len_tol": 1e-9, "eps": 0}),
            (optimize.dual_annealing, {"seed": 0, "maxiter": 2}),
            (optimize.shgo, {}),
        )
    ],
    solved(optimize.least_squares, misfit, [1.0], args=(positive(),), field="x", orders=1, **FINE),
    solved(optimize.leastsq, misfit, [1.0], (positive(),), field=0, orders=1, **FINE),
    solved(optimize.curve_fit, line, TIMES, positive(3), jac=line_slopes, field=0, **FINE),
    solved(
        optimize.lsq_linear, given([[2.0, 1], [1, 3], [0, 1]]), given([3.0, -2, 0.5]), (0, 9),
        "bvls", field="x",
    ),
    solved(
        optimize.linprog, given([-1.0, -2]), given([[1.0, 1], [0.2, 1]]), given([3.0, 1]),
        field="fun",
    ),
]  # fmt: skip
ROWS += [captured(optimize.nnls, well_conditioned(4, 3), given([1.0, -2.0, 3.0, 0.5]))]

"""Smooth functions at the values where SciPy takes a shortcut, and next to them."""

import numpy as np
import pytest
from scipy import interpolate, linalg, signal, sparse, stats
from scipy.sparse import linalg as sparse_linalg
from scipy.spatial import transform
from scipy.spatial.transform import Rotation

import npgrad
from tests.vjp_rules.special_points import check_at

pytestmark = pytest.mark.filterwarnings("ignore::scipy.signal.BadCoefficients")
DATA, TIMES, NODES = np.array([0.4, 1.3, 2.2, 5.0, 9.0]), np.linspace(0, 1, 5), np.arange(5.0)
TABLE, AXIS = np.cos(np.arange(12.0) ** 2).reshape(4, 3) + 2, np.array([1.0, -2.0, 0.7])
POINTS, WEIGHTS = np.array([-0.4, 0.6, 1.7]), np.array([1.0, -4, 6, -4, 1])

AT_ZERO = {
    "boxcox_llf": lambda p: stats.boxcox_llf(p, TABLE),
    "yeojohnson": lambda p: [stats.yeojohnson(DATA - 2, p), stats.yeojohnson(DATA - 2, p + 2)],
    "yeojohnson_llf": lambda p: stats.yeojohnson_llf(p, DATA - 2),
    "pmean": lambda p: stats.pmean(TABLE, float(p), axis=1, weights=AXIS**2),
    "pmean with a gap": lambda p: stats.pmean([*DATA, np.nan], float(p), nan_policy="omit"),
    "power_divergence": lambda p: [
        stats.power_divergence(DATA, lambda_=p + k)[0] for k in (-1, 0, 1)
    ],
    "moment": lambda loc: [stats.gamma(2.0, loc, 1.5).moment(3), stats.norm.moment(1, loc=loc)],
    "nnlf": lambda c: stats.genextreme.nnlf([c, 0.1, 4.0], DATA),
    "genextreme": lambda c: stats.genextreme.stats(c, moments="mv"),
    "genpareto": lambda c: stats.genpareto.logsf(DATA, c),
    "kappa4 in h": lambda h: [stats.kappa4.logpdf(POINTS, h, 0.2), stats.kappa4.cdf(POINTS, h, 0)],
    "kappa4 in k": lambda k: [stats.kappa4.logpdf(POINTS, 0, k), stats.kappa4.cdf(POINTS, 0.2, k)],
    "genlogistic": lambda x: stats.genlogistic.logpdf(x, 2.0),
    "truncpareto": lambda b: stats.truncpareto.mean(b + 1, 3.0),
    "chirp": lambda f: [signal.chirp(TIMES, 1.0, 1.0, 1 + f, kind) for kind in ("log", "hyp")],
    "barycentric": lambda x: interpolate.BarycentricInterpolator(NODES, DATA, wi=WEIGHTS)(x + 1),
    "rational": lambda x: interpolate.FloaterHormannInterpolator(NODES, DATA)(x + NODES[1:3]),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_parameter_at_its_special_value(name):
    check_at(AT_ZERO[name], 0.0)


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_parameter_next_to_its_special_value(name):
    derivatives = npgrad.jacobian(lambda p: np.ravel(AT_ZERO[name](p)))
    np.testing.assert_allclose(derivatives(1e-11), derivatives(0.0), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("skew", [0.0, 1e-9, 2e-5, 0.3, -0.6])
def test_pearson3_near_the_normal(skew):
    check_at(lambda s: stats.pearson3.logpdf(POINTS, s), skew, step=0.01, jit=False)
    check_at(lambda s: stats.pearson3.cdf(POINTS, s), skew, step=0.01, jit=False)


def test_higher_moments_at_shape_zero():
    skew = npgrad.grad(lambda c: stats.genextreme.stats(c, moments="s"))
    np.testing.assert_allclose([skew(0.0), skew(1e-9)], -5.96661, rtol=1e-5)
    assert npgrad.grad(lambda c: stats.genpareto.moment(5, c))(0.0) == pytest.approx(120 * 15)


@pytest.mark.parametrize(
    ("f", "x", "derivative"),
    [
        (lambda b: stats.rice.logpdf(1.3, b), 0.0, 0.0),
        (lambda nc: stats.ncx2.logpdf(1.0, 4, nc), 0.0, -0.375),
        (lambda c: stats.triang.cdf(0.5, c), 1.0, -0.25),
        (lambda c: stats.triang.logpdf(0.5, c), 0.0, 1.0),
        (lambda d: stats.trapezoid.mean(0.0, d), 1.0, 0.25),
        (stats.vonmises.entropy, 0.0, 0.0),
    ],
)
def test_a_shape_at_the_end_of_its_range(f, x, derivative):
    assert npgrad.grad(f)(x) == pytest.approx(derivative)


@pytest.mark.parametrize(
    "f",
    [
        lambda b: signal.freqs(*signal.normalize(b, [1, 2, 3, 4.0]), TIMES)[1],
        lambda a: signal.freqs(*signal.normalize([1.0], a), TIMES)[1],
        lambda b: signal.bilinear(b, [1, 2, 3.0], 2.0),
        lambda b: signal.step((b, [1, 2, 3, 4.0]), T=TIMES)[1],
        lambda b: signal.dlsim((b, [1, 0.2, 0.3], 1.0), TIMES)[1],
    ],
)
def test_a_transfer_function_with_a_leading_zero(f):
    check_at(f, [0, 1, 2], jit=False)


def test_the_zeros_of_a_shortened_numerator_warn():
    with pytest.warns(npgrad.GradientWarning, match="leading coefficient"):
        npgrad.grad(lambda b: signal.tf2zpk(b, [1, 2, 3.0])[2])(np.array([0.0, 1, 2]))


def test_a_system_at_rest():
    check_at(lambda u: signal.lsim(([1.0], [1.0, 2.0]), u, TIMES)[1], np.zeros(5))


def test_the_state_of_a_normalised_filter():
    check_at(lambda a: signal.lfiltic(AXIS, a, AXIS, AXIS), [1, 0.2, 0])


def test_the_power_of_a_diagonal_matrix():
    check_at(lambda a: linalg.fractional_matrix_power(a, 0.3), np.diag([1.0, 1, 3]), jit=False)


def test_a_whole_power_of_a_matrix():
    check_at(lambda t: linalg.fractional_matrix_power(np.eye(3) * 3 + TABLE[:3], t), 1, jit=False)


def test_a_lagrange_polynomial_of_lower_degree():
    check_at(lambda y: interpolate.lagrange(NODES[:3], y)(0.4), NODES[:3])


@pytest.mark.parametrize("name", "bicg cgs qmr tfqmr minres lgmres gcrotmk lsqr lsmr".split())
@pytest.mark.parametrize("level", [0.0, 1.0])
def test_iterations_that_end_early(name, level):
    """A symmetric load leaves half of the modes out of the Krylov space."""
    a = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(4, 4), format="csr")
    options = {"atol": 1e-12, "btol": 1e-12} if name.startswith("ls") else {"rtol": 1e-12}
    derivatives = npgrad.grad(lambda b: getattr(sparse_linalg, name)(a, b, **options)[0][0])
    np.testing.assert_allclose(
        derivatives(np.full(4, level)), linalg.inv(a.toarray())[0], rtol=1e-8
    )


def test_the_norms_of_a_least_squares_solve():
    def norms(a):
        options = {"damp": 0.3, "x0": AXIS, "atol": 1e-14, "btol": 1e-14}
        first, second = (
            f(a, DATA[:4], **options) for f in (sparse_linalg.lsqr, sparse_linalg.lsmr)
        )
        return [first[3], first[4], first[8], second[3], second[7]]

    check_at(norms, TABLE, jit=False)
    with pytest.raises(npgrad.NonDifferentiableError, match="lsqr and lsmr"):
        npgrad.grad(lambda a: sparse_linalg.lsqr(a, DATA[:4])[6])(TABLE)


needs_python_rotations = pytest.mark.skipif(
    not hasattr(transform, "_rotation_xp"), reason="needs SciPy 1.17"
)


@needs_python_rotations
@pytest.mark.parametrize("size", [0.0, 1e-9])
@pytest.mark.parametrize(
    "f",
    [
        lambda v: Rotation.from_rotvec(v).as_matrix(),
        lambda v: Rotation.from_quat(np.append(v, -1)).as_rotvec(),
        lambda v: (Rotation.from_euler("xyz", v) ** 0.3).as_matrix(),
        lambda v: Rotation.from_davenport(np.eye(3), "e", v).as_matrix(),
        lambda v: transform.Slerp([0, 1], Rotation.from_rotvec([AXIS, AXIS + v]))(0.3).as_quat(),
        lambda v: Rotation.from_matrix((np.eye(3) + np.outer(v, AXIS))[None, None]).as_rotvec(),
    ],
)
def test_a_small_rotation(f, size):
    check_at(f, size * AXIS, jit=False)


@needs_python_rotations
@pytest.mark.parametrize(
    ("sequence", "middle"), [("xyz", np.pi / 2), ("XYZ", -np.pi / 2), ("zxz", 0)]
)
def test_gimbal_lock_warns(sequence, middle):
    def angles(x):
        return Rotation.from_euler(sequence, x).as_euler(sequence, suppress_warnings=True).sum()

    with pytest.warns(npgrad.GradientWarning, match="gimbal lock"):
        npgrad.grad(angles)(np.array([0.3, middle, 0.2]))

"""The examples run, and give right answers."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares
from sklearn.linear_model import LogisticRegression

import npgrad
from examples import bratu, logistic_regression, lotka_volterra
from examples.training import autoencoder, convnet, gru, turing_machine
from examples.training import least_squares as descent

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.filterwarnings("error:jit cannot compile")
def test_logistic_regression_matches_scikit_learn():
    x, y, _ = logistic_regression.load_data()
    result = logistic_regression.fit(x, y)
    reference = LogisticRegression(
        C=1 / logistic_regression.PENALTY, solver="newton-cholesky", tol=1e-12
    ).fit(x, y)
    assert result.success
    np.testing.assert_allclose(result.x[:-1], reference.coef_[0], rtol=0, atol=1e-4)
    np.testing.assert_allclose(result.x[-1], reference.intercept_[0], rtol=0, atol=1e-4)


def test_lotka_volterra_matches_a_fit_with_scipys_solver():
    def residuals(log_params):
        *constants, hare, lynx = np.exp(log_params)
        solution = solve_ivp(
            lambda t, state: lotka_volterra.rates(state, *constants),
            (1900, 1920),
            [hare, lynx],
            method="DOP853",
            t_eval=lotka_volterra.YEARS,
            rtol=1e-10,
        )
        return np.log(solution.y.T / lotka_volterra.COUNTS).ravel()

    reference = least_squares(residuals, np.log(lotka_volterra.GUESS), diff_step=1e-5)
    result, _ = lotka_volterra.fit(npgrad.value_and_grad(lotka_volterra.loss), jac=True)
    np.testing.assert_allclose(np.exp(result.x), np.exp(reference.x), rtol=1e-3)


def test_bratu_converges_quadratically_and_draws_its_picture(tmp_path):
    plate = bratu.Plate(30)
    u, matrix, history = bratu.solve(plate)
    assert len(history) <= 5 and history[-2] < history[-3] ** 2
    assert np.diff(matrix.indptr).max() == 5
    bratu.draw(plate, u, tmp_path / "bratu.png")
    assert (tmp_path / "bratu.png").stat().st_size > 10_000


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.sampled(3)
def test_example_runs_as_a_script(path, tmp_path):
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", path],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout
    assert (tmp_path / f"{path.stem}.png").stat().st_size > 5000


@pytest.mark.filterwarnings("error:jit cannot compile")
@pytest.mark.parametrize(
    "example, steps, has_learnt",
    [
        (autoencoder, 200, lambda losses: losses[-1] < losses[0] / 2),
        (convnet, 500, lambda accuracy: accuracy >= 0.97),
        (gru, 200, lambda accuracy: accuracy > 0.9),
        (turing_machine, 600, lambda accuracy: accuracy > 0.9),
    ],
    ids=lambda value: getattr(value, "__name__", "").rpartition(".")[2],
)
@pytest.mark.sampled(2)
def test_a_model_learns_and_draws_its_picture(example, steps, has_learnt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert has_learnt(example.main(steps))
    assert Path(example.__file__).stem in [path.stem for path in tmp_path.glob("*.png")]


def test_least_squares_learns_and_simplifies_its_graph(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    descent.main()
    text = capsys.readouterr().out
    before, after = map(int, re.findall(r"(\d+) nodes", text))
    reached, best = map(float, re.findall(r"\d\.\d+", text.splitlines()[-1]))
    assert after < before and reached < 1.01 * best
    assert "np.matmul" in (tmp_path / "least_squares.svg").read_text(encoding="utf-8")

"""The examples run, and give right answers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from examples import logistic_regression

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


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


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_as_a_script(path, tmp_path):
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", path],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout

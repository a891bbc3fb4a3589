import numpy as np

from examples import ode_fit


def test_exact_data_gives_the_true_parameters():
    params, _ = ode_fit.fit(ode_fit.concentration(ode_fit.TRUE, ode_fit.HOURS))
    np.testing.assert_allclose(params, ode_fit.TRUE, rtol=1e-5)


def test_the_truth_is_within_the_standard_errors(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    ode_fit.main()
    rows = [line.replace("+-", "").split()[-3:] for line in capsys.readouterr().out.splitlines()]
    true, fitted, error = np.array(rows[1:], float).T
    assert np.all(np.abs(fitted - true) < 3 * error)
    assert np.all(error < 0.2 * true)

import numpy as np

from examples import reaction_network as network


def test_the_error_bars_are_the_curvature_and_cover_the_truth():
    seen = network.measurements()
    best, covariance = network.fit(seen)
    assert np.all(np.abs(best - network.TRUE) < 3 * np.sqrt(np.diag(covariance)))

    def cost(x):
        return np.sum((network.signals(x, network.SECONDS) - seen) ** 2) / 2 / network.NOISE**2

    for step in np.linalg.cholesky(covariance).T:  # One standard error costs a half.
        rise = cost(best + step) + cost(best - step) - 2 * cost(best)
        np.testing.assert_allclose(rise, 1, rtol=0.01)


def test_main_draws_the_fit(tmp_path, capsys):
    network.main(tmp_path / "fit.png")
    assert "k3" in capsys.readouterr().out and (tmp_path / "fit.png").stat().st_size > 10_000

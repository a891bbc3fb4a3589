"""The examples that use ``scipy.linalg`` and ``scipy.sparse`` give right answers."""

import numpy as np
import pytest

import npgrad
from examples import gaussian_process, topology_optimisation


def test_gaussian_process_recovers_the_noise_and_the_curve():
    x, y = gaussian_process.make_data()
    result = gaussian_process.fit(x, y)
    assert result.success
    assert np.exp(result.x[2]) == pytest.approx(gaussian_process.NOISE, rel=0.2)
    mean = gaussian_process.predict(result.x, x, y, x)
    np.testing.assert_allclose(mean, gaussian_process.truth(x), atol=0.15)


def test_cantilever_gets_stiffer_at_the_same_volume():
    beam = topology_optimisation.Cantilever(12, 6)
    design, history = topology_optimisation.optimise(beam, steps=15)
    assert history[-1] < history[0] / 2
    assert design.mean() == pytest.approx(topology_optimisation.VOLUME, rel=1e-4)


def test_cantilever_has_the_derivatives_of_finite_differences():
    npgrad.check_grads(topology_optimisation.Cantilever(3, 2).compliance, np.linspace(0.3, 0.9, 6))

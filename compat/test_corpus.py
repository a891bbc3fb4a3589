"""Unedited NumPy programs, against plain NumPy's values and finite differences."""

import numpy as np
import pytest

import npgrad
from registry import load
from run import check, npgrad_tool
from tests.device import standin

# The first changes an object that outlives the call. The rest build objects from the data.
UNCOMPILED = {"autoencoder", "ore_reserves", "wind_farm_layout", "aerofoil_shape", "thermocline"}

each_case = pytest.mark.parametrize(
    "case", list(load()), ids=lambda case: f"{case.tier}-{case.name}"
)


@each_case
def test_eager(case):
    assert check(case, npgrad_tool(jit=False), verbose=True) == ("RIGHT", "")


@each_case
@pytest.mark.sampled(2)
def test_jit(case):
    strict = case.tier != "solver" and case.name not in UNCOMPILED
    tool = npgrad_tool(jit=True, strict=strict)
    assert check(case, tool, repeat=True, verbose=True) == ("RIGHT", "")


@each_case
@pytest.mark.parametrize("gpu", standin.GPUS)
@pytest.mark.sampled(5)
def test_on_a_gpu(case, gpu):
    """Moving the argument is the only change."""
    function = npgrad.value_and_grad(case.f)
    with standin.host_trips():
        got = function(npgrad.asarray(case.x0, device=gpu))
    assert got[1].device == gpu
    for part, expected in zip(got, function(case.x0), strict=True):
        scale = np.max(np.abs(expected))
        np.testing.assert_allclose(part, expected, rtol=0, atol=10 * case.tol * scale)

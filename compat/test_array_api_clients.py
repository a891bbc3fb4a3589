"""Gradients through other people's code that is written for the array API standard."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "compat" / "array_api"


def run(script, *args, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, FOLDER / script, *args]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


SCIPY = pytest.param(
    "scipy",
    marks=pytest.mark.skipif(
        np.lib.NumpyVersion(scipy.__version__) < "1.17.0",
        reason="older releases call np.asarray in several of the functions",
    ),
)


@pytest.mark.parametrize("library", ["array_api_extra", SCIPY, "sklearn", "xarray"])
@pytest.mark.sampled(5)
def test_library(library):
    # SciPy reads this variable once, when it is imported.
    result = run("clients.py", library, SCIPY_ARRAY_API="1")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_conformance_command_says_how_to_get_a_checkout(tmp_path):
    result = run("run.py", ARRAY_API_TESTS=str(tmp_path))
    assert result.returncode == 1
    assert "git clone" in result.stderr

"""Gradients through other people's code that is written for the array API standard."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "compat" / "array_api"


def run(script, *args, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, FOLDER / script, *args]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("library", ["array_api_extra", "scipy", "sklearn", "xarray"])
def test_library(library):
    # SciPy reads this variable once, when it is imported.
    result = run("clients.py", library, SCIPY_ARRAY_API="1")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_conformance_command_says_how_to_get_a_checkout(tmp_path):
    result = run("run.py", ARRAY_API_TESTS=str(tmp_path))
    assert result.returncode == 1
    assert "git clone" in result.stderr

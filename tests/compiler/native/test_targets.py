"""Generated code is right on processors with narrower vectors, and without fused multiply-add."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from npgrad.compiler.native.target import target

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="not x86")
SUITES = "native/test_inline_math.py", "fusion/test_kernels.py", "fusion/test_operations.py"


@pytest.mark.parametrize(("level", "vector_bytes"), [("x86-64", 16), ("x86-64-v3", 32)])
@pytest.mark.sampled(2)
def test_an_older_processor(monkeypatch, level, vector_bytes):
    if vector_bytes >= target().vector_bytes:
        pytest.skip("the other tests cover this processor")
    paths = [str(Path(__file__).parents[1] / suite) for suite in SUITES]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths]
    monkeypatch.setenv("NPGRAD_CPU", level)
    monkeypatch.delenv("NPGRAD_LOOP_WARMUP")
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-3000:]


def test_an_unknown_level_is_named(monkeypatch):
    monkeypatch.setenv("NPGRAD_CPU", "pentium")
    with pytest.raises(ValueError, match="NPGRAD_CPU is 'pentium'"):
        target.__wrapped__()

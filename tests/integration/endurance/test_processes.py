"""Other processes, and a kernel cache that is shared or cannot be written."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad

KERNEL = """
import numpy as np, npgrad
from npgrad.compiler.native import llvm_module
llvm_module.MIN_STORED = 0
f, x = npgrad.jit(lambda x: np.sum(x * x + 1), strict=True), np.ones(10_000)
assert f(x) == f(x) == 20_000 and f.stats().replays == 1
"""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_transforms_go_to_workers(method):
    x = np.linspace(1, 2, 5)
    functions = [npgrad.jacobian(np.cumsum), npgrad.jit(npgrad.grad(npgrad.checkpoint(np.prod)))]
    want = [f(x) for f in functions]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for f, expected in zip(functions, want, strict=True):
            assert_allclose(pool.submit(f, x).result(), expected)


def run_kernel(cache, processes=1):
    environment = {**os.environ, "NPGRAD_CACHE_DIR": str(cache)}
    command, root = [sys.executable, "-W", "error", "-c", KERNEL], Path(npgrad.__file__).parents[1]
    running = [subprocess.Popen(command, env=environment, cwd=root) for _ in range(processes)]
    assert [process.wait() for process in running] == [0] * processes


def test_a_cache_that_two_processes_share(tmp_path):
    run_kernel(tmp_path, processes=2)
    assert {path.suffix for path in tmp_path.iterdir()} == {".code"}


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    run_kernel(tmp_path / "file" / "cache")

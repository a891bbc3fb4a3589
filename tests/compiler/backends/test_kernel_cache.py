"""Kernels on disk: which may be shared, and what happens to a damaged one."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from llvmlite.binding import get_host_cpu_name

import npgrad
from npgrad.compiler.backends.cpu import kernel_cache

DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "a zeroed block": lambda data: data[:512] + bytes(1024) + data[1536:],
    "a flipped bit": lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    "a flipped first bit": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "lengthened": lambda data: data + data,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGRAD_CACHE_DIR", str(tmp_path))
    return tmp_path


def is_loaded(factor=2):
    """Gets a kernel as a new process would, and says whether it came from the disk."""
    kernel = kernel_cache.compiled.__wrapped__(f"def kernel(x): return {factor} * x", "i8(i8)")
    assert kernel(21) == factor * 21
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_replaced(folder, damage):
    assert not is_loaded()
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded()
    assert is_loaded()
    assert list(folder.iterdir()) == [path]


def test_the_file_of_another_kernel_is_not_taken(folder):
    is_loaded(2), is_loaded(3)
    first, second = folder.iterdir()
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert not is_loaded(2) and not is_loaded(3)


def test_a_file_that_cannot_be_replaced(folder):
    is_loaded()
    [path] = folder.iterdir()
    path.unlink()
    path.mkdir()
    assert not is_loaded()
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize(
    "holder, name, value", [(numba, "__version__", "0.99"), (numba.config, "BOUNDSCHECK", 1)]
)
def test_another_compiler_has_files_of_its_own(holder, name, value, monkeypatch):
    is_loaded()
    with monkeypatch.context() as patch:
        patch.setattr(holder, name, value)
        assert not is_loaded()
    assert is_loaded()


def test_another_cpu_has_files_of_its_own(folder):
    code = "from npgrad.compiler.backends.cpu.kernel_cache import compiled\n"
    code += "assert compiled('def kernel(x): return 2 * x', 'i8(i8)')(21) == 42"
    is_loaded()
    settings = [{"NUMBA_CPU_FEATURES": ""}]
    if get_host_cpu_name() != "generic":  # What LLVM calls a CPU that is newer than itself.
        settings.append({"NUMBA_CPU_NAME": "generic"})
    for count, setting in enumerate(settings, 2):
        environment, root = {**os.environ, **setting}, Path(npgrad.__file__).parents[1]
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)
        assert len(list(folder.iterdir())) == count
    assert is_loaded()


def test_an_error_in_a_kernel_is_raised(folder):
    with pytest.raises(numba.TypingError) as caught:
        kernel_cache.compiled("def kernel(x): return x.missing", "i8(i8)")
    assert "missing" in str(caught.value)
    assert not list(folder.iterdir())

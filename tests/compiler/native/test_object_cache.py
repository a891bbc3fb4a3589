"""The cache of machine code on disk: when a file is reused, and what happens to a damaged one."""

import ctypes

import pytest

from npgrad.compiler.native import llvm_module, object_cache

DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "a zeroed block": lambda data: data[:32] + bytes(64) + data[96:],
    "a flipped bit": lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "a flipped first bit": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "lengthened": lambda data: data + data,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(llvm_module, "MIN_STORED", 0)
    return tmp_path


def is_loaded(factor=2):
    """Compile a function as a new process would, and return whether it came from the disk."""
    source = f"define i64 @f(i64 %x) {{\n%y = mul i64 %x, {factor}\nret i64 %y\n}}"
    module = llvm_module.Module(source, {}, optimizes=False)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(module.address("f"))(21) == factor * 21
    return module.was_stored


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_replaced(folder, damage):
    assert not is_loaded()
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded()
    assert is_loaded()
    assert list(folder.iterdir()) == [path]


def test_the_file_of_another_module_is_not_taken(folder):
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


def test_another_cpu_has_files_of_its_own(monkeypatch):
    is_loaded()
    other = llvm_module.target()._replace(cpu="generic", features="", vector_bytes=8)
    with monkeypatch.context() as patch:
        patch.setattr(llvm_module, "target", lambda: other)
        assert not is_loaded()
    assert is_loaded()


def test_the_folder_does_not_grow_for_ever(folder, monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_FILES", 4)
    for factor in range(12):
        is_loaded(factor)
    assert 2 <= len(list(folder.iterdir())) <= 4

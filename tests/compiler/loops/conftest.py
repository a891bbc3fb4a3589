import pytest


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")

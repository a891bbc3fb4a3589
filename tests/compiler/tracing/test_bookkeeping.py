"""An installed package's own counters, clocks and caches do not keep a function from compiling."""

import importlib.util
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad

X = np.array([0.7, 1.3])
SOURCE = """
import threading, time, uuid
CACHE, LOCK, TABLES = {}, threading.Lock(), {}

class System:
    count = 0
    def __init__(self, x):
        self.x, self.name, self.number = x, f"system {System.count}", System.count
        System.count += 1

def numbered(x): return System(x).x ** 2
def timed(x):
    start = time.perf_counter()
    return {'took': time.perf_counter() - start, 'y': x**2}['y']
def with_an_id(x): return {uuid.uuid4(): x**2}.popitem()[1]
def locked(x):
    with LOCK: return x**2
def cached(x): return CACHE.setdefault(hash(x.tobytes()), x**2)
def loaded(x):
    if not TABLES:
        with open(__file__) as file: TABLES["power"] = 2 + 0 * len(file.read())
    return x ** TABLES["power"]

def uses_its_number(x): return x * System(x).number
def uses_the_clock(x): return x * time.perf_counter()
def compares_its_count(x): return x if System(x).number < 9 else 2 * x
def divides_its_count(x): return x * 0.5 ** (System(x).number // 10)
def has_a_deadline(x): return x if time.time() < 1e99 else 2 * x
def keeps_a_history(x):
    CACHE[len(CACHE)] = 0
    return x
def logs(x, log):
    log[len(log)] = 0
    return x
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(folder):
        path = tmp_path / folder / f"{tmp_path.name}.py"
        path.parent.mkdir()
        path.write_text(SOURCE)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def compiled(f, *args):
    return npgrad.jit(npgrad.grad(lambda x: f(x, *args).sum()), strict=True)


@pytest.mark.parametrize("name", ["numbered", "timed", "with_an_id", "locked", "cached", "loaded"])
def test_compiled(name, load):
    function = compiled(getattr(load("site-packages"), name))
    for step in range(7):
        assert_allclose(function(X + step), 2 * (X + step))
    assert function.stats().replays


@pytest.mark.parametrize(
    "name",
    ["uses_its_number", "uses_the_clock", "compares_its_count", "divides_its_count"]
    + ["has_a_deadline", "keeps_a_history"],
)
def test_not_compiled_if_the_result_depends_on_it(name, load):
    function = compiled(getattr(load("site-packages"), name))
    with pytest.raises(RuntimeError, match="counter|clock|CACHE"):
        [function(X) for _ in range(5)]
    assert not function.stats().replays


def test_the_users_dict_is_no_cache_of_the_package(load):
    function = compiled(load("site-packages").logs, {})
    with pytest.raises(RuntimeError, match="changes"):
        [function(X) for _ in range(4)]


@pytest.mark.parametrize("name", ["numbered", "timed", "locked"])
def test_the_users_own_code_gets_no_such_trust(name, load):
    with pytest.raises(RuntimeError, match="cannot compile"):
        compiled(getattr(load("source"), name))(X)

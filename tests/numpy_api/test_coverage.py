"""Every function that NumPy lets an array type override is classified, and documented."""

import inspect
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import overrides

import npgrad
from docs.generate_coverage import NUMPY_MODULES, PAGE, is_stale, versions
from npgrad.core import registry
from npgrad.errors import function_name
from npgrad.numpy_api.methods import TAKES_LIKE
from tests.vjp_rules.table.kit import numpy_before

ROOT = Path(__file__).parents[2]


def overridable():
    registry.load_waiting(everything=True)  # NumPy lists only what has been imported.
    modules = map(import_module, NUMPY_MODULES)
    public = {id(obj) for module in modules for obj in vars(module).values()}
    # These ufuncs are the insides of np.clip, np.strings.find and the like, which dispatch first.
    ufuncs = {f for f in overrides.get_overridable_numpy_ufuncs() if id(f) in public}
    # np.ones and others are listed twice. Replace the private version for like= with the public
    # one.
    with_like = {f.__name__ for f in TAKES_LIKE}
    functions = overrides.get_overridable_numpy_array_functions()
    return ufuncs | {
        getattr(np, f.__name__) if id(f) not in public and f.__name__ in with_like else f
        for f in functions
    }


OVERRIDABLE = sorted(overridable(), key=function_name)


def test_every_overridable_function_is_classified():
    assert len(OVERRIDABLE) > 400
    assert [function_name(f) for f in OVERRIDABLE if f not in registry.entries] == []


def test_every_refusal_has_a_reason():
    assert all(entry.reason for entry in registry.entries.values() if entry.kind == "refused")


def test_every_keyword_of_numpy_is_accepted():
    """Each keyword must work or be refused by name. A bare TypeError would blame the caller."""
    missing = []
    for func in OVERRIDABLE:
        if isinstance(func, np.ufunc):
            continue
        try:
            theirs = inspect.signature(func).parameters.values()
        except ValueError:
            continue
        ours = inspect.signature(registry.handlers[func]).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in ours.values()):
            named = [p.name for p in theirs if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            missing += [
                f"{function_name(func)}({name}=)"
                for name in named
                if name not in ours or ours[name].kind is ours[name].POSITIONAL_ONLY
            ]
    assert missing == []


@pytest.mark.skipif(not numpy_before("2.3.0"), reason="NumPy is dropping them")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.reshape(x, newshape=(3, 2))[1, 0],
        lambda x: np.percentile(x, 30, interpolation="midpoint"),
        lambda x: np.corrcoef(x, None, True, True, 3)[0, 1],
    ],
)
def test_the_keywords_of_older_numpy_work(f):
    x = np.array([[0.5, 2.0, 1.25], [3.0, 0.75, 1.5]])
    assert npgrad.value_and_grad(f)(x)[0] == pytest.approx(f(x))
    npgrad.check_grads(f, x)


@pytest.mark.parametrize("func", [np.sin, np.cumsum])
def test_a_function_of_a_newer_numpy_is_refused_by_name(func, monkeypatch):
    monkeypatch.delitem(registry.handlers, func)
    message = f"np.{func.__name__} cannot be differentiated: npgrad has no derivative rule"
    with pytest.raises(npgrad.NonDifferentiableError, match=message):
        npgrad.grad(lambda x: func(x).sum())(np.ones(2))
    with pytest.raises(npgrad.NonDifferentiableError, match=message):
        func(npgrad.asarray(np.ones(2), requires_grad=True))
    np.testing.assert_array_equal(func(npgrad.asarray(np.ones(2))), func(np.ones(2)))


def test_the_page_is_up_to_date():
    # In a process of its own: other tests register functions and import parts of SciPy.
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment.pop("SCIPY_ARRAY_API", None)
    command = [sys.executable, ROOT / "docs/generate_coverage.py", "--check"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_page_lists_every_overridable_function():
    page = PAGE.read_text(encoding="utf-8")
    if versions() not in page:
        pytest.skip("the page was made with other versions")
    listed = {
        id(obj)
        for module in NUMPY_MODULES
        for name, obj in vars(import_module(module)).items()
        if f"| `{module}.{name}` |" in page
    }
    assert [function_name(f) for f in OVERRIDABLE if id(f) not in listed] == []


@pytest.mark.parametrize("release", [versions(), "Another release."])
def test_a_changed_or_missing_row_is_stale(release):
    fresh = f"{versions()}\n| `numpy.sin` | primitive |"
    assert not is_stale(f"{release}\n| `numpy.sin` | primitive |", fresh)
    assert is_stale(f"{release}\n| `numpy.sin` | composite |", fresh)
    assert is_stale(release, fresh) == (release == versions())


@pytest.mark.parametrize("mode", ["ALWAYS", "IF_NEEDED", "NEVER"])
def test_array_takes_the_copy_modes_that_array_api_compat_passes(mode):
    x = npgrad.asarray([1.0], requires_grad=True)
    assert (np.array(x, copy=np._CopyMode[mode], like=x) is x) == (mode != "ALWAYS")

"""The public names keep their signatures, and each has a docstring whose examples run."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import npgrad
from npgrad import array_api

PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ["npgrad", "npgrad.device", "npgrad.optim", "npgrad.nn", "npgrad.distributed"]
ARRAYS_OWN = {"device", "item", "to_device"}  # They differ from ndarray's of the same name.


def members(cls, inherited=()):
    """Yield the public attributes that a class has neither from ndarray nor from a listed base."""
    for name in dir(cls):
        found = inspect.getattr_static(cls, name)
        is_inherited = any(getattr(base, name, cls) is getattr(cls, name) for base in inherited)
        is_numpys = cls is npgrad.Array and hasattr(np.ndarray, name) and name not in ARRAYS_OWN
        if not (name.startswith("_") or is_inherited or is_numpys or issubclass(cls, Exception)):
            yield name, getattr(found, "attribute", found)


def entries():
    """Yield each public object, with its module and its name."""
    for module in map(import_module, MODULES):
        objects = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        for name, obj in objects.items():
            if not inspect.ismodule(obj):
                yield module.__name__, name, obj
            if inspect.isclass(obj):
                # The layers have their methods from Module, and the optimisers all have SGD's.
                bases = [objects[b] for b in ("Module", "SGD") if objects.get(b, obj) is not obj]
                yield from ((module.__name__, f"{name}.{k}", x) for k, x in members(obj, bases))
    results = {"graph": npgrad.graph(abs, 1.0), "jit": npgrad.jit(abs)}
    for call, result in (results | {"primitive": npgrad.primitive(abs)}).items():
        yield from (("What they return", f"{call}(...).{k}", x) for k, x in members(type(result)))


def signature(obj):
    """Return the parameters of a function or a class as Python source, without annotations."""
    is_exception = inspect.isclass(obj) and issubclass(obj, Exception)
    if not callable(obj) or obj is npgrad.Array or is_exception:
        return ""
    parameters = [p for p in inspect.signature(obj).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"\binf\b", "float('inf')", text)


ENTRIES = list(entries())
DOCUMENTED = {
    f"{module}.{name}": obj
    for module, name, obj in ENTRIES
    if callable(obj) or isinstance(obj, property)
}
DOCUMENTED["npgrad"] = npgrad


def test_names_and_signatures():
    listing = [f"{module}: {name}{signature(x)}" for module, name, x in ENTRIES]
    listing.append(f"npgrad.array_api: {' '.join(sorted(array_api.__all__))}")
    assert listing == PINNED.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_nothing_else_is_public(name):
    module = import_module(name)
    found = {k for k, x in vars(module).items() if k[0] != "_" and not inspect.ismodule(x)}
    assert found - set(module.__all__) == set()


def test_the_reference_lists_every_name():
    listed = re.findall(r"^   (?:\w+\.)?(\w+)$", REFERENCE.read_text(encoding="utf-8"), re.M)
    assert {name for _, name, _ in ENTRIES if "." not in name} <= set(listed)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_examples_of_a_docstring(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, {}, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = runner.run(example)
    assert results.attempted and not results.failed

"""Programs written against these names and signatures have to keep working."""

import doctest
import inspect
from importlib import import_module
from pathlib import Path

import pytest

from docs import generate_api
from npgrad import array_api

PINNED = Path(__file__).with_name("public_api.txt")


def listing():
    own = [f"{m}: {name}{generate_api.signature(x)}" for m, name, x in generate_api.entries()]
    return [*own, f"npgrad.array_api: {' '.join(sorted(array_api.__all__))}"]


def test_names_and_signatures():
    assert listing() == PINNED.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("name", generate_api.MODULES)
def test_nothing_else_is_public(name):
    module = import_module(name)
    found = {k for k, x in vars(module).items() if k[0] != "_" and not inspect.ismodule(x)}
    assert found - set(module.__all__) == set()


def test_the_reference_is_up_to_date():
    assert generate_api.PAGE.read_text(encoding="utf-8") == generate_api.render()


WITH_EXAMPLES = {name: x for _, name, x in generate_api.entries() if ">>>" in str(x.__doc__)}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_of_a_docstring(name):
    example = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[name].__doc__, {}, name, None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted and not results.failed

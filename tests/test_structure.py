"""The rules of the layout that the import contract in ``pyproject.toml`` cannot state."""

import ast
import graphlib
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import pytest

import npgrad
from npgrad.core.context import context

PACKAGE = Path(npgrad.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(node):
    """npgrad's modules that some code imports when it runs, also inside its functions."""
    if isinstance(node, ast.ImportFrom) and str(node.module).startswith("npgrad"):
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in FILES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


IMPORTS = {name: set(imported(ast.parse(path.read_text("utf-8")))) for name, path in FILES.items()}


def test_no_module_is_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_the_root_holds_three_modules():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {
        "__init__",
        "array",
        "dispatch",
        "errors",
    }


def test_the_packages_of_the_compiler_import_one_way():
    order = ["ir", "tracing", "passes", "native", "fusion", "backends", "runtime", "loops"]

    def rank(module):
        part = module.split(".")[2]
        return order.index(part) if part in order else len(order)

    inside = [name for name in FILES if name.startswith("npgrad.compiler.")]
    edges = [(name, other) for name in inside for other in IMPORTS[name] if other in inside]
    assert [edge for edge in edges if rank(edge[0]) < rank(edge[1])] == []


@pytest.mark.parametrize("name", sorted(name for name in FILES if ".vjp_rules." in name))
def test_no_rule_touches_a_trace_or_capture(name):
    """By what its names are bound to, so that a re-export does not hide anything."""
    closed = ("npgrad.capture", "npgrad.compiler", "npgrad.core.context", "npgrad.device")
    assert [module for module in IMPORTS[name] if module.startswith(closed)] == []
    for obj in vars(import_module(name)).values():
        home = obj.__name__ if inspect.ismodule(obj) else getattr(obj, "__module__", None)
        assert obj is not context and not str(home).startswith(closed), obj


def test_each_package_has_its_tests():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages <= {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}


@pytest.mark.parametrize(
    "name", "grad value_and_grad jacobian hessian hvp jit vmap checkpoint differentiable".split()
)
def test_a_type_checker_sees_a_function(name):
    returned = typing.get_origin(typing.get_type_hints(getattr(npgrad, name))["return"])
    assert "__call__" in vars(returned)


def test_the_architecture_page_names_files_that_exist():
    page, folders = PACKAGE.parent / "docs" / "architecture.md", [PACKAGE, PACKAGE.parent]
    missing = []
    for block in page.read_text("utf-8").split("\n\n"):
        header = re.match(r"\| \w+ in `(.*?)`", block)
        bases = [folder / header[1] for folder in folders] if header else folders
        paths = re.findall(r"`([\w/]+(?:/|\.py|\.txt))`", block[header.end() if header else 0 :])
        missing += [path for path in paths if not any((base / path).exists() for base in bases)]
    assert missing == []

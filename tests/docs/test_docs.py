"""Every Python block of the README and the manual runs, and prints what the page shows."""

import doctest
import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = sorted(ROOT.glob("docs/recipes/*.md"))
NEEDS = {"iminuit": "iminuit", "jax": "jax", "lmfit": "lmfit", "pytorch": "torch"}
# A block of text that directly follows a block of Python is its output.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
# Times, their ratios and the places of lines differ from one run to the next.
VARYING = re.compile(r"\d[\d.,e+-]* (?:[mµu]?s|times)\b|[^\s(]+\.(?:py|md):\d+")


def python_blocks(page):
    """Return each block with its output. The padding gives a traceback the line in the page."""
    text = page.read_text(encoding="utf-8")
    return [("\n" * text.count("\n", 0, m.start(1)) + m[1], m[2]) for m in BLOCK.finditer(text)]


def run(page, module):
    """Run the blocks of one page in order, in one namespace."""
    checker, flags = doctest.OutputChecker(), doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for code, shown in python_blocks(page):
        with redirect_stdout(io.StringIO()) as output:
            exec(compile(code, page, "exec"), vars(module))
        if shown is not None:
            printed = output.getvalue()
            assert checker.check_output(VARYING.sub("...", shown), printed, flags), printed


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "docs_page", ModuleType("docs_page"))
    monkeypatch.chdir(tmp_path)
    run(page, sys.modules["docs_page"])


@pytest.mark.parametrize("page", RECIPES, ids=lambda page: page.stem)
def test_a_recipe(page, tmp_path):
    """It has a process of its own, since the threads of JAX and PyTorch make forking unsafe."""
    if not find_spec(needed := NEEDS.get(page.stem, "scipy")):
        pytest.skip(f"needs {needed}")
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__, page]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_wrong_output_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n", encoding="utf-8")
    with pytest.raises(AssertionError, match="2"):
        run(page, ModuleType("page"))


if __name__ == "__main__":
    run(Path(sys.argv[1]), ModuleType("recipe"))

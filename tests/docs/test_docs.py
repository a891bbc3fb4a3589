"""Every Python block of the README and the manual runs, and prints what the page shows."""

import doctest
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/recipes/*.md")),
]
# A block of text that directly follows a block of Python is its output.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def python_blocks(page):
    """Return each block with its output. The padding gives a traceback the line in the page."""
    text = page.read_text(encoding="utf-8")
    return [("\n" * text.count("\n", 0, m.start(1)) + m[1], m[2]) for m in BLOCK.finditer(text)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, monkeypatch, tmp_path, capsys):
    """The blocks of one page run in order, in one namespace."""
    module = ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for code, shown in python_blocks(page):
        exec(compile(code, page, "exec"), vars(module))
        printed = capsys.readouterr().out
        assert shown is None or doctest.OutputChecker().check_output(shown, printed, FLAGS), printed

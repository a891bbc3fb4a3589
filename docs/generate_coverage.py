"""Write coverage.md from the registry. With --check, fail if the page is stale."""

import sys
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path

import numpy as np
import scipy

from npgrad.core import registry

PAGE = Path(__file__).with_name("coverage.md")
STATUS = {
    "primitive": "differentiable",
    "composite": "differentiable",
    "constant": "derivative 0",
    "refused": "refused",
}
KINDS = tuple(dict.fromkeys(STATUS.values()))
NUMPY_MODULES = [
    "numpy",
    "numpy.linalg",
    "numpy.fft",
    "numpy.lib.scimath",
    "numpy.lib.stride_tricks",
    "numpy.polynomial.polynomial",
    "numpy.random",
    "numpy.strings",
    "numpy.char",
    "numpy.lib.recfunctions",
]
INTRODUCTION = """\
# Coverage

This page lists every NumPy function that an array type can override, and the other functions of
NumPy and SciPy for which npgrad has a derivative rule. A function that is written in Python on top
of these needs no entry, since npgrad follows its code. Any other function raises an error that
names it.

| Status | Meaning |
| --- | --- |
| differentiable | npgrad gives its derivative. |
| derivative 0 | It works, and its result, such as an index or a mask, has derivative 0. |
| refused | It raises `NonDifferentiableError` on a value that is being differentiated. |

`python docs/generate_coverage.py` writes this page from the registry.
"""


def versions():
    numpy_release, scipy_release = (".".join(m.__version__.split(".")[:2]) for m in (np, scipy))
    return f"It describes NumPy {numpy_release} and SciPy {scipy_release}."


def public_modules():
    loaded = [name for name in sys.modules if name.startswith("scipy.") and "._" not in name]
    return [*NUMPY_MODULES, *sorted(loaded, key=lambda name: (name.count("."), name))]


def entry_of(func):
    return registry.entries.get(func) if callable(func) and type(func).__hash__ else None


def methods_of(cls):
    for name in dir(cls):
        if name == "__call__" or not name.startswith("_"):
            yield name, getattr(cls, name, None)


def collect():
    """For each public module, the entry of each name. A re-export is listed only once."""
    registry.load_waiting(everything=True)
    sections, home = defaultdict(dict), {}
    for module in map(import_module, public_modules()):
        # vars(), since the lazy attributes of SciPy's deprecated modules warn.
        for name in vars(module).keys() & set(getattr(module, "__all__", vars(module))):
            obj = vars(module)[name]
            methods = methods_of(obj) if isinstance(obj, type) else ()
            for label, func in [(name, obj), *((f"{name}.{m}", f) for m, f in methods)]:
                entry = entry_of(func)
                if entry and home.setdefault(func, module) is module:
                    sections[module.__name__][label] = entry
    for func, entry in registry.entries.items():
        if isinstance(func, tuple) and func[0] is np.ufunc:
            sections["numpy"][f"ufunc.{func[1]}"] = entry
    return sections


def render():
    sections = collect()
    lines = [INTRODUCTION + versions(), "", f"| Module | {' | '.join(KINDS)} |"]
    lines.append("| --- |" + " ---: |" * len(KINDS))
    for module, entries in sections.items():
        counts = Counter(STATUS[entry.kind] for entry in entries.values())
        cells = " | ".join(str(counts[kind]) for kind in KINDS)
        lines.append(f"| [{module}](#{module.replace('.', '')}) | {cells} |")
    lines += ["", "An alias, such as `abs` for `absolute`, counts as a name of its own."]
    for module, entries in sections.items():
        lines += ["", f"## {module}", "", "| Function | Status |", "| --- | --- |"]
        for name, entry in sorted(entries.items()):
            reason = f": {entry.reason}" if entry.reason else ""
            lines.append(f"| `{module}.{name}` | {STATUS[entry.kind]}{reason} |")
    return "\n".join(lines) + "\n"


def is_stale(page, fresh):
    if versions() in page:
        return page != fresh
    # Other releases have other functions, but those that both have must agree.
    theirs, ours = _rows(page), _rows(fresh)
    return any(theirs[name] != ours[name] for name in theirs.keys() & ours.keys())


def _rows(page):
    return {row.split("`")[1]: row for row in page.splitlines() if row.startswith("| `")}


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(render(), encoding="utf-8")
    elif is_stale(PAGE.read_text(encoding="utf-8"), render()):
        sys.exit("docs/coverage.md is stale: run python docs/generate_coverage.py")

"""Write docs/api.md from the signatures and docstrings of the public names."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import numpy as np

import npgrad

PAGE = Path(__file__).with_name("api.md")
MODULES = ["npgrad", "npgrad.device", "npgrad.optim", "npgrad.nn", "npgrad.distributed"]
HEADER = """# API reference

<!-- Written by docs/generate_api.py, from the docstrings. -->

These names and those of [`npgrad.array_api`](array-api.md) are public. The modules behind them are
not. `Array` also has ndarray's attributes, methods and operators."""


def _members(cls, inherited=()):
    """The public attributes that a class does not have from ndarray or from a listed base."""
    for name in dir(cls):
        found = inspect.getattr_static(cls, name)
        found = getattr(found, "attribute", found)
        is_inherited = any(getattr(base, name, cls) is getattr(cls, name) for base in inherited)
        is_numpys = cls is npgrad.Array and hasattr(np.ndarray, name) and name not in _OWN
        if not (name.startswith("_") or is_inherited or is_numpys or issubclass(cls, Exception)):
            yield name, found


_OWN = {"device", "item", "to_device"}


def entries():
    """Each public object, with its module and its name."""
    for module in MODULES:
        objects = {
            name: getattr(import_module(module), name) for name in import_module(module).__all__
        }
        for name, obj in sorted(objects.items(), key=lambda item: item[0].lower()):
            if not inspect.ismodule(obj):
                yield module, name, obj
            if inspect.isclass(obj):
                # The layers have their methods from Module, and the optimisers all have SGD's.
                bases = [objects[b] for b in ("Module", "SGD") if objects.get(b, obj) is not obj]
                yield from ((module, f"{name}.{k}", x) for k, x in _members(obj, bases))
    results = {
        "graph(...)": npgrad.graph(abs, 1.0), "jit(...)": npgrad.jit(abs),
        "primitive(...)": npgrad.primitive(abs),
    }  # fmt: skip
    for call, result in results.items():
        yield from (("What they return", f"{call}.{k}", x) for k, x in _members(type(result)))


def signature(obj):
    """The parameters of a function or a class, without annotations."""
    if (
        not callable(obj)
        or obj is npgrad.Array
        or (inspect.isclass(obj) and issubclass(obj, Exception))
    ):
        return ""
    parameters = [p for p in inspect.signature(obj).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _from_numpy_format(text):
    """Markdown for the sections of a docstring in NumPy's format."""
    summary, *sections = re.split(r"^(\w+)\n-{3,}\n", text, flags=re.MULTILINE)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            body = f"```pycon\n{body.strip()}\n```"
        else:
            body = re.sub(r"^(\w+)(?: : (.*))?\n    ", _entry, body, flags=re.MULTILINE)
            body = body.replace("\n    ", "\n  ")
        summary += f"{title}:\n\n{body}"
    return summary


def _entry(match):
    return f"- `{match[1]}` ({match[2]}): " if match[2] else f"- {match[1]}: "


def _text(obj):
    text = (inspect.getdoc(obj) or "") if callable(obj) or isinstance(obj, property) else ""
    if "\n---" in text:
        return _from_numpy_format(text.replace("``", "`"))
    text = re.sub(r"^(Args|Raises):\n", r"\1:\n\n", text.replace("``", "`"), flags=re.MULTILINE)
    return re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE).replace(
        "\n        ", "\n  "
    )


def render():
    parts, section = [HEADER], None
    for module, name, obj in entries():
        if module != section:
            parts.append(f"## {(section := module)}")
        level = "####" if "." in name and module in MODULES else "###"
        parts += [f"{level} `{name}{signature(obj)}`", _text(obj)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

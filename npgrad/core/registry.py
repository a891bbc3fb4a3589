"""The table that says how each function of NumPy and SciPy is carried out on tracked values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal

from npgrad.core import forks

Kind = Literal["primitive", "composite", "constant", "refused"]


@dataclass(frozen=True)
class Entry:
    """How one function is handled."""

    kind: Kind
    handler: Callable[..., Any]
    reason: str = ""  # Why a refused function is refused.
    calls_back: bool = False  # Tracked values may hide in a callback, so the handler always runs.


entries: dict[Any, Entry] = {}
handlers: dict[Any, Any] = {}  # The handler of each entry, for a faster lookup.
conditions: dict[Any, Callable[[tuple[Any, ...]], bool]] = {}
# Arrays of which a rule knows more than their elements. It maps their ids to that knowledge.
annotated: dict[int, Any] = {}
# For a method: which attributes of its object may be tracked. Its handler gets their values.
attributes: dict[Any, tuple[str, ...]] = {}
# Other libraries' classes that may hold tracked values. Each function lists an instance's parts.
holders: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
# For some functions, a test of whether their arguments may hide tracked values.
hiding: dict[Any, Callable[[tuple[Any, ...]], bool]] = {}
_waiting: dict[str, str] = {}
_on_call: dict[str, str] = {}
_met: set[object] = set()  # The modules of SciPy's whose rules have been loaded.


def register(
    func: Any, kind: Kind, handler: Callable[..., Any], reason: str = "", calls_back: bool = False
) -> None:
    """Say what carries out ``func``: a function, an operator, or a ``(ufunc, method)`` pair."""
    if func in entries:
        raise ValueError(f"{func} is registered twice")
    entries[func] = Entry(kind, handler, reason, calls_back)
    handlers[func] = handler


def restrict(func: Any, applies: Callable[[tuple[Any, ...]], bool]) -> None:
    """Have capture run a method's Python code, unless its rule ``applies`` to the arguments."""
    conditions[func] = applies


def intercept(
    func: Any, handler: Callable[..., Any], hides: Callable[[tuple[Any, ...]], bool]
) -> None:
    """Put ``handler`` before the rule of a solver, which it gets as its first argument.

    It runs only if an argument is tracked, or if ``hides`` says that one may hold tracked values.
    """
    handlers[func], hiding[func] = partial(handler, handlers[func]), hides
    entries[func] = Entry("composite", handlers[func])


def register_lazily(library: str, rules: str) -> None:
    """Import the module ``rules`` only once the user's program has imported ``library``."""
    _waiting[library] = rules


def register_on_call(modules: str, rules: str) -> None:
    """Import ``rules`` when a Python function is called whose module starts with ``modules``."""
    _on_call[modules] = rules


def load_for(module: object) -> None:
    """Import the rules that wait for a callee from a module of SciPy's, if it is one."""
    if module in _met or not (isinstance(module, str) and module.startswith("scipy")):
        return
    with forks.importing:
        found = [rules for prefix, rules in _on_call.items() if module.startswith(prefix)]
        for rules in found:
            import_module(rules)
        if not found:
            load_waiting()
        _met.add(module)


def load_waiting(everything: bool = False, package: str = "") -> None:
    """Import the rules of each library that is in use, or of all. ``package`` selects some."""
    with forks.importing:
        for library, rules in list(_waiting.items()):
            if everything or (library in sys.modules and library.startswith(package)):
                import_module(rules)
                _waiting.pop(library, None)
        for rules in _on_call.values() if everything else ():
            import_module(rules)


def lookup(func: Any) -> Any:
    """Return the handler of ``func``, or ``None``."""
    handler = handlers.get(func)
    if handler is None:
        load_waiting()
        handler = handlers.get(func)
    return handler

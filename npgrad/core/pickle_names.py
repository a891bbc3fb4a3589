"""The names that pickles use for npgrad's functions and classes, now and in earlier releases.

A new pickle of an array, a function, a module or an optimiser names only public modules, so that
files can move. What it needs beyond the public names is marked ``permanent``; those names, and the
attributes that such objects store, must last.
"""

from __future__ import annotations

import operator
import pkgutil
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

PERMANENT: dict[str, Callable[..., Any]] = {}  # Each is an attribute of ``npgrad``.
_public_classes: dict[type, str] = {}

# For each private module of version 0.1.0: the names that its pickles may look up there, and the
# path to each from ``npgrad`` if that differs. Its pickles also name the files of ``nn`` and
# ``optim``, which need an entry here if they ever move.
_RELEASED = {
    "capture.session": "differentiable _Differentiable",
    "compiler.graph": "graph",
    "compiler.jit": "jit _Compiled Stats=_Stats",
    "custom": "primitive Primitive=_CustomPrimitive _NumericRules",
    "device.known": "is_available=device.is_available",
    "differences": "CentralDifferences=_CentralDifferences",
    "gradcheck": "check_grads",
    "jacobians": "jacobian hessian _Jacobian",
    "leaves": "asarray no_grad",
    "operands": "as_array=_as_array",
    "recompute": "checkpoint _Checkpoint",
    "transforms": "grad value_and_grad vjp jvp hvp stop_gradient _Gradient _HessianProduct",
    "tree": "Tree=_Tree unflatten=_unflatten",
    "values": "wrap=_wrap",
}
# cloudpickle also imports ``npgrad.backward`` for a function that merely calls ``.backward()``.
_RELEASED |= dict.fromkeys(
    "backward blockwise bounds callbacks careful collector cotangents define exits large layout "
    "linearize placement protocols regions registry rules sensitivity states storage "
    "surface tape wrapper".split(),
    "",
)


def permanent(name: str) -> Callable[[T], T]:
    """Have pickles refer to a private function or class as ``npgrad.<name>``."""

    def decorate(obj: T) -> T:
        obj.__module__, obj.__qualname__ = "npgrad", name
        PERMANENT[name] = obj
        return obj

    return decorate


def publish(module: str) -> None:
    """Have pickles refer to the functions of a public module, and its objects' classes, by it."""
    scope = vars(sys.modules[module])
    for name in scope["__all__"]:
        obj = scope.get(name)
        if isinstance(obj, type):  # With another ``__module__``, inspect would not find its source.
            _public_classes[obj] = f"{module}:{name}"
        elif type(obj) is FunctionType and obj.__module__.startswith("npgrad"):
            obj.__qualname__ = name
            obj.__module__ = module


def with_public_class(obj: object, recipe: Any) -> Any:
    """Change a result of ``object.__reduce_ex__`` so that it names the class by its public path."""
    path = _public_classes.get(type(obj))
    return recipe if path is None else (_blank, (path,), *recipe[2:])


@permanent("_blank")
def _blank(path: str) -> object:
    return object.__new__(pkgutil.resolve_name(path))


class _ReleasedModules(MetaPathFinder, Loader):
    """Supplies the modules that are gone. Python asks it only for those that it has not found."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "npgrad" and rest in _RELEASED else None

    def exec_module(self, module: ModuleType) -> None:
        for entry in _RELEASED[module.__name__.partition(".")[2]].split():
            old, _, new = entry.partition("=")
            setattr(module, old, operator.attrgetter(new or old)(sys.modules["npgrad"]))


def accept_released_names() -> None:
    """Let the pickles of earlier releases find what they name."""
    finder = _ReleasedModules()
    sys.meta_path.append(finder)
    for name in _RELEASED:
        if module := sys.modules.get(f"npgrad.{name}"):
            finder.exec_module(module)

"""Names the user's objects and operators in the reasons that ``npgrad.explain`` prints."""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any

from npgrad.compiler.loops.values import Array, Constant, Number, Object, Row, Tuple
from npgrad.core.wrapper import Wrapper
from npgrad.errors import LIBRARY_FOLDERS, function_name

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
    "neg": "-", "pos": "+", "invert": "~",
}  # fmt: skip
_TYPE_NAMES = {"str": "string", "str_": "string", "ndarray": "array", "NoneType": "None value"}
# The public function that returns each of npgrad's classes of wrapped functions.
_WRAPPERS = {
    "_Checkpoint": "npgrad.checkpoint",
    "CustomPrimitive": "npgrad.primitive",
    "Compiled": "npgrad.jit",
    "_Mapped": "npgrad.vmap",
}


def operator_sign(name: str) -> str:
    return _SIGNS.get(name, name)


def instance_of(kind: Any) -> str:
    """Return a phrase such as "a list", for a class or for a kind that is a string."""
    name = str(getattr(kind, "__name__", kind))
    package = getattr(kind, "__module__", "").partition(".")[0]
    name = f"pandas {name}" if package == "pandas" else _TYPE_NAMES.get(name, name)
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def describe(x: Any) -> str:
    """Return a phrase for the Python object that a symbol represents."""
    if isinstance(x, Object | Row | Tuple):
        return instance_of(x.kind)
    if isinstance(x, Constant):
        return getattr(x.value, "__name__", None) or instance_of(type(x.value))
    return {Number: "a number", Array: "an array"}.get(type(x), "a function")


def name_of_callee(x: Any) -> str:
    """Return a phrase for a callable object, with the name under which the loop finds it."""
    if not isinstance(x, Object) or x.source is None:
        return describe(x)
    if x.kind.__module__ == "npgrad" and x.kind.__name__ in _WRAPPERS:
        return f"{x.source.name}, which is wrapped in {_WRAPPERS[x.kind.__name__]}"
    if issubclass(x.kind, Wrapper):
        return f"{x.source.name}, which is wrapped in npgrad.grad or a similar function"
    if x.kind.__name__ == "cython_function_or_method":
        return x.source.name
    return f"{x.source.name}, which is {describe(x)}"


def name_of_function(f: Any) -> str:
    """Return the name of a library's function, such as ``time.sleep``."""
    name, module = function_name(f), getattr(f, "__module__", None) or ""
    if module.startswith("scipy.stats") and hasattr(getattr(f, "__self__", None), "name"):
        return f"scipy.stats.{f.__self__.name}.{name}"
    public = module.partition("._")[0]
    is_exported = getattr(sys.modules.get(public), name, None) is f
    is_bare = public in ("", "builtins") or public.startswith("_")
    return f"{public}.{name}" if is_exported and not is_bare else name


def is_stand_in(code: CodeType) -> bool:
    return code.co_filename.startswith(LIBRARY_FOLDERS[0])


def name_of_code(code: CodeType) -> str:
    """Return the name by which the user called a function, which may be a stand-in."""
    if not is_stand_in(code):
        return code.co_name
    return {"extremum": "min or max"}.get(code.co_name, code.co_name.strip("_"))

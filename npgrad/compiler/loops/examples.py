"""Finds out what a library call does by running it on example arguments, plain and traced."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture import session
from npgrad.compiler.ir.graph import Equation, Type, Var
from npgrad.compiler.ir.guards import GUARDS, expect_real, same_bits
from npgrad.compiler.loops import wording
from npgrad.compiler.loops.values import (
    Unsupported,
)
from npgrad.compiler.native.slopes import isolated, trace_function
from npgrad.core.values import SCALAR_TYPES, Value, is_array


class Slot(NamedTuple):
    """The place of an array or a number in nested arguments or results."""

    position: int


@dataclass(frozen=True)
class Literal:
    """A constant in the arguments or results. It equals only a constant of the same type."""

    value: Any
    key: Hashable


class Container(NamedTuple):
    """A list, tuple or slice in the arguments or results."""

    kind: Any
    parts: tuple[Any, ...]


def literal(value: Any) -> Literal:
    is_data = type(value) in SCALAR_TYPES or isinstance(value, str | np.dtype)
    key: Any = (type(value), repr(value)) if is_data else id(value)
    return Literal(value, key)


def _filled(form: Any, leaves: Sequence[Any]) -> Any:
    if type(form) is not Container:
        return leaves[form.position] if type(form) is Slot else form.value
    parts = [_filled(part, leaves) for part in form.parts]
    return form.kind(parts) if form.kind in (list, tuple) else form.kind(*parts)


def _form_of(x: Any, leaves: list[Any]) -> Any:
    """Return the structure of a real result, and append its arrays and numbers to ``leaves``."""
    if isinstance(x, Value) or type(x) in SCALAR_TYPES or type(x) is np.ndarray:
        leaves.append(x)
        return Slot(len(leaves) - 1)
    if type(x) is list or (isinstance(x, tuple) and (type(x) is tuple or hasattr(x, "_make"))):
        return Container(type(x), tuple(_form_of(part, leaves) for part in x))
    if not isinstance(x, str | type | np.dtype | np.finfo | np.iinfo | None):
        raise Unsupported(f"a library function returns a {type(x).__name__}")
    return literal(x)


class Call(NamedTuple):
    """A function, or the name of a method of the first argument, and the arguments' structure."""

    function: Any
    args: Container
    keywords: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return (
            f".{self.function}"
            if isinstance(self.function, str)
            else wording.name_of_function(self.function)
        )

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        return _filled(self.args, leaves), {name: _filled(x, leaves) for name, x in self.keywords}

    def __call__(self, *leaves: Any) -> Any:
        f, (args, keywords) = self.function, self.arguments(leaves)
        if isinstance(f, str):
            found = getattr(args[0], f)
            return found(*args[1:], **keywords) if callable(found) else found
        is_dispatched = (
            type(f) in (np.ufunc, type(np.sum)) or getattr(f, "__module__", "") == "_operator"
        )
        if (is_dispatched and all(type(x) is not Container for x in self.args.parts)) or not any(
            isinstance(x, Value) for x in leaves
        ):
            return f(*args, **keywords)
        return session.run(f, args, keywords)

    def results(self, *leaves: Any) -> list[Any]:
        found: list[Any] = []
        _form_of(self(*leaves), found)
        return found


class Example(NamedTuple):
    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    whole: int = 2  # The value to use for an int.

    def make(self) -> Any:
        """Return a value in most functions' domain: sorted, or positive definite if square."""
        if self.kind is not np.ndarray:
            return self.kind(self.whole if self.dtype.kind in "iu" else 0.625)
        count = int(np.prod(self.shape))
        if self.dtype.kind in "biu":
            return (np.arange(count) % 2).astype(self.dtype).reshape(self.shape)
        data = np.linspace(0.25, 0.75, count).reshape(self.shape)
        if len(self.shape) > 1 and self.shape[-1] == self.shape[-2]:
            data = (data + data.mT) / (4 * self.shape[-1]) + np.eye(self.shape[-1]) / 2
        return data.astype(self.dtype)


class Outcome(NamedTuple):
    """What a call does on some examples. ``equations`` is ``None`` if it cannot be traced."""

    form: Any
    types: list[Type]
    changed: list[int]  # The positions of the arguments that the call writes to.
    gives_view: bool
    inputs: list[Var]
    equations: list[Equation] | None
    outputs: list[Var]  # The results, followed by the new contents of the changed arguments.
    is_dynamic: bool


@lru_cache(maxsize=2048)
def try_on(call: Call, examples: tuple[Example, ...]) -> Outcome | str:
    """Run a call on examples. Return its outcome, or the name of the exception that it raises."""
    data, plain = [x.make() for x in examples], list[Any]()
    try:
        with isolated(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            form = _form_of(call(*data), plain)
    except Unsupported:
        raise
    except Exception as error:  # noqa: BLE001 - the loop then leaves this call to Python.
        return type(error).__name__
    pairs = zip(data, examples, strict=True)
    changed = [
        i
        for i, (x, example) in enumerate(pairs)
        if is_array(x) and not same_bits(x, example.make())
    ]
    gives_view = any(
        is_array(x) and is_array(y) and (x is y or np.may_share_memory(x, y))
        for x in data
        for y in plain
    )
    outcome = Outcome(form, [Type.of(y) for y in plain], changed, gives_view, [], None, [], True)
    written: list[int] = []

    def traced(*xs: Any) -> list[Any]:
        results = call.results(*xs)
        written.extend(i for i, x in enumerate(xs) if x._link and x._link.storage.version)
        return [*results, *(xs[i] for i in written)]

    try:
        with warnings.catch_warnings(action="ignore"):
            trace, results = trace_function(traced, [x.make() for x in examples])
        with isolated(trace):
            outputs = list(map(trace.var_of, results))
    except Exception:  # noqa: BLE001 - the program can still call back into Python for it.
        return outcome
    is_dynamic = any(
        equation.op in GUARDS and equation.op is not expect_real for equation in trace.equations
    )
    if [y.shape for y in outputs[: len(plain)]] != [y.shape for y in outcome.types] or not set(
        changed
    ) <= set(written):
        return outcome
    return outcome._replace(
        changed=written,
        inputs=trace.inputs,
        equations=None if is_dynamic else trace.equations,
        outputs=outputs,
        is_dynamic=is_dynamic,
    )

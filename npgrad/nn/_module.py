"""``Module``: an object whose ``Array`` attributes are its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from npgrad.array import Array
from npgrad.leaves import asarray, is_leaf, relocate
from npgrad.states import export_state, load_state
from npgrad.storage import detached_view
from npgrad.tape import AMBIENT, node_on
from npgrad.tree import Holder
from npgrad.values import is_scalar


class _MatchesLeaves(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return is_leaf(instance)


class Parameter(metaclass=_MatchesLeaves):
    """A copy of ``data``, as an ``Array`` that requires a gradient."""

    def __new__(cls, data: Any, requires_grad: bool = True) -> Array:  # type: ignore[misc]
        data = detached_view(data) if isinstance(data, Array) else data
        return asarray(data, copy=True, requires_grad=requires_grad)


def _children(obj: Any) -> Any:
    if isinstance(obj, Module):
        return vars(obj).items()
    if isinstance(obj, dict):
        return obj.items()
    return enumerate(obj) if isinstance(obj, list | tuple) else ()


def _walk(obj: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The modules and arrays in and below an object, each once, with their dotted names."""
    if id(obj) in seen or not isinstance(obj, Module | Array | np.ndarray | dict | list | tuple):
        return
    seen.add(id(obj))
    yield path, obj
    for key, child in _children(obj):
        yield from _walk(child, f"{path}.{key}" if path else str(key), seen)


def _is_parameter(x: Any) -> bool:
    """An activation that a module has kept is none: it is on the tape, but no leaf."""
    return isinstance(x, Array) and not is_scalar(x) and (is_leaf(x) or not node_on(AMBIENT, x))


def _replaced(obj: Any, new: dict[int, Any]) -> Any:
    """A copy of an object with other arrays in it, which ``new`` has by the ids of the old."""
    if id(obj) in new:
        return new[id(obj)]
    if isinstance(obj, Module):
        twin = new[id(obj)] = object.__new__(type(obj))
        vars(twin).update({name: _replaced(child, new) for name, child in _children(obj)})
        return twin
    new[id(obj)] = obj  # In case it holds itself.
    items = {key: _replaced(child, new) for key, child in _children(obj)}
    if any(items[key] is not child for key, child in _children(obj)):
        make: Any = getattr(obj, "_make", type(obj))
        new[id(obj)] = obj.copy() if isinstance(obj, dict) else make(items.values())
        if isinstance(obj, dict):
            new[id(obj)].update(items)
    return new[id(obj)]


def _thawed(module: Module, require_gradients: list[bool]) -> Module:
    for parameter, wanted in zip(module.parameters(), require_gradients, strict=True):
        parameter.requires_grad = wanted
    return module


class Module(Holder):
    """The base of layers and models. Calling one calls its ``forward``.

    Its parameters are the ``Array`` objects among its attributes, and those in the modules, lists,
    tuples and dicts there. As an argument of ``grad``, it gives a module that holds the gradients.
    """

    training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. Define it in your subclass."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def named_parameters(self) -> list[tuple[str, Array]]:
        """Each parameter once, with a name such as ``"layers.0.weight"``."""
        return [(name, x) for name, x in _walk(self, "", set()) if _is_parameter(x)]

    def parameters(self) -> list[Array]:
        """Each parameter once, in the order in which the attributes were set."""
        return [x for _, x in self.named_parameters()]

    def zero_grad(self) -> None:
        """Set the ``.grad`` of each parameter to ``None``."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        """Set ``training`` here and in all modules below, for ``forward`` to look at."""
        for _, module in list(_walk(self, "", set())):
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        """``train(False)``."""
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move the parameters to a device, or cast the real ones to a float dtype, in place."""
        if dtype is None and not isinstance(device, str | None):
            device, dtype = None, device
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a module can be cast to a float dtype only, not {np.dtype(dtype)}")
        for parameter in self.parameters():
            relocate(parameter, device, dtype if parameter.dtype.kind == "f" else None)
        return self

    def _arrays(self) -> dict[str, Any]:
        found = _walk(self, "", set())
        return {name: x for name, x in found if _is_parameter(x) or isinstance(x, np.ndarray)}

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Copies of the parameters and of any plain arrays beside them, with flat names."""
        return export_state(self._arrays())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the values from ``state_dict()`` or ``np.load``. A mismatch changes nothing."""
        load_state(self._arrays(), state_dict, type(self).__name__)

    def __repr__(self) -> str:
        shapes = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.named_parameters())
        return f"{type(self).__name__}({', '.join(shapes)})"

    def __copy__(self) -> Self:
        return self._holding(self.parameters())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """An ``Array`` that requires a gradient refuses to be pickled by itself."""
        parameters = self.parameters()
        if not any(map(is_leaf, parameters)):
            return super().__reduce_ex__(protocol)
        frozen = self._holding([detached_view(x) if is_leaf(x) else x for x in parameters])
        return _thawed, (frozen, list(map(is_leaf, parameters)))

    def _held(self) -> dict[str, Any]:
        return dict(self.named_parameters())

    def _holding(self, arrays: Sequence[Any]) -> Self:
        # Plain data, as stop_gradient gives, would no longer count as a parameter.
        arrays = [x if isinstance(x, Array) and not is_scalar(x) else asarray(x) for x in arrays]
        return _replaced(self, dict(zip(map(id, self.parameters()), arrays, strict=True)))

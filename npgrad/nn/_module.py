"""``Module``: an object whose ``Array`` attributes are its parameters."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from npgrad.array import Array, asarray
from npgrad.autodiff.backward_style import in_place_of_parameter, is_leaf, relocate, role_of
from npgrad.autodiff.state_dict import export_state, load_state
from npgrad.core.pickle_names import with_public_class
from npgrad.core.pytree import Holder
from npgrad.core.storage import link_of
from npgrad.core.tape import AMBIENT, node_on
from npgrad.core.values import is_scalar
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import detached_view
from npgrad.nn._structure import COLLECTIONS, replaced, settings, walk


class _MatchesParameters(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return role_of(instance) is not None


class Parameter(metaclass=_MatchesParameters):
    """A copy of ``data``, as an ``Array`` that requires a gradient unless it is frozen."""

    def __new__(cls, data: Any, requires_grad: bool = True) -> Array:  # type: ignore[misc]
        data = detached_view(data) if isinstance(data, Array) else data
        parameter = asarray(data, copy=True, requires_grad=True)
        parameter.requires_grad = requires_grad
        return parameter


def _thawed(module: Module, require_gradients: list[bool | None]) -> Module:
    """Pickles from version 0.1.0 call this, as their arrays do not hold their own roles."""
    arrays = [x for _, x in walk(module) if isinstance(x, Array)]
    for x, wanted in zip(arrays, require_gradients, strict=True):
        if wanted is not None:
            x.requires_grad = True
            x.requires_grad = wanted
    return module


class Module(Holder):
    """The base of layers and models. Calling one calls its ``forward``.

    Its parameters are the ``Parameter`` objects that it holds, directly or in modules, containers
    and closures. Its other arrays are buffers: they are saved and moved, but not trained. As an
    argument of ``grad``, it gives a module that holds the gradients in place of the parameters.
    """

    training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. Define it in your subclass."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def named_parameters(self) -> list[tuple[str, Array]]:
        """Each parameter once, with a name such as ``"layers.0.weight"``."""
        return [(name, x) for name, x in walk(self) if role_of(x)]

    def parameters(self) -> list[Array]:
        """Each parameter once, in the order in which the attributes were set."""
        return [x for _, x in self.named_parameters()]

    def zero_grad(self) -> None:
        """Set the ``.grad`` of each parameter to ``None``."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        """Set ``training`` here and in all modules below, for ``forward`` to look at."""
        for _, module in list(walk(self)):
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        """``train(False)``."""
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move each ``Array`` to a device, or cast the real ones to a float dtype, in place."""
        if dtype is None and not isinstance(device, str | None):
            device, dtype = None, device
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"a module can be cast to a float dtype only, not {np.dtype(dtype)}")
        for x in self._arrays().values():
            if isinstance(x, Array):
                relocate(x, device, dtype if x.dtype.kind == "f" else None)
        return self

    def _arrays(self) -> dict[str, Any]:
        """The parameters, then the buffers. A private attribute or a kept activation is none."""
        buffers = {
            name: x
            for name, x in walk(self, through=COLLECTIONS)
            if isinstance(x, Array | np.ndarray) and "._" not in f".{name}"
            if not (role_of(x) or is_scalar(x) or node_on(AMBIENT, x))
        }
        return self._held() | buffers

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Copies of the parameters and the buffers, as plain arrays with flat names."""
        return export_state(self._arrays())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the values from ``state_dict()`` or ``np.load``. A mismatch changes nothing."""
        load_state(self._arrays(), state_dict, type(self).__name__)

    def __repr__(self) -> str:
        shapes = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.named_parameters())
        return f"{type(self).__name__}({', '.join(shapes)})"

    def __copy__(self) -> Self:
        return self._holding(self.parameters())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        found, twins = [x for _, x in walk(self)], {}
        for x in found:
            if isinstance(x, Module):
                twins[id(x)] = memo.setdefault(id(x), object.__new__(type(x)))
            elif isinstance(x, Array):
                twins[id(x)] = copy.deepcopy(x, memo)
        twins |= {id(twin): twin for twin in twins.values()}
        for x in found:
            if isinstance(x, Module) and not vars(memo[id(x)]):
                # deepcopy takes a function as it is, with the original layers in its closure.
                vars(memo[id(x)]).update(replaced(copy.deepcopy(vars(x), memo), twins))
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A kept activation goes as a constant. By itself it refuses to be pickled."""
        recipe = with_public_class(self, super().__reduce_ex__(protocol))
        found = [x for _, x in walk(self)]
        constants = {id(x): _detached(x) for x in found if _is_activation(x)}
        if not constants:
            return recipe
        # Modules and parameters stay themselves, as an optimiser in the pickle may hold them.
        return replaced(recipe, constants | {id(x): x for x in found if isinstance(x, Module)})

    def _held(self) -> dict[str, Any]:
        return dict(self.named_parameters())

    def _holding(self, arrays: Sequence[Any]) -> Self:
        found = [(name, x) for name, x in walk(self) if isinstance(x, Array)]
        parameters = [x for _, x in found if role_of(x)]
        storages = {link_of(x).storage for x in parameters}
        for name, x in found:
            if not role_of(x) and node_on(AMBIENT, x) and link_of(x).storage in storages:
                raise NonDifferentiableError(
                    f"{type(self).__name__}.{name} is a view of a parameter, which a copy of the "
                    "module cannot follow. Take the view in forward, or make it a property."
                )
        return replaced(
            self, dict(zip(map(id, parameters), map(in_place_of_parameter, arrays), strict=True))
        )

    def _settings(self) -> list[Any]:
        return settings(self)

    def _take_over(self, twin: Holder) -> None:
        modules = {name: x for name, x in walk(self) if isinstance(x, Module)}
        for path, copied in list(walk(twin)):
            if isinstance(copied, Module) and path in modules:
                mine = vars(modules[path])
                for name, value in vars(copied).items():
                    if value is not mine.get(name, mine) and not _holds_structure(value):
                        mine[name] = value


def _is_activation(x: Any) -> bool:
    return node_on(AMBIENT, x) is not None and not is_leaf(x)


def _detached(x: Any) -> Any:
    return in_place_of_parameter(detached_view(x)) if role_of(x) else detached_view(x)


def _holds_structure(obj: Any) -> bool:
    return any(isinstance(x, Module) or role_of(x) for _, x in walk(obj))

"""The interface to other libraries' array types, such as quantities, masked arrays and tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from npgrad.core import forks


class Adapter(ABC):
    """Splits an object into its numbers and the rest, and puts it together again."""

    @abstractmethod
    def split(self, obj: Any) -> tuple[Any, Any]:
        """Return the numbers, as an array or a pytree of arrays, and the rest, such as a unit."""

    @abstractmethod
    def join(self, numbers: Any, rest: Any) -> Any:
        """Return an object with these numbers, which may be tracked."""

    def join_gradient(self, numbers: Any, rest: Any, loss: Any) -> Any:
        """Return a gradient as an object of this type.

        If the loss has this type too, ``loss`` is the rest (such as the unit) of the loss.
        """
        return self.join(numbers, rest)

    def as_direction(self, obj: Any, like: Any) -> Any:
        """Return a tangent or a cotangent in the unit, or the order of axes, of ``like``."""
        return obj

    def is_same(self, rest: Any, other: Any) -> bool:
        """Return whether a trace that was made with the metadata ``rest`` holds for ``other``."""
        return bool(rest == other)

    def accepts(self, obj: Any) -> bool:
        """Return whether this object can be split."""
        return True

    def is_exact(self, obj: Any) -> bool:
        """Return whether joining the parts of this object gives it back with the same dtypes."""
        return True

    def is_costly(self, obj: Any) -> bool:
        """Return whether ``jit`` should take this argument as a constant until it is replaced."""
        return False

    def varies(self, obj: Any) -> bool:
        """Return whether ``jit`` takes the numbers of this argument as inputs."""
        return True


class ContainerAdapter(Adapter):
    """The adapter of a library that capture does not enter, whose objects need a stand-in."""

    @abstractmethod
    def stand_in(self, obj: Any, in_place: bool = False) -> StandIn:
        """Return a stand-in for an object that is about to meet a tracked value.

        If the object is to be changed ``in_place``, it becomes the stand-in until the call ends.
        """

    @abstractmethod
    def watch(self, obj: Any) -> Callable[[], bool]:
        """Return a test of whether an object still holds what it holds now."""

    @abstractmethod
    def choose(self, f: Any, args: tuple[Any, ...]) -> Any:
        """Return what to call in place of one of the library's functions, or ``None``."""


class StandIn:
    """Holds tracked values in place of an object that cannot, and behaves as that object does."""

    def _as_operand(self) -> Any:
        """Return what ``np.asarray`` would give, with its tracking."""
        raise NotImplementedError

    def _arrays(self) -> list[Any]:
        """Return the arrays in it that may be tracked."""
        raise NotImplementedError

    def _example(self) -> Any:
        """Return an object of the class that it stands for."""
        raise NotImplementedError

    def _with_arrays(self, convert: Callable[[Any], Any]) -> Any:
        """Return a copy with each array converted. If all are plain, it is the real object."""
        raise NotImplementedError


_adapters: dict[type, Adapter] = {}
_containers: dict[str, ContainerAdapter] = {}
_constants: dict[type, Callable[[Any], Hashable]] = {}
_waiting: dict[str, str] = {}
_packages: set[str] = set()


def register(adapter: Adapter, *classes: type) -> None:
    """Use an adapter for these classes and their subclasses."""
    _adapters.update(dict.fromkeys(classes, adapter))
    if isinstance(adapter, ContainerAdapter):
        _containers[_package(classes[0])] = adapter
    _for_class.cache_clear()


def register_constants(*classes: type, settings: Callable[[Any], Hashable]) -> None:
    """Say that objects of these classes, such as units, hold no tracked values.

    A package's code that is given only such objects and plain numbers then needs no hooks. ``jit``
    takes its results to hold for as long as the ``settings`` of such an object stay equal.
    """
    _constants.update(dict.fromkeys(classes, settings))
    _settings_for.cache_clear()


@lru_cache(maxsize=512)
def _settings_for(cls: type) -> Callable[[Any], Hashable] | None:
    return next((_constants[base] for base in cls.__mro__ if base in _constants), None)


def is_constant(obj: Any) -> bool:
    return settings_of_constants((obj,), ()) is not None


def settings_of_constants(
    args: tuple[Any, ...], plain: Container[type]
) -> Callable[[], Any] | None:
    """Return a function that reads the settings of the constants among some arguments.

    Return ``None`` unless there is such a constant, and the other arguments have ``plain`` types.
    """
    found = None
    for x in args if _constants else ():
        if type(x) not in plain:
            cls: Any = x if isinstance(x, type) else type(x)
            if (settings := _settings_for(cls) if type(cls).__hash__ is not None else None) is None:
                return None
            found = found or partial(settings, x)
    return found


def register_lazily(package: str, module: str) -> None:
    """Import the module with an adapter when an object or a function of a package is first met."""
    _waiting[package] = module
    _packages.add(package)


def has_adapter(package: str) -> bool:
    return package in _packages


def _package(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def load(package: str) -> None:
    """Import the adapter of a package, if it has one."""
    if package in _waiting:
        with forks.importing:
            import_module(_waiting.get(package, __name__))
            _waiting.pop(package, None)


@lru_cache(maxsize=512)
def _for_class(cls: type) -> Adapter | None:
    for base in () if cls is np.ndarray else cls.__mro__:
        load(_package(base))
        if base in _adapters:
            return _adapters[base]
    return None


def adapter_of(obj: Any) -> Adapter | None:
    """Return the adapter that can split an object, if there is one."""
    cls: Any = type(obj)
    adapter = _for_class(cls) if type(cls).__hash__ is not None else None
    return adapter if adapter is not None and adapter.accepts(obj) else None


def container_adapter(package: str) -> ContainerAdapter | None:
    """Return the adapter of a library that capture does not enter, if it has one."""
    load(package)
    return _containers.get(package)


def needs_stand_in(obj: Any) -> bool:
    """Return whether this is an array type that cannot hold a tracked value."""
    return isinstance(adapter_of(obj), ContainerAdapter) and not isinstance(obj, StandIn)


def stand_in(obj: Any, in_place: bool = False) -> Any:
    """Return the stand-in for an object that needs one, and any other object as it is."""
    adapter = None if isinstance(obj, StandIn) else adapter_of(obj)
    return adapter.stand_in(obj, in_place) if isinstance(adapter, ContainerAdapter) else obj

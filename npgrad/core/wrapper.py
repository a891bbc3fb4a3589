"""The base of the functions that transforms return."""

from __future__ import annotations

import functools
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from weakref import WeakValueDictionary

_couriers: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


class _Exchanged:
    """A function that calls ``here``, but that is unpickled as ``functools.partial(*there)``."""

    def __init__(self, here: Callable[[], Any], *there: Any) -> None:
        self._here, self._there = here, there

    def __call__(self) -> Any:
        return self._here()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, self._there


class PicklesByName:
    """The result of a decorator, which has taken over the name of the decorated function.

    ``pickle`` stores a function as its name, but ``cloudpickle`` copies those of ``__main__``, and
    an object is not told which of the two is asking. So this object is pickled as two plain
    functions, ``_itself`` and ``_contents``, that have names below its own. If they are stored by
    name, they give the object and nothing to fill in. If they are copied, they give a blank object
    and its attributes, which may refer to the object.
    """

    def _path(self) -> str | None:
        """Return the dotted name that leads from its module to this very object, if any."""
        module = sys.modules.get(getattr(self, "__module__", ""))
        name = getattr(self, "__qualname__", None)
        for path in (name, f"{name}.func") if name else ():  # A classmethod may give a partial.
            with suppress(AttributeError):
                if operator.attrgetter(path)(module) is self:
                    return path
        return None

    def _courier(self, name: str, fetch: _Exchanged) -> Callable[[], Any]:
        def courier() -> Any:
            return fetch()

        courier.__module__, courier.__qualname__ = self.__module__, f"{self._path()}.{name}"
        # pickle checks that the name gives this very function.
        return _couriers.setdefault((id(self), name), courier)

    @property
    def _itself(self) -> Callable[[], Any]:
        return self._courier("_itself", _Exchanged(lambda: self, object.__new__, type(self)))

    @property
    def _contents(self) -> Callable[[], Any]:
        return self._courier("_contents", _Exchanged(lambda: vars(self), vars, self.__copy__()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        path = self._path()
        if path is None:
            return super().__reduce_ex__(protocol)
        if protocol >= 4:
            return self._itself, (), self._contents
        # Older protocols reach a dotted name by pickling its owner, which would never end.
        return pkgutil.resolve_name, (f"{self.__module__}:{path}",)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state() if callable(state) else state)

    def __copy__(self) -> Self:
        recipe: Any = super().__reduce_ex__(4)
        clone = recipe[0](*recipe[1])
        vars(clone).update(*recipe[2:3])
        return clone


class Wrapper(PicklesByName):
    """A function made from another. It is a class so that it can be pickled."""

    def __init__(self, f: Callable[..., Any]) -> None:
        if not callable(f):
            raise TypeError(f"npgrad needs a function here, not a {type(f).__name__}")
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if hasattr(f, name):
                setattr(self, name, getattr(f, name))
        self._f = f

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._f)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _reachable(self) -> tuple[Any, ...]:
        """Return the user's objects that a call depends on, for ``jit`` to watch."""
        return (self._f,)

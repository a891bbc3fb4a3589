"""Fast binding of a solver's arguments. ``inspect`` would take longer than a small solve."""

from __future__ import annotations

import inspect
from typing import Any


class Signature:
    """Binds arguments as ``inspect`` does, but validates each pattern of arguments only once.

    Attributes
    ----------
    defaults
        Maps the name of every parameter to its default, which may be ``inspect.Parameter.empty``.
    """

    def __init__(self, func: Any) -> None:
        signature = inspect.signature(func)
        if "rng" in signature.parameters and "seed" not in signature.parameters:
            # SciPy 1.15 takes this older name, but does not list it.
            seed = inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY, default=None)
            signature = signature.replace(parameters=[*signature.parameters.values(), seed])
        self._signature = signature
        self.defaults = {name: x.default for name, x in signature.parameters.items()}
        kinds = {x.kind for x in signature.parameters.values()}
        by_name = {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}
        # A decorator may treat an argument differently if it comes by name.
        self._takes_all_by_name = kinds <= by_name and not hasattr(func, "__wrapped__")
        self._valid: set[tuple[Any, ...]] = set()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Return the arguments by name, or ``None`` if they do not fit."""
        form = len(args), *kwargs
        if form in self._valid:
            return dict(zip(self.defaults, args, strict=False), **kwargs)
        try:
            arguments = self._signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None
        if self._takes_all_by_name:
            self._valid.add(form)
        return arguments

    def call(self, func: Any, arguments: dict[str, Any]) -> Any:
        if self._takes_all_by_name:
            return func(**arguments)
        bound = inspect.BoundArguments(self._signature, arguments)
        return func(*bound.args, **bound.kwargs)

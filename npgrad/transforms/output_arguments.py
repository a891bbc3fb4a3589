"""Treats a compiled kernel that writes into its arguments as one that returns what it wrote."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.core.escape_guards import remember
from npgrad.core.values import duplicate, is_array, on_host
from npgrad.errors import NonDifferentiableError
from npgrad.memory.view_geometry import is_writeable

Arguments = dict[Any, Any]  # By position or by keyword.


def by_place(args: Any, kwargs: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def call_with(fn: Callable[..., Any], arguments: Arguments) -> Any:
    args = [arguments[place] for place in sorted(p for p in arguments if type(p) is int)]
    return fn(*args, **{place: x for place, x in arguments.items() if type(place) is str})


def changed_places(before: Arguments, after: Arguments) -> list[Any]:
    return [
        place
        for place, x in before.items()
        if is_array(x) and on_host(x).tobytes() != on_host(after[place]).tobytes()
    ]


def returned_places(result: Any, before: Arguments, after: Arguments) -> list[Any]:
    """Return the places of the arrays that a function has returned, and so has likely filled."""
    writeable = [place for place, x in before.items() if is_array(x) and is_writeable(x)]
    return [place for place in writeable if any(part is after[place] for part in _parts(result))]


def places_changed_nearby(fn: Callable[..., Any], arguments: Arguments, places: Any) -> list[Any]:
    """Find the writes that happen to leave an array as it is, by a call at another point."""

    def nudged(x: Any) -> Any:
        return x + 1e-4 * (abs(x) + (x == 0)) if np.result_type(x).kind in "fc" else x

    before = {place: nudged(arguments[place]) for place in places}
    after = {place: duplicate(x) if is_array(x) else x for place, x in before.items()}
    with contextlib.suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
        call_with(fn, {**arguments, **after})  # The point may lie outside its domain.
    return changed_places(before, after)


def refuse_aliases(name: str, arguments: Arguments, written: list[Any]) -> None:
    """Refuse aliased arguments: the function gets a copy of each, so one would miss a write."""
    arrays = {place: x for place, x in arguments.items() if type(x) is np.ndarray}
    for place, other in itertools.product(arrays.keys() & written, arrays):
        if place != other and np.shares_memory(arrays[place], arrays[other]):
            raise remember(
                NonDifferentiableError(
                    f"the primitive {name} writes to argument {place!r}, which shares memory with "
                    f"argument {other!r}. Pass a copy as one of them."
                )
            )


class Writes:
    """Which arguments one call has written to, and which of them it has also returned."""

    def __init__(self, places: list[Any], result: Any, arguments: Arguments) -> None:
        self.places = places
        self._rebuild = getattr(result, "_make", tuple) if isinstance(result, tuple) else None
        self._count = 0 if result is None else len(_parts(result))
        self._aliases = {
            i: place
            for i, part in enumerate(_parts(result))
            for place in places
            if part is arguments[place]
        }

    def outputs(self, result: Any, arguments: Arguments) -> tuple[Any, ...]:
        """Return the results, and then the written arguments that are not among them."""
        unreturned = [arguments[place] for place in self._unreturned()]
        return *_parts(result)[: self._count], *unreturned

    def _unreturned(self) -> list[Any]:
        return [place for place in self.places if place not in self._aliases.values()]

    def for_rules(self, outputs: Any) -> tuple[Any, Any]:
        """Split outputs into what a rule knows as the result, and the rest."""
        count = self._count or len(outputs)
        is_tuple = self._rebuild is not None or (not self._count and count > 1)
        return tuple(outputs[:count]) if is_tuple else outputs[0], outputs[count:]

    def deliver(self, outputs: Any, arguments: Arguments) -> Any:
        """Make the writes in the caller's arrays, and return the function's result."""
        written = dict(zip(self._unreturned(), outputs[self._count :], strict=True))
        written |= {place: outputs[i] for i, place in self._aliases.items()}
        for place, contents in written.items():
            call(operator.setitem, arguments[place], ..., contents)
        parts = [
            arguments[self._aliases[i]] if i in self._aliases else outputs[i]
            for i in range(self._count)
        ]
        return self._rebuild(parts) if self._rebuild else parts[0] if parts else None

    def returned_by(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that gives all the outputs, and leaves its arguments as they are."""

        def with_outputs(*args: Any, **kwargs: Any) -> Any:
            arguments = by_place(args, kwargs)
            arguments |= {place: duplicate(arguments[place]) for place in self.places}
            return self.outputs(call_with(fn, arguments), arguments)

        with_outputs.__name__ = getattr(fn, "__name__", with_outputs.__name__)
        return with_outputs


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)

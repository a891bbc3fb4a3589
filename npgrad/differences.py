"""Central differences, for a primitive whose author asked for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.errors import function_name


class CentralDifferences:
    """The sensitivities of a function's results to one argument, with shape ``result + argument``.

    For a complex argument, those to its real parts come first, then those to its imaginary parts.
    """

    def __init__(self, fn: Callable[..., Any], place: int) -> None:
        self._fn, self._place = fn, place
        self._order: int = getattr(fn, "_order", 0) + 1
        self.__name__ = f"the central differences of {function_name(fn)}"

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        x = np.asarray(args[self._place])
        x = x.astype(np.result_type(x, 1.0))

        def at(point: Any) -> list[Any]:
            # Copies both ways: the function may overwrite its arguments or reuse its result.
            given = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            given[self._place] = point if isinstance(args[self._place], np.ndarray) else point[()]
            result = self._fn(*given, **kwargs)
            parts = result if isinstance(result, tuple) else (result,)
            return [np.array(y, np.result_type(np.asarray(y), 1.0)) for y in parts]

        centre = at(x.copy())
        precision = max(np.finfo(y.dtype).eps for y in (x, *centre))
        found: list[Any] = []
        for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
            blocks = [np.zeros(y.shape + x.shape, y.dtype) for y in centre]
            for index in np.ndindex(x.shape):
                slopes = self._slopes(at, x, index, unit, centre, float(precision))
                for block, slope in zip(blocks, slopes, strict=True):
                    block[(..., *index)] = slope
            found += blocks
        return tuple(found)

    def _slopes(
        self, at: Any, x: Any, index: Any, unit: complex, centre: list[Any], precision: float
    ) -> list[Any]:
        """The step is relative to the element, unless that moves no result beyond its rounding."""
        relative = precision ** (1 / (2 + self._order))
        size = float(abs(x[index]))
        for scale in (size, 1.0) if 0 < size < 1 else (size or 1.0,):
            up, down = x.copy(), x.copy()
            up[index] += unit * relative * scale
            down[index] -= unit * relative * scale
            step = abs(up[index] - down[index])
            changes = [a - b for a, b in zip(at(up), at(down), strict=True)]
            pairs = zip(changes, centre, strict=True)
            if any((np.abs(d) > 1e-3 * relative * np.abs(y)).any() for d, y in pairs):
                break
        return [change / step for change in changes]


def contract(gs: tuple[Any, ...], sensitivities: tuple[Any, ...], is_complex: bool) -> Any:
    """The gradient in the argument, from the gradients in the results."""

    def along(blocks: tuple[Any, ...]) -> Any:
        pairs = zip(gs, blocks, strict=True)
        return sum(np.real(np.tensordot(np.conjugate(g), block, np.ndim(g))) for g, block in pairs)

    real = along(sensitivities[: len(gs)])
    return real + along(sensitivities[len(gs) :]) * 1j if is_complex else real

"""Central differences, for a primitive whose author asked for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.pickle_names import permanent
from npgrad.errors import NonDifferentiableError, function_name
from npgrad.transforms.output_arguments import by_place, call_with


@permanent("_CentralDifferences")
class CentralDifferences:
    """The Jacobians of a function's results in one argument, each of shape ``result + argument``.

    For a complex argument, the Jacobians in its real parts come first, then those in its imaginary
    parts.
    """

    def __init__(self, fn: Callable[..., Any], place: int | str) -> None:
        self._fn, self._place = fn, place
        self._order: int = getattr(fn, "_order", 0) + 1
        self.__name__ = f"the central differences of {function_name(fn)}"

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        arguments = by_place(args, kwargs)
        x = np.asarray(arguments[self._place])
        x = x.astype(np.result_type(x, 1.0))

        def at(point: Any) -> list[Any]:
            # Arguments and results are copied, since the function may overwrite or reuse them.
            given = {
                p: y.copy("K") if isinstance(y, np.ndarray) else y for p, y in arguments.items()
            }
            is_array = isinstance(arguments[self._place], np.ndarray)
            result = call_with(self._fn, {**given, self._place: point if is_array else point[()]})
            parts = result if isinstance(result, tuple) else (result,)
            return [np.array(y, np.result_type(np.asarray(y), 1.0)) for y in parts]

        centre = at(x.copy())
        precision = max(np.finfo(y.dtype).eps for y in (x, *centre))
        sizes = np.abs(_joined(centre))
        if (
            self._order == 1
            and (
                np.abs(_joined(at(x.copy())) - _joined(centre))
                > 1e3 * precision * sizes.max(initial=0)
            ).any()
        ):
            raise NonDifferentiableError(
                f"{function_name(self._fn)} gave two results for the same arguments, so it has no "
                "finite differences. It may draw random numbers or keep a state. Fix its seed, "
                "or give it exact derivatives with .defvjp(...)."
            )
        ends = np.cumsum([y.size for y in centre])[:-1]
        found: list[Any] = []
        for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
            blocks = [np.zeros(y.shape + x.shape, y.dtype) for y in centre]
            for index in np.ndindex(x.shape):
                with np.errstate(all="ignore"):
                    slopes = self._slopes(
                        lambda point: _joined(at(point)), x, index, unit, sizes, float(precision)
                    )
                for block, y, part in zip(blocks, centre, np.split(slopes, ends), strict=True):
                    block[(..., *index)] = (part if y.dtype.kind == "c" else part.real).reshape(
                        y.shape
                    )
            found += blocks
        return tuple(found)

    def _slopes(self, at: Any, x: Any, index: Any, unit: complex, sizes: Any, eps: float) -> Any:
        """Return the derivatives in one element.

        The step is relative to the element, or to 1 where so short a step is lost in rounding.
        """
        relative = eps ** (1 / (2 + self._order))
        rounding = eps ** (2 / (1 + self._order)) * sizes

        def slope(step: float) -> Any:
            up, down = x.copy(), x.copy()
            up[index] += unit * step
            down[index] -= unit * step
            return (at(up) - at(down)) / abs(up[index] - down[index])

        size = float(abs(x[index])) or 1.0
        found = _refined(slope, relative * size, rounding, relative)
        uncertainty = 4 * rounding / (relative * size)
        drowned = uncertainty > relative / 100 * np.abs(found)
        if size < 0.01 and drowned.any():
            # The longer step may leave the function's domain.
            with contextlib.suppress(ArithmeticError, ValueError):
                wide = _refined(slope, relative, rounding, relative)
                found = np.where(drowned & (np.abs(wide - found) <= uncertainty), wide, found)
        return found


class ElementwiseDifferences(CentralDifferences):
    """The derivatives of a ufunc's results in one real argument. All its elements move at once."""

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        place = int(self._place)
        x = np.asarray(args[place])
        x = x.astype(np.result_type(x, 1.0))
        sizes = np.where(x == 0, 1, np.abs(x))

        def along(t: Any) -> Any:
            return self._fn(*args[:place], x + t * sizes, *args[place + 1 :], **kwargs)

        along._order = self._order - 1  # type: ignore[attr-defined]
        return tuple(slopes / sizes for slopes in CentralDifferences(along, 0)(x.dtype.type()))


def _joined(parts: list[Any]) -> Any:
    return np.concatenate([y.ravel() for y in parts])


def _refined(slope: Callable[[float], Any], step: float, rounding: Any, relative: float) -> Any:
    """Return each difference quotient at the step that agrees best with one a tenth as long."""
    best = coarse = slope(step)
    least, unsettled = np.full(best.shape, np.inf), np.isfinite(rounding)
    for _ in range(int(-2 * np.log10(relative))):
        step /= 10
        fine = slope(step)
        gap = np.abs(coarse - fine)
        error = gap / np.maximum(np.abs(coarse), np.abs(fine))
        better = unsettled & (error < least)
        best, least = np.where(better, coarse, best), np.where(better, error, least)
        agrees = gap <= relative / 100 * np.abs(fine) + 4 * rounding / step
        unsettled &= ~agrees & (better | (least > 0.1))  # Past the best step, noise takes over.
        if not unsettled.any():
            break
        coarse = fine
    return best


def contract(gs: tuple[Any, ...], sensitivities: tuple[Any, ...], is_complex: bool) -> Any:
    """Return the gradient in the argument, given the gradients in the results."""

    def along(blocks: tuple[Any, ...]) -> Any:
        pairs = zip(gs, blocks, strict=True)
        return sum(np.real(np.tensordot(np.conjugate(g), block, np.ndim(g))) for g, block in pairs)

    real = along(sensitivities[: len(gs)])
    return real + along(sensitivities[len(gs) :]) * 1j if is_complex else real

"""Converts between the user's nested parameters and the flat vector that SciPy works on."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npgrad.autodiff.backward_style import is_frozen, role_of
from npgrad.core.pytree import Tree, flatten, flatten_like, paths, unflatten
from npgrad.core.values import as_plain

# The fields of SciPy's results that have one entry for each parameter.
_PER_PARAMETER = ("x", "jac", "grad", "lagrangian_grad", "active_mask")


class _Slot(NamedTuple):
    """Where a leaf lies in the vector. A complex one has its real parts first."""

    start: int
    shape: tuple[int, ...]
    is_complex: bool

    def read(self, x: Any) -> Any:
        real = self._block(x, self.start)
        if not self.is_complex:
            return real
        return real + 1j * self._block(x, self.start + math.prod(self.shape))

    def _block(self, x: Any, start: int) -> Any:
        if not self.shape:
            return x[start]
        return x[start : start + math.prod(self.shape)].reshape(self.shape)


def _is_number(obj: Any) -> bool:
    return flatten(obj)[1] is None and np.ndim(obj) == 0


def _is_pair(obj: Any) -> bool:
    return isinstance(obj, tuple | list) and len(obj) == 2 and all(map(_is_number, obj))


def _is_flat(x0: Any) -> bool:
    """Return whether SciPy accepts these parameters as they are."""
    if type(x0) in (tuple, list):
        return all(map(_is_number, x0))
    return flatten(x0)[1] is None and np.ndim(x0) <= 1


class Layout:
    """The layout of parameters that are already a vector. Each conversion is the identity."""

    def __init__(self, x0: Any) -> None:
        self.start = x0

    def nested(self, x: Any) -> Any:
        """Return the vector in the structure that the user's functions take."""
        return x

    def vector(self, params: Any, what: str) -> Any:
        """Flatten a value with the parameters' structure, such as the user's own gradient."""
        return params

    def spread(self, given: Any, default: float, what: str) -> Any:
        """Return an option that has a number for each parameter in SciPy's flat form."""
        return given

    def pairs(self, bounds: Any) -> Any:
        """Return the bounds of ``minimize`` in SciPy's flat form."""
        return bounds

    def plain(self, f: Any) -> Any:
        """Return ``f`` as a function of the vector, or unchanged if it is not callable."""
        return f

    def callback(self, callback: Any) -> Any:
        """Return a callback for SciPy that passes nested parameters to the user's callback."""
        return callback

    def result(self, result: Any) -> Any:
        """Return SciPy's result with its vectors in the structure of the parameters."""
        return result


class NestedLayout(Layout):
    """The layout of parameters that are a pytree, or an array of several dimensions."""

    def __init__(self, x0: Any, name: str) -> None:
        leaves, self._tree = flatten(x0)
        self._leaves = [x if is_frozen(x) else as_plain(x) if role_of(x) else x for x in leaves]
        self._slots: list[_Slot | None] = []
        self.size = 0
        for leaf, path in zip(self._leaves, paths(self._tree, name), strict=True):
            if isinstance(leaf, str | bytes | bool | np.bool_ | None) or is_frozen(leaf):
                self._slots.append(None)
                continue
            array = np.asarray(leaf)
            if array.dtype.kind not in "fiuc":
                raise TypeError(
                    f"{path} is a {type(leaf).__name__} of dtype {array.dtype}, which cannot be "
                    "optimised. Parameters are arrays, numbers, or containers of them."
                )
            self._slots.append(_Slot(self.size, array.shape, array.dtype.kind == "c"))
            self.size += array.size * (2 if array.dtype.kind == "c" else 1)
        if not self.size:
            raise ValueError(f"{name} holds no numbers to optimise")
        super().__init__(np.array(self.vector(unflatten(self._tree, self._leaves), name), float))

    def nested(self, x: Any) -> Any:
        pairs = zip(self._leaves, self._slots, strict=True)
        return unflatten(self._tree, [slot.read(x) if slot else leaf for leaf, slot in pairs])

    def vector(self, params: Any, what: str) -> Any:
        blocks: list[Any] = []
        parts = flatten_like(self._tree, params, what)
        for part, slot, path in zip(parts, self._slots, paths(self._tree, what), strict=True):
            if slot:
                if np.shape(part) != slot.shape:
                    raise ValueError(f"{path} has shape {np.shape(part)}, not {slot.shape}")
                part = np.ravel(part)
                blocks += [part.real, part.imag] if slot.is_complex else [part]
        return np.concatenate(blocks)

    def spread(self, given: Any, default: float, what: str) -> Any:
        if _is_number(given) or self._is_vector(given, _is_number):
            return given
        return self._fill(_per_leaf(self._tree, given, _is_number, what), default, what)

    def pairs(self, bounds: Any) -> Any:
        if bounds is None or hasattr(bounds, "keep_feasible") or self._is_vector(bounds, _is_pair):
            return bounds
        parts = _per_leaf(self._tree, bounds, _is_pair, "bounds")
        parts = [(None, None) if part is None else part for part in parts]
        for part, path in zip(parts, paths(self._tree, "bounds"), strict=True):
            if _is_number(part) or len(part) != 2:
                raise ValueError(f"{path} has to be a pair (low, high)")
        low = self._fill([part[0] for part in parts], -np.inf, "bounds")
        high = self._fill([part[1] for part in parts], np.inf, "bounds")
        return list(zip(low, high, strict=True))

    def _is_vector(self, given: Any, is_entry: Callable[[Any], bool]) -> bool:
        """Return whether an option is in SciPy's flat form, with an entry for each number."""
        if isinstance(given, np.ndarray):
            given = given.tolist()
        return (
            type(given) in (tuple, list) and len(given) == self.size and all(map(is_entry, given))
        )

    def _fill(self, parts: list[Any], default: float, what: str) -> Any:
        blocks = []
        for part, slot, path in zip(parts, self._slots, paths(self._tree, what), strict=True):
            if slot:
                try:
                    block = np.broadcast_to(default if part is None else part, slot.shape)
                except ValueError:
                    raise ValueError(f"{path} does not broadcast to shape {slot.shape}") from None
                blocks += [block.ravel()] * (2 if slot.is_complex else 1)
        return np.concatenate(blocks, dtype=np.float64)

    def plain(self, f: Any) -> Any:
        if not callable(f):
            return f
        return lambda x, /, *args, **kwargs: f(self.nested(x), *args, **kwargs)

    def callback(self, callback: Any) -> Any:
        if callback is None:
            return None
        # SciPy chooses what to pass by the name of the parameter.
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda intermediate_result: callback(
                intermediate_result=self._progress(intermediate_result)
            )
        return lambda *args: callback(*map(self._progress, args))

    def _progress(self, state: Any) -> Any:
        return self.result(state) if isinstance(state, dict) else self.nested(np.copy(state))

    def result(self, result: Any) -> Any:
        result = copy.copy(result)
        for name in _PER_PARAMETER:
            if getattr(result.get(name), "shape", None) == (self.size,):
                result[name] = self.nested(np.copy(result[name]))
        if "allvecs" in result:
            result["allvecs"] = [self.nested(np.copy(x)) for x in result["allvecs"]]
        return result


def _per_leaf(
    tree: Tree | None, given: Any, is_whole: Callable[[Any], bool], what: str
) -> list[Any]:
    """Return the part of an option that applies to each leaf. A dict may leave entries out."""
    if tree is None:
        return [given]
    if given is None or is_whole(given):
        parts = [given] * len(tree.keys)
    elif isinstance(given, dict):
        if unknown := [key for key in given if key not in tree.keys]:
            raise ValueError(f"{what} names {unknown}, but the parameters are {list(tree.keys)}")
        parts = [given.get(key) for key in tree.keys]
    else:
        parts = flatten_like(tree._replace(children=(None,) * len(tree.keys)), given, what)
    pairs = zip(tree.children, parts, strict=True)
    return [leaf for child, part in pairs for leaf in _per_leaf(child, part, is_whole, what)]


def layout_of(x0: Any, name: str = "x0") -> Layout:
    """Return the layout that converts between these parameters and a vector."""
    return Layout(x0) if _is_flat(x0) else NestedLayout(x0, name)

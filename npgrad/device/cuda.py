"""An NVIDIA GPU as a device, through CuPy. It corrects for CuPy's differences from NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from npgrad.device.base import Device, Key, Operation, may_repeat
from npgrad.device.cupy_counting import COUNTERPARTS
from npgrad.device.cupy_fixes import NAMED_RESULTS, REPLACEMENTS, UFUNCS
from npgrad.device.cupy_precision import FACTORISATIONS, in_double
from npgrad.errors import warn

_ATOMIC = frozenset(map(np.dtype, ["f2", "f4", "f8", "i4", "i8", "u4", "u8"]))  # For add.at.
# The modules that define the errors of the driver, NVRTC and the CUDA libraries.
_GPU_ERROR_MODULES = ("cupy_backends", "cupy.cuda")
_warned: set[str] = set()


class Cuda(Device):
    """One GPU. ``cupy`` and ``cupyx`` are the modules, or stand-ins for them."""

    def __init__(self, name: str, index: int, cupy: Any, cupyx: Any) -> None:
        self.name, self._index = name, index
        self._cupy, self._cupyx = cupy, cupyx
        self._current = cupy.cuda.runtime.getDevice

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._current() == self._index:
            return fn(*args, **kwargs)
        with self._cupy.cuda.Device(self._index):
            return fn(*args, **kwargs)

    def counterpart(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return partial(COUNTERPARTS[func], self) if func in COUNTERPARTS else func

    def upload(self, host: Any) -> Any:
        if not host.ndim:  # Passing the number with a launch is faster than a copy.
            return self.call(self._cupy.full, (), host[()], host.dtype)
        return self.call(self._cupy.array, host)

    def download(self, data: Any) -> Any:
        return self.call(data.get, order="A")

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an uninitialised array. Use this only within ``call``."""
        return self._cupy.empty(shape, dtype)

    def kernel(self, source: str, name: str) -> Any:
        """Compile CUDA source to a function of the grid, the block and the arguments."""
        return _kernel(self._cupy.RawKernel, source, name)

    def free_memory(self) -> int:
        pool = self._cupy.get_default_memory_pool()
        return int(self.call(self._cupy.cuda.runtime.memGetInfo)[0] + self.call(pool.free_bytes))

    def address(self, data: Any) -> int:
        return int(data.data.ptr)

    def allocation(self, data: Any) -> int | None:
        return id(data.data.mem) if type(data.data.mem).__name__ == "PooledMemory" else None

    def shares_memory(self, data: Any, other: Any) -> bool:
        return data.data.mem is other.data.mem  # Some of CuPy's views have no ``base``.

    def strided(
        self, flat: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        return self._cupy.ndarray(shape, flat.dtype, flat.data + offset, strides)

    def run(self, op: Operation, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        if self._current() != self._index:
            return self.call(self.run, op, operands, options)
        if op.host_only:
            return self._on_host(op, operands, options)
        try:
            return self._natively(op, operands, options)
        except Exception as error:
            if isinstance(error, MemoryError) or type(error).__module__.startswith(
                _GPU_ERROR_MODULES
            ):
                raise
            failure = error
        # The host gives NumPy's result or error.
        return self._on_host(op, operands, options, failure)

    def _natively(self, op: Operation, operands: Sequence[Any], options: dict[str, Any]) -> Any:
        if op.ufunc is not None:
            dtype = _result_dtype(op.ufunc, *map(_kind, operands))
            result = _in_their_layout(self._ufunc(op.ufunc), operands)
            return result if result.dtype == dtype else result.astype(dtype)
        if op.name in REPLACEMENTS and all(type(x) is self._cupy.ndarray for x in operands):
            return REPLACEMENTS[op.name](self, *operands, **options)
        if op.view or op.mutates:
            return op.fn(*operands, **options)
        # Only CuPy's ufuncs take NumPy's scalars.
        operands = [
            self.upload(np.asarray(x)) if isinstance(x, np.generic | bool) else x for x in operands
        ]
        if op.is_contraction:
            return op.fn(*operands, **options)
        # By default CuPy silently gives wrong numbers for a singular matrix.
        with self._cupyx.errstate(linalg="raise"):
            if op.name in FACTORISATIONS:
                result = in_double(op.fn, operands, FACTORISATIONS[op.name], **options)
            else:
                result = op.fn(*operands, **options)
        return (
            NAMED_RESULTS[op.name](*result) if op.multiple and op.name in NAMED_RESULTS else result
        )

    def _ufunc(self, ufunc: np.ufunc) -> Any:
        name = ufunc.__name__
        if ufunc in UFUNCS:
            return UFUNCS[ufunc]
        if getattr(np, name, None) is ufunc:
            return getattr(self._cupy, name)
        return getattr(self._cupyx.scipy.special, name)

    def _on_host(
        self,
        op: Operation,
        operands: Sequence[Any],
        options: dict[str, Any],
        failure: Exception | None = None,
    ) -> Any:
        """Run a primitive with NumPy as a last resort, copying to the host and back."""
        hosts = [self.download(x) if type(x) is self._cupy.ndarray else x for x in operands]
        result = op.fn(*hosts, **options)
        if failure is not None and op.view and np.may_share_memory(result, hosts[0]):
            raise failure
        warn_of_host_trip(op.label, failure)
        if op.mutates:
            operands[0][...] = self.upload(result)
            return operands[0]
        if op.multiple:
            make = getattr(result, "_make", type(result))
            return make(self.upload(np.asarray(part)) for part in result)
        return self.upload(np.asarray(result))

    def take(self, x: Any, key: Key) -> Any:
        result = x[key]
        # CuPy returns a single element as a view, where NumPy returns a copy.
        return result if result.ndim or any(item is ... for item in key) else result.copy()

    def assign(self, x: Any, key: Key, value: Any) -> None:
        if type(value) is self._cupy.ndarray:
            if may_repeat(key) and value.size > 1:
                winners = self._last_writers(x.shape, key)
                while value.ndim > winners.ndim and len(value) == 1:
                    value = value[0]
                value = self._cupy.broadcast_to(value, winners.shape).take(winners)
            elif self.shares_memory(x, value):
                value = value.copy()  # CuPy would read elements that it has already overwritten.
        x[key] = value

    def _last_writers(self, shape: tuple[int, ...], key: Key) -> Any:
        """Return, for each assigned value, the flat position of the value that NumPy keeps."""
        owners = self._cupy.empty(shape, np.int64)
        owners[key] = 0
        selected = owners[key]
        self._cupy.maximum.at(owners, key, self._cupy.arange(selected.size).reshape(selected.shape))
        return owners[key]

    def add_at(self, x: Any, key: Key, value: Any) -> None:
        if not any(type(item) is self._cupy.ndarray for item in key):
            view = x[key]
            self._cupy.add(view, value, out=view)
        elif not may_repeat(key):
            x[key] = x[key] + value
        elif x.dtype.kind == "c":
            self.add_at(x.real, key, value.real)
            self.add_at(x.imag, key, value.imag)
        elif x.dtype in _ATOMIC:
            overlaps = type(value) is self._cupy.ndarray and self.shares_memory(x, value)
            self._cupy.add.at(x, key, value.copy() if overlaps else value)
        else:
            wide = x.astype(np.int64)
            self._cupy.add.at(wide, key, value)
            x[...] = wide


def _in_their_layout(ufunc: Any, operands: Sequence[Any]) -> Any:
    """Call a ufunc so that its result has the memory layout of its operands, as in NumPy.

    The layout decides whether a later reshape is a view.
    """
    arrays = [x for x in operands if getattr(x, "ndim", 0)]
    if all(x.flags.c_contiguous for x in arrays):
        return ufunc(*operands)
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    full = [x.strides for x in arrays if x.shape == shape and all(x.strides)]
    orders = {tuple(sorted(range(len(s)), key=lambda axis: -abs(s[axis]))) for s in full}
    if len(orders) != 1 or (order := orders.pop()) == tuple(range(len(shape))):
        return ufunc(*operands)
    turned = [
        x[(None,) * (len(shape) - x.ndim)].transpose(order) if getattr(x, "ndim", 0) else x
        for x in operands
    ]
    return ufunc(*turned).transpose(np.argsort(order).tolist())


def _kind(x: Any) -> Any:
    """Return the dtype or the Python type of an operand, as ``resolve_dtypes`` takes it."""
    return np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x))


@lru_cache(maxsize=None, typed=True)
def _result_dtype(ufunc: np.ufunc, *operands: Any) -> np.dtype[Any]:
    return ufunc.resolve_dtypes((*operands, None))[-1]


@lru_cache(maxsize=1024)
def _kernel(make: Any, source: str, name: str) -> Any:
    # Without contraction into fused multiply-adds, arithmetic rounds as it does uncompiled.
    return make(source, name, options=("--fmad=false",))


def warn_of_host_trip(name: str, failure: Exception | None = None) -> None:
    """Warn, once for each function, that its arrays are copied to the host and back."""
    if name not in _warned:
        _warned.add(name)
        detail = f" CuPy raised {type(failure).__name__}: {failure}" if failure else ""
        warn(
            f"{name} does not run on the GPU here, so its arrays are copied to the CPU and back on "
            "every call. The result is correct, but this is slow: keep that step on the CPU, or "
            f"move it out of any loop.{detail}",
            RuntimeWarning,
        )


@cache
def load() -> tuple[Any, Any]:
    """Return ``cupy`` and ``cupyx``, or raise ``RuntimeError`` without CuPy or a GPU."""
    try:
        import cupy
        import cupyx.scipy.special
    except ImportError as error:
        raise RuntimeError(
            "the device 'cuda' needs CuPy, which could not be imported. Install it with "
            "`pip install 'cupy-cuda13x[ctk]'`, or install npgrad with its `cuda` extra."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"CuPy is installed, but it finds no NVIDIA driver with a GPU ({error}). Install a "
            "driver for CUDA 13 from nvidia.com/drivers, and check that `nvidia-smi` shows a GPU."
        ) from error
    return cupy, cupyx

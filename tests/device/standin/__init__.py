"""Two simulated GPUs, built on NumPy behind CuPy's interface, so that the CUDA code runs anywhere.

They lack the functions and keywords that the installed CuPy lacks, copy its silent differences,
refuse arrays of a GPU that is not the current one, and log each transfer and launch. Kernels are
compiled by NVRTC, and run as C++ on the host.
"""

import contextlib
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import npgrad
from npgrad.device import cuda, registry
from tests.device.standin import arrays, hardware, library
from tests.device.standin.arrays import DeviceArray
from tests.device.standin.hardware import watch
from tests.device.standin.kernels import RawKernel

__all__ = ["GPUS", "NAME", "REAL", "STANDIN", "DeviceArray", "host_trips", "put", "watch"]


class _Ufuncs(SimpleNamespace):
    """A stand-in for a CuPy module. It offers the host's ufuncs that the real module also has."""

    def __getattr__(self, name):
        library.find(f"{self.path}.{name}")
        ufunc = getattr(__import__(self.host_module, fromlist=["_"]), name)
        return arrays.Ufunc(ufunc)


def _checked(path, implementation):
    def call(*args, **kwargs):
        library.check_call(path, args, kwargs)
        return implementation(*args, **kwargs)

    return call


def _made_on_device(func):
    return _checked(f"cupy.{func.__name__}", lambda *args: arrays.new(func(*args)))


_POOL = SimpleNamespace()
_POOL.free_bytes = partial(_checked("cupy.cuda.MemoryPool.free_bytes", lambda pool: 0), _POOL)
cupy = _Ufuncs(
    path="cupy",
    host_module="numpy",
    ndarray=DeviceArray,
    array=_checked("cupy.array", arrays.upload),
    empty=_checked("cupy.empty", arrays.empty),
    full=_made_on_device(np.full),
    arange=_made_on_device(np.arange),
    broadcast_to=np.broadcast_to,
    get_default_memory_pool=_checked("cupy.get_default_memory_pool", lambda: _POOL),
    RawKernel=RawKernel,
    cuda=SimpleNamespace(
        Device=_checked("cupy.cuda.Device", hardware.use),
        runtime=SimpleNamespace(
            getDevice=_checked("cupy.cuda.runtime.getDevice", hardware.current),
            memGetInfo=_checked("cupy.cuda.runtime.memGetInfo", lambda: (10**9, 10**9)),
            getDeviceCount=_checked("cupy.cuda.runtime.getDeviceCount", lambda: 2),
        ),
    ),
)
cupyx = SimpleNamespace(
    errstate=_checked("cupyx.errstate", hardware.errstate),
    scipy=SimpleNamespace(special=_Ufuncs(path="cupyx.scipy.special", host_module="scipy.special")),
)
registry.register("standin", cupy, cupyx)

NAME = "standin:1"  # This is not the current GPU, so an array made on the wrong one is noticed.
STANDIN = registry.named(NAME)
REAL = pytest.param("cuda:0", marks=pytest.mark.gpu)
GPUS = [NAME, REAL]


@contextlib.contextmanager
def host_trips():
    """Collect the warnings of functions that ran on the host in place of the GPU."""
    trips = []
    cuda._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* does not run on the GPU")
        yield trips
    trips += [str(w.message) for w in caught if "does not run on the GPU" in str(w.message)]


def put(x, name=NAME):
    """Return ``x`` as a raw array on a GPU."""
    return npgrad.asarray(x, device=name)._raw

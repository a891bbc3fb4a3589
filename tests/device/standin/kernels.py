"""``cupy.RawKernel``: NVRTC has to accept the source, and then it runs as C++ on the host."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.device.standin import arrays, hardware, library

_PRELUDE = """
#include <math.h>
#define __global__
static thread_local struct { unsigned x; } blockIdx, threadIdx;
"""
_DRIVER = """
extern "C" void launch(unsigned blocks, unsigned threads, void** arguments) {{
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {name}({arguments});
}}
"""
_DTYPES = {"double": "f8", "float": "f4", "bool": "?", "long long": "i8", "int": "i4"}


def compile_with_nvrtc(source, options):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_90", *options])
    except nvrtc.NVRTCError:
        pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
    assert nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)


class RawKernel:
    def __init__(self, code, name, options=()):
        library.check_call("cupy.RawKernel", (code, name), {"options": options})
        if library.INSTALLED:
            compile_with_nvrtc(code, options)
        if shutil.which("c++") is None:
            pytest.skip("running CUDA source on the host needs a C++ compiler")
        declared = re.search(rf"{name}\((.*)\)", code)[1].replace("const ", "").split(", ")
        self._types = [text.replace(" __restrict__", "").rpartition(" ")[0] for text in declared]
        arguments = [
            f"({kind})arguments[{i}]" if "*" in kind else f"*({kind}*)arguments[{i}]"
            for i, kind in enumerate(self._types)
        ]
        source = _PRELUDE + code + _DRIVER.format(name=name, arguments=", ".join(arguments))
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "kernel.so")
            command = ["c++", "-shared", "-fPIC", "-ffp-contract=off", "-xc++", "-", "-o", built]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                pytest.fail(f"{done.stderr}\n{code}")
            self._launch = ctypes.CDLL(str(built)).launch

    def __call__(self, grid, block, args):
        hardware.note("kernel")
        hosts = [np.asarray(arrays.lower(x)) for x in args]
        for kind, given, host in zip(self._types, args, hosts, strict=True):
            if ("*" in kind) != isinstance(given, arrays.DeviceArray):
                pytest.fail(f"a {type(given).__name__} was passed as {kind}")
            if host.dtype != _DTYPES[kind.removesuffix("*")]:
                pytest.fail(f"{host.dtype} was passed as {kind}")
        addresses = (ctypes.c_void_p * len(hosts))(*[host.ctypes.data for host in hosts])
        self._launch(*grid, *block, addresses)

"""``cupy.RawKernel``: NVRTC has to accept the source, and then it runs as C++ on the host."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from npgrad.compiler.native.formulas import LIBM
from tests.device.standin import arrays, hardware, library

# <math.h> would take longer to compile than the kernels do.
_PRELUDE = """
#define __global__
#define UNARY(F) static double F(double x) { return __builtin_##F(x); } \\
  static float F(float x) { return __builtin_##F##f(x); }
#define BINARY(F) static double F(double x, double y) { return __builtin_##F(x, y); } \\
  static float F(float x, float y) { return __builtin_##F##f(x, y); }
#define signbit __builtin_signbit
static thread_local struct { unsigned x; } blockIdx, threadIdx;
"""
_BINARY = ("pow", "atan2", "hypot")
_DRIVER = """
extern "C" void launch{number}(unsigned blocks, unsigned threads, void** arguments) {{
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel{number}({arguments});
}}
"""
_DTYPES = {
    "double": "f8", "float": "f4", "bool": "?", "long long": "i8", "int": "i4", "short": "i2",
    "signed char": "i1", "unsigned int": "u4", "unsigned short": "u2", "unsigned char": "u1",
}  # fmt: skip
_waiting = []  # Kernels are compiled together, when the first of them is launched.


def compile_with_nvrtc(source, options):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_90", *options])
    except nvrtc.NVRTCError:
        pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
    assert nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)


def _compile_waiting():
    if shutil.which("c++") is None:
        pytest.skip("running CUDA source on the host needs a C++ compiler")
    kernels, _waiting[:] = list(_waiting), []
    code = "".join(k.code.replace(f" {k.name}(", f" kernel{i}(") for i, k in enumerate(kernels))
    if library.INSTALLED:
        compile_with_nvrtc(code, kernels[0].options)
    functions = [f"{'BI' if f in _BINARY else 'U'}NARY({f})" for f in (*LIBM, "fabs") if f in code]
    drivers = [_DRIVER.format(number=i, arguments=k.arguments) for i, k in enumerate(kernels)]
    source = "\n".join([_PRELUDE, "namespace device {", *functions, code, *drivers, "}"])
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        options = ["-shared", "-fPIC", "-ffp-contract=off", "-nostdlib", "-pipe", "-xc++"]
        command = ["c++", *options, "-", "-o", built]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            pytest.fail(f"{done.stderr}\n{code}")
        compiled = ctypes.CDLL(str(built))
    for i, kernel in enumerate(kernels):
        kernel.launch = compiled[f"launch{i}"]


class RawKernel:
    def __init__(self, code, name, options=()):
        library.check_call("cupy.RawKernel", (code, name), {"options": options})
        self.code, self.name, self.options, self.launch = code, name, options, None
        declared = re.search(rf"{name}\((.*)\)", code)[1].replace("const ", "").split(", ")
        self._types = [text.replace(" __restrict__", "").rpartition(" ")[0] for text in declared]
        self.arguments = ", ".join(
            f"({kind})arguments[{i}]" if "*" in kind else f"*({kind}*)arguments[{i}]"
            for i, kind in enumerate(self._types)
        )
        _waiting.append(self)

    def __call__(self, grid, block, args):
        if self.launch is None:
            _waiting.extend([self] * (self not in _waiting))
            _compile_waiting()
        hardware.note("kernel")
        hosts = [np.asarray(arrays.lower(x)) for x in args]
        for kind, given, host in zip(self._types, args, hosts, strict=True):
            if ("*" in kind) != isinstance(given, arrays.DeviceArray):
                pytest.fail(f"a {type(given).__name__} was passed as {kind}")
            if host.dtype != _DTYPES[kind.removesuffix("*")]:
                pytest.fail(f"{host.dtype} was passed as {kind}")
        addresses = (ctypes.c_void_p * len(hosts))(*[host.ctypes.data for host in hosts])
        self.launch(*grid, *block, addresses)

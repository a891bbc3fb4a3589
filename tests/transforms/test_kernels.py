"""Compiled code without a rule: the advice in the error works as it is printed."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit

# Each runs in a process of its own, since a registration lasts as long as the process.
PROGRAMS = {
    "ufunc": "scipy.special.struve(0.5, x).sum()",
    "ufunc with out": "y = np.zeros(3); scipy.special.struve(x, x[0], out=y); y @ x",
    "ufunc through a subclass": "scipy.special.struve(0.5, x.view(Wrapped)).sum()",
    "keywords": "blas.dnrm2(x=x * x, n=2)",
    "written argument": "y = np.ones(3); blas.daxpy(x, y, a=x[0]); y @ y",
    "write without a change": "y = np.ones(3); blas.daxpy(x, y, a=x[0] - 0.7); y @ y",
    "method": "mesh.plane_distance(x[:2] ** 2).sum()",
    "pointer": "through_a_pointer(x * x)",
    "C double": "as_a_double(x[0] * x[1])",
    "C array": "as_an_array(x * x)",
}
SCRIPT = """
import ctypes, re, numpy as np, scipy.special, scipy.spatial, npgrad
from scipy.linalg import blas
mesh = scipy.spatial.Delaunay([[0, 0], [1, 0], [0, 1], [2, 2]])

class Wrapped(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs):
        return 2 * super().__array_ufunc__(ufunc, method, *map(np.asarray, inputs))

def through_a_pointer(x):
    return x.ctypes.data_as(ctypes.POINTER(ctypes.c_double))[1] ** 2

def as_a_double(a):
    return ctypes.c_double(a).value ** 2

def as_an_array(x):
    y, pointer = np.empty(3), np.ctypeslib.ndpointer(float)
    signature = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_size_t)
    ctypes.cast(ctypes.memmove, signature)(y, x, x.nbytes)
    return y @ y

def check(f, x=np.array([0.7, 1.3, 0.4])):
    try:
        npgrad.grad(f)(x)
    except (npgrad.GradientLostError, npgrad.NonDifferentiableError) as error:
        exec(re.search("^    (import .*)$", str(error), re.MULTILINE)[1], {"npgrad": npgrad})
    else:
        raise AssertionError("it needs no advice")
    compiled = npgrad.jit(npgrad.value_and_grad(f))
    for point in x, x, x * 1.1:
        want = [(f(point + h) - f(point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
        for value, gradient in npgrad.value_and_grad(f)(point), compiled(point):
            np.testing.assert_allclose([value, *gradient], [f(point), *want], 1e-6, 1e-8)
"""


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(3)
def test_the_advice_works_as_printed(name):
    *statements, result = PROGRAMS[name].split("; ")
    body = textwrap.indent("\n".join([*statements, f"return {result}"]), "    ")
    script = f"{SCRIPT}\ndef f(x):\n{body}\ncheck(f)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("check", kit.MODES)
def test_exact_rules_for_a_kernel_that_only_writes(check):
    def cube(x, result):
        result[:] = np.frombuffer(x.tobytes()) ** 3

    npgrad.primitive(cube).defvjp(lambda g, out, x, result: 3 * g * x**2, None).register()
    check(kit.scalar(kit.function("y = np.empty(3);; cube(x, result=y);; y * x", cube=cube)))


def test_rules_cannot_cover_both_a_result_and_a_write():
    def both(x, result):
        result[:] = x**2
        return x.sum()

    npgrad.primitive(both).defvjp(lambda g, out, x, result: g + 0 * x, None).register()
    assert_allclose(npgrad.grad(lambda x: both(x, np.zeros(3)))(kit.X), 1)
    with pytest.raises(npgrad.NonDifferentiableError, match="defvjp_numeric"):
        npgrad.grad(kit.function("y = np.zeros(3);; both(x, y) + y[0]", both=both))(kit.X)


def test_a_rule_without_g_and_out_is_told_its_signature():
    with pytest.raises(TypeError) as error:
        npgrad.grad(npgrad.primitive(np.sin).defvjp(lambda x: np.cos(x)))(1.0)
    assert "rule(g, out, *args)" in error.value.__notes__[0]


def test_differences_of_a_function_with_a_state_are_refused():
    rng = np.random.default_rng(0)
    op = npgrad.primitive(lambda x: rng.triangular(0, x, 5)).defvjp_numeric()
    with pytest.raises(npgrad.NonDifferentiableError, match="two results"):
        npgrad.grad(op)(1.0)


def test_a_keyword_gets_the_rule_of_its_position():
    scale = npgrad.primitive(lambda a, b: a * b).defvjp(None, lambda g, out, a, b: g * a)
    assert npgrad.grad(lambda x: scale(3.0, b=x))(2.0) == 3


def test_differences_of_a_ufunc_take_few_calls():
    op = npgrad.primitive(np.sin).defvjp_numeric()
    x = np.linspace(0, 3, 100_000)  # A dense matrix of sensitivities would take 80 GB.
    assert_allclose(npgrad.grad(lambda x: op(x).sum())(x), np.cos(x), atol=1e-8)
    npgrad.check_grads(op, kit.X, order=2)

"""What ``explain`` reports. Its times are only checked for their form."""

import re

import numpy as np
import pytest

import npgrad
from tests.compiler.loops import kit

DECAY = """
    s = x[0]
    for i in range(200):
        s = s + 0.001 * np.sin(s * x[1])
    return s
"""


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")


def sections(f, *args):
    blocks = str(npgrad.explain(f, *args)).split("\n\n")
    return {block.partition("\n")[0]: block.partition("\n")[2] for block in blocks}


def at(line):
    return rf"program\.py\D+{line}\b"


def test_each_section():
    report = sections(kit.function(DECAY), kit.X)
    assert list(report) == ["npgrad.explain(f)", "Loops", "jit", "Cost", "Check"]
    assert re.search(at(3) + r".*: compiled; \d+ of 200 iterations ran natively", report["Loops"])
    assert "trace it once and then replay it" in report["jit"]
    assert re.search(r"the plain run takes [\d.e+-]+ m?s", report["Cost"])
    assert report["Cost"].count("times the plain run") == 2
    assert "agrees with the gradient" in report["Check"]


def test_a_function_without_loops():
    explanation = npgrad.explain(np.sin, 0.5)
    assert "no loop runs often enough" in str(explanation) == repr(explanation)


def test_a_loop_that_is_not_compiled_has_its_reason_and_line():
    f = kit.function("""
        s = x[0]
        for i in range(50):
            s = s * 0.99
            print(i)
        return s
    """)
    report = sections(f, kit.X)
    assert re.search(at(3) + ".*not compiled, because .*print.*" + at(5), report["Loops"])
    assert "50 iterations ran in Python" in report["Loops"]


def test_inner_loops_calls_and_rare_paths_are_listed():
    f = kit.function("""
        u = x
        for i in range(40):
            for j in range(3):
                u = u + 0.01 * np.sin(u)
            u = u + 0.01 * np.fft.fft(u).real
            if i == 30:
                print(i)
        return u
    """)
    loops = sections(f, kit.X)["Loops"]
    assert re.search(at(4) + ".*compiled, as part of the loop at .*" + at(3), loops)
    assert re.search("fft.*" + at(6) + ".*has no native code", loops)
    assert re.search("Python took over 1 time, because .*print.*" + at(8), loops)


def test_bisection_has_a_wrong_gradient():
    f = kit.function("""
        low, high = 0.0, 2.0
        for i in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if middle**2 < x else (low, middle)
        return low + x
    """)
    assert "DISAGREES" in sections(f, 2.0)["Check"]


def test_a_gradient_warning_goes_into_the_report():
    f = kit.function("return 1.0 if x == 0 else np.expm1(x) / x")
    assert re.search(at(2), sections(f, 0.0)["Check"])


def test_a_random_function_cannot_be_checked():
    rng = np.random.default_rng(0)
    assert "cannot tell" in sections(lambda x: x * rng.random(), 1.0)["Check"]


def test_an_error_of_the_plain_function_is_raised():
    with pytest.raises(IndexError):
        npgrad.explain(lambda x: x[5], kit.X)


def test_an_error_of_the_gradient_is_reported():
    opaque = npgrad.primitive(lambda x: np.sin(x))
    assert "The gradient raises" in str(npgrad.explain(opaque, kit.X))


@pytest.mark.parametrize(
    "transform",
    [npgrad.grad, npgrad.jit, npgrad.jacobian, lambda f: npgrad.jit(npgrad.value_and_grad(f))],
    ids=["grad", "jit", "jacobian", "jit of value_and_grad"],
)
def test_a_transformed_function(transform):
    report = sections(transform(kit.function(DECAY)), kit.X)
    assert ": compiled" in report["Loops"]
    assert "agrees" in report["Check"]


def test_argnums_and_has_aux_are_kept():
    g = npgrad.grad(lambda n, x: (np.sum(x**n), np.floor(1e7 * x)), 1, has_aux=True)
    assert "agrees" in sections(g, 3, kit.X)["Check"]


def test_pytrees_as_arguments_and_results():
    def f(p, steps):
        u = p["start"]
        for _ in range(steps):
            u = u + p["rates"][0] * np.sin(u * p["rates"][1])
        return {"end": u, "total": u.sum()}

    report = sections(f, {"start": kit.X, "rates": (0.01, 2.0)}, 40)
    assert ": compiled" in report["Loops"]
    assert "agrees" in report["Check"]


def test_an_argument_that_is_written_to_is_left_alone():
    x = kit.X.copy()
    assert "agrees" in sections(kit.function("x *= 2\nreturn x @ x"), x)["Check"]
    assert np.array_equal(x, kit.X)


@pytest.mark.parametrize("args", [(np.sin,), (1.0, 2.0)])
def test_explain_needs_a_function_and_arguments(args):
    with pytest.raises(TypeError, match="explain needs a function"):
        npgrad.explain(*args)

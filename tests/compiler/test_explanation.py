"""What ``explain`` reports. Its times are only checked for their form."""

import io
import logging
import re

import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from tqdm import tqdm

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
    assert re.search(
        at(3) + r".*: compiled; \d+ of 200 iterations ran as machine code", report["Loops"]
    )
    assert "can compile the gradient" in report["jit"]
    assert re.search(r"the function itself takes [\d.e+-]+ m?s", report["Cost"])
    assert report["Cost"].count("times as long") == 2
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
    assert re.search(at(3) + ".*not compiled.*\n.*reason: .*print.*" + at(5), report["Loops"])
    assert "50 iterations ran in Python" in report["Loops"]


@pytest.mark.parametrize(
    ("statement", "reason", "advice"),
    [
        ("out.append(f'{DATA[i]:.2f}')", "it formats a string", "move printing"),
        ("out.append('%d' % i)", "it applies % to a string and a number", "move printing"),
        ("logging.debug('step')", "it calls logging.debug", "move printing"),
        ("out.append(u[1:])", "it appends a view", "store a copy"),
        ("out.append(u); u[0] = 1.0", "also appends to a list", "append a copy"),
        ("u = u + series.mean()", "it uses .mean of a pandas Series", "to_numpy"),
        ("u = u + {i: 1.0}[i]", "a dict whose keys vary", "create the dict"),
        ("u = u + rates.get(0.5 * i, 1.0)", "key that is not an int", "use an int"),
        ("seen.add(i)", "it uses .add of a set", "boolean array"),
        ("u = u + np.random.default_rng(i).random()", "it calls default_rng", "one generator"),
        ("u = step(u)", "step, which is wrapped in npgrad.checkpoint", "move the loop"),
        ("u = u + own(i)", "own, which is wrapped in npgrad.primitive", "move the loop"),
        ("u = u + sorted([i, 3], reverse=True)[0]", "it calls sorted with", "on whole arrays"),
        ("u = u + round(DATA[i], -1)", "it calls round with", "on whole arrays"),
    ],
)
def test_common_reasons_name_the_construct_and_give_advice(statement, reason, advice):
    f = kit.function(
        f"""
        u, out, seen = x, [], set()
        for i in range(40):
            u = u * 0.99
            {statement}
        return u.sum()
        """,
        logging=logging,
        series=pytest.importorskip("pandas").Series([1.0]) if "series" in statement else None,
        own=npgrad.primitive(lambda i: 0.5 * i),
        rates={0.5: 2.0},
        step=npgrad.checkpoint(np.sin),
    )
    loops = sections(f, kit.X)["Loops"]
    assert re.search(f"{re.escape(reason)}.*{at(5)}.*\n *advice: .*{advice}", loops), loops


def test_a_loop_that_calls_a_solver_says_so(monkeypatch):
    monkeypatch.delenv("NPGRAD_LOOP_WARMUP")
    f = kit.function(
        "s = 0\nfor i in range(20):\n    s += quad(lambda t: np.exp(-x * t), 0, i)[0]\nreturn s",
        quad=pytest.importorskip("scipy.integrate").quad,
    )
    assert "reason: it calls a SciPy solver" in sections(f, 0.5)["Loops"]


def test_a_loop_under_no_compile_says_so():
    with npgrad.no_compile():
        assert "reason: compiling is turned off" in sections(kit.function(DECAY), kit.X)["Loops"]


def test_a_loop_that_has_to_report_underflow_says_so():
    f = kit.function(DECAY)
    with np.errstate(under="warn"):
        assert "set to report underflow" in sections(f, kit.X)["Loops"]
    assert "underflow" not in sections(f, kit.X)["Loops"]


def test_residuals_are_summed_and_the_report_says_so():
    report = sections(kit.function("return x**2 - 1"), kit.X)
    assert "returns 3 numbers" in report["npgrad.explain(f)"]
    assert "can compile the gradient" in report["jit"]


@pytest.mark.parametrize("body", ["return np.sqrt(x - 1)", "return x * np.nan"])
def test_a_function_that_is_not_finite_cannot_be_checked(body):
    assert "cannot tell" in sections(kit.function(body), 1.0)["Check"]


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
    assert re.search("fft.*" + at(6) + ".*has no compiled version", loops)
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


@pytest.mark.parametrize(
    "before",
    [
        "if np.isnan(s): raise RuntimeError(f'blew up at {i}')",
        "if i == 500: print(i)",
    ],
)
@pytest.mark.parametrize(
    "obstacle, advice",
    [("log.debug('%d', i)", "even if its level is off"), ("s = s + spline(0.5)", "np.interp")],
)
def test_a_rare_branch_is_not_blamed_for_a_later_obstacle(before, obstacle, advice):
    body = (
        f"s = x[0]\nfor i in range(50):\n    {before}\n    s = s * x[1]\n    {obstacle}\nreturn s"
    )
    names = {"log": logging.getLogger("model"), "spline": CubicSpline([0, 1], [0, 1])}
    report = sections(kit.function(body, **names), kit.X)["Loops"]
    assert re.search("reason: .*" + at(6), report) and advice in report


def test_a_progress_bar_is_named(monkeypatch):
    monkeypatch.delenv("NPGRAD_LOOP_WARMUP")
    body = DECAY.replace("range(200)", "tqdm(range(1000), file=sink)")
    report = sections(kit.function(body, tqdm=tqdm, sink=io.StringIO()), kit.X)["Loops"]
    assert re.match(r"\s*" + at(3), report) and "progress bar such as tqdm" in report


def test_a_reason_names_the_operator_and_its_operands():
    body = DECAY.replace("s = s +", "s = (s is x[1]) + s +")
    assert "compares a number and a number" in sections(kit.function(body), kit.X)["Loops"]


def test_it_says_which_arguments_it_has_left_out():
    assert "the first argument only" in str(npgrad.explain(np.hypot, 3.0, 4.0))
    assert "only" not in str(npgrad.explain(npgrad.grad(np.hypot, (0, 1)), 3.0, 4.0))

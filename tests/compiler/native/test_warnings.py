"""A compiled loop warns and raises as Python does, at the same lines."""

import re
import traceback
import warnings

import numpy as np
import pytest

import npgrad
from npgrad.compiler.loop_report import recording_loops
from tests.compiler.loops import kit

X = np.array([0.0, 2.0, 2.0])
GAP = np.where(np.arange(40) == 30, 0.0, 1.0)
LINE = 5  # The line of the term in `program`.
modes = pytest.mark.parametrize("mode", [lambda f: f, npgrad.jit], ids=["eager", "jit"])


def program(term):
    return kit.function(
        f"""
        total = 0.0
        for i in range(40):
            y, total = x[0] + GAP[i], total + x[1] * DATA[i]
            total = total + ({term})
        return total
        """,
        GAP=GAP,
    )


def warnings_of(g, x, category):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = g(x)
    return result, [w for w in caught if w.category is category]


def assert_warns_as_python_does(g, text):
    with npgrad.no_compile():
        want, expected = warnings_of(g, X, npgrad.GradientWarning)
    assert expected
    with recording_loops() as loops:
        calls = [warnings_of(g, X, npgrad.GradientWarning) for _ in range(2)]
    for got, caught in calls:
        np.testing.assert_allclose(got, want, rtol=1e-9)
        assert len(caught) == len(expected)
        assert re.search(text, str(caught[0].message))
        assert re.search(rf"program\.py\D+{LINE}\b", str(caught[0].message))
    return loops


@modes
@pytest.mark.parametrize(
    "term", ["np.sqrt(y)", "np.arccos(1 - y)", "np.sum(np.cbrt(y * x[1:]))"], ids=str
)
def test_an_infinite_derivative(term, mode):
    kit.assert_native(assert_warns_as_python_does(mode(npgrad.grad(program(term))), "inf|NaN|nan"))


@modes
@pytest.mark.parametrize(
    "term",
    [
        "1.0 if y == 0 else np.expm1(y) / y",
        "1.0 if i > 9 and x[0] == 0 else np.exp(x[0])",
        "np.sin(y) / y if y else 1.0",
        "1.0 if i > 9 and (x[1:] == 2).all() else x.sum()",
    ],
    ids=["once", "often", "truth", "arrays"],
)
def test_a_tie(term, mode):
    loops = assert_warns_as_python_does(mode(npgrad.grad(program(term))), "equal|tie")
    kit.assert_native(loops, 0.1)


@pytest.mark.parametrize("term", ["np.abs(y) ** 2", "np.maximum(y, 0) ** 2"])
def test_a_kink_warns_only_at_second_order(term):
    f = program(term)
    kit.agrees(npgrad.grad(f), X)
    kit.assert_native(assert_warns_as_python_does(npgrad.hessian(f), "kink"))


@modes
@pytest.mark.parametrize(
    "term",
    [
        "y if GAP[i] == 0 else y * y",
        "y if y > 0 else 0.0",
        "1.0 if y * GAP[i] == 0 else y",
        "y if np.maximum(y - 0.5, 0) == 0 else y * y",
        "np.where(y > 0.5, np.sqrt(y), 0.0)",
    ],
)
def test_a_harmless_tie_or_an_unused_derivative_is_silent(term, mode):
    kit.agrees(mode(npgrad.grad(program(term))), X)


FLOAT_ERRORS = {
    "overflow": "np.minimum(np.exp(800 * (1 - GAP[i])), y)",
    "divide by zero": "np.minimum(1 / GAP[i], y)",
    "invalid value": "y * np.isnan(np.sqrt(GAP[i : i + 1] - 0.5)).sum()",
}


@modes
@pytest.mark.parametrize("kind", FLOAT_ERRORS)
def test_numpy_warns_of_a_floating_point_error(kind, mode):
    g = mode(npgrad.grad(program(FLOAT_ERRORS[kind])))
    with recording_loops() as loops:
        got, caught = warnings_of(g, X, RuntimeWarning)
    with npgrad.no_compile():
        want, expected = warnings_of(g, X, RuntimeWarning)

    def described(found):
        return [(str(w.message), w.filename, w.lineno) for w in found if kind in str(w.message)]

    kit.assert_same(got, want)
    kit.assert_native(loops)
    assert described(caught) == described(expected) != []


@pytest.mark.parametrize("kind", FLOAT_ERRORS)
def test_errstate_is_obeyed(kind):
    g = npgrad.grad(program(FLOAT_ERRORS[kind]))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
        kit.agrees(g, X)
    with np.errstate(all="raise", under="ignore"), recording_loops() as loops:
        with pytest.raises(FloatingPointError, match=kind) as error:
            g(X)
    frames = traceback.extract_tb(error.tb)
    assert [frame.lineno for frame in frames if frame.filename == "program.py"] == [LINE]
    kit.assert_native(loops)


def test_the_mean_of_an_empty_slice_warns():
    g = npgrad.grad(program("y * np.fmin(DATA[i:39].mean(), 9.0)"))
    with recording_loops() as loops:
        caught = warnings_of(g, X, RuntimeWarning)[1]
    kit.assert_native(loops)
    assert any("Mean of empty slice" in str(w.message) for w in caught)


def test_an_invalid_value_raises_even_if_it_is_then_dropped():
    g = npgrad.grad(program("y * np.fmin(np.sqrt(GAP[i] - 0.5), 9.0)"))
    with np.errstate(invalid="raise"), recording_loops() as loops:
        with pytest.raises(FloatingPointError, match="invalid value"):
            g(X)
    kit.assert_native(loops)

"""A warning or a late error names the user's own operation and line."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import npgrad

ZEROS, ONES = np.zeros(2), np.ones(2)


def kinked(x):
    y = np.abs(x) ** 2
    return np.sum(y)


def steep(x):
    y = np.sqrt(2 * x) + 1
    return np.sum(3 * y)


def curved(x):
    y = x**1.5
    return np.sum(y)


def kinked_loop(x):
    for _ in range(3000):
        x = x + abs(x[0]) * x[1]
    return np.sum(x)


def through_scipy(x):
    y = scipy.stats.gmean(x)
    return 2 * y


def place(f, line=1):
    return f"{__file__}:{f.__code__.co_firstlineno + line}"


def caught(run):
    with warnings.catch_warnings(record=True) as found, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        run()
    found = [warning for warning in found if warning.category is npgrad.GradientWarning]
    assert {warning.filename for warning in found} == {__file__}
    return [str(warning.message) for warning in found]


SECOND_ORDER = {
    "hessian": lambda f: npgrad.hessian(f)(ZEROS),
    "hvp": lambda f: npgrad.hvp(f)(ZEROS, ONES),
    "jvp of grad": lambda f: npgrad.jvp(npgrad.grad(f), (ZEROS,), (ONES,)),
    "jit outside": lambda f: npgrad.jit(npgrad.hessian(f))(ZEROS),
    "jit inside": lambda f: npgrad.hessian(npgrad.jit(f))(ZEROS),
}
FIRST_ORDER = {
    "grad": lambda f: npgrad.grad(f)(ZEROS),
    "jvp": lambda f: npgrad.jvp(f, (ZEROS,), (ONES,)),
    "columns": lambda f: npgrad.jacobian(lambda t: f(t * ONES) * np.ones(3))(0.0),
    "called by SciPy": lambda f: scipy.optimize.minimize(
        npgrad.value_and_grad(f), ZEROS, jac=True, options={"maxiter": 0}
    ),
}


@pytest.mark.parametrize("how", SECOND_ORDER)
@pytest.mark.parametrize(
    "f, expected",
    [
        (kinked, f"np.absolute at {place(kinked)}, in `np.abs(x)`"),
        (curved, f"np.power at {place(curved)}, in `x**1.5`"),
        (kinked_loop, f"np.absolute at {place(kinked_loop, 2)}, in `abs(x[0])`"),
    ],
    ids=["kink", "infinite", "loop"],
)
def test_a_second_derivative(how, f, expected):
    for message in caught(lambda: SECOND_ORDER[how](f)):
        assert expected in message


@pytest.mark.parametrize("how", FIRST_ORDER)
def test_a_first_derivative(how):
    for message in caught(lambda: FIRST_ORDER[how](steep)):
        assert f"np.sqrt at {place(steep)}, in `np.sqrt(2 * x)`" in message


def test_an_operation_inside_an_installed_package():
    [message] = caught(lambda: npgrad.grad(through_scipy)(ZEROS))
    assert f"np.log at {place(through_scipy)} (inside scipy" in message
    assert "in `scipy.stats.gmean(x)`" in message


def test_a_model_that_is_itself_installed():
    scope = {"np": np}
    exec(compile("def f(x):\n    return np.sqrt(x)", "/lib/site-packages/model.py", "exec"), scope)
    [message] = caught(lambda: npgrad.grad(scope["f"])(0.0))
    assert "np.sqrt at /lib/site-packages/model.py:2. " in message


def test_a_tie_inside_an_installed_package():
    scope = {}
    source = "def special(x):\n    return 1.0 if x == 0 else (2**x - 1) / x"
    exec(compile(source, "/lib/site-packages/package.py", "exec"), scope)

    def f(x):
        return x + scope["special"](x)

    [message] = caught(lambda: npgrad.grad(f)(0.0))
    assert f"at {place(f)} (inside package.py:2), " in message


def test_an_exception_that_takes_no_note_stays_itself():
    @dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def rule(g, out, x):
        raise Frozen

    with pytest.raises(Frozen):
        npgrad.grad(npgrad.primitive(np.sin).defvjp(rule))(1.0)


def test_a_function_without_source():
    [message] = caught(lambda: npgrad.grad(eval("lambda x: np.sqrt(x)"))(0.0))
    assert "np.sqrt at <string>:1. " in message


def test_an_error_of_the_backward_pass():
    without_rules = npgrad.primitive(np.sin)

    def f(x):
        return 2 * without_rules(x)

    with pytest.raises(npgrad.NonDifferentiableError) as error:
        npgrad.grad(f)(1.0)
    assert f"{place(f)}, in `without_rules(x)`" in error.value.__notes__[0]

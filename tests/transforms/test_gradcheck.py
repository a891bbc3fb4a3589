"""``check_grads`` catches wrong rules, and passes right ones."""

import numpy as np
import pytest

from npgrad import check_grads, primitive, stop_gradient
from tests.device.standin import STANDIN

X = np.array([0.5, 1.0, 2.0])


def sine(slope):
    op = primitive(lambda x: np.sin(x))
    op.defvjp(lambda g, out, x: g * slope(x))
    return op


SCALES = [
    (lambda sin, x: sin(x), X),
    (lambda sin, x: sin(x), 0.0),
    (lambda sin, x: sin(x), 1),
    (lambda sin, x: sin(x), X.astype("f4")),
    (lambda sin, x: sin(x), X + 1e4),
    (lambda sin, x: sin(x), X * 1e-12),
    (lambda sin, x: sin(x), np.linspace(-1, 1, 1000)),
    (lambda sin, x: sin(x), STANDIN.upload(X)),
    (lambda sin, x: sin(x) * 1e-20, X),
    (lambda sin, x: sin(x) * 1e20, X),
    (lambda sin, x: sin(x) + 1e5, X),
    (lambda sin, x: sin(x * 1e8), X * 1e-8),
    (lambda sin, x: sin(x * 1e-8), X * 1e8),
    (lambda sin, x: sin(x * 1e4), X),
    (lambda sin, x: np.log(sin(x)), X * 1e-9),
    (lambda sin, x: sin(x * [1e-6, 1, 1e6]), X * [1e6, 1, 1e-6]),
    (lambda sin, x: sin(x) + 1, X * 1e-14),
    (lambda sin, x: sin(x[0]) + 1e4 * x[1], X),
]


@pytest.mark.parametrize("f, x", SCALES)
def test_at_any_scale(f, x):
    check_grads(lambda x: f(sine(np.cos), x), x)
    for wrong in sine(lambda x: 1.01 * np.cos(x)), sine(lambda x: 0 * x):
        with pytest.raises(AssertionError, match="order 1"):
            check_grads(lambda x, wrong=wrong: f(wrong, x), x)


@pytest.mark.parametrize(
    "f, x",
    [
        (lambda x: x**3, 0.0),
        (np.cos, 0.0),
        (np.sin, np.pi / 2),
        (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, X),
        (lambda x: (x + 1) - x, X * 0.3),
        (lambda x: np.sum((x - X) ** 2), X),
        (lambda x: np.exp(x) / np.sum(np.exp(x)), X * 20),
        (np.tanh, X * 10),
        (np.sqrt, 1e-12),
        (np.abs, X * 1e-7),
        (lambda x: np.maximum(x, 0), np.array([-1e-7, 1.0])),
        (np.floor, X + 0.25),
        (lambda z: z * np.conj(z) + np.exp(z), X + 1j),
        (lambda x: x * 2, np.zeros(0)),
        (lambda p: p["w"][: p["n"]] * p["s"], {"w": X, "n": 2, "s": 1.5, "name": "a", "on": True}),
    ],
)
def test_right_derivatives_pass(f, x):
    check_grads(f, x, order=3)


@pytest.mark.parametrize("size", [5, 5000])
@pytest.mark.parametrize("error", [0.0, -1.0, 1.01, np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::npgrad.GradientWarning")
def test_it_names_the_input_and_the_entry(size, error):
    wrong = sine(lambda x: np.cos(x) * np.where(np.arange(size) == 3, error, 1))
    w = np.linspace(0.5, 1, size)
    with pytest.raises(AssertionError, match=r"argument 1\['w'\], entry \[3\]"):
        check_grads(lambda s, p: s * wrong(p["w"]), 2.0, {"w": w})


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("lost", [1, 0.01])
def test_a_rule_that_is_wrong_only_at_second_order(scale, lost):
    op = sine(lambda x: np.cos((1 - lost) * x + lost * stop_gradient(x)))
    check_grads(lambda x: op(x / scale), X * scale, order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_grads(lambda x: op(x / scale), X * scale)


@pytest.mark.parametrize("f", [np.tanh, lambda x: np.exp(x) / np.sum(np.exp(x))])
@pytest.mark.sampled(2)
def test_the_rounding_of_a_saturated_function_is_no_fault(f):
    for x in np.random.default_rng(0).uniform(0, 50, (40, 3)):
        check_grads(f, x, order=3)


@pytest.mark.parametrize(
    "fn, rule, x",
    [
        (lambda x: np.roll(x, 1), lambda g, out, x: np.roll(g, 1), X),
        (lambda x: 2 * x, lambda g, out, x: np.full(3, 2.0), X),
        (lambda z: z * z, lambda g, out, z: g * 2 * z, 1 + 2j),
        (lambda x: np.floor(x), lambda g, out, x: g, 0.5),
    ],
)
def test_typical_mistakes(fn, rule, x):
    op = primitive(fn)
    op.defvjp(rule)
    with pytest.raises(AssertionError, match="argument 0"):
        check_grads(op, x)


def test_nothing_to_check_is_an_error():
    with pytest.raises(ValueError, match="order"):
        check_grads(np.sin, X, order=0)
    with pytest.raises(ValueError, match="no argument"):
        check_grads(len, "text")
    with pytest.raises(ValueError, match="no number"):
        check_grads(lambda x: None, X)

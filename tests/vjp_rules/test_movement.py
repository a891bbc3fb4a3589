"""Moving and selecting data: the errors, layouts, masks and refusals that the table omits."""

import io
import subprocess
import sys

import numpy as np
import pytest
from numpy.lib import recfunctions
from numpy.lib.stride_tricks import sliding_window_view

import npgrad
from npgrad.autodiff.masked_pass import Masked
from npgrad.core.values import raw

X = np.array([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
MASK = np.array([[True, False, True], [False, False, True]])

# These are expressions, so that each test is named after what it calls.
MISTAKES = """
np.expand_dims(x, 3)
np.squeeze(x, 0)
np.moveaxis(x, (0, 1), 0)
np.rot90(x, 1, (0, 0))
np.roll(x, [[1]], 0)
np.tile(x, -1)
np.repeat(x, [1, 2, 3], 0)
np.resize(x, -1)
np.meshgrid(x, indexing="yx")
sliding_window_view(x, 4, 1)
np.take(x, 6)
np.take(x, np.ones(1))
np.take(x, 0, mode="mirror")
np.take_along_axis(x, np.zeros(2, int), 0)
np.compress([0, 0, 1], x, 0)
np.choose(2, [x, x])
np.select([1], [x])
np.diag(x[None])
np.diagonal(x, 0, 1, 1)
np.block([x, [x]])
np.block([x, (x,)])
np.insert(x, 3, 0.0, 0)
np.insert(x, 0, [1.0, 2.0], 0)
np.delete(x, [True], 0)
np.split(x, 2, 1)
np.dsplit(x, 1)
np.trim_zeros(x, "q")
np.pad(x, -1)
np.pad(x, 1.0)
np.pad(x, 1, "mirror")
np.pad(x, 1, "edge", constant_values=1)
np.pad(x, 1, "maximum", stat_length=0)
np.pad(x[:0], 1, "wrap")
np.put(x, 6, 0.0)
np.put(x, -7, 0.0)
np.putmask(x, [True], 0.0)
np.place(x, MASK, [])
np.copyto(x, 1j)
np.copyto(x, 0.0, where=np.ones(3))
np.fill_diagonal(x[0], 0.0)
np.copyto(np.diagonal(x), 0.0)
np.copyto(sliding_window_view(x, 2, 1), 0.0)
np.apply_along_axis(np.sum, 1, x[:0])
np.piecewise(x, [MASK], [1, 2, 3])
np.require(x, None, "CF", like=x)
""".strip().splitlines()

MOVES = """
np.expand_dims(x, 1)
np.moveaxis(x, 0, 1)
np.rot90(x)
np.roll(x, 1, 0)
np.tile(x, 1)
np.tile(x, (2, 1))
np.repeat(x, 2, 1)
np.repeat(x, [2, 0, 1], 1)
np.resize(x, (3, 3))
sliding_window_view(x, 2, 1)
np.take(x, [2, 0], 1)
np.take_along_axis(x, np.array([[2], [0]]), 1)
np.compress([1, 0, 1], x, 1)
np.diagonal(x)
np.diag(x[0], 1)
np.triu(x)
np.hstack([x, x])
np.block([[x], [x]])
np.insert(x, [0, 2], x[:, :2], 1)
np.delete(x, 1, 1)
np.split(x, [1], 1)[1]
np.pad(x, 1)
np.pad(x, (3, 4), "reflect")
np.pad(x, 1, "edge")
""".strip().splitlines()


def evaluate(expression, x):
    return eval(
        expression, {"np": np, "sliding_window_view": sliding_window_view, "MASK": MASK, "x": x}
    )


@pytest.mark.parametrize("expression", MISTAKES)
def test_errors_are_numpys(expression):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        evaluate(expression, X.copy())
    with pytest.raises(expected.type):
        evaluate(expression, npgrad.asarray(X, requires_grad=True) * 1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("expression", MOVES)
def test_integers_and_layouts_are_numpys(expression, order):
    x = X.astype(np.int32, order=order)
    got, want = raw(evaluate(expression, npgrad.asarray(x))), evaluate(expression, x)
    np.testing.assert_array_equal(got, want, strict=True)
    for flag in ("C_CONTIGUOUS", "F_CONTIGUOUS", "WRITEABLE"):
        assert got.flags[flag] == want.flags[flag]


@pytest.mark.parametrize("expression", MOVES)
def test_a_cotangents_mask_moves_with_it(expression):
    moved = evaluate(expression, Masked(X * MASK, MASK.copy(), []))
    np.testing.assert_array_equal(raw(moved.value), evaluate(expression, X * MASK))
    np.testing.assert_array_equal(raw(moved.used), evaluate(expression, MASK))


@pytest.mark.parametrize("mode", ["mean", "median", "linear_ramp"])
def test_pad_rounds_integers(mode):
    x = X.astype(int)
    np.testing.assert_array_equal(raw(np.pad(npgrad.asarray(x), 3, mode)), np.pad(x, 3, mode))


def test_pad_takes_widths_by_axis():
    gradient = npgrad.grad(lambda x: np.pad(x, {-1: (0, 2)}, "edge").sum())(X)
    np.testing.assert_array_equal(gradient, [[1, 1, 3], [1, 1, 3]])


@pytest.mark.parametrize(
    "function",
    [
        lambda n: np.select([MASK], [n], 1).sum(),
        lambda n: np.choose(MASK, [1, n]).sum(),
    ],
)
def test_a_tracked_int_is_chosen_as_a_float(function):
    assert npgrad.grad(function)(2) == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(np.zeros(3), x),
        lambda x: np.put(np.zeros(3), [0, 1, 2], x),
        lambda x: np.putmask(np.zeros(3), MASK[0], x),
    ],
)
def test_writing_into_a_plain_array_is_loud(write):
    with pytest.raises(npgrad.GradientLostError):
        write(npgrad.asarray(X[0], requires_grad=True))


def test_a_masked_write_off_the_tape_leaves_the_other_elements_on_it():
    x = npgrad.asarray(X, requires_grad=True)
    y, z = x * 1, x * 1
    np.copyto(y.detach(), 0.0, where=MASK)
    with npgrad.no_grad():
        np.putmask(z, MASK, 0.0)
    (y + z).sum().backward()
    np.testing.assert_array_equal(raw(x.grad), 2 * ~MASK)


def test_apply_along_axis_copies_a_reused_buffer():
    def loss(x):
        buffer = np.zeros_like(x[0])
        return np.apply_along_axis(lambda row: np.square(row, out=buffer), 1, x).sum()

    np.testing.assert_array_equal(npgrad.grad(loss)(X), 2 * X)


def test_changing_the_bytes_behind_an_array_leaves_the_gradient():
    def loss(x):
        memory = X[0].copy()
        product = np.frombuffer(memory, like=x) * x
        memory[:] = 0
        return product.sum()

    np.testing.assert_array_equal(npgrad.grad(loss)(X[1]), X[0])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: np.savetxt(io.StringIO(), x), "a file"),
        (lambda x: np.savez(io.BytesIO(), x=x), "a file"),
        (np.is_busday, "dates"),
        (np.strings.str_len, "text"),
        (recfunctions.unstructured_to_structured, "structured arrays"),
    ],
)
def test_refusals_give_their_reason(call, reason):
    with pytest.raises(npgrad.NonDifferentiableError, match=reason):
        call(npgrad.asarray(X, requires_grad=True))


def test_an_untracked_array_can_be_saved():
    file = io.BytesIO()
    np.save(file, npgrad.asarray(X))
    file.seek(0)
    np.testing.assert_array_equal(np.load(file), X)


def test_refusals_import_nothing():
    modules = {"numpy.strings", "numpy.char", "numpy.lib.recfunctions"}
    check = f"import sys, npgrad; assert not {modules} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special

from npgrad import asarray, check_grads, grad, jit, nn, value_and_grad
from npgrad.core.values import on_host
from npgrad.vjp_rules import conv2d
from tests.device import standin

RNG = np.random.default_rng(0)
IMAGES, FILTERS = RNG.normal(size=(2, 2, 5, 6)), RNG.normal(size=(3, 2, 2, 3))
FUNCTIONS = {
    "sigmoid": lambda x, w: nn.sigmoid(x - x[0, 0, 0, 0]),
    "softplus": lambda x, w: nn.softplus(x),
    "softmax": lambda x, w: nn.softmax(x, 1),
    "log_softmax": lambda x, w: nn.log_softmax(x),
    "cross_entropy": lambda x, w: nn.cross_entropy(x[0, 0], [5, 0, 1, 1, 2]),
    "conv2d": lambda x, w: nn.conv2d(x, w, w[:, 0, 0, 0], padding="same"),
    "strided conv2d": lambda x, w: nn.conv2d(x[0], w, stride=2, padding=(3, 0), dilation=(2, 1)),
    "max_pool2d": lambda x, w: nn.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x, w: nn.avg_pool2d(x, 2),
    "dropout": lambda x, w: nn.dropout(x, 0.25, mask=IMAGES > 0),
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_derivatives(f):
    check_grads(f, IMAGES, FILTERS)


@each_function
@pytest.mark.parametrize("device", ["cpu", *standin.GPUS])
def test_compiled_in_float32_on_each_device(f, device):
    function = value_and_grad(lambda x, w: np.sum(np.sin(f(x, w))))
    compiled = jit(function, strict=True)
    with standin.host_trips() as trips:
        for _ in range(2):
            got = compiled(*[asarray(x, np.float32, device=device) for x in (IMAGES, FILTERS)])
    assert not trips
    for part, want in zip(got, function(IMAGES, FILTERS), strict=True):
        assert part.dtype == np.float32
        assert_allclose(on_host(part), want, rtol=1e-4, atol=1e-4)


def test_tails_neither_overflow_nor_vanish():
    x = np.array([-np.inf, -800, -40, 0, 40, 800])
    with np.errstate(over="raise", invalid="raise"):
        assert_allclose(nn.sigmoid(x), special.expit(x))
        assert_allclose(nn.softplus(x), -special.log_expit(-x))
        assert_allclose(nn.softmax(x), special.softmax(x))
        assert_allclose(nn.log_softmax(x), special.log_softmax(x))
    assert_allclose(grad(lambda x: nn.sigmoid(x).sum())(x), special.expit(x) * special.expit(-x))
    for target in 1, np.eye(6)[1]:
        value, gradient = value_and_grad(nn.cross_entropy)(x, target)
        assert value == 1600
        assert_array_equal(gradient, [0, -1, 0, 0, 0, 1])


def test_convolution_in_chunks_against_scipy(monkeypatch):
    monkeypatch.setattr(conv2d, "_CHUNK", 1)
    want = [[signal.correlate(x, w, "valid")[0] for w in FILTERS] for x in IMAGES]
    assert_allclose(nn.conv2d(IMAGES.tolist(), FILTERS), want)
    check_grads(nn.conv2d, IMAGES, FILTERS, order=1)
    assert nn.conv2d(IMAGES[:0], FILTERS).shape == (0, 3, 4, 4)


def test_a_tie_in_a_window_shares_the_gradient_evenly():
    gradient = grad(lambda x: nn.max_pool2d(x, 2).sum())(np.array([[[1.0, 1.0], [0.0, 1.0]]]))
    assert_allclose(gradient, [[[1 / 3, 1 / 3], [0, 1 / 3]]])


def test_dropout_keeps_the_mean():
    x = np.ones(10_000)
    y = nn.dropout(x, 0.2, rng=0)
    assert set(y) == {0, 1.25} and y.mean() == pytest.approx(1, abs=0.02)
    assert_array_equal(nn.dropout(x, training=False), x)
    assert not nn.dropout(x, 1).any()
    with pytest.raises(RuntimeError, match="draws random numbers"):
        jit(nn.dropout, strict=True)(x)


@pytest.mark.parametrize(
    "code, message",
    [
        ("nn.cross_entropy(np.ones((2, 3)), [0, 3])", "from 0 to 2"),
        ("nn.cross_entropy(np.ones((2, 3)), [0, -1])", "from 0 to 2"),
        ("nn.cross_entropy(np.ones((2, 3)), [0.0, 1.0])", "integer labels"),
        ("nn.cross_entropy(np.ones((2, 3)), [[0], [1]])", r"labels of shape \(2,\)"),
        ("nn.cross_entropy(np.ones((2, 3, 3)), np.ones((2, 3), int))", "Pass it as axis="),
        ("nn.conv2d(IMAGES[:, :1], FILTERS)", "do not fit"),
        ("nn.conv2d(IMAGES[0, 0], FILTERS)", "channels, height, width"),
        ("nn.conv2d(IMAGES, FILTERS, dilation=5)", "does not fit"),
        ("nn.conv2d(IMAGES, FILTERS, stride=2, padding='same')", "stride of 1"),
        ("nn.max_pool2d(IMAGES, 0)", "kernel_size"),
        ("nn.dropout(IMAGES, 2)", "between 0 and 1"),
    ],
)
def test_bad_input(code, message):
    with pytest.raises((ValueError, IndexError), match=message):
        eval(code)

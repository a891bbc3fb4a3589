from functools import partial

import numpy as np
import pytest
from scipy import ndimage

import npgrad
from tests.vjp_rules.scipy.programs import check, normal

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]


@pytest.mark.parametrize("mode", MODES)
def test_kernel_wider_than_the_image(mode):
    def f(x, weights, cval):
        return ndimage.convolve(x, weights, mode=mode, cval=cval, origin=-1)

    check(f, normal(2, 3), normal(5, 8), 0.3)


def test_filters_that_capture_follows():
    image = normal(5, 6)
    check(lambda x, s: ndimage.gaussian_filter(x, [s, 0.6], order=(1, 0)), image, 0.8, jit=True)
    check(lambda s: ndimage.gaussian_laplace(image, s), 0.8)
    check(lambda x: ndimage.sobel(x) * ndimage.laplace(x) + ndimage.uniform_filter(x), image)
    check(lambda x: ndimage.rotate(x, 20), image)


def test_output():
    def f(x):
        buffer = np.empty((4, 3))
        assert ndimage.correlate1d(x, [1, 2], output=buffer) is buffer
        ndimage.gaussian_filter(buffer, 1, output=buffer)
        return buffer

    check(f, normal(4, 3))


def test_tiny_kernels_are_not_taken_for_symmetric():
    def derivative(scale):
        kernel = scale * np.array([1.0, 2.0, 5.0])
        return npgrad.grad(lambda x: ndimage.correlate1d(x, kernel)[0, 2])(np.ones((2, 5)))

    np.testing.assert_allclose(derivative(1e-20), 1e-20 * derivative(1.0))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [0, 1, 2, 3, 5])
def test_map_coordinates(mode, order):
    def f(x, points, cval):
        return ndimage.map_coordinates(x, points, order=order, mode=mode, cval=cval)

    check(f, normal(4, 70), (normal(2, 60) + 0.5) * [[4], [50]], 0.4)


def test_derivative_at_a_sample_is_that_of_the_next_piece():
    def f(at):
        return ndimage.map_coordinates([0.0, 1.0, 4.0], [at], order=1).sum()

    assert npgrad.grad(f)(np.arange(3.0)).tolist() == [1, 3, 3]


def test_integer_results_are_refused():
    with pytest.raises(npgrad.NonDifferentiableError, match="uint8"):
        npgrad.grad(lambda s: ndimage.shift(np.eye(3, dtype=np.uint8), s).sum())(0.5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("grid_mode", [False, True])
@pytest.mark.filterwarnings("ignore:It is recommended")
def test_zoom(mode, grid_mode):
    for factors in ((1.7, 0.6), (0.25, 1)):
        zoomed = partial(ndimage.zoom, zoom=factors, mode=mode, grid_mode=grid_mode)
        check(zoomed, normal(4, 5))


@pytest.mark.parametrize("mode", MODES[:5])
@pytest.mark.parametrize(
    "name", ["median_filter", "maximum_filter", "grey_erosion", "grey_dilation"]
)
def test_filters_that_pick(name, mode):
    pick, footprint = getattr(ndimage, name), [[1, 0, 1, 1], [0, 1, 1, 0]]
    check(lambda x, c: pick(x, (2, 3), mode=mode, cval=c, origin=(-1, 1)), normal(4, 5), 0.1)
    check(lambda x: pick(x, footprint=footprint, mode=mode, origin=(0, 1)), normal(4, 5))
    check(lambda x: pick(x, 4, mode=mode, origin=-1), normal(7), jit=mode == "reflect")
    check(lambda x: pick(x, 3, mode=mode, axes=1), normal(2, 5))


def test_morphology():
    check(
        lambda x, s: ndimage.grey_closing(x, structure=s, mode="constant"),
        normal(4, 5),
        normal(2, 3),
    )
    check(lambda x: ndimage.white_tophat(x, 3) + ndimage.morphological_gradient(x, 2), normal(4, 5))
    check(lambda x: ndimage.minimum_filter(x, 3, mode=["constant", "wrap"]), normal(4, 5))


def test_a_tie_in_a_window_is_shared():
    derivative = npgrad.grad(lambda x: ndimage.maximum_filter(x, 3)[1])(np.array([2, -np.inf, 2]))
    assert derivative.tolist() == [0.5, 0, 0.5]

import numpy as np
from scipy import ndimage

from tests.vjp_rules.table.kit import COMPLEX, each, real, uniform
from tests.vjp_rules.table.rows_python_numbers import captured

ROWS = [
    captured(ndimage.correlate1d, real(2, 4), real(2), dtypes=(*COMPLEX, np.float32)),
    captured(ndimage.uniform_filter1d, real(4, 2), 3, 0, mode="constant", cval=real()),
    captured(ndimage.correlate, real(3, 3), real(2, 3), mode="wrap", origin=(-1, 1)),
    captured(ndimage.convolve, real(3, 3), real(2), mode="nearest", axes=0),
    captured(ndimage.spline_filter1d, real(2, 4)),
    captured(ndimage.map_coordinates, real(3, 4), uniform(-0.5, 2.5, 2, 3), order=each(1, 3)),
    captured(ndimage.shift, real(4), uniform(0.1, 0.4), order=2, mode="reflect"),
    captured(ndimage.affine_transform, real(3, 2), uniform(0, 1, 2, 3), mode="mirror"),
    captured(ndimage.zoom, real(3, 2), 1.5, order=each(1, 3)),
    captured(ndimage.median_filter, real(3, 3), 3, mode="constant", cval=real()),
    captured(ndimage.rank_filter, real(6), 1, 4),
    captured(ndimage.percentile_filter, real(6), 30, 4),
    captured(ndimage.minimum_filter, real(2, 3), (1, 2)),
    captured(ndimage.maximum_filter, real(2, 3), 2, mode="wrap"),
    captured(ndimage.minimum_filter1d, real(3, 2), 2, 0),
    captured(ndimage.maximum_filter1d, real(5), 3, origin=1),
    captured(ndimage.grey_erosion, real(5), structure=real(2)),
    captured(ndimage.grey_dilation, real(5), structure=real(2)),
]

"""Calls into scikit-image, as its users write them."""

import numpy as np
from skimage import color, filters, metrics, transform

PACKAGE = "scikit-image"
FIELD = "image processing"

_ROW, _COLUMN = np.mgrid[:24, :24]
_IMAGE = 0.5 + 0.3 * np.sin(0.5 * _ROW) * np.cos(0.35 * _COLUMN)
_PHOTO = np.stack([_IMAGE, _IMAGE.T, 1.0 - _IMAGE], axis=-1)
_POINTS = np.array([[1.0, 2.0], [10.0, 3.0], [8.0, 12.0], [2.0, 9.0]])


def blurred_similarity(x=(1.3, 0.8)):
    """Structural similarity after gamma correction and blurring."""
    blurred = filters.gaussian(_IMAGE ** x[1], sigma=x[0])
    return metrics.structural_similarity(_IMAGE, blurred, data_range=1.0)


def landmark_registration(x=(1.1, 0.2, 1.5, -0.8)):
    """Misfit of landmarks under a similarity transform."""
    mapping = transform.SimilarityTransform(scale=x[0], rotation=x[1], translation=x[2:])
    return np.sum((mapping(_POINTS) - (_POINTS + np.array([1.0, 0.5]))) ** 2)


def white_balance_cast(x=(1.1, 0.95, 0.85)):
    """Mean squared Lab chroma of a photograph after channel gains."""
    return np.mean(color.rgb2lab(_PHOTO * x)[..., 1:] ** 2)

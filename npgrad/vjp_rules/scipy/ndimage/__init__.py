"""``scipy.ndimage``."""

from . import filters, resampling  # noqa: F401

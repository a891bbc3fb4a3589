"""Rules for ``scipy.ndimage``."""

from . import filters, ranks, resampling  # noqa: F401

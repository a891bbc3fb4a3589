"""Rules for ``scipy.spatial``."""

from . import distance, geometry, transform  # noqa: F401

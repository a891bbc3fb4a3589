"""``scipy.interpolate``. Capture follows the plain NumPy constructors, and ``interp1d``."""

from . import bsplines, grids, piecewise  # noqa: F401

"""Rules for ``scipy.interpolate``.

``interp1d`` and the constructors that are plain NumPy code need none, since capture follows them.
"""

from . import barycentric, bsplines, fitpack, grids, piecewise, scattered  # noqa: F401

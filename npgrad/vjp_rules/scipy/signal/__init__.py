"""``scipy.signal``."""

from . import filters, peaks  # noqa: F401

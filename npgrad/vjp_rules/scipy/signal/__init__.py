"""Rules for ``scipy.signal``."""

from . import filters, peaks, systems, waveforms  # noqa: F401

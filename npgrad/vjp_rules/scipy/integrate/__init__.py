"""``scipy.integrate``."""

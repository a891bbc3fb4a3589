"""SciPy's optimisers, with exact derivatives. SciPy loads when one of them is called."""

from npgrad.optim.fitting import curve_fit, least_squares
from npgrad.optim.minimizing import minimize

__all__ = ["curve_fit", "least_squares", "minimize"]

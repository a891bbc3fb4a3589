"""Rules for ``scipy.stats``. Capture follows the Python code of whatever has no rule here."""

from npgrad.vjp_rules.scipy.stats import (  # noqa: F401 - importing registers the rules
    kde,
    moments,
    multivariate,
    powers,
    univariate,
)

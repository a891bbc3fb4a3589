"""Rules for ``scipy.special``."""

from npgrad.vjp_rules.scipy.special import (  # noqa: F401 - importing registers the rules
    bessel,
    error,
    gamma,
    harmonics,
    hypergeometric,
    incomplete,
    integrals,
    logistic,
    logsumexp,
    series,
)

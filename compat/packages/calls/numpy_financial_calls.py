"""Calls into numpy-financial, as its users write them."""

import numpy_financial as npf

PACKAGE = "numpy-financial"
FIELD = "financial mathematics"


def mortgage_payment(x=(0.055, 25.0, 3e5)):
    """Monthly payment of a loan."""
    return -npf.pmt(x[0] / 12, x[1] * 12, x[2])


def project_value(x=(0.07, 320.0, 1.04)):
    """Net present value of growing cash flows."""
    return npf.npv(x[0], [-1000.0] + [x[1] * x[2] ** year for year in range(5)])


def internal_rate_of_return(x=(-500.0, 140.0, 190.0, 210.0, 120.0)):
    """Internal rate of return of cash flows."""
    return npf.irr(x)

"""ERFA's vector geometry."""

from erfa import ufunc

from tests.vjp_rules.table.kit import Case, positive, real

ROWS = [
    Case(ufunc.s2c, real(2), real()),
    Case(ufunc.s2p, real(2), real(2), positive(3, 1)),
    Case(ufunc.c2s, real(2, 3)),
    Case(ufunc.p2s, real(3)),
    Case(ufunc.pm, real(2, 3)),
    Case(ufunc.pdp, real(2, 3), real(3)),
    Case(ufunc.pxp, real(2, 3), real(3)),
    Case(ufunc.rxp, real(3, 3), real(2, 3)),
    Case(ufunc.rxr, real(2, 3, 3), real(3, 3)),
]

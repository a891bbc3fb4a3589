"""Calls into ht, as its users write them."""

import ht

PACKAGE = "ht"
FIELD = "heat transfer"


def exchanger_duty(x=(3.0, 1.6, 4200.0)):
    """Duty of a counterflow exchanger by the effectiveness method."""
    result = ht.effectiveness_NTU_method(
        mh=x[0],
        mc=x[1],
        Cph=2000.0,
        Cpc=4180.0,
        subtype="counterflow",
        Thi=400.0,
        Tci=290.0,
        UA=x[2],
    )
    return result["Q"]


def pipe_nusselt_number(x=(4e4, 3.5, 2e-4)):
    """Nusselt number of turbulent flow in a pipe."""
    return ht.Nu_conv_internal(Re=x[0], Pr=x[1], eD=x[2])


def wall_heat_loss(x=(345.0, 0.8, 0.85)):
    """Heat flux from a wall by free convection and radiation."""
    grashof = 9.81 * (x[0] - 293.0) / 320.0 * x[1] ** 3 / 1.75e-5**2
    film = ht.Nu_vertical_plate_Churchill(0.71, grashof) * 0.028 / x[1]
    return film * (x[0] - 293.0) + ht.q_rad(emissivity=x[2], T=x[0], T2=293.0)

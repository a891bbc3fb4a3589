"""Calls into fluids, as its users write them."""

import fluids

PACKAGE = "fluids"
FIELD = "fluid mechanics"


def pipe_pressure_drop(x=(2.2, 0.08, 5e-5)):
    """Pressure drop in a rough pipe with an entrance and an exit."""
    reynolds = fluids.Reynolds(V=x[0], D=x[1], rho=998.0, mu=1e-3)
    friction = fluids.friction_factor(Re=reynolds, eD=x[2] / x[1])
    loss = fluids.K_from_f(fd=friction, L=40.0, D=x[1])
    loss += fluids.entrance_sharp() + fluids.exit_normal()
    return fluids.dP_from_K(loss, rho=998.0, V=x[0])


def settling_velocity(x=(6e-4, 2600.0)):
    """Terminal velocity of a grain in water."""
    return fluids.v_terminal(D=x[0], rhop=x[1], rho=998.0, mu=1e-3)


def tank_volume(x=(2.0, 5.0, 0.7)):
    """Liquid volume in a horizontal tank with ellipsoidal heads."""
    tank = fluids.TANK(
        D=x[0], L=x[1], sideA="ellipsoidal", sideB="ellipsoidal", sideA_a=0.5, sideB_a=0.5
    )
    return tank.V_from_h(x[2])

"""Calls into pvlib, as its users write them."""

import numpy as np
import pandas as pd
import pvlib

PACKAGE = "pvlib"
FIELD = "solar energy"

_TIMES = pd.date_range("2024-06-01 09:00", periods=7, freq="h", tz="Etc/GMT+7")
_SUN = pvlib.solarposition.get_solarposition(_TIMES, 35.1, -106.6)
_DNI = pd.Series([720.0, 810.0, 860.0, 880.0, 865.0, 815.0, 730.0], index=_TIMES)
_DHI = pd.Series([90.0, 100.0, 108.0, 112.0, 109.0, 101.0, 92.0], index=_TIMES)
_GHI = _DNI * np.cos(np.radians(_SUN["apparent_zenith"])) + _DHI


def plane_of_array_energy(x=(30.0, 165.0, 0.22)):
    """Irradiation of a panel by tilt, azimuth and albedo."""
    irradiance = pvlib.irradiance.get_total_irradiance(
        x[0], x[1], _SUN["apparent_zenith"], _SUN["azimuth"], _DNI, _GHI, _DHI, albedo=x[2]
    )
    return irradiance["poa_global"].sum()


def pvwatts_energy(x=(25.0, 6.8, 300.0, -0.004)):
    """DC energy with the Faiman cell temperature model."""
    cell = pvlib.temperature.faiman(_GHI.to_numpy(), 27.0, 2.0, u0=x[0], u1=x[1])
    return pvlib.pvsystem.pvwatts_dc(_GHI.to_numpy(), cell, x[2], x[3]).sum()


def single_diode_power(x=(850.0, 42.0, 0.45, 1.6)):
    """Maximum power of a module in the single-diode model."""
    parameters = pvlib.pvsystem.calcparams_desoto(
        x[0], x[1], alpha_sc=0.004, a_ref=x[3], I_L_ref=8.7, I_o_ref=4e-10, R_sh_ref=350.0, R_s=x[2]
    )
    return pvlib.pvsystem.singlediode(*parameters)["p_mp"]

"""Calls into netCDF4, as its users write them."""

import netCDF4
import numpy as np

PACKAGE = "netCDF4"
FIELD = "masked ocean data"


def _read(name):
    """Write a small in-memory file with gaps and read one variable back, masked."""
    cell = np.arange(48.0).reshape(6, 8)
    fields = {"sst": 18.0 + 5.0 * np.sin(0.3 * cell), "wind": 7.0 + 3.0 * np.cos(0.7 * cell)}
    gaps = {"sst": cell % 7 == 2, "wind": cell % 11 == 5}
    with netCDF4.Dataset("ocean.nc", "w", diskless=True, persist=False) as data:
        data.createDimension("lat", 6)
        data.createDimension("lon", 8)
        variable = data.createVariable(name, "f8", ("lat", "lon"), fill_value=-999.0)
        variable[:] = np.ma.masked_where(gaps[name], fields[name])
        return data.variables[name][:]


def sea_temperature_misfit(x=(21.0, 0.003)):
    """Root mean square misfit of a model to observations with gaps."""
    lat = np.linspace(-50.0, 50.0, 6)[:, None]
    residual = x[0] - x[1] * lat**2 - _read("sst")
    return np.sqrt((residual**2).mean())


def gas_exchange(x=(0.25, 1.9, 0.03)):
    """Weighted mean of a flux made from two differently masked fields."""
    flux = x[0] * _read("wind") ** x[1] * np.exp(x[2] * _read("sst"))
    weights = np.cos(np.deg2rad(np.linspace(-50.0, 50.0, 6)))
    return np.ma.average(flux.mean(axis=1), weights=weights)


def gap_filled_variance(x=(1.05, 0.6, 17.0)):
    """Variance of a calibrated field whose gaps are filled with a parameter."""
    calibrated = _read("sst") * x[0] + x[1]
    return calibrated.filled(x[2]).var()

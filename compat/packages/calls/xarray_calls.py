"""Calls into xarray, as its users write them."""

import numpy as np
import xarray as xr

PACKAGE = "xarray"
FIELD = "labelled climate arrays"

_COORDS = {
    "time": np.arange("2023-01", "2024-01", dtype="datetime64[M]").astype("datetime64[ns]"),
    "lat": np.linspace(-60.0, 60.0, 5),
    "lon": np.linspace(0.0, 300.0, 6),
}
_AIR = xr.DataArray(
    285.0 + 8.0 * np.sin(0.37 * np.arange(360.0)).reshape(12, 5, 6),
    coords=_COORDS,
    dims=("time", "lat", "lon"),
    name="air",
)


def broadcast_misfit(x=(290.0, 12.0, 1.5)):
    """Misfit of a temperature model broadcast by dimension name."""
    model = x[0] - x[1] * np.sin(np.deg2rad(_AIR.lat)) ** 2 + x[2] * np.cos(np.deg2rad(_AIR.lon))
    return ((model - _AIR) ** 2).mean().item()


def respiration_variability(x=(1.8, 2.1)):
    """Reductions over named dimensions of a Dataset variable."""
    data = _AIR.to_dataset()
    data["respiration"] = x[0] * x[1] ** ((data["air"] - 283.15) / 10.0)
    return data["respiration"].std("time").mean("lon").sum().values[()]


def area_weighted_emission(x=(0.62, 1.5)):
    """Area-weighted mean of the outgoing radiation."""
    emission = x[0] * 5.67e-8 * (_AIR + x[1]) ** 4
    weights = np.cos(np.deg2rad(_AIR.lat))
    return emission.weighted(weights).mean(("lat", "lon")).mean().item()


def station_interpolation(x=(17.0, 100.0, 1.02)):
    """A scaled field interpolated to a station's position."""
    return (x[2] * _AIR.isel(time=3)).interp(lat=x[0], lon=x[1]).item()


def seasonal_anomaly(x=(0.4, 0.08)):
    """Variance of anomalies from seasonal means."""
    evaporation = x[0] * np.exp(x[1] * (_AIR - 273.15))
    seasons = evaporation.groupby("time.season")
    return ((seasons - seasons.mean("time")) ** 2).mean().item()


def tropical_plume(x=(3.0, 25.0, 140.0)):
    """A new DataArray, masked, selected by label and integrated."""
    lat, lon = np.meshgrid(_COORDS["lat"], _COORDS["lon"], indexing="ij")
    plume = xr.DataArray(
        x[0] * np.exp(-((lat / x[1]) ** 2) - ((lon - x[2]) / 90.0) ** 2),
        coords={"lat": _COORDS["lat"], "lon": _COORDS["lon"]},
        dims=("lat", "lon"),
    )
    warm = plume.where(_AIR.isel(time=0) > 282.0, 0.0)
    return warm.sel(lat=slice(-30, 30)).integrate("lon").sum().item()

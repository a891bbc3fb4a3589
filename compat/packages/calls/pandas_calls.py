"""Calls into pandas, as its users write them."""

import numpy as np
import pandas as pd

PACKAGE = "pandas"
FIELD = "tabular data"

_DAY = np.arange(24.0)
_TABLE = pd.DataFrame(
    {
        "site": ["north", "south", "east"] * 8,
        "temperature": 15.0 + 8.0 * np.sin(0.4 * _DAY),
        "rain": 2.0 + 1.8 * np.cos(0.9 * _DAY),
        "demand": 40.0 + 0.5 * _DAY + 6.0 * np.sin(0.4 * _DAY + 0.3),
    },
    index=pd.date_range("2024-03-01", periods=24, freq="D"),
)


def column_assignment(x=(25.0, 1.2, -0.7)):
    """Mean squared error of a regression built column by column."""
    table = _TABLE.copy()
    table["predicted"] = x[0] + x[1] * table["temperature"] + x[2] * table["rain"]
    table["error"] = table["predicted"] - table["demand"]
    return (table["error"] ** 2).mean()


def masked_assignment(x=(2.5, 1.4, 30.0)):
    """A model that differs on hot days and at one site, set through .loc."""
    table = _TABLE.copy()
    table["predicted"] = x[0] * table["temperature"]
    table.loc[table["temperature"] > 20.0, "predicted"] *= x[1]
    table.loc[table["site"] == "east", "predicted"] = x[2]
    return (table["predicted"] - table["demand"]).pow(2).sum()


def grouped_residuals(x=(3.0, 0.9)):
    """Spread of residuals between and within groups."""
    table = _TABLE.assign(residual=_TABLE["demand"] - x[0] * _TABLE["temperature"] ** x[1])
    summary = table.groupby("site")["residual"].agg(["mean", "std"])
    return (summary["mean"] ** 2 + summary["std"]).sum()


def rolling_runoff(x=(0.6, 1.3)):
    """Variance of a five-day moving average of runoff."""
    runoff = x[0] * _TABLE["rain"] ** x[1]
    return runoff.rolling(5).mean().dropna().var()


def exponential_smoothing(x=(0.35, 1.05)):
    """One-step forecast error of an exponentially weighted mean."""
    forecast = (x[1] * _TABLE["demand"]).ewm(alpha=x[0], adjust=False).mean().shift(1)
    return ((forecast - _TABLE["demand"]) ** 2).mean()


def reservoir_balance(x=(1.6, 0.05, 20.0)):
    """Storage from cumulated flows, with a penalty on its daily change."""
    storage = x[2] + (x[0] * _TABLE["rain"] - x[1] * _TABLE["demand"]).cumsum()
    return np.log(storage.iloc[-1]) + (storage.diff().fillna(0.0) ** 2).sum()


def row_wise_growth(x=(0.8, 0.07, 1.5)):
    """Total growth from a function applied to each row."""

    def growth(row):
        return x[0] * np.exp(x[1] * row["temperature"]) * row["rain"] / (x[2] + row["rain"])

    return _TABLE.apply(growth, axis=1).sum()


def curve_indexed_by_maturity(x=(0.03, 0.012, 1.1)):
    """A yield curve whose index of maturities is built from the parameters."""
    maturities = x[2] * np.array([0.5, 1.0, 2.0, 5.0, 10.0])
    curve = pd.Series(x[0] + x[1] * np.log1p(maturities), index=maturities)
    return np.exp(-curve * curve.index).sum()

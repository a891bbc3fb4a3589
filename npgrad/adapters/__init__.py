"""Adapters for other libraries' array types. Each loads when its library is first used."""

from npgrad.adapters import subclasses  # noqa: F401 - importing it registers its adapters
from npgrad.core.adapters import register_lazily

register_lazily("astropy", f"{__name__}.astropy_units")
register_lazily("pint", f"{__name__}.pint_units")
register_lazily("unyt", f"{__name__}.unyt_units")
register_lazily("xarray", f"{__name__}.xarray_labels")
register_lazily("pandas", f"{__name__}.tables.adapter")

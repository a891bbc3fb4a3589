"""One adapter for each array type of another library. Each loads when its library is first met."""

from npgrad.adapters import subclasses  # noqa: F401 - it registers
from npgrad.core.adapters import register_lazily

register_lazily("astropy", f"{__name__}.astropy_units")
register_lazily("pint", f"{__name__}.pint_units")
register_lazily("unyt", f"{__name__}.unyt_units")
register_lazily("xarray", f"{__name__}.xarray_labels")
register_lazily("pandas", f"{__name__}.tables.adapter")

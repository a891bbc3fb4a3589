"""The mathematics: one module for each family of functions. Importing one registers it."""

from importlib import import_module
from pkgutil import iter_modules

from npgrad.registry import register_lazily

# These wait for the user's own import, so that ``import npgrad`` stays light.
_LAZY = {"random": "numpy.random", "fft": "numpy.fft", "polynomial": "numpy.polynomial"}
_LAZY |= {"strings": "numpy.strings", "records": "numpy.lib.recfunctions"}
_LAZY |= {"series": "numpy.polynomial.polyutils"}

for _module in iter_modules(__path__):
    if _module.name in _LAZY:
        register_lazily(_LAZY[_module.name], f"{__name__}.{_module.name}")
    else:
        import_module(f"{__name__}.{_module.name}")

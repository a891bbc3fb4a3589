"""Derivative rules, in one module for each family of functions. Importing one registers it."""

from importlib import import_module
from pkgutil import iter_modules

from npgrad.core.registry import register_lazily

# These modules load only after the user imports the library, to keep ``import npgrad`` fast.
_LAZY = {"random": "numpy.random", "fft": "numpy.fft", "strings": "numpy.strings"}
_LAZY |= {"records": "numpy.lib.recfunctions", "polynomial_evaluation": "numpy.polynomial"}
_LAZY |= {"polynomial_arithmetic": "numpy.polynomial.polyutils", "erfa": "erfa"}

for _module in iter_modules(__path__):
    if _module.name in _LAZY:
        register_lazily(_LAZY[_module.name], f"{__name__}.{_module.name}")
    else:
        import_module(f"{__name__}.{_module.name}")

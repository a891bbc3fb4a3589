"""Rules for SciPy. Each module loads only after the user's program has imported its subject."""

from pkgutil import iter_modules

from npgrad.core.registry import register_lazily

for _module in iter_modules(__path__):
    register_lazily(f"scipy.{_module.name}", f"{__name__}.{_module.name}")

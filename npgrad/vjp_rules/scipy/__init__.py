"""Rules for SciPy. Each module loads only after the user has imported that part of SciPy."""

from pkgutil import iter_modules

from npgrad.core.registry import register_lazily, register_on_call

# Most programs that import the solvers never differentiate one, so their rules load only when a
# solver is called.
_SOLVERS = {
    "scipy.optimize": "optimize",
    "scipy.integrate._quadpack_py": "integrate.multiple_integrals",  # It imports quad's rule too.
    "scipy.integrate._odepack_py": "integrate.ode",
    "scipy.integrate._ivp": "integrate.ode",
}
for _modules, _rules in _SOLVERS.items():
    register_on_call(_modules, f"{__name__}.{_rules}")
for _module in iter_modules(__path__):
    if _module.name not in ("optimize", "integrate"):
        register_lazily(f"scipy.{_module.name}", f"{__name__}.{_module.name}")

"""Differentiate existing NumPy code, unchanged.

The names in ``__all__`` are the public API. The modules behind them are not.
"""

from importlib import import_module as _import_module

from npgrad import device
from npgrad import vjp_rules as _vjp_rules  # noqa: F401 - fills the registry
from npgrad.array import Array
from npgrad.capture.session import differentiable
from npgrad.compiler.graph import graph
from npgrad.compiler.jit import jit
from npgrad.custom import primitive
from npgrad.errors import GradientLostError, GradientWarning, NonDifferentiableError
from npgrad.gradcheck import check_grads
from npgrad.jacobians import hessian, jacobian
from npgrad.leaves import asarray, no_grad
from npgrad.recompute import checkpoint
from npgrad.transforms import grad, hvp, jvp, stop_gradient, value_and_grad, vjp

__version__ = "0.1.0"
__all__ = [
    "Array",
    "GradientLostError",
    "GradientWarning",
    "NonDifferentiableError",
    "array_api",
    "asarray",
    "check_grads",
    "checkpoint",
    "device",
    "differentiable",
    "distributed",
    "grad",
    "graph",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "nn",
    "no_grad",
    "optim",
    "primitive",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> object:
    if name in ("array_api", "distributed", "nn", "optim"):  # They load when first needed.
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

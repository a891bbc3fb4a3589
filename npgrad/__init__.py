"""Differentiate existing NumPy code, unchanged.

The names in ``__all__`` are the public API. The modules behind them are not.
"""

from importlib import import_module as _import_module

from npgrad import adapters as _adapters  # noqa: F401 - registers them
from npgrad import device
from npgrad import vjp_rules as _vjp_rules  # noqa: F401 - fills the registry
from npgrad.array import Array, asarray
from npgrad.autodiff.backward_style import no_grad
from npgrad.capture.session import differentiable
from npgrad.compiler import hot_tapes as _hot_tapes  # noqa: F401 - it serves the backward pass
from npgrad.compiler.explanation import explain
from npgrad.compiler.graph_function import graph
from npgrad.compiler.hot_loops import no_compile
from npgrad.compiler.jit import jit
from npgrad.compiler.mapping.vmap import vmap
from npgrad.compiler.native import shared_ufuncs as _shared_ufuncs  # noqa: F401 - it serves ufuncs
from npgrad.core import pickle_names as _pickle_names
from npgrad.errors import GradientLostError, GradientWarning, NonDifferentiableError
from npgrad.transforms.checkpointing import checkpoint
from npgrad.transforms.custom_vjp import primitive
from npgrad.transforms.gradcheck import check_grads
from npgrad.transforms.gradients import grad, hvp, jvp, stop_gradient, value_and_grad, vjp
from npgrad.transforms.jacobians import hessian, jacobian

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
    "explain",
    "grad",
    "graph",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "nn",
    "no_compile",
    "no_grad",
    "optim",
    "primitive",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]

globals().update(_pickle_names.PERMANENT)
_pickle_names.publish(__name__)
_pickle_names.publish(device.__name__)
_pickle_names.accept_released_names()


def __getattr__(name: str) -> object:
    if name in ("array_api", "distributed", "nn", "optim"):  # They load when first needed.
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

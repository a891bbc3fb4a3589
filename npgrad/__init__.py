"""Differentiate existing NumPy code, unchanged.

npgrad computes exact derivatives of ordinary Python functions that use NumPy and SciPy, with their
loops, branches and writes to arrays. Where it cannot, it raises an error or gives a warning.

- `grad`, `value_and_grad`, `jacobian` and `hessian` turn a function into its derivative.
- `jvp`, `vjp` and `hvp` multiply by those matrices without forming them.
- `npgrad.optim` has SciPy's ``minimize``, ``least_squares`` and ``curve_fit`` with exact
  derivatives, and optimisers such as Adam.
- `jit` and `vmap` make repeated and batched calls faster.
- `explain` reports why a gradient is slow, and `check_grads` checks that it is right.
- `primitive` gives a derivative to compiled code that npgrad cannot follow.

The names in ``__all__`` are the public API. The modules behind them are private.

Examples
--------
>>> import numpy as np
>>> import npgrad
>>> npgrad.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
array([2., 4.])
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

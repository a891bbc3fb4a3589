"""Optimisers for training, and SciPy's with exact derivatives."""

from npgrad.core.pickle_names import publish as _publish
from npgrad.optim.fitting import curve_fit, least_squares
from npgrad.optim.minimizing import minimize
from npgrad.optim.training.clipping import clip_grad_norm_, clip_grad_value_
from npgrad.optim.training.methods import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "clip_grad_norm_",
    "clip_grad_value_",
    "curve_fit",
    "least_squares",
    "minimize",
]

_publish(__name__)

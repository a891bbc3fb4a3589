"""Modules, layers and the functions that neural networks are made of."""

from npgrad.core.pickle_names import publish as _publish
from npgrad.nn._functions import cross_entropy, dropout, log_softmax, sigmoid, softmax, softplus
from npgrad.nn._images import avg_pool2d, conv2d, max_pool2d
from npgrad.nn._layers import Conv2d, Embedding, GRUCell, Linear
from npgrad.nn._module import Module, Parameter
from npgrad.nn._vectors import ravel

__all__ = [
    "Conv2d",
    "Embedding",
    "GRUCell",
    "Linear",
    "Module",
    "Parameter",
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "log_softmax",
    "max_pool2d",
    "ravel",
    "sigmoid",
    "softmax",
    "softplus",
]

_publish(__name__)

"""Building blocks for neural networks: modules, layers, activations and losses.

A model is a subclass of `Module` that holds `Parameter` arrays and layers such as `Linear`. The
layers and functions follow PyTorch's names, shapes and results. They take NumPy arrays, and the
rest of a model is ordinary NumPy code, such as ``np.maximum(x, 0)`` for a ReLU. The optimisers of
`npgrad.optim` train a model.

Examples
--------
>>> import numpy as np
>>> import npgrad
>>> model = npgrad.nn.Linear(3, 2, rng=0)
>>> def loss(model, x, labels):
...     return npgrad.nn.cross_entropy(model(x), labels)
>>> gradient = npgrad.grad(loss)(model, np.ones((4, 3)), [0, 1, 1, 0])
>>> gradient.weight.shape
(2, 3)
"""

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

"""Optimisers: SciPy's with exact derivatives, and gradient-descent methods for training.

`minimize`, `least_squares` and `curve_fit` replace the functions of the same names in
``scipy.optimize``. They take the same arguments, and use exact derivatives in place of finite
differences. They need SciPy.

`SGD`, `Adagrad`, `RMSprop`, `Adadelta`, `Adam` and `AdamW` update parameters in place, by one step
for each gradient that you give them. `clip_grad_norm_` and `clip_grad_value_` limit the size of the
gradients before a step. These have PyTorch's argument names, defaults and results.

Examples
--------
>>> import numpy as np
>>> import npgrad
>>> print(npgrad.optim.minimize(lambda x: np.sum((x - 3) ** 2), np.zeros(2)).x.round(3))
[3. 3.]
"""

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

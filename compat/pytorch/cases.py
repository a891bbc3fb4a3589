"""The calls on which npgrad has to match PyTorch. This module imports neither library."""

from pathlib import Path

import numpy as np

RESULTS = Path(__file__).with_name("results.json")


def numbers(shape, seed):
    """Return irregular numbers between -2 and 2. NumPy's random streams may change; these don't."""
    k = np.arange(1, np.prod(shape, dtype=int) + 1)
    return 2 * np.sin(k**2 * 7919 % 10007 + 0.7 * seed * k).reshape(shape)


def summary(x):
    """Return an array as the shape and the few numbers that ``results.json`` holds for it.

    A small array is stored whole. For a larger one, four weighted sums of all its elements are
    stored. A complex array gains a last axis, for the real and the imaginary part.
    """
    x = np.stack([x.real, x.imag], axis=-1) if np.iscomplexobj(x) else np.asarray(x)
    if x.size <= 16:
        return {"shape": list(x.shape), "values": x.ravel().tolist()}
    return {"shape": list(x.shape), "sums": (numbers((4, x.size), 99) @ x.ravel()).tolist()}


def label(name, *args, **kwargs):
    """Return a call as text, which is its key in ``results.json``."""
    return f"{name}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


OPTIMISERS = {
    "SGD": [{"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}],
    "RMSprop": [{"alpha": 0.9, "momentum": 0.5}, {"centered": True, "eps": 0.01}],
    "Adadelta": [{"rho": 0.5, "eps": 0.01}],
    "Adam": [{"betas": (0.5, 0.7), "amsgrad": True, "eps": 0.01}],
    "AdamW": [{"amsgrad": True}],
}
_COMMON = [{}, {"lr": 0.05, "weight_decay": 0.1}, {"maximize": True, "weight_decay": 0.1}]
RUNS = {
    f"{label(name, **settings)} in {dtype}": (name, settings, dtype)
    for name, own in OPTIMISERS.items()
    for settings in _COMMON + own
    for dtype in ("float64", "float32", "complex128")
}
STEPS = 20


def start(dtype):
    """Return the two parameters from which a run starts."""
    x = numbers((2, 4), 0)
    return list((x + 1j * numbers((2, 4), 1) if dtype == "complex128" else x).astype(dtype))


def loss(params, step):
    """Return the loss of a run. In every third step, the second parameter has no gradient."""
    return sum((abs(x - 0.3) ** 3).sum() for x in params[: 1 + step % 3])


def train(params, optimiser):
    """Take the steps of a run in the ``backward()`` style, which both libraries share."""
    for step in range(STEPS):
        optimiser.zero_grad()
        loss(params, step).backward()
        optimiser.step()


# The name of the function, and its arguments after the parameters.
CLIPPING = {
    label(name, *args): (name, args)
    for name, args in [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (1000.0,)),
        ("clip_grad_norm_", (1.0, 1.0)),
        ("clip_grad_norm_", (1.0, np.inf)),
        ("clip_grad_value_", (2.0,)),
    ]
}

# The name of the function, the shapes of its array arguments, and its further arguments.
_CALLS = [
    *[
        ("conv2d", [(2, 2, 7, 8), filters, filters[:1]], (), settings)
        for filters in [(3, 2, 3, 2), (9, 2, 1, 1)]
        for settings in [
            {},
            {"padding": "same", "dilation": (1, 3)},
            {"stride": (2, 3), "padding": (1, 2)},
            {"padding": 4},
        ]
    ],
    *[
        (name, [(2, 5, 7)], args, {})
        for name in ("max_pool2d", "avg_pool2d")
        for args in [(2,), (3, 2, 1), ((2, 3), 1)]
    ],
    *[(name, [(2, 3)], (), {}) for name in ("sigmoid", "softplus")],
    *[(name, [(2, 3)], (0,), {}) for name in ("softmax", "log_softmax")],
]
FUNCTIONS = {label(n, *shapes, *a, **k): (n, shapes, a, k) for n, shapes, a, k in _CALLS}

LOGITS = numbers((4, 3, 5), 0)
_TARGETS = {"labels": LOGITS.argmin(axis=1), "probabilities": abs(numbers((4, 3, 5), 1)) / 2}
CROSS_ENTROPIES = {
    label("cross_entropy", kind, reduction=reduction): (target, reduction)
    for kind, target in _TARGETS.items()
    for reduction in ("mean", "sum", "none")
}


def arrays(shapes):
    return [numbers(shape, seed) for seed, shape in enumerate(shapes)]


# The arguments of each layer's constructor, and its inputs.
LAYERS = {
    "Linear": ((3, 2), arrays([(4, 5, 3)])),
    "Conv2d": ((2, 3, 2), arrays([(1, 2, 4, 4)])),
    "GRUCell": ((3, 2), arrays([(4, 3), (4, 2)])),
    "Embedding": ((5, 2), [np.array([[0, 3], [3, 4]])]),
}


def layer_state(shapes):
    """Return values for a layer's ``state_dict``, given the shape of each entry."""
    return {name: numbers(shape, 10 + i) / 2 for i, (name, shape) in enumerate(shapes.items())}


def weights(shape):
    """Return the weights of a result's elements in the sum whose gradient is compared."""
    return numbers(shape, 20)

"""Record PyTorch's results for the calls in ``cases.py``, and its version, in ``results.json``.

Run this from the root of the repository, in any environment that has PyTorch and NumPy:

    python -m compat.pytorch.record
"""

import inspect
import json
from functools import partial

import numpy as np
import torch

from compat.pytorch import cases


def summaries(tensors):
    return {name: cases.summary(x.detach().numpy()) for name, x in tensors.items()}


def parameters(dtype):
    return [torch.tensor(x, requires_grad=True) for x in cases.start(dtype)]


def differentiate(f, inputs, **named_parameters):
    """Return a function's value, and its gradients in the float inputs and the parameters."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    value = f(*tensors)
    value.backward(torch.tensor(cases.weights(value.shape)))
    leaves = {f"input {i}": x for i, x in enumerate(tensors) if x.requires_grad} | named_parameters
    return summaries({"value": value} | {name: x.grad for name, x in leaves.items()})


def signatures():
    """Yield the parameters of each optimiser in order, with the repr of each default."""
    for name in cases.OPTIMISERS:
        given = inspect.signature(getattr(torch.optim, name)).parameters
        yield name, {key: repr(p.default) for key, p in given.items() if key != "params"}


def runs():
    for label, (name, settings, dtype) in cases.RUNS.items():
        params = parameters(dtype)
        cases.train(params, getattr(torch.optim, name)(params, **settings))
        yield label, summaries({"parameters": torch.stack(params)})


def clipping():
    for label, (name, args) in cases.CLIPPING.items():
        params = parameters("float64")
        cases.loss(params, step=1).backward()
        norm = getattr(torch.nn.utils, name)(params, *args)
        found = {"gradients": torch.stack([x.grad for x in params])}
        yield label, summaries(found if norm is None else found | {"norm": norm})


def call(f, args, kwargs, *inputs):
    return f(*inputs, *args, **kwargs)


def functions():
    for label, (name, shapes, args, kwargs) in cases.FUNCTIONS.items():
        f = partial(call, getattr(torch.nn.functional, name), args, kwargs)
        yield label, differentiate(f, cases.arrays(shapes))
    for label, (target, reduction) in cases.CROSS_ENTROPIES.items():
        f = partial(torch.nn.functional.cross_entropy, reduction=reduction)
        yield label, differentiate(partial(f, target=torch.tensor(target)), [cases.LOGITS])


def layers():
    for name, (sizes, inputs) in cases.LAYERS.items():
        layer = getattr(torch.nn, name)(*sizes).double()
        state = cases.layer_state({key: x.shape for key, x in layer.state_dict().items()})
        layer.load_state_dict({key: torch.tensor(x) for key, x in state.items()})
        yield name, differentiate(layer, inputs, **dict(layer.named_parameters()))


def as_text(obj, depth=0):
    """Return JSON with one line for each call."""
    if depth == 2:
        return json.dumps(obj)
    indent = "  " * (depth + 1)
    lines = [f"{indent}{json.dumps(key)}: {as_text(x, depth + 1)}" for key, x in obj.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent[2:]}}}"


if __name__ == "__main__":
    results = {"versions": {"torch": torch.__version__, "numpy": np.__version__}}
    results |= {f.__name__: dict(f()) for f in (signatures, runs, clipping, functions, layers)}
    cases.RESULTS.write_text(as_text(results) + "\n", encoding="utf-8")

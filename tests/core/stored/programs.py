"""What the stored objects refer to, and how they are used. It runs on every release."""

import numpy as np

import npgrad
from npgrad import distributed, nn, optim

OPTIMISERS = "SGD Adagrad RMSprop Adadelta Adam AdamW".split()
X = np.array([0.3, 0.4])


def loss(x):
    return np.sum(np.sin(x) * x)


def cube(x):
    return x**3


def cube_vjp(g, out, x):
    return 3 * g * x**2


class Network(nn.Module):
    def __init__(self):
        self.cell, self.frozen = nn.GRUCell(2, 3, rng=0), nn.Parameter(2.0, requires_grad=False)

    def forward(self, x):
        return self.cell(x) * self.frozen


def public_names():
    modules = npgrad, npgrad.device, nn, optim, distributed
    found = {f"{m.__name__}:{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: obj for name, obj in found.items() if callable(obj)}


def uses_the_package(x):
    """Its attributes have the names of modules of 0.1.0, so cloudpickle imports those."""
    return npgrad.asarray(x).backward(), x.values(), x.tree, x.layout, x.states, x.wrapper


def training(name):
    model = Network()
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    return model, getattr(optim, name)(model.parameters(), lr=0.1, **options)


def advance(model, optimiser):
    for _ in range(3):
        optimiser.zero_grad()
        np.sum(model(X) ** 2).backward()
        optimiser.step()
    return model(X).numpy()


def use(stored):
    """Numbers that depend on all that the objects hold."""
    functions = ["gradient", "compiled inside", "jacobian", "hessian", "checkpoint", "primitive"]
    results = {name: stored[name](X) for name in (*functions, "black box")}
    weights, optimiser = stored["optimiser"]
    optimiser.step({"w": X, "more": [X[:1]]})
    network = stored["network"]
    return results | {
        "array": stored["array"].numpy(),
        "scalar": stored["scalar"].numpy(),
        "layer": stored["layer"](X).numpy(),
        "network": advance(network, optim.SGD(network.parameters(), 0.1)),
        "compiled": stored["compiled"](X)[1],
        "product": stored["product"](X, X),
        "stats": np.array(stored["stats"].traces),
        "optimiser": np.append(weights["w"], weights["more"][0]),
    }

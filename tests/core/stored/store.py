"""Stores what a user of a release may have kept, with the numbers that it has to go on giving.

Run it from the root of a checkout of that release, with this folder's ``tests`` copied there:

    python -m tests.core.stored.store tests/core/stored/<version>
"""

import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np

import npgrad
from npgrad import nn, optim
from tests.core.stored import programs


def objects():
    """Everything that can be pickled, apart from optimisers."""
    loss, cube = programs.loss, programs.cube
    return {
        "array": npgrad.asarray([1.0, 2.0]),
        "scalar": np.sum(npgrad.asarray([1.0, 2.0], np.float32)),
        "layer": nn.Linear(2, 2, rng=0),
        "network": programs.Network(),
        "gradient": npgrad.grad(loss),
        "compiled": npgrad.jit(npgrad.value_and_grad(loss), strict=True),
        "compiled inside": npgrad.grad(npgrad.jit(loss)),
        "jacobian": npgrad.jacobian(np.sin),
        "hessian": npgrad.hessian(loss),
        "product": npgrad.hvp(loss),
        "checkpoint": npgrad.grad(npgrad.checkpoint(npgrad.differentiable(loss))),
        "primitive": npgrad.jacobian(npgrad.primitive(cube).defvjp(programs.cube_vjp)),
        "black box": npgrad.jacobian(npgrad.primitive(cube).defvjp_numeric()),
        "stats": npgrad.jit(loss).stats(),
        "public names": programs.public_names(),
    }


def main(folder):
    folder.mkdir()
    stored, expected = objects(), {}
    for name in programs.OPTIMISERS:
        model, optimiser = programs.training(name)
        programs.advance(model, optimiser)
        np.savez(folder / f"{name}-model.npz", **model.state_dict())
        np.savez(folder / f"{name}-state.npz", **optimiser.state_dict())
        expected[name] = programs.advance(model, optimiser)
    weights = {"w": np.ones(2), "more": [np.ones(1)]}
    stored["optimiser"] = weights, optim.Adam(weights, 0.1)
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored, 4))
    # cloudpickle stores a function as bytecode, which only one version of Python can run.
    modules = cloudpickle.cloudpickle._find_imported_submodules
    names = [module.__name__ for module in modules(programs.uses_the_package.__code__, [npgrad])]
    (folder / "imported_by_cloudpickle.txt").write_text("".join(f"{x}\n" for x in sorted(names)))
    np.savez(folder / "expected.npz", **expected, **programs.use(stored))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

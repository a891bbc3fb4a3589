"""
The stiffest cantilever
=======================

Find the stiffest cantilever that fills 40% of a rectangle.

The finite-element model is plain NumPy and SciPy. npgrad differentiates its compliance through the
filter, the assembly and ``spsolve``, in place of a sensitivity analysis by hand.
"""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

import npgrad

Floats = NDArray[np.float64]

VOLUME = 0.4
PENALTY = 3  # Makes intermediate densities poor value for their weight.
POISSON = 0.3
MAX_MOVE = 0.2


def element_stiffness() -> Floats:
    """The stiffness matrix of a bilinear square in plane stress, by Gauss quadrature."""
    law = np.array([[1, POISSON, 0], [POISSON, 1, 0], [0, 0, (1 - POISSON) / 2]]) / (1 - POISSON**2)
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    stiffness = np.zeros((8, 8))
    for point in corners / np.sqrt(3):
        dx, dy = (corners * (1 + corners * point)[:, ::-1] / 4).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = dx, dy, dy, dx
        stiffness += strain.T @ law @ strain
    return stiffness


def smoothing(n: int) -> sparse.csr_array:
    """A weighted mean of each of ``n`` cells and its two neighbours."""
    weights = sparse.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(axis=1)) @ weights)


class Cantilever:
    """A grid that is clamped on the left and loaded in the middle of its right edge."""

    def __init__(self, width: int, height: int) -> None:
        self.shape = width, height
        nodes = np.arange((width + 1) * (height + 1)).reshape(width + 1, height + 1)
        cells = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]], axis=-1)
        self.dofs = (2 * cells[..., None] + [0, 1]).reshape(-1, 8)
        self.free = np.arange(2 * (height + 1), 2 * nodes.size)
        self.load = np.zeros(2 * nodes.size)
        self.load[2 * nodes[-1, height // 2] + 1] = -1
        self.filter = sparse.kron(smoothing(width), smoothing(height), format="csr")
        self.element = element_stiffness()

    def compliance(self, design: Floats) -> np.float64:
        modulus = 1e-6 + (self.filter @ design) ** PENALTY
        entries = (modulus[:, None] * self.element.ravel()).ravel()
        rows, columns = np.repeat(self.dofs, 8, axis=1).ravel(), np.tile(self.dofs, 8).ravel()
        stiffness = sparse.coo_array((entries, (rows, columns))).tocsc()
        load = self.load[self.free]
        return load @ spsolve(stiffness[self.free][:, self.free], load)


def update(design: Floats, gradient: Floats) -> Floats:
    """A step of the optimality criteria method, with a bisection for the price of volume."""
    low, high = 1e-9, 1e9
    while high > low * (1 + 1e-6):
        price = np.sqrt(low * high)
        wanted = design * np.sqrt(np.maximum(-gradient, 0) / price)
        new = np.clip(np.clip(wanted, design - MAX_MOVE, design + MAX_MOVE), 0, 1)
        low, high = (price, high) if new.mean() > VOLUME else (low, price)
    return new


def optimise(beam: Cantilever, steps: int) -> tuple[Floats, list[float]]:
    """The design, and the compliance before each step."""
    design, history = np.full(np.prod(beam.shape), VOLUME), []
    objective = npgrad.value_and_grad(beam.compliance)
    for _ in range(steps):
        value, gradient = objective(design)
        history.append(value)
        design = update(design, gradient)
    return design, history


def main() -> None:
    beam = Cantilever(40, 14)
    design, history = optimise(beam, steps=40)
    print(f"compliance {history[0]:.1f} at first and {history[-1]:.1f} after {len(history)} steps")
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow((beam.filter @ design).reshape(beam.shape).T, cmap="gray_r")
    axes.set(title="Clamped on the left, and loaded on the right", xticks=[], yticks=[])
    figure.savefig("topology_optimisation.png")


if __name__ == "__main__":
    main()

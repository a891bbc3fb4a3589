"""
Newton's method with a sparse Jacobian
======================================

Solve a nonlinear PDE by Newton's method, with a sparse Jacobian that npgrad finds by itself.

Bratu's equation, Δu + λ exp(u) = 0, describes the temperature of a fuel that heats itself. Here the
fuel fills a square with a round hole, and u is 0 on all edges. The script draws the Jacobian's
pattern and the solution into ``bratu.png``.
"""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

import npgrad

Floats = NDArray[np.float64]

HEATING = 10.0  # λ. If it is much larger, the fuel ignites and there is no solution.


class Plate:
    """A grid of ``n`` by ``n`` points. The unknowns are the temperatures of those in the fuel."""

    def __init__(self, n: int) -> None:
        x, y = np.meshgrid(*[np.linspace(0, 1, n)] * 2)
        self.spacing = 1 / (n - 1)
        self.is_fuel = np.hypot(x - 0.35, y - 0.6) > 0.13
        self.is_fuel[[0, -1]] = self.is_fuel[:, [0, -1]] = False

    def on_grid(self, unknowns: Floats) -> Floats:
        u = np.zeros(self.is_fuel.shape)
        u[self.is_fuel] = unknowns
        return u

    def residual(self, unknowns: Floats) -> Floats:
        u = self.on_grid(unknowns)
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        laplacian = (around - 4 * u[1:-1, 1:-1]) / self.spacing**2
        return laplacian[self.is_fuel[1:-1, 1:-1]] + HEATING * np.exp(unknowns)


def solve(plate: Plate) -> tuple[Floats, sparse.csr_array, list[float]]:
    """The solution, the last Jacobian, and the largest residual after each step."""
    jacobian = npgrad.jacobian(plate.residual, sparse=True)
    u, history = np.zeros(plate.is_fuel.sum()), []
    for _ in range(20):
        matrix = jacobian(u)
        u = u - spsolve(matrix, plate.residual(u))
        history.append(np.abs(plate.residual(u)).max())
        if history[-1] < 1e-8:
            return u, matrix, history
    raise RuntimeError("Newton's method did not converge. Lower HEATING.")


def draw(plate: Plate, u: Floats, path: str) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    coarse = Plate(14)  # On the fine grid the diagonals are too close to be told apart.
    left.spy(solve(coarse)[1], markersize=1.5)
    left.set_title("The Jacobian's pattern, on a coarse grid")
    field = np.where(plate.is_fuel, plate.on_grid(u), np.nan)
    image = right.imshow(field, cmap="inferno", origin="lower", extent=(0, 1, 0, 1))
    figure.colorbar(image, label="temperature")
    right.set_title("The solution")
    figure.savefig(path)


def main() -> None:
    plate = Plate(130)
    u, matrix, history = solve(plate)
    print(f"{len(u):,} unknowns, and {matrix.nnz:,} entries in the Jacobian")
    for step, residual in enumerate(history, 1):
        print(f"step {step}: largest residual {residual:.1e}")
    draw(plate, u, "bratu.png")
    print("drew bratu.png")


if __name__ == "__main__":
    main()

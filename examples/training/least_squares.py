"""
Gradient descent, and the graph of a gradient
=============================================

Least squares by gradient descent, with the graph of its gradient before and after simplify.

It reads each digit's value off its pixels, and draws the graph into least_squares.svg.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import npgrad


def load():
    digits = load_digits()
    return digits.data / 16 - 0.3, digits.target - 4.5


def loss(w, x, y):
    return np.mean((x @ w - y) * (x @ w - y))  # Written twice, for simplify to find.


def train(x, y, steps=3000):
    w = np.zeros(x.shape[1])
    optimiser = npgrad.optim.SGD(w, lr=0.1, momentum=0.95)
    gradient = npgrad.jit(npgrad.grad(loss))
    for _ in trange(steps):
        optimiser.step(gradient(w, x, y))
    return w


def main():
    x, y = load()
    graph = npgrad.graph(npgrad.value_and_grad(loss), np.zeros(x.shape[1]), x, y)
    simple = graph.simplify()
    print(f"As traced, {len(graph)} nodes:\n{graph}\n\nSimplified, {len(simple)} nodes:\n{simple}")
    Path("least_squares.svg").write_text(simple.to_svg(), encoding="utf-8")
    best = np.linalg.lstsq(x, y)[0]
    print(f"\nloss {loss(train(x, y), x, y):.3f}; with np.linalg.lstsq {loss(best, x, y):.3f}")


if __name__ == "__main__":
    main()

"""
A recurrent network
===================

A GRU, unrolled by a Python loop, that reads a digit one row of pixels at a time.

It draws how its accuracy grows with each row into gru.png.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import npgrad
from npgrad import nn

HIDDEN, BATCH = 32, 32


class Reader(nn.Module):
    def __init__(self, rng):
        self.cell, self.out = nn.GRUCell(8, HIDDEN, rng=rng), nn.Linear(HIDDEN, 10, rng=rng)

    def forward(self, images):
        hidden = None
        for row in images.swapaxes(0, 1):
            hidden = self.cell(row, hidden)
        return self.out(hidden)


def loss(model, images, labels):
    return nn.cross_entropy(model(images), labels)


def train(images, labels, steps):
    rng = np.random.default_rng(0)
    model = Reader(rng)
    optimiser = npgrad.optim.Adam(model, lr=lambda step: 0.03 * (1 - step / steps))
    step = npgrad.jit(lambda *batch: optimiser.step(npgrad.grad(loss)(model, *batch)), strict=True)
    for _ in trange(steps):
        batch = rng.choice(len(images), BATCH, replace=False)
        step(images[batch], labels[batch])
    return model


def main(steps=1000):
    digits = load_digits()
    split = train_test_split(digits.images / 8 - 1, digits.target, random_state=0)
    model, (held_out, truth) = train(*split[::2], steps), split[1::2]
    rows = range(1, 9)
    accuracies = [np.mean(model(held_out[:, :n]).numpy().argmax(axis=1) == truth) for n in rows]
    print(f"{accuracies[-1]:.1%} of {len(truth)} held-out digits are right")

    figure, panel = plt.subplots()
    panel.plot(rows, accuracies, "o-")
    panel.set(xlabel="rows read", ylabel="accuracy on held-out digits")
    figure.savefig("gru.png")
    return accuracies[-1]


if __name__ == "__main__":
    main()
